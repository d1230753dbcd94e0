"""The page at `/` is tested in headless Chromium, against real servers."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from support.chat_page import DESKTOP, SCREENS
from support.scripted import scripted_server

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("there is no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    with scripted_server(tmp_path_factory.mktemp("page"), "--max-context", 32768, "--parallel", 1) as server:
        yield server


@pytest.fixture
def open_page(browser):
    """Opens a server's page in a new profile. The page must throw nothing, ask no other host, and fit the screen."""
    pages = []
    faults = []

    def note_error(line):
        if line.type == "error" and "Failed to load resource" not in line.text:
            faults.append(line.text)

    def open_page(url, screen=DESKTOP, status="Ready"):
        context = browser.new_context(**screen, permissions=["clipboard-read", "clipboard-write"])
        context.on("weberror", lambda error: faults.append(error.error))
        context.on("console", note_error)
        context.on("request", lambda request: request.url.startswith((url, "blob:")) or faults.append(request.url))
        page = context.new_page()
        pages.append((page, screen["viewport"]["width"]))
        page.goto(url)
        expect(page.locator("#status")).to_have_text(status)
        return page

    yield open_page
    overflows = [page.evaluate("document.documentElement.scrollWidth") - width for page, width in pages]
    for page, _ in pages:
        page.context.close()
    assert not faults
    assert not any(overflows)


@pytest.fixture
def page(open_page, server):
    server.says("</think>\n\nYes.")
    return open_page(server.url)


@pytest.fixture(params=SCREENS)
def screen(request):
    return SCREENS[request.param]


@pytest.fixture
def any_page(open_page, server, screen):
    """Is the page on each screen."""
    server.says("</think>\n\nYes.")
    return open_page(server.url, screen)
