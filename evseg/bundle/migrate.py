"""Converts format 1 to the current format, in memory. No other module knows format 1.

A format-1 config is compared with the config that it was copied from (``format1.yaml``). Its settings and the
user's edits are then applied to the current template. An edit that has no equivalent is refused by name.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from torch import nn

from evseg.bundle.config_tree import (
    APPEND,
    MISSING,
    Config,
    ConfigPath,
    find_edits,
    find_references,
    format_id,
    get_value,
    parse_id,
    set_value,
)
from evseg.bundle.options import find_component_problems
from evseg.bundle.templates import read_template
from evseg.data.planner import round_patch
from evseg.networks.factory import build_network, create_network_config
from evseg.plan import parse_plan
from evseg.utils.errors import UserError
from evseg.utils.files import FORMAT_VERSION, check_format_version, read_json

_TARGETS: dict[str, tuple[str, dict[str, str]]] = {
    "control.PaperController": ("control.PaperController", {"spread": "action_std"}),
    "calibration.review.ReviewScores": ("metrics.ReviewScores", {}),
    "data.benchmarks.read_cifar10": ("data.read_cifar10", {"address": "url", "files": "checksums"}),
    "data.benchmarks.read_mnist": ("data.read_mnist", {"address": "url", "files": "checksums"}),
    "data.benchmarks.read_svhn": ("data.read_svhn", {"address": "url", "files": "checksums"}),
    "data.image_sets.read_folders": ("data.read_class_directories", {}),
    "engines.Inferer": (
        "inferers.FlipSlidingWindowInferer",
        {"patch": "roi_size", "one_pass": "max_single_pass_pixels"},
    ),
    "networks.planned_network": ("networks.build_network", {}),
    "transforms.Cutout": ("transforms.RandCutout", {}),
    "transforms.IntensityJitter": ("transforms.RandIntensityJitter", {}),
    "transforms.Jiggle": ("transforms.RandBatchAffine", {"warped": "prob"}),
    "transforms.PhotoJitter": ("transforms.RandColorJitter", {}),
    "transforms.SeparateObjects": ("transforms.SeparateInstances", {"least_core": "min_core_area"}),
    "transforms.StainJitter": ("transforms.RandStainJitter", {}),
    "transforms.Warp": ("transforms.RandAffineElasticGrid", {}),
    "transforms.planned_jitter": ("transforms.build_intensity_augmentations", {}),
    "transforms.planned_warp": ("transforms.build_spatial_augmentation", {}),
}
"""Each renamed target under ``evseg.``, with its new name and its renamed keywords."""

_REFERENCES = {
    "@warp": "@spatial_augmentation",
    "@validation": "@validate::dataloader",
    "@validator": "@validate::evaluator",
    "@history": "@train::handlers::2",
}
_COPIED_COMPONENTS = (
    *("plan", "network_def", "head", "fit", "kl", "controller", "optimizer"),
    *("inferer", "warp", "augmentations", "source", "separate"),
)
"""Components that are copied whole, so that a changed default in a template does not change a stored model."""

_SHARED_PATHS: dict[ConfigPath, ConfigPath] = {("samples", "core_margin"): ("data", "core_margin")}
_EDITABLE_PATHS: dict[str, dict[ConfigPath, ConfigPath]] = {
    "train": {
        ("split", "most_validation"): ("split", "max_validation"),
        ("split",): ("split",),
        ("plan",): ("plan",),
        ("loss",): ("loss",),
        ("encoder", "frozen"): ("network", "frozen_layers"),
        ("schedule",): ("train", "handlers", 0),
        ("history",): ("train", "handlers", 2),
        ("handlers",): ("train", "handlers"),
        ("validator", "handlers"): ("validate", "handlers"),
        ("train", "trainer", "cuda_graph"): ("train", "trainer", "cuda_graph"),
        ("train", "trainer", "loss"): ("train", "trainer", "loss_function"),
        ("train", "trainer", "train_handlers"): ("train", "handlers", APPEND),
    },
    "calibrate": {("split", "min_review_cases"): ("split", "min_review_cases")},
    "evaluate": {(key,): (key,) for key in ("scores", "uncalibrated")} | {("handlers", APPEND): ("handlers", APPEND)},
    "inference": {("slides", "block"): ("slides", "block"), ("handlers", APPEND): ("handlers", APPEND)},
}
"""For each step, the other paths whose edits have an equivalent, and that equivalent."""

_WRITER_FORMATS = {
    "evseg.export.rasters.write_maps": "maps",
    "evseg.export.pictures.write_pictures": "overlays",
    "evseg.export.geojson.write_geojson": "geojson",
    "evseg.export.dicom_seg.write_dicom_seg": "dicom_seg",
}
_NETWORK_DEFAULTS: dict[str, Config] = {
    "resnet_unet": {"widths": [64, 128, 256, 512], "decoder_widths": [128, 64, 32, 16]},
    "dynunet": {"filters": [16, 32, 64, 128, 192, 256]},
    "convnet": {"widths": [64, 128, 256]},
}
_GLAS_INSTANCE_SETTINGS = {"instances": True, "min_core_area": 120}
_ARCHITECTURES = {"evseg.networks.ResNetUNet": "resnet_unet", "evseg.networks.ConvNet": "convnet"}


@cache
def _read_format1_templates() -> dict[str, dict[str, Config]]:
    return yaml.safe_load(Path(__file__).with_name("format1.yaml").read_bytes())


def _is_glas_config(config: Config) -> bool:
    return bool({"separate", "patient_split"} & config.keys())


def _identify_config(config: Config) -> tuple[str, str]:
    """Return the bundle and the step that a format-1 config was copied from."""
    step_ids = {"train": "training", "calibrate": "recalibration", "evaluate": "scores", "inference": "evaluator"}
    step = next((step for step, key in step_ids.items() if key in config), None)
    if step is None:
        raise UserError("The config has no evseg id and is not a format-1 config. Start from a config in bundles/.")
    if "prepare" not in config:
        return "classification", step
    return "glas_segmentation" if _is_glas_config(config) else "segmentation", step


def _rename_targets(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_rename_targets(item) for item in value]
    if isinstance(value, str):
        return _REFERENCES.get(value, value)
    if not isinstance(value, dict):
        return value
    renamed = {key: _rename_targets(item) for key, item in value.items()}
    if (name := str(value.get("_target_")).removeprefix("evseg.")) in _TARGETS:
        new_name, keywords = _TARGETS[name]
        return {keywords.get(key, key): item for key, item in renamed.items()} | {"_target_": f"evseg.{new_name}"}
    return renamed


def _is_resolved(plan: Any) -> bool:
    return isinstance(plan, dict) and "_target_" not in plan


def _migrate_plan(plan: Mapping[str, Any]) -> Config:
    """In format 1, ``intensity`` also selected the network and mirroring, and was absent for classification.

    Format 1 oriented an NRRD file by the initials of its space, so the network saw a scanner space as RAS.
    """
    if "intensity" not in plan:
        class_values = list(range(len(plan["class_names"])))
        return {
            "task": "classification",
            "architecture": "convnet",
            "class_values": class_values,
            "mirror": True,
            **plan,
        }
    is_rgb = plan["intensity"] == "rgb"
    orientation = "initials" if len(plan["patch"]) == 3 else "itk"
    architecture = "resnet_unet" if is_rgb else "dynunet"
    return {"architecture": architecture, "mirror": is_rgb, "nrrd_orientation": orientation, **plan}


def _resolve_network_def(network_def: Any, plan: Config) -> Any:
    """Make format 1's default widths explicit."""
    target = network_def.get("_target_") if isinstance(network_def, dict) else None
    if target in _ARCHITECTURES:
        sizes = {"$@plan['channels']": plan["channels"], "@num_classes": len(plan["class_names"])}
        network_def = {key: sizes.get(str(value), value) for key, value in network_def.items()}
        return network_def | {
            key: network_def.get(key, value) for key, value in _NETWORK_DEFAULTS[_ARCHITECTURES[target]].items()
        }
    if target != "evseg.networks.build_network":
        return network_def
    defaults = _NETWORK_DEFAULTS[plan["architecture"]]
    return create_network_config(plan, **{key: network_def.get(key, value) for key, value in defaults.items()})


