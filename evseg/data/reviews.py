"""Turns a reviewed output directory of ``predict`` into labeled cases: its corrections, and its accepted results."""

from __future__ import annotations

import filecmp
import glob
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from skimage import measure

from evseg.data.case_source import SLIDE_OBJECTS_PATH, SOURCE_SUFFIX, CaseSource, read_case_source
from evseg.data.cases import Case, log_skipped_files, read_case_mask, read_labeled_case
from evseg.data.decisions import CaseDecision, find_decisions_file, read_decisions
from evseg.data.slide_regions import split_slide_case
from evseg.io.annotation_classes import check_annotation_names
from evseg.io.annotations import decode_annotation
from evseg.io.dicom_labels import is_dicom_label
from evseg.io.dicom_scan import DicomSource, expand_frames, select_frames
from evseg.io.geojson import read_geojson_mask
from evseg.io.mask_kinds import MaskStatistics
from evseg.io.paths import GEOJSON_SUFFIXES, get_suffix
from evseg.io.scan import Scan
from evseg.utils.errors import UserError
from evseg.utils.logging import logger
from evseg.utils.output_record import compute_checksum, list_recorded_files
from evseg.utils.parallel import map_or_raise

_MIN_UNCHANGED_DICE = 0.99
"""A correction that agrees this well with the model's mask would flatter a calibration or a score."""


def _list_source_files(directory: Path) -> Iterator[Path]:
    paths = directory.glob(f"*/*{SOURCE_SUFFIX}")
    return (path for path in paths if path.name == path.parent.name + SOURCE_SUFFIX)


def is_review_directory(directory: Path) -> bool:
    """Return whether ``directory`` is an output directory of ``predict``."""
    return (directory / "report.html").is_file() and any(_list_source_files(directory))


def _list_added_files(directory: Path, source: CaseSource, recorded_paths: set[str]) -> list[Path]:
    """Return the files in a case's directory that evseg did not write, and its masks that were modified."""
    relative_paths = map(Path, glob.glob("**", root_dir=directory, recursive=True))  # without hidden files
    paths = [directory / path for path in relative_paths if path.parts[0] != SLIDE_OBJECTS_PATH.parts[0]]
    return [
        path
        for path in sorted(filter(Path.is_file, paths))
        if (path.name in source.masks or str(path.resolve()) not in recorded_paths)
        and not path.name.endswith(SOURCE_SUFFIX)
        and compute_checksum(path) not in source.masks.values()
    ]


def _is_correction(path: Path, source: CaseSource) -> bool:
    """A viewer also saves screenshots, scenes and copies of the image."""
    is_segmentation = get_suffix(path) in GEOJSON_SUFFIXES or path.name.lower().endswith(".seg.nrrd")
    is_edited_mask = path.name in source.masks and not re.search(r"_instances\.[a-z.]+$", path.name)
    return is_segmentation or is_edited_mask or is_dicom_label(path)


def _count_pieces(instances: NDArray[Any]) -> int:
    """A GeoJSON file has a polygon for each connected piece of an instance."""
    return int(measure.label(instances, connectivity=1).max())


def _read_prediction(case: Case, directory: Path, mask: Scan) -> NDArray[Any] | None:
    """Return the model's class indices in the form that the correction ``mask`` started from.

    The result is None if they are unknown, or if the correction has split or merged objects.
    """
    assert case.source is not None
    if case.box is not None:
        path = directory / SLIDE_OBJECTS_PATH
        return decode_annotation(read_geojson_mask(path, mask.shape, (), case.box), case.source.class_names, path)
    if (label := case.source.find_layer(directory, "seg")) is None:
        return None
    scan, prediction = read_labeled_case(replace(case, label=label))
    classes = decode_annotation(prediction, case.source.class_names, label)
    if classes.shape != mask.shape:  # a 3D model's mask of a single slice
        return None
    if classes.ndim == 3 and isinstance(scan.header, DicomSource) and case.label and is_dicom_label(case.label):
        classes = expand_frames(select_frames(classes, scan)[None], scan)[0]  # lossy if the series is unevenly spaced
    if mask.instances is None or prediction.instances is None:
        return classes
    if _count_pieces(prediction.instances) != _count_pieces(mask.instances):
        return None
    return classes * (prediction.instances > 0)  # the exported objects lack the specks that have no instance


def _measure_agreement(case: Case, directory: Path) -> float:
    """Check a correction's class names, and return its Dice with the model's mask."""
    assert case.source is not None and case.label is not None
    mask = read_case_mask(case)
    class_names = case.source.class_names
    check_annotation_names([MaskStatistics.from_mask(case.label, mask)], class_names, class_names[1] != "foreground")
    corrected = decode_annotation(mask, class_names, case.label)
    if (predicted := _read_prediction(case, directory, mask)) is None:
        return 0.0
    size = np.count_nonzero(predicted[corrected >= 0]) + np.count_nonzero(corrected > 0)
    return 2 * np.count_nonzero((predicted == corrected) & (corrected > 0)) / size if size else 1.0


