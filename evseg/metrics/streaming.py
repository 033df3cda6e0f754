"""Updates metrics from logits that may be a :class:`LogitStream`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from evseg.dirichlet import Opinion
from evseg.logit_stream import Box, Logits, LogitStream, MapAssembler, crop_box, narrow_class_indices
from evseg.metrics.base import Metric, MetricInput

OpinionFunction = Callable[[Tensor], Opinion]


class _SummaryOpinion(Opinion):
    """The maps of an opinion that a metric of whole cases reads. Its ``logits`` have a shape, but no values."""

    def __init__(self, class_count: int, maps: MapAssembler) -> None:
        super().__init__(torch.empty(1, class_count, *maps.shape, device="meta"))
        self._maps = maps

    prediction = property(lambda self: self._maps["prediction"])
    uncertainty = property(lambda self: self._maps["uncertainty"])
    error_probability = property(lambda self: self._maps["error_probability"])
    novelty = property(lambda self: self._maps.get("novelty"))


class _CaseAccumulator:
    """Updates pixel-wise ``metrics`` with each block, and the others with a summary of the case.

    The summary keeps the undiscounted scores and the per-class sums only if ``keep_scores``.
    """

    def __init__(
        self,
        metrics: Sequence[Metric],
        compute_opinion: OpinionFunction,
        label: Tensor,
        shape: Sequence[int],
        keep_scores: bool,
        options: dict[str, Any],
    ) -> None:
        self._metrics = metrics
        self._compute_opinion = compute_opinion
        self._label = label
        self._keep_scores = keep_scores
        self._options = options
        self._block_metrics = {
            metric: deepcopy(metric, {id(metric.state): {}}) for metric in metrics if metric.is_pooled
        }
        self._maps = MapAssembler(shape)
        self._sums = Metric()
        self._class_count = 0

    def add_block(self, box: Box, logits: Tensor) -> None:
        opinion = self._compute_opinion(logits)
        block_options = {key: self._options[key] for key in ("ignore_index", "keep_case_sums") if key in self._options}
        block = MetricInput(opinion, crop_box(self._label, box), logits=logits, **block_options)
        self._class_count = block.class_count
        for metric in self._block_metrics.values():
            metric.update(block)
            _merge_case_sums(metric)
        self._maps.write_blocks(box, prediction=narrow_class_indices(opinion.prediction, block.class_count))
        for metric in self._metrics:
            self._maps.write_blocks(box, **metric.compute_block_maps(block))
        if self._options.get("instances") is not None and self._keep_scores:
            self._maps.write_blocks(box, core_probability=block.core_probability)
        if self._keep_scores:
            scores = opinion.undiscounted
            self._maps.write_blocks(
                box, uncertainty=scores.uncertainty, error_probability=scores.error_probability, novelty=opinion.novelty
            )
            self._sums.add(expected_overlaps=block.expected_overlaps, expected_errors=block.expected_errors)

    def create_summary(self) -> MetricInput:
        summary = MetricInput(_SummaryOpinion(self._class_count, self._maps), self._label, **self._options)
        vars(summary).update(self._sums.state, core_probability=self._maps.get("core_probability"))
        summary.block_maps = self._maps
        return summary

    def finish(self) -> None:
        summary = self.create_summary()
        for metric in self._metrics:
            if metric.is_pooled:
                metric.add(**self._block_metrics[metric].state)
            else:
                metric.update(summary)


def _merge_case_sums(metric: Metric) -> None:
    """Each list in the state of a pooled metric has an item for each update. The blocks are one case."""
    for value in metric.state.values():
        if isinstance(value, list):
            value[:] = [reduce(operator.add, value)]


def update_metrics(
    metrics: Sequence[Metric], compute_opinion: OpinionFunction, logits: Logits, label: Tensor, **options: Any
) -> None:
    """Update ``metrics`` now, or when a stream feeds its consumers. ``options`` are those of ``MetricInput``."""
    if isinstance(logits, LogitStream):
        keep_scores = any(metric.requires_scores for metric in metrics)
        logits.consumers.append(
            _CaseAccumulator(metrics, compute_opinion, label, logits.shape[2:], keep_scores, options)
        )
        return
    inputs = MetricInput(compute_opinion(logits), label, logits=logits, **options)
    for metric in metrics:
        metric.update(inputs)


def summarize_cases(compute_opinion: OpinionFunction, logits: Logits, label: Tensor) -> list[MetricInput]:
    """Return the input of each case. That of a stream has only what a metric that is not pooled may read."""
    if not isinstance(logits, LogitStream):
        return MetricInput(compute_opinion(logits), label).split_cases()
    accumulator = _CaseAccumulator((), compute_opinion, label, logits.shape[2:], True, {})
    for box, block in logits:
        accumulator.add_block(box, block)
    return [accumulator.create_summary()]
