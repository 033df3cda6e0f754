"""Fits a case's predicted Dice to the true Dice of held-out cases."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import starmap
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares
from torch import Tensor

from evseg.expected_dice import EXPONENTS, QualityCalibration, compute_expected_dice
from evseg.metrics.base import MetricInput
from evseg.metrics.failure import compute_case_dice

MIN_QUALITY_CASES = 20

_RESIDUAL_SCALE = 0.05
"""Larger errors of the predicted Dice count linearly, so that a few confident failures do not determine the fit."""
_MIN_SCALE = 0.25
"""A positive scale keeps the order of the cases."""


class CaseQuality(NamedTuple):
    """A case's true Dice, its expected overlap for each of :data:`EXPONENTS`, and whether its masks are empty."""

    dice: float
    expected_overlaps: Tensor
    is_prediction_empty: bool = False
    is_label_empty: bool = False


def measure_quality(case: MetricInput) -> CaseQuality:
    masks = (case.opinion.prediction, case.label)
    is_empty = [not (case.select_valid(mask) > 0).any() for mask in masks]
    return CaseQuality(compute_case_dice(case), case.expected_overlaps.cpu(), *is_empty)


def _estimate_empty_dice(cases: Sequence[CaseQuality]) -> float:
    """Return the fraction of the empty masks that are correct, with the fraction of empty labels as one more case.

    A network is as confident when it misses a whole object as when there is none, so only the labels can tell.
    """
    outcomes = [case.is_label_empty for case in cases if case.is_prediction_empty]
    return (sum(outcomes) + sum(case.is_label_empty for case in cases) / len(cases)) / (len(outcomes) + 1)


def fit_quality(cases: Sequence[CaseQuality]) -> QualityCalibration:
    """Return the exponent and the mapping with the smallest robust error; the identity if the cases are too few."""
    if len(cases) < MIN_QUALITY_CASES:
        return QualityCalibration()
    true_dice = np.array([case.dice for case in cases])
    empty_dice = _estimate_empty_dice(cases)

    def fit_mapping(index: int, exponent: int) -> tuple[float, QualityCalibration]:
        expected_dice = np.array([compute_expected_dice(case.expected_overlaps[index], empty_dice) for case in cases])
        result = least_squares(
            lambda parameters: QualityCalibration(exponent, *parameters).map_dice(expected_dice) - true_dice,
            [1.0, 0.0],
            bounds=([_MIN_SCALE, -np.inf], np.inf),
            loss="soft_l1",
            f_scale=_RESIDUAL_SCALE,
        )
        scale, shift = result.x.tolist()
        return result.cost, QualityCalibration(exponent, scale, shift, empty_dice)

    fits = starmap(fit_mapping, enumerate(EXPONENTS))
    return min(fits, key=lambda fit: fit[0])[1]
