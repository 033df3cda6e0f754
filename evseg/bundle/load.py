"""Reads a trained bundle of any format version."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from monai.bundle import ConfigParser
from torch import nn

from evseg.bundle.config_tree import Config
from evseg.bundle.migrate import migrate_calibration, migrate_config
from evseg.bundle.options import validate_options
from evseg.bundle.run_state import RUN_STATE_PATH
from evseg.bundle.templates import DERIVED_STEPS, STEPS, copy_model_ids, read_template
from evseg.calibration.density import FeatureDensity, NoveltyNetwork
from evseg.calibration.stored import Calibration, parse_calibrations
from evseg.inferers.ensemble import Ensemble
from evseg.inferers.sliding_window import get_inferer_settings
from evseg.utils.device import move_to_device, resolve_device
from evseg.utils.errors import UserError, check_choice
from evseg.utils.files import check_format_version, read_json, read_tensors
from evseg.utils.logging import logger

WEIGHTS_PATH = Path("models/model.pt")
CALIBRATION_PATH = Path("models/calibration.json")
DENSITY_PATH = Path("models/density.pt")
INT8_GRAPH_PATH = Path("models/model_int8.onnx")
METADATA_PATH = Path("configs/metadata.json")
FOLDS_DIRECTORY = Path("folds")
UNTRAINED_MESSAGE = "contains no trained model. Train one, and use the configs in its output_dir."

_LOAD_OPTIONS = ("device", "ensemble", "flips", "precision", "pixel_size")
_CHECKSUM_LENGTH = 12


def get_stored_path(bundle_root: Path | str, relative_path: Path) -> Path:
    """Return the path of a file of a trained bundle, after checking the bundle's format version."""
    root = Path(bundle_root)
    if not (root / WEIGHTS_PATH).is_file():
        raise UserError(f"{root}: {UNTRAINED_MESSAGE}")
    check_format_version(read_json(root / METADATA_PATH).get("evseg_format"), root)
    return root / relative_path


def read_step_configs(bundle_root: Path) -> dict[str, Config]:
    """Return the bundle's configs by step, in the current format."""
    paths = {step: bundle_root / "configs" / f"{step}.json" for step in STEPS}
    configs = {step: migrate_config(read_json(path), bundle_root) for step, path in paths.items() if path.is_file()}
    if "inference" in configs:
        source = configs.get("evaluate", {}) | configs["inference"]
        for step in DERIVED_STEPS:
            if step not in configs:
                configs[step] = copy_model_ids(source, read_template(source["evseg"]["bundle"], step))
    return configs


def get_member_directory(bundle_root: Path | str, index: int) -> Path:
    return Path(bundle_root) / FOLDS_DIRECTORY / str(index)


def list_member_directories(bundle_root: Path | str) -> list[Path]:
    """Return the bundles of the cross-validation that this bundle was distilled from, if there was one."""
    member_count = max(calibration.members for calibration in load_calibrations(bundle_root))
    if member_count and (Path(bundle_root) / RUN_STATE_PATH).is_file():
        raise UserError(
            f"{bundle_root}: an unfinished training run is replacing this model's members. Repeat its command first."
        )
    return [get_member_directory(bundle_root, index) for index in range(member_count)]


def load_network(
    network: nn.Module, *, bundle_root: Path | str, device: torch.device | str, ensemble: bool = False
) -> nn.Module:
    """Return ``network`` with the bundle's weights, on ``device`` and in evaluation mode.

    With ``ensemble``, return the :class:`Ensemble` of the bundle's members instead.
    """
    if ensemble:
        directories = list_member_directories(bundle_root)
        if not directories or not all(directory.is_dir() for directory in directories):
            raise UserError(
                f"ensemble=true requires the members in {Path(bundle_root) / FOLDS_DIRECTORY}. "
                "Use the output_dir of a training with --folds."
            )
        return Ensemble(load_member_networks(move_to_device(network, device), directories))
    path = get_stored_path(bundle_root, WEIGHTS_PATH)
    weights = read_tensors(path)
    try:
        network.load_state_dict(weights)
    except RuntimeError as error:
        raise UserError(f"{path}: does not match network_def. Use the configs of the same bundle.") from error
    return move_to_device(network, device).eval()


def load_member_networks(network: nn.Module, directories: Sequence[Path]) -> list[nn.Module]:
    """Return a copy of ``network`` with the weights in each of ``directories``."""
    device = next(network.parameters()).device
    return [load_network(deepcopy(network), bundle_root=directory, device=device) for directory in directories]


