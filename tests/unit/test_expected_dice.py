import pytest
import torch

from evseg.dirichlet import Opinion
from evseg.expected_dice import compute_expected_dice, compute_expected_overlap


def test_expected_dice_equals_the_dice_of_a_calibrated_model():
    torch.manual_seed(0)
    logits = 2 * torch.randn(1, 3, 50_000)
    label = torch.distributions.Categorical(logits=logits.mT).sample()
    mask_pairs = [(logits.argmax(1) == index, label == index) for index in (1, 2)]
    dice = [float(2 * (predicted & true).sum() / (predicted.sum() + true.sum())) for predicted, true in mask_pairs]
    sums = compute_expected_overlap(Opinion(logits))
    assert compute_expected_dice(sums) == pytest.approx(sum(dice) / 2, abs=0.01)


def test_confident_empty_mask_has_an_expected_dice_of_one():
    logits = torch.tensor([30.0, 0.0]).view(1, 2, 1).expand(1, 2, 100)
    assert compute_expected_dice(compute_expected_overlap(Opinion(logits))) == pytest.approx(1)
