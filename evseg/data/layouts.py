"""Finds the labeled cases of a dataset in any supported directory layout."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from evseg.data.annotation_layouts import find_adjacent_cases, find_referenced_cases, list_annotation_files
from evseg.data.case_table import is_case_table, read_case_table
from evseg.data.cases import (
    SPLIT_NAMES,
    Case,
    create_paired_case,
    list_files,
    log_skipped_files,
    make_unique_names,
    select_scan_files,
)
from evseg.data.dicom_cases import add_dicom_patients
from evseg.data.patients import add_patients, find_patient_columns, normalize_patient_id, read_patient_cells
from evseg.data.pattern_proposal import LABEL_WORD_PATTERN, propose_patterns
from evseg.data.patterns import CHANNEL_SUFFIX_PATTERN, find_pattern_cases
from evseg.data.reviews import find_reviewed_cases, is_review_directory, merge_reviewed_cases
from evseg.data.slide_regions import get_slide_patient, split_slide_case
from evseg.io.paths import SCAN_SUFFIXES, SLIDE_SUFFIXES, get_stem, get_suffix
from evseg.io.tables import find_columns, read_table
from evseg.utils.config_text import restore_config_text
from evseg.utils.errors import UserError
from evseg.utils.logging import logger

IMAGE_DIRECTORY_PATTERN = re.compile(r"(?:images?|imgs?)(tr|ts)?", re.IGNORECASE)
LABEL_DIRECTORY_PATTERN = re.compile(r"(?:labels?|masks?)(tr|ts)?", re.IGNORECASE)
GLAS_MASK_SUFFIX = "_anno"

_MASK_SUFFIX_PATTERN = re.compile(r"[._-](mask|label|seg|anno|gt|rtstruct)$", re.IGNORECASE)
_GRADE_TABLE_NAME = "grade.csv"

_CaseKey = tuple[str, ...]
"""A file's directories under the dataset root, without ``images`` or ``labels``, followed by its stem."""


def find_labeled_cases(
    dataset_dir: Path | str,
    *,
    image_pattern: str | None = None,
    label_pattern: str | None = None,
    roi_pattern: str | None = None,
    skip_unpaired: bool = False,
    patient_column: str | None = None,
    segments: Sequence[str] | str | None = None,
    reviewed: Path | str | None = None,
) -> list[Case]:
    """Return the cases of a CSV file or a directory, and log the files that belong to no case.

    Without patterns, the directory contains a CSV file, or ``images/`` and ``labels/``, or has the layout of GlaS,
    the Medical Segmentation Decathlon or nnU-Net's raw data, or is a reviewed output directory of inference.

    Args:
        dataset_dir: the CSV file or the directory.
        image_pattern: the images, as a :class:`FilePattern` such as ``*/img/*.png``.
        label_pattern: the masks. A mask belongs to the image whose wildcards match the same text.
        roi_pattern: the region-of-interest masks, likewise.
        skip_unpaired: omit images without a mask and masks without an image, instead of refusing them.
        patient_column: the heading of the patient ids in a CSV file, or ``none``.
        segments: the classes to read from labels that name them, as a list or separated by commas.
        reviewed: a reviewed output directory of inference, or a directory of several, whose cases are added.
    """
    root = Path(dataset_dir)
    patient_column = patient_column and restore_config_text(patient_column)
    selection = _parse_segments(segments)
    if is_review_directory(root):
        cases = merge_reviewed_cases([], find_reviewed_cases(root, selection, patient_column))
    else:
        root, cases = _find_layout_cases(root, image_pattern, label_pattern, roi_pattern, patient_column)
        cases = [region for case in cases for region in split_slide_case(replace(case, segments=selection))]
    if reviewed:
        cases = merge_reviewed_cases(cases, find_reviewed_cases(Path(reviewed), selection, patient_column))
    if patient_column is None and not any(case.patient for case in cases):
        cases = add_dicom_patients(cases)
    if any(case.patient for case in cases) and any(case.source and not case.patient for case in cases):
        logger.warning("Some reviewed cases have no patient, but others do. Add a column patient to decisions.csv.")
    cases = [replace(case, patient=get_slide_patient(case)) if case.box else case for case in cases]
    if skip_unpaired and not all(case.is_unpaired for case in cases):
        log_skipped_files("unpaired files", [case.images[0] for case in cases if case.is_unpaired])
        cases = [case for case in cases if not case.is_unpaired]
    return _assign_unique_names(cases, root)


def _parse_segments(segments: Sequence[str] | str | None) -> tuple[str, ...]:
    names = restore_config_text(segments).split(",") if isinstance(segments, str) else segments or ()
    return tuple(filter(None, (restore_config_text(str(name)).strip() for name in names)))


