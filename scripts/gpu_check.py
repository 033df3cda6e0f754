"""Runs the CUDA tests, the benchmark, and short GlaS and ACDC trainings with the GPU preset, and prints a table."""

from __future__ import annotations

import argparse
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from evseg.utils.files import read_json

_ROOT = Path(__file__).resolve().parents[1]

Command = Sequence[str | Path]


def run_commands(commands: Sequence[Command], log_path: Path) -> bool:
    """Run each command as the arguments of this interpreter, and return whether all succeeded."""
    with log_path.open("w") as log:
        return all(
            subprocess.run([sys.executable, *command], stdout=log, stderr=log, check=False).returncode == 0
            for command in commands
        )


def format_results(path: Path, keys: Sequence[str]) -> str:
    results = read_json(path) if keys else {}
    return ", ".join(f"{key} {results[key]:.3f}" for key in keys) or "passed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("glas", type=Path, help="the GlaS directory")
    parser.add_argument("acdc", type=Path, help="the ACDC directory")
    parser.add_argument("output_directory", type=Path, help="a new directory for the logs, models and scores")
    parser.add_argument("--epochs", default="4", help="of each training; the preset has 100 (default: 4)")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("no CUDA device is available")
    output_directory = arguments.output_directory
    output_directory.mkdir(parents=True)

    speed_path = output_directory / "speed.json"
    jobs: dict[str, tuple[list[Command], Path, list[str]]] = {
        "tests": ([["-m", "pytest", "-q", _ROOT / "tests/integration/test_cuda.py"]], output_directory, []),
        "benchmark": (
            [[_ROOT / "scripts/benchmark.py", "--quick", "--json", speed_path]],
            speed_path,
            ["train_vs_fast_training", "train_vs_stock", "inference_vs_stock"],
        ),
    }
    glas_options = ["--instances", "true", "--split::by_patient", "false"]  # the official split shares patients
    for name, dataset_directory in (("glas", arguments.glas), ("acdc", arguments.acdc)):
        model_directory = output_directory / name
        scores_directory = output_directory / f"{name}_scores"
        options = ["--preset", "gpu", "--epochs", arguments.epochs, *(glas_options if name == "glas" else ())]
        commands: list[Command] = [
            ["-m", "evseg", "train", dataset_directory, "-o", model_directory, *options],
            ["-m", "evseg", "evaluate", dataset_directory, "-m", model_directory, "-o", scores_directory],
        ]
        jobs[name] = (commands, scores_directory / "metrics.json", ["dice", "ece"])

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n\n| Job | Seconds | Result |\n|---|---|---|")
    has_failure = False
    for name, (commands, results_path, keys) in jobs.items():
        start_time = time.perf_counter()
        log_path = output_directory / f"{name}.log"
        is_successful = run_commands(commands, log_path)
        has_failure |= not is_successful
        result = format_results(results_path, keys) if is_successful else f"failed: see {log_path}"
        print(f"| {name} | {time.perf_counter() - start_time:.0f} | {result} |", flush=True)
    sys.exit(has_failure)


if __name__ == "__main__":
    main()
