"""Out-of-distribution (OOD) detection metrics."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from evseg.metrics.base import MetricValues

_ACCEPTANCE_RATE = 0.95


def compute_ood_metrics(in_scores: Tensor, ood_scores: Tensor, threshold: float | None) -> MetricValues:
    """Compare the uncertainties of in-distribution and out-of-distribution inputs.

    Returns:
        ``ood_auroc``; ``ood_fpr95``, the fraction of OOD inputs accepted when 95% of in-distribution inputs are;
        and ``ood_reject_rate``, the fraction of OOD inputs above ``threshold``.
    """
    in_scores = in_scores.double().sort().values
    ood_scores = ood_scores.double()
    # The mean of the left and right insertion indices counts a tie as one half.
    index_sums = torch.searchsorted(in_scores, ood_scores) + torch.searchsorted(in_scores, ood_scores, right=True)
    acceptance_threshold = in_scores[math.ceil(_ACCEPTANCE_RATE * len(in_scores)) - 1]
    return {
        "ood_auroc": float(index_sums.double().mean()) / (2 * len(in_scores)),
        "ood_fpr95": float((ood_scores <= acceptance_threshold).double().mean()),
        "ood_reject_rate": None if threshold is None else float((ood_scores > threshold).double().mean()),
    }
