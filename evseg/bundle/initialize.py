"""The first component of every config. It migrates and validates the config before anything else is resolved."""

from __future__ import annotations

import inspect
import os
import sys
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from monai.bundle import ConfigParser, ConfigWorkflow

from evseg.bundle.config_tree import Config, find_edits, format_id, get_value, set_value
from evseg.bundle.dry_run import create_dry_run_entries
from evseg.bundle.load import UNTRAINED_MESSAGE, WEIGHTS_PATH, get_member_directory, get_model_name, read_step_configs
from evseg.bundle.migrate import migrate_config
from evseg.bundle.options import PATH_OPTIONS, validate_options
from evseg.bundle.outputs import check_output_directory
from evseg.bundle.planning_inputs import select_fixed_plan_encoder
from evseg.bundle.process import configure_cli_process, get_raw_argument, is_monai_command_line, print_user_error
from evseg.bundle.run_state import load_unfinished_run
from evseg.bundle.running_config import RunningConfig, create_serializable_config
from evseg.bundle.templates import DERIVED_STEPS, read_template
from evseg.data.folds import assign_folds, hold_out_fold
from evseg.utils import distributed
from evseg.utils.device import resolve_device
from evseg.utils.errors import UserError
from evseg.utils.logging import configure_console_logging

MISSING_DATASET_MESSAGE = "dataset_dir is required. Pass the data directory with --dataset_dir."

_WEIGHT_DEFINING_IDS = ("plan", "network_def", "head")
_MEMBER_SEED_STRIDE = 100_000


def find_running_workflow() -> ConfigWorkflow:
    """Search the call stack: a config has no other way to find its own directory or its parser."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(frame.f_locals["self"], ConfigWorkflow):
            return frame.f_locals["self"]
        frame = frame.f_back
    raise UserError("evseg.bundle.initialize must be run by a MONAI ConfigWorkflow, as monai.bundle.run does.")


def _parse_paths(config: Config, default_root: Path) -> dict[str, Path | None]:
    """Return the path options as ``Path`` objects, which MONAI does not interpret as ids or expressions."""
    paths: dict[str, Any] = {}
    for option in PATH_OPTIONS:
        value = get_raw_argument(option) or config.get(option)
        is_reference = isinstance(value, str) and value.startswith(("$", "@")) and not get_raw_argument(option)
        if option in config and not is_reference and not isinstance(value, dict):
            paths[option] = None if value in (None, "") else Path(str(value)).expanduser()
    if paths.get("bundle_root") in (None, Path()):
        paths["bundle_root"] = default_root
    return paths


def _check_directories(dataset_dir: Path | None, output_dir: Path | None, downloads: bool) -> list[str]:
    problems = []
    if dataset_dir is None:
        problems.append(MISSING_DATASET_MESSAGE)
    elif not (downloads or dataset_dir.exists()):
        problems.append(f"dataset_dir: {dataset_dir} does not exist.")
    if output_dir is None or (output_dir.exists() and not output_dir.is_dir()):
        problems.append(f"output_dir: {output_dir} is not a directory.")
    elif not os.access(next(path for path in (output_dir, *output_dir.resolve().parents) if path.exists()), os.W_OK):
        problems.append(f"output_dir: {output_dir} is not writable.")
    elif dataset_dir is not None and dataset_dir.resolve() == output_dir.resolve():
        problems.append(f"output_dir: {output_dir} is the same as dataset_dir. Choose another directory.")
    return problems


def _check_same_model(defaults: Config, bundle_root: Path) -> list[str]:
    """Weights and calibration come from ``bundle_root``, so the config must describe that bundle's model."""
    step = defaults["evseg"]["step"]
    stored = read_step_configs(bundle_root).get(step, defaults)
    if differing_ids := [key for key in _WEIGHT_DEFINING_IDS if stored[key] != defaults[key]]:
        return [
            f"bundle_root: {bundle_root} has a different {' and '.join(differing_ids)} than this config. "
            f"Run {bundle_root / 'configs' / step}.json instead."
        ]
    return []


def _adopt_stored_config(config: Config, defaults: Config, bundle_root: Path) -> tuple[Config, Config]:
    """Return the step's config of ``bundle_root``, with and without the edits in ``config``.

    This lets a built-in config run a bundle that was stored before the step existed.
    """
    stored = read_step_configs(bundle_root).get(config["evseg"]["step"])
    if stored is None:
        raise UserError(f"{bundle_root}: {UNTRAINED_MESSAGE}")
    adopted = deepcopy(stored) | {key: value for key, value in config.items() if get_raw_argument(key)}
    for path, value in find_edits(defaults, config).items():
        if not isinstance(get_value(adopted, path[:-1]), dict | list):
            raise UserError(f"{format_id(path)} is not a valid option: {bundle_root} has no such config section.")
        set_value(adopted, path, value)
    return adopted, stored


