"""Bundles and interrupted runs in format 1 reproduce the outputs of commit e256dfe; see tests/data/format1."""

import hashlib
import json
import shutil

import nibabel
import nrrd
import numpy as np
import pytest
import SimpleITK
import torch
from helpers import (
    FORMAT1_DIRECTORY,
    assert_json_contains,
    capture_error_message,
    get_config_path,
    have_equal_weights,
    read_csv_rows,
    read_json,
    read_map,
    read_metrics,
    read_weights,
    run_step,
)
from monai.bundle import load, verify_net_in_out

import evseg
from evseg.cli import main

MANIFEST = read_json(FORMAT1_DIRECTORY / "manifest.json")
BUNDLE_NAMES = list(MANIFEST)
SEGMENTATION_NAMES = [name for name in MANIFEST if name != "classification"]
INTERRUPTED_NAMES = ["grayscale", "classification"]
SPLIT_ROLES = ("train", "validation", "review", "test")
MAP_TOLERANCE = 1e-4
# Another instruction set changes the resumed weights by about 2e-6; the resumed epochs change them by 0.03.
WEIGHT_TOLERANCE = 1e-3


def get_dataset_dir(name, suffix=""):
    return FORMAT1_DIRECTORY / "data" / f"{MANIFEST[name]['dataset']}{suffix}"


def get_input_path(name):
    return get_dataset_dir(name) / MANIFEST[name]["input"]


def get_case_name(name):
    return get_input_path(name).name.split(".")[0]


def get_expected_dir(name, command):
    return FORMAT1_DIRECTORY / "expected" / name / command


def run_training(name, output_dir, *extra_arguments):
    """Repeat the ``evseg train`` command that wrote the fixture, and return its exit status."""
    arguments = [
        str(FORMAT1_DIRECTORY / argument) if argument.endswith(".yaml") else argument
        for argument in MANIFEST[name]["arguments"]
    ]
    return main(["train", str(get_dataset_dir(name)), "-o", str(output_dir), *arguments, *extra_arguments])


def parse_cell(text):
    try:
        return float(text)
    except ValueError:
        return text


def read_typed_rows(path):
    """Read a CSV file with numeric cells as floats, and without the wall-clock column ``seconds``."""
    rows = read_csv_rows(path)
    return [{column: parse_cell(text) for column, text in row.items() if column != "seconds"} for row in rows]


def assert_csv_matches(actual_path, expected_path):
    actual_rows = read_typed_rows(actual_path)
    expected_rows = read_typed_rows(expected_path)
    expected_columns = list(expected_rows[0])
    assert [list(row)[: len(expected_columns)] for row in actual_rows] == [expected_columns] * len(expected_rows)
    assert_json_contains(actual_rows, expected_rows)


def assert_map_matches(actual, name, kind):
    expected = read_map(get_expected_dir(name, "predict"), get_case_name(name), kind)
    if kind == "review":
        actual = actual > 0
        expected = expected > 0
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol=0, atol=MAP_TOLERANCE, err_msg=kind)


def list_map_kinds(name):
    return ["seg", "confidence", "uncertainty", "review", *(["instances"] if name == "glands" else [])]


def compute_checksums(directory):
    paths = [path for path in directory.rglob("*") if path.is_file()]
    return {path.relative_to(directory): hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}


@pytest.mark.parametrize("name", BUNDLE_NAMES)
def test_evaluate_reproduces_stored_metrics(name, copy_format1_bundle, tmp_path):
    scores = run_step(copy_format1_bundle(name), "evaluate", get_dataset_dir(name), tmp_path / "scores", device="cpu")
    expected_dir = get_expected_dir(name, "evaluate")
    assert_json_contains(read_metrics(scores), read_metrics(expected_dir))
    assert_csv_matches(scores / "cases.csv", expected_dir / "cases.csv")


