import pytest
import torch

from evseg.calibration.scaling import LogitScaling, fit_logit_scaling, transfer_logit_scaling
from evseg.networks import EvidentialHead, SoftmaxHead

PIXEL_COUNT = 6000


def generate_calibrated_logits():
    torch.manual_seed(0)
    logits = 2 * torch.randn(1, 3, PIXEL_COUNT)
    return logits, torch.distributions.Categorical(logits=logits.mT).sample()[None]


def test_scaling_transforms_only_the_class_logits():
    opinion = LogitScaling(2.0, 1.0)(EvidentialHead(classes=2), torch.tensor([[1.0, 2.0, 3.0]]))
    assert opinion.logits.tolist() == [[3, 5]]


def test_fitted_scale_corrects_overconfidence():
    logits, label = generate_calibrated_logits()
    scaling = fit_logit_scaling(SoftmaxHead(), 3 * logits, label, torch.arange(PIXEL_COUNT) // 500)
    assert scaling.scale == pytest.approx(1 / 3, rel=0.06)


def test_identity_is_returned_if_cross_validation_does_not_improve():
    logits, label = generate_calibrated_logits()
    case_index = torch.arange(PIXEL_COUNT) // 3000
    logits = logits * torch.where(case_index == 0, 0.5, 1.4)
    assert fit_logit_scaling(SoftmaxHead(), logits, label, case_index) == LogitScaling()


@pytest.mark.parametrize("activation", ["exp", "softplus", "relu"])
def test_scaling_preserves_the_prediction_without_evidence(activation):
    logits = torch.tensor([[-3.0, -2.0], [-1.0, -2.0]])
    assert LogitScaling(50.0, -1.0)(EvidentialHead(activation=activation), logits).prediction.tolist() == [[1], [0]]


def test_transferred_scale_compensates_for_a_sharper_model():
    logits, _ = generate_calibrated_logits()
    scaling = transfer_logit_scaling(EvidentialHead(), LogitScaling(0.8, 0.3), 2 * logits, logits)
    assert (scaling.scale, scaling.shift) == pytest.approx((0.4, 0.3), abs=1e-3)
