import json

import numpy as np
import pytest
from PIL import Image

from evseg.export.layers import NOVEL_COLOR, get_outline_colors
from evseg.export.legend import compute_scale_bar
from evseg.export.overlays import write_overlays
from evseg.export.regions import MAX_REGION_COUNT, find_regions
from evseg.io.scan import Scan


def read_image(path):
    with Image.open(path) as image:
        return np.array(image)


def read_layer_index(case_directory):
    return json.loads((case_directory / "layers/index.js").read_text().partition("=")[2].rstrip(";\n"))


def test_overlay_is_aligned_with_the_image(create_result, tmp_path):
    pixels = np.random.default_rng(0).integers(1, 256, (3, 20, 30), np.uint8)
    seg = np.zeros((20, 30), np.uint8)
    seg[2:8, 3:12] = 1
    uncertainty = np.zeros(seg.shape, np.float32)
    uncertainty[15:, 25:] = 1
    write_overlays(create_result(seg, scan=Scan(pixels), uncertainty=uncertainty), tmp_path)

    overlay = read_image(tmp_path / "x_overlay.png")
    expected_outline = seg.astype(bool)
    expected_outline[3:7, 4:11] = False
    np.testing.assert_array_equal((overlay == 0).all(-1), expected_outline)
    is_changed = (overlay != np.moveaxis(pixels, 0, -1)).any(-1)
    np.testing.assert_array_equal(is_changed, expected_outline | (uncertainty > 0))


def test_outline_separates_touching_instances(create_result, tmp_path):
    instances = np.repeat([[1, 1, 1, 2, 2, 2]], 4, axis=0).astype(np.int32)
    write_overlays(create_result(np.ones((4, 6), np.uint8), instances=instances), tmp_path)
    assert read_image(tmp_path / "layers/outline_axial_0.png").tolist() == [[0, 0, 1, 1, 0, 0]] * 4


def test_volume_is_shown_in_radiological_convention(create_result, tmp_path):
    seg = np.zeros((6, 4, 5), np.uint8)
    review = np.zeros(seg.shape, bool)
    review[-1, -1, 3] = True  # right, anterior
    result = create_result(seg, scan=Scan(seg[None], np.eye(4)), spacing=(2.0, 1.0, 1.0), review=review)
    write_overlays(result, tmp_path)
    index = read_layer_index(tmp_path)
    assert (index["shape"], index["spacing"], index["initial_point"]) == ([5, 4, 6], [1, 1, 2], [1, 0, 0])
    for plane, shape, expected in (
        ("axial", (5, 4, 6), [1, 0, 0]),
        ("coronal", (4, 5, 6), [0, 1, 0]),
        ("sagittal", (6, 5, 4), [0, 1, 0]),
    ):
        assert np.argwhere(read_image(tmp_path / f"layers/review_{plane}_0.png").reshape(shape)).tolist() == [expected]
    assert read_image(tmp_path / "x_overlay.png").shape == (4, 6, 3)


def test_large_image_has_subsampled_layers_and_a_full_size_overlay(create_result, tmp_path):
    write_overlays(create_result(np.zeros((4, 2100), np.uint8)), tmp_path)
    assert read_image(tmp_path / "layers/image_axial_0.jpeg").shape == (2, 1050, 3)
    assert read_image(tmp_path / "x_overlay.png").shape == (4, 2100, 3)


def test_first_outline_color_depends_on_intensity(plan):
    assert get_outline_colors(plan) == [(0, 0, 0)]
    assert get_outline_colors(plan.model_copy(update={"intensity": "ct"})) == [(255, 255, 255)]