def _build_format1_network(plan: Mapping[str, Any], **arguments: Any) -> nn.Module:
    migrated = _migrate_plan(plan)
    defaults = _NETWORK_DEFAULTS[migrated["architecture"]]
    return build_network(migrated, **{key: arguments.get(key, value) for key, value in defaults.items()})


NETWORK_BUILDERS: dict[str, Callable[..., nn.Module]] = {"planned_network": _build_format1_network}
"""Format-1 targets of ``evseg.networks``, for MONAI's commands that do not run ``initialize``."""


def _translate_edit(step: str, path: ConfigPath, value: Any, config: Config) -> tuple[ConfigPath, Any] | None:
    """Return the equivalent of an edit outside the copied ids, or None if it has none."""
    if path[0] == "writers":
        formats = [_WRITER_FORMATS.get(get_value(writer, ("_target_",))) for writer in config["writers"]]
        return (("handlers", 0, "formats"), formats) if all(formats) else None
    for prefix, replacement in (_SHARED_PATHS | _EDITABLE_PATHS[step]).items():
        if path[: len(prefix)] == prefix:
            return (*replacement, *path[len(prefix) :]), _rename_targets(value)
    return None


def _is_option(key: str, original: Config) -> bool:
    """Return whether ``key`` is a scalar option or an id that the user added."""
    return key != "dataset" and not isinstance(original.get(key), dict | list)


