"""Generates the built-in bundles' configs from their sources in ``configs/bundles``."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from evseg.bundle.config_tree import APPEND, Config, find_dependencies, parse_id, set_value
from evseg.bundle.running_config import INVOCATION_IDS
from evseg.utils.files import FORMAT_VERSION, read_json
from evseg.utils.resources import BUNDLES_DIRECTORY, OVERLAYS

DERIVED_STEPS = ("select", "audit")
"""A stored bundle may lack the configs of these steps. They are then derived from its other configs."""
STEPS = ("train", "evaluate", "inference", "calibrate", *DERIVED_STEPS)

MODEL_IDS = (
    "plan",
    "network_def",
    "head",
    "inferer",
    "preprocessing",
    "separate",
    "source",
    "review_level",
    "patient_column",
    "segments",
    "downloads",
)
"""Ids that describe the model, and are therefore copied from the running config to the other steps."""

REQUIRED_IDS = ("bundle_root", "dataset_dir", "output_dir", "device", "initialize", "run")


def _read_sources(name: str) -> list[dict[str, Any]]:
    """Return the source's ancestors, and then the source. The JSON round trip expands YAML aliases."""
    source = json.loads(json.dumps(yaml.safe_load((OVERLAYS / "bundles" / f"{name}.yaml").read_bytes())))
    return [*(_read_sources(source["extends"]) if "extends" in source else []), source]


def generate_config(bundle: str, step: str) -> Config:
    """Return a step's config, with options first and without unreferenced ids."""
    config: Config = {}
    root_ids = list(REQUIRED_IDS)
    for source in _read_sources(bundle):
        root_ids += source.get("unreferenced_options", {}).get(step, [])
        for entries in (source["shared"], source["steps"].get(step, {})):
            for key, value in entries.items():
                path = (*parse_id(key[1:]), APPEND) if key.startswith(APPEND) else parse_id(key)
                set_value(config, path, value)
    used_ids = set(find_dependencies(config, root_ids))
    ordered_ids = sorted(config, key=lambda key: (key in ("initialize", "run"), isinstance(config[key], dict | list)))
    header = {"evseg": {"format": FORMAT_VERSION, "bundle": bundle, "step": step}}
    return header | {key: config[key] for key in ordered_ids if key in used_ids}


def get_template_path(bundle: str, step: str) -> Path:
    return BUNDLES_DIRECTORY / bundle / "configs" / f"{step}.json"


def read_template(bundle: str, step: str) -> Config:
    """Return a built-in bundle's generated config."""
    return read_json(get_template_path(bundle, step))


def copy_model_ids(source: Config, destination: Config, model_ids: Sequence[str] = MODEL_IDS) -> Config:
    """Return ``destination`` with the ``model_ids`` that it has, and what they depend on, taken from ``source``."""
    shared_ids = find_dependencies(source, [key for key in model_ids if key in destination])
    return destination | {key: source[key] for key in shared_ids if key not in INVOCATION_IDS}
