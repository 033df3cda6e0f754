"""The ``evseg`` command, a front end to the bundles' configs. It imports torch only when it runs a step."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from evseg import __version__
from evseg.utils.errors import UserError, format_user_error
from evseg.utils.resources import (
    BUNDLES_DIRECTORY,
    SHIPPED_MODEL,
    find_overlay,
    format_overlay_names,
    list_bundle_names,
)

_EPILOG = "docs/options.md lists further options, such as --precision float32 and --plan::scale 0.5."
_OPTION_HELP = {
    "device": "cpu, cuda or cuda:N (default: a GPU if available)",
    "epochs": "number of epochs; every schedule scales with it",
    "preset": "cpu, small_gpu or gpu: the size of the network, patch, batch and run (default: by the device)",
    "seed": "seed of the split, the weights and the augmentation",
    "folds": "cross-validate by patient with this many folds, and distil their models into one",
    "fold": "with --folds, train only this fold's model, as a separate job; the first is 0",
    "ensemble": "average the models of a training with --folds, instead of running the distilled one",
    "kl_weight": "the fixed, final or initial KL weight, depending on the method",
    "pixel_size": "pixel size of 2D images in micrometres, if it differs from the training data's",
    "review_level": "fraction of the incorrect pixels that the review region must contain (default: 0.8)",
    "flips": "test-time augmentation; only for models that were trained with flips",
    "overwrite": "replace a finished model, or modified outputs of evseg, in the output directory",
    "dry_run": "check the data, print the cases, classes, split and plan, and write a contact sheet; do not train",
    "masks": "binary, instances or classes, if the mask values are ambiguous",
    "instances": "learn to separate touching objects; prediction then numbers, counts and lists them",
    "ignore_value": "a mask value that counts in no loss and no metric",
    "image_pattern": "the images under DATA, such as 'img/*.png'",
    "label_pattern": "their masks, such as 'truth/*_gt.png'; files pair where each * matches the same text",
    "roi_pattern": "their region-of-interest masks; pixels outside count in no loss and no metric",
    "skip_unpaired": "omit images without a mask, and masks without an image",
    "patient_column": "the CSV heading of the patient ids, or none",
    "segments": "the classes to read from GeoJSON, .seg.nrrd, SEG or RTSTRUCT, outermost first: 'lung,tumour'",
    "reviewed": "an output directory of predict, whose corrections and accepted cases are added to DATA",
    "start_from": "a trained bundle to fine-tune; for a review, with that bundle's plan and recipe",
    "count": "number of images to select (default: 20)",
    "skip_trained": "omit the cases that the model was trained on and cannot predict out of fold",
    "tensorboard": "log to OUTPUT_DIR/tensorboard",
    "tracking": "mlflow, to log to OUTPUT_DIR/mlruns.db",
}
_LAYOUT_OPTIONS = ("image_pattern", "label_pattern", "roi_pattern", "skip_unpaired", "patient_column")
_MASK_OPTIONS = ("masks", "ignore_value", "segments", "reviewed")
_FLAGS = ("dry_run", "ensemble", "flips", "instances", "skip_trained", "skip_unpaired", "overwrite", "tensorboard")
_TEXT_OPTION_SUFFIXES = ("_dir", "_root", "start_from", "pretrained", "reviewed")
_LABELED_DATA_HELP = (
    "labelled cases: a directory with images/ and labels/, a CSV, a reviewed output of predict, or another layout"
)


def _add_command(
    commands: Any, name: str, description: str, data_help: str, output_directory: str, options: Sequence[str] = ()
) -> argparse.ArgumentParser:
    command = commands.add_parser(name, help=description, description=description, epilog=_EPILOG, allow_abbrev=False)
    command.add_argument("dataset_dir", type=Path, metavar="DATA", help=data_help)
    command.add_argument("-o", "--output_dir", type=Path, default=Path(output_directory), help="(default: %(default)s)")
    if name in ("train", "experiment"):
        overlay_help = f"a YAML file, or {format_overlay_names('recipes')}"
        command.add_argument("--overlay", action="append", default=[], help=overlay_help)
    else:
        model_help = "a trained bundle's directory (default: the shipped gland model)"
        comparison_help = "; repeat it to compare models with the first" if name == "evaluate" else ""
        command.add_argument("-m", "--model", type=Path, action="append", help=model_help + comparison_help)
    layout_options = _LAYOUT_OPTIONS[:1] if name in ("predict", "select") else _LAYOUT_OPTIONS + _MASK_OPTIONS
    for option in ("device", *options, *(() if name == "experiment" else layout_options)):
        flag_arguments: Any = {"nargs": "?", "const": "true"} if option in _FLAGS else {}
        command.add_argument(f"--{option}", default=argparse.SUPPRESS, help=_OPTION_HELP[option], **flag_arguments)
    return command


def create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("evseg", description="Segmentation with per-pixel uncertainty. For research use.")
    parser.add_argument("--version", action="version", version=f"evseg {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    train_parser = _add_command(
        commands,
        "train",
        "Train and calibrate a model; run it again to resume.",
        _LABELED_DATA_HELP,
        "runs/model",
        (
            "dry_run",
            "instances",
            "preset",
            "start_from",
            "epochs",
            "seed",
            "folds",
            "fold",
            "kl_weight",
            "review_level",
            "overwrite",
            "tensorboard",
            "tracking",
        ),
    )
    train_parser.add_argument("--bundle", choices=list_bundle_names(), help="(default: segmentation)")
    train_parser.add_argument("--method", help=f"{format_overlay_names('methods')} (default: mpc)")
    train_parser.add_argument("--benchmark", help=f"a classification benchmark: {format_overlay_names('datasets')}")
    _add_command(
        commands,
        "evaluate",
        "Score a model on cases that it has not used.",
        _LABELED_DATA_HELP,
        "scores",
        ("pixel_size", "flips", "ensemble", "overwrite", "tensorboard", "tracking"),
    )
    _add_command(
        commands,
        "predict",
        "Write masks, uncertainty maps and a report.",
        "an image, or a directory of images, volumes, slides or DICOM series",
        "maps",
        ("pixel_size", "flips", "ensemble", "overwrite"),
    )
    _add_command(
        commands,
        "calibrate",
        "Refit a model's calibration for a new site, as a new bundle.",
        _LABELED_DATA_HELP,
        "runs/calibrated",
        ("pixel_size", "flips", "review_level", "overwrite"),
    )
    _add_command(
        commands,
        "select",
        "Rank unlabelled images by what labelling them would teach the model.",
        "a directory of images, volumes or DICOM series",
        "selection",
        ("count", "pixel_size", "flips", "ensemble", "overwrite"),
    )
    _add_command(
        commands,
        "audit",
        "Rank labelled cases by how likely their mask is wrong, and write a report.",
        _LABELED_DATA_HELP,
        "audit",
        ("skip_trained", "pixel_size", "flips", "overwrite"),
    )
    experiment = _add_command(
        commands,
        "experiment",
        "Run an experiment over several seeds, and tabulate the results.",
        "a directory with a subdirectory for each dataset, such as mnist, cifar10, svhn and glas",
        "runs/experiments",
    )
    experiment.add_argument("name", metavar="NAME", help=f"a YAML file, or {format_overlay_names('experiments')}")
    experiment.add_argument("--budget", type=float, default=1.0, help="factor on each run's length")
    experiment.add_argument("--seeds", type=int, help="number of seeds (default: the experiment's)")
    experiment.add_argument("--datasets", nargs="+", help="a subset of the experiment's data sets")
    return parser


def _parse_value(option: str, text: str) -> Any:
    """Parse numbers, lists and mappings as YAML. Paths and names stay text."""
    if option.endswith(_TEXT_OPTION_SUFFIXES) or not text.startswith(tuple("[{-.0123456789")):
        return text
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise UserError(f"{option}={text!r} is not a valid number, list or mapping.") from error


def parse_extra_options(arguments: Sequence[str]) -> dict[str, Any]:
    """Parse the ``--name value`` pairs that argparse does not know."""
    tokens = [token for text in arguments for token in (text.split("=", 1) if text.startswith("--") else [text])]
    names, values = tokens[::2], tokens[1::2]
    if len(names) != len(values) or not all(name.startswith("--") for name in names):
        raise UserError(f"Cannot parse the arguments {' '.join(tokens)!r}. Write each option as --name value.")
    return {name[2:]: _parse_value(name[2:], text) for name, text in zip(names, values, strict=True)}


def _is_review_training(options: dict[str, Any]) -> bool:
    """A few reviewed cases would give another plan, and perhaps other classes, than the model's own."""
    from evseg.data.reviews import is_review_directory

    return "reviewed" in options or is_review_directory(options["dataset_dir"])


