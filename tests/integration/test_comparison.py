"""``evaluate -m A -m B``, and the metrics that only a whole evaluation provides."""

import shutil
import sys

import numpy as np
import pytest
from helpers import (
    FORMAT1_DIRECTORY,
    TINY_CLASSIFICATION_OPTIONS,
    TORCHRUN,
    assert_json_contains,
    get_error_message,
    read_csv_rows,
    read_json,
    read_map,
    read_metrics,
    read_volume,
    run_command,
    run_step,
)
from monai.bundle import run
from monai.metrics import compute_hausdorff_distance
from nibabel import load as load_nifti
from scipy import stats

from evseg.cli import main
from evseg.utils.resources import OVERLAYS

BUNDLES_DIRECTORY = FORMAT1_DIRECTORY / "bundles"
DATA = FORMAT1_DIRECTORY / "data"
COMPARE_CONFIG = str(OVERLAYS / "compare.yaml")
GLAND_MODELS = [BUNDLES_DIRECTORY / "glands", BUNDLES_DIRECTORY / "overlay"]


def run_comparison(dataset_dir, models, output_dir, *arguments):
    model_arguments = [text for model in models for text in ("-m", str(model))]
    return main(["evaluate", str(dataset_dir), *model_arguments, "-o", str(output_dir), "--device", "cpu", *arguments])


def read_column(directory, column):
    return [row[column] for row in read_csv_rows(directory / "cases.csv")]


@pytest.fixture(scope="module")
def comparison_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("comparison")
    assert run_comparison(DATA / "glands_site", GLAND_MODELS, directory, "--flips", "false") == 0
    return directory


def test_paired_interval_matches_scipy(comparison_directory):
    first, second = (np.array(read_column(comparison_directory / f"model_{n}", "dice"), float) for n in (1, 2))
    expected = stats.bootstrap((second - first,), np.mean, method="percentile", rng=0).confidence_interval
    comparison = read_json(comparison_directory / "comparison.json")
    differences = comparison["differences"]["model_2"]
    assert comparison["cases"] == len(first) == 8
    assert differences["dice"]["difference"] == pytest.approx(np.mean(second - first), abs=1e-5)
    assert differences["dice"]["interval"] == pytest.approx(list(expected), abs=0.1 * (expected.high - expected.low))
    assert differences["ece"]["value"] == read_metrics(comparison_directory / "model_2")["ece"]
    assert "object_f1" not in differences  # only the first model separates instances


