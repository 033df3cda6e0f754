import pytest
import torch

from evseg.calibration import Calibrator
from evseg.inferers import FlipSlidingWindowInferer
from evseg.networks import SoftmaxHead
from evseg.utils.errors import UserError
from evseg.utils.labels import IGNORE_INDEX


def create_calibrator(inferer=None, **options):
    """The network is the identity, so each batch's ``image`` holds the logits."""
    inferer = inferer or FlipSlidingWindowInferer(precision="float32", supports_flips=False)
    return Calibrator(network=torch.nn.PReLU(init=1.0), inferer=inferer, head=SoftmaxHead(), **options)


def generate_batches(case_count, seed=0):
    """Return single-case batches whose logits are 3 times the calibrated logits."""
    generator = torch.Generator().manual_seed(seed)
    margins = 2 * torch.randn(case_count, 1, 1, 32, 32, generator=generator)
    labels = torch.bernoulli(margins.sigmoid(), generator=generator).long()
    logits = 1.5 * torch.cat([-margins, margins], 2)
    return [{"image": image, "label": label} for image, label in zip(logits, labels, strict=True)]


@pytest.mark.parametrize(("balance", "expected_confidence"), [(True, 0.8), (False, 0.88)])
def test_balance_calibrates_for_uniform_class_frequencies(balance, expected_confidence):
    """The accuracy is 90% on class 0, and 70% on class 1, which is ten times rarer."""
    label = (torch.arange(2200) % 11 == 0).long()[:, None]
    is_correct = torch.where(label == 0, 0.9, 0.7) > torch.rand(2200, 1, generator=torch.Generator().manual_seed(0))
    logits = 4.0 * torch.cat([is_correct == (label == 0), is_correct != (label == 0)], 1)
    (calibration,) = create_calibrator(validation=[{"image": logits, "label": label}], balance=balance).fit()
    assert torch.tensor(4 * calibration.scaling.scale).sigmoid() == pytest.approx(expected_confidence, abs=0.02)
    assert calibration.review is None


def test_scaling_corrects_overconfidence_without_ignored_pixels():
    batches = generate_batches(4)
    for batch in batches:
        batch["label"][..., :8] = IGNORE_INDEX
    (calibration,) = create_calibrator(validation=batches).fit()
    assert calibration.scaling.scale == pytest.approx(1 / 3, rel=0.1)
    assert calibration.threshold > calibration.uncalibrated_threshold


def test_review_threshold_is_fitted_to_the_review_cases():
    review_batches = generate_batches(9, seed=1)
    (calibration,) = create_calibrator(validation=generate_batches(2), review=review_batches).fit()
    recalls = []
    for batch in review_batches:
        mask = calibration.review.compute_mask(calibration(SoftmaxHead(), batch["image"]))
        recalls.append(mask[batch["image"].argmax(1, keepdim=True) != batch["label"]].float().mean())
    assert calibration.review.cases == 9
    assert torch.stack(recalls).mean() == pytest.approx(0.8 * (9 + 1) / 9, abs=0.005)


def test_too_few_review_cases_give_no_guarantee():
    (calibration,) = create_calibrator(validation=generate_batches(2), review=generate_batches(3, seed=1)).fit()
    assert calibration.review.cases == 0


def test_each_flip_setting_has_its_own_calibration():
    inferer = FlipSlidingWindowInferer(flips=True, zooms=[0.5], precision="float32")
    default, variant = create_calibrator(inferer, validation=generate_batches(2)).fit()
    assert [(item.inferer["flips"], item.inferer["zooms"]) for item in (default, variant)] == [
        (True, [0.5]),
        (False, [1]),
    ]
    assert default.threshold != variant.threshold


def test_invalid_review_level_is_rejected_at_construction():
    with pytest.raises(UserError, match="review_level"):
        create_calibrator(validation=[], review_level=1.0)
