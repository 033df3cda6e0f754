"""How uncertainty ranks errors: misclassification uncertainty error (MUE), retained accuracy (RACC) and AURC.

A histogram replaces the sort. Its bin index is the leading bits of the odds u / (1 - u) in float32, so a bin's
relative width is 0.05% whether u is near 0, near 1, or distributed over 30 orders of magnitude.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from evseg.metrics.base import Metric, MetricInput, MetricValues, Replicates, divide_or_none

_DROPPED_BITS = 12
_FLOAT32_INFINITY_BITS = 0x7F800000
_BIN_COUNT = (_FLOAT32_INFINITY_BITS >> _DROPPED_BITS) + 1
_CASE_DROPPED_BITS = 6
"""The bootstrap stores a histogram for each case, whose bins are wider by this many bits: at most 3%."""
_CASE_BIN_COUNT = (_BIN_COUNT >> _CASE_DROPPED_BITS) + 1


def _compute_bin_index(uncertainty: Tensor) -> Tensor:
    uncertainty = uncertainty.float().clamp(0, 1)
    odds = (uncertainty / (1 - uncertainty)).abs()
    return (odds.view(torch.int32) >> _DROPPED_BITS).long()


def _compute_bin_center(bin_index: Tensor) -> float:
    if bin_index == _BIN_COUNT - 1:
        return 1.0
    odds = ((2 * bin_index.int() + 1) << (_DROPPED_BITS - 1)).view(torch.float32).double()
    return float(odds / (1 + odds))


def _select_nonempty_bins(histogram: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the indices of the non-empty bins, their error counts and their correct counts, on the CPU."""
    counts = histogram.view(-1, 2)
    bin_indices = (counts[:, 0] | counts[:, 1]).nonzero()[:, 0]
    error_counts, correct_counts = counts[bin_indices].cpu().double().unbind(1)
    return bin_indices.cpu(), error_counts, correct_counts


def compute_uncertainty_error_curve(error_counts: Tensor, correct_counts: Tensor) -> Tensor:
    """Return (P(u > t | correct) + P(u <= t | error)) / 2 at each threshold t, from counts in ascending order of u."""
    correct_cdf = correct_counts.cumsum(0).double() / correct_counts.sum(0)
    error_cdf = error_counts.cumsum(0).double() / error_counts.sum(0)
    return (1 - correct_cdf + error_cdf) / 2


def compute_aurc(error_counts: Tensor, counts: Tensor) -> Tensor:
    """Return the area under the risk-coverage curve of the bins along axis 0, which are in order of retention.

    The order within a bin is unknown, so its errors are assumed to be uniformly distributed.
    """
    preceding_counts = counts.cumsum(0) - counts
    preceding_errors = error_counts.cumsum(0) - error_counts
    harmonic_sums = (preceding_counts + counts + 1).digamma() - (preceding_counts + 1).digamma()
    error_rates = error_counts / counts.clamp_min(1)
    risk_sums = error_counts + (preceding_errors - preceding_counts * error_rates) * harmonic_sums
    return risk_sums.sum(0) / counts.sum(0)


def _compute_accuracy_at_coverage(correct_counts: Tensor, counts: Tensor, coverage: float) -> float | None:
    preceding_counts = counts.cumsum(0) - counts
    retained_counts = (coverage * counts.sum() - preceding_counts).clamp_min(0).minimum(counts)
    return divide_or_none((retained_counts * correct_counts / counts).sum(), retained_counts.sum())


class ErrorRanking(Metric):
    """``mue``, ``mue_confidence``, ``aurc``, and ``racc`` with its ``retained`` fraction and ``threshold``.

    Args:
        threshold: the optimal threshold on validation data. It adds ``racc_validation`` and ``retained_validation``.
        top: percentages. Each adds ``accuracy_top_<n>``, the accuracy of the n% of samples with the lowest uncertainty.
    """

    is_pooled = True

    def __init__(self, *, threshold: float | None = None, top: Sequence[int] = ()) -> None:
        super().__init__()
        self.threshold = threshold
        self.top = top

    def update(self, inputs: MetricInput) -> None:
        scores = {"uncertainty": inputs.opinion.uncertainty, "error_probability": inputs.opinion.error_probability}
        for key, score in scores.items():
            bin_index = _compute_bin_index(inputs.select_valid(score))
            joint_index = 2 * bin_index + inputs.correct
            if inputs.keep_case_sums and key == "uncertainty":
                coarse_index = 2 * (bin_index >> _CASE_DROPPED_BITS) + inputs.correct
                self.add(case_histograms=[inputs.sum_by_case(coarse_index, 2 * _CASE_BIN_COUNT)])
            if key not in self.state:
                self.state[key] = joint_index.new_zeros(2 * _BIN_COUNT)
            self.state[key].scatter_add_(0, joint_index, joint_index.new_ones(()).expand(len(joint_index)))

    def compute_risk_coverage(self) -> tuple[Tensor, Tensor]:
        """Return the coverage at each threshold, and the error rate of the covered samples."""
        _, error_counts, correct_counts = _select_nonempty_bins(self.state["uncertainty"])
        counts = error_counts + correct_counts
        covered_counts = counts.cumsum(0)
        return covered_counts / counts.sum(), error_counts.cumsum(0) / covered_counts

    def compute(self) -> MetricValues:
        bin_indices, error_counts, correct_counts = _select_nonempty_bins(self.state["uncertainty"])
        counts = error_counts + correct_counts
        values: MetricValues = dict.fromkeys(("mue", "mue_confidence", "racc", "retained", "threshold"))

        def compute_retention(last_bin_index: Tensor, key_suffix: str = "") -> MetricValues:
            is_retained = bin_indices <= last_bin_index
            retained_count = counts[is_retained].sum()
            return {
                f"racc{key_suffix}": divide_or_none(correct_counts[is_retained].sum(), retained_count),
                f"retained{key_suffix}": divide_or_none(retained_count, counts.sum()),
            }

        if error_counts.any() and correct_counts.any():
            min_error, best_index = compute_uncertainty_error_curve(error_counts, correct_counts).min(0)
            _, *confidence_counts = _select_nonempty_bins(self.state["error_probability"])
            values["mue"] = float(min_error)
            values["mue_confidence"] = float(compute_uncertainty_error_curve(*confidence_counts).min())
            values["threshold"] = _compute_bin_center(bin_indices[best_index])
            values |= compute_retention(bin_indices[best_index])
        if self.threshold is not None:
            values |= compute_retention(_compute_bin_index(torch.tensor(self.threshold)), "_validation")
        values["aurc"] = float(compute_aurc(error_counts, counts)) if len(counts) else None
        for percent in self.top:
            values[f"accuracy_top_{percent}"] = _compute_accuracy_at_coverage(correct_counts, counts, percent / 100)
        return values

    def compute_replicates(self, weights: Tensor) -> Replicates:
        """Resample ``mue`` and ``aurc``."""
        histograms = sparse.vstack(self.state["case_histograms"], "csr")
        # Bin 0 is always included, so that the curves are not empty.
        bin_indices = np.union1d(histograms.indices // 2, [0])
        error_counts, correct_counts = (
            torch.from_numpy(histograms[:, 2 * bin_indices + is_correct].T @ weights.numpy()) for is_correct in (0, 1)
        )
        return {
            "mue": compute_uncertainty_error_curve(error_counts, correct_counts).amin(0),
            "aurc": compute_aurc(error_counts, error_counts + correct_counts),
        }
