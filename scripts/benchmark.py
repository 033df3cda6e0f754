"""Measures evseg's speedup over plain MONAI, with the same network, patch size and batch size.

evseg and the baselines run alternately, in separate processes. Each speedup is a ratio of medians over the
repetitions. Imports and one warm-up repetition are not timed.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import logging
import multiprocessing
import shutil
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import baselines
import torch
from monai.bundle import ConfigParser
from PIL import Image
from time_to_quality import compare_training_times

from evseg.bundle.load import WEIGHTS_PATH
from evseg.bundle.process import configure_cli_process
from evseg.bundle.runner import run_step
from evseg.control import PairedController
from evseg.data.synthetic import write_glands
from evseg.metrics import CalibrationError, ErrorRanking, MetricInput, MetricValues, Overlap
from evseg.networks import EvidentialHead
from evseg.utils.device import resolve_device, supports_bfloat16
from evseg.utils.files import read_json, write_json
from evseg.utils.resources import SHIPPED_MODEL, find_overlay

TRAIN_CONFIG_PATH = SHIPPED_MODEL / "configs/train.json"
TRAIN_CONFIG = read_json(TRAIN_CONFIG_PATH)
DEFAULT_STEP_COUNT = TRAIN_CONFIG["epochs"] * TRAIN_CONFIG["steps_per_epoch"]
STEPS_PER_POLICY_UPDATE = DEFAULT_STEP_COUNT // PairedController(classes=2).decisions

IMAGE_WIDTH = 775
IMAGE_HEIGHT = 522
TRAINING_CASE_COUNT = 24
VALIDATION_CASE_COUNT = 9
METRIC_CASE_COUNT = 20
DROPOUT_PASS_COUNT = 20
MEMBER_COUNT = 5

COMPARISONS = {
    "time_to_quality_vs_stock": ("quality", "quality stock"),
    "train_vs_stock": ("train mpc", "train stock"),
    "train_vs_stock_float32": ("train mpc float32", "train stock"),
    "train_vs_fast_training": ("train mpc", "train stock fast"),
    "train_vs_tuned_softmax": ("train mpc", "train softmax"),
    "metrics_vs_torchmetrics": ("metrics", "metrics stock"),
    "inference_vs_stock": ("inference", "inference stock"),
    "inference_int8_vs_stock": ("inference int8", "inference stock"),
    "inference_vs_ensemble": ("inference", "inference stock ensemble"),
    "inference_vs_mc_dropout": ("inference", "inference stock dropout"),
}
"""For each speedup, the names of evseg's job and of the baseline's job."""

_policy_update_seconds: list[float] = []


def measure_seconds(function: Callable[..., Any], *arguments: Any, synchronize: bool = True) -> float:
    start_time = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        function(*arguments)
    if synchronize and torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start_time


@cache
def _create_trainer(scratch_directory: Path, method: str, precision: str, step_count: int) -> Any:
    dataset_directory = scratch_directory / "glas"
    encoder_path = str(scratch_directory / "encoder.pt")
    device = resolve_device()
    if method in ("stock", "fast"):
        names = [f"train_{number + 1}" for number in range(TRAINING_CASE_COUNT)]
        network = baselines.create_pretrained_network(encoder_path, frozen_layers=None)
        options: dict[str, Any] = {"step_count": step_count, "use_fast_training": method == "fast"}
        return baselines.create_trainer(dataset_directory, names, TRAIN_CONFIG["plan"], network, device, **options)
    parser = ConfigParser(ConfigParser.load_config_files([TRAIN_CONFIG_PATH, find_overlay("methods", method)]))
    handlers = [item for item in parser["train::handlers"] if item["_target_"] in baselines.TIMED_HANDLERS]
    parser.update(
        {
            "dataset_dir": dataset_directory,
            "device": device,
            "precision": precision,
            "epochs": 1,
            "steps_per_epoch": step_count,
            "pretrained": encoder_path,
            "split::validation": VALIDATION_CASE_COUNT / TRAINING_CASE_COUNT,
            "split::review": 0,
            "train::handlers": handlers,
        }
    )
    if method == "mpc":
        parser["controller::decisions"] = 1
    trainer = parser.get_parsed_content("train::trainer")
    controller = parser.get_parsed_content("controller")
    update_policy = controller.update_policy

    def time_policy_update(*arguments: Any) -> None:
        _policy_update_seconds.append(measure_seconds(update_policy, *arguments, synchronize=False))

    controller.update_policy = time_policy_update
    return trainer


def get_amortized_policy_seconds() -> float:
    """Return the duration of the last repetition's policy update, per step of a default run."""
    return sum(_policy_update_seconds) / STEPS_PER_POLICY_UPDATE


