"""Reads mask files, and decodes them to class indices."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evseg.io.annotations import decode_annotation
from evseg.io.geometry import to_canonical
from evseg.io.mask_blending import find_blended_values
from evseg.io.mask_values import MIN_FOREGROUND_BRIGHTNESS, compute_brightness, format_mask_values, pack_rgb
from evseg.io.paths import NRRD_SUFFIXES, get_suffix
from evseg.io.reader import read_file
from evseg.io.scan import Scan, get_white_level, wrap_read_errors
from evseg.io.segments import merge_segments
from evseg.plan import MaskEncoding
from evseg.utils.errors import UserError
from evseg.utils.labels import IGNORE_INDEX

MASK_KINDS = ("binary", "instances", "classes")

_INTEGER_TOLERANCE = 1e-3
_OVERSHOOT_TOLERANCE = 0.25
"""How far interpolation may move the values of a binary mask outside [0, 1]."""


def read_mask(path: Path, segments: Sequence[str] = ()) -> Scan:
    """Read a mask as ``(1, *spatial)`` int32 values. Palette indices are resolved to colors; the palette is kept.

    ``segments`` selects among those of a 3D Slicer segmentation.
    """
    scan = read_file(path, is_mask=True)
    if get_suffix(path) in NRRD_SUFFIXES:
        with wrap_read_errors(path):
            scan = merge_segments(scan, path, segments)
    pixels = scan.pixels
    if (palette := scan.palette) is not None:
        indices = np.unique(pixels)
        if indices[-1] >= len(palette) or len(np.unique(palette[indices], axis=0)) < len(indices):
            scan = replace(scan, palette=None)  # the colors do not identify the classes, so the indices are kept
        else:
            pixels = np.moveaxis(palette[pixels[0]], -1, 0)
    return replace(scan, pixels=to_mask_values(pixels, path))


def to_mask_values(pixels: NDArray[Any], source: object) -> NDArray[np.int32]:
    """Convert ``(channel, *spatial)`` pixels to ``(1, *spatial)`` integers. A 2D RGB mask is packed."""
    if len(pixels) > 1 and (pixels == pixels[:1]).all():
        pixels = pixels[:1]
    elif len(pixels) == 3 and pixels.ndim == 3:
        if pixels.dtype != np.uint8:
            pixels = (pixels * (255 / get_white_level(pixels))).round()
        pixels = pack_rgb(pixels)[None]
    if len(pixels) != 1:
        raise UserError(f"{source}: has {len(pixels)} channels; expected one channel of class values, or 2D RGB.")
    if not np.can_cast(pixels.dtype, np.int32) and pixels.max() > np.iinfo(np.int32).max:
        raise UserError(f"{source}: contains the value {pixels.max()}, which exceeds 2147483647. Renumber the labels.")
    if pixels.dtype.kind != "f":
        return pixels.astype(np.int32)
    if np.abs(pixels - pixels.round()).max() > _INTEGER_TOLERANCE:
        maximum = pixels.max()
        is_unit_range = maximum <= 1 + _OVERSHOOT_TOLERANCE
        if pixels.min() < -_OVERSHOOT_TOLERANCE or (not is_unit_range and maximum < MIN_FOREGROUND_BRIGHTNESS):
            raise UserError(
                f"{source}: contains non-integer values up to {maximum:g}. "
                "Resample masks with nearest-neighbor interpolation."
            )
        pixels = pixels.clip(0, 1) * 255 if is_unit_range else pixels.clip(0)
    return pixels.round().astype(np.int32)


def to_class_indices(pixels: NDArray[Any], values: Sequence[int]) -> NDArray[np.intp]:
    """Return the index of each pixel's value in ``values``, which must contain all of them."""
    order = np.argsort(values)
    return order[np.searchsorted(values, pixels, sorter=order)]


