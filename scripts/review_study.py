"""Evaluates the review region, the predicted Dice and out-of-distribution detection on the GlaS test images.

The thresholds that it fits are not stored.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage, stats
from skimage.segmentation import find_boundaries
from skimage.transform import resize

import evseg
from evseg.api import Model
from evseg.calibration.conformal import compute_conformal_threshold
from evseg.data import find_labeled_cases, read_cifar10
from evseg.data.cases import Case, list_image_files, read_labeled_case
from evseg.metrics.ood import compute_ood_metrics
from evseg.transforms.postprocessing import Maps

MIN_GLAND_AREA = 100
BOOTSTRAP_SAMPLE_COUNT = 2000
SPLIT_COUNT = 100
OOD_IMAGE_COUNT = 40
BAND_WIDTHS = np.arange(0, 150, 0.5)
ERROR_SCORE_STRIDE = 4
"""Subsampling the sorted scores by this stride changes a threshold by under 0.1% of a case's errors."""


class SortedScores:
    """One case's review scores in ascending order: of all pixels, and of the misclassified pixels."""

    def __init__(self, scores: NDArray[Any], is_error: NDArray[np.bool_]) -> None:
        self.pixel_scores = np.sort(scores, None)
        self.error_scores = np.sort(scores[is_error])

    def compute_recall_and_area(self, threshold: float) -> list[float]:
        """Return the fractions of the misclassified pixels, and of all pixels, that reach ``threshold``."""
        return [
            1 - np.searchsorted(scores, scores.dtype.type(threshold)) / len(scores)
            for scores in (self.error_scores, self.pixel_scores)
        ]


class CasePrediction:
    """A model's maps of one labelled case, compared with its mask."""

    def __init__(self, model: Model, case: Case) -> None:
        scan, mask = read_labeled_case(case)
        self.case = case
        self.image = np.moveaxis(scan.pixels, 0, -1)
        self.instances = mask.pixels[0]
        self.maps = model(self.image)
        label = self.instances > 0
        prediction = self.maps.seg > 0
        is_error = label != prediction
        self.dice = 2 * (label & prediction).sum() / (label.sum() + prediction.sum())
        self.stored_recall_and_area = [self.maps.review[is_error].mean(), self.maps.review.mean()]
        error_probability = 1 - self.maps.confidence
        score_maps = {  # the first three keys are those of calibration.json
            "relative_doubt": error_probability / error_probability.mean(),
            "doubt": error_probability,
            "uncertainty": self.maps.uncertainty,
            "band": -ndimage.distance_transform_edt(~find_boundaries(prediction)),
        }
        self.scores = {name: SortedScores(scores, is_error) for name, scores in score_maps.items()}

    def count_missed_glands(self) -> list[int]:
        """Return the number of glands, of those without a predicted pixel, and of those also without a review pixel."""
        instance_ids = self.instances.ravel()
        is_gland = np.bincount(instance_ids)[1:] >= MIN_GLAND_AREA
        is_missed = is_gland & (np.bincount(instance_ids, self.maps.seg.ravel())[1:] == 0)
        is_unflagged = is_missed & (np.bincount(instance_ids, self.maps.review.ravel())[1:] == 0)
        return [is_gland.sum(), is_missed.sum(), is_unflagged.sum()]


def format_confidence_interval(
    predictions: Sequence[CasePrediction], values: NDArray[Any], statistic: Callable[[Any], Any] = np.mean
) -> str:
    """Format ``statistic(values)`` with its 95% interval from a bootstrap over patients."""
    patients = np.array([prediction.case.patient for prediction in predictions])
    groups = [np.flatnonzero(patients == patient) for patient in np.unique(patients)]
    rng = np.random.default_rng(0)
    estimates = []
    for _ in range(BOOTSTRAP_SAMPLE_COUNT):
        indices = np.concatenate([groups[index] for index in rng.integers(len(groups), size=len(groups))])
        estimates.append(statistic(values[indices]))
    lower, upper = np.quantile(estimates, [0.025, 0.975])
    return f"{statistic(values):.3f} ({lower:.3f} to {upper:.3f})"


def cross_validate_threshold(predictions: Sequence[CasePrediction], score_name: str, level: float) -> NDArray[Any]:
    """Return each case's error recall and review area, averaged over the random 50/50 splits that hold it out."""
    rng = np.random.default_rng(0)
    scores = [prediction.scores[score_name] for prediction in predictions]
    results = np.full((SPLIT_COUNT, len(scores), 2), np.nan)
    for split_results in results:
        calibration_indices, test_indices = np.array_split(rng.permutation(len(scores)), 2)
        error_scores = [scores[index].error_scores[::ERROR_SCORE_STRIDE] for index in calibration_indices]
        threshold = compute_conformal_threshold(list(map(torch.from_numpy, error_scores)), level) or 0.0
        split_results[test_indices] = [scores[index].compute_recall_and_area(threshold) for index in test_indices]
    return np.nanmean(results, 0)


