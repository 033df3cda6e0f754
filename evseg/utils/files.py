"""Atomic file writes: a kill or a full disk leaves the previous version intact."""

from __future__ import annotations

import csv
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import torch

from evseg.utils import distributed
from evseg.utils.errors import UserError
from evseg.utils.output_record import find_journal

FORMAT_VERSION = 2
"""The version of trained bundles and resume state. Incrementing it requires a migration and fixtures."""

_FORMULA_PREFIXES = tuple("=+-@\t\r")


def check_format_version(version: object, path: Path) -> None:
    if version not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"{path}: has format version {version}, but this evseg reads versions 1 to {FORMAT_VERSION}. Upgrade evseg."
        )


@contextmanager
def open_atomic(path: Path, mode: str = "wb", *, durable: bool = True, **options: Any) -> Iterator[IO[Any]]:
    """Open a temporary file that replaces ``path`` when the block exits, after an fsync if ``durable``.

    Inside an open :class:`OutputDirectory`, the file is recorded, and an unrecorded file is never replaced.
    """
    temporary_path = path.with_name(f".{path.name}.{distributed.get_rank()}.part")
    journal = find_journal(path)
    try:
        if journal:
            journal.begin_file(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(temporary_path, mode, **options) as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        if journal:
            journal.commit_file(path, temporary_path, durable)
        temporary_path.replace(path)
    except OSError as error:
        raise UserError(
            f"{path}: write failed ({error.strerror}). Previously saved files are intact. "
            "Free disk space or fix the directory's permissions, then run the same command again."
        ) from error
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def write_bytes(path: Path, content: bytes) -> None:
    """Write a file that can be regenerated: atomically, but without an fsync."""
    with open_atomic(path, durable=False) as file:
        file.write(content)


def write_text(path: Path, text: str) -> None:
    with open_atomic(path, "w", encoding="utf-8", errors="backslashreplace") as file:
        file.write(text)


def _replace_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _replace_nan(item) for key, item in value.items()}
    return None if isinstance(value, float) and math.isnan(value) else value


def write_json(path: Path, value: Any) -> None:
    """A dictionary's NaN values, which denote undefined metrics, are written as null."""
    write_text(path, json.dumps(_replace_nan(value), indent=2, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{path}: cannot be read as JSON ({error}).") from error


def write_tensors(path: Path, value: Any) -> None:
    with open_atomic(path) as file:
        try:
            torch.save(value, file)
        except RuntimeError as error:  # torch reports a failed write as a RuntimeError
            raise OSError(0, "the disk may be full") from error


def read_tensors(path: Path) -> Any:
    """Load a checkpoint without executing pickled code."""
    try:
        return torch.load(path, "cpu", weights_only=True)
    except FileNotFoundError as error:
        raise UserError(f"{path}: does not exist. Copy the whole bundle.") from error
    except Exception as error:  # a corrupt archive raises anything from EOFError to UnpicklingError
        raise UserError(
            f"{path}: is corrupt or contains objects other than tensors ({type(error).__name__}). Copy it again."
        ) from error


def _format_cell(value: Any) -> Any:
    if isinstance(value, float):
        return None if math.isnan(value) else f"{value:.6g}"
    # A spreadsheet would evaluate such text as a formula.
    is_formula = isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_PREFIXES)
    return f"'{value}" if is_formula else value


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]], columns: Sequence[str] = ()) -> None:
    """The default ``columns`` are the keys that do not start with ``_``, in order. None and NaN are empty."""
    names = dict.fromkeys(name for row in rows for name in row)
    columns = columns or [name for name in names if not name.startswith("_")]
    with open_atomic(path, "w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(_format_cell, columns))
        writer.writerows([_format_cell(row.get(name)) for name in columns] for row in rows)