def _decode_classes(
    values: NDArray[np.int32], encoding: MaskEncoding, source: object, segment_names: Mapping[int, str] | None
) -> NDArray[Any]:
    present_values = np.unique(values).tolist()
    indices_by_value = {value: index for index, value in enumerate(encoding.values)}
    if encoding.segments and segment_names:
        indices_by_name = {name.casefold(): index for index, name in enumerate(encoding.segments, 1)}
        indices_by_value = {0: 0}
        for value in segment_names.keys() & present_values:
            if segment_names[value].casefold() not in indices_by_name:
                raise UserError(
                    f"{source}: contains the segment {segment_names[value]!r}, but the classes are "
                    f"{', '.join(encoding.segments)}. Rename or remove it."
                )
            indices_by_value[value] = indices_by_name[segment_names[value].casefold()]
    if not indices_by_value.keys() >= set(present_values):
        raise UserError(
            f"{source}: contains the values {format_mask_values(present_values)}, but the class values are "
            f"{format_mask_values(indices_by_value)}. Use only those values, or exclude one with --ignore_value."
        )
    return np.array([indices_by_value[value] for value in present_values])[np.searchsorted(present_values, values)]


def _decode_foreground(
    values: NDArray[np.int32], encoding: MaskEncoding, source: object
) -> tuple[NDArray[np.bool_], NDArray[np.int32] | None]:
    if encoding.values[0]:  # colors on a white background
        values = np.where(values == encoding.values[0], 0, np.maximum(values, 1))
    present_values, counts = np.unique(values, return_counts=True)
    is_multivalued = len(present_values) > 2
    maximum = compute_brightness(present_values).max()
    if encoding.kind == "instances":
        may_be_blended = encoding.threshold is None and is_multivalued and maximum >= MIN_FOREGROUND_BRIGHTNESS
        if not may_be_blended or find_blended_values(values, source, present_values, counts) is None:
            object_values = np.union1d(0, present_values.clip(0))
            has_instances = len(object_values) > 2
            # Consecutive ids, because float32 targets do not represent packed colors exactly.
            return values > 0, np.searchsorted(object_values, values).astype(np.int32) if has_instances else None
    if encoding.threshold is not None and maximum > 1:
        return compute_brightness(values) > encoding.threshold, None
    if is_multivalued and maximum < MIN_FOREGROUND_BRIGHTNESS:
        raise UserError(
            f"{source}: contains the values {format_mask_values(present_values.tolist())}, "
            "but a binary mask is expected. Use 0 and 1."
        )
    return compute_brightness(values) > maximum / 2, None


def decode_mask(
    values: NDArray[np.int32], encoding: MaskEncoding, source: object, segment_names: Mapping[int, str] | None = None
) -> tuple[NDArray[np.int32], NDArray[np.int32] | None]:
    """Decode ``(*spatial)`` mask values. ``source`` is the mask's file, and ``segment_names`` is from its header.

    Returns:
        The class indices, with ``IGNORE_INDEX`` at ignored pixels; and consecutive instance ids, or None if the
        encoding has none or the mask has at most one foreground value.
    """
    is_ignored = values == encoding.ignore
    values = np.where(is_ignored, encoding.values[0], values)
    if encoding.kind == "classes":
        classes, instances = _decode_classes(values, encoding, source, segment_names), None
    else:
        classes, instances = _decode_foreground(values, encoding, source)
    return np.where(is_ignored, IGNORE_INDEX, classes).astype(np.int32), instances


def decode_label(
    mask: Scan, encoding: MaskEncoding, class_names: Sequence[str], source: object, grid: Scan | None = None
) -> tuple[NDArray[np.int32], NDArray[np.int32] | None]:
    """Return :func:`decode_mask` of a file's mask, in the canonical orientation of ``grid``, or else in its own axes.

    An annotation is matched with ``class_names``.
    """

    def orient_array(array: NDArray[Any]) -> NDArray[Any]:
        return array if grid is None else to_canonical(array[None], grid)[0]

    if not mask.is_annotation:
        return decode_mask(orient_array(mask.pixels[0]), encoding, source, mask.segment_names)
    classes = orient_array(decode_annotation(mask, class_names, source))
    if mask.instances is None:
        return classes, None
    object_ids = orient_array(mask.instances) * (classes > 0)
    return classes, np.searchsorted(np.union1d(0, object_ids), object_ids).astype(np.int32)
