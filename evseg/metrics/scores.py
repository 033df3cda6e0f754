"""Accuracy, negative log-likelihood and Brier score."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from evseg.metrics.base import CaseMetric, Metric, MetricInput, MetricValues, Replicates, divide_or_none
from evseg.utils.config_text import unescape_config_text

_PROPER_SCORE_KEYS = ("accuracy", "nll", "brier")


class ProperScores(Metric):
    """``accuracy``, ``nll`` and ``brier`` (summed over classes), pooled in float64."""

    is_pooled = True

    def update(self, inputs: MetricInput) -> None:
        opinion = inputs.opinion
        log_likelihood = opinion.log_probability.gather(1, inputs.label.clamp_min(0))
        brier = opinion.probability.square().sum(1, keepdim=True) - 2 * log_likelihood.exp() + 1
        scores = (inputs.correct, -inputs.select_valid(log_likelihood), inputs.select_valid(brier))
        sums = torch.stack([score.sum(dtype=torch.float64) for score in scores])
        self.add(sums=sums, count=torch.tensor(len(inputs.correct)))
        if inputs.keep_case_sums:
            bin_index = torch.zeros_like(inputs.correct, dtype=torch.uint8)
            for key, score in zip((*_PROPER_SCORE_KEYS, "count"), (*scores, None), strict=True):
                self.add(**{f"case_{key}": [inputs.sum_by_case(bin_index, 1, score)]})

    def compute(self) -> MetricValues:
        sums = zip(_PROPER_SCORE_KEYS, self.state["sums"], strict=True)
        return {key: divide_or_none(total, self.state["count"]) for key, total in sums}

    def compute_replicates(self, weights: Tensor) -> Replicates:
        counts = self.sum_cases("case_count", weights)[0]
        return {key: self.sum_cases(f"case_{key}", weights)[0] / counts for key in _PROPER_SCORE_KEYS}


class ClassAccuracy(Metric):
    """``accuracy_<key>``: the recall of each class, by its name in ``class_keys``.

    It is also reported by class index, unless a name is a number, with which an index could be confused.
    """

    is_pooled = True

    def __init__(self, class_keys: Sequence[str] | None = None) -> None:
        super().__init__()
        self.class_keys = list(map(unescape_config_text, class_keys or ()))

    def update(self, inputs: MetricInput) -> None:
        joint_index = 2 * inputs.select_valid(inputs.label) + inputs.correct
        self.add(counts=joint_index.bincount(minlength=2 * inputs.class_count).view(-1, 2))
        if inputs.keep_case_sums:
            self.add(case_class_counts=[inputs.sum_by_case(joint_index, 2 * inputs.class_count)])

    def compute(self) -> MetricValues:
        return self._add_keys(
            [
                divide_or_none(correct_count, error_count + correct_count)
                for error_count, correct_count in self.state["counts"]
            ]
        )

    def compute_replicates(self, weights: Tensor) -> Replicates:
        counts = self.sum_cases("case_class_counts", weights).unflatten(0, (-1, 2))
        return self._add_keys(list(counts[:, 1] / counts.sum(1)))

    def _add_keys(self, recalls: Sequence[Any]) -> dict[str, Any]:
        indices = () if any(key.isdigit() for key in self.class_keys) else range(len(recalls))
        return {
            f"accuracy_{key}": recall
            for keys in (indices, self.class_keys)
            for key, recall in zip(keys, recalls, strict=False)
        }


class Predictions(CaseMetric):
    """Stores a row for each classified sample: its label, prediction, confidence and uncertainty.

    Args:
        class_keys: the name of each class, for ``label`` and ``prediction``. The default is the class index.
    """

    def __init__(self, class_keys: Sequence[str] | None = None) -> None:
        super().__init__()
        self.class_keys = list(map(unescape_config_text, class_keys or ()))

    def update(self, inputs: MetricInput) -> None:
        keys = self.class_keys or range(inputs.class_count)
        columns = {
            "case": inputs.names,
            "label": [keys[index] for index in inputs.label.flatten().tolist()],
            "prediction": [keys[index] for index in inputs.opinion.prediction.flatten().tolist()],
            "confidence": inputs.opinion.confidence.flatten().tolist(),
            "uncertainty": inputs.opinion.uncertainty.flatten().tolist(),
        }
        rows = zip(*columns.values(), strict=True)
        self.add(rows=[dict(zip(columns, row, strict=True)) for row in rows])

    def compute(self) -> MetricValues:
        return {"cases": len(self.rows)}
