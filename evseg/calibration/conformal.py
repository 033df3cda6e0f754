"""The review region, and its threshold from conformal risk control (Angelopoulos et al., arXiv:2208.02814).

A case's loss is the fraction of its misclassified pixels outside the region. With n calibration cases, the
highest threshold at which (their summed loss + 1) / (n + 1) <= 1 - level bounds the expected loss of a
new, exchangeable case by 1 - level.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from evseg.dirichlet import NOVELTY_THRESHOLD, Opinion, UncertaintyScores
from evseg.metrics.base import MetricInput
from evseg.utils.errors import UserError

_MIN_ERROR_PROBABILITY = 1e-30
_CASE_COUNT_TOLERANCE = 1e-9
_LOSS_TOLERANCE = 1e-12
_PRIOR_CASE_COUNT = 4


def _compute_relative_error_probability(opinion: Opinion | UncertaintyScores, mean: float | None) -> Tensor:
    """The loss is a fraction of each case's errors, so a pixel has more weight in a case with few expected errors."""
    error_probability = opinion.error_probability
    return error_probability / (mean or error_probability.mean().clamp_min(_MIN_ERROR_PROBABILITY))


REVIEW_SCORES: dict[str, Callable[[Opinion | UncertaintyScores, float | None], Tensor]] = {
    "uncertainty": lambda opinion, _: opinion.uncertainty,
    "doubt": lambda opinion, _: opinion.error_probability,
    "relative_doubt": _compute_relative_error_probability,
}
"""Score functions by their key in calibration.json. The second argument overrides the mean error probability."""


def count_required_cases(level: float) -> int:
    """Return the minimum number of calibration cases for a guarantee at ``level``."""
    if not 0 < level < 1:
        raise UserError(f"review_level must be between 0 and 1, exclusive; got {level}.")
    return math.ceil(level / (1 - level) - _CASE_COUNT_TOLERANCE)


def _find_threshold(error_scores: Sequence[Tensor], max_total_loss: float) -> float:
    """Return the highest t at which the summed loss of the regions ``score >= t`` is at most ``max_total_loss``."""
    sorted_scores, order = torch.cat(list(error_scores)).sort()
    pixel_losses = torch.cat(
        [torch.full((len(scores),), 1 / max(len(scores), 1), dtype=torch.float64) for scores in error_scores]
    )
    excluded_count = int((pixel_losses[order].cumsum(0) <= max_total_loss + _LOSS_TOLERANCE).sum())
    if excluded_count == len(sorted_scores):
        return torch.finfo(torch.float32).max
    return float(sorted_scores[excluded_count])


def compute_conformal_threshold(error_scores: Sequence[Tensor], level: float) -> float | None:
    """Return the threshold, or None if there are too few cases for ``level``.

    Args:
        error_scores: for each calibration case, the scores of its misclassified pixels.
        level: the expected fraction of a new case's misclassified pixels that must reach the threshold.
    """
    case_count = len(error_scores)
    if case_count < count_required_cases(level):
        return None
    return _find_threshold(error_scores, (case_count + 1) * (1 - level) - 1)


@dataclass(frozen=True)
class ReviewThreshold:
    """Defines the review region. The field names are keys of calibration.json.

    Attributes:
        score: a key of :data:`REVIEW_SCORES`.
        threshold: pixels with at least this score are in the region.
        level: the target for the mean fraction of a case's misclassified pixels in the region.
        cases: number of calibration cases. If 0, the threshold is an estimate without a guarantee.
        mean_doubt: the median over cases of the mean error probability. It replaces the case's mean in a slide's tiles.
    """

    score: str
    threshold: float
    level: float
    cases: int
    mean_doubt: float

    def compute_mask(self, opinion: Opinion | UncertaintyScores, tile: bool = False) -> Tensor:
        """Return the region ``(1, 1, *spatial)`` of one case or, if ``tile``, of one tile of a slide.

        Novel pixels are added to the region of the undiscounted scores, so the guarantee holds for their union.
        """
        scores = opinion.undiscounted if isinstance(opinion, Opinion) else opinion
        mask = REVIEW_SCORES[self.score](scores, self.mean_doubt if tile else None) >= self.threshold
        return mask if opinion.novelty is None else mask | (opinion.novelty >= NOVELTY_THRESHOLD)

    def format_guarantee(self) -> str:
        if not self.cases:
            return (
                f"The review region is estimated to hold {self.level:.0%} of a case's wrong pixels. It carries no "
                "guarantee, because too few labelled cases were set aside for that."
            )
        return (
            f"On average the review region holds at least {self.level:.0%} of a case's wrong pixels, "
            f"for cases like the {self.cases} that set it."
        )


def estimate_review_threshold(cases: Sequence[MetricInput], level: float) -> ReviewThreshold:
    """Select the score that reaches ``level`` on ``cases`` with the smallest area. Its threshold has no guarantee.

    The fewer the cases, the less the threshold is known, so the more it errs towards a larger region.
    """
    mean_error_probability = float(torch.stack([case.opinion.error_probability.mean() for case in cases]).median())
    max_total_loss = len(cases) * (1 - level)
    error_scores = {}
    areas = {}
    for name, compute_score in REVIEW_SCORES.items():
        case_scores = [case.select_valid(compute_score(case.opinion, None)) for case in cases]
        error_scores[name] = [scores[~case.correct] for scores, case in zip(case_scores, cases, strict=True)]
        threshold = _find_threshold(error_scores[name], max_total_loss)
        areas[name] = sum(float((scores >= threshold).float().mean().nan_to_num()) for scores in case_scores)
    best_name = min(areas, key=areas.__getitem__)
    threshold = _find_threshold(error_scores[best_name], max_total_loss * len(cases) / (len(cases) + _PRIOR_CASE_COUNT))
    return ReviewThreshold(best_name, threshold, level, cases=0, mean_doubt=mean_error_probability)
