"""Evaluates MC dropout on the GlaS test images: the default recipe with softmax and dropout, and 20 passes."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from pathlib import Path

import torch
from monai.bundle import ConfigParser
from peer_scores import evaluate_probabilities
from torch import Tensor

from evseg.bundle.load import read_step_configs
from evseg.bundle.runner import run_step
from evseg.inferers import FlipSlidingWindowInferer
from evseg.transforms.preprocessing import resize
from evseg.utils.resources import SHIPPED_MODEL, find_overlay

PASS_COUNT = 20


@torch.no_grad()
def predict_test_cases(bundle_root: Path, dataset_directory: Path) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each test case's probabilities, averaged over ``PASS_COUNT`` dropout passes, and its label."""
    paths = {"bundle_root": bundle_root, "dataset_dir": dataset_directory}
    parser = ConfigParser(read_step_configs(bundle_root)["evaluate"] | paths)
    network = parser.get_parsed_content("network")
    head = parser.get_parsed_content("head")
    inferer = FlipSlidingWindowInferer()
    for batch in parser.get_parsed_content("dataloader"):
        label = batch["label"]
        logits = inferer(batch["image"].expand(PASS_COUNT, -1, -1, -1), network)
        class_logits = resize(head.select_class_logits(logits), tuple(label.shape[2:]))
        yield class_logits.softmax(1).mean(0, keepdim=True), label


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("glas", type=Path, help="the GlaS directory")
    parser.add_argument("output", type=Path, help="the output directory of the trained bundle")
    arguments = parser.parse_args()
    options = {
        "dataset_dir": arguments.glas,
        "output_dir": arguments.output,
        "network_def::_target_": "baselines.create_dropout_network",
    }
    run_step(SHIPPED_MODEL, "train", [find_overlay("methods", "softmax")], options)
    print(evaluate_probabilities(predict_test_cases(arguments.output, arguments.glas)))


if __name__ == "__main__":
    main()
