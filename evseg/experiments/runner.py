"""Trains and evaluates each run of an experiment, and reuses the runs that are already complete."""

from __future__ import annotations

import gc
import hashlib
import json
import warnings
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from monai.bundle import ConfigParser

from evseg.bundle.load import WEIGHTS_PATH
from evseg.bundle.runner import run_step
from evseg.data.cases import list_files
from evseg.experiments.tables import ResultRow, RunResult, create_table_directory, write_page, write_results
from evseg.utils import distributed
from evseg.utils.errors import UserError, check_choice
from evseg.utils.files import read_json, write_json
from evseg.utils.logging import logger
from evseg.utils.output_directory import OutputDirectory
from evseg.utils.output_record import compute_checksum
from evseg.utils.resources import BUNDLES_DIRECTORY, find_overlay, list_bundle_names

_DIGEST_LENGTH = 8
_DEFAULT_SEED_COUNT = 3
_INPUTS_NAME = "inputs.json"


def _describe_inputs(run_directory: Path, data_directories: Sequence[Path | None]) -> dict[str, Any]:
    """Identify a run's weights, and the content of its data."""
    digest = hashlib.sha256()
    for directory in filter(None, data_directories):
        for path in list_files(directory) if directory.is_dir() else ():
            digest.update(ascii((path.parts[len(directory.parts) :], compute_checksum(path))).encode())
    return {"weights": compute_checksum(run_directory / WEIGHTS_PATH), "data": digest.hexdigest()}


def _is_current(result_path: Path, run_directory: Path, data_directories: Sequence[Path | None]) -> bool:
    """Return whether ``result_path`` exists, and was written for these weights and data."""
    inputs_path = result_path.with_name(_INPUTS_NAME)
    if not (result_path.exists() and inputs_path.exists() and (run_directory / WEIGHTS_PATH).exists()):
        return False
    return read_json(inputs_path) == _describe_inputs(run_directory, data_directories)


def _write_inputs(result_path: Path, run_directory: Path, data_directories: Sequence[Path | None]) -> None:
    path = result_path.with_name(_INPUTS_NAME)
    with OutputDirectory(path.parent, "experiment", [_INPUTS_NAME]).use():
        distributed.run_on_rank_zero(lambda: write_json(path, _describe_inputs(run_directory, data_directories)))


def _select_bundle(dataset: str, method: str, bundle: str | None) -> tuple[Path, list[Path]]:
    """Return the root of the bundle that trains ``method`` on ``dataset``, and the overlays that configure it."""
    method_overlay = find_overlay("methods", method)
    if bundle or dataset == "glas":
        return BUNDLES_DIRECTORY / (bundle or "glas_segmentation"), [method_overlay]
    return BUNDLES_DIRECTORY / "classification", [find_overlay("datasets", dataset), method_overlay]


def _train_run(
    bundle_root: Path,
    overlays: Sequence[Path],
    *,
    options: Mapping[str, Any],
    machine_options: Mapping[str, Any],
    budget: float,
    shortens_epochs: bool,
    directory_prefix: Path,
) -> Path:
    """Train a model unless it exists, and return its directory.

    The directory's name ends with a hash of the config, so experiments share identical runs. ``machine_options``
    (paths, the device and ``overwrite``) are not hashed. ``budget`` multiplies the steps per epoch if
    ``shortens_epochs`` and the config sets them, and otherwise the epochs.
    """
    parser = ConfigParser(ConfigParser.load_config_files([bundle_root / "configs/train.json", *overlays]))
    parser.update(dict(options))
    length_key = "steps_per_epoch" if shortens_epochs and parser["steps_per_epoch"] else "epochs"
    length = max(1, round(budget * float(parser.get_parsed_content(length_key))))
    parser[length_key] = length
    config_text = json.dumps(parser.get(), sort_keys=True, default=str)
    digest = hashlib.sha256(config_text.encode()).hexdigest()[:_DIGEST_LENGTH]
    run_directory = directory_prefix.with_name(f"{directory_prefix.name}-{digest}")
    inputs = (run_directory / "history.csv", run_directory, [machine_options["dataset_dir"]])
    if not _is_current(*inputs):  # training keeps a finished model of the same cases, and refuses any other
        train_options = {**options, **machine_options, length_key: length, "output_dir": run_directory}
        run_step(bundle_root, "train", overlays, train_options)
        _write_inputs(*inputs)
    return run_directory


def _evaluate_run(run_directory: Path, ood_directory: Path | None, machine_options: Mapping[str, Any]) -> RunResult:
    """Evaluate a model unless it has metrics for these weights and data, and load them."""
    output_directory = run_directory / ("scores" if ood_directory is None else f"scores-{ood_directory.name}")
    metrics_path = output_directory / "metrics.json"
    inputs = (metrics_path, run_directory, [machine_options["dataset_dir"], ood_directory])
    if not _is_current(*inputs):
        options = {**machine_options, "output_dir": output_directory}
        if ood_directory is not None:
            options["ood_dir"] = ood_directory
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "parsing config_file")
            run_step(run_directory, "evaluate", (), options)
        _write_inputs(*inputs)
    steps_per_epoch = read_json(run_directory / "configs/train.json").get("steps_per_epoch")
    return RunResult.from_files(run_directory / "history.csv", metrics_path, steps_per_epoch)


def _select_recipe_options(recipe: Mapping[str, Any], user_ids: Collection[str]) -> dict[str, Any]:
    """Return the entries of an experiment's recipe that the user's overlays and options do not replace."""
    return {key: value for key, value in recipe.items() if not {key, key.split("::")[0]} & {*user_ids}}


