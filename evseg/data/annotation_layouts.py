"""The layouts in which annotations lie among their images: by name, or by the series that they refer to."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from evseg.data.cases import Case, create_paired_case
from evseg.data.patterns import find_split
from evseg.io.dicom import is_dicom, read_dataset
from evseg.io.dicom_labels import is_dicom_label, list_referenced_series
from evseg.io.dicom_series import find_dicom_inputs
from evseg.io.paths import SCAN_SUFFIXES, get_stem, get_suffix
from evseg.utils.errors import UserError


def list_annotation_files(paths: Sequence[Path]) -> list[Path]:
    """Return the files that can only be labels: GeoJSON, DICOM SEG and RTSTRUCT."""
    return [path for path in paths if get_suffix(path) == ".geojson" or is_dicom_label(path)]


def find_adjacent_cases(root: Path, scan_paths: Sequence[Path], annotation_paths: Sequence[Path]) -> list[Case]:
    """Match each image with ``<name>.geojson`` or ``<name>.seg.nrrd`` beside it."""
    images: dict[Path, list[Path]] = defaultdict(list)
    labels: dict[Path, list[Path]] = defaultdict(list)
    for path in (*scan_paths, *(path for path in annotation_paths if get_suffix(path) == ".geojson")):
        is_label = path.name.lower().endswith((".geojson", ".seg.nrrd"))
        stem = get_stem(path).removesuffix(".seg" if is_label else "").removesuffix(".ome")
        (labels if is_label else images)[path.with_name(stem)].append(path)
    if not images.keys() & labels.keys():
        return []
    return [
        create_paired_case(key.name, images[key], labels[key], find_split(key, root)) for key in {**images, **labels}
    ]


def find_referenced_cases(root: Path, paths: Sequence[Path], annotation_paths: Sequence[Path]) -> list[Case]:
    """Match each SEG and RTSTRUCT with the series that it refers to, as an archive exports them. Other series are
    not cases: a study has several, and few of them are contoured.
    """
    labels = defaultdict(list)
    for path in annotation_paths:
        if get_suffix(path) != ".geojson":
            for series_uid in list_referenced_series(read_dataset(path)) or {str(path)}:
                labels[series_uid].append(path)
    if not labels:
        return []
    dicom_paths = [path for path in paths if get_suffix(path) not in SCAN_SUFFIXES and is_dicom(path)]
    inputs = defaultdict(list)
    for item in find_dicom_inputs(dicom_paths):
        with suppress(UserError):  # an unreadable slice is missing from its series
            if not item.skip_reason:
                inputs[read_dataset(item.paths[0]).get("SeriesInstanceUID")].append(item)
    cases = []
    for series_uid, label_paths in labels.items():
        image_paths = tuple(dict.fromkeys(path for item in inputs[series_uid] for path in item.paths))
        name_path = inputs[series_uid][0].name_path if image_paths else label_paths[0]
        case = create_paired_case(get_stem(name_path), image_paths[:1], label_paths, find_split(name_path, root))
        if not image_paths:
            problem = f"{label_paths[0]}: refers to no series in {root}. Add it, or use --skip_unpaired true."
            case = replace(case, problem=problem)
        cases.append(replace(case, images=image_paths or case.images))
    return cases