def _convert_config(config: Config, train_config: Config) -> tuple[Config, list[ConfigPath]]:
    """Return the config in the current format, and the paths in it that the user had set."""
    bundle, step = _identify_config(config)
    original = _read_format1_templates()[bundle][step]
    migrated = read_template(bundle, step)
    if step == "train":
        migrated["loss"] |= {"discount_prior": False, "recover_evidence": False}
    copied = {key for key in config if key in _COPIED_COMPONENTS or _is_option(key, original)}
    copied |= {key for key in ("bundle_root", "device") if config[key] != original[key]}
    if isinstance(config["plan"], dict) and not _is_resolved(config["plan"]):
        copied.remove("plan")
    if config.get("augmentations") == original.get("augmentations"):
        copied.discard("augmentations")  # the template's are equivalent, through plan::mirror
    new_ids = {key: _REFERENCES.get(f"@{key}", f"@{key}")[1:] for key in config if key in copied}
    migrated |= {
        new_id: config[key] if key == "_meta_" else _rename_targets(config[key]) for key, new_id in new_ids.items()
    }

    user_paths = []
    problems = []
    for path, value in find_edits(original, config).items():
        if path[0] in new_ids:
            user_paths.append((new_ids[str(path[0])], *path[1:]))
            continue
        edit = _translate_edit(step, path, value, config)
        if edit is None or not isinstance(get_value(migrated, edit[0][:-1]), dict | list):
            problems.append(f"{format_id(path)}: this edit has no equivalent")
        else:
            set_value(migrated, *edit)
            user_paths.append(edit[0])
    for key in {str(path[0]) for path in user_paths} - {"_meta_"}:
        value = migrated.get(key)
        problems += [f"{key}: @{name} no longer exists" for name in sorted(find_references(value) - migrated.keys())]
        problems += [problem.rstrip(".") for problem in find_component_problems(key, value)]
    if problems:
        advice = f"in format {FORMAT_VERSION}. Revert it in the format-1 config, and see Upgrading in CHANGELOG.md."
        raise UserError(*(f"{problem} {advice}" for problem in problems))
    if _is_resolved(migrated["plan"]):
        is_glas = _is_glas_config(config) or _is_glas_config(train_config)  # calibrate.json has no GlaS id
        instance_settings = _GLAS_INSTANCE_SETTINGS if is_glas else {}
        migrated["plan"] = parse_plan(_migrate_plan(migrated["plan"]) | instance_settings).model_dump()
    return migrated, user_paths


