"""The built site, served from a sub-path, and Chromium: `make test-site`."""

import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import sync_playwright

from website.build import ROOT

SITE = ROOT / "site"


@pytest.fixture(scope="session")
def address(tmp_path_factory):
    shutil.copytree(SITE, (served := tmp_path_factory.mktemp("host")) / "some" / "path")
    handler = partial(SimpleHTTPRequestHandler, directory=served)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/some/path/"
        server.shutdown()


@pytest.fixture(scope="session")
def browser():
    found = next(
        filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
    )
    assert found, "these tests need Chromium on the PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=found)


@pytest.fixture
def page(browser, address):
    """On a phone, in the dark. Any error, or request to another place, fails the test."""
    page = browser.new_page(viewport={"width": 360, "height": 740}, color_scheme="dark")
    faults = []
    page.on("pageerror", faults.append)
    page.on("response", lambda response: response.status < 400 or faults.append(response.url))
    elsewhere = lambda url: not url.startswith(address)  # noqa: E731
    page.route(elsewhere, lambda route: (faults.append(route.request.url), route.abort()))
    yield page
    page.close()
    assert [fault for fault in faults if "favicon" not in str(fault)] == []
