"""3D Slicer's segmentations: names that identify a class regardless of its value, layers, and a cropped extent."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

import numpy as np

from evseg.io.annotations import SegmentCanvas
from evseg.io.dicom_scan import DicomSource
from evseg.io.geometry import reorient_like
from evseg.io.paths import TIFF_SUFFIXES, get_suffix
from evseg.io.scan import Scan
from evseg.utils.errors import UserError

_FIELD_PATTERN = re.compile(r"Segment(\d+|ation)_(\w+):=(.*)")
_GRID_TOLERANCE_VOXELS = 0.05


def _read_fields(path: Path) -> tuple[dict[str, str], dict[int, dict[str, str]]]:
    """Return the fields of the segmentation and of each segment. pynrrd would drop their non-ASCII characters."""
    fields: dict[str, dict[str, str]] = defaultdict(dict)
    with path.open("rb") as file:
        for line in takewhile(bytes.strip, file):
            if match := _FIELD_PATTERN.match(line.decode(errors="replace")):
                fields[match[1]][match[2]] = match[3].strip()
    return fields.pop("ation", {}), {int(key): segment for key, segment in fields.items() if segment.get("Name")}


def merge_segments(scan: Scan, path: Path, selection: Sequence[str] = ()) -> Scan:
    """Return a Slicer segmentation as one layer with ``segment_names``. Any other NRRD mask is returned unchanged.

    With a ``selection`` (see :class:`SegmentCanvas`), the result is an annotation.
    """
    segmentation, segments = _read_fields(path)
    if not segments and "ReferenceImageExtentOffset" not in segmentation:
        return scan
    # Before Slicer 4.11, each segment had its own layer, and the header had neither LabelValue nor Layer.
    items = [
        (fields["Name"], int(fields.get("LabelValue", 1)), int(fields.get("Layer", index)))
        for index, fields in sorted(segments.items())
    ]
    is_single_layer = len(scan.pixels) == 1
    if is_single_layer and not selection:
        return replace(scan, segment_names={value: name for name, value, _ in items})
    canvas = SegmentCanvas(path, scan.shape, [name for name, _, _ in items], selection)
    if not selection:  # a segment keeps its value, unless a segment of another layer has it
        canvas.values.clear()
        for name, value, _ in items:
            used_values = canvas.values.values()
            canvas.values.setdefault(name, max(used_values) + 1 if value in used_values else value)
        canvas.names = {value: name for name, value in canvas.values.items()}
    for name, value, layer in items:
        if name in canvas.values:
            canvas.add_segment(name, ..., scan.pixels[0 if is_single_layer else layer] == value)
    return replace(scan, pixels=canvas.pixels[None], segment_names=canvas.names, is_annotation=bool(selection))


def _find_offset(mask: Scan, scan: Scan) -> Sequence[int] | None:
    """Return the index in ``scan`` of the mask's first voxel, or None if their voxels do not coincide."""
    assert mask.affine is not None and scan.affine is not None
    transform = np.linalg.inv(scan.affine) @ mask.affine
    offset = transform[:3, 3].round()
    errors = np.abs(transform[:3, :3] - np.eye(3)) @ np.subtract(mask.shape, 1) + np.abs(transform[:3, 3] - offset)
    return offset.astype(int).tolist() if errors.max() <= _GRID_TOLERANCE_VOXELS else None


def restore_extent(mask: Scan, path: Path, scan: Scan, image_path: Path) -> Scan:
    """Pad a Slicer segmentation that was cropped to its segments. One on another grid is returned as it is.

    An image without a position has Slicer's axes x, y and z, and the header gives the offset along them.
    """
    pixels = np.zeros((1, *scan.shape), mask.pixels.dtype)
    if mask.pixels.size == 1 and not mask.pixels.any():  # Slicer's form of an empty segmentation
        return replace(mask, pixels=pixels, affine=scan.affine)
    offset: Sequence[int] | None
    if scan.affine is None or get_suffix(image_path) in TIFF_SUFFIXES:
        header_offset = _read_fields(path)[0].get("ReferenceImageExtentOffset", "0 0 0")
        offset = [int(number) for number in header_offset.split()]
        if scan.affine is None:
            if mask.shape[2] > 1:
                return mask
            mask = replace(mask, pixels=mask.pixels[..., 0].swapaxes(1, 2))
            offset = offset[1::-1]
    else:
        reoriented = reorient_like(mask, scan)
        offset = _find_offset(reoriented, scan)
        # align_mask_to_frames places a mask that has a slice for each frame of an unevenly spaced series.
        if offset is None or (
            isinstance(scan.header, DicomSource) and reoriented.shape[0] == len(scan.header.frames) and scan.note
        ):
            return mask
        mask = reoriented
    starts = np.clip(offset, 0, scan.shape)
    stops = np.clip(np.add(offset, mask.shape), starts, scan.shape)
    visible = mask.pixels[0][tuple(map(slice, starts - offset, stops - offset))]
    if np.count_nonzero(visible) < np.count_nonzero(mask.pixels):
        raise UserError(
            f"{path}: its segments extend beyond {image_path}. Pair it with the image that it was drawn on."
        )
    pixels[0][tuple(map(slice, starts, stops))] = visible
    return replace(mask, pixels=pixels, affine=scan.affine)
