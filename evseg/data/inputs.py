"""Finds the unlabeled input cases for inference."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from evseg.data.cases import Case, exclude_data_files, list_files, log_skipped_files, make_unique_names
from evseg.data.layouts import GLAS_MASK_SUFFIX, IMAGE_DIRECTORY_PATTERN, LABEL_DIRECTORY_PATTERN
from evseg.data.patterns import FilePattern
from evseg.io.dicom import is_dicom
from evseg.io.dicom_series import find_dicom_inputs
from evseg.io.paths import (
    IMAGE_SUFFIXES,
    SLIDE_SUFFIXES,
    VOLUME_SUFFIXES,
    get_header_path,
    get_stem,
    get_suffix,
)
from evseg.io.reader import read_file
from evseg.io.slides import is_slide
from evseg.io.tiff import list_unread_scenes
from evseg.utils.errors import UserError

_INPUT_SUFFIXES = IMAGE_SUFFIXES + VOLUME_SUFFIXES + SLIDE_SUFFIXES
_MASK_STEM_SUFFIXES = (GLAS_MASK_SUFFIX, ".seg")
_DOCUMENT_SUFFIXES = (
    *(".txt", ".md", ".log", ".html", ".csv", ".tsv", ".xls", ".xlsx", ".doc", ".docx"),
    *(".json", ".geojson", ".xml", ".yaml", ".yml", ".ini", ".db", ".py", ".ipynb"),
)
"""Files that cannot be images. They are named in the log, but get no row in the worklist."""


def _is_single_channel(path: Path) -> bool:
    with suppress(UserError):
        return len(read_file(path).pixels) == 1
    return False


def _is_excluded_directory(directory: Path, output_dir: Path | None) -> bool:
    """Return whether ``directory`` is ``output_dir``, or a label directory with a sibling image directory."""
    if directory.resolve() == output_dir:
        log_skipped_files("files in output_dir", list_files(directory))
        return True
    if not LABEL_DIRECTORY_PATTERN.fullmatch(directory.name):
        return False
    return any(IMAGE_DIRECTORY_PATTERN.fullmatch(sibling.name) for sibling in directory.parent.iterdir())


def _group_channel_files(paths: Sequence[Path], channels: int) -> dict[Path, list[Path]]:
    """Group nnU-Net's ``<name>_0000``, ``<name>_0001``, ... files. Each key is the path that names the case."""
    candidates: dict[Path, list[Path]] = defaultdict(list)
    digit_count = len(str(channels - 1))
    suffix_pattern = re.compile(rf"(?<=.)_0{{{4 - digit_count}}}\d{{{digit_count}}}$")
    for path in paths:
        case_name = suffix_pattern.sub("", get_stem(path))
        candidates[path.with_name(case_name + get_suffix(path))].append(path)

    expected_suffixes = [f"_{channel:04}" for channel in range(channels)]
    groups: dict[Path, list[Path]] = {}
    for case_path, channel_paths in candidates.items():
        is_one_case = [get_stem(path)[-len("_0000") :] for path in channel_paths] == expected_suffixes
        if is_one_case and get_suffix(case_path) in IMAGE_SUFFIXES:
            is_one_case = channels != 1 and _is_single_channel(channel_paths[0])
        groups |= {case_path: channel_paths} if is_one_case else {path: [path] for path in channel_paths}
    return groups


def _find_dicom_cases(paths: Sequence[Path], channels: int, spatial_dims: int) -> list[tuple[Path, Case]]:
    """Return each case, still unnamed, after the path that names it."""
    inputs = find_dicom_inputs(paths, channels=channels, spatial_dims=spatial_dims)
    log_skipped_files("DICOM files that are no images", sorted(set(paths).difference(*(item.paths for item in inputs))))
    log_skipped_files("localizers and secondary captures", [item.paths[0] for item in inputs if item.skip_reason])
    named_cases = []
    for item in inputs:
        case = Case("", item.paths, is_slide=item.is_slide, volume_index=item.volume_index)
        if item.skip_reason:
            case = replace(case, problem=f"{item.paths[0]}: {item.skip_reason}.", is_skipped=True)
        named_cases.append((item.name_path, case))
    return named_cases


