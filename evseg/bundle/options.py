"""Validates a run's options.

MONAI accepts any option name, reads ``false`` as a non-empty string, and ``1e-4`` in YAML as text.
"""

from __future__ import annotations

import ast
import inspect
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from pydoc import locate
from typing import Annotated, Any, Literal

from monai.bundle import ConfigComponent, ReferenceResolver
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from evseg.bundle.config_tree import Config, find_references, format_id, walk_config
from evseg.plan import Plan, parse_plan
from evseg.utils.errors import UserError
from evseg.utils.schema import format_unknown_option, format_validation_errors

PATH_OPTIONS = ("dataset_dir", "output_dir", "ood_dir", "start_from", "reviewed", "bundle_root")
TRACKING_IDS = ("tracking_uri", "experiment_name", "run_name", "save_execute_config", "is_not_rank0")
"""Ids that MONAI's ``--tracking mlflow`` adds."""

_ALWAYS_ACCEPTED = ("_meta_", "imports", "finalize", "seed", "overwrite", "cache_gb", *TRACKING_IDS)
"""A step that does not use these still gives the result that the user expects."""
_REQUIRED_COMPONENTS = ("network_def", "head", "fit", "loss", "optimizer", "inferer", "source", "split")
_LITERALS = {"true": True, "false": False, "null": None}
_EXPONENT_NOTATION = re.compile(r"\d+(\.\d*)?e[+-]?\d+")
_LAYOUT_OPTIONS = ("image_pattern", "label_pattern", "roi_pattern", "patient_column")
_TEXT_KEYS = ("class_names", "segments", "regions", "pretrained", *_LAYOUT_OPTIONS, *PATH_OPTIONS, *TRACKING_IDS)


class Options(BaseModel):
    """The type and range of each top-level option. Defaults are in the bundles' configs."""

    model_config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)

    epochs: PositiveInt = 1
    paper_epochs: PositiveInt = 1
    gpu_epochs: PositiveInt = 1
    steps_per_epoch: PositiveInt | None = None
    batch_size: PositiveInt = 1
    image_size: PositiveInt = 1
    count: PositiveInt = 1
    seed: NonNegativeInt = 0
    folds: Annotated[int, Field(ge=2)] | None = None
    fold: NonNegativeInt | None = None
    learning_rate: PositiveFloat = 1.0
    weight_decay: NonNegativeFloat = 0.0
    kl_weight: NonNegativeFloat = 0.0
    dice_weight: NonNegativeFloat = 0.0
    cache_gb: NonNegativeFloat = 0.0
    outliers: Annotated[float, Field(ge=0, le=1)] = 0.0
    label_noise: Annotated[float, Field(ge=0, lt=1)] = 0.0
    review_level: Annotated[float, Field(gt=0, lt=1)] = 0.5
    pixel_size: PositiveFloat | None = None
    surface_tolerance: NonNegativeFloat | None = None
    spatial_dims: Annotated[int, Field(ge=2, le=3)] | None = None
    ignore_value: int | None = None
    masks: Literal["binary", "instances", "classes"] | None = None
    preset: Literal["auto", "cpu", "small_gpu", "gpu"] = "auto"
    precision: Literal["auto", "float32", "int8"] = "auto"
    pretrained: Path | str | None = None
    image_pattern: str | None = None
    label_pattern: str | None = None
    roi_pattern: str | None = None
    patient_column: str | None = None
    skip_unpaired: bool = False
    skip_trained: bool = False
    flips: bool = False
    ensemble: bool = False
    instances: bool = False
    dry_run: bool = False
    overwrite: bool = False
    half_weights: bool = False
    patient_split: bool = False
    balance: bool = False
    light_augmentation: bool = False
    downloads: bool = False
    tensorboard: bool = False


