"""The files that evaluation and inference write, and how they are recognised in a directory without a record."""

from __future__ import annotations

import csv
import os
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from evseg.data.cases import WORKLIST_FILE_NAMES, is_exported_case_directory
from evseg.export.layers import LAYER_DIRECTORY
from evseg.transforms.postprocessing import LAYER_NAMES
from evseg.transforms.region_layers import REGION_LAYER_PATTERN
from evseg.utils.output_directory import OutputDirectory

_SCORE_FILE_NAMES = ("cases.csv", "reliability.png", "risk_coverage.png", "metrics.json")
_CASE_FILE_PATTERN = re.compile(
    r"\.geojson|_objects\.csv|_source\.json|_rtstruct\.dcm|"
    rf"_({'|'.join(LAYER_NAMES)}|{REGION_LAYER_PATTERN}|overlay)\.(png|tif|ome\.tif|nii\.gz|dcm)"
)
"""What follows the case's name."""
_LAYER_FILE_PATTERN = re.compile(r"index\.js|objects\.json|[a-z]\w*_\d+\.(png|jpeg|webp)")
_CLASS_HEADER_PATTERN = re.compile(r'case,class,confidence,uncertainty,"?probability_.*,problem$', re.MULTILINE)
_TIMESTAMP_RESOLUTION_SECONDS = 2


def read_text_or_empty(path: Path) -> str:
    with suppress(OSError):
        return path.read_text("utf-8", "replace")
    return ""


def compare_modification_times(directory: Path, names: Iterable[str], last_name: str) -> dict[str, bool]:
    """Return for each existing file whether it is unmodified: not newer than ``last_name``, which was written last."""
    times = {name: (directory / name).stat().st_mtime for name in names if (directory / name).is_file()}
    last_time = (directory / last_name).stat().st_mtime if (directory / last_name).is_file() else 0
    return {name: time <= last_time + _TIMESTAMP_RESOLUTION_SECONDS for name, time in times.items()}


def _list_names(directory: Path) -> list[str]:
    return sorted(os.listdir(directory)) if directory.is_dir() else []


def list_case_files(directory: Path, case_name: str) -> list[str]:
    """Return the existing files in a case's directory whose names a writer may use, relative to ``directory``."""
    names = [
        name
        for name in _list_names(directory / case_name)
        if name.startswith(case_name) and _CASE_FILE_PATTERN.fullmatch(name, len(case_name))
    ]
    layer_names = filter(_LAYER_FILE_PATTERN.fullmatch, _list_names(directory / case_name / LAYER_DIRECTORY))
    return [f"{case_name}/{name}" for name in (*names, *(f"{LAYER_DIRECTORY}/{name}" for name in layer_names))]


def _recognize_scores(directory: Path) -> dict[str, bool]:
    if '"uncalibrated": {' not in read_text_or_empty(directory / "metrics.json"):
        return {}
    has_table = read_text_or_empty(directory / "cases.csv").startswith(("case,iou,dice,", "case,label,prediction,"))
    names = [name for name in _SCORE_FILE_NAMES if name != "cases.csv" or has_table]
    return compare_modification_times(directory, names, "metrics.json")


def _recognize_export(directory: Path) -> dict[str, bool]:
    table = read_text_or_empty(directory / "cases.csv")
    files = {"cases.csv": True} if _CLASS_HEADER_PATTERN.match(table) else {}
    case_names = {name for name in _list_names(directory) if is_exported_case_directory(directory / name)}
    if "Made with evseg" not in read_text_or_empty(directory / "report.html"):  # the export was interrupted
        for name in case_names:
            files |= compare_modification_times(
                directory, list_case_files(directory, name), f"{name}/{name}_overlay.png"
            )
        return files
    names = ["report.html"]
    if table.startswith("case,status,"):
        names.append("cases.csv")
        listed_names = {row["case"] for row in csv.DictReader(table.splitlines()) if not row.get("problem")}
        case_names |= listed_names.intersection(_list_names(directory))
    names += [name for case_name in case_names for name in list_case_files(directory, case_name)]
    return files | compare_modification_times(directory, names, "report.html")


def create_score_directory(path: Path, targets: Collection[str] = _SCORE_FILE_NAMES) -> OutputDirectory:
    return OutputDirectory(path, "evaluate", targets, _recognize_scores)


def remove_scores(outputs: OutputDirectory, model_names: Collection[str] = ()) -> None:
    """Remove an earlier evaluation or comparison. A comparison records its subdirectories, ``model_names``."""
    stale_names = outputs.read_intact_results().keys() - set(model_names)
    for name in stale_names.intersection(_list_names(outputs.path)):
        create_score_directory(outputs.path / name, ()).clear()
    outputs.remove_files(results=dict.fromkeys(model_names))


def _list_export_targets(path: Path, case_names: Collection[str] | None) -> list[str]:
    """Without ``case_names``, the only target is ``cases.csv``, which every kind of model writes."""
    targets = ["cases.csv"] if case_names is None else list(WORKLIST_FILE_NAMES)
    for name in case_names or ():
        targets += [*list_case_files(path, name), f"{name}/{LAYER_DIRECTORY}/index.js"]
    return targets


def create_export_directory(path: Path, case_names: Collection[str] | None = None) -> OutputDirectory:
    return OutputDirectory(path, "predict", _list_export_targets(path, case_names), _recognize_export)


def create_audit_directory(path: Path, case_names: Collection[str] | None = None) -> OutputDirectory:
    return OutputDirectory(path, "audit", _list_export_targets(path, case_names))


def create_selection_directory(path: Path) -> OutputDirectory:
    return OutputDirectory(path, "select", ["cases.csv"])
