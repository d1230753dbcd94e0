"""The page at `/`, in headless Chromium against a real server."""

import importlib.metadata
import re
import shutil

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from support.scripted import scripted_server

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
MARKUP = '<img src="//example.invalid/x" onerror="document.title=1"> <b>&amp;</b>'
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="there is no chromium on PATH")
expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with scripted_server(tmp_path_factory.mktemp("page"), "--api-key", "secret", "--max-context", 32768) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def page(browser, server):
    """It has been given the key. Its timers run only when a test moves the clock."""
    page, faults, urls = browser.new_page(viewport={"width": 360, "height": 740}), [], []
    page.on("pageerror", lambda error: faults.append(error))
    page.on(
        "console", lambda line: line.type == "error" and "status of 4" not in line.text and faults.append(line.text)
    )
    page.on("request", lambda request: urls.append(request.url))
    page.clock.install(time=0)
    page.clock.pause_at(1)
    page.goto(server.url)
    for key, asked in (("wrong", "needs its API key"), ("secret", "refused that API key")):
        expect(page.locator("#key")).to_be_visible()
        expect(page.locator("#key")).to_contain_text(asked)
        page.fill("#key-text", key)
        page.press("#key-text", "Enter")
        poll(page)
    expect(page.locator("#model")).to_have_text("tiny on the CPU")
    yield page
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert not faults and all(url.startswith(server.url) for url in urls)
    page.close()


def poll(page):
    with page.expect_response("**/stats") as polled:
        while not polled.is_done():
            page.clock.run_for(1000)
            page.wait_for_timeout(50)


def say(page, text):
    page.fill("#message", text)
    page.press("#message", "Enter")


def test_a_chat_streams_as_text_and_shows_in_the_charts(page, server):
    expect(page.locator("#version")).to_have_text(importlib.metadata.version("strata-moe"))
    expect(page.locator("#map")).to_contain_text("There is no GPU")
    server.says(f"<i>hm</i>\n</think>\n\n{MARKUP}")
    for turn, question in enumerate([MARKUP, "Again"]):
        say(page, question)
        expect(page.locator(".reply footer").nth(turn)).to_contain_text("tok/s")
    assert page.locator("#turns p").all_text_contents() == [MARKUP, "<i>hm</i>", MARKUP, "Again", "<i>hm</i>", MARKUP]
    assert not page.locator("#turns :is(img, b, i)").count() and server.prompts[-1].count(MARKUP) == 2
    poll(page)
    expect(page.locator("#decode .legend li").last).to_contain_text("tok/s")
    expect(page.locator("#queue .note")).to_contain_text("2 finished")

    say(page, "x " * 17_000)
    expect(page.locator("#problem")).to_contain_text("too long")
    expect(page.locator("#message")).to_have_value("x " * 17_000)
    page.click("#clear")
    server.says("</think>\n\n" + "yyy " * 8000)
    say(page, "Go on")
    expect(page.locator(".reply")).to_contain_text("yyy")
    page.click("#stop")
    expect(page.locator(".reply footer")).to_have_text("Stopped")
    expect(page.locator(".reply footer")).to_be_in_viewport()
    assert MARKUP not in server.prompts[-1]


def test_the_page_shows_an_unload_and_a_chat_loads_the_model_again(page, server):
    httpx.post(server.url + "/unload", headers={"Authorization": "Bearer secret"}, timeout=20).raise_for_status()
    poll(page)
    expect(page.locator("#status")).to_have_text("Unloaded")
    server.says("</think>\n\nAwake")
    say(page, "Hi")
    expect(page.locator(".reply footer")).to_contain_text("tok/s")
    poll(page)
    expect(page.locator("#status")).to_have_text("Ready")


def test_the_map_at_full_size_and_no_polling_while_hidden(page, server):
    stats = httpx.get(server.url + "/stats", headers={"Authorization": "Bearer secret"}).json()
    cache = {"places": "2" * (47 * 512) + "3" * 256 + "0" * 256, "counts": {"vram": 256, "locked": 24064, "drive": 256}}
    cache |= {"vram_bytes": 1 << 29, "pcie_share": 0.5}
    polls = []

    def answer(route):
        polls.append(picks := {"hit": 9 * len(polls), "fetch": len(polls), "cpu": 0})
        route.fulfill(json=stats | {"model": "large", "layers": 48, "experts": 512, "cache": cache | {"picks": picks}})

    page.route("**/stats", answer)
    poll(page)
    poll(page)
    expect(page.locator("#hits .legend")).to_contain_text("In VRAM 90%")
    expect(page.locator("#memory .legend")).to_contain_text("Experts in VRAM 512 MiB")
    canvas = page.locator("#map canvas")
    box = canvas.bounding_box()
    canvas.hover(position={"x": box["width"] / 4, "y": box["height"] - 2})
    expect(page.locator("#map .note")).to_contain_text(re.compile(r"Layer 47, expert 12\d: VRAM"))
    pixel = "(c, [x, y]) => [...c.getContext('2d').getImageData(x * c.width / 512, y * c.height / 48, 1, 1).data]"
    colours = [canvas.evaluate(pixel, cell) for cell in ([255, 47], [256, 47], [255, 46])]
    swatches = page.locator("#map .legend i").evaluate_all(
        "(all) => all.map((i) => getComputedStyle(i).backgroundColor)"
    )
    assert [f"rgb{tuple(colour[:3])}" for colour in colours] == [swatches[0], swatches[2], swatches[1]]

    hide = """(value) => { Object.defineProperty(document, "hidden", { value, configurable: true });
        document.dispatchEvent(new Event("visibilitychange")); }"""
    page.evaluate(hide, True)
    page.wait_for_timeout(200)
    before = len(polls)
    page.clock.run_for(60_000)
    page.wait_for_timeout(200)
    assert len(polls) == before
    with page.expect_response("**/stats"):
        page.evaluate(hide, False)
