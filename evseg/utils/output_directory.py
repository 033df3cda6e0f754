"""A run's exclusive use of its output directory, in which it replaces and removes only evseg's own files."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from evseg.utils import distributed
from evseg.utils.errors import UserError
from evseg.utils.logging import logger
from evseg.utils.output_record import (
    RECORD_NAME,
    Journal,
    OwnerEntries,
    Record,
    compact_record,
    compute_checksum,
    format_untracked_file_error,
    read_record,
)

Recognizer = Callable[[Path], Mapping[str, bool]]
"""Returns evseg's files in a directory without a record, and for each whether it is unmodified."""

_TEMPORARY_NAME_PATTERN = re.compile(r"\.(.+)\.\d+\.part", re.DOTALL)
_LOCK_NAME = ".evseg-lock"
_MODIFIED = "modified"
"""A checksum that no file has."""


class OutputDirectory:
    """
    Args:
        path: the directory.
        owner: the kind of run, as messages name it. Runs of one kind replace each other's files.
        targets: the relative POSIX paths that the run may write. A file that is written without being listed is
            recorded too, but a conflict is then detected only at that write.
        recognize: used if the record has no entry for ``owner``.
    """

    def __init__(self, path: Path, owner: str, targets: Collection[str], recognize: Recognizer = lambda _: {}) -> None:
        self.path = path
        self.owner = owner
        self.targets = targets
        self.recognize = recognize
        self._journal: Journal | None = None
        self._lock: FileLock | None = None

    def _read_record(self) -> Record:
        record = read_record(self.path)
        if self.owner not in record:
            recorded_names = {name for entries in record.values() for name in entries.files}
            record[self.owner].files = {
                name: [compute_checksum(self.path / name) if is_unmodified else _MODIFIED]
                for name, is_unmodified in self.recognize(self.path).items()
                if name not in recorded_names and (self.path / name).is_file()
            }
        return record

    def _is_modified(self, name: str, checksums: Collection[str]) -> bool:
        """A file that a power failure has left empty does not count as modified."""
        path = self.path / name
        if path.is_symlink() or not path.is_file():
            return os.path.lexists(path)
        return path.stat().st_size > 0 and compute_checksum(path) not in checksums

    def _check_targets(self, record: Record, overwrite: bool, allow_modified: bool) -> None:
        owners = {name: owner for owner, entries in record.items() for name in entries.files}
        problems: list[str] = []
        for name in self.targets:
            path = self.path / name
            if not os.path.lexists(path):
                parents = [self.path / parent for parent in Path(name).parents]
                blocking_paths = [parent for parent in parents if os.path.lexists(parent) and not parent.is_dir()]
                problems += map(format_untracked_file_error, blocking_paths)
            elif name not in owners or path.is_dir():
                problems.append(format_untracked_file_error(path))
            elif overwrite:
                continue
            elif owners[name] != self.owner:
                problems.append(
                    f"{path}: is an output of {owners[name]}. Choose another output_dir, or use --overwrite true."
                )
            elif not allow_modified and self._is_modified(name, record[self.owner].files[name]):
                problems.append(
                    f"{path}: was modified after evseg wrote it. Choose another output_dir, move the file, "
                    "or use --overwrite true, which discards the modification."
                )
        if problems:
            raise UserError(*dict.fromkeys(problems))

    def _acquire_lock(self) -> FileLock:
        """The operating system releases the lock of a killed process."""
        lock = FileLock(self.path / _LOCK_NAME, timeout=0, thread_local=False)
        try:
            lock.acquire()
        except Timeout:
            raise UserError(
                f"output_dir: {self.path} is in use by another run of evseg. Wait for it, or choose another directory."
            ) from None
        return lock

    def check(self, overwrite: bool = False) -> None:
        """Refuse a directory that is in use, or has a target that is not this owner's. No output is written."""
        if (self.path / _LOCK_NAME).exists():
            self._acquire_lock().release()
        self._check_targets(self._read_record(), overwrite, allow_modified=True)

    def _acquire_directory(self, overwrite: bool, prepare: Callable[[], Any]) -> Any:
        if not (self.path / _LOCK_NAME).exists():  # a refused run must not leave a lock file
            self._check_targets(self._read_record(), overwrite, allow_modified=False)
            self.path.mkdir(parents=True, exist_ok=True)
        self._lock = self._acquire_lock()
        record = self._read_record()
        self._check_targets(record, overwrite, allow_modified=False)
        compact_record(self.path, record)
        return prepare()

    def open(self, overwrite: bool = False, prepare: Callable[[], Any] = lambda: None) -> Any:
        """Lock and check the directory, and start recording. All ranks must call this.

        Args:
            overwrite: whether targets may be replaced that were modified, or that another kind of run wrote.
            prepare: called on rank 0 under the lock, before any rank writes. Its result is returned on all ranks.
        """

        def acquire_directory() -> Any:
            result = self._acquire_directory(overwrite, prepare)
            if overwrite:
                self._remove_replaced_files()
            return result

        try:
            result = distributed.run_on_rank_zero(acquire_directory)
            self._journal = Journal(self.path, self.owner, read_record(self.path)[self.owner].files)
        except BaseException:
            self.close()
            raise
        return result

    def _remove_replaced_files(self) -> None:
        """Remove the outputs of other kinds of run that share a target, and take over their modified targets."""
        record = read_record(self.path)
        targets = set(self.targets)
        for owner, entries in list(record.items()):
            if owner != self.owner and (shared_names := targets & entries.files.keys()):
                record[self.owner].update({name: entries.files.pop(name) for name in shared_names}, {})
                self._remove_files(record[self.owner], shared_names)
                self._remove_files(entries, list(entries.files))
        compact_record(self.path, record)

    def _finish_record(self) -> None:
        record = read_record(self.path)
        files = record[self.owner].files
        for name, checksums in files.items():
            if len(checksums) > 1 and (self.path / name).is_file():
                files[name] = list({compute_checksum(self.path / name)}.intersection(checksums))
        compact_record(self.path, record)

    def close(self, is_finished: bool = False) -> None:
        """Stop recording and release the lock. With ``is_finished``, no rank may write any more."""
        if self._journal is not None:
            self._journal.close()
            self._journal = None
        if self._lock is not None:
            try:
                if is_finished:
                    self._finish_record()
            finally:
                self._lock.release()
                self._lock = None

    @contextmanager
    def use(self, overwrite: bool = False, prepare: Callable[[], Any] = lambda: None) -> Iterator[Any]:
        """:meth:`open` and :meth:`close` as a context manager, for a run in which only rank 0 writes."""
        result = self.open(overwrite, prepare)
        try:
            yield result
        except BaseException:
            self.close()
            raise
        self.close(is_finished=True)

    def _remove_files(self, entries: OwnerEntries, names: Iterable[str]) -> None:
        """A modified file is kept, unless it is a target: :meth:`open` has then verified ``overwrite``."""
        targets = set(self.targets)
        removed_names = set()
        for name in names:
            path = self.path / name
            if name not in targets and self._is_modified(name, entries.files[name]):
                logger.warning("%s is from an earlier run. It is kept, because it was modified.", path)
            else:
                path.unlink(missing_ok=True)
                del entries.files[name]
                removed_names.add(name)
        directories = {parent for name in removed_names for parent in Path(name).parents[:-1]}
        for directory in sorted(directories, reverse=True):
            with suppress(OSError):  # it contains other files
                (self.path / directory).rmdir()

    def _remove_temporary_files(self, names: Collection[str]) -> None:
        for directory in {Path(name).parent for name in names}:
            for path in (self.path / directory).glob(".*.part"):
                match = _TEMPORARY_NAME_PATTERN.fullmatch(path.name)
                if match and (directory / match[1]).as_posix() in names:
                    path.unlink()

    def remove_files(self, is_stale: Callable[[str], bool] = lambda _: True, results: Any = None) -> None:
        """Remove this owner's stale and temporary files, and replace its ``results`` if they are given.

        Only rank 0 may call this, while no other rank writes.
        """
        record = read_record(self.path)
        entries = record[self.owner]
        self._remove_temporary_files(entries.files)
        self._remove_files(entries, list(filter(is_stale, entries.files)))
        entries.results = entries.results if results is None else results
        compact_record(self.path, record)

    def clear(self) -> None:
        """Lock the directory, remove this owner's files, and remove the directory if only the record is left."""
        lock = self._acquire_lock()
        try:
            self.remove_files()
        finally:
            lock.release()
        paths = list(self.path.iterdir())
        if all(path.name in (RECORD_NAME, _LOCK_NAME) for path in paths):
            for path in paths:
                path.unlink()
            self.path.rmdir()

    def read_intact_results(self) -> dict[str, Any]:
        """Return the results whose directory still has every file as it was written."""
        entries = read_record(self.path)[self.owner]
        damaged_directories = {
            name.partition("/")[0]
            for name, checksums in entries.files.items()
            if not (self.path / name).is_file() or compute_checksum(self.path / name) not in checksums
        }
        return {name: result for name, result in entries.results.items() if name not in damaged_directories}

    def add_results(self, results: Mapping[str, Any]) -> None:
        """Record JSON values, by case name, for :meth:`read_intact_results`. A case's files are under its name."""
        assert self._journal is not None
        self._journal.add_results(results)