def _disable_stored_folds(bundle_root: Path) -> dict[str, str]:
    """Only a review's corrections could be held out, and they are too few and too atypical to calibrate a model."""
    from evseg.utils.files import read_json

    path = bundle_root / "configs/train.json"
    config = read_json(path) if path.is_file() else {}
    # MONAI drops an option whose value is None.
    return {option: "null" for option in ("folds", "fold") if config.get(option) is not None}


def _run_command(options: dict[str, Any]) -> None:
    command = options.pop("command")
    overlays = [find_overlay("recipes", name) for name in options.pop("overlay", ())]
    if command == "experiment":
        from evseg.experiments import run_experiment

        run_experiment(find_overlay("experiments", options.pop("name")), overlays=overlays, **options)
        return
    if command == "train":
        named_overlays = {"datasets": options.pop("benchmark"), "methods": options.pop("method")}
        default_bundle = "classification" if named_overlays["datasets"] else "segmentation"
        bundle_name = options.pop("bundle")
        bundle_root = BUNDLES_DIRECTORY / (bundle_name or default_bundle)
        if not bundle_name and "start_from" in options and _is_review_training(options):
            bundle_root = Path(options["start_from"]).expanduser()
            options = _disable_stored_folds(bundle_root) | options
        overlays[:0] = [find_overlay(category, name) for category, name in named_overlays.items() if name]
    else:
        bundle_root, *other_roots = options.pop("model") or [SHIPPED_MODEL]
        if other_roots:
            if command != "evaluate":
                raise UserError(f"--model is given {1 + len(other_roots)} times, but {command} takes one model.")
            from evseg.bundle.comparison import compare_models

            compare_models([bundle_root, *other_roots], options)
            return
    from evseg.bundle.external_import import calibrate_external_bundle, is_external_bundle
    from evseg.bundle.runner import run_step

    if is_external_bundle(bundle_root):
        if command != "calibrate":
            raise UserError(f"{bundle_root}: was not trained by evseg. Run evseg calibrate on it, and use its output.")
        calibrate_external_bundle(bundle_root, **options)
        return
    run_step(bundle_root, "inference" if command == "predict" else command, overlays, options)


def main(arguments: Sequence[str] | None = None) -> int:
    known, extra = create_parser().parse_known_args(arguments)
    try:
        _run_command(vars(known) | parse_extra_options(extra))
    except (Exception, KeyboardInterrupt) as error:
        if (message := format_user_error(error)) is None:
            raise
        print(message, file=sys.stderr)
        return 1
    return 0
