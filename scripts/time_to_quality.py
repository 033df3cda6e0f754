"""Measures the training time until the GlaS bundle's network reaches a validation IoU, in evseg and in plain MONAI.

Both sides have the same cases, network, pretrained encoder and plan. Loading the data is timed, and scoring is not.
"""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Iterable
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import baselines
import torch
from ignite.engine import Events
from monai.bundle import ConfigParser
from monai.networks import eval_mode
from monai.utils import set_determinism
from torch import Tensor, nn

from evseg.transforms.preprocessing import resize
from evseg.utils.device import resolve_device
from evseg.utils.files import read_json
from evseg.utils.resources import SHIPPED_MODEL

TARGET_IOU = 0.8
_BASELINE_LEARNING_RATES = (3e-4, 1e-4, 1e-3)
_SEED_COUNT = 3
_STEPS_PER_SCORE = 10
_MAX_STEP_COUNT = 600


def _create_parser(dataset_directory: Path, seed: int) -> ConfigParser:
    parser = ConfigParser(read_json(SHIPPED_MODEL / "configs/train.json"))
    handlers = [item for item in parser["train::handlers"] if item["_target_"] in baselines.TIMED_HANDLERS]
    split = {"split::seed": 0, "split::validation": 0.25, "split::review": 0}
    parser.update({"dataset_dir": dataset_directory, "seed": seed, "train::handlers": handlers, **split})
    return parser


@torch.no_grad()
def _compute_iou(network: nn.Module, batches: Iterable[dict[str, Tensor]]) -> float:
    scores = []
    device = next(network.parameters()).device
    with eval_mode(network):
        for batch in batches:
            label = batch["label"].to(device).bool()
            logits = resize(network(batch["image"].to(device)), tuple(label.shape[2:]))
            prediction = logits[:, 1:2] > logits[:, :1]
            scores.append(float((prediction & label).sum() / (prediction | label).sum()))
    return statistics.mean(scores)


def _train_to_target(trainer: Any, batches: list[dict[str, Tensor]], start_time: float, timeout: float) -> float:
    scoring_seconds = 0.0
    result = math.inf

    @trainer.on(Events.ITERATION_COMPLETED(every=_STEPS_PER_SCORE))
    def score_network() -> None:
        nonlocal scoring_seconds, result
        end_time = time.perf_counter()
        seconds = end_time - start_time - scoring_seconds
        if _compute_iou(trainer.network, batches) >= TARGET_IOU:
            result = seconds
        if result < math.inf or seconds > timeout or trainer.state.iteration >= _MAX_STEP_COUNT:
            trainer.terminate()
        scoring_seconds += time.perf_counter() - end_time

    trainer.run()
    return result


def time_evseg(dataset_directory: Path, seed: int) -> float:
    """Return the seconds until ``TARGET_IOU`` with the bundle's defaults, or infinity if it is not reached."""
    torch.manual_seed(seed)
    start_time = time.perf_counter()
    parser = _create_parser(dataset_directory, seed)
    trainer = parser.get_parsed_content("train::trainer")
    return _train_to_target(trainer, list(parser.get_parsed_content("validate::dataloader")), start_time, math.inf)


def time_baseline(dataset_directory: Path, seed: int, learning_rate: float, timeout: float = math.inf) -> float:
    """Return the seconds until ``TARGET_IOU``, or infinity if it is not reached within ``timeout`` seconds."""
    parser = _create_parser(dataset_directory, seed)
    split, plan = parser.get_parsed_content("split"), parser["plan"]
    batches = baselines.load_validation_batches(dataset_directory, [case.name for case in split.validation], plan)
    set_determinism(seed)
    start_time = time.perf_counter()
    trainer = baselines.create_trainer(
        dataset_directory,
        [case.name for case in split.train],
        plan,
        baselines.create_pretrained_network(),
        resolve_device(),
        step_count=_MAX_STEP_COUNT,
        learning_rate=learning_rate,
    )
    return _train_to_target(trainer, batches, start_time, timeout)


def compare_training_times(
    dataset_directory: Path, evseg_executor: Executor, baseline_executor: Executor
) -> dict[str, list[float]]:
    """Tune the baseline's learning rate on the first seed, and return each side's seconds for every seed."""
    tuning_seconds: dict[float, float] = {}
    for rate in _BASELINE_LEARNING_RATES:
        timeout = min(tuning_seconds.values(), default=math.inf)
        tuning_seconds[rate] = baseline_executor.submit(time_baseline, dataset_directory, 0, rate, timeout).result()
    rate = min(tuning_seconds, key=tuning_seconds.__getitem__)
    print(f"The baseline's seconds by learning rate: {tuning_seconds}", flush=True)
    evseg_seconds = []
    baseline_seconds = [tuning_seconds[rate]]
    for seed in range(_SEED_COUNT):
        evseg_seconds.append(evseg_executor.submit(time_evseg, dataset_directory, seed).result())
        if seed:
            baseline_seconds.append(baseline_executor.submit(time_baseline, dataset_directory, seed, rate).result())
    print(f"Seconds to an IoU of {TARGET_IOU}: evseg {evseg_seconds}, baseline {baseline_seconds}", flush=True)
    return {"quality": evseg_seconds, "quality stock": baseline_seconds}
