"""Percentile bootstrap intervals that resample patients, because the cases of one patient are correlated."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from evseg.metrics.base import Metric, MetricInput, MetricValues, Replicates

CONFIDENCE_LEVEL = 0.95
REPLICATE_COUNT = 1000

_SEED = 0
_MAX_CHUNK_WEIGHTS = 2**21
_MAX_CHUNK_REPLICATES = 250

Interval = list[float] | None
"""The lower and the upper limit, or None if the interval is undefined."""


class Bootstrap(Metric):
    """Records the resampling unit of each case: its patient or, if that is unknown, the case itself.

    It must be updated and merged in the same order as the metrics that it resamples.
    """

    def update(self, inputs: MetricInput) -> None:
        self.add(names=inputs.names, patients=inputs.patients)

    def _list_units(self) -> list[tuple[str, str]]:
        cases = enumerate(zip(self.state["names"], self.state["patients"], strict=True))
        return [("patient", patient) if patient else ("case", name or str(index)) for index, (name, patient) in cases]

    def compute(self) -> MetricValues:
        return {}

    def get_settings(self) -> MetricValues:
        """Return the confidence level, and the numbers of replicates and of resampled units."""
        kinds = [kind for kind, _ in set(self._list_units())]
        return {
            "level": CONFIDENCE_LEVEL,
            "replicates": REPLICATE_COUNT,
            "patients": kinds.count("patient"),
            "cases_without_patient": kinds.count("case"),
        }

    def _sample_weights(self) -> Iterator[Tensor]:
        """Yield chunks ``(case, replicate)`` of draw counts. They depend on the units, and not on their order."""
        units = self._list_units()
        indices = {unit: index for index, unit in enumerate(sorted(set(units)))}
        unit_indices = [indices[unit] for unit in units]
        generator = np.random.default_rng(_SEED)
        chunk_size = min(max(_MAX_CHUNK_WEIGHTS // len(unit_indices), 1), _MAX_CHUNK_REPLICATES)
        for start in range(0, REPLICATE_COUNT, chunk_size):
            draws = generator.integers(len(indices), size=(min(chunk_size, REPLICATE_COUNT - start), len(indices)))
            counts = np.stack([np.bincount(draw, minlength=len(indices)) for draw in draws], 1)
            yield torch.from_numpy(counts[unit_indices]).double()

    def resample_metrics(self, metrics: Sequence[Metric]) -> Replicates:
        """Return the replicates of each metric that supports resampling. A single unit gives none."""
        if len(set(self._list_units())) < 2:
            return {}
        chunks = defaultdict(list)
        for weights in self._sample_weights():
            for metric in metrics:
                for key, values in metric.compute_replicates(weights).items():
                    chunks[key].append(values)
        return {key: torch.cat(values) for key, values in chunks.items()}


def compute_interval(replicates: Tensor) -> Interval:
    """Return the percentile interval of the replicates in which the metric is defined."""
    tail = (1 - CONFIDENCE_LEVEL) / 2
    limits = replicates.nanquantile(replicates.new_tensor([tail, 1 - tail]))
    return None if limits.isnan().any() else limits.tolist()


def compute_intervals(replicates: Mapping[str, Tensor]) -> dict[str, Interval]:
    return {key: compute_interval(values) for key, values in replicates.items()}