def time_training(scratch_directory: Path, method: str, precision: str, step_count: int) -> float:
    """Return the seconds per step, with the policy update amortized as in a default run."""
    trainer = _create_trainer(scratch_directory, method, precision, step_count)
    trainer.state.epoch = 0
    trainer.state.iteration = 0
    _policy_update_seconds.clear()
    total_seconds = measure_seconds(trainer.run)
    return (total_seconds - sum(_policy_update_seconds)) / step_count + get_amortized_policy_seconds()


@cache
def _generate_metric_cases() -> list[tuple[torch.Tensor, torch.Tensor]]:
    torch.manual_seed(0)
    case_logits = 3 * torch.randn(METRIC_CASE_COUNT, 1, 2, IMAGE_HEIGHT, IMAGE_WIDTH)
    return [(logits, (logits + torch.randn_like(logits)).argmax(1, keepdim=True)) for logits in case_logits]


def _compute_metrics(cases: list[tuple[torch.Tensor, torch.Tensor]]) -> list[MetricValues]:
    metrics = [CalibrationError(), ErrorRanking(), Overlap()]
    for logits, label in cases:
        inputs = MetricInput(EvidentialHead()(logits), label)
        for metric in metrics:
            metric.update(inputs)
    return [metric.compute() for metric in metrics]


def time_metrics(use_baseline: bool) -> float:
    return measure_seconds(baselines.compute_metrics if use_baseline else _compute_metrics, _generate_metric_cases())


def _measure_seconds_per_image(export: Callable[[Path, Path], Any], input_directory: Path) -> float:
    """The duration includes the construction of the network."""
    output_directory = Path(tempfile.mkdtemp(dir=input_directory.parent))
    return measure_seconds(export, input_directory, output_directory) / len(list(input_directory.iterdir()))


def time_export(input_directory: Path, precision: str) -> float:
    """evseg writes the baseline's four maps, the novelty map and the worklist: no instances, overlays or GeoJSON."""
    options = {"precision": precision, "flips": False, "separate": "$None", "handlers::0::formats": ["maps"]}
    if precision == "int8":
        options["device"] = "cpu"

    def export_maps(dataset_dir: Path, output_dir: Path) -> None:
        run_step(SHIPPED_MODEL, "inference", (), options | {"dataset_dir": dataset_dir, "output_dir": output_dir})

    return _measure_seconds_per_image(export_maps, input_directory)


def time_baseline_export(input_directory: Path, pass_count: int = 1, member_count: int = 1) -> float:
    export_maps = partial(
        baselines.export_maps,
        weights_path=SHIPPED_MODEL / WEIGHTS_PATH,
        plan=TRAIN_CONFIG["plan"],
        device=resolve_device(),
        pass_count=pass_count,
        member_count=member_count,
    )
    return _measure_seconds_per_image(export_maps, input_directory)


def _initialize_worker(is_evseg: bool) -> None:
    multiprocessing.set_start_method(multiprocessing.get_all_start_methods()[0], force=True)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    if is_evseg:
        configure_cli_process()


