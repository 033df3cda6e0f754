"""How strongly a prediction contradicts a mask.

A low Dice alone mostly finds the model's own failures, which are too large or too small but in the right position, and
it hardly changes if one of many objects is missing. Position and objects are therefore scored separately.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import fft

from evseg.transforms.instances import get_instance_classes, label_components
from evseg.utils.labels import IGNORE_INDEX

_OBJECT_WEIGHT = 0.25
_OVERLAP_WEIGHT = 0.25
_FULL_WEIGHT_OBJECT_FRACTION = 0.05
_FULL_WEIGHT_OBJECT_PIXELS = 16
"""An object counts less if it is smaller than this, or than the fraction above of its class."""
_MAX_CORRELATED_PIXELS = 2**20
_MIN_CORRELATION = 1e-3
_MIN_REPORTED_SCORE = 0.01

Array = NDArray[Any]


class _Finding(NamedTuple):
    score: float
    kind: str
    class_index: int | None = None


@dataclass(frozen=True)
class MaskComparison:
    """
    Attributes:
        suspicion: from 0 to 1. It ranks the cases, and is not a probability.
        finding: its largest term in words, or None if every term is negligible.
        dice: of the prediction and the mask, averaged over the foreground classes in either; 1 if there are none.
    """

    suspicion: float
    finding: str | None
    dice: float


def _compute_misplacement(mask: Array, probability: Array) -> float:
    """Return the fraction of its best correlation with ``probability``, over all cyclic shifts, that ``mask`` lacks."""
    spectrum = fft.rfftn(probability - probability.mean()) * fft.rfftn(mask.astype(np.float32)).conj()
    correlation = fft.irfftn(spectrum, mask.shape)
    peak = float(correlation.max())
    return 1 - max(float(correlation.flat[0]), 0) / peak if peak > _MIN_CORRELATION else 0.0


def _find_misplaced_classes(label: Array, prediction: Array, confidence: Array, class_count: int) -> Iterator[_Finding]:
    strides = np.ones(label.ndim, int)
    while (shape := np.ceil(label.shape / strides)).prod() > _MAX_CORRELATED_PIXELS:
        strides[shape.argmax()] += 1
    region = tuple(slice(None, None, stride) for stride in strides)
    label, prediction, confidence = label[region], prediction[region], confidence[region]
    other_probability = (1 - confidence) / (class_count - 1) * (label != IGNORE_INDEX)
    for class_index in np.unique(label[label > 0]).tolist():
        probability = np.where(prediction == class_index, confidence, other_probability)
        yield _Finding(_compute_misplacement(label == class_index, probability), "misplaced", class_index)


def _compute_contact_fractions(components: Array, classes: Array, component_count: int) -> Array:
    """Return the fraction of each component's boundary at which its class continues."""
    boundary_counts, contact_counts = np.zeros((2, component_count + 1))
    for axis in range(components.ndim):
        ids, values = np.moveaxis(components, axis, 0), np.moveaxis(classes, axis, 0)
        is_boundary = ids[1:] != ids[:-1]
        is_contact = (values[1:] == values[:-1])[is_boundary]
        for side_ids in (ids[1:][is_boundary], ids[:-1][is_boundary]):
            boundary_counts += np.bincount(side_ids, minlength=component_count + 1)
            contact_counts += np.bincount(side_ids, is_contact, component_count + 1)
    return (contact_counts / boundary_counts.clip(1))[1:]


def _find_unmatched_object(classes: Array, other_classes: Array, confidence: Array, kind: str) -> _Finding:
    """Return the part of ``classes`` that ``other_classes`` lacks, and that is most clearly an object of its own.

    An object that touches its neighbours has little contact with the agreed region, but a boundary error has half.
    """
    components = label_components(classes * (classes != other_classes))
    is_inside = components > 0
    indices = components[is_inside] - 1
    if not indices.size:
        return _Finding(0.0, kind)
    sizes = np.bincount(indices)
    separations = (1 - 2 * _compute_contact_fractions(components, classes, len(sizes))).clip(0)
    margins = np.bincount(indices, (2 * confidence[is_inside] - 1).clip(0)) / sizes
    class_indices = get_instance_classes(components, classes)
    class_sizes = np.bincount(classes[classes > 0])[class_indices]
    size_weights = (sizes / (_FULL_WEIGHT_OBJECT_FRACTION * class_sizes).clip(_FULL_WEIGHT_OBJECT_PIXELS)).clip(max=1)
    scores = _OBJECT_WEIGHT * (separations * margins) ** 2 * size_weights
    return _Finding(float(scores.max()), kind, int(class_indices[scores.argmax()]))


def _compute_dice(label: Array, prediction: Array, class_count: int) -> float:
    intersections, label_sizes, predicted_sizes = (
        np.bincount(classes[classes > 0], minlength=class_count)
        for classes in (label[label == prediction], label, prediction)
    )
    size_sums = label_sizes + predicted_sizes
    is_present = size_sums > 0
    return float(np.mean(2 * intersections[is_present] / size_sums[is_present])) if is_present.any() else 1.0


def compare_mask(
    label: Array, prediction: Array, confidence: Array, predicted_dice: float, class_names: Sequence[str]
) -> MaskComparison:
    """
    Args:
        label: ``(*spatial)`` class indices, or ``IGNORE_INDEX``.
        prediction: class indices in the same shape.
        confidence: the probability of each predicted class.
        predicted_dice: the Dice that the model expects against a correct mask.
        class_names: background first.
    """
    prediction = np.where(label == IGNORE_INDEX, label, prediction)
    dice = _compute_dice(label, prediction, len(class_names))
    findings = [
        _find_unmatched_object(prediction, label, confidence, "missing object"),
        _find_unmatched_object(label, prediction, confidence, "extra object"),
        _Finding(_OVERLAP_WEIGHT * max(predicted_dice - dice, 0), "low overlap"),
    ]
    misplaced_classes = _find_misplaced_classes(label, prediction, confidence, len(class_names))
    findings += sorted(misplaced_classes)[-1:]
    largest = max(findings, key=lambda finding: finding.score)
    is_class_named = largest.class_index is not None and len(class_names) > 2
    description = f"{largest.kind} ({class_names[largest.class_index or 0]})" if is_class_named else largest.kind
    return MaskComparison(
        suspicion=1 - math.prod(1 - finding.score for finding in findings),
        finding=description if largest.score >= _MIN_REPORTED_SCORE else None,
        dice=dice,
    )