def _was_trained_with_flips(config: Config) -> bool:
    """Return whether a format-1 ``train.json`` used flips, other than through its plan."""
    warp = config.get("warp", {})
    return bool(config.get("flips") or (warp.get("_target_") == "evseg.transforms.Warp" and warp.get("flips", True)))


def _set_flip_support(migrated: Config, train_config: Config) -> None:
    if get_value(migrated, ("inferer", "_target_")) == "evseg.inferers.FlipSlidingWindowInferer":
        template = read_template(migrated["evseg"]["bundle"], "train")
        supports_flips = _was_trained_with_flips(train_config) or template["inferer"]["supports_flips"]
        migrated["inferer"].setdefault("supports_flips", supports_flips)


def migrate_config(config: Config, bundle_root: Path) -> Config:
    """Return a step's config in the current format. ``bundle_root`` is the bundle that it belongs to."""
    if "evseg" in config:
        check_format_version(config["evseg"]["format"], bundle_root)
        return config
    train_path = bundle_root / "configs/train.json"
    train_config = read_json(train_path) if train_path.is_file() else {}
    migrated, _ = _convert_config(config, train_config)
    if _is_resolved(migrated["plan"]):
        migrated["network_def"] = _resolve_network_def(migrated["network_def"], migrated["plan"])
    if migrated["evseg"]["step"] == "evaluate":
        migrated["class_keys"] = None  # format 1 numbers its per-class metrics by class index
    _set_flip_support(migrated, train_config)
    return migrated


def list_user_paths(train_config: Config) -> list[ConfigPath]:
    """Return the paths of a stored ``train.json`` that its user may have set, as opposed to that version's defaults."""
    if "evseg" in train_config:
        return [()]
    return [parse_id(format_id(path)) for path in _convert_config(train_config, train_config)[1]]


def migrate_calibration(stored: Config, bundle_root: Path) -> Config:
    """Return ``calibration.json`` in the current format. Format 1 had its inferer settings in ``calibrate.json``."""
    if "variants" in stored:
        return stored
    config = read_json(bundle_root / "configs/calibrate.json")
    flips = bool(config.get("flips"))
    zooms = config["inferer"].get("zooms", [1.0]) if flips else [1.0]
    return stored | {"inferer": {"flips": flips, "zooms": zooms}, "variants": []}


def is_run_state(value: Any) -> bool:
    """Return whether ``value`` is the content of a ``resume/run.json`` of any format."""
    return isinstance(value, dict) and ("the data" in value or {"format", "manifest"} <= value.keys())


def migrate_run_state(state: Config, current_config: Config) -> Config:
    """Return ``resume/run.json`` in the current format.

    Format 1 stored ``pixel_size`` and ``plan::patch`` only through their effect on the plan, so they are taken from
    ``current_config`` if they have that effect.
    """
    if "format" in state:
        return state
    state = deepcopy(state)
    manifest = state.pop("the data")
    if "start_from" in manifest:  # it includes the parent's cases, in an order that the digest did not follow
        manifest = {key: value for key, value in manifest.items() if key != "masks"}
    config, user_paths = _convert_config(state, state)
    _set_flip_support(config, state)
    plan = deepcopy(config["plan"])
    derived = {"plan": plan, "network_def": _resolve_network_def(config["network_def"], plan)}
    if plan["class_values"] != list(range(len(plan["class_values"]))) and "class_keys" in config:
        config["class_keys"] = None  # the columns of history.csv continue
    pixel_size = current_config.get("pixel_size")
    if pixel_size and (len(plan["patch"]) > 2 or plan["spacing"] == [pixel_size / 1000] * 2):
        config["pixel_size"] = pixel_size
        user_paths = [path for path in user_paths if path[:2] not in (("plan", "spacing"), ("plan", "scale"))]
    patch = get_value(current_config, ("plan", "patch"))
    if patch is not MISSING and plan["strides"] and round_patch(patch, plan["strides"]) == plan["patch"]:
        config["plan"]["patch"] = patch
    return {
        "format": FORMAT_VERSION,
        "config": config,
        "user_settings": [format_id(path) for path in user_paths if path != ("plan",)],
        "derived": derived,
        "start_from": manifest.get("start_from"),
        "manifest": manifest,
    }