def _find_layout_cases(
    root: Path,
    image_pattern: str | None,
    label_pattern: str | None,
    roi_pattern: str | None,
    patient_column: str | None,
) -> tuple[Path, list[Case]]:
    """Return the directory of the dataset, which may be given as a CSV file, and its cases."""
    has_patterns = bool(image_pattern or label_pattern or roi_pattern)
    if has_patterns and not (image_pattern and label_pattern and root.is_dir()):
        raise UserError("Patterns require both image_pattern and label_pattern, and a directory as dataset_dir.")
    paths = [] if root.is_file() else list_files(root)
    tables = [path for path in paths if path.parent == root and not has_patterns and is_case_table(path)]
    if len(tables) > 1:
        raise UserError(f"{root}: {tables[0].name} and {tables[1].name} both list cases. Specify one as dataset_dir.")
    annotation_paths = list_annotation_files(paths)
    scan_paths = select_scan_files(paths, annotation_paths)
    if root.is_file() or tables:
        table_path = tables[0] if tables else root
        root = table_path.parent
        cases = read_case_table(table_path, patient_column)
        if not paths:  # logs further scenes
            image_paths = [case.images[0] for case in cases if not case.images[0].is_dir()]
            select_scan_files([path for path in image_paths if get_suffix(path) not in SLIDE_SUFFIXES])
    else:
        if image_pattern and label_pattern:
            cases = find_pattern_cases(root, scan_paths, image_pattern, label_pattern, roi_pattern, annotation_paths)
            cases = _omit_unlabeled_test_split(cases)
        else:
            cases = (
                _find_directory_cases(root, scan_paths, annotation_paths)
                or find_glas_cases(paths, patient_column)
                or _omit_unlabeled_test_split(find_adjacent_cases(root, scan_paths, annotation_paths))
                or find_referenced_cases(root, paths, annotation_paths)
            )
            _check_layout(root, scan_paths, cases)
        if not any(case.patient for case in cases):
            cases = add_patients(cases, root, paths, patient_column)
    log_skipped_files("images that belong to no case", _list_unused_files(scan_paths, cases))
    log_skipped_files("annotations that belong to no case", _list_unused_files(annotation_paths, cases))
    return root, cases


def _list_unused_files(paths: Sequence[Path], cases: Sequence[Case]) -> list[Path]:
    used_paths = {path for case in cases for path in (*case.images, case.label, case.roi)}
    used_paths |= {case.images[0].parent for case in cases if len(case.images) > 1}  # it stands for a DICOM series
    return [path for path in paths if path not in used_paths]


def _check_layout(root: Path, paths: Sequence[Path], cases: Sequence[Case]) -> None:
    """Raise a :class:`UserError` that proposes patterns if the known layouts pair few files, or perhaps wrong ones."""
    pair_count = sum(not case.problem for case in cases)
    if not cases:
        raise UserError(
            f"dataset_dir: {root} contains no labeled images in a known layout. Use images/ and labels/ with the same "
            "file names, a CSV file with the columns image and label, or --image_pattern and --label_pattern.",
            *propose_patterns(root, paths),
        )
    if pair_count <= len(cases) / 2 and (proposals := propose_patterns(root, paths, pair_count + 1)):
        problem = next(case.problem for case in cases if case.problem)
        raise UserError(
            f"dataset_dir: only {pair_count} images in {root} have one mask of their name.", problem, *proposals
        )

    # Beside labels1/ or manual/, a directory named masks is often the field of view.
    mask_directories = {case.label.parent for case in cases if case.label and "mask" in case.label.parent.name.lower()}
    parents = {directory.parent: directory for directory in mask_directories}
    for path in _list_unused_files(paths, cases):
        if path.parent.parent in parents and LABEL_WORD_PATTERN.search(path.parent.name):
            raise UserError(
                f"dataset_dir: both {path.parent} and {parents[path.parent.parent]} could hold the labels. "
                "Specify --image_pattern and --label_pattern.",
                *propose_patterns(root, paths),
            )


def _omit_unlabeled_test_split(cases: Sequence[Case]) -> list[Case]:
    has_test_labels = any(case.split == "test" and case.label for case in cases)
    return [case for case in cases if has_test_labels or case.split != "test"]


def _assign_unique_names(cases: Sequence[Case], root: Path) -> list[Case]:
    """A reviewed case never changes the name of another case, under which a bundle may list that case."""
    dataset_names = {case.name.casefold() for case in cases if not case.source}
    names = [case.name + "_reviewed" * bool(case.source and case.name.casefold() in dataset_names) for case in cases]
    paths = [
        case.images[0].with_name(name + get_suffix(case.images[0])) for case, name in zip(cases, names, strict=True)
    ]
    return [replace(case, name=name) for case, name in zip(cases, make_unique_names(paths, root), strict=True)]


