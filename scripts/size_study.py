"""Measures the coverage and width of the size intervals over random splits, by patient, of a model's held-out cases.

It uses the review and test cases, which neither the weights nor the logit scaling depend on.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np
from monai.bundle import ConfigParser

from evseg.bundle.load import read_step_configs
from evseg.calibration.sizes import fit_conformal_sizes
from evseg.data.fingerprints import add_fingerprints
from evseg.data.manifest import get_known_roles
from evseg.data.split import Split, group_cases
from evseg.engines.evaluator import predict_logits
from evseg.metrics import MetricInput
from evseg.metrics.sizes import CaseSizes, measure_sizes

SPLIT_COUNT = 1000


class Measurement(NamedTuple):
    """One case's sizes as calibration measures them, without novelty, and as inference does, with it."""

    calibration: CaseSizes
    inference: CaseSizes


def measure_patients(bundle_root: Path, dataset_directory: Path) -> list[list[Measurement]]:
    """Return the measurements of each held-out patient's cases."""
    config = read_step_configs(bundle_root)["evaluate"] | {"bundle_root": bundle_root, "dataset_dir": dataset_directory}
    parser = ConfigParser(config)
    cases = add_fingerprints(parser.get_parsed_content("cases"))
    roles = get_known_roles(cases, parser.get_parsed_content("manifest"))
    held_out = [case for case, role in zip(cases, roles, strict=True) if role.effective in ("review", "test")]
    get_component = ConfigParser(config | {"split": Split(test=held_out)}).get_parsed_content
    head, calibration, network, inferer = map(get_component, ("head", "calibration", "novelty_network", "inferer"))
    measurements = {}
    for batch in get_component("dataloader"):
        logits, label = next(predict_logits([batch], network, inferer))
        opinion = calibration(head, logits)
        sizes = (measure_sizes(MetricInput(item, label)) for item in (opinion.undiscounted, opinion))
        measurements[batch["names"][0]] = Measurement(*sizes)
    return [[measurements[case.name] for case in group] for group in group_cases(held_out, by_patient=True)]


def score_split(calibration_cases: list[CaseSizes], test_cases: list[CaseSizes]) -> list[np.ndarray]:
    """Return each class's coverage, and its median width as a fraction of the true size."""
    calibration = fit_conformal_sizes(calibration_cases)
    assert calibration is not None, "The intervals require at least 9 calibration cases."
    limits = [
        calibration.compute_margins(case.expected_errors).compute_limits(case.predicted.tolist(), case.pixel_count)
        for case in test_cases
    ]
    low, high = np.moveaxis(np.array(limits), -1, 0)
    true = np.array([case.true.tolist() for case in test_cases])
    return [((low <= true) & (true <= high)).mean(0), np.median((high - low) / true, 0)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset_dir", type=Path)
    parser.add_argument("bundle_root", type=Path)
    parser.add_argument("--calibration_patients", type=int, default=10)
    arguments = parser.parse_args()
    patients = measure_patients(arguments.bundle_root, arguments.dataset_dir)
    rng = np.random.default_rng(0)
    results = []
    for _ in range(SPLIT_COUNT):
        calibration_indices, test_indices = np.split(rng.permutation(len(patients)), [arguments.calibration_patients])
        calibration_cases = [case.calibration for index in calibration_indices for case in patients[index]]
        test_cases = [case.inference for index in test_indices for case in patients[index]]
        results.append(score_split(calibration_cases, test_cases))
    print(f"{sum(map(len, patients))} cases of {len(patients)} patients")
    for class_index, (coverage, width) in enumerate(np.mean(results, 0).T, 1):
        print(f"Class {class_index}: coverage {coverage:.3f}, median width {width:.3f}")


if __name__ == "__main__":
    main()