def _format_settings(budget: float, seed_count: int, overlays: Sequence[Path], options: Mapping[str, Any]) -> str:
    settings = [f"Budget {budget:g}", "1 seed" if seed_count == 1 else f"{seed_count} seeds"]
    settings += [f"overlay {path.stem}" for path in overlays]
    settings += [f"{key} {value}" for key, value in options.items()]
    return ", ".join(settings)


def _read_experiment(path: Path) -> dict[str, Any]:
    """Read an experiment file. A list of ``experiments`` becomes paths, and adds the union of their ``datasets``."""
    experiment = yaml.safe_load(path.read_bytes())
    if "experiments" in experiment:
        paths = [find_overlay("experiments", name) for name in experiment["experiments"]]
        datasets = {dataset for path in paths for dataset in _read_experiment(path)["datasets"]}
        return experiment | {"experiments": paths, "datasets": sorted(datasets)}
    if "bundle" in experiment:
        check_choice(f"{path}: bundle", experiment["bundle"], list_bundle_names())
    for claim in experiment.get("claims", ()):
        for reference in (claim["row"], *claim.get("above", ()), *claim.get("below", ())):
            if isinstance(reference, str):
                check_choice(f"{path}: claims", reference, experiment["rows"])
    return experiment


def run_experiment(
    experiment_path: Path,
    *,
    dataset_dir: Path,
    output_dir: Path,
    budget: float = 1.0,
    seeds: int | None = None,
    datasets: Sequence[str] | None = None,
    overlays: Sequence[Path] = (),
    device: str = "auto",
    overwrite: bool = False,
    **options: Any,
) -> None:
    """Run every row of an experiment on every dataset, and write the result table and plots.

    Args:
        experiment_path: the experiment's YAML file. docs/experiments.md describes its keys.
        dataset_dir: contains a directory for each dataset.
        output_dir: receives the table, the plots and, under ``runs/``, the trained models.
        budget: the factor by which each run's length is multiplied.
        seeds: the number of runs for each row. The default is the experiment's ``seeds``, or 3.
        datasets: a subset of the experiment's datasets. The default is all of them.
        overlays: applied to every training run.
        device: used for every run.
        overwrite: whether a modified table, or a run that was trained on other data, may be replaced.
        options: config overrides for every training run.
    """
    if not (budget > 0 and (seeds is None or seeds > 0)):
        raise UserError(f"budget and seeds must be positive; got budget={budget} and seeds={seeds}.")
    overwrite = str(overwrite).lower() == "true"
    experiment = _read_experiment(experiment_path)
    for dataset in datasets or ():
        check_choice("datasets", dataset, experiment["datasets"])
    ood_directory = dataset_dir / experiment["ood"] if "ood" in experiment else None
    stem = output_dir / experiment_path.stem
    outputs = create_table_directory(stem)
    distributed.run_on_rank_zero(lambda: outputs.check(overwrite))

    if "experiments" in experiment:
        sections = []
        for path in experiment["experiments"]:
            available = _read_experiment(path)["datasets"]
            if selected := [dataset for dataset in datasets or available if dataset in available]:
                arguments: dict[str, Any] = {"budget": budget, "seeds": seeds, "overlays": overlays, **options}
                arguments |= {"datasets": selected, "device": device, "overwrite": overwrite}
                run_experiment(path, dataset_dir=dataset_dir, output_dir=output_dir, **arguments)
                sections.append(output_dir / f"{path.stem}.md")
        with outputs.use(overwrite):
            distributed.run_on_rank_zero(lambda: write_page(stem, experiment, sections))
        return

    seeds = seeds or experiment.get("seeds", _DEFAULT_SEED_COUNT)
    recipe = experiment.get("recipe", {})
    overlay_ids = [key for path in overlays for key in ConfigParser.load_config_file(path)]
    options = _select_recipe_options(recipe, [*overlay_ids, *options]) | options
    overlays = [*(find_overlay("recipes", name) for name in experiment.get("overlays", ())), *overlays]
    rows = []
    for dataset in datasets or experiment["datasets"]:
        machine_options = {
            "dataset_dir": dataset_dir / dataset.removesuffix("_lt").removesuffix("_noisy"),
            "device": device,
            "overwrite": overwrite,
        }
        for row_name, row_config in experiment["rows"].items():
            bundle_root, row_overlays = _select_bundle(dataset, row_config["method"], experiment.get("bundle"))
            runs = []
            for seed in range(seeds):
                logger.info("== %s, %s, seed %d", dataset, row_name, seed)
                run_directory = _train_run(
                    bundle_root,
                    [*row_overlays, *overlays],
                    options={**options, **row_config.get("options", {}), "seed": seed},
                    machine_options=machine_options,
                    budget=budget,
                    shortens_epochs="steps_per_epoch" in recipe,
                    directory_prefix=output_dir / "runs" / f"{dataset}-{Path(row_config['method']).stem}-{seed}",
                )
                runs.append(_evaluate_run(run_directory, ood_directory, machine_options))
                gc.collect()  # an engine and its handlers form a reference cycle that retains the run's data
            paper_values = row_config.get("paper", {}).get(dataset, [])
            rows.append(ResultRow(dataset, row_name, runs, paper_values))

    shown_options = {key: value for key, value in options.items() if key not in ("epochs", "steps_per_epoch")}
    settings = _format_settings(budget, seeds, overlays, shown_options)
    with outputs.use(overwrite):  # until here only each run's directory is locked, so experiments can run in parallel
        distributed.run_on_rank_zero(lambda: write_results(stem, experiment, settings, rows))
