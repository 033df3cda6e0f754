"""Updates streaming metrics from an evaluator's output."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

from ignite.engine import Engine, Events
from monai.engines import IterationEvents
from torch import Tensor

from evseg.calibration.scaling import LogitScaling
from evseg.dirichlet import Opinion
from evseg.metrics import CaseMetric, Metric, MetricValues
from evseg.metrics.base import Replicates
from evseg.metrics.bootstrap import Bootstrap, compute_intervals
from evseg.metrics.streaming import update_metrics
from evseg.networks.heads import SoftmaxHead, to_plain_tensor
from evseg.utils import distributed
from evseg.utils.errors import UserError
from evseg.utils.labels import IGNORE_INDEX


def _compute_values(metrics: Sequence[Metric]) -> MetricValues:
    """Undefined values are NaN, because experiment trackers such as MLflow reject None."""
    return {key: math.nan if value is None else value for metric in metrics for key, value in metric.compute().items()}


def _bootstrap_metrics(metrics: Sequence[Metric]) -> tuple[Replicates, MetricValues]:
    """Return the replicates and the settings of the :class:`Bootstrap` that ends ``metrics``."""
    bootstrap = metrics[-1]
    assert isinstance(bootstrap, Bootstrap), "The MetricsHandler was created with intervals=False."
    return bootstrap.resample_metrics(metrics), bootstrap.get_settings()


def _report_intervals(metrics: Sequence[Metric]) -> MetricValues:
    replicates, settings = _bootstrap_metrics(metrics)
    return {"intervals": compute_intervals(replicates), "bootstrap": settings}


class MetricsHandler:
    """Writes metrics over the cases of all ranks to ``engine.state.metrics``. An undefined metric is NaN.

    It reads ``pred`` (logits) and ``label`` before decollation and postprocessing, and the optional batch keys
    ``names``, ``patients``, ``spacing``, ``instances`` and ``subsets``. The metrics of each subset are also reported,
    under ``subsets``.

    Args:
        head: converts the logits to an opinion.
        metrics: instances from :mod:`evseg.metrics`. After an epoch, they hold the merged state of all ranks.
        scaling: a :class:`Calibration` or :class:`LogitScaling` to apply to the logits.
        key: if given, the values are nested under this key.
        ignore_index: pixels with this label are excluded.
        intervals: keep each case's sums, a few kilobytes, so that :meth:`create_report` has bootstrap intervals.
    """

    def __init__(
        self,
        *,
        head: SoftmaxHead,
        metrics: Sequence[Metric],
        scaling: Callable[[SoftmaxHead, Tensor], Opinion] | None = None,
        key: str | None = None,
        ignore_index: int = IGNORE_INDEX,
        intervals: bool = False,
    ) -> None:
        self.head = head
        self.metrics = [*metrics, Bootstrap()] if intervals else list(metrics)
        self.intervals = intervals
        self.scaling = scaling or LogitScaling()
        self.key = key
        self.ignore_index = ignore_index
        self._metrics_by_subsets: dict[tuple[str, ...], list[Metric]] = {}
        self._subset_metrics: dict[str, list[Metric]] = {}
        self.accepts_streams = all(metric.accepts_streams for metric in self.metrics)

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_STARTED, self._reset_metrics)
        engine.add_event_handler(IterationEvents.FORWARD_COMPLETED, self._update_metrics)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._publish_metrics)

    def _reset_metrics(self) -> None:
        self._metrics_by_subsets = {}
        for metric in self.metrics:
            metric.reset()

    def _update_metrics(self, engine: Any) -> None:
        batch = engine.state.batch
        output = engine.state.output
        subset_names = tuple(batch.get("subsets", ()))
        if subset_names not in self._metrics_by_subsets:
            self._metrics_by_subsets[subset_names] = deepcopy(self.metrics)
        update_metrics(
            self._metrics_by_subsets[subset_names],
            partial(self.scaling, self.head),
            to_plain_tensor(output["pred"]),
            output["label"],
            names=batch.get("names", ()),
            instances=batch.get("instances"),
            pixel_area=output["image"].shape[2:].numel() / output["pred"].shape[2:].numel(),
            ignore_index=self.ignore_index,
            image=output["image"],
            spacing=batch.get("spacing"),
            patients=batch.get("patients", ()),
            keep_case_sums=self.intervals,
        )

    def _publish_metrics(self, engine: Engine) -> None:
        local_groups = [
            (subset_names, [metric.get_cpu_state() for metric in metrics])
            for subset_names, metrics in self._metrics_by_subsets.items()
        ]
        groups = distributed.gather_shards(local_groups)
        if not groups:
            raise UserError("val_data_loader yielded no batches, so metrics cannot be computed.")
        all_subset_names = sorted({name for subset_names, _ in groups for name in subset_names})
        subset_metrics = {name: deepcopy(self.metrics) for name in all_subset_names}
        for subset_names, states in groups:
            for metrics in (self.metrics, *(subset_metrics[name] for name in subset_names)):
                for metric, state in zip(metrics, states, strict=True):
                    metric.add(**state)

        self._subset_metrics = subset_metrics
        values = _compute_values(self.metrics)
        if subset_metrics:
            values["subsets"] = {name: _compute_values(metrics) for name, metrics in subset_metrics.items()}
        engine.state.metrics.update({self.key: values} if self.key else values)
        # MONAI's MLflow handler flattens nested values without a prefix, and keeps the last value of each key.
        for key in [key for key, value in engine.state.metrics.items() if not isinstance(value, dict)]:
            engine.state.metrics[key] = engine.state.metrics.pop(key)

    def compute_replicates(self) -> tuple[Replicates, MetricValues]:
        """Return the bootstrap's replicates and settings. Handlers that saw the same cases draw the same resamples."""
        return _bootstrap_metrics(self.metrics)

    def create_report(self, values: MetricValues) -> MetricValues:
        """Return ``engine.state.metrics`` with the entries that are not numbers, which experiment trackers reject."""
        report = deepcopy(dict(sorted(values.items(), key=lambda item: isinstance(item[1], dict))))
        own_report = report[self.key] if self.key else report
        first_row = next(iter(self.get_rows()), {})
        if "distance_unit" in first_row:
            own_report["distance_unit"] = first_row["distance_unit"]
        if self.intervals:
            own_report |= _report_intervals(self.metrics)
            for name, metrics in self._subset_metrics.items():
                own_report["subsets"][name] |= _report_intervals(metrics)
        return report

    def get_rows(self) -> list[MetricValues]:
        """Return one row for each case, with the columns of every :class:`CaseMetric`."""
        tables = [metric.rows for metric in self.metrics if isinstance(metric, CaseMetric)]
        return [{key: value for row in rows for key, value in row.items()} for rows in zip(*tables, strict=True)]
