import numpy as np
import pytest
import torch
from torchmetrics.functional.classification import multiclass_calibration_error

from evseg.metrics import CalibrationError, MetricInput
from evseg.networks import EvidentialHead, SoftmaxHead


def generate_inputs(seed, *shape):
    torch.manual_seed(seed)
    logits = 2 * torch.randn(shape)
    return MetricInput(EvidentialHead()(logits), (logits + torch.randn(shape)).argmax(1))


@pytest.mark.parametrize("seed", range(5))
def test_ece_matches_torchmetrics(seed):
    inputs = generate_inputs(seed, 300, 3)
    metric = CalibrationError()
    metric.update(inputs)
    expected = multiclass_calibration_error(inputs.opinion.probability.double(), inputs.label[:, 0], 3, 15)
    assert metric.compute()["ece"] == pytest.approx(float(expected), abs=1e-5)


def test_confidence_of_one_is_in_the_last_bin():
    opinion = SoftmaxHead()(torch.tensor([[0.95, 0.05], [1.0, 1e-30]]).log())
    metric = CalibrationError()
    metric.update(MetricInput(opinion, torch.tensor([0, 1])))
    assert metric.compute()["ece"] == pytest.approx(0.475)


def test_eighty_large_updates_use_constant_memory_and_match_float64():
    inputs = generate_inputs(0, 1, 2, 522, 775)
    metric = CalibrationError()
    for _ in range(80):
        metric.update(inputs)
    assert [value.shape for value in metric.state.values()] == [(3, 15)]
    confidence = inputs.opinion.confidence.double().flatten().numpy()
    gaps = np.bincount(np.minimum(confidence * 15, 14).astype(int), inputs.correct.numpy() - confidence)
    assert metric.compute()["ece"] == pytest.approx(np.abs(gaps).sum() / len(confidence), abs=1e-6)
