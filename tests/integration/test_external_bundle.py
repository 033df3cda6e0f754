"""A softmax bundle that was trained with plain MONAI gains calibration, novelty and a report."""

import shutil

import numpy as np
import pytest
import yaml
from helpers import (
    TESTS_DIRECTORY,
    get_error_message,
    read_csv_rows,
    read_image,
    read_map,
    read_metrics,
    read_volume,
    run_step,
    write_image,
    write_volume,
)
from monai.bundle import ConfigParser, run
from monai.networks.nets import UNet
from torch import save

import evseg
from evseg.bundle import calibrate_external_bundle
from evseg.cli import main
from evseg.utils.resources import OVERLAYS

PEN_ROWS = slice(40, 72)


@pytest.fixture(scope="module")
def external_bundle(gland_dataset, tmp_path_factory):
    root = shutil.copytree(TESTS_DIRECTORY / "data/external_bundle", tmp_path_factory.mktemp("external") / "bundle")
    config_files = [str(root / "configs" / name) for name in ("inference.yaml", "train.yaml")]
    run(config_file=config_files, logging_file=False, bundle_root=str(root), dataset_dir=str(gland_dataset))
    return root


@pytest.fixture(scope="module")
def calibrated_bundle(external_bundle, gland_dataset, tmp_path_factory):
    directory = tmp_path_factory.mktemp("calibrated")
    (directory / "data").mkdir()
    for pattern in ("train_*[13579].bmp", "train_*[13579]_anno.bmp"):
        for path in gland_dataset.glob(pattern):
            shutil.copy(path, directory / "data")
    arguments = [str(directory / "data"), "-m", str(external_bundle), "-o", str(directory / "bundle")]
    assert main(["calibrate", *arguments, "--masks", "instances"]) == 0
    return directory / "bundle"


def test_masks_are_the_bundles_own_and_a_pen_mark_is_flagged(external_bundle, calibrated_bundle, gland_image, tmp_path):
    marked = gland_image.copy()
    marked[PEN_ROWS] = marked[PEN_ROWS] * np.array([0.15, 0.55, 0.35])
    for name, image in (("clean", gland_image), ("marked", marked)):
        write_image(tmp_path / f"images/{name}.png", image)
    options = {"bundle_root": external_bundle, "dataset_dir": tmp_path / "images", "output_dir": tmp_path / "expected"}
    config_file = str(external_bundle / "configs/inference.yaml")
    run(config_file=config_file, logging_file=False, **{key: str(value) for key, value in options.items()})

    maps = run_step(calibrated_bundle, "inference", tmp_path / "images", tmp_path / "maps")
    for name in ("clean", "marked"):
        expected = read_image(tmp_path / f"expected/{name}/{name}_seg.png")
        assert 0 < expected.mean() < 1
        np.testing.assert_array_equal(read_map(maps, name), expected)
    assert read_map(maps, "marked", "review")[PEN_ROWS].mean() > 0.9
    assert read_map(maps, "marked", "novelty")[PEN_ROWS].mean() > 0.8
    assert read_map(maps, "clean", "novelty").mean() < 0.05
    rows = {row["case"]: row for row in read_csv_rows(maps / "cases.csv")}
    assert (rows["clean"]["guarantee"], rows["marked"]["guarantee"]) == ("yes", "no")
    assert "size_gland" in rows["clean"]


def test_calibrated_bundle_evaluates_and_loads(calibrated_bundle, gland_dataset, gland_image, tmp_path):
    metrics = read_metrics(run_step(calibrated_bundle, "evaluate", gland_dataset, tmp_path, masks="instances"))
    assert metrics["cases"] == 4
    assert metrics["iou"] > 0.5
    model = evseg.load(calibrated_bundle)
    assert model(gland_dataset / "testA_1.bmp").novelty.shape == gland_image.shape[:2]
    assert "path" in get_error_message(model, gland_image)


def test_calibrated_bundle_selects_and_audits(calibrated_bundle, gland_dataset, tmp_path):
    (tmp_path / "data").mkdir()
    for path in gland_dataset.glob("test*.bmp"):
        shutil.copy(path, tmp_path / "data")
    for step, options in (("select", {}), ("audit", {"masks": "instances"})):
        output_dir = run_step(calibrated_bundle, step, tmp_path / "data", tmp_path / step, **options)
        rows = read_csv_rows(output_dir / "cases.csv")
        assert len(rows) == 4
    assert min(float(row["dice"]) for row in rows) > 0.5


def test_reoriented_and_cropped_volume_keeps_its_geometry(volume_dataset, tmp_path):
    arguments = {"spatial_dims": 3, "in_channels": 1, "out_channels": 3, "channels": [4, 8], "strides": [2]}
    preprocessing = [
        {"_target_": "LoadImaged", "keys": "image", "ensure_channel_first": True},
        {"_target_": "Orientationd", "keys": "image", "axcodes": "SLA"},
        {"_target_": "CenterSpatialCropd", "keys": "image", "roi_size": [12, 16, 16]},
        {"_target_": "NormalizeIntensityd", "keys": "image"},
    ]
    config = {
        "network_def": {"_target_": "UNet", **arguments},
        "preprocessing": {"_target_": "Compose", "transforms": preprocessing},
        "inferer": {"_target_": "SimpleInferer"},
    }
    network = UNet(**arguments).eval()
    for name in ("configs", "models"):
        (tmp_path / "source" / name).mkdir(parents=True)
    (tmp_path / "source/configs/inference.yaml").write_text(yaml.safe_dump(config))
    save(network.state_dict(), tmp_path / "source/models/model.pt")
    dataset_dir = shutil.copytree(volume_dataset, tmp_path / "data")
    (dataset_dir / "dataset.json").unlink()
    for path in dataset_dir.glob("labelsTr/*"):
        write_volume(path, np.searchsorted([0, 3, 7], read_volume(path)).astype(np.uint8), np.eye(4))
    options = {"bundle_dir": tmp_path / "source", "dataset_dir": dataset_dir, "output_dir": tmp_path / "bundle"}
    run(config_file=str(OVERLAYS / "calibrate_external.yaml"), logging_file=False, **options)

    volume = read_volume(volume_dataset / "imagesTr/v0.nii.gz")
    path = write_volume(tmp_path / "flipped.nii.gz", volume, np.diag([1.0, -1.0, 1.0, 1.0]))
    image = ConfigParser(config).get_parsed_content("preprocessing")({"image": str(path)})["image"]
    expected = network(image[None]).argmax(1)[0].numpy().transpose(1, 2, 0)[::-1, ::-1]
    maps = evseg.load(tmp_path / "bundle")(path)
    np.testing.assert_array_equal(maps.seg[1:17, 2:18, 2:14], expected)
    assert maps.confidence[0] == pytest.approx(1 / 3)
    assert not maps.novel[0].any()


def test_sigmoid_bundle_is_refused(external_bundle, gland_dataset, tmp_path):
    root = shutil.copytree(external_bundle, tmp_path / "sigmoid")
    config_path = root / "configs/inference.yaml"
    config_path.write_text(config_path.read_text().replace("softmax: true", "sigmoid: true"))
    options = {"dataset_dir": gland_dataset, "output_dir": tmp_path / "bundle"}
    assert "not a softmax" in get_error_message(calibrate_external_bundle, root, **options)