def _list_skipped_cases(cases: Sequence[Case], unread_paths: Sequence[Path], root: Path) -> list[Case]:
    """Log the files of another type and the further scenes, and return a worklist entry for each."""
    log_skipped_files("files of another type", unread_paths)
    case_names = {case.name for case in cases}
    skipped_files = []
    for path in unread_paths:
        if get_suffix(path) not in _DOCUMENT_SUFFIXES:
            name = path.relative_to(root).as_posix()
            problem = f"{path}: is not of a supported type. If it is an image, convert it to TIFF or NIfTI."
            skipped_files.append(Case(f"./{name}" if name in case_names else name, (path,), problem=problem))
    skipped_scenes = [
        Case(f"{case.name} {scene}", case.images, problem=f"{case.images[0]}: {scene} is not read. Save it as a file.")
        for case in cases
        for scene in list_unread_scenes(case.images[0])
    ]
    log_skipped_files("scenes after a file's first", [case.name for case in skipped_scenes])
    return [replace(case, is_skipped=True) for case in skipped_files + skipped_scenes]


def find_inputs(
    dataset_dir: Path | str,
    *,
    output_dir: Path | str | None = None,
    channels: int = 3,
    spatial_dims: int = 3,
    image_pattern: str | None = None,
) -> list[Case]:
    """Return a case for each 2D image, volume, slide and DICOM series. Masks and evseg's outputs are excluded.

    They are followed by a case with ``is_skipped`` for each file of another type and each further scene of a file.

    Args:
        dataset_dir: one file, or a directory that is searched recursively.
        output_dir: a directory to exclude.
        channels: the model's input channel count, used to group per-channel files into one case.
        spatial_dims: of the model's input. If 2, each slice of a DICOM series is a case.
        image_pattern: a :class:`FilePattern` that selects the files.
    """
    source = Path(dataset_dir)
    excluded_dir = None if output_dir is None else Path(output_dir).resolve()
    if source.is_file():
        root = source.parent
        paths = [get_header_path(source)]
    else:
        root = source
        paths = exclude_data_files(list_files(root, lambda path: _is_excluded_directory(path, excluded_dir)))
    if image_pattern:
        pattern = FilePattern("image_pattern", image_pattern, root)
        selected_paths = [path for path in paths if pattern.match(path) is not None]
        if not selected_paths:
            raise pattern.create_no_match_error(paths)
        paths = selected_paths

    supported_paths = [path for path in paths if get_suffix(path) in _INPUT_SUFFIXES]
    mask_stems = {path.with_name(get_stem(path) + suffix) for path in supported_paths for suffix in _MASK_STEM_SUFFIXES}
    image_paths = [path for path in supported_paths if path.with_name(get_stem(path)) not in mask_stems]
    log_skipped_files("masks", sorted({*supported_paths} - {*image_paths}))
    other_paths = [path for path in paths if get_suffix(path) not in _INPUT_SUFFIXES]
    dicom_paths = [path for path in other_paths if is_dicom(path)]
    cases_by_path = {
        name_path: Case("", tuple(case_paths), is_slide=is_slide(case_paths[0]))
        for name_path, case_paths in _group_channel_files(image_paths, channels).items()
    }
    named_cases = [*cases_by_path.items(), *_find_dicom_cases(dicom_paths, channels, spatial_dims)]
    names = make_unique_names([name_path for name_path, _ in named_cases], root)
    cases = [replace(case, name=name) for name, (_, case) in zip(names, named_cases, strict=True)]
    cases.sort(key=lambda case: case.is_skipped)
    skipped_cases = _list_skipped_cases(cases, sorted({*other_paths} - {*dicom_paths}), root)
    if all(case.is_skipped for case in cases):
        raise UserError(
            f"dataset_dir: {source} contains no images. Supported formats: {' '.join(_INPUT_SUFFIXES)} and DICOM."
        )
    return cases + skipped_cases
