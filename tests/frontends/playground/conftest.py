import pytest
from playwright.sync_api import expect, sync_playwright

from tests.frontends.playground.driving import CHROMIUM, LOOPBACK_ONLY, QUIET, opened, unlock


@pytest.fixture(scope="module")
def browser():
    if CHROMIUM is None:
        pytest.skip("Chromium is not on PATH")
    with sync_playwright() as playwright:
        expect.set_options(timeout=60_000)
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=[*QUIET, LOOPBACK_ONLY])


@pytest.fixture
def page(browser, server):
    with opened(browser, server) as page:
        yield unlock(page)
