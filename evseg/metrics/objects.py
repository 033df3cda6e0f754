"""The object-level metrics of the GlaS challenge (Sirinukunwattana et al., arXiv:1603.00275)."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage, sparse
from scipy.spatial import KDTree
from skimage.segmentation import relabel_sequential
from torch import Tensor

from evseg.metrics.base import CaseMetric, MetricInput, MetricValues, Replicates, divide_or_none
from evseg.transforms.instances import SeparateInstances, get_instance_classes
from evseg.utils.errors import UserError
from evseg.utils.labels import IGNORE_INDEX

_PYRAMID_FACTOR = 4
_MAX_TOP_LEVEL_CELLS = 256
_BOUND_TOLERANCE = 1e-6


class _InstanceMask:
    """An instance mask with consecutive ids. The instance with index ``i`` has the id ``i + 1``."""

    def __init__(self, ids: NDArray[np.integer], spacing: Sequence[float] | None) -> None:
        self.spacing = np.array(spacing or [1.0] * ids.ndim)
        self.ids = ids.clip(0)
        if self.ids.max() > ids.size:  # bincount would allocate an entry for every smaller id
            self.ids = relabel_sequential(self.ids)[0]
        areas = np.bincount(self.ids.ravel())[1:]
        if not areas.all():
            self.ids = np.append(0, np.cumsum(areas > 0)).astype(np.int32)[self.ids]
        self.areas = areas[areas > 0]
        self.slices = ndimage.find_objects(self.ids)
        self.boxes = np.array([[(axis.start, axis.stop) for axis in slices] for slices in self.slices])
        self.get_boundary_tree = cache(self._build_boundary_tree)
        self.get_pyramid = cache(self._build_pyramid)

    def _build_pyramid(self, index: int) -> list[NDArray[np.bool_]]:
        """Return the instance's mask within its box, and successive max-poolings of it."""
        levels = [self.ids[self.slices[index]] == index + 1]
        while levels[-1].size > _MAX_TOP_LEVEL_CELLS:
            level = np.pad(levels[-1], [(0, -size % _PYRAMID_FACTOR) for size in levels[-1].shape])
            levels[-1] = level
            for axis in range(level.ndim):
                level = np.logical_or.reduce(
                    [level.swapaxes(0, axis)[offset::_PYRAMID_FACTOR] for offset in range(_PYRAMID_FACTOR)]
                ).swapaxes(0, axis)
            levels.append(level)
        return levels

    def _build_boundary_tree(self, index: int) -> KDTree:
        mask = np.pad(self.get_pyramid(index)[0], 1)
        is_interior = mask.copy()
        for axis in range(mask.ndim):
            is_interior &= np.roll(mask, 1, axis) & np.roll(mask, -1, axis)
        points = np.argwhere(mask & ~is_interior) - 1 + self.boxes[index, :, 0]
        return KDTree(points * self.spacing, balanced_tree=False)

    def compute_distances(self, points: NDArray[np.intp], index: int) -> NDArray[np.float64]:
        """Return the distance from each of the ``(point, axis)`` pixels to an instance."""
        distances = np.zeros(len(points))
        is_outside = self.ids[tuple(points.T)] != index + 1
        if is_outside.any():
            distances[is_outside] = self.get_boundary_tree(index).query(points[is_outside] * self.spacing)[0]
        return distances


