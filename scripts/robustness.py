"""Measures uncertainty under painted artefacts, whole-image shifts, another hospital's tissue and foreign inputs.

Each model is scored with and without its novelty discount, from the same forward passes.
"""

from __future__ import annotations

import argparse
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import artefacts
import nibabel
import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from skimage.transform import resize as resize_array
from torch import Tensor

import evseg
from evseg.bundle import add_novelty_output
from evseg.data import find_labeled_cases
from evseg.data.cases import Case, list_image_files, read_labeled_case
from evseg.dirichlet import NOVELTY_THRESHOLD, Opinion
from evseg.io.scan import Scan
from evseg.metrics import CalibrationError, ErrorRanking, MetricInput
from evseg.metrics.ood import compute_ood_metrics
from evseg.transforms.postprocessing import MAX_NOVEL_FRACTION
from evseg.transforms.preprocessing import resize
from evseg.utils.files import read_json, write_json

AUROC_PIXEL_STEP = 11
FOREIGN_SHAPE = (522, 775)
FOREIGN_IMAGE_COUNT = 20
DROPOUT_PASSES = 20


class Trial(NamedTuple):
    """One input, with its foreground and the pixels of its artefact, where those are defined."""

    condition: str
    scan: Scan
    label: NDArray[Any] | None = None
    artefact: NDArray[np.bool_] | None = None


def create_scan(image: NDArray[Any]) -> Scan:
    return Scan(np.moveaxis(image, -1, 0))


def generate_tissue_trials(cases: Sequence[Case]) -> Iterator[Trial]:
    shifts = list(artefacts.GLOBAL_SHIFTS.values())
    for index, case in enumerate(cases):
        scan, mask = read_labeled_case(case)
        image = np.moveaxis(scan.pixels, 0, -1)
        label = mask.pixels[0] > 0
        yield Trial("clean", scan, label)
        for kind_index, (kind, add_artefact) in enumerate(artefacts.LOCAL_ARTEFACTS.items()):
            altered, artefact = add_artefact(image, np.random.default_rng([index, kind_index]))
            yield Trial(kind, create_scan(altered), label, artefact)
        shifted = shifts[index % len(shifts)](image, np.random.default_rng(index))
        yield Trial("whole-image shift", create_scan(shifted), label)


def generate_volume_trials(cases: Sequence[Case]) -> Iterator[Trial]:
    for index, case in enumerate(cases):
        scan, mask = read_labeled_case(case)
        yield Trial("clean", scan, mask.pixels[0])
        for kind_index, (kind, add_artefact) in enumerate(artefacts.VOLUME_ARTEFACTS.items()):
            altered, artefact = add_artefact(scan.pixels[0].astype(float), np.random.default_rng([index, kind_index]))
            yield Trial(kind, Scan(altered[None], scan.affine, scan.spacing), mask.pixels[0], artefact)


def generate_ebhi_trials(cases: Sequence[Case]) -> Iterator[Trial]:
    for case in cases:
        assert case.label is not None
        image = np.array(Image.open(case.images[0]).convert("RGB"))
        yield Trial("EBHI", create_scan(image), np.array(Image.open(case.label).convert("L")) > 127)


