"""One browser and one filled service for the dashboard's tests."""

import shutil
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect, sync_playwright

from hipfind.perfdb.db.database import Database
from hipfind.perfdb.results.store import Store
from support.dashboard import import_two_devices, store_gpu_results
from support.row_sums import ROW_SUMS
from support.services import served
from support.tools import require

TIMEOUT_MS = 25_000


@pytest.fixture(scope="module")
def browser():
    chromium = require(shutil.which("chromium") or shutil.which("chromium-browser"), "needs chromium on PATH")
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    """Its reductions have three small solvers, which wait while its `folder` has the hold file."""
    folder = tmp_path_factory.mktemp("dashboard")
    with Database(folder / "perf.db") as database:
        store_gpu_results(Store(database))
    with served(folder / "perf.db", command=[*ROW_SUMS, "--all-convolutions"], cwd=folder) as http:
        http.folder = folder
        import_two_devices(http)
        yield http


@pytest.fixture
def page(browser, http):
    """A tab with `open(page, **params)`. The test fails on any error in its console, or any request to another host.

    Chromium reports each refused request there, so a test that provokes one names its status in `page.refusals`.
    """
    context = browser.new_context(viewport={"width": 1280, "height": 800})
    context.set_default_timeout(TIMEOUT_MS)
    page, errors, urls = context.new_page(), [], []
    page.refusals = set()
    page.on("console", lambda message: message.type in ("error", "warning") and errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on("dialog", lambda dialog: (errors.append(f"a dialog: {dialog.message}"), dialog.dismiss()))
    page.on("request", lambda request: urls.append(request.url))

    def open_page(name="", service=http, **params):
        old = page.query_selector("h1")
        page.goto(f"{str(service.base_url).rstrip('/')}/#/{name}?{urlencode(params)}")
        if old:
            old.wait_for_element_state("hidden")
        page.wait_for_selector("main[aria-busy=false]")

    page.open = open_page
    page.panel = lambda title: page.get_by_role("region", name=title, exact=True)
    page.button = lambda name: page.get_by_role("button", name=name, exact=True)
    yield page
    context.close()
    assert [error for error in errors if not any(str(status) in error for status in page.refusals)] == []
    assert [url for url in urls if not url.removeprefix("blob:").startswith("http://127.0.0.1:")] == []
