import numpy as np
import pytest
import torch

from evseg.calibration.conformal import (
    ReviewThreshold,
    compute_conformal_threshold,
    count_required_cases,
    estimate_review_threshold,
)
from evseg.dirichlet import UncertaintyScores
from evseg.metrics import MetricInput
from evseg.networks import EvidentialHead
from evseg.utils.errors import UserError


@pytest.mark.parametrize(("level", "case_count"), [(0.8, 4), (0.8, 12), (0.95, 40)])
def test_conformal_threshold_reaches_its_level_on_new_cases(level, case_count):
    torch.manual_seed(0)
    recalls = []
    for _ in range(400):
        test_scores, *calibration_scores = (torch.randn(30) + torch.randn(()) for _ in range(case_count + 1))
        recalls.append((test_scores >= compute_conformal_threshold(calibration_scores, level)).float().mean())
    assert level - 0.015 < np.mean(recalls) < level + 2 / (case_count + 1)


def test_too_few_cases_give_no_guarantee():
    assert [count_required_cases(level) for level in (0.8, 0.9, 0.95)] == [4, 9, 19]
    assert compute_conformal_threshold([torch.rand(5)] * 8, 0.9) is None
    statement = ReviewThreshold("doubt", 0.1, 0.9, 0, 0.1).format_guarantee()
    assert "estimated to hold 90%" in statement
    assert "no guarantee" in statement


def test_level_outside_the_unit_interval_is_rejected():
    with pytest.raises(UserError, match=r"review_level .* got 80"):
        count_required_cases(80)


def test_relative_score_of_a_tile_uses_the_stored_mean():
    scores = UncertaintyScores(torch.zeros(2), torch.tensor([0.1, 0.3]))
    review = ReviewThreshold("relative_doubt", 1.0, 0.8, 10, mean_doubt=0.05)
    assert review.compute_mask(scores).tolist() == [False, True]
    assert review.compute_mask(scores, tile=True).tolist() == [True, True]


def test_estimate_selects_the_score_with_the_smallest_area():
    """Pixel 0 is the only error. It has the highest error probability, but the lowest vacuity."""
    opinion = EvidentialHead(activation="relu")(torch.tensor([[[50.0, 4.0, 5.0], [49.0, 0.0, 0.0]]]))
    review = estimate_review_threshold([MetricInput(opinion, torch.tensor([[1, 0, 0]]))], 0.8)
    assert (review.score, review.cases) == ("doubt", 0)
    assert review.compute_mask(opinion).flatten().tolist() == [True, False, False]
