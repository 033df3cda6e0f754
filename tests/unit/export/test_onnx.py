import numpy as np
import onnxruntime
import torch

from evseg.calibration.conformal import ReviewThreshold
from evseg.calibration.scaling import LogitScaling
from evseg.calibration.stored import Calibration
from evseg.export.onnx import write_onnx
from evseg.networks.heads import EvidentialHead
from evseg.transforms.postprocessing import Postprocessor


@torch.no_grad()
def test_graph_matches_the_postprocessor_at_any_size(plan, tmp_path):
    torch.manual_seed(0)
    network = torch.nn.Conv2d(3, 2, 1)
    calibration = Calibration(LogitScaling(2.0, 1.0), review=ReviewThreshold("relative_doubt", 1.0, 0.8, 12, 0.1))
    components = {"head": EvidentialHead(), "calibration": calibration, "plan": plan}
    write_onnx(tmp_path / "model.onnx", network, **components)

    image = torch.randn(1, 3, 17, 45)
    expected = Postprocessor(**components).compute_maps(network(image))
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    probability, confidence, uncertainty, review = session.run(None, {"image": image.numpy()})
    np.testing.assert_array_equal(probability[0].argmax(0), expected.seg)
    np.testing.assert_allclose(confidence[0, 0], expected.confidence, atol=1e-4)
    np.testing.assert_allclose(uncertainty[0, 0], expected.uncertainty, atol=1e-4)
    np.testing.assert_array_equal(review[0, 0], expected.review)