@pytest.mark.parametrize("name", BUNDLE_NAMES)
def test_predict_reproduces_stored_outputs(name, copy_format1_bundle, tmp_path):
    maps = run_step(copy_format1_bundle(name), "inference", get_input_path(name), tmp_path / "maps", device="cpu")
    expected_dir = get_expected_dir(name, "predict")
    assert compute_checksums(expected_dir).keys() <= compute_checksums(maps).keys()
    assert_csv_matches(maps / "cases.csv", expected_dir / "cases.csv")
    if name in SEGMENTATION_NAMES:
        for kind in list_map_kinds(name):
            assert_map_matches(read_map(maps, get_case_name(name), kind), name, kind)
    for path in expected_dir.glob("*/*.geojson"):
        assert_json_contains(read_json(maps / path.relative_to(expected_dir)), read_json(path))


@pytest.mark.parametrize("name", BUNDLE_NAMES)
def test_calibrate_reproduces_stored_calibration(name, copy_format1_bundle, tmp_path):
    bundle = copy_format1_bundle(name)
    options = {"device": "cpu", "split::min_review_cases": 4}
    calibrated = run_step(bundle, "calibrate", get_dataset_dir(name, "_site"), tmp_path / "calibrated", **options)
    expected_dir = get_expected_dir(name, "calibrate")
    calibration = read_json(calibrated / "models/calibration.json")
    assert_json_contains(calibration, read_json(expected_dir / "calibration.json"))
    assert_json_contains(read_json(calibrated / "split.json"), read_json(expected_dir / "split.json"))
    assert have_equal_weights(calibrated, bundle)

    scores = run_step(calibrated, "evaluate", get_dataset_dir(name), tmp_path / "scores", device="cpu")
    expected_metrics = read_metrics(get_expected_dir(name, "evaluate"))
    assert read_metrics(scores)["uncalibrated"]["nll"] == pytest.approx(expected_metrics["uncalibrated"]["nll"], 1e-3)


@pytest.mark.parametrize("name", SEGMENTATION_NAMES)
def test_evseg_load_reproduces_stored_maps(name, copy_format1_bundle):
    maps = evseg.load(copy_format1_bundle(name), device="cpu")(get_input_path(name))
    for kind in list_map_kinds(name):
        assert_map_matches(getattr(maps, kind), name, kind)


def write_nrrd_volumes(directory, space, signs=(1, 1)):
    """Copy the volume dataset as NRRD. Format 1 gave these files the NIfTI affines if ``signs`` matches ``space``."""
    shutil.copytree(get_dataset_dir("volumes"), directory)
    for path in list(directory.glob("*/*.nii.gz")):
        image = nibabel.load(path)
        affine = np.diag([*signs, 1, 1]) @ image.affine
        header = {"space": space, "space directions": affine[:3, :3].T, "space origin": affine[:3, 3]}
        nrrd.write(str(path).replace(".nii.gz", ".nrrd"), np.asanyarray(image.dataobj), header)
        path.unlink()
    return directory


@pytest.mark.parametrize(
    ("space", "signs"), [("scanner-xyz", (1, 1)), ("3D-right-handed", (1, 1)), ("lps", (1, 1)), ("LPS", (-1, -1))]
)
def test_predict_on_nrrd_reproduces_stored_maps_with_itk_geometry(space, signs, copy_format1_bundle, tmp_path):
    image_path = write_nrrd_volumes(tmp_path / "data", space, signs) / "imagesTr/case_0.nrrd"
    maps = run_step(copy_format1_bundle("volumes"), "inference", image_path, tmp_path / "maps", device="cpu")
    for kind in list_map_kinds("volumes"):
        assert_map_matches(read_map(maps, "case_0", kind), "volumes", kind)
    image = SimpleITK.ReadImage(image_path)
    mask = SimpleITK.ReadImage(maps / "case_0/case_0_seg.nii.gz")
    for index in ((0, 0, 0), (3, 5, 7)):
        expected = image.TransformIndexToPhysicalPoint(index)
        assert mask.TransformIndexToPhysicalPoint(index) == pytest.approx(expected, abs=1e-3)


