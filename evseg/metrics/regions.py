"""Scores of regions, which are unions of classes."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from evseg.dirichlet import REGION_THRESHOLD, compute_region_probability
from evseg.metrics.base import CaseMetric, MetricInput, MetricValues, divide_or_none
from evseg.metrics.surface import compute_class_surface_scores
from evseg.plan import PlanLike, parse_plan
from evseg.utils.labels import IGNORE_INDEX

_KEYS = ("dice", "hd95", "surface_dice")


class RegionScores(CaseMetric):
    """``dice_<name>``, ``hd95_<name>`` and ``surface_dice_<name>`` of each region, and their means ``region_<metric>``.

    Each is computed per case, and then averaged over the cases that have the region in either mask. A name that is a
    number gets the prefix ``region_``, because the scores of classes have numbers as keys.

    Args:
        plan: provides the regions.
        tolerance: as for :class:`SurfaceScores`.
    """

    def __init__(self, *, plan: PlanLike, tolerance: float | None = None) -> None:
        super().__init__()
        self.regions = {
            f"region_{name}" if name.isdigit() else name: indices
            for name, indices in parse_plan(plan).get_region_indices().items()
        }
        self.tolerance = tolerance

    def _predict_region(self, case: MetricInput, name: str) -> Tensor:
        if (mask := case.block_maps.get(f"region_{name}")) is not None:
            return mask
        return compute_region_probability(case.opinion, self.regions[name]) > REGION_THRESHOLD

    def compute_block_maps(self, block: MetricInput) -> dict[str, Tensor]:
        return {f"region_{name}": self._predict_region(block, name) for name in self.regions}

    def _score_region(self, case: MetricInput, name: str, spacing: tuple[float, ...]) -> tuple[float, ...]:
        """Return the values of ``_KEYS``, or none if the region is in neither mask."""
        label = case.label[0, 0].cpu().numpy()
        predicted = self._predict_region(case, name)[0, 0].cpu().numpy() & (label != IGNORE_INDEX)
        true = np.isin(label, self.regions[name])
        masks = (predicted.view(np.uint8), true.view(np.uint8))
        (scores,) = compute_class_surface_scores(*masks, 2, spacing, self.tolerance)
        return () if scores is None else (float(2 * (predicted & true).sum() / (predicted.sum() + true.sum())), *scores)

    def update(self, inputs: MetricInput) -> None:
        spacing = tuple(inputs.spacing or (1.0,) * (inputs.label.ndim - 2))
        for case in inputs.split_cases():
            scores = {name: self._score_region(case, name, spacing) for name in self.regions}
            row: MetricValues = {"case": case.names[0]}
            for index, key in enumerate(_KEYS):
                defined = [values[index] for values in scores.values() if values]
                row[f"region_{key}"] = divide_or_none(sum(defined), len(defined))
                row |= {f"{key}_{name}": values[index] if values else None for name, values in scores.items()}
            self.add(rows=[row])

    def compute(self) -> MetricValues:
        return {column: self.compute_mean(column) for column in self.rows[0] if column != "case"}
