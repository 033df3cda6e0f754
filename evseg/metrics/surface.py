"""Boundary metrics: the 95th percentile Hausdorff distance and the normalized surface Dice."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import permutations
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial import KDTree

from evseg.metrics.base import CaseMetric, MetricInput, MetricValues, summarize_classes
from evseg.utils.labels import IGNORE_INDEX

_PERCENTILE = 95
_DEFAULT_TOLERANCE_PIXELS = 2
_ROUNDING_FACTOR = 1 + 1e-6
"""A distance that equals the tolerance can be rounded to above it."""

_KEYS = ("hd95", "surface_dice")


def _find_class_surfaces(mask: NDArray[Any], class_count: int) -> dict[int, tuple[NDArray[np.intp], ...]]:
    """Return the indices of each foreground class's pixels that share a face with another class or the image's border.

    MONAI's ``get_mask_edges`` finds the same pixels, but takes a pass over the image for each class with a stray pixel.
    """
    classes = np.maximum(mask, 0, out=np.empty(mask.shape, np.min_scalar_type(class_count)), casting="unsafe")
    is_surface = np.zeros(mask.shape, bool)
    for axis in range(mask.ndim):
        values, flags = np.moveaxis(classes, axis, 0), np.moveaxis(is_surface, axis, 0)
        is_different = values[1:] != values[:-1]
        flags[1:] |= is_different
        flags[:-1] |= is_different
        flags[[0, -1]] = True
    classes *= is_surface
    return ndimage.value_indices(classes, ignore_value=0)


def _compute_surface_scores(surfaces: Sequence[NDArray[Any]], tolerance: float) -> tuple[float, float]:
    """Return HD95 and surface Dice of two non-empty ``(point, axis)`` arrays."""
    distances = [KDTree(target, balanced_tree=False).query(source)[0] for source, target in permutations(surfaces)]
    hd95 = max(float(np.percentile(directed, _PERCENTILE)) for directed in distances)
    return hd95, float((np.concatenate(distances) <= tolerance * _ROUNDING_FACTOR).mean())


def compute_class_surface_scores(
    prediction: NDArray[Any], label: NDArray[Any], class_count: int, spacing: Sequence[float], tolerance: float | None
) -> list[tuple[float, float] | None]:
    """Return HD95 and surface Dice of each foreground class index, or None if it is in neither mask."""
    tolerance = _DEFAULT_TOLERANCE_PIXELS * min(spacing) if tolerance is None else tolerance
    diagonal = float(np.linalg.norm(np.multiply(label.shape, spacing)))
    class_surfaces = [_find_class_surfaces(mask, class_count) for mask in (prediction, label)]
    scores: list[tuple[float, float] | None] = []
    for index in range(1, class_count):
        surfaces = [np.stack(indices[index], 1) * spacing for indices in class_surfaces if index in indices]
        if len(surfaces) < 2:
            scores.append((diagonal, 0.0) if surfaces else None)
        else:
            scores.append(_compute_surface_scores(surfaces, tolerance))
    return scores


class SurfaceScores(CaseMetric):
    """``hd95`` and ``surface_dice``: per case, averaged over foreground classes, then over cases.

    Distances are in millimetres if the input has a ``spacing``, and else in pixels. A class absent from both masks is
    excluded. If it is absent from one, its surface Dice is 0 and its HD95 is the image's diagonal. Ignored pixels are
    background in both masks. With several foreground classes, the keys ``<metric>_<key>`` have the values of each.

    Args:
        class_keys: as for :class:`Overlap`.
        tolerance: of the surface Dice, in the distances' unit. The default is 2 pixels along the case's finest axis.
    """

    def __init__(self, class_keys: Sequence[int | str] | None = None, *, tolerance: float | None = None) -> None:
        super().__init__()
        self.class_keys = class_keys
        self.tolerance = tolerance

    def update(self, inputs: MetricInput) -> None:
        predictions = inputs.opinion.prediction.masked_fill(inputs.label == IGNORE_INDEX, 0)[:, 0].cpu().numpy()
        labels = inputs.label[:, 0].cpu().numpy()
        spacing = inputs.spacing or (1.0,) * (labels.ndim - 1)
        class_keys = (self.class_keys or range(inputs.class_count))[1:]
        for name, prediction, label in zip(inputs.names, predictions, labels, strict=True):
            scores = compute_class_surface_scores(prediction, label, inputs.class_count, spacing, self.tolerance)
            row: MetricValues = {"case": name}
            for index, metric_key in enumerate(_KEYS):
                values = [None if score is None else score[index] for score in scores]
                row |= summarize_classes(metric_key, class_keys, values)
            self.add(rows=[row | {"distance_unit": "mm" if inputs.spacing else "pixels"}])

    def compute(self) -> MetricValues:
        return {column: self.compute_mean(column) for column in self.rows[0] if column.startswith(_KEYS)}
