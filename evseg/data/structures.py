"""The widths, positions and shapes of the classes in 2D masks, which limit downscaling and mirroring."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage
from scipy.spatial.distance import cdist

from evseg.data.cases import Case, read_case_mask
from evseg.io.masks import decode_label
from evseg.plan import MaskEncoding

_SILHOUETTE_SIZE = (16, 16)
_SIDE_PATTERN = re.compile(r"(?<![a-z])(left|right|l|r|lt|rt|links|rechts|sinister|dexter)(?![a-z])")
_MIN_AGREEMENT = 0.9
_MIN_PAIR_OFFSET = 0.1
_MIN_CENTER_OFFSET = 0.15
_MIN_CENTER_CASE_COUNT = 4
_MAX_MIRRORED_DISTANCE = 0.5
"""Between one class's flipped template and another's, relative to the distance without the flip."""
_MIN_TEMPLATE_DISTANCE = 0.01


class Structure(NamedTuple):
    """One class in one mask.

    Attributes:
        width: twice the area over the perimeter, in pixels: the width of a band, and the radius of a disc.
        center: the centroid's offset from the image center, as fractions of the height and the width.
        silhouette: the class within its bounding box, resized, in [0, 1].
    """

    width: float
    center: NDArray[np.float64]
    silhouette: NDArray[Any]


def measure_structures(case: Case, encoding: MaskEncoding, class_names: Sequence[str]) -> dict[int, Structure]:
    """Return the structure of each foreground class index in a 2D mask file. Touching instances are separate."""
    classes, instances = decode_label(read_case_mask(case), encoding, class_names, case.label)
    regions = classes if instances is None else instances
    is_boundary = np.zeros(classes.shape, bool)
    for current, previous in ((np.s_[1:], np.s_[:-1]), (np.s_[:, 1:], np.s_[:, :-1])):
        is_different = regions[current] != regions[previous]
        is_boundary[current] |= is_different
        is_boundary[previous] |= is_different
    structures = {}
    for index, box in enumerate(ndimage.find_objects(classes), 1):
        if box is not None:
            is_inside = classes[box] == index
            perimeter = int(np.count_nonzero(is_inside & is_boundary[box]))
            centroid = [
                np.average(np.arange(span.start, span.stop) + 0.5, weights=is_inside.sum(1 - axis))
                for axis, span in enumerate(box)
            ]
            silhouette = Image.fromarray(is_inside.view(np.uint8) * 255).resize(_SILHOUETTE_SIZE, Image.Resampling.BOX)
            width = 2 * int(is_inside.sum()) / max(perimeter, 1)
            structures[index] = Structure(width, np.divide(centroid, classes.shape) - 0.5, np.array(silhouette) / 255)
    return structures


def find_laterality_reason(class_names: Sequence[str]) -> str | None:
    """Return why the names rule out mirroring, or None if they do not."""
    for name in class_names:
        if _SIDE_PATTERN.search(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()):
            return f"the class name {name!r} specifies a side"
    return None


def find_mirrored_templates(templates: Mapping[str, NDArray[Any]], axes: Sequence[int]) -> str | None:
    """Return which class's mean image is another's when flipped along one of ``axes``, or None if none is."""
    if len(templates) < 2:
        return None
    names = list(templates)
    stacked = np.stack(list(templates.values()))
    flat = stacked.reshape(len(names), -1)
    distances = cdist(flat, flat)
    is_distinct = distances > _MIN_TEMPLATE_DISTANCE * flat.shape[1] ** 0.5
    for axis in axes:
        mirrored_distances = cdist(np.flip(stacked, axis).reshape(flat.shape), flat)
        for first, second in np.argwhere(is_distinct & (mirrored_distances < _MAX_MIRRORED_DISTANCE * distances)):
            return f"{names[first]!r} and {names[second]!r} are mirror images"
    return None


def _is_one_sided(offsets: Sequence[NDArray[np.float64]], min_offset: float) -> bool:
    """Return whether nearly all ``(row, column)`` offsets exceed ``min_offset`` in the same direction."""
    signed_offsets = np.concatenate([offsets, np.negative(offsets)], 1)
    return bool((signed_offsets > min_offset).mean(0).max() >= _MIN_AGREEMENT)


def find_asymmetry(cases: Sequence[Mapping[int, Structure]], class_names: Sequence[str]) -> str | None:
    """Return why a flip would change a pixel's class, or None if names, positions and shapes give no reason."""
    if reason := find_laterality_reason(class_names):
        return reason
    structures_by_class = defaultdict(list)
    offsets_by_pair = defaultdict(list)
    for structures in cases:
        for index, structure in structures.items():
            structures_by_class[index].append(structure)
        for first, second in combinations(structures, 2):
            offsets_by_pair[first, second].append(structures[first].center - structures[second].center)
    for (first, second), offsets in offsets_by_pair.items():
        if len(offsets) >= min(len(cases), _MIN_CENTER_CASE_COUNT) and _is_one_sided(offsets, _MIN_PAIR_OFFSET):
            return f"{class_names[first]!r} is always on the same side of {class_names[second]!r}"
    templates = {}
    for index, items in structures_by_class.items():
        if len(items) >= _MIN_CENTER_CASE_COUNT and _is_one_sided([item.center for item in items], _MIN_CENTER_OFFSET):
            return f"{class_names[index]!r} is always on the same side of the image"
        templates[class_names[index]] = np.mean([item.silhouette for item in items], 0)
    return find_mirrored_templates(templates, axes=(-1, -2))
