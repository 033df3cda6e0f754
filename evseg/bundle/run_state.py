"""``resume/run.json``: the config and data of an unfinished training run.

A run resumes with its stored config, plan and split. Only settings that the user gave, then or now, are compared,
so a changed default neither blocks nor alters the run.
"""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser

from evseg.bundle.config_tree import Config, find_edits, format_id, get_value, parse_id
from evseg.bundle.migrate import migrate_run_state
from evseg.bundle.running_config import INVOCATION_IDS, RunningConfig
from evseg.bundle.templates import read_template
from evseg.data.manifest import create_manifest
from evseg.data.split import Split, restore_split
from evseg.handlers.resume import RESUME_DIRECTORY
from evseg.utils import distributed
from evseg.utils.errors import UserError
from evseg.utils.files import FORMAT_VERSION, check_format_version, read_json

RUN_STATE_PATH = RESUME_DIRECTORY / "run.json"

RunState = dict[str, Any]


def list_user_settings(config: Config) -> list[str]:
    """Return the ids in which a training config differs from its built-in bundle."""
    template = read_template(config["evseg"]["bundle"], "train")
    return [format_id(path) for path in find_edits(template, config) if path[0] not in INVOCATION_IDS]


def create_run_state(
    running_config: RunningConfig, derived: Config, split: Split, replaces_model: bool = False
) -> RunState:
    """``derived`` holds the ids that were computed from the data: ``plan`` and ``network_def``."""
    return {
        "format": FORMAT_VERSION,
        "config": running_config.config,
        "user_settings": list_user_settings(running_config.config),
        "derived": derived,
        "start_from": running_config.parent_name,
        "manifest": create_manifest(split),
        "replaces_model": replaces_model,
    }


def _find_changed_settings(state: RunState, running_config: RunningConfig) -> list[str]:
    """``learning_rate`` may change, so that a run can continue after a non-finite loss."""
    config = running_config.config
    ids = {*state["user_settings"], *list_user_settings(config), "evseg::bundle"} - {"learning_rate"}
    changed = [key for key in ids if get_value(state["config"], parse_id(key)) != get_value(config, parse_id(key))]
    return sorted(changed + ["start_from"] * (state["start_from"] != running_config.parent_name))


def load_unfinished_run(running_config: RunningConfig, parser: ConfigParser) -> Config:
    """Return the config entries that resume the run in ``output_dir``; none if there is no such run to resume."""
    output_directory = Path(parser.get_parsed_content("output_dir"))
    path = output_directory / RUN_STATE_PATH
    state = distributed.run_on_rank_zero(lambda: read_json(path) if path.exists() else None)
    if state is None:
        return {}
    state = migrate_run_state(state, running_config.config)
    check_format_version(state["format"], path)
    differences = _find_changed_settings(state, running_config)
    # The assignment of folds depends on each case's class_names, which only split::cases has.
    has_class_names = running_config.config.get("folds") and "split::cases" in parser
    cases_id = "split::cases" if has_class_names else "cases"
    split = None if differences else restore_split(list(parser.get_parsed_content(cases_id)), state["manifest"])
    if split is None:
        if parser.get_parsed_content("overwrite"):
            return {}
        raise UserError(
            f"output_dir: {output_directory} contains an unfinished run that differs in "
            f"{', '.join(differences) or 'its data'}. Repeat its command to resume it, choose another directory, "
            "or use --overwrite true."
        )
    current = running_config.config
    stored = {key: value for key, value in (state["config"] | state["derived"]).items() if key not in INVOCATION_IDS}
    if "learning_rate" in list_user_settings(current):
        del stored["learning_rate"]
    entries = {key: value for key, value in stored.items() if value != current.get(key)}
    member_entries = {key: value for key, value in entries.items() if key not in state["derived"]}
    resumed_config = replace(
        running_config,
        config=current | entries,
        invocation=running_config.invocation | member_entries,
        is_resumed=True,
        replaces_model=state.get("replaces_model", False),
    )
    return entries | {"split": split, "running_config": resumed_config}
