"""Finds the patient of each case in the tables that accompany a dataset."""

from __future__ import annotations

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from decimal import Decimal
from pathlib import Path, PurePosixPath

from evseg.data.cases import Case, log_skipped_files
from evseg.io.paths import SCAN_SUFFIXES, get_stem, get_suffix
from evseg.io.tables import TABLE_SUFFIXES, Table, find_columns, normalize_heading, read_table
from evseg.utils.errors import UserError
from evseg.utils.logging import logger

NO_PATIENT_COLUMN = "none"
"""The value of ``patient_column`` that declares every case to be of another patient."""

_NOUNS = (
    "patient",
    "patienten",
    "paciente",
    "pat",
    "pt",
    "subject",
    "subj",
    "participant",
    "person",
    "donor",
    "animal",
)
_ID_WORDS = ("id", "no", "nr", "num", "number", "code", "uid", "identifier")
_HEADINGS_BY_PRIORITY = (
    {"patient", "patientid", "patients", "subject", "subjectid"},
    {"mrn", "medicalrecordnumber", "pid"}
    | {heading for noun in _NOUNS for word in _ID_WORDS for heading in (noun + word, word + noun)},
    {"paciente", "participant", "donor", "animal", *(f"{noun}name" for noun in _NOUNS)},
)

_IDENTIFIER_HEADING_PATTERN = re.compile(rf"(?i:(^|[\W_])({'|'.join(_ID_WORDS)}|name)\W*$)|[a-z](ID|Id)$")
_MIN_GROUP_COUNT = 3
_MISSING_VALUE_PATTERN = re.compile(r"|-+|\?|n/?a|nan|none|null|unknown|#n/a|#[a-z/0]+[!?]")
_GROUPED_DIGITS_PATTERN = re.compile(r"[1-9]\d{0,2}([.,' ]\d{3})+")
_EXPONENT_PATTERN = re.compile(r"\d[.,]?(?P<decimals>\d*)[eE]\+(?P<exponent>\d\d)")
_OPTION_ADVICE = f"Name the patient column with --patient_column HEADING, or use --patient_column {NO_PATIENT_COLUMN}."


def normalize_patient_id(text: str) -> str | None:
    """Return one id for spellings that differ in case or number format, or None for a missing value.

    1200, 01200, 1200.0, 1,200 and 1.200e+03 are one id.
    """
    patient_id = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    if _GROUPED_DIGITS_PATTERN.fullmatch(patient_id):
        patient_id = re.sub(r"\D", "", patient_id)
    elif _EXPONENT_PATTERN.fullmatch(patient_id):
        patient_id = f"{Decimal(patient_id.replace(',', '.')):f}"
    patient_id = re.sub(r"^0*(\d+)(\.0*)?$", r"\1", patient_id)
    return None if _MISSING_VALUE_PATTERN.fullmatch(patient_id) else patient_id


def _check_patient_cells(table: Table, column: int) -> None:
    cells = table.get_cells(column)
    for line, cell in zip(table.rows, cells, strict=True):
        match = _EXPONENT_PATTERN.fullmatch(cell)
        if match and len(match["decimals"]) < int(match["exponent"]):
            raise UserError(
                f"{table.path}: line {line}: patient {cell!r} has lost digits in a spreadsheet. "
                "Format the column as text, and enter the ids again."
            )
    if not any(map(normalize_patient_id, cells)):
        logger.warning("%s: the column %r is empty, so no cases share a patient.", table.path, table.header[column])


def find_patient_columns(header: Sequence[str], patient_column: str | None) -> list[int]:
    """Return the columns named ``patient_column``, or by default those with the best known patient heading."""
    if patient_column:
        expected = patient_column.strip().casefold()
        return [index for index, heading in enumerate(header) if heading.casefold() == expected]
    return next(filter(None, (find_columns(header, headings) for headings in _HEADINGS_BY_PRIORITY)), [])


def read_patient_cells(table: Table, patient_column: str | None, used_columns: Collection[int | None]) -> list[str]:
    """Return each row's patient cell, which is empty if the table has no patient column.

    The columns other than ``used_columns`` are then logged, or refused if one looks like an id that groups the rows.
    """
    if patient_column == NO_PATIENT_COLUMN:
        return table.get_cells(None)
    columns = find_patient_columns(table.header, patient_column)
    if len(columns) == 1:
        _check_patient_cells(table, columns[0])
        return table.get_cells(columns[0])
    if columns or patient_column:
        cause = "has duplicate columns for patient" if columns else f"has no column {patient_column!r}"
        raise UserError(f"{table.path}: {cause}, among {', '.join(map(repr, table.header))}. {_OPTION_ADVICE}")

    ignored = {index: heading for index, heading in enumerate(table.header) if heading and index not in used_columns}
    description = f"{table.path}: has no patient column. Ignored columns: {', '.join(map(repr, ignored.values()))}."
    for index, heading in ignored.items():
        values = [value for value in table.get_cells(index) if value]
        if _IDENTIFIER_HEADING_PATTERN.search(heading) and _MIN_GROUP_COUNT <= len(set(values)) < len(values):
            raise UserError(f"{description} Several cases share a value of {heading!r}. {_OPTION_ADVICE}")
    if ignored:
        logger.warning("%s %s", description, _OPTION_ADVICE)
    return table.get_cells(None)


