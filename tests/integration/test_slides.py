"""Tiled inference on whole-slide images."""

import numpy as np
import pytest
import shapely
import tifffile
from helpers import get_error_message, read_csv_rows, read_image, read_json, run_step

import evseg


def write_slide(path, pixels, pixel_size=0.62):
    """Write a two-level Aperio slide. ``pixel_size`` is in micrometres; None omits it."""
    path.parent.mkdir(exist_ok=True)
    description = f"Aperio Image Library\n|MPP = {pixel_size}" if pixel_size else None
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(pixels, tile=(256, 256), compression="zlib", description=description, metadata=None)
        tiff.write(pixels[::4, ::4], tile=(256, 256), compression="zlib", subfiletype=1, metadata=None)
    return path


def measure_glands(maps, tissue_width):
    """Return the count and the total area of the GeoJSON glands, excluding those near the tissue's right edge."""
    areas = []
    for feature in read_json(maps / "s/s.geojson")["features"]:
        geometry = shapely.geometry.shape(feature["geometry"])
        if feature["properties"]["classification"]["name"] == "gland" and geometry.bounds[2] < tissue_width - 100:
            areas.append(geometry.area)
    return len(areas), sum(areas)


@pytest.mark.parametrize("flips", [False, True])
def test_tiled_inference_matches_single_pass_and_skips_background(flips, gland_bundle, gland_dataset, tmp_path):
    images = [read_image(gland_dataset / f"train_{number}.bmp") for number in range(1, 9)]
    tissue = np.vstack([np.hstack(np.roll(images, shift, 0)) for shift in range(7)])
    tissue_width = tissue.shape[1]
    pixels = np.pad(tissue, ((0, 0), (0, 1100), (0, 0)), constant_values=244)
    slide_path = write_slide(tmp_path / "data/s.svs", pixels)
    maps = run_step(gland_bundle, "inference", slide_path, tmp_path / "maps", flips=flips, **{"slides::block": 260})
    expected = evseg.load(gland_bundle, flips=flips)(pixels)

    with tifffile.TiffFile(maps / "s/s_seg.ome.tif") as tiff:
        mask = tiff.asarray()
        assert tiff.is_ome
        assert 'PhysicalSizeX="0.62' in tiff.ome_metadata
        assert len(tiff.series[0].levels) == 2
        np.testing.assert_array_equal(tiff.series[0].levels[1].asarray(), mask[::2, ::2])
    assert mask.shape == pixels.shape[:2]
    assert (mask == expected.seg)[:, :tissue_width].mean() > 0.995
    uncertainty = tifffile.imread(maps / "s/s_uncertainty.ome.tif") / 255
    difference = np.abs(uncertainty - expected.uncertainty)[:, :tissue_width]
    novelty = np.maximum(tifffile.imread(maps / "s/s_novelty.ome.tif") / 255, expected.novelty)[:, :tissue_width]
    assert difference[novelty < 0.02].mean() < 0.005
    assert difference.mean() < 0.01  # novelty is relative to the median of each block
    is_analysed = tifffile.imread(maps / "s/s_analysed.ome.tif") == 1
    assert is_analysed[:, :tissue_width].all()
    assert not is_analysed[:, 1536:].any()
    assert (uncertainty[~is_analysed] == 1).all()
    np.testing.assert_array_equal(tifffile.imread(maps / "s/s_confidence.ome.tif") > 0, is_analysed)

    single_block_maps = run_step(gland_bundle, "inference", slide_path, tmp_path / "single_block", flips=flips)
    assert measure_glands(maps, tissue_width) == pytest.approx(measure_glands(single_block_maps, tissue_width), 0.05)
    (row,) = read_csv_rows(maps / "cases.csv")
    assert row["guarantee"] == "no"
    assert row["note"] == f"{1 - is_analysed.mean():.0%} of the slide is bare glass and was not analysed."
    assert float(row["size_gland"]) == pytest.approx(mask.sum() * 0.00062**2, 1e-4)
    assert float(row["size_gland_low"]) < float(row["size_gland"]) < float(row["size_gland_high"])
    assert row["size_interval"] == "estimate"


def test_slide_without_resolution_requires_pixel_size(gland_bundle, gland_image, tmp_path):
    slide_path = write_slide(tmp_path / "data/s.tif", np.tile(gland_image, (5, 5, 1)), pixel_size=None)
    assert "--pixel_size" in get_error_message(run_step, gland_bundle, "inference", slide_path, tmp_path / "maps")
    maps = run_step(gland_bundle, "inference", slide_path, tmp_path / "maps", pixel_size=0.62)
    assert tifffile.imread(maps / "s/s_review.ome.tif").shape == (560, 720)


@pytest.mark.parametrize("glass_color", [(243, 243, 243), (243, 233, 241), (10, 10, 10)])
def test_dust_and_background_color_do_not_change_the_ood_score(glass_color, gland_bundle, gland_image, tmp_path):
    clean = np.tile(gland_image, (10, 10, 1))[:1024, :1024]
    dusty = np.full((1024, 3072, 3), glass_color, np.uint8)
    dusty[:, :1024] = clean
    dusty[100:108, 1200:1208] = dusty[300:308, 2800:2808] = 120
    for name, pixels in (("clean", clean), ("dusty", dusty)):
        write_slide(tmp_path / f"slides/{name}.svs", pixels)
    maps = run_step(gland_bundle, "inference", tmp_path / "slides", tmp_path / "maps", **{"slides::block": 512})
    scores = {row["case"]: float(row["strangeness"]) for row in read_csv_rows(maps / "cases.csv")}
    assert scores["dusty"] == pytest.approx(scores["clean"], rel=0.2)
