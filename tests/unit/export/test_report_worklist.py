"""The report's worklist, navigation and decisions, in Chromium."""

import csv
import io
import shutil
import subprocess
from urllib.parse import quote

import numpy as np
import pytest
from helpers import read_csv_rows
from report_page import get_case_names, open_report, wait_until_drawn

from evseg.calibration.conformal import ReviewThreshold
from evseg.export.worklist import create_failure_row
from evseg.size_interval import SizeMargins
from evseg.utils.errors import UserError

SEG = np.eye(40, dtype=np.uint8)
MARKUP_NAME = """=<img src=x onerror="document.title=1"> '#?%41&+\u00e4"""
NOTE = '=1+1, "a fold";\n<b>L\u00e4sion'


@pytest.fixture
def results(create_result):
    names = ("a", MARKUP_NAME, "c")
    return [create_result(SEG, name=name, predicted_dice=0.1 * index) for index, name in enumerate(names)]


def get_decisions(page):
    return page.locator(".decision").all_inner_texts()


def save_decisions(page):
    with page.expect_download() as download:
        page.click("#save")
    return download.value.path().read_bytes()


def load_decisions(page, content):
    """Return the page's notification."""
    page.set_input_files("#decisions-file", {"name": "d.csv", "mimeType": "text/csv", "buffer": content})
    notification = page.locator("#notification:visible span").inner_text()
    page.click("#notification button")
    return notification


def test_sizes_show_their_interval(page, create_result, write_report):
    open_report(page, write_report(create_result(SEG, size_margins=SizeMargins((12.0,), has_guarantee=False))))
    assert "90% interval" in page.locator("th").last.inner_text()
    assert page.locator("td").last.inner_text().splitlines() == ["40 px", "28 to 52", "estimated"]


def test_decisions_survive_a_reload_and_a_save_and_load(page, results, write_report, tmp_path):
    maps = write_report(*results)
    open_report(page, maps)
    page.keyboard.press("a")
    page.click("#next")
    page.click("[value=flagged]")
    page.locator("#note").press_sequentially(NOTE)
    page.reload()
    assert get_decisions(page) == ["accepted", "flagged", ""]
    assert (page.inner_text("#name"), page.input_value("#note")) == (MARKUP_NAME, NOTE)
    assert page.inner_text("#progress") == "2 of 3 decided"

    content = save_decisions(page)
    header, *rows = csv.reader(io.StringIO(content.decode("utf-8-sig"), newline=""))
    assert header == ["case", "decision", "note", "result_id", "decided_at"]
    assert [row[:3] for row in rows] == [
        ["a", "accepted", ""],
        [f"'{MARKUP_NAME}", "flagged", f"'{NOTE}"],
        ["c", "", ""],
    ]
    assert [row[3] for row in rows] == [row["result_id"] for row in read_csv_rows(maps / "cases.csv")]

    open_report(page, shutil.copytree(maps, tmp_path / "copy"))
    assert get_decisions(page) == ["", "", ""]
    assert load_decisions(page, content) == "Decisions loaded from d.csv: 2."
    assert save_decisions(page) == content
    page.keyboard.press("a")
    assert get_decisions(page) == ["", "flagged", ""]


def test_decisions_never_attach_to_other_results(page, results, create_result, write_report):
    open_report(page, write_report(*results))
    for key in ("a", "ArrowDown", "r"):
        page.keyboard.press(key)
    content = save_decisions(page)
    write_report(create_result(SEG[::-1], name="a", predicted_dice=0.0), *results[1:])
    page.reload()
    assert get_decisions(page) == ["", "rejected", ""]
    assert "made on other results: 1, such as a." in load_decisions(page, content)
    assert get_decisions(page) == ["", "rejected", ""]


def test_loading_asks_before_replacing_and_rejects_invalid_files(page, results, write_report):
    maps = write_report(*results)
    open_report(page, maps)
    result_id = read_csv_rows(maps / "cases.csv")[0]["result_id"]
    page.keyboard.press("a")
    for content, expected in (
        (b"case,status\na,familiar\n", "no column named decision or result_id"),
        (b"", "no column named"),
        (f"result_id,decision\n{result_id},flagged\nr0,maybe".encode(), 'row 3 has the decision "maybe"'),
        (b'result_id,decision\n"r0,flagged', "row 2 has an unbalanced quotation mark"),
        (b"result_id,decision,note\nr0,flagged,\xe4", "CSV UTF-8"),
    ):
        assert expected in load_decisions(page, content)
    spreadsheet_content = f"decision;result_id;note\r\nRejected;{result_id};\r\n".encode()
    load_decisions(page, spreadsheet_content)  # Playwright dismisses a dialog by default
    assert get_decisions(page)[0] == "accepted"
    page.once("dialog", lambda dialog: dialog.accept())
    load_decisions(page, spreadsheet_content)
    assert get_decisions(page)[0] == "rejected"


