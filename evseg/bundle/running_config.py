"""The config of the current run, in the form in which it is stored."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path

from evseg.bundle.config_tree import Config, walk_config
from evseg.bundle.options import PATH_OPTIONS, TRACKING_IDS

INVOCATION_IDS = (*PATH_OPTIONS, "device", "overwrite", "cache_gb", "tensorboard", "dry_run", "running_config")
"""Ids that belong to one invocation and not to the model. A stored config has their default values."""


@dataclass(frozen=True)
class RunningConfig:
    """
    Attributes:
        bundle_root: the bundle whose config is running.
        config: the merged config, from :func:`create_serializable_config`.
        parent_name: identifies the ``start_from`` bundle, if there is one.
        is_resumed: whether ``config`` comes from an unfinished run in ``output_dir``.
        replaces_model: whether that run was started with ``overwrite`` in the directory of a finished model.
        is_nested: whether a cross-validation has started this run, for one of its members.
        invocation: the validated config with this invocation's paths and device, which a member is trained with.
    """

    bundle_root: Path
    config: Config
    parent_name: str | None = None
    is_resumed: bool = False
    replaces_model: bool = False
    is_nested: bool = False
    invocation: Config = field(default_factory=dict)


def create_serializable_config(config: Config, defaults: Config) -> Config:
    """Return a JSON copy of ``config`` without this invocation's paths, device and experiment tracking."""
    entries = {key: value for key, value in config.items() if key not in ("_meta_", *TRACKING_IDS, *INVOCATION_IDS)}
    merged = {key: entries.get(key, value) for key, value in defaults.items()} | entries
    storable = json.loads(json.dumps(merged, default=str))
    for _, value in walk_config(storable):
        if isinstance(value, list):
            value[:] = [item for item in value if not (isinstance(item, dict) and "tracking_uri" in item)]
    return storable