def _prepare_config(config: Config, config_directory: Path) -> tuple[Config, Config]:
    """Return the migrated and validated config, and the config file that it is based on."""
    default_root = config_directory.parent
    config = migrate_config(config, default_root)
    step_configs = read_step_configs(default_root)
    header = config["evseg"]
    defaults = step_configs.get(header["step"]) or read_template(header["bundle"], header["step"])
    bundle_root = _parse_paths(config, default_root).get("bundle_root")
    if header["step"] in DERIVED_STEPS and bundle_root and bundle_root.resolve() != default_root:
        config, defaults = _adopt_stored_config(config, defaults, bundle_root)
    config, problems = validate_options(config, defaults, step_configs)
    paths = _parse_paths(config, default_root)
    config |= paths
    if header["step"] in step_configs and config["bundle_root"].resolve() != default_root:
        problems += _check_same_model(defaults, config["bundle_root"])
    # monai.bundle.load initializes a config without dataset_dir, only to build network_def.
    if config["dataset_dir"] is not None or is_monai_command_line():
        if config["plan"] is None:
            problems.append(f"{config['bundle_root']}: {UNTRAINED_MESSAGE}")
        if {"dataset_dir", "output_dir"} <= paths.keys():
            problems += _check_directories(config["dataset_dir"], config["output_dir"], bool(config.get("downloads")))
    try:
        if not isinstance(config["device"], dict) and not str(config["device"]).startswith("$"):
            config["device"] = resolve_device(config["device"])
    except UserError as error:
        problems += error.problems
    if problems:
        raise UserError(*problems)
    if isinstance(config.get("tracking_uri"), str):  # MONAI's default concatenates output_dir as a str
        config["tracking_uri"] = config["tracking_uri"].replace("@output_dir +", "str(@output_dir) +")
    if config["dataset_dir"] is not None:
        config = select_fixed_plan_encoder(config, defaults)
    return config, defaults


def _apply_entries(parser: ConfigParser, entries: Config) -> None:
    parser.set(parser.get() | entries)
    parser.parse(reset=True)


def _create_member_entries(parser: ConfigParser) -> Config:
    """A member has the plan of the whole cross-validation, and that split without its fold."""
    split, manifest, plan, seed, fold_count, fold = map(
        parser.get_parsed_content, ("split", "manifest", "plan", "seed", "folds", "fold")
    )
    return {"plan": plan, "split": hold_out_fold(split, assign_folds(split, fold_count, seed, manifest)[fold])}


def prepare_run(parser: ConfigParser, config: Config, defaults: Config, shared: Config | None = None) -> None:
    """Check ``output_dir``, adopt an unfinished run there, and seed torch.

    Args:
        parser: has parsed ``config``, and is updated.
        config: the validated config.
        defaults: the config file that it is based on.
        shared: objects that replace the components of the same id, because they exist already.
    """
    fold = config.get("fold")
    entries = dict(shared or {})
    if fold is not None:
        output_directory = Path(parser.get_parsed_content("output_dir"))
        if config["overwrite"] and (output_directory / WEIGHTS_PATH).is_file():
            raise UserError(
                f"output_dir: {output_directory} contains a finished model, whose calibration would not fit a "
                f"replaced member. Use fold={fold} with another directory, or --overwrite true without --fold."
            )
        entries["output_dir"] = get_member_directory(output_directory, fold)
    distributed.run_on_rank_zero(lambda: check_output_directory(config | entries))
    if "running_config" in config:
        parent = config.get("start_from") and parser.get_parsed_content("start_from")
        running_config = RunningConfig(
            config["bundle_root"],
            create_serializable_config(config, defaults),
            get_model_name(parent) if parent else None,
            is_nested=shared is not None,
            invocation=config,
        )
        _apply_entries(parser, entries | {"running_config": running_config})
        if config["evseg"]["step"] == "train":
            is_dry_run = config.get("dry_run")
            entries = create_dry_run_entries(config) if is_dry_run else load_unfinished_run(running_config, parser)
            if fold is not None and "split" not in entries:
                entries |= _create_member_entries(parser)
            _apply_entries(parser, entries)
    member_offset = 0 if fold is None else _MEMBER_SEED_STRIDE * (fold + 1)
    torch.manual_seed(int(parser.get_parsed_content("seed", default=0)) + member_offset + distributed.get_rank())


def initialize() -> None:
    """Replace the running workflow's config with its migrated, validated form.

    If ``dataset_dir`` is set, also join the process group, seed torch, and adopt an unfinished run in ``output_dir``.
    """
    workflow = find_running_workflow()
    parser = workflow.parser
    if is_monai_command_line():
        sys.excepthook = print_user_error
        configure_cli_process()
    config, defaults = _prepare_config(parser.get(), workflow.config_root_path.resolve())
    parser.set(config)
    parser.parse(reset=True)
    if config["dataset_dir"] is None:
        return
    configure_console_logging()
    distributed.init_distributed(torch.device(parser.get_parsed_content("device")))
    if is_monai_command_line():
        sys.excepthook = print_user_error  # torch.distributed has installed its own hook
    prepare_run(parser, config, defaults)
