"""Calibrates the interval of each class's area or volume by split conformal prediction.

A case's score is its size error divided by its expected error. With n calibration cases, a new, exchangeable case's
score is at most the ceil((n + 1) * level)-th smallest of theirs with a probability of at least ``level``.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from scipy.special import stdtrit
from torch import Tensor

from evseg.metrics.sizes import CaseSizes
from evseg.size_interval import SizeMargins

SIZE_LEVEL = 0.9

_ERROR_OFFSET = 1.0
"""Added to the expected error, in pixels, which is 0 for a certain prediction."""
_DEFAULT_FACTOR = 1.0
"""Replaces a factor of 0, which a class gets if nearly no calibration case has it."""


@dataclass(frozen=True)
class SizeCalibration:
    """Defines the size intervals. The field names are keys of calibration.json.

    Attributes:
        factors: for each foreground class, the interval's half-width as a multiple of the case's expected error.
        level: the target for the fraction of cases whose interval contains the true size.
        cases: number of calibration cases. If 0, the factors are estimates without a guarantee.
    """

    factors: list[float]
    level: float
    cases: int

    def compute_margins(self, expected_errors: Tensor) -> SizeMargins:
        """Return one case's margins, given its :func:`compute_expected_errors`."""
        margins = expected_errors.new_tensor(self.factors) * (expected_errors + _ERROR_OFFSET)
        return SizeMargins(tuple(margins.tolist()), has_guarantee=self.cases > 0)


def _compute_scores(cases: Sequence[CaseSizes]) -> Tensor:
    return torch.stack([(case.true - case.predicted).abs() / (case.expected_errors + _ERROR_OFFSET) for case in cases])


def _create_calibration(factors: Tensor, case_count: int) -> SizeCalibration:
    return SizeCalibration([factor or _DEFAULT_FACTOR for factor in factors.tolist()], SIZE_LEVEL, case_count)


def fit_conformal_sizes(cases: Sequence[CaseSizes]) -> SizeCalibration | None:
    """Return the conformal calibration of cases that the model has not used, or None if they are fewer than 9."""
    rank = math.ceil((len(cases) + 1) * SIZE_LEVEL)
    if rank > len(cases):
        return None
    # Inference measures whole images, so cases whose true size is partly unknown give no guarantee.
    is_complete = not any(case.has_ignored_pixels for case in cases)
    return _create_calibration(_compute_scores(cases).kthvalue(rank, 0).values, len(cases) if is_complete else 0)


def estimate_sizes(cases: Sequence[CaseSizes]) -> SizeCalibration:
    """Return Student's prediction interval, which assumes that the signed scores are normal with a mean of 0."""
    quantile = float(stdtrit(len(cases), (1 + SIZE_LEVEL) / 2))
    return _create_calibration(quantile * _compute_scores(cases).square().mean(0).sqrt(), 0)
