"""Patterns, TIFF stacks and skipped inputs, through the command line."""

import numpy as np
import pytest
import tifffile
from helpers import SHORT_RUN_OPTIONS, read_csv_rows, read_json, read_volume, write_image

from evseg.cli import main


def run_evseg(*arguments):
    return main(list(map(str, arguments)))


def test_stacks_train_by_pattern_and_export_as_volumes(tmp_path):
    data_directory = tmp_path / "data"
    rng = np.random.default_rng(0)
    metadata = {"axes": "ZYX", "unit": "\\u00B5m", "spacing": 2}
    for name in ("raw #1", "truth"):
        (data_directory / name).mkdir(parents=True)
    for index in range(6):
        label = np.zeros((16, 20, 24), np.uint8)
        label[4:12, index : index + 8, 6:18] = 1
        image = rng.poisson(100 + 400.0 * label).astype(np.uint16)
        tifffile.imwrite(
            data_directory / f"raw #1/{index}.tif", image, imagej=True, resolution=(2, 2), metadata=metadata
        )
        if index:
            tifffile.imwrite(data_directory / f"truth/{index}_gt.tif", label)
    patterns = ["--image_pattern", "raw #1/*", "--label_pattern", "truth/*_gt"]
    options = [text for option, value in SHORT_RUN_OPTIONS.items() for text in (f"--{option}", value)]
    assert run_evseg("train", data_directory, "-o", tmp_path / "model", *patterns, "--skip_unpaired", *options) == 0
    assert read_json(tmp_path / "model/configs/inference.json")["plan"]["spacing"] == pytest.approx([5e-4, 5e-4, 2e-3])

    assert run_evseg("predict", data_directory, "-m", tmp_path / "model", "-o", tmp_path / "maps", *patterns[:2]) == 0
    assert [row["size_unit"] for row in read_csv_rows(tmp_path / "maps/cases.csv")] == ["mm3"] * 6
    assert read_volume(tmp_path / "maps/0/0_seg.nii.gz").shape == (24, 20, 16)


def test_print_resolutions_fail_alone_and_other_types_are_listed(tmp_path):
    images = tmp_path / "images"
    images.mkdir()
    pixels = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    write_image(images / "plain.ppm", pixels)
    (images / "other.czi").touch()
    assert run_evseg("predict", images, "-o", tmp_path / "first", "--flips", "false") == 0
    assert "other.czi" in (tmp_path / "first/report.html").read_text()

    tifffile.imwrite(images / "printed.tif", pixels, imagej=True, resolution=(118, 118), metadata={"unit": "cm"})
    with tifffile.TiffWriter(images / "pyramid.tif") as writer:
        options = {"tile": (16, 16), "resolution": (600, 600), "resolutionunit": "inch", "metadata": None}
        writer.write(pixels, **options)
        writer.write(pixels[::2, ::2], subfiletype=1, **options)
    assert run_evseg("predict", images, "-o", tmp_path / "second", "--flips", "false") == 1
    rows = {row["case"]: row for row in read_csv_rows(tmp_path / "second/cases.csv")}
    assert not rows["plain"]["problem"]
    assert rows["other.czi"]["status"] == "skipped"
    assert all("--pixel_size" in rows[name]["problem"] for name in ("printed", "pyramid"))