def test_novel_region_is_hatched_and_its_tissue_stays_visible(create_result, tmp_path):
    pixels = np.random.default_rng(0).integers(1, 200, (3, 80, 90), np.uint8)
    novel = np.zeros((80, 90), bool)
    novel[10:70, 20:80] = True
    novelty = novel.astype(np.float32)
    seg = np.zeros(novel.shape, np.uint8)
    write_overlays(create_result(seg, scan=Scan(pixels), uncertainty=novelty, novelty=novelty, review=novel), tmp_path)

    overlay = read_image(tmp_path / "x_overlay.png")
    is_hatched = (overlay != np.moveaxis(pixels, 0, -1)).any(-1)
    assert (overlay[10, 20:80] == NOVEL_COLOR).all()
    assert not is_hatched[~novel].any()
    assert 0.1 < is_hatched[novel].mean() < 0.3


def test_single_coronal_slice_has_one_plane(create_result, tmp_path):
    seg = np.ones((6, 1, 5), np.uint8)
    write_overlays(create_result(seg, scan=Scan(seg[None], np.eye(4))), tmp_path)
    assert [plane["name"] for plane in read_layer_index(tmp_path)["planes"]] == ["coronal"]
    assert read_image(tmp_path / "x_overlay.png").shape == (5, 6, 3)


@pytest.mark.parametrize(("spacing", "expected_length"), [((0.004, 0.001), 100), (None, 0)])
def test_overlay_has_a_legend_and_a_scale_bar(spacing, expected_length, create_result, tmp_path):
    write_overlays(create_result(np.zeros((400, 600), np.uint8), spacing=spacing), tmp_path)
    overlay = read_image(tmp_path / "x_overlay.png")
    assert overlay.shape == (400, 600, 3)
    assert (overlay[:-20] == 200).all()
    assert (overlay[-20:] != 200).any()
    is_bar = (overlay[..., 0] == 0) & np.roll(overlay[..., 0] == 0, 1, 0)
    assert is_bar[:, :105].sum(1).max() == pytest.approx(expected_length, abs=0 if spacing else 10)


@pytest.mark.parametrize(
    ("pixel_width", "expected"), [(0.00062, (81, "50 \u00b5m")), (0.7, (71, "50 mm")), (2.5e-6, (80, "200 nm"))]
)
def test_scale_bar_has_a_round_length(pixel_width, expected):
    assert compute_scale_bar(pixel_width, 100) == expected


def test_regions_are_sorted_by_size_and_counted():
    review = np.zeros((1, 40, 200), bool)
    review[0, 0, ::2] = review[0, 10:20, 10:30] = True
    novel = np.zeros_like(review)
    novel[0, 10:20, 10:25] = True
    found = find_regions(review, novel)
    assert (found["region_count"], len(found["regions"])) == (102, MAX_REGION_COUNT)
    boxes = [(region["kind"], region["start"], region["stop"]) for region in found["regions"][:2]]
    assert boxes == [("novel", [0, 10, 10], [1, 20, 25]), ("review", [0, 10, 25], [1, 20, 30])]


def test_slide_tiles_cover_analysed_blocks_and_match_the_mask(slide_report):
    layers = slide_report / "x/layers"
    keys = sorted(path.stem.removeprefix("image_level") for path in layers.glob("image_level*"))
    assert keys == ["0_0_3", "0_0_4", "0_1_3", "0_1_4", "1_0_1", "1_0_2"]
    assert not list(layers.glob("uncertainty_*"))
    outline = np.vstack([read_image(layers / f"outline_level0_{row}_3.png") for row in range(2)])
    expected = np.zeros((1024, 512), np.uint8)
    expected[412:612, 312:] = 1
    expected[413:611, 313:-1] = 0
    np.testing.assert_array_equal(outline, expected)
    is_dark = read_image(layers / "image_level1_0_1.jpeg")[..., 1] < 128
    np.testing.assert_array_equal(is_dark, read_image(layers / "review_level1_0_1.png"))
    regions = read_layer_index(slide_report / "x")["regions"]
    assert [(item["kind"], item["start"]) for item in regions] == [
        ("review", [0, 412, 1848]),
        ("novel", [0, 100, 2400]),
    ]
