"""Reads DICOM files as a scan: a volume whose affine follows ImagePositionPatient, or a 2D image."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.affines import apply_affine, from_matvec, voxel_sizes
from numpy.typing import NDArray

from evseg.io.dicom import Frame, list_dicom_files, read_frames
from evseg.io.dicom_pixels import decode_frames
from evseg.io.dicom_series import Volume, are_channels, get_slice_normal, group_frames, group_series, split_series
from evseg.io.geometry import LPS_TO_RAS, reorient_like
from evseg.io.scan import MAX_PIXELS, MAX_VOXELS, Scan, check_size
from evseg.io.slides import read_whole_slide
from evseg.utils.errors import UserError
from evseg.utils.logging import logger

_POSITION_TOLERANCE_MILLIMETRES = 0.1
_MAX_UPSAMPLING = 4
"""An unevenly spaced series is resampled to its smallest gap, but to at most this many times its slice count."""
_GAP_RATIO_TOLERANCE = 0.1
_MASK_TOLERANCE_PIXELS = 0.25


@dataclass(frozen=True)
class DicomSource:
    """The ``header`` of a scan that was read from DICOM.

    Attributes:
        frames: of the first channel, in slice order.
        slice_coordinates: each frame's position on the scan's slice axis; fractional if the scan was resampled.
    """

    frames: Sequence[Frame]
    slice_coordinates: NDArray[Any]


def _has_missing_slices(frames: Volume, gaps: NDArray[np.float64]) -> bool:
    """Return whether the uneven ``gaps`` come from absent files, and not from the acquisition."""
    ratios = gaps / gaps.min()
    multiples = ratios.round()
    if frames[0].is_multiframe or multiples.max() < 2 or np.abs(ratios / multiples - 1).max() > _GAP_RATIO_TOLERANCE:
        return False
    numbers = [frame.instance_number or 0 for frame in frames]
    if len(set(numbers)) < len(numbers):  # without InstanceNumber, only isolated gaps count
        return not ((multiples[1:] > 1) & (multiples[:-1] > 1)).any()
    number_steps = np.abs(np.diff(numbers))
    return bool((number_steps == multiples * number_steps.min()).all())


def _fit_line(coordinates: NDArray[Any], positions: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any], float]:
    """Return the step and origin that map slice ``coordinates`` to ``positions``, and the largest error."""
    step, origin = np.polyfit(coordinates, positions, 1)
    errors = np.outer(coordinates, step) + origin - positions
    return step.round(9), origin.round(9), float(np.linalg.norm(errors, axis=1).max())


def _fit_slice_axis(frames: Volume, source: Path) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any], str | None]:
    """Return each frame's slice coordinate, the LPS step and origin of that axis, and a note if the gaps are uneven.

    With gantry tilt the step is not perpendicular to the slices, so the affine has a shear.
    """
    positions = np.array([frame.position for frame in frames])
    normal = get_slice_normal(frames[0])
    indices = np.arange(len(frames))
    if len(frames) == 1:
        return indices, normal * (frames[0].thickness or 1), positions[0], None
    step, origin, error = _fit_line(indices, positions)
    if error <= _POSITION_TOLERANCE_MILLIMETRES:
        return indices, step, origin, None

    distances = (positions - positions[0]) @ normal
    gaps = np.diff(distances)
    if _has_missing_slices(frames, gaps):
        before, after = (frame.path.name for frame in frames[gaps.argmax() :][:2])
        raise UserError(
            f"{source}: slices are missing between {before} and {after}, which are {gaps.max():.4g} mm apart instead "
            f"of {gaps.min():.4g}. Add them, or convert the series to NIfTI."
        )
    gap_count = min(round(distances[-1] / gaps.min()), _MAX_UPSAMPLING * len(gaps))
    coordinates = distances / distances[-1] * gap_count
    step, origin, error = _fit_line(coordinates, positions)
    if error > 2 * _POSITION_TOLERANCE_MILLIMETRES:
        raise UserError(
            f"{source}: its slices are shifted in their plane by up to {error:.3g} mm, so they form no volume. "
            "Put each stack in its own directory."
        )
    note = (
        f"The slice spacing is uneven ({gaps.min():.3g} to {gaps.max():.3g} mm), so the series was resampled to "
        f"{distances[-1] / gap_count:.3g} mm."
    )
    return coordinates, step, origin, note


def _decode_volumes(volumes: Sequence[Volume], coordinates: NDArray[Any], source: Path) -> NDArray[np.float32]:
    """Return ``(channel, slice, row, column)``, interpolated linearly between the frames' slice ``coordinates``."""
    row_count, column_count, _ = volumes[0][0].shape
    slice_count = round(coordinates[-1]) + 1
    check_size(source, (len(volumes) * slice_count, row_count, column_count), MAX_VOXELS)
    frame_count = len(coordinates)
    indices = {frame: (channel, index) for channel, volume in enumerate(volumes) for index, frame in enumerate(volume)}
    stacked = None
    for file_frames in group_frames(indices, lambda frame: frame.path):
        for frame, plane in zip(file_frames, decode_frames(file_frames), strict=True):
            if stacked is None:
                stacked = np.empty((len(volumes), len(plane), frame_count, row_count, column_count), np.float32)
            stacked[indices[frame][0], :, indices[frame][1]] = plane
    assert stacked is not None
    pixels = stacked.reshape(-1, frame_count, row_count, column_count)
    if coordinates.dtype.kind == "i":
        return pixels
    resampled = np.empty((len(pixels), slice_count, row_count, column_count), np.float32)
    for index, frame_coordinate in enumerate(np.interp(range(slice_count), coordinates, range(frame_count))):
        lower = min(int(frame_coordinate), frame_count - 2)
        resampled[:, index] = pixels[:, lower] + (frame_coordinate - lower) * (pixels[:, lower + 1] - pixels[:, lower])
    return resampled


