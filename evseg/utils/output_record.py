"""``<output_dir>/.evseg-record``: the files that evseg wrote in a directory, and the results that it has finished.

Each rank appends JSON lines to its own journal, before each write, so the record survives a kill at any time.
These are files and not a directory, because programs take each subdirectory of an export for a case.
"""

from __future__ import annotations

import json
import os
import threading
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evseg.utils import distributed
from evseg.utils.errors import UserError

RECORD_NAME = ".evseg-record"
_JOURNAL_PREFIX = ".evseg-journal-"
_CHUNK_BYTES = 2**20


@dataclass
class OwnerEntries:
    """What one kind of run has written.

    Attributes:
        files: by relative POSIX path, the checksum of each version. The list is empty while the first is written.
        results: by case name, the data from which a later run continues.
    """

    files: dict[str, list[str]] = field(default_factory=dict)
    results: dict[str, Any] = field(default_factory=dict)

    def update(self, files: Mapping[str, list[str]], results: Mapping[str, Any]) -> None:
        for name, checksums in files.items():
            self.files[name] = self.files.get(name, []) + checksums
        self.results.update(results)


Record = dict[str, OwnerEntries]


def compute_checksum(path: Path) -> str:
    """Return the size and the CRC-32 of a file."""
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
        return f"{file.tell()}:{checksum:08x}"


def _list_journals(directory: Path) -> list[Path]:
    return sorted(directory.glob(f"{_JOURNAL_PREFIX}*"))


def _is_inside(name: str) -> bool:
    return not Path(name).anchor and ".." not in Path(name).parts


def read_record(directory: Path) -> Record:
    """Return the entries by owner. A line that a kill has truncated is skipped."""
    record: Record = defaultdict(OwnerEntries)
    for path in (directory / RECORD_NAME, *_list_journals(directory)):
        with suppress(FileNotFoundError, NotADirectoryError), path.open("rb") as file:
            for line in file:
                with suppress(AttributeError, KeyError, TypeError, ValueError):
                    entry = json.loads(line)
                    files = {name: checksums for name, checksums in entry["files"].items() if _is_inside(name)}
                    record[entry["owner"]].update(files, entry["results"])
    return record


def _format_line(owner: str, files: Mapping[str, list[str]], results: Mapping[str, Any]) -> str:
    entry = {"owner": owner, "files": files, "results": results}
    return json.dumps(entry, default=lambda numpy_value: numpy_value.tolist()) + "\n"


def compact_record(directory: Path, record: Record) -> None:
    """Replace the journals with one sorted file."""
    path = directory / RECORD_NAME
    temporary_path = path.with_suffix(".part")
    with temporary_path.open("w", encoding="ascii") as file:
        for owner, entries in sorted(record.items()):
            file.write(_format_line(owner, dict(sorted(entries.files.items())), dict(sorted(entries.results.items()))))
        file.flush()
        os.fsync(file.fileno())
    temporary_path.replace(path)
    for journal_path in _list_journals(directory):
        journal_path.unlink()


def list_recorded_files(directories: Iterable[Path]) -> set[str]:
    """Return the real path of each file in the records of ``directories``."""
    paths = set()
    for directory in directories:
        if os.path.isfile(directory / RECORD_NAME):
            root = directory.resolve()
            paths |= {str(root / name) for entries in read_record(directory).values() for name in entries.files}
    return paths


def format_untracked_file_error(path: Path) -> str:
    return f"{path}: would be replaced, but evseg did not write it. Choose another output_dir, or move the file."


class Journal:
    """While it is open, ``open_atomic`` records each file under ``directory``, and replaces only ``owned_files``."""

    def __init__(self, directory: Path, owner: str, owned_files: Collection[str]) -> None:
        self.directory = directory.absolute()
        self.owner = owner
        self._owned_files = set(owned_files)
        self._path = self.directory / f"{_JOURNAL_PREFIX}{distributed.get_rank()}"
        self._lock = threading.Lock()
        self._path.parent.mkdir(parents=True, exist_ok=True)
        _open_journals.append(self)

    def close(self) -> None:
        _open_journals.remove(self)

    def _append_entry(self, files: Mapping[str, list[str]], results: Mapping[str, Any], durable: bool = False) -> None:
        with self._lock, self._path.open("a", encoding="ascii") as file:
            file.write("\n" + _format_line(self.owner, files, results))  # the previous line may be truncated
            if durable:
                file.flush()
                os.fsync(file.fileno())

    def _get_name(self, path: Path) -> str:
        return path.absolute().relative_to(self.directory).as_posix()

    def begin_file(self, path: Path) -> None:
        """Record ``path`` before its temporary file exists, so that a later run removes that file."""
        name = self._get_name(path)
        if name not in self._owned_files:
            if os.path.lexists(path):
                raise UserError(format_untracked_file_error(path))
            self._append_entry({name: []}, {})
            self._owned_files.add(name)

    def commit_file(self, path: Path, temporary_path: Path, durable: bool) -> None:
        """Record the content of ``temporary_path``, before it replaces ``path``."""
        self._append_entry({self._get_name(path): [compute_checksum(temporary_path)]}, {}, durable)

    def add_results(self, results: Mapping[str, Any]) -> None:
        self._append_entry({}, results)


_open_journals: list[Journal] = []


def find_journal(path: Path) -> Journal | None:
    """Return the open journal of the innermost directory that contains ``path``."""
    journals = [journal for journal in _open_journals if path.absolute().is_relative_to(journal.directory)]
    return max(journals, key=lambda journal: len(journal.directory.parts), default=None)