def test_decisions_can_be_saved_without_browser_storage(page, results, write_report):
    page.add_init_script("Storage.prototype.setItem = () => { throw new Error('quota'); }")
    open_report(page, write_report(*results))
    page.keyboard.press("r")
    assert page.is_visible("#storage-warning")
    assert b'"a","rejected"' in save_decisions(page)


def test_address_names_the_case(page, results, write_report):
    maps = write_report(*results)
    open_report(page, maps, f"#{quote(MARKUP_NAME)}")
    assert page.inner_text("#name") == MARKUP_NAME
    assert page.get_attribute(".plane", "data-status") == "ready"
    assert page.title() == "Cases to review"
    page.click("#previous")
    assert page.url.endswith("report.html#a")
    assert page.is_disabled("#previous")
    open_report(page, maps, "#c")
    assert page.inner_text("#name") == "c"
    open_report(page, maps, "#100%")
    assert 'no result for the case "100%"' in page.inner_text("#notification")


def test_down_key_selects_the_next_case_after_any_click(page, results, write_report):
    open_report(page, write_report(*results))
    slider = "[data-control=review] [type=range]"
    for selector in ("th:nth-child(4) button", "#frame", slider, "#zoom"):
        page.click("bdi:text-is('a')")
        page.click(selector)
        opacity = page.input_value(slider)
        page.keyboard.press("ArrowDown")
        assert (page.inner_text("#name"), page.input_value(slider)) == (MARKUP_NAME, opacity)


def test_sorting_groups_units_and_unknown_values(page, create_result, write_report):
    results = (
        create_result(SEG, name="40px", predicted_dice=0.2),
        create_result(SEG, name="160mm", spacing=(2, 2), predicted_dice=0.5, strangeness=2.0),
        create_result(SEG, name="10mm", spacing=(0.5, 0.5), predicted_dice=0.9),
    )
    open_report(page, write_report(*results))
    for heading, expected in (
        ("Size of gland", ["10mm", "160mm", "40px"]),
        ("Size of gland", ["160mm", "10mm", "40px"]),
        ("Expected quality", ["40px", "10mm", "160mm"]),
        ("Expected quality", ["10mm", "40px", "160mm"]),
        ("Case", ["10mm", "40px", "160mm"]),
    ):
        page.click(f"th button:has-text('{heading}')")
        assert get_case_names(page) == expected


def test_each_case_states_whether_the_guarantee_applies(page, create_result, write_report):
    novelty = np.zeros(SEG.shape, np.float32)
    novelty[:10] = 1
    familiar = create_result(SEG, name="familiar")
    open_report(page, write_report(create_result(SEG, novelty=novelty, review=novelty > 0), familiar))
    assert page.inner_text("#guarantee").startswith("No guarantee. 25% of the image is unlike")
    page.click("#next")
    assert page.inner_text("#guarantee") == "The guarantee applies to this case."
    open_report(page, write_report(familiar, name="other", review=ReviewThreshold("uncertainty", 0.5, 0.8, 0, 0.1)))
    assert page.inner_text("#guarantee").startswith("No guarantee. The region is an estimate")


def test_run_in_which_every_file_failed(page, write_report):
    open_report(page, write_report(extra_rows=[create_failure_row("<b>", UserError("is truncated"))]))
    assert "No file could be analysed" in page.inner_text("main")
    assert page.inner_text("#failed li") == "<b>: is truncated"
    assert page.is_hidden("#save")


@pytest.mark.parametrize(("width", "height"), [(1280, 600), (768, 1024), (1024, 768)])
def test_image_and_controls_are_in_view(width, height, page, create_result, write_report):
    page.set_viewport_size({"width": width, "height": height})
    failures = [create_failure_row(f"f{index}", UserError("is truncated")) for index in range(20)]
    results = [create_result(SEG, name=f"long name {index} " * 3, strangeness=2.0) for index in range(20)]
    open_report(page, write_report(*results, extra_rows=failures))
    for selector in ("#frame", "#zoom", "#note", "#next", "#save", "#legend", "tr[aria-current]"):
        box = page.locator(selector).bounding_box()
        assert 0 <= box["x"] < box["x"] + box["width"] <= width, selector
        assert 0 <= box["y"] < box["y"] + box["height"] <= height, selector
    assert page.locator("#frame").bounding_box()["height"] > 0.35 * height


@pytest.mark.skipif(shutil.which("pdftotext") is None, reason="requires pdftotext on the PATH")
def test_every_printed_page_has_the_headings(page, create_result, write_report):
    open_report(page, write_report(*(create_result(SEG, name=f"case{index}") for index in range(30))))
    page.click("[value=flagged]")
    page.fill("#note", "a fold")
    wait_until_drawn(page)
    text = subprocess.run(["pdftotext", "-", "-"], input=page.pdf(), capture_output=True, check=True).stdout.decode()
    first_page, second_page = text.split("\f")[:2]
    assert "a fold" in first_page
    assert "decision" in first_page
    assert "decision" in second_page
