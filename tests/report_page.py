"""Fixtures and helpers that open report.html in Chromium, from disk and with the network disabled."""

import io
import shutil

import numpy as np
import pytest
from PIL import Image

CHROMIUM_PATH = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if CHROMIUM_PATH is None:
        pytest.skip("requires Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM_PATH)


@pytest.fixture
def page(browser):
    errors = []
    request_urls = []
    page = browser.new_page(offline=True, viewport={"width": 1280, "height": 600})
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: request_urls.append(request.url))
    yield page
    page.close()
    assert errors == []
    assert [url for url in request_urls if not url.startswith(("file:", "blob:"))] == []


def wait_until_drawn(page):
    page.evaluate("new Promise(resolve => requestAnimationFrame(() => requestAnimationFrame(resolve)))")
    page.wait_for_function("!document.querySelector('[data-status=loading], [data-status=refining]')")


def open_report(page, directory, fragment=""):
    page.goto((directory / "report.html").as_uri() + fragment)
    wait_until_drawn(page)


def capture_pixels(page, selector="#frame"):
    """Return the RGB pixels of the first element that matches ``selector``."""
    screenshot = page.screenshot(clip=page.locator(selector).first.bounding_box())
    return np.asarray(Image.open(io.BytesIO(screenshot)).convert("RGB")).astype(int)


def get_case_names(page):
    return page.locator("bdi").all_inner_texts()
