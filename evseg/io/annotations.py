"""Annotations are masks that identify their classes only by name, such as GeoJSON, DICOM SEG and RTSTRUCT."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evseg.io.scan import Scan
from evseg.utils.errors import UserError
from evseg.utils.labels import IGNORE_INDEX

UNCLASSIFIED = ""
"""The name of an object without a class. It belongs to the foreground class if there is only one."""

SELECTION_ADVICE = "list the classes to read with --segments"


def number_segments(names: Iterable[str], selection: Sequence[str]) -> dict[str, int]:
    """Return a value from 1 for each of ``names`` that ``selection`` lists, or for all if it is empty.

    The values follow the order of ``selection``, or else of ``names``. Names that differ only in case share a value.
    """
    names = list(names)
    keys = list(dict.fromkeys(name.casefold() for name in selection or names))
    if UNCLASSIFIED in names and UNCLASSIFIED not in keys:
        keys.append(UNCLASSIFIED)
    return {name: keys.index(name.casefold()) + 1 for name in names if name.casefold() in keys}


class SegmentCanvas:
    """Merges a file's segments into one array of values. Where selected segments overlap, the later one is kept.

    Args:
        path: the file, for messages.
        shape: of the array.
        names: of all segments in the file.
        selection: the names to read. If it is empty, all are read, and an overlap is refused.
    """

    def __init__(self, path: Path, shape: Sequence[int], names: Collection[str], selection: Sequence[str]) -> None:
        self.path = path
        self.pixels = np.zeros(shape, np.int32)
        self.values = number_segments(names, selection)
        self.names = {value: name for name, value in self.values.items()}
        self._allows_overlap = bool(selection)
        if names and not self.values:
            raise UserError(f"{path}: has none of segments={list(selection)}. It has {', '.join(map(repr, names))}.")

    def add_segment(self, name: str, box: Any, is_inside: NDArray[np.bool_]) -> None:
        """``is_inside`` has the shape of ``pixels[box]``, and ``name`` is a key of ``values``."""
        value = self.values[name]
        region = self.pixels[box]
        previous = region[is_inside]
        if not self._allows_overlap and (other_value := previous[previous != value].max(initial=0)):
            raise UserError(
                f"{self.path}: the segments {self.names[other_value]!r} and {name!r} overlap, but a voxel has one "
                f"class. Subtract one from the other, or {SELECTION_ADVICE}, outermost first."
            )
        region[is_inside] = np.maximum(previous, value)


def find_class_index(name: str, class_names: Sequence[str], source: object) -> int:
    """Return the index of the class ``name``, ignoring case. ``class_names`` starts with the background."""
    keys = [class_name.casefold() for class_name in class_names]
    if name.casefold() in keys:
        return keys.index(name.casefold())
    description = f"the segment {name!r}" if name else "an unclassified object"
    raise UserError(
        f"{source}: contains {description}, but the classes are {', '.join(class_names[1:])}. "
        f"Rename or remove it, or {SELECTION_ADVICE}."
    )


def name_mask_values(mask: Scan, class_names: Sequence[str], class_values: Sequence[int], source: object) -> Scan:
    """Return an edited ``_seg`` map as an annotation with the model's classes. Other names are kept.

    3D Slicer calls the values of such a map ``Segment_1``, ``Segment_2`` and so on.
    """
    names_by_value = dict(zip(class_values, class_names, strict=True))
    if mask.segment_names is not None:
        default_names = {(value, f"Segment_{value}"): name for value, name in names_by_value.items()}
        names = {
            value: class_names[1]
            if len(class_names) == 2 and re.fullmatch(r"Segment_\d+", name)
            else default_names.get((value, name), name)
            for value, name in mask.segment_names.items()
        }
        return replace(mask, segment_names=names, is_annotation=True)
    values = np.unique(mask.pixels)
    if list(class_values) == [0, 1] and np.count_nonzero(values) == 1:  # an editor may paint with 255
        names_by_value[values.max()] = class_names[1]
    if unknown_values := set(values.tolist()) - names_by_value.keys():
        raise UserError(f"{source}: contains the value {min(unknown_values)}, but the classes are {names_by_value}.")
    indices = np.array([class_names.index(names_by_value[value]) for value in values], np.int32)
    names = dict(enumerate(class_names[1:], 1))
    return replace(mask, pixels=indices[values.searchsorted(mask.pixels)], segment_names=names, is_annotation=True)


def decode_annotation(mask: Scan, class_names: Sequence[str], source: object) -> NDArray[np.int32]:
    """Return ``(*spatial)`` class indices. With one foreground class, every segment but the background belongs to it.

    ``check_annotation_names`` decides beforehand, from all masks, whether that is ambiguous.
    """
    values = mask.pixels[0]
    classes = np.where(values == IGNORE_INDEX, IGNORE_INDEX, 0).astype(np.int32)
    for value, name in (mask.segment_names or {}).items():
        if (is_inside := values == value).any():
            is_only_class = len(class_names) == 2 and name.casefold() != class_names[0].casefold()
            classes[is_inside] = 1 if is_only_class else find_class_index(name, class_names, source)
    return classes
