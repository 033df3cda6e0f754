"""Evaluates another tool's probabilities with evseg's metrics."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor

from evseg.dirichlet import Opinion
from evseg.metrics import CalibrationError, ErrorRanking, Foreground, MetricInput, MetricValues, Overlap

MIN_PROBABILITY = 1e-30


def evaluate_probabilities(cases: Iterable[tuple[Tensor, Tensor]]) -> MetricValues:
    """Each case is a pair of ``(1, class, *spatial)`` probabilities and a ``(1, 1, *spatial)`` label."""
    metrics = [Overlap(), CalibrationError(), ErrorRanking(), Foreground([CalibrationError()])]
    for probability, label in cases:
        log_probability = probability.float().clamp_min(MIN_PROBABILITY).log()
        inputs = MetricInput(Opinion(log_probability), label)
        for metric in metrics:
            metric.update(inputs)
    return {key: value for metric in metrics for key, value in metric.compute().items()}
