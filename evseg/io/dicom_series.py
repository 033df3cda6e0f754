"""Groups DICOM frames into series, splits a series into volumes, and names the resulting cases."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evseg.io.dicom import Frame, read_frames
from evseg.io.paths import DICOM_SUFFIXES, get_stem, get_suffix

_ORIENTATION_TOLERANCE = 1e-3
_SPACING_RELATIVE_TOLERANCE = 1e-3
_SAME_POSITION_MILLIMETRES = 0.005

Volume = list[Frame]
"""Parallel slices of one contrast and time point; or one 2D image; or the files of a slide, largest level first."""


@dataclass(frozen=True)
class DicomInput:
    """The files of one case.

    Attributes:
        name_path: a virtual ``.dcm`` path made from file or directory names, so that no header field reaches an output.
        volume_index: selects a volume if ``paths`` contain several, as an enhanced multi-frame file can.
        skip_reason: why the files are listed but not segmented.
    """

    name_path: Path
    paths: tuple[Path, ...]
    volume_index: int | None = None
    is_slide: bool = False
    skip_reason: str | None = None


def group_frames(frames: Iterable[Frame], get_key: Callable[[Frame], Hashable]) -> list[list[Frame]]:
    groups = defaultdict(list)
    for frame in frames:
        groups[get_key(frame)].append(frame)
    return list(groups.values())


def get_slice_normal(frame: Frame) -> NDArray[np.float64]:
    """Return the unit vector that makes the axes ``(slice, row, column)`` right-handed."""
    assert frame.orientation is not None
    normal = np.cross(*frame.orientation)
    return normal / np.linalg.norm(normal)


def _is_parallel(first: Any, second: Any) -> bool:
    return (
        first.shape == second.shape
        and np.abs(first.orientation - second.orientation).max() < _ORIENTATION_TOLERANCE
        and np.abs(np.divide(first.spacing, second.spacing) - 1).max() < _SPACING_RELATIVE_TOLERANCE
    )


def _group_by_position(frames: Sequence[Frame]) -> list[list[Frame]]:
    """Return the frames at each position along the slice normal, in ascending order."""
    distances = np.array([frame.position for frame in frames]) @ get_slice_normal(frames[0])
    order = distances.argsort(kind="stable")
    starts = np.flatnonzero(np.diff(distances[order]) > _SAME_POSITION_MILLIMETRES) + 1
    return [[frames[index] for index in indices] for indices in np.split(order, starts)]


def _split_repeated_positions(frames: Sequence[Frame]) -> list[Volume]:
    """Separate the echoes, time points or overlapping acquisitions of parallel frames. Each volume is sorted."""
    positions = _group_by_position(frames)
    repeat_counts = {len(repeats) for repeats in positions}
    if repeat_counts == {1}:
        return [[repeats[0] for repeats in positions]]
    contrasts = sorted(group_frames(frames, lambda frame: frame.contrast), key=lambda group: group[0].contrast)
    if len(contrasts) > 1:
        return [volume for group in contrasts for volume in _split_repeated_positions(group)]
    if len(repeat_counts) == 1:
        series_by_position = [sorted(repeats, key=lambda frame: frame.time_order) for repeats in positions]
        return [list(volume) for volume in zip(*series_by_position, strict=True)]
    acquisitions = group_frames(frames, lambda frame: frame.acquisition_number)
    if 1 < len(acquisitions) <= len(positions) / 2:
        return [volume for group in acquisitions for volume in _split_repeated_positions(group)]
    first, second, *_ = max(positions, key=len)
    problem = f"{first.path}: has the position of {second.path.name}, but other slices are not repeated. Remove one."
    return [[replace(frame, problem=problem) for frame in frames]]


def _split_into_stacks(frames: Iterable[Frame]) -> list[list[Frame]]:
    """Group slices by orientation and size. A second copy of an instance is dropped."""
    stacks: list[list[Frame]] = []
    copies = group_frames(
        frames, lambda frame: (frame.instance_uid or frame.path, frame.time_order, str(frame.position), frame.contrast)
    )
    for frame, *_ in copies:
        stack = next((stack for stack in stacks if _is_parallel(stack[0], frame)), None)
        if stack is None:
            stacks.append([frame])
        else:
            stack.append(frame)
    return stacks


def split_series(frames: Sequence[Frame]) -> tuple[list[Volume], list[Frame]]:
    """Return the volumes of one series, and its localizer frames."""
    if frames[0].is_slide:
        return [sorted(frames, key=lambda frame: frame.shape, reverse=True)], []
    localizers = [frame for frame in frames if frame.is_localizer]
    images = [frame for frame in frames if not frame.is_localizer]
    stacks = _split_into_stacks(frame for frame in images if frame.position is not None)
    if any(len(stack) > 1 for stack in stacks):  # beside a stack, a single slice in another plane shows its position
        localizers += [stack[0] for stack in stacks if len(stack) == 1]
        stacks = [stack for stack in stacks if len(stack) > 1]
    volumes = [volume for stack in stacks for volume in _split_repeated_positions(stack)]
    return volumes + [[frame] for frame in images if frame.position is None], localizers


def group_series(frames: Iterable[Frame]) -> list[list[Frame]]:
    """Group frames by SeriesInstanceUID. A series spans directories only if no InstanceNumber occurs twice in it."""
    all_series = []
    for series in group_frames(frames, lambda frame: frame.series_uid):
        numbers = list({frame.path: frame.instance_number for frame in series}.values())
        is_one_series = None not in numbers and len(set(numbers)) == len(numbers) and series[0].series_uid
        all_series += [series] if is_one_series else group_frames(series, lambda frame: frame.path.parent)
    return all_series


def are_channels(volumes: Sequence[Volume]) -> bool:
    """Return whether ``volumes`` have the same slices, so that they can be the channels of one image."""
    return all(
        len(volume) == len(volumes[0])
        and volume[0].position is not None
        and _is_parallel(volume[0], volumes[0][0])
        and len(_group_by_position([*volume, *volumes[0]])) == len(volume)
        for volume in volumes
    )


def _create_input(frames: Sequence[Frame], **fields: Any) -> DicomInput:
    """One file is named after itself, and several files after their directory."""
    paths = tuple(dict.fromkeys(frame.path for frame in frames))
    if len(paths) == 1 and not frames[0].is_slide:
        name = get_stem(paths[0]) if get_suffix(paths[0]) in DICOM_SUFFIXES else paths[0].name
        return DicomInput(paths[0].with_name(f"{name}.dcm"), paths, **fields)
    directory = Path(os.path.commonpath([path.parent for path in paths]))
    return DicomInput(directory.parent / f"{directory.resolve().name}.dcm", paths, **fields)


def _list_series_inputs(series: Sequence[Frame], channels: int, spatial_dims: int) -> Iterator[DicomInput]:
    if spatial_dims == 2 and not series[0].is_slide and not series[0].is_multiframe:
        volumes = [[frame] for frame in series if not frame.is_localizer]
        localizers = [frame for frame in series if frame.is_localizer]
    else:
        volumes, localizers = split_series(series)
        if len(volumes) == channels > 1 and are_channels(volumes):
            yield _create_input([frame for volume in volumes for frame in volume])
            volumes = []
    frame_counts = Counter(frame.path for frame in series)
    for index, volume in enumerate(volumes):
        shares_files = sum(frame_counts[path] for path in {frame.path for frame in volume}) > len(volume)
        if spatial_dims == 3 and len(volume) == 1 and volume[0].is_secondary_capture:
            yield _create_input(volume, skip_reason="is a secondary capture, such as a dose report, and not a volume")
        elif shares_files:
            yield _create_input(series, volume_index=index)
        else:
            yield _create_input(volume, is_slide=volume[0].is_slide)
    segmented_paths = {frame.path for volume in volumes for frame in volume}
    for frames in group_frames(localizers, lambda frame: frame.path):
        if frames[0].path not in segmented_paths:
            yield _create_input(frames, skip_reason="is a localizer")


def find_dicom_inputs(paths: Sequence[Path], *, channels: int = 1, spatial_dims: int = 3) -> list[DicomInput]:
    """Return an input for each volume, 2D image and slide among the DICOM files ``paths``.

    Args:
        paths: files that are no images, such as DICOMDIR and reports, appear in no input.
        channels: a series with this many echoes or time points is one input. Otherwise each of them is an input.
        spatial_dims: if 2, each single-frame file is an input, even if it is a slice of a series.
    """
    all_series = group_series(read_frames(paths))
    inputs = [item for series in all_series for item in _list_series_inputs(series, channels, spatial_dims)]
    name_counts = Counter(item.name_path for item in inputs)
    numbers: Counter[Path] = Counter()
    for index, item in enumerate(inputs):
        if name_counts[item.name_path] > 1:
            numbers[item.name_path] += 1
            numbered_name = f"{item.name_path.stem}_{numbers[item.name_path]}.dcm"
            inputs[index] = replace(item, name_path=item.name_path.with_name(numbered_name))
    return inputs