def compute_band_recall(predictions: Sequence[CasePrediction], area: float) -> float:
    """Return the error recall of a band around the predicted boundary whose mean area fraction is ``area``."""
    curves = [
        [prediction.scores["band"].compute_recall_and_area(-width) for width in BAND_WIDTHS]
        for prediction in predictions
    ]
    recalls, areas = np.mean(curves, 0).T
    return float(np.interp(area, areas, recalls))


def print_review_metrics(predictions: Sequence[CasePrediction], stored_score_name: str) -> None:
    settings = [(stored_score_name, 0.9), (stored_score_name, 0.95), *((name, 0.8) for name in predictions[0].scores)]
    results = {f"{name} at {level}": cross_validate_threshold(predictions, name, level) for name, level in settings}
    results["stored threshold"] = np.array([prediction.stored_recall_and_area for prediction in predictions])
    for name, values in results.items():
        recalls, areas = values.T
        print(
            f"{name}: error recall {format_confidence_interval(predictions, recalls)}, "
            f"area {format_confidence_interval(predictions, areas)}; "
            f"error recall of a boundary band of that area {compute_band_recall(predictions, areas.mean()):.3f}"
        )
    for grade in ("benign", "malignant"):
        counts = [prediction.count_missed_glands() for prediction in predictions if grade in prediction.case.subsets]
        gland_count, missed_count, unflagged_count = np.sum(counts, 0)
        print(f"{grade}: {gland_count} glands, {missed_count} missed, {unflagged_count} of those unflagged")
    dice_pairs = np.array([(prediction.maps.predicted_dice, prediction.dice) for prediction in predictions])
    correlation = format_confidence_interval(predictions, dice_pairs, lambda pairs: stats.spearmanr(pairs)[0])
    print(f"Spearman correlation of predicted and true Dice: {correlation}")


def create_ood_images(
    predictions: Sequence[CasePrediction], cifar10_directory: Path, mri_directory: Path
) -> dict[str, list[NDArray[Any]]]:
    rng = np.random.default_rng(0)
    shape = predictions[0].image.shape[:2]
    volume_paths = list_image_files(mri_directory)[:OOD_IMAGE_COUNT]
    volumes = [np.asanyarray(nibabel.Nifti1Image.from_filename(path).dataobj) for path in volume_paths]
    photographs = read_cifar10(cifar10_directory).images[-OOD_IMAGE_COUNT:]
    noise_levels = np.arange(OOD_IMAGE_COUNT) % 3
    return {
        "MRI": [resize(volume[len(volume) // 2] / volume.max(), shape) for volume in volumes],
        "CIFAR-10": [resize(np.moveaxis(image, 0, -1), shape) for image in photographs],
        "blank": [(rng.uniform(0, 255, 3) + rng.normal(0, std, (*shape, 3))).clip(0, 255) for std in noise_levels],
        "blurred": [ndimage.gaussian_filter(prediction.image, (8, 8, 0)) for prediction in predictions[::2]],
    }


def compute_mean_uncertainties(case_maps: Sequence[Maps]) -> torch.Tensor:
    return torch.tensor([maps.uncertainty.mean() for maps in case_maps])


def print_ood_metrics(name: str, case_maps: Sequence[Maps], in_distribution_maps: Sequence[Maps]) -> None:
    in_scores = compute_mean_uncertainties(in_distribution_maps)
    auroc = compute_ood_metrics(in_scores, compute_mean_uncertainties(case_maps), None)["ood_auroc"]
    unfamiliar_count = sum(maps.unfamiliar for maps in case_maps)
    print(f"{name}: {unfamiliar_count} of {len(case_maps)} unfamiliar; AUROC of vacuity {auroc:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("glas", type=Path, help="the GlaS directory")
    parser.add_argument("cifar10", type=Path, help="the CIFAR-10 directory")
    parser.add_argument("mri", type=Path, help="a directory of NIfTI volumes")
    parser.add_argument("--model", type=Path, help="a trained bundle (default: the shipped model)")
    arguments = parser.parse_args()
    model = evseg.load(arguments.model)
    predictions = [CasePrediction(model, case) for case in find_labeled_cases(arguments.glas) if case.split == "test"]
    print_review_metrics(predictions, model.calibration.review.score)
    test_maps = [prediction.maps for prediction in predictions]
    print_ood_metrics("GlaS test", test_maps, test_maps)
    for name, images in create_ood_images(predictions, arguments.cifar10, arguments.mri).items():
        print_ood_metrics(name, [model(image) for image in images], test_maps)


if __name__ == "__main__":
    main()
