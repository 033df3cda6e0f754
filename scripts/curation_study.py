"""Measures evseg audit and evseg select on a downscaled copy of Kvasir-SEG, with short trainings.

A repeated command reuses the finished models in its output directory.
"""

from __future__ import annotations

import argparse
import csv
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from evseg.bundle.load import WEIGHTS_PATH, get_member_directory
from evseg.cli import main as run_evseg
from evseg.data.manifest import MANIFEST_PATH
from evseg.metrics.ood import compute_ood_metrics
from evseg.utils.files import read_json, write_csv

IMAGE_SIZE = 128
STEPS_PER_EPOCH = 40
VALIDATION_COUNT = 10
INITIAL_COUNT = 50
ADDED_COUNT = 100
AUDITED_COUNT = 600
FOLD_COUNT = 2
DAMAGED_FRACTION = 0.1
DAMAGE_KINDS = ("shifted", "object missing", "another case's")
SHIFT_FRACTION_RANGE = (0.1, 0.2)
"""The length of a shift, as a fraction of the image's shorter side."""
BOOTSTRAP_SAMPLE_COUNT = 2000

Mask = NDArray[Any]


def run_command(*arguments: object) -> None:
    start = time.process_time()
    if run_evseg(list(map(str, arguments))):
        raise SystemExit(1)
    print(f"evseg {arguments[0]}: {time.process_time() - start:.0f} CPU seconds", flush=True)


def read_rows(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write_mask(path: Path, mask: Mask) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(mask.astype(np.uint8)).save(path)


def write_downscaled_copy(source: Path, destination: Path) -> list[str]:
    """Copy ``images/`` and ``masks/`` as square PNG files, and return the case names."""
    names = sorted(path.stem for path in (source / "images").iterdir())
    (destination / "images").mkdir(parents=True, exist_ok=True)
    for name in names:
        if not (destination / "masks" / f"{name}.png").exists():
            image, mask = (
                Image.open(source / kind / f"{name}.jpg").resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BILINEAR)
                for kind in ("images", "masks")
            )
            image.save(destination / "images" / f"{name}.png")
            write_mask(destination / "masks" / f"{name}.png", np.asarray(mask.convert("L")) > 127)
    return names


def write_case_table(path: Path, data: Path, mask_directory: Path, splits: Mapping[str, Sequence[str]]) -> Path:
    rows = [
        {"image": data / "images" / f"{name}.png", "label": mask_directory / f"{name}.png", "split": split}
        for split, names in splits.items()
        for name in names
    ]
    write_csv(path, rows)
    return path


def train_model(table: Path, seed: int, epochs: int, fold: int | None = None) -> Path:
    """Train on all training cases of ``table``, into the directory of the same name."""
    output_directory = table.with_suffix("")
    model = output_directory if fold is None else get_member_directory(output_directory, fold)
    if not (model / WEIGHTS_PATH).exists():
        schedule = ("--epochs", epochs, "--steps_per_epoch", STEPS_PER_EPOCH, "--controller::decisions", epochs)
        split = ("--split::test", 0, "--split::review", 0)
        folds = () if fold is None else ("--folds", FOLD_COUNT, "--fold", fold)
        run_command("train", table, "-o", output_directory, "--seed", seed, *schedule, *split, *folds)
    return model


def damage_mask(mask: Mask, kind: str, other_mask: Mask, rng: np.random.Generator) -> Mask:
    """``mask`` has an id for each object."""
    if kind == "shifted":
        angle = rng.uniform(0, 2 * np.pi)
        length = rng.uniform(*SHIFT_FRACTION_RANGE) * min(mask.shape)
        return ndimage.shift(mask, length * np.array([np.sin(angle), np.cos(angle)]), order=0)
    if kind == "object missing":
        return mask * (mask != rng.choice(np.unique(mask[mask > 0])))
    return other_mask


def write_damaged_masks(source: Path, destination: Path, names: Sequence[str], seed: int) -> dict[str, str]:
    """Copy the masks, and return the kind of damage of each that was changed."""
    rng = np.random.default_rng(seed)
    masks = {name: ndimage.label(np.asarray(Image.open(source / f"{name}.png")), np.ones((3, 3)))[0] for name in names}
    shuffled_names = rng.permutation(names).tolist()
    damaged_names = shuffled_names[: round(DAMAGED_FRACTION * len(names))]
    kinds = {name: DAMAGE_KINDS[index % len(DAMAGE_KINDS)] for index, name in enumerate(damaged_names)}
    for name, mask in masks.items():
        if name in kinds:
            mask = damage_mask(mask, kinds[name], masks[shuffled_names.pop()], rng)
        write_mask(destination / f"{name}.png", mask > 0)
    return kinds


def format_auroc(clean_scores: Sequence[float], damaged_scores: Sequence[float]) -> str:
    def compute_auroc(clean: Any, damaged: Any) -> float:
        return compute_ood_metrics(torch.tensor(clean), torch.tensor(damaged), None)["ood_auroc"]

    rng = np.random.default_rng(0)
    replicates = [
        compute_auroc(*(rng.choice(scores, len(scores)) for scores in (clean_scores, damaged_scores)))
        for _ in range(BOOTSTRAP_SAMPLE_COUNT)
    ]
    low, high = np.percentile(replicates, (2.5, 97.5))
    return f"{compute_auroc(clean_scores, damaged_scores):.3f} ({low:.3f} to {high:.3f})"