def test_scanner_space_nrrd_keeps_its_orientation_in_evaluate_and_after_calibrate(copy_format1_bundle, tmp_path):
    bundle = copy_format1_bundle("volumes")
    dataset_dir = write_nrrd_volumes(tmp_path / "data", "scanner-xyz")
    scores = run_step(bundle, "evaluate", dataset_dir, tmp_path / "scores", device="cpu")
    assert_json_contains(read_metrics(scores), read_metrics(get_expected_dir("volumes", "evaluate")))

    site_dir = get_dataset_dir("volumes", "_site")
    model = evseg.load(run_step(bundle, "calibrate", site_dir, tmp_path / "calibrated", device="cpu"), device="cpu")
    expected = model(get_input_path("volumes")).confidence
    np.testing.assert_allclose(model(dataset_dir / "imagesTr/case_0.nrrd").confidence, expected, atol=MAP_TOLERANCE)


@pytest.mark.parametrize("name", BUNDLE_NAMES)
def test_monai_load_returns_stored_weights(name, copy_format1_bundle):
    bundle = copy_format1_bundle(name)
    network = load(name, bundle_dir=bundle.parent, device="cpu")
    torch.testing.assert_close(dict(network.state_dict()), dict(read_weights(bundle)), rtol=0, atol=0)


@pytest.mark.parametrize("name", BUNDLE_NAMES)
def test_verify_net_in_out_accepts_bundle(name, copy_format1_bundle):
    bundle = copy_format1_bundle(name)
    metadata_path = get_config_path(bundle, "metadata")
    verify_net_in_out("network_def", metadata_path, get_config_path(bundle, "inference"), device="cpu")


@pytest.mark.parametrize("name", BUNDLE_NAMES)
def test_start_from_copies_weights_and_split(name, copy_format1_bundle, tmp_path):
    bundle = copy_format1_bundle(name)
    arguments = ["--start_from", str(bundle), "--learning_rate", "1e-30", "--epochs", "1", "--seed", "3"]
    if name in SEGMENTATION_NAMES:
        arguments += ["--steps_per_epoch", "2"]
    assert run_training(name, tmp_path / "model", *arguments) == 0

    weights = read_weights(tmp_path / "model")
    for key, expected in read_weights(bundle).items():
        if key.endswith(("weight", "bias")):  # batch norm statistics change at any learning rate
            torch.testing.assert_close(weights[key], expected)
    split = read_json(tmp_path / "model/split.json")
    expected_split = read_json(bundle / "split.json")
    for role in SPLIT_ROLES:
        assert sorted(split[role]) == sorted(expected_split[role])


def test_stored_train_config_repeats_training_with_its_overlays(copy_format1_bundle, tmp_path):
    bundle = copy_format1_bundle("overlay")
    options = {"device": "cpu", "split::min_review_cases": 4}
    model = run_step(bundle, "train", get_dataset_dir("overlay"), tmp_path / "model", **options)
    first_epoch = read_typed_rows(model / "history.csv")[0]
    expected = read_typed_rows(bundle / "history.csv")[0]
    for column in ("loss", "kl_weight", "val_nll"):
        assert first_epoch[column] == pytest.approx(expected[column], rel=2e-3)


def test_migration_does_not_modify_stored_files(copy_format1_bundle, tmp_path):
    bundle = copy_format1_bundle("grayscale")
    checksums = compute_checksums(bundle)
    run_step(bundle, "evaluate", get_dataset_dir("grayscale"), tmp_path / "scores")
    run_step(bundle, "inference", get_input_path("grayscale"), tmp_path / "maps")
    run_step(bundle, "calibrate", get_dataset_dir("grayscale", "_site"), tmp_path / "calibrated")
    evseg.load(bundle)
    load(bundle.name, bundle_dir=bundle.parent, device="cpu")
    assert run_training("grayscale", tmp_path / "model", "--start_from", str(bundle), "--epochs", "1") == 0
    assert compute_checksums(bundle) == checksums


