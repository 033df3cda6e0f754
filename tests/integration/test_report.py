"""report.html of a real prediction. tests/unit/export covers the page's controls."""

import numpy as np
from helpers import get_error_message, run_step, write_image
from report_page import open_report, wait_until_drawn


def test_report_shows_images_and_failures(page, gland_bundle, gland_image, tmp_path):
    write_image(tmp_path / "data/plain.png", gland_image)
    write_image(tmp_path / "data/white.png", np.full_like(gland_image, 255))
    (tmp_path / "data/corrupt.png").write_text("not an image")
    get_error_message(run_step, gland_bundle, "inference", tmp_path / "data", tmp_path / "maps")
    open_report(page, tmp_path / "maps")
    assert page.inner_text("#name") == "white"
    assert page.inner_text("#guarantee").startswith("No guarantee. The image's colour")
    assert "corrupt" in page.inner_text("#failed")
    assert "not a medical device" in page.inner_text("header")
    page.keyboard.press("ArrowDown")
    wait_until_drawn(page)
    assert page.inner_text("#name") == "plain"
    assert page.get_attribute(".plane", "data-status") == "ready"


def test_report_shows_a_volume_in_three_planes(page, volume_bundle, volume_dataset, tmp_path):
    open_report(page, run_step(volume_bundle, "inference", volume_dataset / "imagesTr/v0.nii.gz", tmp_path))
    labels = page.locator(".plane[data-status=ready] output").all_inner_texts()
    assert [label.split()[0] for label in labels] == ["axial", "coronal", "sagittal"]
