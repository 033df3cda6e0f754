"""Interprets a TIFF file's metadata: its series, its axes and its pixel size."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray

from evseg.io.paths import TIFF_SUFFIXES, get_suffix
from evseg.io.scan import MAX_PIXELS, MAX_VOXELS, check_size, parse_length_unit
from evseg.utils.errors import UserError

UNDECLARED_AXES = "QI"
"""tifffile's codes for an axis that the file does not describe."""
DECLARE_AXES_ADVICE = (
    "Declare the axes: in Fiji's Image > Properties, or with tifffile's ome=True, metadata={'axes': 'ZCYX'}."
)

_CHANNEL_AXES = "CSE"
_AUXILIARY_SERIES_PATTERN = re.compile(r"(thumbnail|label|macro|overview)( image)?", re.IGNORECASE)


def _is_auxiliary_series(series: tifffile.TiffPageSeries) -> bool:
    return series.keyframe.is_reduced or bool(_AUXILIARY_SERIES_PATTERN.fullmatch(series.name))


def is_slide_series(series: tifffile.TiffPageSeries) -> bool:
    """Return whether ``series`` is tiled, and is pyramidal or too large to be read whole."""
    page = series.keyframe
    return page.is_tiled and (series.is_pyramidal or page.imagelength * page.imagewidth > MAX_PIXELS)


def list_scenes(tiff: tifffile.TiffFile) -> list[list[tifffile.TiffPageSeries]]:
    """Return the independent images of a file, without thumbnails and slide labels.

    A scene is one series, except that a stack which was written page by page has a series for each page.
    """
    if not tiff.is_ome and (slides := [[series] for series in tiff.series if is_slide_series(series)]):
        return slides  # a scanner's label page can come first, and need not be marked
    # The OME-XML of a multi-file acquisition also describes the scenes in the other files.
    local_series = [
        series
        for series in tiff.series
        if not series.is_multifile or any(page is not None and page.parent is tiff for page in series)
    ]
    first, *others = local_series or tiff.series
    all_series = [first, *(series for series in others if not _is_auxiliary_series(series))]
    is_stack = all((series.shape, series.dtype, len(series)) == (first.shape, first.dtype, 1) for series in all_series)
    return [all_series] if is_stack and not tiff.is_ome else [[series] for series in all_series]


def list_unread_scenes(path: Path) -> list[str]:
    """Return a name for each scene of a TIFF file after the first, which is the only one that is read."""
    if get_suffix(path) in TIFF_SUFFIXES:
        with suppress(Exception), tifffile.TiffFile(path) as tiff:  # a corrupt file is reported when it is read
            if not tiff.is_ome and any(series.keyframe.is_tiled for series in tiff.series):
                return []  # the other series of a scanner's file are previews and pyramid levels
            return [f"scene {number}" for number in range(2, len(list_scenes(tiff)) + 1)]
    return []


def read_planes(path: Path, scene: list[tifffile.TiffPageSeries]) -> tuple[NDArray[Any], str]:
    """Return a scene as ``(channel, plane, row, column)``, and the codes of its other axes that are longer than 1."""
    axes = "I" + scene[0].axes
    shape = (len(scene), *scene[0].shape)
    extra_axes = "".join(axis for axis, size in zip(axes, shape, strict=True) if axis not in "YX" and size > 1)
    plane_axes = [axis for axis in extra_axes if axis not in _CHANNEL_AXES]
    if len(plane_axes) > 1 or not set(plane_axes) <= {"Z", *UNDECLARED_AXES}:
        raise UserError(
            f"{path}: has the axes {scene[0].axes} and shape {scene[0].shape}, but only channels (C) and slices (Z) "
            f"can be read. Save each time point or position as a file. {DECLARE_AXES_ADVICE}"
        )
    plane_shape = [shape[axes.index(axis)] for axis in "YX"]
    check_size(path, plane_shape, MAX_PIXELS)
    check_size(path, [size for size in shape if size > 1], MAX_VOXELS)

    array = scene[0].asarray()[None] if len(scene) == 1 else np.stack([series.asarray() for series in scene])
    channel_indices = [index for index, axis in enumerate(axes) if axis in _CHANNEL_AXES]
    channel_count = int(np.prod([shape[index] for index in channel_indices]))
    source_indices = [*channel_indices, axes.index("Y"), axes.index("X")]
    array = np.moveaxis(array, source_indices, [*range(len(channel_indices)), -2, -1])
    return array.reshape(channel_count, -1, *plane_shape), extra_axes


def read_tiff_spacing(tiff: tifffile.TiffFile, axes: str = "YX") -> tuple[float, ...] | None:
    """Return the spacing of ``axes`` in millimetres from OME or ImageJ metadata, or None if one is unknown.

    The resolution tags of other TIFF files are ignored, because they specify a print resolution.
    """
    if tiff.is_ome:
        sizes = _get_ome_sizes(tiff)
    elif tiff.is_imagej:
        sizes = _get_imagej_sizes(tiff)
    else:
        return None
    spacing = tuple(abs(float(sizes[axis][0])) * parse_length_unit(sizes[axis][1], 0.0) for axis in axes)
    return spacing if all(0 < size < np.inf for size in spacing) else None


def _get_ome_sizes(tiff: tifffile.TiffFile) -> dict[str, tuple[float, str]]:
    images = tifffile.xml2dict(tiff.ome_metadata or "")["OME"].get("Image", {})
    attributes = (images[0] if isinstance(images, list) else images).get("Pixels", {})
    return {
        axis: (attributes.get(f"PhysicalSize{axis}", 0), attributes.get(f"PhysicalSize{axis}Unit", "um"))
        for axis in "XYZ"
    }


def _get_imagej_sizes(tiff: tifffile.TiffFile) -> dict[str, tuple[float, str]]:
    metadata = tiff.imagej_metadata or {}
    unit = metadata.get("unit", "")
    width, height = (1 / resolution if resolution else 0 for resolution in tiff.pages.first.resolution)
    depth = metadata.get("spacing", 1)  # ImageJ omits a slice spacing of 1
    return {"X": (width, unit), "Y": (height, metadata.get("yunit", unit)), "Z": (depth, metadata.get("zunit", unit))}
