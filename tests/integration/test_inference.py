"""Inference on 2D image files, and the exported maps and worklist."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from helpers import get_error_message, read_csv_rows, read_image, read_map, run_step, write_image
from PIL import ExifTags, Image

import evseg
from evseg.cli import main

EXIF_ROTATE_90_CLOCKWISE = 6
REFERENCE_CASES = {
    "rgba": "reference",
    "UPPER": "reference",
    "tiff16": "reference",
    "planar": "reference",
    "png16": "reference",
    "palette": "reference palette",
    "gray": "reference gray",
    "gray16": "reference gray",
    "rotated": "reference rotated",
}


def test_image_encoding_does_not_change_mask(gland_bundle, gland_image, tmp_path):
    dataset_dir = tmp_path / "data"
    gray = gland_image[..., 1]
    rgb16 = gland_image.astype(np.uint16) * 257
    palette_image = Image.fromarray(gland_image).quantize(256)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = EXIF_ROTATE_90_CLOCKWISE

    write_image(dataset_dir / "reference.png", gland_image)
    write_image(dataset_dir / "rgba.png", np.dstack([gland_image, np.full_like(gray, 255)]))
    write_image(dataset_dir / "nested/directory/UPPER.BMP", gland_image)
    tifffile.imwrite(dataset_dir / "tiff16.tif", rgb16)
    planes = np.moveaxis(gland_image, -1, 0)
    tifffile.imwrite(dataset_dir / "planar.tiff", planes, photometric="rgb", planarconfig="separate")
    (dataset_dir / "png16.png").write_bytes(imagecodecs.png_encode(rgb16))
    write_image(dataset_dir / "palette.png", palette_image)
    write_image(dataset_dir / "reference palette.png", palette_image.convert("RGB"))
    write_image(dataset_dir / "gray.png", gray)
    write_image(dataset_dir / "gray16.png", gray.astype(np.uint16) * 257)
    write_image(dataset_dir / "reference gray.png", np.dstack([gray] * 3))
    write_image(dataset_dir / "rotated.jpg", np.rot90(gland_image), exif=exif)
    write_image(dataset_dir / "reference rotated.png", np.rot90(read_image(dataset_dir / "rotated.jpg"), -1))
    for ignored_name in (".DS_Store", "._reference.png", "notes.txt"):
        (dataset_dir / ignored_name).write_bytes(b"\0\5\26\7")

    maps = run_step(gland_bundle, "inference", dataset_dir, tmp_path / "maps")
    for name, reference_name in REFERENCE_CASES.items():
        np.testing.assert_array_equal(read_map(maps, name), read_map(maps, reference_name), name)
    np.testing.assert_array_equal(read_map(maps, "reference"), evseg.load(gland_bundle)(gland_image).seg)
    assert 0.05 < read_map(maps, "reference").mean() < 0.95
    assert len(read_csv_rows(maps / "cases.csv")) == 13


@pytest.mark.parametrize("shape", [(20, 30), (17, 19), (1, 1)])
def test_exports_have_the_shape_of_a_small_image(shape, gland_bundle, gland_image, tmp_path):
    image_path = write_image(tmp_path / "data/x.png", gland_image[: shape[0], : shape[1]])
    maps = run_step(gland_bundle, "inference", image_path, tmp_path / "maps")
    paths = [path for path in maps.glob("x/x_*") if path.suffix in (".png", ".tif")]
    assert [read_image(path).shape[:2] for path in paths] == [shape] * 7


def test_overlay_is_aligned_with_its_image(gland_bundle, gland_image, tmp_path):
    maps = run_step(gland_bundle, "inference", write_image(tmp_path / "data/x.png", gland_image), tmp_path / "maps")
    overlay = read_map(maps, "x", "overlay")
    outline = (overlay == 0).all(-1)
    assert read_map(maps, "x", "uncertainty").dtype == np.float32
    assert outline.any()
    assert read_map(maps, "x")[outline].all()
    assert np.corrcoef(overlay[~outline, 1], gland_image[~outline, 1])[0, 1] > 0.3


def test_duplicate_stems_special_characters_and_corrupt_file(gland_bundle, gland_image, tmp_path, capsys):
    dataset_dir = tmp_path / "data"
    maps = dataset_dir / "maps"
    for name in ("a/x.png", "b/x.png", "a/x.bmp", "=1+1.png", "größe <b> #1%.png"):
        write_image(dataset_dir / name, gland_image)
    (dataset_dir / "truncated.png").write_bytes((dataset_dir / "a/x.png").read_bytes()[:500])
    for _ in range(2):  # the second run must not read the first run's maps as inputs
        assert main(["predict", str(dataset_dir), "-m", str(gland_bundle), "-o", str(maps)]) == 1
    rows = {row["case"]: row for row in read_csv_rows(maps / "cases.csv")}
    assert rows.keys() == {"a_x_png", "b_x", "a_x_bmp", "'=1+1", "größe <b> #1%", "truncated"}
    assert "truncated.png" in rows["truncated"]["problem"]
    assert "truncated.png" in capsys.readouterr().err
    assert read_map(maps, "größe <b> #1%").shape == gland_image.shape[:2]


def test_oversized_image_is_rejected(gland_bundle, tmp_path):
    image_path = write_image(tmp_path / "data/oversized.png", Image.new("1", (8000, 8000)))
    message = get_error_message(run_step, gland_bundle, "inference", image_path, tmp_path / "maps")
    assert "oversized.png" in message
    assert "TIFF" in message
    assert read_csv_rows(tmp_path / "maps/cases.csv")[0]["status"] == "failed"


def test_worklist_order_and_units(gland_bundle, gland_dataset, gland_image, tmp_path):
    for path in gland_dataset.glob("test?_?.bmp"):
        write_image(tmp_path / "data" / path.name, read_image(path))
    write_image(tmp_path / "data/blank.png", np.full_like(gland_image, 255))
    maps = run_step(gland_bundle, "inference", tmp_path / "data", tmp_path / "maps", pixel_size=0.62)
    blank_row, *rows = read_csv_rows(maps / "cases.csv")
    assert (blank_row["case"], blank_row["status"], blank_row["guarantee"]) == ("blank", "unfamiliar", "no")

    predicted_dice = [float(row["predicted_dice"]) for row in rows if row["guarantee"] == "yes"]
    assert len(predicted_dice) >= 3
    assert predicted_dice == sorted(predicted_dice)
    expected_area = read_map(maps, rows[0]["case"]).sum() * 0.00062**2
    assert (float(rows[0]["size_gland"]), rows[0]["size_unit"]) == (pytest.approx(expected_area, 1e-4), "mm2")


def test_pixel_size_resamples_image_to_model_resolution(gland_bundle, gland_image):
    upsampled = gland_image.repeat(2, 0).repeat(2, 1)
    mask = evseg.load(gland_bundle, pixel_size=0.31)(upsampled).seg[::2, ::2]
    assert (mask == evseg.load(gland_bundle)(gland_image).seg).mean() > 0.96


def test_flips_make_inference_flip_equivariant(gland_bundle, gland_image, tmp_path):
    """Zooms and padding both break the symmetry, so the zoom is 1 and the image size is a multiple of the stride."""
    image = gland_image[:64, :128]
    write_image(tmp_path / "data/original.png", image)
    write_image(tmp_path / "data/flipped.png", image[::-1])
    options = {"flips": True, "inferer::zooms": [1.0]}
    maps = run_step(gland_bundle, "inference", tmp_path / "data", tmp_path / "maps", **options)
    expected = read_map(maps, "original", "confidence")
    np.testing.assert_allclose(read_map(maps, "flipped", "confidence")[::-1], expected, atol=1e-3)
