"""Adds out-of-distribution metrics to an evaluation."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from ignite.engine import Engine, Events
from monai.engines import IterationEvents
from torch import Tensor

from evseg.data.loaders import Batch
from evseg.engines.evaluator import predict_logits
from evseg.handlers.metrics import MetricsHandler
from evseg.metrics.ood import compute_ood_metrics
from evseg.utils import distributed


class OodHandler:
    """Adds ``ood_auroc``, ``ood_fpr95`` and ``ood_reject_rate`` to ``engine.state.metrics``.

    Args:
        scores: the handler that scores the in-distribution inputs. Its head and scaling are used.
        batches: out-of-distribution inputs. If there are none, this handler adds nothing.
        inferer: runs the evaluator's network on them.
        threshold: the uncertainty above which an input is rejected, from in-distribution validation data.
    """

    def __init__(
        self,
        *,
        scores: MetricsHandler,
        batches: Iterable[Batch],
        inferer: Callable[..., Tensor],
        threshold: float | None,
    ) -> None:
        self.scores = scores
        self.batches = batches
        self.inferer = inferer
        self.threshold = threshold
        self._uncertainties: list[Tensor] = []

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_STARTED, lambda: self._uncertainties.clear())
        engine.add_event_handler(IterationEvents.FORWARD_COMPLETED, self._record_uncertainty)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._add_metrics)

    def _compute_uncertainty(self, logits: Tensor) -> Tensor:
        return self.scores.scaling(self.scores.head, logits).uncertainty.flatten().cpu()

    def _record_uncertainty(self, engine: Any) -> None:
        self._uncertainties.append(self._compute_uncertainty(engine.state.output["pred"]))

    def _add_metrics(self, engine: Any) -> None:
        outputs = predict_logits(self.batches, engine.network, self.inferer)
        outside = distributed.gather_shards([self._compute_uncertainty(logits) for logits, _ in outputs])
        inside = distributed.gather_shards(self._uncertainties)
        if outside:
            metrics = compute_ood_metrics(torch.cat(inside), torch.cat(outside), self.threshold)
            engine.state.metrics.update({name: math.nan if value is None else value for name, value in metrics.items()})