@pytest.mark.parametrize("name", [*INTERRUPTED_NAMES, "volumes"])
def test_repeating_a_finished_run_keeps_its_bundle(name, copy_format1_bundle):
    bundle = copy_format1_bundle(name)
    checksums = compute_checksums(bundle)
    assert run_training(name, bundle) == 0
    assert compute_checksums(bundle) == checksums


@pytest.mark.parametrize("name", INTERRUPTED_NAMES)
def test_interrupted_run_resumes_to_stored_weights(name, tmp_path):
    model = shutil.copytree(FORMAT1_DIRECTORY / "interrupted" / name, tmp_path / "model")
    saved_rows = read_csv_rows(model / "history.csv")
    assert run_training(name, model) == 0

    # A restart from epoch 1 would reach the same weights, but with other values in the column `seconds`.
    assert read_csv_rows(model / "history.csv")[: len(saved_rows)] == saved_rows
    expected_bundle = FORMAT1_DIRECTORY / "bundles" / name
    torch.testing.assert_close(read_weights(model), read_weights(expected_bundle), rtol=0, atol=WEIGHT_TOLERANCE)
    assert_csv_matches(model / "history.csv", expected_bundle / "history.csv")
    assert not (model / "resume").exists()


@pytest.mark.parametrize("name", INTERRUPTED_NAMES)
def test_interrupted_run_rejects_changed_option(name, tmp_path, capsys):
    model = shutil.copytree(FORMAT1_DIRECTORY / "interrupted" / name, tmp_path / "model")
    checksums = compute_checksums(model)
    assert run_training(name, model, "--weight_decay", "0.3") == 1
    assert "weight_decay" in capsys.readouterr().err
    assert compute_checksums(model) == checksums


def has_changed_uncertainty(maps):
    expected = read_map(get_expected_dir("glands", "predict"), get_case_name("glands"), "uncertainty")
    return np.abs(read_map(maps, get_case_name("glands"), "uncertainty") - expected).max() > 0.01


# By config id: the step, a function that edits the id's value in place, and a predicate for the edit's effect.
CONFIG_EDITS = {
    "head": ("inference", lambda head: head.update(activation="softplus"), has_changed_uncertainty),
    "inferer": ("inference", lambda inferer: inferer.update(zooms=[0.5, 1.5]), has_changed_uncertainty),
    "plan": ("inference", lambda plan: plan.update(scale=1.0), has_changed_uncertainty),
    "separate": (
        "inference",
        lambda separate: separate.update(least_core=10**6),
        lambda maps: not read_map(maps, get_case_name("glands"), "instances").any(),
    ),
    "writers": (
        "inference",
        lambda writers: writers.remove({"_target_": "evseg.export.geojson.write_geojson", "_mode_": "callable"}),
        lambda maps: not list(maps.glob("*/*.geojson")),
    ),
    "handlers": (
        "inference",
        lambda handlers: handlers.append({"_target_": "helpers.MarkerFileHandler", "output_dir": "@output_dir"}),
        lambda maps: (maps / "marker").exists(),
    ),
    "scores": (
        "evaluate",
        lambda handler: handler["metrics"].append({"_target_": "evseg.metrics.ClassAccuracy"}),
        lambda scores: "accuracy_1" in read_metrics(scores),
    ),
}


@pytest.mark.parametrize("config_id", CONFIG_EDITS)
def test_config_edit_is_migrated_or_rejected_by_name(config_id, copy_format1_bundle, tmp_path):
    step, apply_edit, has_effect = CONFIG_EDITS[config_id]
    bundle = copy_format1_bundle("glands")
    config_path = bundle / "configs" / f"{step}.json"
    config = read_json(config_path)
    apply_edit(config[config_id])
    config_path.write_text(json.dumps(config))

    dataset_dir = get_input_path("glands") if step == "inference" else get_dataset_dir("glands")
    message = capture_error_message(run_step, bundle, step, dataset_dir, tmp_path / "output")
    if message is None:
        assert has_effect(tmp_path / "output")
    else:
        assert config_id in message.replace(str(tmp_path), "")
