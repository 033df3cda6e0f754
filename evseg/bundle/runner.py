"""Runs a bundle's step from evseg's commands."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import yaml
from monai.bundle import ConfigParser, ConfigWorkflow, create_workflow

from evseg.bundle.config_tree import MISSING, format_id, get_value, parse_id
from evseg.bundle.options import PATH_OPTIONS
from evseg.bundle.process import configure_cli_process
from evseg.bundle.templates import DERIVED_STEPS, get_template_path
from evseg.utils.errors import UserError
from evseg.utils.files import read_json
from evseg.utils.resources import ROOT


def _check_overlays_and_options(files: Sequence[Path], options: Mapping[str, Any]) -> None:
    """Refuse what would make MONAI fail before a config's ``initialize`` can report it."""
    for path in files[1:]:
        try:
            overlay = read_json(path) if path.suffix.lower() == ".json" else yaml.safe_load(path.read_bytes())
        except yaml.YAMLError as error:
            raise UserError(f"{path}: is not valid YAML ({' '.join(str(error).split())}).") from error
        if not isinstance(overlay, dict) or not all(isinstance(key, str) for key in overlay):
            raise UserError(f"{path}: an overlay must be a non-empty mapping of option names to values.")
    try:
        config = ConfigParser.load_config_files(files)
        if len(files) > 1:
            ConfigParser(deepcopy(config)).resolve_macro_and_relative_ids()
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise UserError(f"{', '.join(map(str, files))}: cannot be merged ({error}).") from error
    for name in options:
        parent_path = parse_id(name)[:-1]
        if parent_path and parent_path[0] not in options and get_value(config, parent_path) in (MISSING, None):
            raise UserError(f"{name} is not a valid option: the config has no {format_id(parent_path)} section.")


def _format_path(value: Any) -> str:
    """MONAI's tracking requires a ``str``, and would interpret a leading ``$``, ``@`` or ``%``."""
    return str(Path(value).absolute() if str(value).startswith(("$", "@", "%")) else value)


def create_step_workflow(
    bundle_root: Path, step: str, overlays: Sequence[Path], options: Mapping[str, Any]
) -> ConfigWorkflow:
    """Return the initialized workflow of ``<bundle_root>/configs/<step>.json`` and the overlays."""
    files = [bundle_root / "configs" / f"{step}.json", *overlays]
    if step in DERIVED_STEPS and not files[0].is_file() and files[0].with_stem("inference").is_file():
        files[0] = get_template_path("segmentation", step)  # initialize replaces it with the bundle's derived config
        options = {"bundle_root": bundle_root, **options}
    if not files[0].is_file():
        raise UserError(f"{bundle_root}: is not a bundle: configs/{step}.json is missing. Use a training's output_dir.")
    _check_overlays_and_options(files, options)
    configure_cli_process()
    options = {key: _format_path(value) if key in PATH_OPTIONS and value else value for key, value in options.items()}
    with warnings.catch_warnings():
        if all(path.resolve().is_relative_to(ROOT) for path in files):  # the warning is about untrusted configs
            warnings.filterwarnings("ignore", "parsing config_file")
        return create_workflow(config_file=[str(path) for path in files], **{"logging_file": False, **options})


def run_step(bundle_root: Path, step: str, overlays: Sequence[Path], options: Mapping[str, Any]) -> None:
    """Do what ``python -m monai.bundle run`` does with the step's config and the overlays."""
    workflow = create_step_workflow(bundle_root, step, overlays, options)
    workflow.run()
    workflow.finalize()