def audit_fold(table: Path, epochs: int, fold: int) -> list[dict[str, str]]:
    """Train one member, and return the rows of its held-out cases. The distilled model is not needed for these."""
    member = train_model(table, 0, epochs, fold)
    output_directory = table.with_name(f"audit_{fold}")
    run_command("audit", table, "-m", member, "-o", output_directory, "--skip_trained")
    held_out_names = set(read_json(member / MANIFEST_PATH)["test"])
    return [row for row in read_rows(output_directory / "cases.csv") if row["case"] in held_out_names]


def measure_audit(root: Path, names: Sequence[str], epochs: int) -> None:
    names = names[:AUDITED_COUNT]
    kinds = write_damaged_masks(root / "train/masks", root / "damaged_masks", names, seed=0)
    splits = {"validation": names[:VALIDATION_COUNT], "train": names[VALIDATION_COUNT:]}
    table = write_case_table(root / "damaged.csv", root / "train", root / "damaged_masks", splits)
    rows = [row for fold in range(FOLD_COUNT) for row in audit_fold(table, epochs, fold)]
    rows.sort(key=lambda row: -float(row["suspicion"]))
    clean_rows = [row for row in rows if row["case"] not in kinds]
    print(f"Out-of-fold Dice of the intact masks: {np.mean([float(row['dice']) for row in clean_rows]):.3f}")
    damaged_count = len(rows) - len(clean_rows)
    print(f"Damaged among the first {damaged_count}: {sum(row['case'] in kinds for row in rows[:damaged_count])}")
    print("| Damage | Cases | AUROC of `suspicion` | AUROC of 1 - `dice` |\n|---|---|---|---|")
    for title, selected_kinds in {"all": DAMAGE_KINDS, **{kind: (kind,) for kind in DAMAGE_KINDS}}.items():
        damaged_rows = [row for row in rows if kinds.get(row["case"]) in selected_kinds]
        cells = [
            format_auroc(*([sign * float(row[column]) for row in group] for group in (clean_rows, damaged_rows)))
            for column, sign in (("suspicion", 1), ("dice", -1))
        ]
        print(f"| {title} | {len(damaged_rows)} | {' | '.join(cells)} |")


def measure_arm(root: Path, names: Sequence[str], epochs: int, seed: int, arm: str) -> float:
    """Return the test Dice of a model that is trained on the ``initial`` images and those that ``arm`` adds."""
    shuffled_names = np.random.default_rng(seed).permutation(names[VALIDATION_COUNT:]).tolist()
    training_names, pool_names = shuffled_names[:INITIAL_COUNT], shuffled_names[INITIAL_COUNT:]
    if arm == "random":
        training_names += pool_names[:ADDED_COUNT]
    elif arm == "select":
        selection = root / f"selection_{seed}"
        initial_model = root / f"initial_{seed}"
        if not (selection / "cases.csv").exists():
            run_command("select", root / "train/images", "-m", initial_model, "-o", selection, "--count", ADDED_COUNT)
        training_names += [row["case"] for row in read_rows(selection / "cases.csv")]
    splits = {"validation": names[:VALIDATION_COUNT], "train": training_names}
    table = write_case_table(root / f"{arm}_{seed}.csv", root / "train", root / "train/masks", splits)
    model = train_model(table, seed, epochs)
    scores = root / f"scores_{arm}_{seed}"
    if not (scores / "metrics.json").exists():
        run_command("evaluate", root / "test", "-m", model, "-o", scores)
    return float(read_json(scores / "metrics.json")["dice"])


def measure_selection(root: Path, names: Sequence[str], epochs: int, seed_count: int) -> None:
    arms = ("initial", "random", "select")
    dice = np.array([[measure_arm(root, names, epochs, seed, arm) for arm in arms] for seed in range(seed_count)])
    table = np.column_stack([dice, dice[:, 2] - dice[:, 1]])
    print(f"| Seed | {' | '.join(arms)} | select - random |\n|---|---|---|---|---|")
    standard_errors = table.std(0, ddof=1) / np.sqrt(seed_count)
    for title, values in (*enumerate(table), ("Mean", table.mean(0)), ("Standard error", standard_errors)):
        print(f"| {title} | {' | '.join(f'{value:.3f}' for value in values)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=("audit", "select"))
    parser.add_argument("kvasir", type=Path, help="has train/ and test/, each with JPEG files in images/ and masks/")
    parser.add_argument("-o", "--output_dir", type=Path, default=Path("runs/curation"))
    parser.add_argument("--epochs", type=int, default=4, help=f"of {STEPS_PER_EPOCH} steps (default: %(default)s)")
    parser.add_argument("--seeds", type=int, default=3, help="for select (default: %(default)s)")
    arguments = parser.parse_args()
    root = arguments.output_dir.resolve()
    names = write_downscaled_copy(arguments.kvasir / "train", root / "train")
    write_downscaled_copy(arguments.kvasir / "test", root / "test")
    if arguments.study == "audit":
        measure_audit(root, names, arguments.epochs)
    else:
        measure_selection(root, names, arguments.epochs, arguments.seeds)


if __name__ == "__main__":
    main()
