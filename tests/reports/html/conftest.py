"""The tests of a module share one headless Chromium."""

import shutil

import pytest

NAMES = ("chromium", "chromium-browser", "google-chrome")
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
TIMEOUT_MS = 240_000  # This only ends a hang, so it is generous.


@pytest.fixture(scope="module")
def tab():
    """Yield an offline browser tab. Its `requests` lists all that a page fetches, and `errors` all that fails in it."""
    path = next(filter(None, map(shutil.which, NAMES)), None)
    if path is None:
        pytest.skip(f"none of {', '.join(NAMES)} is on PATH; Debian's package is chromium")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=path, args=FLAGS, timeout=TIMEOUT_MS)
        page = browser.new_page(viewport={"width": 1100, "height": 700}, offline=True)
        page.set_default_timeout(TIMEOUT_MS)
        page.requests, page.errors = [], []
        page.on("request", lambda request: request.is_navigation_request() or page.requests.append(request.url))
        page.on("console", lambda message: message.type == "error" and page.errors.append(message.text))
        page.on("pageerror", lambda error: page.errors.append(str(error)))
        yield page
        browser.close()
