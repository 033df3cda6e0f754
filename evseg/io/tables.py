"""Reads the CSV files that list or describe cases."""

from __future__ import annotations

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from evseg.utils.errors import UserError

TABLE_SUFFIXES = (".csv", ".tsv")

_DELIMITERS = ",;\t|"
_INVISIBLE_CHARACTER_PATTERN = re.compile("[\0\u200b\ufeff]")


def normalize_heading(heading: str) -> str:
    """Return the ASCII letters of ``heading`` in lower case."""
    return re.sub(r"[^a-z]", "", unicodedata.normalize("NFKD", heading).lower())


def find_columns(header: Sequence[str], headings: Collection[str]) -> list[int]:
    """Return the indices of the cells whose :func:`normalize_heading` is among ``headings``."""
    return [index for index, heading in enumerate(header) if normalize_heading(heading) in headings]


@dataclass(frozen=True)
class Table:
    """
    Attributes:
        path: the file.
        header: the headings.
        rows: the stripped cells of each data row, by line number.
    """

    path: Path
    header: list[str]
    rows: dict[int, list[str]]

    def find_column(self, headings: Sequence[str]) -> int | None:
        """Return the index of the only column with one of the normalized ``headings``, or None if there is none."""
        indices = find_columns(self.header, headings)
        if len(indices) > 1:
            duplicates = " and ".join(repr(self.header[index]) for index in indices)
            raise UserError(f"{self.path}: has duplicate columns for {headings[0]}, {duplicates}. Keep one.")
        return indices[0] if indices else None

    def get_cells(self, column: int | None) -> list[str]:
        """Return a column's cell in each row. The cells of an absent column are empty."""
        return [row[column] if column is not None and column < len(row) else "" for row in self.rows.values()]


def _is_data_row(row: list[str], header: list[str]) -> bool:
    return any(row) and row != header and not row[0].startswith("# ")


def read_table(path: Path, is_header: Callable[[list[str]], bool]) -> Table | None:
    """Read the rows after the first line for which ``is_header`` is true, or return None if there is no such line.

    The file is UTF-8, delimited by commas, semicolons, tabs or vertical bars. Blank rows, comments and repeated
    headers are omitted.
    """
    try:
        text = _INVISIBLE_CHARACTER_PATTERN.sub("", path.read_text(encoding="utf-8"))
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"{path}: cannot be read ({error}). Save it as CSV in UTF-8.") from error
    for delimiter in _DELIMITERS:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        numbered_rows = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
        try:
            header = next((row for _, row in numbered_rows if is_header(row)), None)
            if header is not None:
                return Table(path, header, {line: row for line, row in numbered_rows if _is_data_row(row, header)})
        except csv.Error as error:
            raise UserError(f"{path}: line {reader.line_num} is not valid CSV ({error}). Check its quotes.") from error
    return None