def _list_path_keys(text: str) -> list[tuple[str, ...]]:
    """Return the trailing components of a path without its suffix, longest first. Numbers lose leading zeros."""
    path = PurePosixPath(text.replace("\\", "/"))
    stem = get_stem(Path(path.name)) if get_suffix(Path(path.name)) in SCAN_SUFFIXES else path.name
    parts = tuple(normalize_patient_id(part) or part for part in (*path.parts[:-1], stem))
    return [parts[start:] for start in range(len(parts))]


class _CaseIndex:
    """Finds the cases that a table cell names by path, file name, stem, case name or directory."""

    def __init__(self, cases: Sequence[Case], root: Path) -> None:
        self._indices: dict[tuple[str, ...], set[int]] = defaultdict(set)
        for index, case in enumerate(cases):
            paths = [path.relative_to(root) for path in (*case.images, case.label) if path]
            for text in (case.name, *(path.as_posix() for path in paths), paths[0].parent.name):
                for key in _list_path_keys(text) if text else ():
                    self._indices[key].add(index)

    def find_cases(self, cell: str) -> set[int]:
        return next((self._indices[key] for key in _list_path_keys(cell) if key in self._indices), set())


def _find_case_column(table: Table, index: _CaseIndex) -> int | None:
    """Return the column that names the most cases. Row numbers and ages can equal numeric stems, so they rank last."""
    scores = {}
    for column, heading in enumerate(table.header):
        cells = {cell for cell in table.get_cells(column) if cell and index.find_cases(cell)}
        is_file_heading = bool(re.search("file|image|img|path|case", normalize_heading(heading)))
        if cells:
            scores[column] = (is_file_heading or not all(cell.isdigit() for cell in cells), len(cells))
    return max(scores, key=scores.__getitem__, default=None)


def _read_patient_table(path: Path, patient_column: str | None) -> Table | None:
    """Read from the line with a patient heading, or else from the first line with several headings."""
    return read_table(path, lambda row: len(row) > 1 and bool(find_patient_columns(row, patient_column))) or read_table(
        path, lambda row: sum(map(bool, row)) > 1
    )


def add_patients(cases: Sequence[Case], root: Path, paths: Sequence[Path], patient_column: str | None) -> list[Case]:
    """Set each case's patient from the CSV files among ``paths`` that lie beside or above the images."""
    directories = {directory for case in cases for directory in case.images[0].parents}
    case_names = {case.name for case in cases}
    table_paths = [
        path
        for path in paths
        if get_suffix(path) in TABLE_SUFFIXES and path.parent in directories and path.stem not in case_names
    ]
    if patient_column == NO_PATIENT_COLUMN or not (table_paths or patient_column):
        return list(cases)

    index = _CaseIndex(cases, root)
    patients: dict[int, set[str]] = defaultdict(set)
    used_paths = []
    unused_paths = []
    for path in table_paths:
        table = _read_patient_table(path, patient_column)
        case_column = _find_case_column(table, index) if table else None
        if (
            not table
            or case_column is None
            or (patient_column and not find_patient_columns(table.header, patient_column))
        ):
            unused_paths.append(path)
            continue
        used_paths.append(path)
        patient_cells = read_patient_cells(table, patient_column, [case_column])
        for case_cell, patient_cell in zip(table.get_cells(case_column), patient_cells, strict=True):
            if patient := normalize_patient_id(patient_cell):
                for case_index in index.find_cases(case_cell):
                    patients[case_index].add(patient)
    log_skipped_files("tables without columns for image names and patients (see --patient_column)", unused_paths)
    if patient_column and not patients:
        raise UserError(
            f"patient_column={patient_column!r}: no CSV file in {root} has both this column and image names."
        )
    if not patients:
        return list(cases)

    results = []
    for case_index, case in enumerate(cases):
        case_patients = patients[case_index]
        problem = case.problem
        if not problem and len(case_patients) != 1:
            problem = (
                f"{case.images[0]}: has {len(case_patients)} patients in {', '.join(map(str, used_paths))}. "
                f"List it with one patient, or use --patient_column {NO_PATIENT_COLUMN}."
            )
        results.append(replace(case, patient=min(case_patients, default=None), problem=problem))
    return results
