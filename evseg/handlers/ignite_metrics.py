"""Ignite metrics for ``key_val_metric`` and ``additional_metrics``: thin wrappers of :mod:`evseg.metrics`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from ignite.engine import Engine
from ignite.exceptions import NotComputableError
from ignite.metrics import Metric as IgniteMetric
from monai.engines import IterationEvents, Workflow
from monai.handlers import from_engine
from torch import Tensor

from evseg.logit_stream import Logits
from evseg.metrics import CalibrationError, ErrorRanking, Metric, Overlap, ProperScores
from evseg.metrics.streaming import update_metrics
from evseg.networks.heads import EvidentialHead, SoftmaxHead, to_plain_tensor
from evseg.utils import distributed
from evseg.utils.labels import IGNORE_INDEX

_OUTPUT_KEYS = ("pred", "label")


def _select_logits_and_label(output: Any) -> Any:
    """Read a MONAI engine's dictionary or list of dictionaries. A ``(logits, label)`` pair is returned unchanged."""
    if isinstance(output, Mapping):
        return tuple(output[key] for key in _OUTPUT_KEYS)
    return from_engine(_OUTPUT_KEYS)(output) if isinstance(output[0], Mapping) else output


def _iterate_batches(logits: Any, label: Tensor | Sequence[Any]) -> Iterator[tuple[Logits, Tensor]]:
    """Yield plain tensors with a batch axis. Decollated cases may differ in size, so each is its own batch."""
    if isinstance(logits, Logits) and isinstance(label, Tensor):
        yield to_plain_tensor(logits) if isinstance(logits, Tensor) else logits, to_plain_tensor(label)
        return
    for case_logits, case_label in zip(logits, label, strict=True):
        # Decollation converts a classification label to a Python number.
        yield to_plain_tensor(case_logits)[None], to_plain_tensor(torch.as_tensor(case_label))[None]


class _MetricWrapper(IgniteMetric):
    """Reports one value of an evseg metric, over the cases of all ranks. An undefined value is NaN."""

    metric_class: ClassVar[type[Metric]]
    value_key: ClassVar[str]

    def __init__(
        self,
        *,
        head: SoftmaxHead | None = None,
        output_transform: Callable[[Any], Any] | None = None,
        ignore_index: int = IGNORE_INDEX,
    ) -> None:
        """
        Args:
            head: converts the logits to an opinion; :class:`EvidentialHead` by default.
            output_transform: maps ``engine.state.output``, after postprocessing, to ``(logits, label)``: two batched
                tensors, or two lists of decollated tensors. By default, ``pred`` and ``label`` are read before a MONAI
                engine's postprocessing, which usually replaces the logits with probabilities or a mask.
            ignore_index: pixels with this label are excluded.
        """
        self.head = EvidentialHead() if head is None else head
        self.ignore_index = ignore_index
        self.metric = self.metric_class()
        self._reads_forward_output = output_transform is None
        self.accepts_streams = self._reads_forward_output
        self._is_updated = False
        super().__init__(output_transform=output_transform or _select_logits_and_label, skip_unrolling=True)

    def started(self, engine: Engine) -> None:
        super().started(engine)
        if self._reads_forward_output and isinstance(engine, Workflow):
            event = IterationEvents.FORWARD_COMPLETED
            if not engine.has_event_handler(self._update_from_forward_output, event):
                engine.add_event_handler(event, self._update_from_forward_output)

    def _update_from_forward_output(self, engine: Engine) -> None:
        output = engine.state.output
        # An ensemble has no "pred" until its postprocessing has run.
        if isinstance(output, Mapping) and all(key in output for key in _OUTPUT_KEYS):
            super().iteration_completed(engine)
            self._is_updated = True

    def iteration_completed(self, engine: Engine) -> None:
        if not self._is_updated:
            super().iteration_completed(engine)
        self._is_updated = False

    def reset(self) -> None:
        self.metric.reset()
        self._is_updated = False

    def update(self, output: Sequence[Any]) -> None:
        for logits, label in _iterate_batches(*output):
            label = label.to(logits.device) if isinstance(logits, Tensor) else label
            update_metrics([self.metric], self.head, logits, label, ignore_index=self.ignore_index)

    def compute(self) -> float:
        merged_metric = self.metric_class()
        for state in distributed.all_gather_object(self.metric.get_cpu_state()):
            merged_metric.add(**state)
        if not merged_metric.state:
            raise NotComputableError(f"{type(self).__name__}.compute() requires at least one call of update().")
        value = merged_metric.compute()[self.value_key]
        return math.nan if value is None else value


class ExpectedCalibrationError(_MetricWrapper):
    """The pooled top-label ECE in 15 bins.

    Lower is better: as ``key_val_metric``, it requires ``metric_cmp_fn=operator.lt``, and
    ``key_metric_negative_sign=True`` in a ``CheckpointSaver``.
    """

    metric_class = CalibrationError
    value_key = "ece"


class MisclassificationUncertaintyError(_MetricWrapper):
    """The minimum over t of (P(u > t | correct) + P(u <= t | error)) / 2; NaN if either condition never holds.

    Lower is better, as for :class:`ExpectedCalibrationError`.
    """

    metric_class = ErrorRanking
    value_key = "mue"


class MeanIoU(_MetricWrapper):
    """The IoU of each case, averaged over the foreground classes present in either mask, then over cases."""

    metric_class = Overlap
    value_key = "iou"


class Accuracy(_MetricWrapper):
    """The fraction of correctly classified pixels or samples."""

    metric_class = ProperScores
    value_key = "accuracy"