def generate_foreign_trials(mri_directory: Path, seed: int) -> Iterator[Trial]:
    rng = np.random.default_rng(seed)
    for path in rng.choice(np.array(list_image_files(mri_directory)), FOREIGN_IMAGE_COUNT, replace=False):
        volume = nibabel.Nifti1Image.from_filename(path).get_fdata()
        mri_slice = 255 * resize_array(volume[len(volume) // 2] / volume.max(), FOREIGN_SHAPE)
        yield Trial("MRI slices", create_scan(artefacts.to_uint8(np.dstack([mri_slice] * 3))))
        yield Trial("photographs", create_scan(artefacts.sample_photograph(FOREIGN_SHAPE, rng)))
        yield Trial(
            "uniform colours", create_scan(artefacts.to_uint8(np.zeros((256, 256, 3)) + rng.uniform(0, 255, 3)))
        )
        yield Trial("glass", create_scan(artefacts.to_uint8(rng.normal(rng.uniform(232, 252), 1.5, (256, 256, 3)))))


class ConditionScores:
    """Accumulates the metrics of one condition for one kind of opinion."""

    def __init__(self) -> None:
        self.metrics = [CalibrationError(), ErrorRanking()]
        self.case_values: dict[str, list[float]] = defaultdict(list)
        self.uncertainties: dict[bool, list[Tensor]] = {False: [], True: []}
        self.artefact_errors = np.zeros(2)

    def update(self, trial: Trial, opinion: Opinion, review: Tensor, is_unfamiliar: bool) -> None:
        is_novel = opinion.novelty is not None and (
            (opinion.novelty >= NOVELTY_THRESHOLD).float().mean() > MAX_NOVEL_FRACTION
        )
        self.case_values["mean_uncertainty"].append(float(opinion.uncertainty.mean()))
        self.case_values["review_area"].append(float(review.float().mean()))
        self.case_values["novel_cases"].append(float(is_novel))
        self.case_values["unfamiliar_cases"].append(float(is_unfamiliar))
        if trial.label is None:
            return
        inputs = MetricInput(opinion, torch.from_numpy(trial.label.astype(np.int64))[None, None])
        for metric in self.metrics:
            metric.update(inputs)
        if trial.artefact is not None:
            inside = torch.from_numpy(trial.artefact).flatten()
            for is_inside, values in self.uncertainties.items():
                values.append(opinion.uncertainty.flatten()[inside == is_inside][::AUROC_PIXEL_STEP].clone())
            errors = inside & ~inputs.correct
            self.artefact_errors += [int((errors & review.flatten()).sum()), int(errors.sum())]

    def compute(self) -> dict[str, float]:
        values = {name: float(np.mean(items)) for name, items in self.case_values.items()}
        if self.metrics[0].state:
            values |= {name: metric.compute()[name] for name, metric in zip(("ece", "mue"), self.metrics, strict=True)}
        if self.uncertainties[True]:
            outside, inside = (torch.cat(items) for items in self.uncertainties.values())
            values["auroc"] = compute_ood_metrics(outside, inside, None)["ood_auroc"]
            caught_count, error_count = self.artefact_errors
            values["errors_in_review"] = caught_count / error_count if error_count else math.nan
        return values


@torch.no_grad()
def score_model(bundle: Path | None, trials: Iterator[Trial], pass_count: int, ensemble: bool) -> dict[str, Any]:
    """With ``pass_count`` above 1, the network is stochastic and its probabilities are averaged (MC dropout)."""
    model = evseg.load(bundle, **{"ensemble": True} if ensemble else {})
    calibration = model.calibration
    assert calibration.review is not None and calibration.familiarity is not None
    network = add_novelty_output(model.network, bundle_root=model.bundle_root)
    scores: dict[str, dict[str, ConditionScores]] = defaultdict(lambda: defaultdict(ConditionScores))
    for trial in trials:
        image = model.preprocessing({"image": trial.scan})["image"].to(model.device)
        if pass_count > 1:
            logits = model.inferer(image.expand(pass_count, *image.shape), model.network)
            mean_probability = model.head(logits).probability.mean(0, keepdim=True)
            opinions = {"MC dropout": Opinion(resize(mean_probability, trial.scan.shape).log().cpu())}
        else:
            opinion = calibration(model.head, resize(model.inferer(image[None], network), trial.scan.shape).cpu())
            opinions = {"without density": opinion.undiscounted, "with density": opinion}
        is_unfamiliar = calibration.familiarity.compute_score(image) > 1
        for variant, opinion in opinions.items():
            review = calibration.review.compute_mask(opinion)
            for condition in (trial.condition, *(["all artefacts"] if trial.artefact is not None else [])):
                scores[variant][condition].update(trial, opinion, review, is_unfamiliar)
    return {variant: {name: item.compute() for name, item in items.items()} for variant, items in scores.items()}


def generate_trials(arguments: argparse.Namespace) -> Iterator[Trial]:
    manifest = read_json(evseg.load(arguments.model).bundle_root / "split.json")
    names = manifest["validation"] + manifest["review"] if arguments.held_out else manifest["test"]
    cases = [case for case in find_labeled_cases(arguments.dataset_dir) if case.name in names][:: arguments.step]
    is_volume = cases[0].images[0].name.endswith((".nii", ".nii.gz"))
    yield from generate_volume_trials(cases) if is_volume else generate_tissue_trials(cases)
    if arguments.ebhi:
        yield from generate_ebhi_trials(find_labeled_cases(arguments.ebhi)[:: 2 if arguments.held_out else 1])
    if arguments.mri:
        yield from generate_foreign_trials(arguments.mri, seed=int(arguments.held_out))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset_dir", type=Path, help="GlaS, or volumes in RAS orientation such as Task04_Hippocampus")
    parser.add_argument("--model", type=Path, help="a bundle trained on it (default: the shipped gland model)")
    parser.add_argument("--ebhi", type=Path, help="EBHI-Seg")
    parser.add_argument("--mri", type=Path, help="a directory of NIfTI volumes; it enables the foreign inputs")
    parser.add_argument(
        "--dropout", action="store_true", help="the model's network is baselines.create_dropout_network"
    )
    parser.add_argument("--ensemble", action="store_true", help="average the members of a training with --folds")
    parser.add_argument(
        "--held_out", action="store_true", help="use the validation and review cases, not the test cases"
    )
    parser.add_argument("--step", type=int, default=1, help="use every STEP-th case")
    parser.add_argument("--json", type=Path, help="write the results to this file")
    arguments = parser.parse_args()
    pass_count = DROPOUT_PASSES if arguments.dropout else 1
    results = score_model(arguments.model, generate_trials(arguments), pass_count, arguments.ensemble)
    for variant, conditions in results.items():
        print(variant)
        for condition, values in conditions.items():
            print(f"  {condition:18}", "  ".join(f"{name} {value:.4f}" for name, value in values.items()))
    if arguments.json:
        write_json(arguments.json, results)


if __name__ == "__main__":
    main()
