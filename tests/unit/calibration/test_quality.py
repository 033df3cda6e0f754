import numpy as np
import pytest
import torch

from evseg.calibration.quality import CaseQuality, fit_quality
from evseg.dirichlet import Opinion
from evseg.expected_dice import QualityCalibration, compute_expected_overlap


def create_overlaps(expected_dice):
    return torch.tensor([[[500, 50 * dice], [1000, 100]] for dice in expected_dice], dtype=torch.float64)


def create_cases(case_count, calibration):
    """Only the expected Dice for the exponent 2 is related to the true Dice."""
    expected = np.random.default_rng(0).uniform(0.5, 0.99, (case_count, 3))
    return [CaseQuality(calibration.map_dice(values[1]), create_overlaps(values)) for values in expected]


def test_fit_recovers_the_exponent_and_the_mapping_despite_a_confident_failure():
    cases = [*create_cases(60, QualityCalibration(2, 0.8, -0.5)), CaseQuality(0.0, create_overlaps([0.99] * 3))]
    fitted = fit_quality(cases)
    assert (fitted.exponent, fitted.scale, fitted.shift) == pytest.approx((2, 0.8, -0.5), abs=0.03)


def test_few_cases_leave_the_expected_dice_unchanged():
    assert fit_quality(create_cases(19, QualityCalibration(2, 0.8, -0.5))).map_dice(0.7) == 0.7


def test_exponent_equals_a_lower_temperature():
    torch.manual_seed(0)
    logits = torch.randn(1, 3, 50)
    expected = compute_expected_overlap(Opinion(4 * logits))
    torch.testing.assert_close(compute_expected_overlap(Opinion(logits), 4), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("empty_case_count", "expected"), [(0, 0), (20, 1)])
def test_confidently_empty_mask_is_a_failure_unless_some_cases_are_empty(empty_case_count, expected):
    empty_overlap = torch.tensor([[500.0, 0.0], [1000.0, 0.0]])
    empty_case = CaseQuality(1.0, empty_overlap.expand(3, 2, 2), is_prediction_empty=True, is_label_empty=True)
    fitted = fit_quality(create_cases(40, QualityCalibration()) + [empty_case] * empty_case_count)
    assert fitted.predict_dice(empty_overlap) == pytest.approx(expected, abs=0.05)
