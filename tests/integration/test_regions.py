"""nnU-Net's regions, from ``dataset.json`` to scores and maps."""

import json
import shutil

import numpy as np
import pytest
import tifffile
from helpers import TINY_GENERIC_OPTIONS, read_csv_rows, read_map, read_metrics, read_volume, run_step

import evseg

LABELS = {"background": 0, "$whole/#1": [3, 7], "dark": 7}


@pytest.fixture(scope="module")
def region_dataset(volume_dataset, tmp_path_factory):
    directory = shutil.copytree(volume_dataset, tmp_path_factory.mktemp("region_dataset") / "data")
    (directory / "dataset.json").write_text(json.dumps({"labels": LABELS, "regions_class_order": [3, 7]}))
    return directory


def test_regions_are_scored_and_exported_under_their_names(region_dataset, tmp_path):
    options = TINY_GENERIC_OPTIONS | {"steps_per_epoch": 20, "learning_rate": 0.03, "plan::batch_size": 2}
    bundle = run_step("segmentation", "train", region_dataset, tmp_path / "model", **options)
    scores = run_step(bundle, "evaluate", region_dataset, tmp_path / "scores")
    assert {"dice_$whole/#1", "hd95_dark", "region_dice", "dice_3"} <= read_metrics(scores)["intervals"].keys()

    score_row = read_csv_rows(scores / "cases.csv")[0]
    name = score_row["case"]
    image_path = region_dataset / f"imagesTr/{name}.nii.gz"
    maps = run_step(bundle, "inference", image_path, tmp_path / "maps")
    whole = read_map(maps, name, "region__whole__1") > 0
    true = read_volume(region_dataset / f"labelsTr/{name}.nii.gz") > 0
    assert float(score_row["dice_$whole/#1"]) == pytest.approx(
        2 * (whole & true).sum() / (whole.sum() + true.sum()), 1e-4
    )
    assert float(read_csv_rows(maps / "cases.csv")[0]["region_size_$whole/#1"]) == whole.sum() > 0
    np.testing.assert_array_equal(read_map(maps, name, "probability__whole__1") > 0.5, whole)
    assert (read_map(maps, name, "region_dark") <= whole).all()
    np.testing.assert_array_equal(evseg.load(bundle, device="cpu")(image_path).regions["$whole/#1"], whole)


def test_slide_gets_the_maps_of_regions_whose_file_names_would_collide(gland_bundle, gland_image, tmp_path):
    tifffile.imwrite(tmp_path / "s.svs", gland_image, tile=(64, 64), photometric="rgb")
    options = {"plan::regions": [{"name": name, "values": [1]} for name in ("a b", "A/b")], "pixel_size": 0.62}
    maps = run_step(gland_bundle, "inference", tmp_path / "s.svs", tmp_path / "maps", **options)
    seg = tifffile.imread(maps / "s/s_seg.ome.tif")
    assert seg.any()
    for stem in ("a_b", "A_b-2"):
        np.testing.assert_array_equal(tifffile.imread(maps / f"s/s_region_{stem}.ome.tif"), seg)
    (row,) = read_csv_rows(maps / "cases.csv")
    assert row["region_size_A/b"] == row["size_gland"]
