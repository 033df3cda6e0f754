"""Lets an export continue with the cases that an earlier run has not finished."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ignite.engine import Engine, Events

from evseg.data.cases import Case
from evseg.export.directories import create_export_directory
from evseg.handlers.exceptions import call_on_exception
from evseg.io.paths import list_data_files
from evseg.utils import distributed
from evseg.utils.errors import UserError
from evseg.utils.logging import logger
from evseg.utils.output_record import list_recorded_files

if TYPE_CHECKING:
    from evseg.data.loaders import InferenceLoader

Row = dict[str, Any]

_IDENTITY_LENGTH = 16


def _compute_case_identity(case: Case, run_identity: str | None) -> str | None:
    """Unlike the modification time, the status change time reveals a file that was replaced by a copy."""
    if run_identity is None:
        return None
    digest = hashlib.sha256(ascii((run_identity, case.name, case.volume_index)).encode())
    try:
        for image_path in case.images:
            for path in (image_path, *list_data_files(image_path), *sorted(image_path.rglob("*"))):
                status = path.stat()
                digest.update(
                    ascii((str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode()
                )
    except OSError:  # it is reported when the case is read
        return None
    return digest.hexdigest()[:_IDENTITY_LENGTH]


class ExportProgress:
    """Opens the output directory when the engine starts, and removes every output that this run cannot reuse.

    Attributes:
        finished_rows: by name, the rows of this rank's cases that need no export. ``dataloader`` skips these cases.
    """

    def __init__(
        self, path: Path, dataloader: InferenceLoader, run_identity: str | None, overwrite: bool, has_case_files: bool
    ) -> None:
        self.path = path
        self.dataloader = dataloader
        self.run_identity = run_identity
        self.overwrite = overwrite
        self.has_case_files = has_case_files
        self.finished_rows: dict[str, Row] = {}
        self._identities: dict[str, str | None] = {}
        self._outputs = create_export_directory(path)

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.STARTED, self._start_export)
        call_on_exception(engine, lambda: self._outputs.close())

    def _check_inputs(self, cases: Sequence[Case]) -> None:
        recorded_paths = list_recorded_files([self.path])
        for case in cases if recorded_paths else ():
            if os.path.realpath(case.images[0]) in recorded_paths:
                raise UserError(f"{case.images[0]}: is an output in {self.path}. Choose another output_dir.")

    def _remove_stale_outputs(self, cases: Sequence[Case]) -> dict[str, Row]:
        """Return the rows that can be reused. ``overwrite`` repeats a finished export, but continues any other."""
        self._check_inputs(cases)
        is_repeated = self.overwrite and (self.path / "cases.csv").exists()
        earlier_results = self._outputs.read_intact_results()
        results = {
            name: result
            for name, result in earlier_results.items()
            if result["identity"] == self._identities.get(name) and not is_repeated
        }
        if removed_count := len(earlier_results.keys() - self._identities.keys()):
            logger.info("Removing the results of %d earlier cases that are not among the inputs.", removed_count)
        self._outputs.remove_files(lambda name: "/" not in name)  # the worklist must never list a removed case
        self._outputs.remove_files(lambda name: name.partition("/")[0] not in results, results)
        return {name: result["row"] for name, result in results.items()}

    def _start_export(self, engine: Engine) -> None:
        identities = {case.name: _compute_case_identity(case, self.run_identity) for case in self.dataloader.cases}
        self._identities = dict(distributed.gather_shards(list(identities.items())))
        cases = distributed.gather_shards(self.dataloader.cases)
        self._outputs = create_export_directory(self.path, self._identities if self.has_case_files else None)
        rows = self._outputs.open(self.overwrite, lambda: self._remove_stale_outputs(cases))
        if rows:
            logger.info("Continuing: %d of %d cases are already exported.", len(rows), len(cases))
        self.finished_rows = {name: rows[name] for name in identities if name in rows}
        self.dataloader.finished_names = set(self.finished_rows)
        engine.state.epoch_length = None  # ignite would keep the number of batches of the engine's previous run

    def add_rows(self, rows: Sequence[Row]) -> None:
        """Record cases whose files are all written."""
        results = {row["case"]: {"identity": self._identities[row["case"]], "row": row} for row in rows}
        self._outputs.add_results({name: result for name, result in results.items() if result["identity"]})

    def remove_case_files(self, case_names: Collection[str]) -> None:
        """Remove the files of failed cases. Only rank 0 may call this, after all ranks have written their cases."""
        if case_names:
            self._outputs.remove_files(lambda name: name.partition("/")[0] in case_names)

    def finish(self) -> None:
        self._outputs.close(is_finished=True)
