"""The classification bundle, from training to inference."""

import sys

import numpy as np
import pytest
import torch
from helpers import (
    TINY_CLASSIFICATION_OPTIONS,
    get_error_message,
    have_equal_weights,
    read_csv_rows,
    read_metrics,
    read_weights,
    run_command,
    run_step,
    write_image,
)
from monai.bundle import load

from evseg.utils.resources import ROOT

COLOR_NAMES = ("red", "green", "blue")


def generate_bar(rng, is_vertical):
    image = rng.integers(0, 30, (12, 12), np.uint8)
    row = rng.integers(3, 8)
    image[row : row + 2, 2:10] = 255
    return image.T if is_vertical else image


@pytest.fixture(scope="module")
def bar_dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("bar_dataset")
    rng = np.random.default_rng(0)
    for index in range(120):
        write_image(directory / f"{index % 2}/{index}.png", generate_bar(rng, index % 2))
    return directory


@pytest.fixture(scope="module")
def bar_bundle(bar_dataset, tmp_path_factory):
    options = TINY_CLASSIFICATION_OPTIONS | {"epochs": 30, "image_size": 12, "augmentations": []}
    options["network_def::widths"] = [16, 16]
    return run_step("classification", "train", bar_dataset, tmp_path_factory.mktemp("bar_bundle"), **options)


def test_directory_per_class_trains_evaluates_and_predicts(tmp_path):
    dataset_dir = tmp_path / "data"
    rng = np.random.default_rng(0)
    for index in range(60):
        image = np.roll((200, 0, 0), index % 3) + rng.integers(0, 50, (20 + index % 5, 24, 3))
        write_image(dataset_dir / COLOR_NAMES[index % 3] / f"{index}.png", image.astype(np.uint8))
    options = TINY_CLASSIFICATION_OPTIONS | {"epochs": 12, "image_size": 16}
    bundle = run_step("classification", "train", dataset_dir, tmp_path / "model", **options)
    metrics = read_metrics(run_step(bundle, "evaluate", dataset_dir, tmp_path / "scores"))
    assert (metrics["cases"], metrics["accuracy"], metrics["accuracy_2"]) == (9, 1, 1)

    (dataset_dir / "red/corrupt.png").write_text("not an image")
    assert "corrupt.png" in get_error_message(run_step, bundle, "inference", dataset_dir / "red", tmp_path / "classes")
    *rows, failed_row = read_csv_rows(tmp_path / "classes/cases.csv")
    assert [row["class"] for row in rows] == ["red"] * 20
    assert failed_row["class"] == ""
    assert 0 < float(rows[0]["uncertainty"]) < 1
    assert sum(float(rows[0][f"probability_{name}"]) for name in COLOR_NAMES) == pytest.approx(1, 1e-4)


def test_paper_recipe_loads_and_recalibrates(benchmark_root, tmp_path):
    overlays = ["datasets/mnist.yaml", "methods/red.yaml", "recipes/paper.yaml"]
    dataset_dir = benchmark_root / "mnist"
    bundle = run_step("classification", "train", dataset_dir, tmp_path / "model", overlays, paper_epochs=1)
    network = load("model", bundle_dir=tmp_path, device="cpu")
    assert network.fc.out_features == 10
    assert torch.equal(network.fc.weight, read_weights(bundle)["fc.weight"])

    calibrated = run_step(bundle, "calibrate", dataset_dir, tmp_path / "calibrated")
    assert have_equal_weights(calibrated, bundle)
    scores = run_step(calibrated, "evaluate", dataset_dir, tmp_path / "scores", ood_dir=benchmark_root / "svhn")
    assert read_metrics(scores)["cases"] == 20
    assert "ood_auroc" in read_metrics(scores)


def test_accuracy_on_100_classes_matches_softmax(tmp_path):
    dataset_dir = tmp_path / "data"
    rng = np.random.default_rng(0)
    for index, pattern in enumerate(np.tile(rng.integers(0, 230, (100, 4, 4, 3)), (12, 1, 1, 1))):
        image = pattern + rng.integers(0, 25, pattern.shape)
        write_image(dataset_dir / f"{index % 100}/{index}.png", image.astype(np.uint8))
    options = {"epochs": 12, "image_size": 4, "augmentations": [], "network_def::widths": [64]}
    accuracies = {}
    for method in ("mpc", "softmax"):
        overlays = [f"methods/{method}.yaml"]
        bundle = run_step("classification", "train", dataset_dir, tmp_path / method, overlays, **options)
        accuracies[method] = float(read_csv_rows(bundle / "history.csv")[-1]["val_accuracy"])
    assert accuracies["mpc"] > max(0.9, accuracies["softmax"] - 0.03)


def test_blank_and_noise_images_have_high_uncertainty(bar_bundle, tmp_path):
    rng = np.random.default_rng(1)
    write_image(tmp_path / "data/bar.png", generate_bar(rng, is_vertical=False))
    write_image(tmp_path / "data/blank.png", np.zeros((12, 12), np.uint8))
    write_image(tmp_path / "data/noise.png", rng.integers(0, 256, (12, 12), np.uint8))
    output_dir = run_step(bar_bundle, "inference", tmp_path / "data", tmp_path / "classes")
    uncertainties = {row["case"]: float(row["uncertainty"]) for row in read_csv_rows(output_dir / "cases.csv")}
    assert uncertainties["bar"] < 0.05
    assert min(uncertainties["blank"], uncertainties["noise"]) > 0.5


def test_ood_auroc_separates_noise_but_not_in_distribution_images(bar_bundle, bar_dataset, tmp_path):
    rng = np.random.default_rng(1)
    for index in range(40):
        write_image(tmp_path / f"noise/{index}.png", rng.integers(0, 256, (12, 12), np.uint8))
        write_image(tmp_path / f"bars/{index}.png", generate_bar(rng, index % 2))
    aurocs = {}
    for name in ("noise", "bars"):
        scores = run_step(bar_bundle, "evaluate", bar_dataset, tmp_path / f"scores_{name}", ood_dir=tmp_path / name)
        aurocs[name] = read_metrics(scores)["ood_auroc"]
    assert aurocs["noise"] > 0.95
    assert 0.25 < aurocs["bars"] < 0.75


def test_rotated_digit_script_writes_its_plot(benchmark_root, tmp_path):
    dataset_dir = benchmark_root / "mnist"
    overlays = ["datasets/mnist.yaml"]
    bundle = run_step("classification", "train", dataset_dir, tmp_path / "mpc", overlays, **TINY_CLASSIFICATION_OPTIONS)
    plot_path = tmp_path / "digit.png"
    process = run_command(
        [sys.executable, ROOT / "scripts/rotated_digit.py", dataset_dir, bundle, "--output", plot_path]
    )
    assert plot_path.exists(), process.stderr
