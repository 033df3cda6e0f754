"""The interval of a class's area or volume: the predicted size, plus or minus a multiple of its expected error."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from evseg.dirichlet import Opinion


def compute_expected_errors(opinion: Opinion, is_valid: Tensor | None = None) -> Tensor:
    """Return each foreground class's expected false positives plus false negatives, in pixels, for one case.

    A novelty discount never lowers a pixel's term, so an interval that was calibrated without it stays valid. The
    results for disjoint regions can be summed. ``is_valid``, ``(1, 1, *spatial)``, selects the pixels that count.
    """
    prediction = opinion.prediction.flatten(2)
    is_predicted = (prediction == torch.arange(1, opinion.logits.shape[1], device=prediction.device)[:, None]).float()
    errors = (opinion.probability[:, 1:].flatten(2) - is_predicted).abs_()
    if opinion.undiscounted is not opinion:
        errors = errors.maximum((opinion.undiscounted.probability[:, 1:].flatten(2) - is_predicted).abs_())
    if is_valid is not None:
        errors *= is_valid.flatten(2)
    return errors.sum((0, 2)).cpu().double()


@dataclass(frozen=True)
class SizeMargins:
    """
    Attributes:
        pixels: the half-width of each foreground class's interval, for one case.
        has_guarantee: whether the conformal theorem applies, if the case is like the calibration cases.
    """

    pixels: tuple[float, ...]
    has_guarantee: bool

    def compute_limits(self, sizes: Sequence[float], pixel_count: int) -> list[tuple[float, float]]:
        """Return each class's lower and upper limit in pixels, given its predicted size and the image's size."""
        return [
            (max(size - margin, 0.0), min(size + margin, float(pixel_count)))
            for size, margin in zip(sizes, self.pixels, strict=True)
        ]