def _create_cases(
    directory: Path, source: CaseSource, decision: CaseDecision, added_paths: Sequence[Path], segments: tuple[str, ...]
) -> list[Case]:
    """Return the case, or the regions of a slide; none if it has neither a correction nor an accepted result."""
    corrections = [path for path in added_paths if _is_correction(path, source)]
    is_accepted = decision.decision == "accepted"
    if len(corrections) > 1:
        raise UserError(f"{directory}: has two corrections, {corrections[0]} and {corrections[1]}. Remove one.")
    if not corrections and (source.is_slide or not is_accepted):
        return []
    label = corrections[0] if corrections else source.find_layer(directory, "seg")
    if label is None:
        raise UserError(f"{directory}: is accepted, but its _seg file is missing. Run evseg predict again.")
    case = Case(
        directory.name,
        source.find_images(directory),
        label,
        decision.patient,
        is_slide=source.is_slide,
        volume_index=source.volume_index,
        source=source,
        segments=segments if corrections else (),
        is_model_labeled=not corrections,
    )
    if not corrections:
        return [case]
    regions = split_slide_case(case)
    agreements = [0.0 if region.problem else _measure_agreement(region, directory) for region in regions]
    has_checked_regions = source.is_slide and not decision.decision
    if min(agreements) == 1 and not (is_accepted or has_checked_regions):
        return []
    pairs = zip(regions, agreements, strict=True)
    return [replace(region, is_model_labeled=agreement >= _MIN_UNCHANGED_DICE) for region, agreement in pairs]


def _read_review(directory: Path, segments: tuple[str, ...], patient_column: str | None) -> list[Case]:
    sources = {path.parent.name: read_case_source(path) for path in sorted(_list_source_files(directory))}
    decisions_path = find_decisions_file(directory)
    case_names = {source.result_id: name for name, source in sources.items()}
    decisions = read_decisions(decisions_path, case_names, patient_column) if decisions_path else {}
    recorded_paths = list_recorded_files([directory])
    added_paths = {name: _list_added_files(directory / name, sources[name], recorded_paths) for name in sources}

    def create_cases(name: str) -> list[Case]:
        return _create_cases(
            directory / name, sources[name], decisions.get(name, CaseDecision()), added_paths[name], segments
        )

    cases_by_name = dict(zip(sources, list(map_or_raise(create_cases, list(sources))), strict=True))
    cases = [case for items in cases_by_name.values() for case in items]
    left_out = defaultdict(list)
    for name, items in cases_by_name.items():
        if not items and (decision := decisions.get(name, CaseDecision()).decision):
            left_out["accepted slides" if decision == "accepted" else f"{decision} cases"].append(name)
    for description, names in sorted(left_out.items()):
        log_skipped_files(f"{description} without a correction", names)
    if recorded_paths:
        other_paths = [
            path for name in sources for path in added_paths[name] if not _is_correction(path, sources[name])
        ]
        log_skipped_files("files that are no GeoJSON, .seg.nrrd, SEG or RTSTRUCT", other_paths)
    _check_stray_corrections(directory, set(sources))
    if not cases:
        raise UserError(
            f"{directory}: has no correction and no accepted case. Move the report's decisions.csv into it, and save "
            "each correction in its case's directory."
        )
    model_count = sum(case.is_model_labeled for case in cases)
    logger.info(
        "Review %s: %d corrected cases, and %d model-labelled ones, which only training uses.",
        directory,
        len(cases) - model_count,
        model_count,
    )
    return cases


def _check_stray_corrections(directory: Path, case_names: set[str]) -> None:
    """An accepted case would otherwise be trained on with the mask that was corrected."""
    entries = [path for path in directory.iterdir() if path.name not in case_names and not path.name.startswith(".")]
    paths = [path for entry in entries for path in (entry, *entry.rglob("[!.]*")) if path.is_file()]
    stray_paths = [
        path for path in paths if path.name.lower().endswith((".geojson", ".seg.nrrd")) or is_dicom_label(path)
    ]
    if stray_paths:
        raise UserError(*(f"{path}: belongs to no case. Move it into its case's directory." for path in stray_paths))


def find_reviewed_cases(root: Path, segments: tuple[str, ...] = (), patient_column: str | None = None) -> list[Case]:
    """Return the cases of one reviewed directory, or of each reviewed directory in ``root``."""
    candidates = [root] if is_review_directory(root) or not root.is_dir() else sorted(root.iterdir())
    directories = list(filter(is_review_directory, candidates))
    if not directories:
        raise UserError(f"reviewed: {root} is no output_dir of evseg predict 0.2 or newer, and contains none.")
    return [case for directory in directories for case in _read_review(directory, segments, patient_column)]


def _get_image_keys(case: Case) -> list[tuple[Any, ...]]:
    """A dataset may name a DICOM series by its directory, which is then the second key of a reviewed case."""
    path = case.images[0]
    return [(path.resolve() if path.is_dir() else path.name, case.box), (path.parent.resolve(), case.box)]


def _is_same_image(first: Case, second: Case) -> bool:
    path, other_path = first.images[0], second.images[0]
    if path.is_dir():
        return len(second.images) > 1 and second.volume_index is None
    return first.volume_index == second.volume_index and filecmp.cmp(
        path, other_path, shallow=path.samefile(other_path)
    )


def merge_reviewed_cases(cases: Sequence[Case], reviewed_cases: Sequence[Case]) -> list[Case]:
    """Add the reviewed cases. A correction replaces the label of its file or a copy; a model's mask replaces none."""
    merged = list(cases)
    indices = defaultdict(list)
    for index, case in enumerate(cases):
        if not case.problem:
            indices[_get_image_keys(case)[0]].append(index)
    for case in sorted(reviewed_cases, key=lambda case: case.is_model_labeled):
        keys = _get_image_keys(case)
        matches = [index for key in keys for index in indices[key] if _is_same_image(merged[index], case)]
        if not matches:
            indices[keys[0]].append(len(merged))
            merged.append(case)
        for index in () if case.is_model_labeled else matches:
            if merged[index].source:
                raise UserError(f"{case.images[0]}: has two corrections, {merged[index].label} and {case.label}.")
            merged[index] = replace(merged[index], label=case.label, source=case.source)
    return merged
