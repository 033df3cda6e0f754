"""Validation of a user's dataset, and the data-dependent settings that a trained bundle stores."""

import json
import shutil

import numpy as np
import pytest
from helpers import (
    TINY_GENERIC_OPTIONS,
    get_error_message,
    read_csv_rows,
    read_image,
    read_json,
    read_volume,
    run_step,
    write_image,
    write_image_dataset,
    write_volume,
)
from monai.bundle import load

import evseg
from evseg.bundle.load import create_inference_parser


def train_tiny_model(dataset_dir, output_dir, **options):
    return run_step("segmentation", "train", dataset_dir, output_dir, **TINY_GENERIC_OPTIONS, **options)


def test_all_invalid_files_are_reported_before_training(volume_dataset, tmp_path):
    dataset_dir = shutil.copytree(volume_dataset, tmp_path / "data")
    label = read_volume(dataset_dir / "labelsTr/v3.nii.gz")
    (dataset_dir / "labelsTr/v0.nii.gz").unlink()
    truncated_path = dataset_dir / "imagesTr/v1.nii.gz"
    truncated_path.write_bytes(truncated_path.read_bytes()[:900])
    write_volume(dataset_dir / "labelsTr/v2.nii.gz", label[1:], np.eye(4))
    write_volume(dataset_dir / "labelsTr/v3.nii.gz", label, np.diag([2, 1, 1, 1]))
    write_volume(dataset_dir / "imagesTr/v4.nii.gz", np.full((18, 20, 17), np.nan), np.eye(4))

    message = get_error_message(run_step, "segmentation", "train", dataset_dir, tmp_path / "model")
    lines = message.replace(str(tmp_path), "").splitlines()
    expected_terms = ("mask", "read", "17", "affine", "NaN")
    for index, (line, term) in enumerate(zip(lines, expected_terms, strict=True)):
        assert f"v{index}.nii.gz" in line
        assert term in line
    assert not (tmp_path / "model").exists()


def test_too_small_dataset_is_rejected(tmp_path):
    dataset_dir = write_image_dataset(tmp_path / "data", case_count=2)
    message = get_error_message(train_tiny_model, dataset_dir, tmp_path / "model").replace(str(tmp_path), "")
    assert "dataset_dir" in message
    assert "2" in message


def test_used_cases_are_not_evaluated_after_format_conversion(tmp_path):
    dataset_dir = write_image_dataset(tmp_path / "data", case_count=12)
    parent = train_tiny_model(dataset_dir, tmp_path / "parent")
    test_names = read_json(parent / "split.json")["test"]
    write_image_dataset(dataset_dir, case_count=16)
    for path in list(dataset_dir.glob("images/*")):
        write_image(path.with_suffix(".bmp"), read_image(path))
        path.unlink()

    child = train_tiny_model(dataset_dir, tmp_path / "child", seed=3, start_from=parent)
    added_names = ["c12", "c13", "c14", "c15"]
    for bundle, expected in ((parent, test_names + added_names), (child, test_names)):
        rows = read_csv_rows(run_step(bundle, "evaluate", dataset_dir, tmp_path / "scores") / "cases.csv")
        assert sorted(row["case"] for row in rows) == sorted(expected)
    split = read_json(run_step(parent, "calibrate", dataset_dir, tmp_path / "calibrated") / "split.json")
    assert {"c12", "c13", "c14", "c15"} <= {*split["validation"], *split["review"]}


def test_changed_masks_require_overwrite(tmp_path):
    dataset_dir = write_image_dataset(tmp_path / "data")
    bundle = train_tiny_model(dataset_dir, tmp_path / "model")
    write_image_dataset(dataset_dir, encode_mask=lambda label: (label == 1)[::-1])
    assert "--overwrite" in get_error_message(train_tiny_model, dataset_dir, bundle)


def test_bundle_stores_pixel_size(tmp_path):
    dataset_dir = write_image_dataset(tmp_path / "data")

    def get_input_shape(bundle, **options):
        preprocessing = create_inference_parser(bundle, options).get_parsed_content("preprocessing")
        return preprocessing({"image": dataset_dir / "images/c0.png"})["image"].shape

    bundle = train_tiny_model(dataset_dir, tmp_path / "model", pixel_size=0.5)
    assert get_input_shape(bundle) == (1, 32, 40)
    assert get_input_shape(bundle, pixel_size=0.25) == (1, 16, 20)
    calibrated = run_step(bundle, "calibrate", dataset_dir, tmp_path / "calibrated", pixel_size=0.25)
    assert get_input_shape(calibrated) == (1, 16, 20)


def test_class_names_stay_text_and_metrics_use_mask_values(tmp_path):
    names = ["$1/0", "True", "tumour @train", "@seed", "%grade #2", "unit"]
    values = [2, 4, 6, 8, 10, 12]
    stripes = np.resize(values, 40).astype(np.uint8)
    dataset_dir = write_image_dataset(tmp_path / "data", encode_mask=lambda label: (label > 0) * stripes)
    (dataset_dir / "dataset.json").write_text(
        json.dumps({"labels": dict(zip(["null", *names], [0, *values], strict=True))})
    )
    bundle = train_tiny_model(dataset_dir, tmp_path / "model")
    row = read_csv_rows(run_step(bundle, "inference", dataset_dir, tmp_path / "maps") / "cases.csv")[0]
    assert {*(f"size_{name}" for name in names[:-1]), "size_unit_12"} <= row.keys()
    assert row["size_unit"] == "pixels"
    assert load(bundle.name, bundle_dir=bundle.parent, device="cpu") is not None
    metrics = read_json(run_step(bundle, "evaluate", dataset_dir, tmp_path / "scores") / "metrics.json")
    assert [key for key in metrics if key.startswith("dice_")] == [f"dice_{value}" for value in values]


@pytest.mark.parametrize("step", ["evaluate", "calibrate"])
def test_ambiguous_masks_require_an_option_in_each_step(step, grayscale_bundle, tmp_path):
    values = np.uint8([0, 1, 255])
    dataset_dir = write_image_dataset(tmp_path / "data", shape=(30, 30), encode_mask=lambda label: values[label])
    arguments = (grayscale_bundle, step, dataset_dir, tmp_path / "output")
    assert "--ignore_value 255" in get_error_message(run_step, *arguments)
    assert any(run_step(*arguments, ignore_value=255).iterdir())


def test_flips_are_refused_if_the_spatial_augmentation_had_none(grayscale_dataset, tmp_path):
    augmentation = {"_target_": "evseg.transforms.RandAffineElasticGrid", "flips": False}
    bundle = train_tiny_model(grayscale_dataset, tmp_path, spatial_augmentation=augmentation, **{"plan::mirror": True})
    assert "trained with flips" in get_error_message(evseg.load, bundle, flips=True)


@pytest.mark.parametrize("step", ["evaluate", "calibrate", "inference"])
def test_flips_are_refused_without_mirrored_training(step, grayscale_bundle, grayscale_dataset, tmp_path):
    message = get_error_message(run_step, grayscale_bundle, step, grayscale_dataset, tmp_path / "output", flips=True)
    assert "trained with flips" in message
