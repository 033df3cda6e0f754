"""The report's viewer, in Chromium."""

import shutil
import subprocess

import numpy as np
import pytest
from helpers import read_image
from report_page import capture_pixels, open_report, wait_until_drawn

from evseg.export.layers import get_outline_colors
from evseg.io.scan import Scan

RED, GREEN, BLUE = (200, 0, 0), (0, 200, 0), (0, 0, 200)
# Playwright cannot delay a file: request.
DELAY_OUTLINE_SCRIPT = """() => Object.defineProperty(HTMLImageElement.prototype, "src", {
  set(url) {
    const load = () => this.setAttribute("src", url);
    if (url.includes("/outline_")) window.loadOutline = load;
    else load();
  },
})"""


def find_color(pixels, color, tolerance=20):
    return (np.abs(pixels.astype(int) - color) <= tolerance).all(-1)


def get_bounds(mask):
    """Return the first and the last row and column of ``mask``."""
    points = np.argwhere(mask)
    return np.concatenate([points.min(0), points.max(0)])


def press_key(page, key):
    page.keyboard.press(key)
    wait_until_drawn(page)


@pytest.fixture
def create_colored_result(create_result):
    def create(name, color, **options):
        pixels = np.empty((3, 600, 900), np.uint8)
        pixels.T[:] = color
        seg = np.zeros((600, 900), np.uint8)
        seg[100:200, 100:300] = 1
        return create_result(seg, name=name, scan=Scan(pixels), **options)

    return create


@pytest.fixture
def marked_report(create_colored_result, write_report):
    """A red image with a blue square, which lies in the smaller of its two review regions."""
    review = np.zeros((600, 900), bool)
    review[50:250, 50:350] = review[400:500, 700:800] = True
    result = create_colored_result("x", RED, review=review)
    result.scan.pixels[:, 432:464, 736:768].T[:] = BLUE
    return write_report(result)


def test_nothing_is_shown_until_all_layers_are_loaded(page, create_colored_result, write_report):
    open_report(page, write_report(create_colored_result("a", RED), create_colored_result("b", GREEN)))
    assert find_color(capture_pixels(page), RED).any()
    page.evaluate(DELAY_OUTLINE_SCRIPT)
    page.keyboard.press("ArrowDown")
    page.wait_for_function("planeViews[0]?.usedLayerSets[0].images.image.complete")
    page.evaluate("drawViews()")
    pixels = capture_pixels(page)
    assert (find_color(pixels, RED) | find_color(pixels, GREEN)).mean() < 0.001  # text can have coloured fringes
    assert "Loading" in page.inner_text("#frame")
    page.evaluate("loadOutline()")
    wait_until_drawn(page)
    assert find_color(capture_pixels(page), GREEN).any()


@pytest.mark.parametrize("file_name", ["review_axial_0.png", "image_axial_0.jpeg", "index.js"])
def test_missing_file_gives_a_message_and_no_image(file_name, page, marked_report):
    (marked_report / "x/layers" / file_name).unlink()
    open_report(page, marked_report)
    assert f"x/layers/{file_name} is missing" in page.inner_text("#frame")
    assert not find_color(capture_pixels(page), RED).any()


def test_case_that_is_not_shown_cannot_be_accepted(page, marked_report):
    next(marked_report.rglob("outline_*")).unlink()
    open_report(page, marked_report)
    for key, decision in (("a", ""), ("f", "flagged")):
        press_key(page, key)
        assert page.get_attribute("tbody tr", "data-decision") == decision
    assert "not accepted" in page.inner_text("#notification")


def test_layers_can_be_hidden_and_faded(page, marked_report):
    open_report(page, marked_report)
    page.fill("[data-control=review] [type=range]", "1")
    assert find_color(capture_pixels(page), (255, 176, 0)).any()
    page.uncheck("[data-control=review] [type=checkbox]")
    assert not find_color(capture_pixels(page), (255, 176, 0)).any()