def _parse_literals(value: Any) -> Any:
    """Convert the booleans, nulls and exponent notation that the command line and YAML leave as text."""
    if isinstance(value, dict):
        return {key: item if key in _TEXT_KEYS else _parse_literals(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return [_parse_literals(item) for item in value]
    if isinstance(value, str):
        return float(value) if _EXPONENT_NOTATION.fullmatch(value) else _LITERALS.get(value.lower(), value)
    return value


def _is_literal(value: Any) -> bool:
    return not isinstance(value, dict) and not (isinstance(value, str) and value.startswith(("$", "@")))


def _validate_scalars(config: Config) -> list[str]:
    """Convert the scalar options in place, and return a message for each invalid one."""
    given = {name: config[name] for name in Options.model_fields if name in config and _is_literal(config[name])}
    try:
        options = Options.model_validate(given)
    except ValidationError as error:
        return format_validation_errors(error, Options.model_fields)
    config.update({name: getattr(options, name) for name in given})
    if options.fold is not None and options.fold >= (options.folds or 0):
        return [f"fold={options.fold} requires --folds K with K > {options.fold}. Folds are numbered from 0."]
    return []


def _list_keywords(target: Any) -> set[str] | None:
    """Return the keywords that ``target`` accepts, through its base classes, or None if it accepts any."""
    keywords: set[str] = set()
    for function in (
        [vars(base).get("__init__") for base in target.__mro__[:-1]] if inspect.isclass(target) else [target]
    ):
        if function is not None:
            parameters = inspect.signature(function).parameters.values()
            keywords |= {parameter.name for parameter in parameters if parameter.kind != parameter.VAR_KEYWORD}
            if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters):
                return keywords - {"self"}
    return None if keywords else set()


def find_component_problems(config_id: str, value: Any) -> list[str]:
    """Return a message for each unknown evseg component, and each unknown keyword, under a top-level id."""
    problems = []
    for path, component in walk_config(value, (config_id,)):
        if not (ConfigComponent.is_instantiable(component) and isinstance(component["_target_"], str)):
            continue
        name = component["_target_"]
        target = locate(name) if name.startswith(("evseg.", "monai.", "torch.")) else None
        if target is None:
            if name.startswith("evseg."):
                problems.append(f"{format_id(path)}: _target_={name!r} is not an evseg component.")
            continue
        keywords = _list_keywords(target)
        if path == ("plan",) and keywords is None:
            keywords = {*inspect.signature(target).parameters, *Plan.model_fields}  # type: ignore[arg-type]
        if keywords is not None:
            unknown = sorted(component.keys() - keywords - ConfigComponent.non_arg_keys)
            problems += [format_unknown_option(key, keywords, f"{format_id(path)}::") for key in unknown]
    return problems


def _find_value_problems(config_id: str, config: Config, defaults: Config) -> list[str]:
    """Return a message for each value under a top-level id on which MONAI's parser would fail."""
    value = config[config_id]
    if value is None and config_id in _REQUIRED_COMPONENTS and config_id in defaults:
        return [f"{config_id} is empty, but must be a component. Check the overlay's indentation."]
    problems = [f"{config_id}: @{name} is not defined." for name in sorted(find_references(value) - config.keys())]
    for path, item in walk_config(value, (config_id,)):
        if item == f"@{format_id(path)}":
            problems.append(f"{format_id(path)}={item!r} refers to itself.")
        elif isinstance(item, str) and item.startswith("$"):
            try:
                ast.parse(ReferenceResolver.id_matcher.sub("_", item[1:]).strip())
            except SyntaxError as error:
                problems.append(f"{format_id(path)}={item!r} is not a valid expression ({error.msg}).")
    return problems


def _format_unknown_id(name: str, valid_ids: Collection[str], step_configs: Mapping[str, Config]) -> str:
    if steps := [step for step, config in step_configs.items() if name in config]:
        return f"{name} is not an option of this step. Only {' and '.join(steps)} can use it."
    if name in Plan.model_fields and "start_from" in valid_ids:
        return f"{name} is not a valid option. Did you mean plan::{name}?"
    return format_unknown_option(name, valid_ids)


def _supports_int8(defaults: Config, step_configs: Mapping[str, Config]) -> bool:
    is_calibration = defaults.get("evseg", {}).get("step") == "calibrate"
    return "backend" in (step_configs.get("inference", {}) if is_calibration else defaults)


def validate_options(config: Config, defaults: Config, step_configs: Mapping[str, Config]) -> tuple[Config, list[str]]:
    """Return ``config`` with each option converted to its type, and a message for each invalid option.

    Args:
        config: the merged config, with overlays and command-line options.
        defaults: the config file that it is based on.
        step_configs: the bundle's configs by step, to say where a misplaced option belongs.
    """
    changed = {key: value for key, value in config.items() if key != "_meta_" and value != defaults.get(key, ...)}
    config = config | _parse_literals(changed)
    has_fixed_plan = isinstance(config["plan"], dict) and not ConfigComponent.is_instantiable(config["plan"])
    valid_ids = {*defaults, *find_references(config), *_ALWAYS_ACCEPTED, *["instances"] * has_fixed_plan}
    problems = [_format_unknown_id(key, defaults, step_configs) for key in config if key not in valid_ids]
    problems += _validate_scalars(config)
    if config.get("precision") == "int8" and not _supports_int8(defaults, step_configs):
        problems.append("precision=int8 applies only to calibrate, evaluate and predict of a segmentation model.")
    if config.get("precision") == "int8" and config.get("novelty_network") == "@network":
        problems.append("novelty_network=@network runs in float32, although precision=int8. Use @backend.")
    for key in changed:
        problems += find_component_problems(key, config[key])
        if key not in PATH_OPTIONS:
            problems += _find_value_problems(key, config, defaults)
    if has_fixed_plan:
        try:
            config["plan"] = parse_plan(config["plan"]).model_dump()
            if "instances" in changed and config["instances"] is (not config["plan"]["instances"]):
                problems.append(
                    f"instances={config['instances']} contradicts this bundle's fixed plan. "
                    "Train the segmentation bundle with that option."
                )
        except UserError as error:
            problems += error.problems
    return config, problems
