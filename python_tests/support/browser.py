"""A real browser, from the system's packages."""

import contextlib
import shutil

import pytest


@contextlib.contextmanager
def opened(path, **options):
    """The page, and the lists of what it asked for and of its errors."""
    if (program := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        pytest.skip("needs chromium")
    playwright = pytest.importorskip("playwright.sync_api")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program)
        page, requests, errors = browser.new_page(**options), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: errors.append(message.text))
        page.goto(path.as_uri())
        yield page, requests, errors
        browser.close()
