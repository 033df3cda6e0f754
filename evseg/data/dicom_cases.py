"""DICOM images in a labeled dataset: which path stands for an image, and which patient it shows."""

from __future__ import annotations

import hashlib
import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from evseg.io.dicom import is_dicom, list_dicom_files, read_dataset
from evseg.io.dicom_series import find_dicom_inputs
from evseg.io.paths import SCAN_SUFFIXES, VOLUME_SUFFIXES, get_stem, get_suffix
from evseg.utils.errors import UserError
from evseg.utils.logging import logger

if TYPE_CHECKING:
    from evseg.data.cases import Case


def select_dicom_images(
    dicom_paths: Sequence[Path], scan_paths: Sequence[Path], annotation_paths: Sequence[Path] = ()
) -> list[Path]:
    """Return the paths to pair with masks: the file of a single-file image, and the directory of a series.

    Args:
        dicom_paths: the dataset's DICOM files.
        scan_paths: its other images and masks. Unless one is a volume, each slice of a series is a 2D image. A
            directory that is named like a volume stands for the series at any depth below it.
        annotation_paths: a SEG or an RTSTRUCT among them counts as a volume, unless it is named like one file.
    """
    if not dicom_paths:
        return []
    volume_stems = {get_stem(path) for path in scan_paths if get_suffix(path) in VOLUME_SUFFIXES}
    label_stems = {get_stem(path) for path in annotation_paths if get_suffix(path) != ".geojson"}
    volume_stems |= label_stems.difference(map(get_stem, dicom_paths))
    root = Path(os.path.commonpath([path.parent for path in (*dicom_paths, *scan_paths, *annotation_paths)]))
    paths_by_directory = defaultdict(list)
    for path in dicom_paths:
        paths_by_directory[path.parent].append(path)
    image_paths = []
    for directory, paths in paths_by_directory.items():
        directories = [parent for parent in paths[0].parents if root in parent.parents]
        named_directory = next((parent for parent in reversed(directories) if parent.name in volume_stems), None)
        for item in find_dicom_inputs(paths, spatial_dims=3 if volume_stems else 2):
            if not item.skip_reason:
                is_single_file = len(item.paths) == 1
                is_named_file = is_single_file and get_stem(item.paths[0]) in volume_stems
                default_path = item.paths[0] if is_single_file else directory
                image_paths.append(default_path if is_named_file else named_directory or default_path)
    return list(dict.fromkeys(image_paths))


def _read_identifiers(image_path: Path) -> tuple[str, str]:
    if get_suffix(image_path) not in SCAN_SUFFIXES or image_path.is_dir():
        paths = list_dicom_files(image_path) if image_path.is_dir() else filter(is_dicom, [image_path])
        for path in paths:
            with suppress(UserError):  # it is reported when the case is read
                header = read_dataset(path)
                if "Rows" in header:
                    return str(header.get("PatientID") or ""), str(header.get("StudyInstanceUID") or "")
    return "", ""


def _hash_identifier(identifier: str) -> str:
    return hashlib.sha256(identifier.encode()).hexdigest()[:16]


def add_dicom_patients(cases: Sequence[Case]) -> list[Case]:
    """Set ``Case.patient`` to a hash of PatientID, or of StudyInstanceUID if an anonymizer made all ids equal."""
    identifiers = [_read_identifiers(case.images[0]) for case in cases]
    patient_ids = {patient_id for patient_id, _ in identifiers if patient_id}
    if len(patient_ids) == 1:  # it may also be one patient's follow-up
        cases = [replace(case, patient_alias=_hash_identifier(*patient_ids)) for case in cases]
    keyword = "PatientID" if len(patient_ids) > 1 else "StudyInstanceUID"
    keys = [(patient_id if len(patient_ids) > 1 else "") or study_uid for patient_id, study_uid in identifiers]
    if len(set(keys) - {""}) < 2:
        return list(cases)
    logger.info("Patients: %d, from the DICOM attribute %s.", len(set(keys) - {""}), keyword)
    return [
        replace(case, patient=_hash_identifier(key)) if key else case for case, key in zip(cases, keys, strict=True)
    ]