def test_key_steps_through_regions_largest_first(page, marked_report):
    open_report(page, marked_report)
    page.uncheck("[data-control=review] [type=checkbox]")
    initial_pixels = capture_pixels(page)
    press_key(page, "n")
    assert page.inner_text("#region-status") == "Region 1 of 2: review"
    press_key(page, "n")
    pixels = capture_pixels(page)
    assert find_color(pixels, BLUE)[pixels.shape[0] // 2, pixels.shape[1] // 2]
    press_key(page, "n")
    np.testing.assert_array_equal(capture_pixels(page), initial_pixels)


def test_rotation_keeps_the_centre(page, marked_report):
    page.set_viewport_size({"width": 1024, "height": 768})
    open_report(page, marked_report)
    page.uncheck("[data-control=review] [type=checkbox]")
    press_key(page, "Shift+N")
    page.set_viewport_size({"width": 768, "height": 1024})
    wait_until_drawn(page)
    pixels = capture_pixels(page)
    assert find_color(pixels, BLUE)[pixels.shape[0] // 2, pixels.shape[1] // 2]


@pytest.mark.skipif(shutil.which("pdftoppm") is None, reason="requires pdftoppm on the PATH")
def test_printed_field_is_the_field_on_screen(page, marked_report, tmp_path):
    open_report(page, marked_report)
    page.uncheck("[data-control=review] [type=checkbox]")
    for key in ("Shift+N", "+"):
        press_key(page, key)
    subprocess.run(["pdftoppm", "-png", "-singlefile", "-", tmp_path / "page"], input=page.pdf(), check=True)

    def get_relative_bounds(pixels):
        top, left, bottom, right = get_bounds(find_color(pixels, RED, 6))
        frame = pixels[top:bottom, left:right]
        return get_bounds(find_color(frame, BLUE, 6)[:, : frame.shape[1] * 2 // 3]) / np.tile(frame.shape[:2], 2)

    actual = get_relative_bounds(read_image(tmp_path / "page.png"))
    np.testing.assert_allclose(actual, get_relative_bounds(capture_pixels(page)), atol=0.01)


@pytest.mark.parametrize(("background", "expected_color"), [(0, 255), (255, 0)])
def test_outline_is_visible_when_zoomed_out(background, expected_color, page, create_result, write_report):
    seg = np.zeros((2000, 2000), np.uint8)
    seg[503:1507, 503:1507] = 1
    open_report(page, write_report(create_result(seg, scan=Scan(np.full((3, *seg.shape), background, np.uint8)))))
    pixels = capture_pixels(page)
    center_row, center_column = np.array(pixels.shape[:2]) // 2
    profile = pixels[center_row, center_column : center_column + center_row - 5, 0]
    assert np.abs(profile - expected_color).min() < 110


def test_volume_opens_on_the_slices_with_most_to_review(page, create_result, write_report, plan):
    plan = plan.model_copy(update={"intensity": "mri", "class_names": list("0abc"), "class_values": [0, 1, 2, 3]})
    seg = np.zeros((30, 24, 20), np.uint8)
    seg[3:9, 4:12, 10:18], seg[12:18, 4:12, 10:18], seg[21:27, 4:12, 10:18] = 1, 2, 3
    review = np.zeros(seg.shape, bool)
    review[20:28, 7, 14] = review[22, 5:10, 14] = review[22, 7, 12:16] = review[2, 20, 1] = True
    scan = Scan(np.zeros((1, *seg.shape), np.uint8), np.eye(4))
    open_report(page, write_report(create_result(seg, scan=scan, review=review, plan=plan, spacing=(1, 1, 2))))
    labels = page.locator(".plane output")
    assert labels.all_inner_texts() == ["axial 15 of 20", "coronal 8 of 24", "sagittal 23 of 30"]
    pixels = capture_pixels(page, ".surface")
    columns = [np.median(np.nonzero(find_color(pixels[:-30], color, 2))[1]) for color in get_outline_colors(plan)]
    assert columns[0] > columns[1] > columns[2]  # the patient's right is on the left

    press_key(page, "PageUp")
    assert labels.first.inner_text() == "axial 16 of 20"
    page.locator(".plane input").first.fill("1")
    wait_until_drawn(page)
    assert not find_color(capture_pixels(page, ".surface"), get_outline_colors(plan)[1], 2).any()
    press_key(page, "Shift+N")
    assert labels.all_inner_texts() == ["axial 2 of 20", "coronal 21 of 24", "sagittal 3 of 30"]
    box = page.locator(".surface").first.bounding_box()
    page.mouse.click(box["x"] + box["width"] / 2 + 3, box["y"] + box["height"] / 2 + 3)
    wait_until_drawn(page)
    assert labels.all_inner_texts() == ["axial 2 of 20", "coronal 12 of 24", "sagittal 15 of 30"]


def test_slide_layers_are_aligned_and_scaled_at_each_level(page, slide_report):
    open_report(page, slide_report)
    page.uncheck("[data-control=review] [type=checkbox]")
    press_key(page, "n")
    page.evaluate("viewerState.region = null")  # removes the region's box
    for _ in range(4):
        press_key(page, "-")
        page.uncheck("[data-control=outline] [type=checkbox]")
        image = capture_pixels(page)[60:-30]
        page.check("[data-control=outline] [type=checkbox]")
        pixels = capture_pixels(page)
        object_bounds = get_bounds(find_color(image, (60, 0, 60)))
        np.testing.assert_allclose(get_bounds(np.abs(pixels[60:-30] - image).max(-1) > 30), object_bounds, atol=3)
        bar_length = find_color(pixels[-15], (0, 0, 0), 60)[11:].argmin()
        micrometres = int(page.get_attribute("[data-layer=marks]", "aria-label").split()[2])
        assert object_bounds[3] - object_bounds[1] + 1 == pytest.approx(100 * bar_length / micrometres, abs=3)


def test_wheel_pinch_and_minimap_move_the_slide(page, slide_report):
    open_report(page, slide_report)
    box = page.locator("#frame").bounding_box()
    x, y = box["x"] + 300, box["y"] + box["height"] / 2

    def get_view():
        wait_until_drawn(page)
        return page.evaluate("y => [planeViews[0].zoom, ...planeViews[0].toImage([300, y])]", box["height"] / 2)

    _, *anchor = get_view()
    page.mouse.move(x, y)
    page.mouse.wheel(0, -600)
    page.wait_for_function("planeViews[0].zoom > 1")
    assert get_view() == pytest.approx([4, *anchor], rel=0.01)
    session = page.context.new_cdp_session(page)
    for event_type, offset in (("touchStart", 40), ("touchMove", 60), ("touchMove", 80), ("touchEnd", 0)):
        points = [{"x": x + sign * offset, "y": y} for sign in (-1, 1) if offset]
        session.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": points})
    assert get_view() == pytest.approx([8, *anchor], rel=0.01)
    page.mouse.click(box["x"] + box["width"] - 12, box["y"] + 20)
    assert get_view()[1] > 4000


def test_missing_tile_gives_a_message(page, slide_report):
    (slide_report / "x/layers/outline_level0_1_3.png").unlink()
    open_report(page, slide_report)
    press_key(page, "n")
    assert "outline_level0_1_3.png is missing" in page.inner_text("#frame")