def _get_split(key: _CaseKey) -> str | None:
    return next((SPLIT_NAMES[name.lower()] for name in key[:-1] if name.lower() in SPLIT_NAMES), None)


def _find_directory_cases(root: Path, paths: Iterable[Path], annotation_paths: Sequence[Path]) -> list[Case]:
    """Match the files in image directories with those in label directories that have the same ``_CaseKey``."""
    images: dict[_CaseKey, list[Path]] = defaultdict(list)
    labels: dict[_CaseKey, list[Path]] = defaultdict(list)
    for path, is_annotation in (dict.fromkeys(paths, False) | dict.fromkeys(annotation_paths, True)).items():
        directories = list(path.relative_to(root).parts[:-1])
        for depth in reversed(range(len(directories))):
            image_match = IMAGE_DIRECTORY_PATTERN.fullmatch(directories[depth])
            match = image_match or LABEL_DIRECTORY_PATTERN.fullmatch(directories[depth])
            if match:
                directories[depth] = (match[1] or "").lower()
                paths_by_key = images if image_match else labels
                if not (image_match and is_annotation):
                    paths_by_key[(*directories, get_stem(path))].append(path)
                break
    if not labels:
        return []

    for key in [key for key in labels if key not in images]:
        stem = key[-1].removesuffix(".ome")
        bare_stem = _MASK_SUFFIX_PATTERN.sub("", stem)
        image_keys = [(*key[:-1], name) for name in (stem, f"{stem}.ome", bare_stem, f"{bare_stem}.ome")]
        if image_key := next((image_key for image_key in image_keys if image_key in images), None):
            labels[image_key] += labels.pop(key)
    for key in [key for key in images if key not in labels]:
        label_key = (*key[:-1], CHANNEL_SUFFIX_PATTERN.sub("", key[-1]))
        if label_key in labels:  # nnU-Net stores each channel in a separate file
            images[label_key] += images.pop(key)

    keys = {**images, **labels}
    cases = [create_paired_case(key[-1], images.get(key, []), labels.get(key, []), _get_split(key)) for key in keys]
    return _omit_unlabeled_test_split(cases)


def _read_grade_table(path: Path, patient_column: str | None) -> dict[str, tuple[str, str]]:
    """Return the patient and the grade by lower-case image name."""
    table = read_table(path, lambda row: len(row) > 1 and bool(find_columns(row, ["name"])))
    if table is None or not (patient_column or find_patient_columns(table.header, None)):
        raise UserError(f"{path}: has no header line with the columns name and patient. Add one, and save as UTF-8.")
    columns = [table.find_column([heading]) for heading in ("name", "gradeglas")]
    names, grades = map(table.get_cells, columns)
    patients = read_patient_cells(table, patient_column, columns)
    return {name.lower(): (patient, grade) for name, patient, grade in zip(names, patients, grades, strict=True)}


def find_glas_cases(paths: Sequence[Path], patient_column: str | None = None) -> list[Case]:
    """Match ``<name>.bmp`` with ``<name>_anno.bmp`` in ``paths``. Patients and grades are read from ``Grade.csv``."""
    images: dict[Path, list[Path]] = defaultdict(list)
    labels: dict[Path, list[Path]] = defaultdict(list)
    for path in paths:
        if get_suffix(path) in SCAN_SUFFIXES:
            stem = get_stem(path)
            paths_by_key = labels if stem.endswith(GLAS_MASK_SUFFIX) else images
            paths_by_key[path.with_name(stem.removesuffix(GLAS_MASK_SUFFIX))].append(path)
    if not labels:
        return []

    rows_by_name: dict[str, tuple[str, str]] = {}
    for path in paths:
        if path.name.lower() == _GRADE_TABLE_NAME:
            rows_by_name |= _read_grade_table(path, patient_column)
    cases = []
    for key in {**images, **labels}:
        prefix = key.name.partition("_")[0]
        patient, grade = rows_by_name.get(key.name.lower(), ("", ""))
        split = "test" if prefix in ("testA", "testB") else SPLIT_NAMES.get(prefix)
        subsets = [prefix] if split == "test" else []
        if grade:
            subsets.append(grade.lower())
        case = create_paired_case(key.name, images.get(key, []), labels.get(key, []), split)
        cases.append(replace(case, patient=normalize_patient_id(patient), subsets=tuple(subsets)))
    unlisted_names = [case.name for case in cases if case.name.lower() not in rows_by_name]
    if unlisted_names and any(path.name.lower() == _GRADE_TABLE_NAME for path in paths):
        logger.warning("Grade.csv gives no patient for %d cases, such as %s.", len(unlisted_names), unlisted_names[0])
    return cases