def _read_volumes(volumes: Sequence[Volume], source: Path) -> Scan:
    frames = volumes[0]
    assert frames[0].spacing is not None
    coordinates, step, origin, note = _fit_slice_axis(frames, source)
    if note:
        logger.warning("%s: %s", source, note)
    orientation = np.mean([np.asarray(frame.orientation) for frame in frames], 0)
    in_plane_steps = orientation.T / np.linalg.norm(orientation, axis=1) * frames[0].spacing
    return Scan(
        _decode_volumes(volumes, coordinates, source),
        LPS_TO_RAS @ from_matvec(np.column_stack([step, in_plane_steps]), origin),
        (float(step @ get_slice_normal(frames[0])), *frames[0].spacing),
        DicomSource(frames, coordinates),
        is_single_slice=len(frames) == 1,
        note=note,
    )


def read_dicom(paths: Sequence[Path], volume_index: int | None = None) -> Scan:
    """Read the one image in DICOM files or in a directory. Localizers and files that are no images are ignored.

    A volume is ``(channel, slice, row, column)``. Its echoes or time points are channels, unless ``volume_index``
    selects one.
    """
    source = Path(os.path.commonpath(paths))
    frames = read_frames(list(list_dicom_files(source)) if paths[0].is_dir() else paths)
    volumes_by_series = [split_series(series)[0] for series in group_series(frames)]
    volumes = [volume for series_volumes in volumes_by_series for volume in series_volumes]
    if any(len(volume) > 1 for volume in volumes):
        volumes = [volume for volume in volumes if len(volume) > 1 or not volume[0].is_secondary_capture]
    if volume_index is not None:
        volumes = volumes_by_series[0][volume_index : volume_index + 1]
    if problems := dict.fromkeys(frame.problem for volume in volumes for frame in volume if frame.problem):
        raise UserError(*problems)
    if not volumes:
        raise UserError(f"{source}: contains {'only localizers' if frames else 'no DICOM image'}. Specify an image.")
    if len(volumes) > 1 and not (len({volume[0].series_uid for volume in volumes}) == 1 and are_channels(volumes)):
        raise UserError(
            f"{source}: contains {len(volumes)} DICOM images, such as those with {volumes[0][0].path.name} and "
            f"{volumes[1][0].path.name}, but a case has one. Put each in its own directory."
        )
    first = volumes[0][0]
    if first.is_slide:
        return read_whole_slide(first.path)
    if first.position is not None:
        return _read_volumes(volumes, source)
    check_size(first.path, first.shape[:2], MAX_PIXELS)
    (pixels,) = decode_frames([first])
    return Scan(pixels, spacing=first.spacing, header=DicomSource([first], np.zeros(1, int)))


def align_mask_to_frames(mask: Scan, scan: Scan) -> Scan:
    """Put a mask that has one slice for each frame of the DICOM volume ``scan`` on its grid; else only reorient it.

    Converters order the axes differently, and ITK ignores gantry tilt and uneven gaps. So a mask matches if it has
    the frames' size, and if its first or last slice lies on the corresponding frame.
    """
    mask = reorient_like(mask, scan)
    frames = scan.header.frames
    if mask.affine is None or scan.affine is None or mask.shape != (len(frames), *scan.shape[1:]):
        return mask
    corners = np.array([(0, 0, 0), (0, 1, 0), (0, 0, 1), (1, 0, 0), (1, 1, 0), (1, 0, 1)])
    mask_corners, scan_corners = (
        apply_affine(item.affine, corners * np.subtract(item.shape, 1)) for item in (mask, scan)
    )
    end_errors = np.linalg.norm(mask_corners - scan_corners, axis=1).reshape(2, -1).max(1)
    tolerance = max(2 * _POSITION_TOLERANCE_MILLIMETRES, _MASK_TOLERANCE_PIXELS * voxel_sizes(scan.affine).min())
    is_regular = scan.note is None and np.isclose(voxel_sizes(scan.affine)[0], (scan.spacing or (0,))[0], rtol=1e-6)
    if (end_errors.max() if is_regular else end_errors.min()) > tolerance:
        return mask
    return replace(mask, pixels=expand_frames(mask.pixels, scan), affine=scan.affine)


def select_frames(layer: NDArray[Any], scan: Scan) -> NDArray[Any]:
    """Return ``(frame, row, column)``: the slice of a map of the DICOM ``scan`` that is nearest to each frame."""
    return layer.reshape(-1, *layer.shape[-2:])[scan.header.slice_coordinates.round().astype(int)]


def expand_frames(pixels: NDArray[Any], scan: Scan) -> NDArray[Any]:
    """Give each slice of the DICOM volume ``scan`` the nearest frame of ``(channel, frame, row, column)``."""
    coordinates = scan.header.slice_coordinates
    return pixels[:, np.interp(range(scan.shape[0]), coordinates, range(len(coordinates))).round().astype(int)]
