"""The cards of the dashboard."""

import importlib.metadata
import re
import sys

import httpx
import pytest
from playwright.sync_api import expect

from support import emulated_command, scripted
from support.chat_page import ENDLESS, chat, last_reply, process_of, send
from support.serving import serving, wait_until

pytestmark = pytest.mark.slow


def number_before(unit, text):
    return float(re.search(rf"([\d.,]+) {unit}", text)[1].replace(",", ""))


def test_one_reply_has_one_speed_everywhere(open_page, tmp_path):
    with scripted.scripted_server(tmp_path) as server:
        server.says("</think>\n\nYes.")
        page = open_page(server.url)
        chat(page, "Hi")
        expect(page.locator("#decode h2")).to_contain_text("mean")
        metrics = httpx.get(server.url + "/metrics").text
        exact = float(re.search(r"^llamacpp:predicted_tokens_seconds (.*)", metrics, re.MULTILINE)[1])
        logged = wait_until(lambda: re.search(r"generated in .*", "".join(server.log)))[0]
        for text in (page.locator("#decode h2").text_content(), last_reply(page).text_content(), logged):
            assert number_before("tok/s", text) == pytest.approx(exact, rel=0.005, abs=0.05)


def test_the_cards_without_a_gpu(page, server):
    expect(page.locator("#version")).to_have_text(importlib.metadata.version("strata-moe"))
    expect(page.locator("#model")).to_have_text("tiny on the CPU")
    expect(page.locator("#hits")).to_be_hidden()
    expect(page.locator("#map")).to_be_hidden()
    expect(page.locator("#cards")).to_be_hidden()
    expect(page.locator("#memory")).not_to_contain_text("VRAM")
    shown_mib = number_before("MiB", page.locator("#memory li", has_text="Process").text_content())
    assert shown_mib == pytest.approx(process_of(server).memory_info().rss / 2**20, rel=0.1)

    server.says(ENDLESS)
    send(page, "Hi")
    expect(page.locator("#decode .note")).to_contain_text(re.compile(r"^[1-9][\d,]* tokens so far"))
    expect(page.locator("#queue .note")).to_have_text("0 finished")
    expect(page.locator("#status")).to_have_text("Busy")


def test_the_engine_feeds_the_map_and_the_hit_rate(open_page, tmp_path):
    script = scripted.Server("", tmp_path, [])
    script.says("Hm.</think>\n\n" + "Yes. " * 4)
    settings = ["-m", scripted.write_model(tmp_path), "--device", "cuda", "--expert-cache", 16, "--max-context", 256]
    with serving(*settings, "--pool-workers", 1, program=[*emulated_command.PROGRAM, str(tmp_path)]) as url:
        page = open_page(url)
        send(page, "Hi")
        expect(last_reply(page)).to_contain_text("tok/s", timeout=120_000)
        cache = httpx.get(url + "/stats").json()["cache"]
        hit_percent = 100 * cache["picks"]["hit"] / sum(cache["picks"].values())
        assert 0 < hit_percent < 100
        expect(page.locator("#hits h2")).to_contain_text(f"mean {round(hit_percent, 1):g}%")
        expect(page.locator("#hits .legend")).to_contain_text(re.compile(r"In VRAM [\d.]+%"))
        expect(page.locator("#map li").first).to_have_text(f"VRAM {cache['counts']['vram']}")
        expect(page.locator("#memory")).to_contain_text("Experts in VRAM")

        stats = httpx.get(url + "/stats").json()
        layer, expert = divmod(stats["cache"]["places"].index("3"), stats["experts"])
        canvas = page.locator("#map canvas")
        box = canvas.bounding_box()
        x = (expert + 0.5) * box["width"] / stats["experts"]
        y = (layer + 0.5) * box["height"] / stats["layers"]
        canvas.hover(position={"x": x, "y": y})
        expect(page.locator("#map .note")).to_have_text(f"Layer {layer}, expert {expert}: VRAM")


def test_each_gpu_of_a_split_is_shown(open_page, models):
    settings = ["--device=cuda", "--gpu=1,0", "--expert-cache", 12, "--max-context", 256, "--kv", "fp16", "--spec", 0]
    with serving("-m", models["granitemoe"], *settings, program=[sys.executable, "-m", "support.emulator"]) as url:
        page = open_page(url)
        expect(page.locator("#cards")).to_be_visible()
        rows = [re.compile(rf"GPU {1 - layer}, layer {layer}: the emulator, [1-6] of 12 experts") for layer in (0, 1)]
        expect(page.locator("#cards .slot")).to_contain_text(rows)
        expect(page.locator("#tiers h3")).to_contain_text(["VRAM of GPU 1, layer 0", "VRAM of GPU 0, layer 1", "RAM"])


def test_the_map_at_full_size_and_no_polling_while_hidden(page, server):
    stats = httpx.get(server.url + "/stats").json()
    cache = {"places": "2" * (47 * 512) + "3" * 256 + "0" * 256, "counts": {"vram": 256, "locked": 24064, "drive": 256}}
    cache |= {"vram_bytes": 1 << 29, "pcie_share": 0.5}
    polls = []

    def answer(route):
        polls.append(picks := {"hit": 9 * len(polls), "fetch": len(polls), "cpu": 0})
        model = {"model": "large", "gpu": "a card", "layers": 48, "experts": 512}
        route.fulfill(json=stats | model | {"cache": cache | {"picks": picks}})

    page.route("**/stats", answer)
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
    expect(page.locator("#status")).to_have_text("Connecting")
    before = len(polls)
    page.wait_for_timeout(2500)
    assert len(polls) == before
    with page.expect_response("**/stats"):
        page.evaluate(hide, False)
