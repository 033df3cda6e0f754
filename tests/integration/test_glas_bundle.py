"""Training and evaluation with the GlaS bundle, and its shipped model."""

import shutil

import numpy as np
import pytest
import torch
from helpers import (
    TINY_GLAS_OPTIONS,
    build_bundle_command,
    get_error_message,
    read_csv_rows,
    read_image,
    read_json,
    read_map,
    read_metrics,
    read_weights,
    run_command,
    run_step,
    write_image,
)
from safetensors.torch import save_file

from evseg.cli import main
from evseg.data.synthetic import generate_gland_image
from evseg.networks import ResNetUNet

ECE_BIN_COUNT = 15


def compute_iou(prediction, label):
    return (prediction & label).sum() / (prediction | label).sum()


def compute_ece(correct, confidence):
    bin_indices = np.minimum(confidence * ECE_BIN_COUNT, ECE_BIN_COUNT - 1).astype(int)
    return np.abs(np.bincount(bin_indices, correct - confidence)).sum() / len(correct)


def compute_mue(correct, uncertainty):
    correct = correct[uncertainty.argsort()]
    rejected_correct = 1 - correct.cumsum() / correct.sum()
    accepted_errors = (1 - correct).cumsum() / (1 - correct).sum()
    return (rejected_correct + accepted_errors).min() / 2


def test_moved_bundle_reports_metrics_of_its_exported_maps(gland_bundle, gland_dataset, tmp_path):
    bundle = shutil.copytree(gland_bundle, tmp_path / "moved model")
    working_directory = tmp_path / "cwd"
    working_directory.mkdir()
    # MONAI's command line would parse these directory names as an integer and as a tuple with a config id.
    for step, output_dir in (("evaluate", "2024_01"), ("inference", "a,b#2")):
        command = build_bundle_command(bundle, step, dataset_dir=gland_dataset, output_dir=output_dir)
        process = run_command(command, cwd=working_directory)
        assert process.returncode == 0, process.stderr
        assert len((process.stdout + process.stderr).splitlines()) < 10
    assert sorted(path.name for path in working_directory.iterdir()) == ["2024_01", "a,b#2"]

    scores = working_directory / "2024_01"
    maps = working_directory / "a,b#2"
    names = [row["case"] for row in read_csv_rows(scores / "cases.csv")]
    labels = np.stack([read_image(gland_dataset / f"{name}_anno.bmp") > 0 for name in names])
    predictions = np.stack([read_map(maps, name) > 0 for name in names])
    confidence = np.ravel([read_map(maps, name, "confidence") for name in names]).astype(float)
    uncertainty = np.ravel([read_map(maps, name, "uncertainty") for name in names])
    correct = np.ravel(predictions == labels).astype(float)

    metrics = read_metrics(scores)
    assert metrics["iou"] == pytest.approx(np.mean(list(map(compute_iou, predictions, labels))), abs=0.002)
    assert metrics["ece"] == pytest.approx(compute_ece(correct, confidence), abs=0.002)
    assert metrics["mue"] == pytest.approx(compute_mue(correct, uncertainty), abs=0.002)
    assert metrics["iou"] > 0.55
    assert metrics["cases"] == 4
    assert {"object_f1", "object_dice", "object_hausdorff"} <= metrics["subsets"]["testB"].keys()


def test_training_writes_history_and_excludes_test_cases(gland_bundle):
    history = read_csv_rows(gland_bundle / "history.csv")
    assert len(history) == 3
    assert {"epoch", "loss", "kl_weight", "prior_1", "reward", "reward_ece", "val_iou"} <= history[-1].keys()
    assert (gland_bundle / "history.png").exists()
    split = read_json(gland_bundle / "split.json")
    used_names = split["train"] + split["validation"] + split["review"]
    assert sorted(used_names) == sorted(f"train_{number}" for number in range(1, 37))


def test_patient_split_assigns_each_patient_to_one_role(gland_dataset, tmp_path):
    options = TINY_GLAS_OPTIONS | {"patient_split": True}
    bundle = run_step("glas_segmentation", "train", gland_dataset, tmp_path / "model", **options)
    split = read_json(bundle / "split.json")
    patients = {row["name"]: row["patient ID"] for row in read_csv_rows(gland_dataset / "Grade.csv")}
    patient_sets = [{patients[name] for name in split[role]} for role in ("train", "validation", "review", "test")]
    assert sum(map(len, patient_sets)) == len(set().union(*patient_sets))
    assert read_metrics(run_step(bundle, "evaluate", gland_dataset, tmp_path / "scores"))["cases"] == len(split["test"])


def test_pretrained_file_initializes_encoder_and_freezes_stem(gland_dataset, tmp_path):
    encoder = ResNetUNet(in_channels=3, out_channels=2, widths=TINY_GLAS_OPTIONS["network_def::widths"]).encoder
    weights_path = str(tmp_path / "encoder.safetensors")
    save_file(encoder.state_dict(), weights_path)
    options = TINY_GLAS_OPTIONS | {"pretrained": weights_path}
    weights = read_weights(run_step("glas_segmentation", "train", gland_dataset, tmp_path / "model", **options))
    assert torch.equal(weights["encoder.conv1.weight"], encoder.conv1.weight)
    assert not torch.equal(weights["encoder.layer1.0.conv1.weight"], encoder.layer1[0].conv1.weight)

    options["network_def::widths"] = [4, 4, 4, 4]
    message = get_error_message(run_step, "glas_segmentation", "train", gland_dataset, tmp_path / "other", **options)
    assert "encoder.safetensors" in message


def test_shipped_model_segments_generated_glands(tmp_path):
    image, instances = generate_gland_image(np.random.default_rng(0), (512, 512))
    assert main(["predict", str(write_image(tmp_path / "x.png", image)), "-o", str(tmp_path / "maps")]) == 0
    assert [row["case"] for row in read_csv_rows(tmp_path / "maps/cases.csv")] == ["x"]
    # The shipped weights reach 0.90. Random weights reach about the foreground fraction, 0.42, or less.
    assert compute_iou(read_map(tmp_path / "maps", "x") > 0, instances > 0) > 0.8
    assert read_map(tmp_path / "maps", "x", "instances").max() > 1
