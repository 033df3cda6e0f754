"""Expected calibration error (ECE)."""

from __future__ import annotations

import torch
from torch import Tensor

from evseg.metrics.base import Metric, MetricInput, MetricValues, Replicates, divide_or_none

DEFAULT_BIN_COUNT = 15


def _compute_bin_index(confidence: Tensor, bin_count: int) -> Tensor:
    return (confidence * bin_count).int().clamp_max(bin_count - 1)


def compute_confidence_histogram(confidence: Tensor, correct: Tensor, bin_count: int = DEFAULT_BIN_COUNT) -> Tensor:
    """Return float64 ``(3, bin_count)``: each bin's pixel count, correct count and confidence sum.

    A confidence of 1.0 belongs to the last bin.
    """
    joint_index = 2 * _compute_bin_index(confidence, bin_count) + correct
    counts = joint_index.bincount(minlength=2 * bin_count).view(bin_count, 2)
    confidence_sums = joint_index.bincount(confidence.double(), minlength=2 * bin_count).view(bin_count, 2)
    return torch.stack([counts.sum(1).double(), counts[:, 1].double(), confidence_sums.sum(1)])


def compute_calibration_error(histogram: Tensor) -> float | None:
    """Return the ECE of a :func:`compute_confidence_histogram`, or None if it is empty."""
    pixel_counts, correct_counts, confidence_sums = histogram
    return divide_or_none((correct_counts - confidence_sums).abs().sum(), pixel_counts.sum())


class CalibrationError(Metric):
    """``ece``: the pooled top-label ECE, which compares accuracy with mean confidence.

    Args:
        bins: number of equal-width confidence bins.
    """

    is_pooled = True

    def __init__(self, *, bins: int = DEFAULT_BIN_COUNT) -> None:
        super().__init__()
        self.bins = bins

    def update(self, inputs: MetricInput) -> None:
        confidence = inputs.select_valid(inputs.opinion.confidence)
        self.add(bins=compute_confidence_histogram(confidence, inputs.correct, self.bins))
        if inputs.keep_case_sums:
            bin_index = _compute_bin_index(confidence, self.bins)
            self.add(
                case_bin_counts=[inputs.sum_by_case(bin_index, self.bins)],
                case_bin_gaps=[inputs.sum_by_case(bin_index, self.bins, inputs.correct.float() - confidence)],
            )

    def compute(self) -> MetricValues:
        return {"ece": compute_calibration_error(self.state["bins"])}

    def compute_replicates(self, weights: Tensor) -> Replicates:
        gaps = self.sum_cases("case_bin_gaps", weights)
        return {"ece": gaps.abs().sum(0) / self.sum_cases("case_bin_counts", weights).sum(0)}
