"""ONNX export of the network, the head and the single-pass calibration."""

import numpy as np
import onnxruntime
import torch
from helpers import get_error_message, run_step

import evseg
from evseg.bundle import add_novelty_output


def test_graph_matches_single_pass_model_at_any_size(gland_bundle, gland_dataset, gland_image, tmp_path):
    flip_bundle = run_step(gland_bundle, "calibrate", gland_dataset, tmp_path / "flip_bundle", flips=True)
    evseg.load(flip_bundle).to_onnx(tmp_path / "model.onnx", novelty=True)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")

    model = evseg.load(gland_bundle, device="cpu")
    assert evseg.load(flip_bundle).calibration.review != model.calibration.review
    normalized = (gland_image[::2, ::2] / 255 - model.plan.mean) / model.plan.std
    full_image = torch.from_numpy(normalized).float().permute(2, 0, 1)[None]
    marked_image = full_image.clone()
    marked_image[..., :24] -= 3
    network = add_novelty_output(model.network, bundle_root=gland_bundle)
    for image in (full_image, full_image[..., :17, :45], marked_image):
        with torch.no_grad():
            opinion = model.calibration(model.head, network(image))
        _, confidence, uncertainty, review, novelty = session.run(None, {"image": image.contiguous().numpy()})
        np.testing.assert_allclose(novelty, opinion.novelty, atol=1e-3)
        np.testing.assert_allclose(confidence, opinion.confidence, atol=1e-4)
        np.testing.assert_allclose(uncertainty, opinion.uncertainty, atol=1e-4)
        assert (review == model.calibration.review.compute_mask(opinion).numpy()).mean() > 0.999
    assert novelty[..., :16].min() > 0.5


def test_export_requires_a_single_pass_calibration(copy_format1_bundle, tmp_path):
    model = evseg.load(copy_format1_bundle("glands"))  # calibrated with flips only
    assert "flips" in get_error_message(model.to_onnx, tmp_path / "model.onnx")
    assert not (tmp_path / "model.onnx").exists()
