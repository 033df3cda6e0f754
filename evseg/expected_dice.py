"""The expected Dice score of a predicted mask, assuming that its class probabilities are calibrated."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import torch
from scipy.special import expit, logit
from torch import Tensor

from evseg.dirichlet import Opinion

EXPONENTS = (1, 2, 4)
"""The powers of the probabilities among which calibration chooses."""

_MIN_DICE_MARGIN = 1e-4
_FULL_WEIGHT_FRACTION = 1e-3
"""A class that is not predicted has full weight once its expected size reaches this fraction of the pixels."""

_MIN_SIZE = 1e-12


def compute_expected_overlap(opinion: Opinion, exponent: int = 1) -> Tensor:
    """Return ``(2, class)``: the expected intersection of prediction and label, and the sum of their sizes.

    The results for disjoint regions of a case can be summed. An ``exponent`` above 1 sharpens the probabilities,
    so that ambiguous regions count for more than the slight uncertainty along every outline.
    """
    class_count = opinion.logits.shape[1]
    prediction = opinion.prediction.flatten()
    probability = opinion.probability
    confidence = opinion.confidence
    if exponent != 1:
        probability = reduce(torch.mul, [probability] * exponent)  # pow is not vectorized above an exponent of 3
        total = probability.sum(1, keepdim=True)
        probability = probability / total
        confidence = confidence.pow(exponent) / total
    intersection = prediction.bincount(confidence.flatten().double(), minlength=class_count)
    predicted_size = prediction.bincount(minlength=class_count)
    expected_size = probability.flatten(2).sum((0, 2))
    return torch.stack([intersection, predicted_size + expected_size])


def compute_expected_dice(sums: Tensor, empty_dice: float = 1.0) -> float:
    """Return the mean foreground Dice, given a case's :func:`compute_expected_overlap`.

    ``empty_dice`` is the probability that a confidently empty mask is correct.
    """
    intersection, size_sum = sums[:, 1:]
    pixel_count = sums[1].sum() / 2
    # Each class is weighted by how likely it is to be present. A case without foreground has a Dice of 1.
    weight = (size_sum / (_FULL_WEIGHT_FRACTION * pixel_count)).clamp_max(1).maximum(intersection > 0)
    empty_weight = 1 - weight.max()
    weighted_dice = (weight * 2 * intersection / size_sum.clamp_min(_MIN_SIZE)).sum()
    return float((weighted_dice + empty_weight * empty_dice) / (weight.sum() + empty_weight))


@dataclass(frozen=True)
class QualityCalibration:
    """Converts expected to predicted Dice. The field names are keys of calibration.json.

    Attributes:
        exponent: for :func:`compute_expected_overlap`.
        scale: multiplies the log odds of the expected Dice.
        shift: is added to them.
        empty_dice: for :func:`compute_expected_dice`.
    """

    exponent: int = 1
    scale: float = 1.0
    shift: float = 0.0
    empty_dice: float = 1.0

    def map_dice(self, expected_dice: Any) -> Any:
        """Return the predicted Dice, for a number or an array."""
        if (self.scale, self.shift) == (1, 0):
            return expected_dice
        return expit(self.scale * logit(np.clip(expected_dice, _MIN_DICE_MARGIN, 1 - _MIN_DICE_MARGIN)) + self.shift)

    def predict_dice(self, sums: Tensor) -> float:
        """``sums`` is a case's :func:`compute_expected_overlap` with this ``exponent``."""
        return float(self.map_dice(compute_expected_dice(sums, self.empty_dice)))
