"""The onnxruntime back end of precision=int8."""

import numpy as np
import pytest
from helpers import get_error_message, read_json, read_metrics, run_step

import evseg
from evseg.bundle import load_calibration
from evseg.data.synthetic import generate_gland_image

pytest.importorskip("onnxruntime")


def test_calibration_adds_an_int8_model_with_its_own_calibration(volume_bundle, volume_dataset, tmp_path):
    bundle = run_step(volume_bundle, "calibrate", volume_dataset, tmp_path / "int8", precision="int8", device="cpu")
    assert read_json(bundle / "configs/inference.json")["precision"] == "auto"
    assert b"site-packages" not in (bundle / "models/model_int8.onnx").read_bytes()
    assert load_calibration(bundle, precision="int8").review != load_calibration(bundle).review
    expected, actual = (
        read_metrics(run_step(bundle, "evaluate", volume_dataset, tmp_path / name, precision=name, device="cpu"))
        for name in ("float32", "int8")
    )
    assert actual["nll"] != expected["nll"]
    assert actual["iou"] == pytest.approx(expected["iou"], abs=0.03)

    recalibrated = run_step(bundle, "calibrate", volume_dataset, tmp_path / "float")
    assert "--precision int8" in get_error_message(evseg.load, recalibrated, precision="int8", device="cpu")


def test_int8_is_refused_in_training(volume_dataset, tmp_path):
    message = get_error_message(run_step, "segmentation", "train", volume_dataset, tmp_path, precision="int8")
    assert "applies only to calibrate" in message


def test_shipped_int8_model_matches_its_weights():
    image, _ = generate_gland_image(np.random.default_rng(0), (512, 512))
    expected, actual = (evseg.load(precision=name, flips=False, device="cpu")(image) for name in ("float32", "int8"))
    assert np.mean(actual.seg == expected.seg) > 0.98
    assert np.abs(actual.novelty - expected.novelty).mean() < 0.02
