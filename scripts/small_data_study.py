"""Compares a model's review region with that of the best threshold, on the cases that the model has not used.

It also repeats the estimate on random draws of as many cases as the model has for validation.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from monai.bundle import ConfigParser

from evseg.bundle.load import read_step_configs
from evseg.calibration.conformal import REVIEW_SCORES, ReviewThreshold, estimate_review_threshold
from evseg.control import LogitSample
from evseg.engines.evaluator import predict_logits
from evseg.metrics import MetricInput

PIXELS_PER_CASE = 16384
DRAW_COUNT = 100
MIN_RECALL = 0.75
MAX_AREA_RATIO = 2.0


def measure_region(review: ReviewThreshold, cases: Sequence[MetricInput]) -> tuple[float, float]:
    """Return the mean fractions of the misclassified pixels, and of all pixels, in the region."""
    masks = [case.select_valid(review.compute_mask(case.opinion)).float() for case in cases]
    recalls = [mask[~case.correct].mean() for mask, case in zip(masks, cases, strict=True)]
    return float(np.nanmean(recalls)), float(np.mean([mask.mean() for mask in masks]))


def find_best_area(review: ReviewThreshold, cases: Sequence[MetricInput]) -> float:
    """Return the smallest area of any score and threshold that reaches the level on ``cases``, without novelty."""
    areas = []
    for name, compute_score in REVIEW_SCORES.items():
        errors = [case.select_valid(compute_score(case.opinion, None))[~case.correct].numpy() for case in cases]
        weights = np.concatenate([np.ones(len(scores)) / max(len(scores), 1) for scores in errors])
        threshold = np.quantile(np.concatenate(errors), 1 - review.level, weights=weights, method="inverted_cdf")
        areas.append(measure_region(replace(review, score=name, threshold=float(threshold)), cases)[1])
    return min(areas)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset_dir", type=Path, help="labelled cases")
    parser.add_argument("model", type=Path, help="a bundle that was trained on a few other cases")
    arguments = parser.parse_args()
    paths = {"bundle_root": arguments.model, "dataset_dir": arguments.dataset_dir}
    get_component = ConfigParser(read_step_configs(arguments.model)["evaluate"] | paths).get_parsed_content
    calibration = get_component("calibration")
    outputs = predict_logits(*map(get_component, ("dataloader", "novelty_network", "inferer")))
    samples = [LogitSample.subsample(logits, label, PIXELS_PER_CASE) for logits, label in outputs]
    cases = [MetricInput(calibration(get_component("head"), logits), label) for logits, label in samples]
    undiscounted = [MetricInput(case.opinion.undiscounted, case.label) for case in cases]

    review = calibration.review
    best_area = find_best_area(review, undiscounted)
    print(f"{len(cases)} cases. The best threshold for {review.level:.0%} needs an area of {best_area:.3f}.")
    for name, items in (("Stored region", cases), ("Without its novel pixels", undiscounted)):
        recall, area = measure_region(review, items)
        print(f"{name}: holds {recall:.3f} in {area:.3f}, which is {area / best_area:.2f} times that area.")

    validation_count = len(get_component("manifest")["validation"])
    rng = np.random.default_rng(0)
    success_count = 0
    for _ in range(DRAW_COUNT):
        drawn, others = np.split(rng.permutation(len(cases)), [validation_count])
        estimate = estimate_review_threshold([undiscounted[index] for index in drawn], review.level)
        recall, area = measure_region(estimate, [cases[index] for index in others])
        success_count += recall >= MIN_RECALL and area <= MAX_AREA_RATIO * best_area
    print(
        f"{success_count} of {DRAW_COUNT} estimates from {validation_count} random cases hold at least "
        f"{MIN_RECALL:.0%} in at most {MAX_AREA_RATIO:g} times that area."
    )


if __name__ == "__main__":
    main()
