"""Compares a distilled model with its members: in Dice, and in how well each ranks the cases that failed."""

from __future__ import annotations

import argparse
from collections import defaultdict
from itertools import combinations
from pathlib import Path

import numpy as np
import torch
from monai.bundle import ConfigParser
from scipy.stats import spearmanr
from torch import Tensor

from evseg.bundle.load import list_member_directories, load_calibration, read_step_configs
from evseg.engines.evaluator import predict_logits
from evseg.metrics import MetricInput
from evseg.metrics.failure import compute_case_dice
from evseg.metrics.ranking import compute_aurc


def compute_failure_aurc(scores: np.ndarray, dice: np.ndarray) -> float:
    """Return ``failure_aurc`` for a worklist that is sorted by ``scores`` alone."""
    risks = torch.from_numpy(1 - dice[np.argsort(-scores, kind="stable")])[:, None]
    return float(compute_aurc(risks, torch.ones_like(risks)))


def score_site(
    bundle_root: Path, dataset_directory: Path, mask_kind: str | None
) -> dict[str, list[tuple[float, float]]]:
    """Return, by method, each case's score and true Dice."""
    config = read_step_configs(bundle_root)["evaluate"] | {"bundle_root": bundle_root, "dataset_dir": dataset_directory}
    config["masks"] = mask_kind
    get_component = ConfigParser(config).get_parsed_content
    head, inferer = map(get_component, ("head", "inferer"))
    networks = [
        get_component("network"),
        *ConfigParser(config | {"ensemble": True}).get_parsed_content("network").members,
    ]
    calibrations = {
        "distilled model": load_calibration(bundle_root, inferer=inferer),
        "ensemble": load_calibration(bundle_root, inferer=inferer, ensemble=True),
        "first member": load_calibration(list_member_directories(bundle_root)[0], inferer=inferer),
    }

    def compute_dice(logits: Tensor, label: Tensor) -> float:
        return compute_case_dice(MetricInput(head(logits), label))

    results = defaultdict(list)
    for batch in get_component("dataloader"):
        (logits, label), *outputs = (next(predict_logits([batch], network, inferer)) for network in networks)
        members = torch.stack([member_logits for member_logits, _ in outputs])
        for (name, calibration), values in zip(
            calibrations.items(), (logits, members.mean(0), members[0]), strict=True
        ):
            case = MetricInput(calibration(head, values), label)
            results[f"{name}, predicted Dice"].append((case.predict_dice(calibration.quality), compute_case_dice(case)))
        pairs = list(combinations(members, 2))
        agreements = np.array([compute_dice(first, head(second).prediction) for first, second in pairs])
        has_foreground = np.array([any(head(item).prediction.any() for item in pair) for pair in pairs])
        dice = compute_dice(members.mean(0), label)
        results["ensemble, pairwise Dice"].append((agreements.mean(), dice))
        results["the same, 0 for two empty masks"].append(((agreements * has_foreground).mean(), dice))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="the output directory of a training with --folds")
    parser.add_argument("sites", type=Path, nargs="+", help="directories of labelled cases")
    parser.add_argument("--masks", help="as for evseg evaluate")
    arguments = parser.parse_args()
    for site in arguments.sites:
        print(site)
        for name, pairs in score_site(arguments.model, site, arguments.masks).items():
            scores, dice = np.array(pairs).T
            print(
                f"  {name:32} n {len(dice)}  Dice {dice.mean():.4f}  AURC {compute_failure_aurc(scores, dice):.4f}  "
                f"Spearman {spearmanr(scores, dice).statistic:.3f}  mean score {scores.mean():.3f}"
            )


if __name__ == "__main__":
    main()