def _compute_directed_hausdorff(
    source: _InstanceMask, source_index: int, target: _InstanceMask, target_index: int
) -> float:
    """Return the maximum distance from a pixel of the source instance to the target instance.

    This is an exact branch and bound on the source's pyramid. By the triangle inequality, the distances within a
    cell differ from that of its center by at most the cell's radius.
    """
    pyramid = source.get_pyramid(source_index)
    start, stop = source.boxes[source_index].T
    child_offsets = np.indices([_PYRAMID_FACTOR] * len(start)).reshape(len(start), -1).T
    cells = np.argwhere(pyramid[-1])
    for level in range(len(pyramid) - 1, 0, -1):
        cell_size = _PYRAMID_FACTOR**level
        centers = np.minimum(start + cells * cell_size + cell_size // 2, stop - 1)
        distances = target.compute_distances(centers, target_index)
        diameter = cell_size * np.linalg.norm(source.spacing) + _BOUND_TOLERANCE
        cells = cells[distances >= distances.max() - diameter]
        cells = (_PYRAMID_FACTOR * cells[:, None] + child_offsets).reshape(-1, len(start))
        cells = cells[pyramid[level - 1][tuple(cells.T)]]
    return float(target.compute_distances(start + cells, target_index).max())


def _compute_min_hausdorff(
    source: _InstanceMask, source_index: int, target: _InstanceMask, compute_hausdorff: Callable[[int, int], float]
) -> float:
    """Return the distance to the nearest target instance. Bounding boxes give lower bounds that prune most pairs."""
    lower_bounds = (np.abs(target.boxes - source.boxes[source_index]).max(2) * source.spacing).max(1)
    min_distance = np.inf
    for target_index in lower_bounds.argsort():
        if lower_bounds[target_index] >= min_distance:
            break
        min_distance = min(min_distance, compute_hausdorff(source_index, int(target_index)))
    return min_distance


def _match_instances(
    source: _InstanceMask,
    target: _InstanceMask,
    intersections: sparse.csr_array,
    compute_hausdorff: Callable[[int, int], float],
) -> tuple[float, float, list[int]]:
    """Match each source instance with the target instance that it overlaps most.

    Returns:
        The area-weighted sums of Dice and of Hausdorff distance, and the target index of each match
        that covers at least half of the target instance.
    """
    dice_sum = 0.0
    distance_sum = 0.0
    detected_indices = []
    for source_index, area in enumerate(source.areas):
        row = slice(*intersections.indptr[source_index : source_index + 2])
        if row.stop > row.start:
            best_entry = intersections.data[row].argmax()
            target_index = int(intersections.indices[row][best_entry])
            intersection = intersections.data[row][best_entry]
            dice_sum += area * 2 * intersection / (area + target.areas[target_index])
            distance_sum += area * compute_hausdorff(source_index, target_index)
            if 2 * intersection >= target.areas[target_index]:
                detected_indices.append(target_index)
        elif len(target.areas):
            distance_sum += area * _compute_min_hausdorff(source, source_index, target, compute_hausdorff)
        else:
            distance_sum += area * np.linalg.norm(source.ids.shape * source.spacing)
    return float(dice_sum), float(distance_sum), detected_indices


def _count_intersections(first: _InstanceMask, second: _InstanceMask) -> sparse.csr_array:
    """Return the common pixel count of each pair of instances. Runs of equal pairs are summed as one entry."""
    first_ids, second_ids = first.ids.ravel(), second.ids.ravel()
    is_changed = (first_ids[1:] != first_ids[:-1]) | (second_ids[1:] != second_ids[:-1])
    starts = np.append(0, np.flatnonzero(is_changed) + 1)
    lengths = np.diff(starts, append=len(first_ids)).astype(float)
    shape = (len(first.areas) + 1, len(second.areas) + 1)
    return sparse.csr_array((lengths, (first_ids[starts], second_ids[starts])), shape=shape)[1:, 1:]


def compute_object_sums(
    predicted_ids: NDArray[np.integer], true_ids: NDArray[np.integer], spacing: Sequence[float] | None = None
) -> NDArray[np.float64]:
    """Return one image's additive statistics, ``(2, 5)``.

    The rows are the predicted and the true instances. The columns are the instance count, the matched count, the area,
    and the area-weighted sums of Dice and Hausdorff distance. If the other mask is empty, an instance's distance is
    the image diagonal. Distances are in the unit of ``spacing``, and in pixels without it.
    """
    predicted = _InstanceMask(predicted_ids, spacing)
    true = _InstanceMask(true_ids, spacing)
    intersections = _count_intersections(predicted, true)

    @cache
    def compute_hausdorff(predicted_index: int, true_index: int) -> float:
        return max(
            _compute_directed_hausdorff(predicted, predicted_index, true, true_index),
            _compute_directed_hausdorff(true, true_index, predicted, predicted_index),
        )

    def compute_transposed_hausdorff(true_index: int, predicted_index: int) -> float:
        return compute_hausdorff(predicted_index, true_index)

    *predicted_sums, detected_indices = _match_instances(predicted, true, intersections, compute_hausdorff)
    *true_sums, _ = _match_instances(true, predicted, intersections.T.tocsr(), compute_transposed_hausdorff)
    return np.array(
        [
            [len(predicted.areas), len(detected_indices), predicted.areas.sum(), *predicted_sums],
            [len(true.areas), len(set(detected_indices)), true.areas.sum(), *true_sums],
        ]
    )


def compute_object_metrics(sums: NDArray[np.float64]) -> MetricValues:
    """Return the metrics, given :func:`compute_object_sums` of one image or summed over images."""
    counts, matched_counts, areas, dice_sums, distance_sums = sums.T
    true_positive_count = matched_counts[0]
    unmatched_count = (counts - matched_counts).sum()
    is_present = areas > 0
    return {
        "object_f1": divide_or_none(2 * true_positive_count, 2 * true_positive_count + unmatched_count),
        "object_dice": divide_or_none((dice_sums[is_present] / areas[is_present]).sum(), is_present.sum()),
        "object_hausdorff": divide_or_none((distance_sums[is_present] / areas[is_present]).sum(), is_present.sum()),
    }


def _split_by_class(ids: NDArray[Any], classes: NDArray[Any], class_count: int) -> Iterator[NDArray[Any]]:
    """Yield the instance ids of each foreground class."""
    if class_count == 2:
        yield ids
        return
    ids = ids.clip(0)
    pixel_classes = np.append(0, get_instance_classes(ids, classes))[ids]
    for class_index in range(1, class_count):
        yield ids * (pixel_classes == class_index)


class ObjectScores(CaseMetric):
    """``object_f1``, ``object_dice``, ``object_hausdorff`` and ``count_error``, against the input's ``instances``.

    Objects match only within a class, and with several foreground classes ``object_f1_<key>`` is the F1 of one.
    Distances are in pixels in 2D, and in millimetres in volumes with a ``spacing``. Ignored pixels are background.
    The core logit is the channel after the class logits, or the last channel if all are class logits.

    Args:
        separate: computes predicted instance ids from the class indices and the core probability.
        class_keys: as for :class:`Overlap`.
    """

    requires_scores = True

    def __init__(self, *, separate: SeparateInstances, class_keys: Sequence[int | str] | None = None) -> None:
        super().__init__()
        self.separate = separate
        self.class_keys = class_keys

    def _compute_values(self, class_sums: NDArray[np.float64]) -> MetricValues:
        values = compute_object_metrics(class_sums.sum(0))
        if len(class_sums) > 1:
            for key, sums in zip((self.class_keys or range(len(class_sums) + 1))[1:], class_sums, strict=True):
                values[f"object_f1_{key}"] = compute_object_metrics(sums)["object_f1"]
        return values

    def update(self, inputs: MetricInput) -> None:
        instances = inputs.instances
        if instances is None or instances.shape != inputs.label.shape:
            raise UserError(
                f"ObjectScores requires the batch key 'instances', with instance ids of shape "
                f"{tuple(inputs.label.shape)}; got {None if instances is None else tuple(instances.shape)}."
            )
        core_probability = inputs.core_probability[:, 0].cpu().numpy()
        predictions = inputs.opinion.prediction.masked_fill(inputs.label == IGNORE_INDEX, 0)[:, 0].cpu().numpy()
        labels = inputs.label[:, 0].cpu().numpy()
        true_ids = instances[:, 0].int().cpu().numpy()
        spacing = inputs.spacing if labels.ndim == 4 else None
        for index, name in enumerate(inputs.names):
            predicted_ids = self.separate(predictions[index], core_probability[index], inputs.pixel_area)
            class_pairs = zip(
                _split_by_class(predicted_ids, predictions[index], inputs.class_count),
                _split_by_class(true_ids[index], labels[index], inputs.class_count),
                strict=True,
            )
            sums = np.array([compute_object_sums(*pair, spacing) for pair in class_pairs])
            count, true_count = sums[:, :, 0].sum(0).astype(int).tolist()
            counts = {"count": count, "true_count": true_count, "count_error": abs(count - true_count)}
            self.add(rows=[{"case": name, **self._compute_values(sums), **counts, "_sums": sums}])

    def compute(self) -> MetricValues:
        values = self._compute_values(np.sum([row["_sums"] for row in self.rows], 0))
        return values | {"count_error": self.compute_mean("count_error")}

    def compute_replicates(self, weights: Tensor) -> Replicates:
        replicate_sums = np.tensordot(weights.numpy().T, [row["_sums"] for row in self.rows], 1)
        values = [self._compute_values(sums) for sums in replicate_sums]
        pooled = {key: torch.from_numpy(np.array([entry[key] for entry in values], float)) for key in values[0]}
        return super().compute_replicates(weights) | pooled