def _write_inputs(scratch_directory: Path, image_count: int) -> None:
    dataset_directory = write_glands(scratch_directory / "glas", train=TRAINING_CASE_COUNT, test=2, shape=(174, 258))
    for path in dataset_directory.glob("*.bmp"):
        resampling = Image.Resampling.NEAREST if "anno" in path.name else None
        Image.open(path).resize((IMAGE_WIDTH, IMAGE_HEIGHT), resampling).save(path)
    for directory_name, file_count in (("images", image_count), ("dropout_images", image_count // 10)):
        directory = scratch_directory / directory_name
        directory.mkdir()
        for index in range(file_count):
            shutil.copy(dataset_directory / f"train_{index % TRAINING_CASE_COUNT + 1}.bmp", directory / f"{index}.bmp")
    weights = torch.load(SHIPPED_MODEL / WEIGHTS_PATH, weights_only=True)
    encoder_weights = {key.removeprefix("encoder."): value for key, value in weights.items()}
    torch.save(encoder_weights, scratch_directory / "encoder.pt")


def run_jobs(repetition_count: int, step_count: int, image_count: int, glas_directory: Path | None) -> dict[str, float]:
    """Return each job's median duration in seconds. Jobs whose name contains ``stock`` are baselines."""
    with tempfile.TemporaryDirectory() as temporary_path, contextlib.ExitStack() as stack:
        scratch_directory = Path(temporary_path)
        _write_inputs(scratch_directory, image_count)
        context = multiprocessing.get_context("spawn")
        baseline_executor = stack.enter_context(ProcessPoolExecutor(1, context, _initialize_worker, (False,)))
        evseg_executor = stack.enter_context(ProcessPoolExecutor(1, context, _initialize_worker, (True,)))
        jobs: dict[str, tuple[Any, ...]] = {
            "train mpc": (time_training, scratch_directory, "mpc", "auto", step_count),
            "controller": (get_amortized_policy_seconds,),
            "train stock": (time_training, scratch_directory, "stock", "auto", step_count // 2),
            "train softmax": (time_training, scratch_directory, "softmax", "auto", step_count),
            "train mpc float32": (time_training, scratch_directory, "mpc", "float32", step_count),
            "metrics": (time_metrics, False),
            "metrics stock": (time_metrics, True),
            "inference": (time_export, scratch_directory / "images", "float32"),
            "inference int8": (time_export, scratch_directory / "images", "int8"),
            "inference stock": (time_baseline_export, scratch_directory / "images"),
            "inference stock ensemble": (time_baseline_export, scratch_directory / "images", 1, MEMBER_COUNT),
            "inference stock dropout": (time_baseline_export, scratch_directory / "dropout_images", DROPOUT_PASS_COUNT),
        }
        if resolve_device().type == "cuda":
            jobs["train stock fast"] = (time_training, scratch_directory, "fast", "auto", step_count // 2)
        durations: dict[str, list[float]] = {name: [] for name in jobs}
        for _ in range(1 + repetition_count):
            for name, job in jobs.items():
                executor = baseline_executor if "stock" in name else evseg_executor
                durations[name].append(executor.submit(*job).result())
        durations = {name: values[1:] for name, values in durations.items()}
        if glas_directory is not None:
            durations |= compare_training_times(glas_directory, evseg_executor, baseline_executor)
    return {name: statistics.median(values) for name, values in durations.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="fewer, shorter repetitions: under 5 minutes on 2 cores")
    parser.add_argument("--glas", type=Path, help="the GlaS directory; adds time_to_quality_vs_stock, in 10 minutes")
    parser.add_argument("--json", type=Path, help="write the speedups and durations to this file")
    arguments = parser.parse_args()
    device = resolve_device()
    repetition_count, step_count, image_count = (3, 12, 30) if arguments.quick else (7, 48, 80)
    if device.type == "cuda":
        step_count = STEPS_PER_POLICY_UPDATE
    seconds = run_jobs(repetition_count, step_count, image_count, arguments.glas)

    machine = {"device": str(device), "threads": torch.get_num_threads(), "bfloat16": supports_bfloat16(device)}
    controller_overhead = seconds["controller"] / (seconds["train mpc"] - seconds["controller"])
    print(machine)
    print(f"Controller overhead per step: {controller_overhead:.1%}")
    speedups = {}
    for name, (evseg_job, baseline_job) in COMPARISONS.items():
        if baseline_job in seconds:
            speedups[name] = seconds[baseline_job] / seconds[evseg_job]
            durations = f"{1000 * seconds[evseg_job]:.1f} ms against {1000 * seconds[baseline_job]:.1f} ms"
            print(f"{name:26}{speedups[name]:6.2f}x   {durations}")
    if arguments.json:
        details = {"controller_overhead": controller_overhead, "seconds": seconds, "machine": machine}
        write_json(arguments.json, speedups | details)


if __name__ == "__main__":
    main()
