"""The output directory of each step, and the identity of a run."""

from __future__ import annotations

import hashlib
import inspect
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from pydoc import locate

from evseg.bundle.config_tree import Config, walk_config
from evseg.bundle.load import (
    CALIBRATION_PATH,
    DENSITY_PATH,
    FOLDS_DIRECTORY,
    INT8_GRAPH_PATH,
    METADATA_PATH,
    WEIGHTS_PATH,
)
from evseg.bundle.migrate import is_run_state
from evseg.bundle.run_state import RUN_STATE_PATH
from evseg.bundle.running_config import RunningConfig
from evseg.bundle.templates import STEPS
from evseg.data.manifest import MANIFEST_PATH
from evseg.export.directories import (
    create_audit_directory,
    create_export_directory,
    create_score_directory,
    create_selection_directory,
    read_text_or_empty,
)
from evseg.handlers.resume import CHECKPOINT_PATH, RESUME_DIRECTORY
from evseg.utils.errors import UserError
from evseg.utils.files import read_json
from evseg.utils.output_directory import OutputDirectory
from evseg.utils.output_record import compute_checksum
from evseg.utils.resources import PACKAGE_DIRECTORY

CONTACT_SHEET_PATH = Path("contact_sheet.png")
FOLD_METRICS_PATH = FOLDS_DIRECTORY / "metrics.json"
FOLD_CASES_PATH = FOLDS_DIRECTORY / "cases.csv"

_MODEL_CARD_NAME = "docs/README.md"
_RUN_FILE_NAMES = (RUN_STATE_PATH.as_posix(), CHECKPOINT_PATH.as_posix(), "history.csv")
_MODEL_FILE_NAMES = (
    *(f"configs/{step}.json" for step in STEPS),
    *(path.as_posix() for path in (METADATA_PATH, MANIFEST_PATH, CALIBRATION_PATH, DENSITY_PATH, WEIGHTS_PATH)),
    *(path.as_posix() for path in (INT8_GRAPH_PATH, FOLD_METRICS_PATH, FOLD_CASES_PATH)),
    *("history.csv", "history.png", "LICENSE", _MODEL_CARD_NAME),
)


def _recognize_bundle(directory: Path) -> dict[str, bool]:
    """A built-in bundle that was never trained has the same configs, but no manifest."""
    names: list[str] = []
    with suppress(UserError):
        if is_run_state(read_json(directory / RUN_STATE_PATH)):
            names += _RUN_FILE_NAMES
    has_metadata = '"evseg_format"' in read_text_or_empty(directory / METADATA_PATH)
    if has_metadata and '"fingerprints"' in read_text_or_empty(directory / MANIFEST_PATH):
        has_model_card = "evseg" in read_text_or_empty(directory / _MODEL_CARD_NAME)
        names += [name for name in _MODEL_FILE_NAMES if name != _MODEL_CARD_NAME or has_model_card]
    return dict.fromkeys(names, True)


def create_bundle_directory(path: Path, copied_names: Sequence[str] = ()) -> OutputDirectory:
    """``copied_names`` are further files that the run takes from its source bundle."""
    return OutputDirectory(path, "train", [*_RUN_FILE_NAMES, *_MODEL_FILE_NAMES, *copied_names], _recognize_bundle)


def create_dry_run_directory(path: Path) -> OutputDirectory:
    return OutputDirectory(path, "dry_run", [CONTACT_SHEET_PATH.name])


def is_resume_file(name: str) -> bool:
    return Path(name).parent == RESUME_DIRECTORY


def remove_model(outputs: OutputDirectory, keep_run: bool) -> None:
    """Remove an earlier model, starting with the weights. ``keep_run`` keeps the checkpoint and the history."""
    outputs.remove_files(lambda name: Path(name) == WEIGHTS_PATH)
    outputs.remove_files(lambda name: not (keep_run and name in _RUN_FILE_NAMES))


def remove_members(bundle_root: Path) -> None:
    """Remove evseg's files from the members of an earlier cross-validation."""
    for directory in (bundle_root / FOLDS_DIRECTORY).glob("*/"):
        if directory.name.isdigit() and not directory.is_symlink():
            create_bundle_directory(directory).clear()


def check_output_directory(config: Config) -> None:
    """Refuse an unusable ``output_dir`` before any data is read, and before experiment tracking writes there."""
    create_directory = {
        "train": create_dry_run_directory if config.get("dry_run") else create_bundle_directory,
        "calibrate": create_bundle_directory,
        "evaluate": create_score_directory,
        "inference": create_export_directory,
        "select": create_selection_directory,
        "audit": create_audit_directory,
    }[config["evseg"]["step"]]
    if isinstance(config["output_dir"], Path):
        create_directory(config["output_dir"]).check(bool(config.get("overwrite")))


def _list_source_files(config: Config) -> list[Path]:
    """Return evseg's modules, and the module of each component that ``config`` names with its package."""
    paths = set(PACKAGE_DIRECTORY.rglob("*.py"))
    for _, value in walk_config(config):
        if isinstance(value, dict) and "." in str(value.get("_target_")):
            with suppress(TypeError):  # it is missing or built in
                paths.add(Path(inspect.getfile(locate(value["_target_"]))))  # type: ignore[arg-type]
    return sorted(filter(Path.is_file, paths))


def compute_run_identity(running_config: RunningConfig | None) -> str | None:
    """Return a digest of the model, the settings and the code, which determine each input's results."""
    if running_config is None:
        return None
    root = running_config.bundle_root
    paths = [*sorted(filter(Path.is_file, (root / "models").rglob("*"))), *_list_source_files(running_config.config)]
    components = [running_config.config, [compute_checksum(path) for path in paths]]
    return hashlib.sha256(json.dumps(components, sort_keys=True).encode()).hexdigest()
