"""The planner's inputs that come from the invocation and not from the data: the preset and the encoder."""

from __future__ import annotations

from pathlib import Path

import torch
from monai.bundle import ConfigParser

from evseg.bundle.config_tree import Config, get_value
from evseg.bundle.load import WEIGHTS_PATH, read_step_configs
from evseg.bundle.running_config import RunningConfig
from evseg.plan import Plan, parse_plan

_MIN_GPU_BYTES = 20 * 2**30
"""A GPU with less memory gets the preset ``small_gpu``."""


def load_inherited_plan(*, start_from: Path | str | None, output_dir: Path | str, overwrite: bool) -> Plan | None:
    """Return the plan of the model whose network this run must have, on any device, or None if there is none.

    That is the ``start_from`` model, or else a finished model in ``output_dir``, whose command is being repeated.
    """
    bundle_root = start_from or (None if overwrite else output_dir)
    if bundle_root is None or not (Path(bundle_root) / WEIGHTS_PATH).is_file():
        return None
    plan = get_value(read_step_configs(Path(bundle_root)), ("inference", "plan"))
    return parse_plan(plan) if isinstance(plan, dict) else None


def resolve_preset(name: str = "auto", *, device: torch.device | str, inherited_plan: Plan | None = None) -> str:
    """Return ``name``, or for ``auto`` the preset of ``inherited_plan``, or else the one that fits ``device``."""
    if name != "auto":
        return name
    if inherited_plan is not None:
        return inherited_plan.preset
    if torch.device(device).type != "cuda":
        return "cpu"
    return "gpu" if torch.cuda.get_device_properties(device).total_memory >= _MIN_GPU_BYTES else "small_gpu"


def has_planned_network(config: Config) -> bool:
    """Return whether ``network_def`` is derived from the plan."""
    return get_value(config, ("network_def", "_target_")) == "evseg.networks.build_network"


def allows_pretrained_encoder(*, running_config: RunningConfig) -> bool:
    """Return whether grayscale data may be planned for the ResNet: it has weights, and no other network is set."""
    config = running_config.config
    return has_planned_network(config) and "filters" not in config["network_def"] and bool(config["pretrained"])


def _has_default_encoder(config: Config) -> bool:
    is_planned = has_planned_network(config) and "widths" not in config["network_def"]
    return is_planned and config["pretrained"] == "auto" and get_value(config, ("network", "frozen_layers")) is None


def allows_convnext_encoder(*, running_config: RunningConfig) -> bool:
    """Return False if ``pretrained``, ``network_def::widths`` or ``network::frozen_layers`` is set, as for a ResNet."""
    return _has_default_encoder(running_config.config)


def select_fixed_plan_encoder(config: Config, defaults: Config) -> Config:
    """Return ``config`` with the ResNet for its fixed plan's ConvNeXt, if an option or an inherited plan requires it.

    ``defaults`` is the config file that ``config`` is based on.
    """
    architectures = [get_value(item, ("plan", "architecture")) for item in (config, defaults)]
    if architectures != ["convnext_unet"] * 2 or not has_planned_network(defaults):
        return config
    parser = ConfigParser(config)
    arguments = {key: parser.get_parsed_content(key) for key in ("start_from", "output_dir", "overwrite")}
    inherited_plan = load_inherited_plan(**arguments)
    is_convnext = inherited_plan.architecture == "convnext_unet" if inherited_plan else _has_default_encoder(config)
    return config if is_convnext else config | {"plan": config["plan"] | {"architecture": "resnet_unet"}}
