"""Wraps a softmax bundle that evseg did not train as an evseg bundle, and calibrates it."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from monai.networks import eval_mode
from monai.transforms import Activationsd
from torch import Tensor, nn

from evseg import __version__
from evseg.bundle.config_tree import Config, find_dependencies
from evseg.bundle.external import EXTERNAL_DIRECTORY, ExternalBundle, find_inference_config
from evseg.bundle.load import METADATA_PATH, WEIGHTS_PATH
from evseg.bundle.runner import run_step
from evseg.bundle.templates import REQUIRED_IDS, read_template
from evseg.data.cases import read_labeled_case
from evseg.data.layouts import find_labeled_cases
from evseg.data.manifest import MANIFEST_PATH, create_manifest
from evseg.data.split import Split
from evseg.plan import Plan, parse_plan
from evseg.utils.errors import UserError
from evseg.utils.files import FORMAT_VERSION, read_json, read_tensors, write_json, write_tensors

_STEPS = ("calibrate", "evaluate", "inference")
_COPIED_NAMES = ("configs", "scripts", "docs", "LICENSE")
_LAYOUT_OPTIONS = (
    "image_pattern",
    "label_pattern",
    "roi_pattern",
    "skip_unpaired",
    "patient_column",
    "segments",
    "reviewed",
)


def _load_weights(bundle: ExternalBundle) -> nn.Module:
    """``CheckpointSaver`` nests the state dictionary under a key if it saves several objects."""
    network = bundle.get_component("network_def")
    path = bundle.directory / WEIGHTS_PATH
    if not path.is_file():
        raise UserError(f"{path}: does not exist. An external bundle must store its weights there.")
    checkpoint = read_tensors(path)
    expected_keys = network.state_dict().keys()
    for weights in (checkpoint, *checkpoint.values()):
        if isinstance(weights, Mapping) and weights.keys() == expected_keys:
            network.load_state_dict(weights)
            return network
    raise UserError(f"{path}: does not match network_def in {bundle.config_path}.")


def _create_plan(bundle: ExternalBundle, network: nn.Module, metadata: Config, layout: Config) -> Plan:
    """Run the network on one case, to find its input and output shapes."""
    case = find_labeled_cases(**layout)[0]
    image = bundle.preprocess_files(case.images, read_labeled_case(case)[0])[0].as_tensor().float()
    inferer = bundle.get_component("inferer")
    with eval_mode(network):
        logits = inferer(image[None].to(next(network.parameters()).device), network)
    has_sigmoid = any(isinstance(item, Activationsd) and any(item.sigmoid) for item in bundle.postprocessing.transforms)
    if has_sigmoid or not isinstance(logits, Tensor) or logits.shape[2:] != image.shape[1:] or logits.shape[1] < 2:
        raise UserError(
            f"{bundle.config_path}: is not a softmax segmentation bundle. Its network must return one tensor with "
            "the input's size and a logit for each of 2 or more mutually exclusive classes."
        )
    class_values = list(range(logits.shape[1]))
    outputs = metadata.get("network_data_format", {}).get("outputs", {})
    names = outputs.get("pred", {}).get("channel_def", {})
    roi_size = torch.as_tensor(getattr(inferer, "roi_size", None) or -1).expand(image.ndim - 1).tolist()
    fields = {
        "architecture": "external",
        "spatial_dims": image.ndim - 1,
        "channels": len(image),
        "class_names": [names.get(str(value), f"class_{value}") for value in class_values],
        "class_values": class_values,
        "masks": {"kind": "binary" if len(class_values) == 2 else "classes", "values": class_values},
        "intensity": "none",
        "mean": [0.0] * len(image),
        "std": [1.0] * len(image),
        "patch": [size if size > 0 else extent for size, extent in zip(roi_size, image.shape[1:], strict=True)],
    }
    return parse_plan(fields)


def _create_config(step: str, plan: Plan) -> Config:
    def create_component_reference(config_id: str) -> Config:
        return {"_target_": "evseg.bundle.get_external_component", "bundle": "@external", "config_id": config_id}

    config = read_template("segmentation", step) | {
        "external": {"_target_": "evseg.bundle.load_external_bundle", "bundle_root": "@bundle_root"},
        "plan": plan.model_dump(),
        "network_def": create_component_reference("network_def"),
        "inferer": create_component_reference("inferer"),
        "head": {"_target_": "evseg.networks.SoftmaxHead", "classes": "@num_classes"},
    }
    config["preprocessing"]["transforms"][-1] |= {"_target_": "evseg.bundle.ExternalPreprocessd", "bundle": "@external"}
    if step == "inference":
        transforms = config["postprocessing"]["transforms"]
        transforms[:] = [
            {"_target_": "evseg.bundle.ExternalPostprocessd", "keys": "pred", "activations": transforms[0]}
        ]
    used_ids = find_dependencies(config, ("evseg", *REQUIRED_IDS))
    return {key: value for key, value in config.items() if key in used_ids}


def wrap_external_bundle(source: Path, destination: Path, options: Mapping[str, Any]) -> None:
    """Write an uncalibrated evseg bundle that runs the bundle at ``source``. ``options`` has ``dataset_dir``."""
    bundle = ExternalBundle(source)
    network = _load_weights(bundle)
    metadata = read_json(source / METADATA_PATH) if (source / METADATA_PATH).is_file() else {}
    layout = {key: value for key, value in options.items() if key in ("dataset_dir", *_LAYOUT_OPTIONS)}
    plan = _create_plan(bundle, network, metadata, layout)
    (destination / EXTERNAL_DIRECTORY).mkdir(parents=True)
    for path in filter(Path.exists, (source / name for name in _COPIED_NAMES)):
        copy = shutil.copytree if path.is_dir() else shutil.copyfile
        copy(path, destination / EXTERNAL_DIRECTORY / path.name)
    for step in _STEPS:
        write_json(destination / "configs" / f"{step}.json", _create_config(step, plan))
    defaults = {"name": source.resolve().name, "version": __version__, "required_packages_version": {}}
    write_json(destination / METADATA_PATH, defaults | metadata | {"evseg_format": FORMAT_VERSION})
    write_json(destination / MANIFEST_PATH, create_manifest(Split()))
    write_tensors(destination / WEIGHTS_PATH, {key: value.cpu() for key, value in network.state_dict().items()})


def is_external_bundle(directory: Path) -> bool:
    return find_inference_config(directory) is not None and not (directory / "configs/calibrate.json").exists()


def calibrate_external_bundle(bundle_dir: Path | str, **options: Any) -> None:
    """Run ``calibrate`` on a MONAI softmax bundle. ``options`` are those of that step, with ``dataset_dir``."""
    with tempfile.TemporaryDirectory() as directory:
        bundle_root = Path(directory) / "bundle"
        wrap_external_bundle(Path(bundle_dir), bundle_root, options)
        run_step(bundle_root, "calibrate", (), options)