def load_calibrations(bundle_root: Path | str) -> list[Calibration]:
    """Return every stored calibration, the default setting's first."""
    stored = read_json(get_stored_path(bundle_root, CALIBRATION_PATH))
    return parse_calibrations(migrate_calibration(stored, Path(bundle_root)))


def add_novelty_output(network: nn.Module, *, bundle_root: Path | str) -> nn.Module:
    """Return ``network`` with the bundle's novelty as its last output channel, or unchanged if it has no density."""
    if load_calibrations(bundle_root)[0].novelty_channel is None:
        return network
    if isinstance(network, Ensemble):
        members = zip(network.members, list_member_directories(bundle_root), strict=True)
        return Ensemble(add_novelty_output(member, bundle_root=directory) for member, directory in members)
    return NoveltyNetwork(network, FeatureDensity.from_dict(read_tensors(get_stored_path(bundle_root, DENSITY_PATH))))


def load_calibration(
    bundle_root: Path | str,
    *,
    inferer: Callable[..., Any] | None = None,
    ensemble: bool = False,
    precision: str = "auto",
) -> Calibration:
    """Return the calibration that was fitted for ``inferer``'s settings, or else the default without its guarantee."""
    calibrations = load_calibrations(bundle_root)
    calibrations = [item for item in calibrations if item.is_int8 == (precision == "int8")] or calibrations
    calibrations = [item for item in calibrations if bool(item.members) == ensemble] or calibrations
    settings = calibrations[0].inferer if inferer is None else get_inferer_settings(inferer)
    same_views = (
        item for item in calibrations if all(item.inferer[key] == settings[key] for key in ("flips", "zooms"))
    )
    calibration = next(same_views, calibrations[0])
    if calibration.inferer.items() <= settings.items():  # format 1 has no window settings
        return calibration
    logger.warning(
        "No calibration is stored for %s, so the review region has no guarantee. "
        "Run evseg calibrate with these options to fit one.",
        " and ".join(f"{key}={settings[key]}" for key, value in calibration.inferer.items() if value != settings[key]),
    )
    return calibration.without_guarantee()


def load_single_pass_calibration(bundle_root: Path | str, ensemble: bool = False) -> Calibration:
    """Return the calibration for inference without test-time augmentation."""
    for calibration in load_calibrations(bundle_root):
        if not calibration.inferer["flips"] and bool(calibration.members) == ensemble:
            return calibration
    raise UserError(
        f"{bundle_root}: is calibrated only for flips=true, but a single pass requires flips=false. "
        "Use a copy from: evseg calibrate CASES --flips false"
    )


def get_model_name(bundle_root: Path | str, ensemble: bool = False) -> str:
    """Return the bundle's name, directory, and a checksum of its weights, or its members', and its calibration."""
    digest = hashlib.sha256()
    member_directories = list(filter(Path.is_dir, list_member_directories(bundle_root))) if ensemble else []
    for directory in member_directories or [Path(bundle_root)]:
        digest.update(get_stored_path(directory, WEIGHTS_PATH).read_bytes())
    digest.update(get_stored_path(bundle_root, CALIBRATION_PATH).read_bytes())
    name = read_json(Path(bundle_root) / METADATA_PATH)["name"]
    if member_directories:
        name += f", ensemble of {len(member_directories)}"
    return f"{name}, {Path(bundle_root).name}, checksum {digest.hexdigest()[:_CHECKSUM_LENGTH]}"


def create_inference_parser(bundle_root: Path, options: Mapping[str, Any]) -> ConfigParser:
    """Return a parser of a segmentation bundle's ``inference.json``, for use without a MONAI workflow."""
    path = get_stored_path(bundle_root, Path("configs/inference.json"))
    defaults = migrate_config(read_json(path), bundle_root)
    if defaults["evseg"]["bundle"] == "classification":
        raise UserError(f"{bundle_root}: is not a segmentation bundle. Run its inference.json instead.")
    for option in options:
        check_choice("An option of evseg.load", option, _LOAD_OPTIONS)
    config, problems = validate_options(defaults | dict(options), defaults, {})
    if problems:
        raise UserError(*problems)
    return ConfigParser(config | {"bundle_root": bundle_root, "device": resolve_device(options.get("device", "auto"))})
