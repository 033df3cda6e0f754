"""Recalibration, out-of-distribution detection, and the inferer settings that a calibration is valid for."""

import html

import numpy as np
import pytest
from helpers import (
    FORMAT1_DIRECTORY,
    GRAYSCALE_BUNDLE_OPTIONS,
    assert_json_contains,
    capture_error_message,
    get_error_message,
    have_equal_weights,
    read_csv_rows,
    read_image,
    read_json,
    read_map,
    read_metrics,
    run_step,
    write_image,
)
from scipy.ndimage import gaussian_filter

import evseg
from evseg.bundle import load_calibration
from evseg.inferers import FlipSlidingWindowInferer

CUSTOM_ZOOMS = [0.5, 1.5]


def read_calibration(bundle):
    return read_json(bundle / "models/calibration.json")


def read_guarantee(maps):
    (row,) = read_csv_rows(maps / "cases.csv")
    assert row["status"] == "familiar"
    return row["guarantee"]


@pytest.fixture(scope="module")
def flip_bundle(gland_bundle, gland_dataset, tmp_path_factory):
    """``gland_bundle``, recalibrated for test-time augmentation with non-default zooms."""
    options = {"flips": True, "inferer::zooms": CUSTOM_ZOOMS}
    return run_step(gland_bundle, "calibrate", gland_dataset, tmp_path_factory.mktemp("flip_bundle"), **options)


def test_out_of_distribution_images_are_unfamiliar(gland_bundle, gland_image):
    model = evseg.load(gland_bundle)
    assert not model(gland_image).unfamiliar
    assert model(np.full_like(gland_image, 250)).unfamiliar
    assert model(gaussian_filter(gland_image, (6, 6, 0))).unfamiliar
    assert model(gland_image[..., [1, 0, 2]]).unfamiliar
    assert model(gland_image[..., 1]).unfamiliar


def test_recalibration_adapts_to_a_new_site(gland_bundle, gland_dataset, tmp_path):
    site = tmp_path / "site"
    for number in range(1, 15):
        split = "test" if number > 12 else "train"
        image = read_image(gland_dataset / f"train_{number}.bmp")[..., [1, 0, 2]]
        foreground = read_image(gland_dataset / f"train_{number}_anno.bmp") > 0
        write_image(site / split / "images" / f"{number}.png", image)
        write_image(site / split / "labels" / f"{number}.png", 255 * foreground.astype(np.uint8))
    calibrated = run_step(gland_bundle, "calibrate", site, tmp_path / "calibrated", **{"split::min_review_cases": 6})
    assert have_equal_weights(gland_bundle, calibrated)
    assert evseg.load(calibrated).calibration.review.cases == 6

    test_image = site / "test/images/13.png"
    assert evseg.load(gland_bundle)(test_image).unfamiliar
    assert not evseg.load(calibrated)(test_image).unfamiliar
    assert read_metrics(run_step(calibrated, "evaluate", site, tmp_path / "scores"))["cases"] == 2
    assert "--overwrite" in get_error_message(run_step, gland_bundle, "calibrate", site, calibrated)


def test_calibration_records_its_inferer_settings(gland_bundle, flip_bundle):
    assert read_calibration(gland_bundle)["inferer"]["flips"] is False
    assert read_calibration(flip_bundle)["inferer"].items() >= {"flips": True, "zooms": CUSTOM_ZOOMS}.items()


def test_calibrated_zooms_become_the_default(flip_bundle, gland_dataset, tmp_path):
    image_path = gland_dataset / "train_1.bmp"
    default = run_step(flip_bundle, "inference", image_path, tmp_path / "default")
    explicit = run_step(flip_bundle, "inference", image_path, tmp_path / "explicit", **{"inferer::zooms": CUSTOM_ZOOMS})
    other = run_step(flip_bundle, "inference", image_path, tmp_path / "other", **{"inferer::zooms": [0.75, 1.5]})

    uncertainty = read_map(default, "train_1", "uncertainty")
    np.testing.assert_array_equal(uncertainty, read_map(explicit, "train_1", "uncertainty"))
    assert np.abs(uncertainty - read_map(other, "train_1", "uncertainty")).max() > 0.01
    assert [read_guarantee(maps) for maps in (default, explicit, other)] == ["yes", "yes", "no"]


def test_disabling_flips_selects_the_single_pass_calibration(gland_bundle, flip_bundle, gland_dataset, tmp_path):
    calibration = read_calibration(flip_bundle)
    (variant,) = (variant for variant in calibration["variants"] if not variant["inferer"]["flips"])
    expected = read_calibration(gland_bundle)
    assert_json_contains(variant, {key: expected[key] for key in ("scaling", "threshold", "review")})
    assert calibration["review"]["threshold"] != pytest.approx(variant["review"]["threshold"])

    image_path = gland_dataset / "train_1.bmp"
    maps = run_step(flip_bundle, "inference", image_path, tmp_path / "maps", flips=False)
    assert read_guarantee(maps) == "yes"
    assert ((read_map(maps, "train_1", "review") > 0) == evseg.load(gland_bundle)(image_path).review).mean() > 0.999


@pytest.mark.parametrize("flips", [True, False])
def test_report_states_guarantee_only_for_calibrated_setting(flips, copy_format1_bundle, tmp_path):
    bundle = copy_format1_bundle("glands")  # calibrated with flips only
    image_path = FORMAT1_DIRECTORY / "data/glands/testB_1.bmp"
    maps = run_step(bundle, "inference", image_path, tmp_path / "maps", flips=flips)
    guarantee = evseg.load(bundle).calibration.review.format_guarantee()
    assert read_guarantee(maps) == ("yes" if flips else "no")
    assert (guarantee in html.unescape((maps / "report.html").read_text(encoding="utf-8"))) == flips


def test_bundle_root_option_never_mixes_two_models(grayscale_bundle, grayscale_dataset, tmp_path):
    options = GRAYSCALE_BUNDLE_OPTIONS | {"seed": 1}
    other = run_step("segmentation", "train", grayscale_dataset, tmp_path / "other", **options)
    output_dir = tmp_path / "calibrated"
    arguments = (grayscale_bundle, "calibrate", grayscale_dataset, output_dir)
    message = capture_error_message(run_step, *arguments, bundle_root=other)
    if message is None:
        expected = run_step(other, "calibrate", grayscale_dataset, tmp_path / "expected")
        assert have_equal_weights(output_dir, other)
        assert_json_contains(read_calibration(output_dir), read_calibration(expected))
    else:
        assert "bundle_root" in message.replace(str(tmp_path), "")
        assert not (output_dir / "models/model.pt").exists()


def test_other_windows_lose_the_guarantee_and_keep_the_scaling(gland_bundle):
    stored = load_calibration(gland_bundle)
    settings = stored.inferer | {"max_single_pass_pixels": 64**2}
    assert stored.review.cases
    assert load_calibration(gland_bundle, inferer=FlipSlidingWindowInferer(**stored.inferer)) == stored
    assert load_calibration(gland_bundle, inferer=FlipSlidingWindowInferer(**settings)) == stored.without_guarantee()
