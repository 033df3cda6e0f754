"""Reads a CSV file that lists each case's image and mask."""

from __future__ import annotations

import os
import re
import unicodedata
from pathlib import Path

from evseg.data.cases import SPLIT_NAMES, Case
from evseg.data.patients import normalize_patient_id, read_patient_cells
from evseg.io.paths import DICOM_SUFFIXES, GEOJSON_SUFFIXES, SCAN_SUFFIXES, get_header_path, get_stem, get_suffix
from evseg.io.tables import TABLE_SUFFIXES, find_columns, read_table
from evseg.utils.errors import UserError

_COLUMNS = {
    "image": ("image", "images", "imagepath", "imagefile"),
    "label": ("label", "labels", "mask", "masks", "labelpath", "maskpath", "labelfile", "maskfile"),
    "roi": ("roimask", "roipath", "roifile"),
    "split": ("split",),
}
_LABEL_SUFFIXES = (*SCAN_SUFFIXES, *GEOJSON_SUFFIXES, *DICOM_SUFFIXES, ".img")
_DETECTION_BYTES = 4096


def _is_header(row: list[str]) -> bool:
    return bool(find_columns(row, _COLUMNS["image"]) and find_columns(row, _COLUMNS["label"]))


def _resolve_path(directory: Path, cell: str) -> Path:
    """macOS stores accented names decomposed, so a cell and its file can differ in their Unicode normal form."""
    text = cell.replace("\\", "/")
    paths = [directory / name for name in (text, *(unicodedata.normalize(form, text) for form in ("NFC", "NFD")))]
    return get_header_path(next(filter(os.path.isfile, paths), paths[0]))


def is_case_table(path: Path) -> bool:
    """Return whether ``path`` lists images and mask files, and not, for example, each image's diagnosis."""
    if get_suffix(path) not in TABLE_SUFFIXES:
        return False
    with path.open("rb") as file:
        prefix = file.read(_DETECTION_BYTES).replace(b"\0", b"").lower()
    if not (re.search(rb"\bimage", prefix) and re.search(rb"\b(label|mask)", prefix)):
        return False
    table = read_table(path, _is_header)
    if table is None:
        return False
    labels = table.get_cells(table.find_column(_COLUMNS["label"]))
    return not labels or any(get_suffix(Path(label)) in _LABEL_SUFFIXES for label in labels)


def read_case_table(table_path: Path, patient_column: str | None = None) -> list[Case]:
    """Return a case for each row. ``Case.problem`` is set for an invalid row."""
    table = read_table(table_path, _is_header)
    if table is None:
        raise UserError(
            f"{table_path}: has no header line with the columns image and label. Add one, and save as UTF-8."
        )
    if not table.rows:
        raise UserError(f"{table_path}: lists no cases. Add one row per case.")
    columns = {name: table.find_column(headings) for name, headings in _COLUMNS.items()}
    cells = {name: table.get_cells(column) for name, column in columns.items()}
    cells["patient"] = read_patient_cells(table, patient_column, list(columns.values()))
    has_patient_ids = any(map(normalize_patient_id, cells["patient"]))
    first_line_by_image: dict[Path, int] = {}
    cases = []
    for row_index, line in enumerate(table.rows):
        row = {name: values[row_index] for name, values in cells.items()}
        path_columns = ("image", "label", "roi") if row["roi"] else ("image", "label")
        paths = {name: _resolve_path(table_path.parent, row[name]) for name in path_columns}
        patient = normalize_patient_id(row["patient"])
        split = SPLIT_NAMES.get(row["split"].lower())
        first_line = first_line_by_image.setdefault(paths["image"], line)

        missing_columns = [name for name, path in paths.items() if not (row[name] and os.path.exists(path))]
        errors = [f"{name} {row[name]!r} is not a file" for name in missing_columns]
        if row["split"] and split is None:
            errors.append(f"split {row['split']!r} is not train, validation or test")
        if has_patient_ids and not patient:
            errors.append(f"patient {row['patient']!r} is a missing value, but other rows have a patient id")
        if first_line != line:
            errors.append(f"image {row['image']!r} duplicates line {first_line}")
        case = Case(
            get_stem(paths["image"]),
            (paths["image"],),
            paths["label"],
            patient,
            split,
            problem=f"{table_path}: line {line}: {'; '.join(errors)}. Correct or remove the row." if errors else None,
            roi=paths.get("roi"),
            is_unpaired=bool(missing_columns),
        )
        cases.append(case)
    return cases
