"""Reads ``decisions.csv``, which the report saves."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from evseg.data.patients import find_patient_columns, normalize_patient_id, read_patient_cells
from evseg.io.tables import TABLE_SUFFIXES, find_columns, read_table
from evseg.utils.errors import UserError

DECISIONS = ("accepted", "rejected", "flagged")


class CaseDecision(NamedTuple):
    """``decision`` is one of :data:`DECISIONS`, or empty."""

    decision: str = ""
    patient: str | None = None


def find_decisions_file(directory: Path) -> Path | None:
    """A browser saves a second download as ``decisions (1).csv``."""
    paths = [path for path in sorted(directory.iterdir()) if path.suffix.lower() in TABLE_SUFFIXES]
    paths = [path for path in paths if path.name.lower().startswith("decisions")]
    if len(paths) > 1:
        raise UserError(f"{directory}: has both {paths[0].name} and {paths[1].name}. Keep one.")
    return paths[0] if paths else None


def read_decisions(path: Path, case_names: Mapping[str, str], patient_column: str | None) -> dict[str, CaseDecision]:
    """Return the rows by case name. ``case_names`` maps the ``result_id`` of each of the run's cases to its name.

    A row is matched by its ``result_id``, because a spreadsheet changes names such as ``001``.
    """
    table = read_table(path, lambda row: bool(find_columns(row, ["decision"]) and find_columns(row, ["resultid"])))
    if table is None:
        raise UserError(f"{path}: has no header line with the columns decision and result_id. Save it from the report.")
    columns = [table.get_cells(table.find_column([heading])) for heading in ("case", "decision", "resultid")]
    has_patients = find_patient_columns(table.header, patient_column)
    patients = read_patient_cells(table, patient_column, ()) if has_patients else table.get_cells(None)
    known_names = set(case_names.values())
    decisions: dict[str, CaseDecision] = {}
    problems = []
    for line, listed_name, cell, result_id, patient in zip(table.rows, *columns, patients, strict=True):
        entry = CaseDecision(cell.lower(), normalize_patient_id(patient))
        name = case_names.get(result_id.lower())
        location = f"{path}: line {line}:"
        if entry.decision and entry.decision not in DECISIONS:
            problems.append(f"{location} the decision {cell!r} is none of {', '.join(DECISIONS)}. Correct or clear it.")
        elif name is None:
            if entry.decision:
                problems.append(
                    f"{location} result_id {result_id!r} of case {listed_name!r} is from another run than "
                    f"{path.parent}. Save the decisions from the report in that directory."
                )
        elif listed_name != name and listed_name in known_names and not listed_name.isdecimal():
            problems.append(f"{location} result_id {result_id!r} belongs to case {name!r}, not to {listed_name!r}.")
        elif entry.decision and decisions.get(name, entry).decision not in ("", entry.decision):
            problems.append(f"{location} case {name!r} is both {decisions[name].decision} and {cell}. Keep one row.")
        elif entry.decision or name not in decisions:
            decisions[name] = entry
    if problems:
        raise UserError(*problems)
    return decisions