def test_two_ranks_on_monai_command_line_give_the_same_files(comparison_directory, tmp_path):
    command = [sys.executable, *TORCHRUN, "-m", "monai.bundle", "run", "--config_file", COMPARE_CONFIG]
    command += ["--models", str(list(map(str, GLAND_MODELS))), "--dataset_dir", str(DATA / "glands_site")]
    process = run_command([*command, "--output_dir", "2024_01", "--device", "cpu", "--flips", "false"], cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    for name in ("comparison.json", "model_1/metrics.json", "model_2/metrics.json"):
        expected = read_json(comparison_directory / name)
        assert_json_contains(read_json(tmp_path / "2024_01" / name), expected)
    assert expected["intervals"]["ece"]


def test_model_does_not_differ_from_itself(tmp_path):
    assert run_comparison(DATA / "volumes_site", [BUNDLES_DIRECTORY / "volumes"] * 2, tmp_path) == 0
    differences = read_json(tmp_path / "comparison.json")["differences"]["model_2"]
    for key in ("dice", "hd95", "surface_dice", "ece", "mue", "failure_aurc"):
        assert (differences[key]["difference"], differences[key]["interval"]) == (0, [0, 0])


def test_cases_that_either_classifier_used_are_left_out(tmp_path):
    options = TINY_CLASSIFICATION_OPTIONS | {"epochs": 1, "image_size": 8, "seed": 5, "split::test": 0.6}
    second = run_step("classification", "train", DATA / "classification", tmp_path / "second", **options)
    models = [BUNDLES_DIRECTORY / "classification", second]
    assert run_comparison(DATA / "classification", models, tmp_path / "scores") == 0
    first_names, second_names = (set(read_json(model / "split.json")["test"]) for model in models)
    assert first_names - second_names
    for name in ("model_1", "model_2"):
        assert set(read_column(tmp_path / "scores" / name, "case")) == first_names & second_names
        assert {"accuracy", "ece", "nll"} <= read_metrics(tmp_path / "scores" / name)["intervals"].keys()


def test_models_without_a_common_unused_case_are_refused(tmp_path, capsys):
    dataset_dir = shutil.copytree(DATA / "grayscale_site", tmp_path / "site")
    calibrated = run_step(BUNDLES_DIRECTORY / "grayscale", "calibrate", dataset_dir, tmp_path / "calibrated")
    assert run_comparison(dataset_dir, [BUNDLES_DIRECTORY / "grayscale", calibrated], tmp_path / "scores") == 1
    assert "every case was used" in capsys.readouterr().err
    assert not (tmp_path / "scores/comparison.json").exists()


@pytest.mark.parametrize(
    ("second", "arguments", "expected"),
    [
        ("classification", (), "same classes"),
        ("missing", (), "is not a bundle"),
        ("overlay", ("--flisp", "false"), "flisp"),
        ("overlay", ("--bundle_root", "other"), "bundle_root cannot be set"),
    ],
)
def test_invalid_comparison_is_refused_before_scoring(second, arguments, expected, tmp_path, capsys):
    assert (
        run_comparison(DATA / "glands_site", [GLAND_MODELS[0], BUNDLES_DIRECTORY / second], tmp_path, *arguments) == 1
    )
    assert expected in capsys.readouterr().err
    assert not list(tmp_path.rglob("*.json"))


def test_compare_config_requires_two_models():
    assert "at least two" in get_error_message(run, config_file=COMPARE_CONFIG, logging_file=False, models="a")


@pytest.mark.parametrize("command", ["predict", "calibrate"])
def test_other_commands_refuse_a_second_model(command, capsys):
    assert main([command, "data", "-m", "a", "-m", "b"]) == 1
    assert f"{command} takes one model" in capsys.readouterr().err


def test_evaluation_agrees_with_the_files_of_inference(tmp_path):
    bundle = run_step(BUNDLES_DIRECTORY / "volumes", "calibrate", DATA / "volumes", tmp_path / "calibrated")
    scores = run_step(bundle, "evaluate", DATA / "volumes_site", tmp_path / "scores")
    maps = run_step(bundle, "inference", DATA / "volumes_site/imagesTr", tmp_path / "maps")
    metrics = read_metrics(scores)
    score_rows = {row["case"]: row for row in read_csv_rows(scores / "cases.csv")}
    worklist = read_csv_rows(maps / "cases.csv")
    risks = [1 - float(score_rows[row["case"]]["dice"]) for row in reversed(worklist)]
    assert metrics["failure_aurc"] == pytest.approx(np.mean(np.cumsum(risks) / np.arange(1, 9)), abs=1e-5)
    assert metrics["distance_unit"] == "mm"

    plan = read_json(bundle / "configs/inference.json")["plan"]
    # A format-1 model numbers its per-class metrics by class index.
    class_name, class_value = plan["class_names"][1], plan["class_values"][1]
    for row in worklist:
        label_path = DATA / f"volumes_site/labelsTr/{row['case']}.nii.gz"
        spacing = list(map(float, load_nifti(label_path).header.get_zooms()))
        masks = [mask[None, None] == class_value for mask in (read_map(maps, row["case"]), read_volume(label_path))]
        hd95 = compute_hausdorff_distance(*masks, include_background=True, percentile=95, spacing=spacing)
        score_row = score_rows[row["case"]]
        assert float(score_row["hd95_1"]) == pytest.approx(float(hd95), rel=1e-4)

        low, size, high = (float(row[f"size_{class_name}{suffix}"]) for suffix in ("_low", "", "_high"))
        true_size = masks[1].sum() * np.prod(spacing)
        assert low < size < high
        assert row["size_interval"] == "estimate"
        assert float(score_row["size_width_1"]) == pytest.approx((high - low) / true_size, rel=1e-3)
