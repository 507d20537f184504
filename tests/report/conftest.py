"""Fixtures for the pages, with a real browser from PATH or BAYES_GPUA_BROWSER."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.cli.fixtures import run_cli, survey

__all__ = ["run_cli", "survey"]

BROWSER_NAMES = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")


@pytest.fixture(scope="module")
def browser():
    # Not for the session: Playwright's event loop would conflict with the notebooks' tests.
    names = filter(None, [os.environ.get("BAYES_GPUA_BROWSER"), *BROWSER_NAMES])
    if (path := next(filter(None, map(shutil.which, names)), None)) is None:
        report = pytest.fail if os.environ.get("BAYES_GPUA_REQUIRE_BROWSER") else pytest.skip
        report("No Chromium on PATH: run `make browser`, or set BAYES_GPUA_BROWSER")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)
