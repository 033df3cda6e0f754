"""Writes a trained bundle's configs, metadata and model card."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from evseg import __version__
from evseg.bundle.config_tree import Config, get_value
from evseg.bundle.load import CALIBRATION_PATH, DENSITY_PATH, METADATA_PATH, read_step_configs
from evseg.bundle.planning_inputs import has_planned_network
from evseg.bundle.templates import copy_model_ids
from evseg.calibration import Calibration, LogitScaling
from evseg.calibration.density import FeatureDensity
from evseg.calibration.stored import serialize_calibrations
from evseg.data.manifest import MANIFEST_PATH, Manifest
from evseg.networks.factory import create_network_config
from evseg.plan import Plan, parse_plan
from evseg.utils.files import FORMAT_VERSION, open_atomic, read_json, write_json, write_tensors
from evseg.utils.logging import logger
from evseg.utils.resources import SHIPPED_MODEL

_CORE_CHANNEL_NAME = "object core"


def resolve_derived_ids(config: Config, plan: Plan) -> Config:
    """Return ``plan``, ``network_def`` and the run length as explicit values, which no changed default can change."""
    network_def = config["network_def"]
    if has_planned_network(config):
        arguments = {key: value for key, value in network_def.items() if key not in ("_target_", "plan")}
        network_def = create_network_config(plan, **arguments)
    if get_value(config, ("spatial_augmentation", "flips")) is False:
        plan = plan.model_copy(update={"mirror": False})  # so that flips=true is refused
    run_length = {key: plan[key] for key in ("epochs", "steps_per_epoch") if config.get(key) == f"$@plan['{key}']"}
    return {"plan": plan.model_dump(), "network_def": network_def, **run_length}


def create_step_configs(bundle_root: Path, running: Config, model_ids: Sequence[str]) -> dict[str, Config]:
    """Return the bundle's configs by step, each describing the model of the ``running`` config."""
    if running.get("pixel_size"):  # as an option, it would override the pixel size that a slide declares
        plan = parse_plan(running["plan"]).with_pixel_size(running["pixel_size"])
        running = running | {"plan": plan.model_dump(), "pixel_size": None}
    configs = {
        step: copy_model_ids(running, config, model_ids) for step, config in read_step_configs(bundle_root).items()
    }
    return configs | {running["evseg"]["step"]: running}


def read_metadata(bundle_root: Path) -> Config:
    """Return the bundle's metadata, marked as written by this version."""
    metadata = read_json(bundle_root / METADATA_PATH)
    metadata["evseg_format"] = FORMAT_VERSION
    metadata["required_packages_version"]["evseg"] = __version__
    metadata.setdefault("changelog", {metadata["version"]: "Initial version."})
    return metadata


def create_metadata(bundle_root: Path, plan: Plan, last_epoch: Mapping[str, Any]) -> Config:
    """Return the bundle's metadata with a newly trained model's shapes and validation metrics."""
    metadata = read_metadata(bundle_root)
    metadata["changelog"] = {metadata["version"]: f"Trained with evseg {__version__}."}
    metadata["eval_metrics"] = {key: value for key, value in last_epoch.items() if key.startswith("val_")}
    data_format = metadata["network_data_format"]
    data_format["inputs"]["image"] |= {"num_channels": plan.channels, "spatial_shape": plan.patch}
    output = data_format["outputs"]["pred"]
    extra_channels = [_CORE_CHANNEL_NAME] * (plan.instances or _CORE_CHANNEL_NAME in output["channel_def"].values())
    channel_names = dict(enumerate([*plan["class_names"], *extra_channels]))
    output |= {"num_channels": len(channel_names), "channel_def": channel_names}
    output["spatial_shape"] = plan.patch if plan.task == "segmentation" else []
    return metadata


def render_model_card(metadata: Config, manifest: Manifest) -> str:
    metrics = {key.removeprefix("val_"): value for key, value in metadata["eval_metrics"].items() if value is not None}
    lines = [
        f"# {metadata['name']}\n",
        f"Trained with evseg {__version__} on {len(manifest['train'])} cases.",
        "For research use, not a medical device.",
        "The terms of the training data apply to these weights. `configs/train.json` holds the whole recipe.\n",
        f"{len(manifest['validation'])} validation cases rewarded the controller, so their metrics are optimistic.",
        "`configs/evaluate.json` scores cases that the model has not used.\n",
        "| Validation metric | Value |\n|---|---|",
        *(f"| {name} | {value:.4g} |" for name, value in metrics.items()),
    ]
    return "\n".join(lines) + "\n"


def copy_file(source: Path, destination: Path) -> None:
    with open_atomic(destination) as file:
        file.write(source.read_bytes())


def write_bundle(
    directory: Path,
    *,
    configs: Mapping[str, Config],
    metadata: Config,
    manifest: Manifest,
    calibrations: Sequence[Calibration],
    density: FeatureDensity | None,
) -> None:
    """Write everything but the weights, which are written last and mark the bundle as finished."""
    for step, config in configs.items():
        write_json(directory / "configs" / f"{step}.json", config)
    write_json(directory / METADATA_PATH, metadata)
    write_json(directory / MANIFEST_PATH, manifest)
    if density is not None:
        write_tensors(directory / DENSITY_PATH, density.to_dict())
        calibrations = [replace(calibration, novelty_channel=density.channel_count) for calibration in calibrations]
    write_json(directory / CALIBRATION_PATH, serialize_calibrations(calibrations))
    copy_file(SHIPPED_MODEL / "LICENSE", directory / "LICENSE")
    default = calibrations[0]
    if default.scaling == LogitScaling():
        logger.info("Calibration: no logit scaling, since cross-validation shows no improvement.")
    else:
        logger.info("Calibration: logits x %.3f %+.3f.", default.scaling.scale, default.scaling.shift)
    if default.review is not None:
        logger.info(default.review.format_guarantee())
