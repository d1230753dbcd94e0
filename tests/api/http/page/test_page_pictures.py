"""Pictures in the page's chat, with a model that sees."""

import base64
import io

import numpy as np
import pytest
from PIL import ExifTags, Image
from playwright.sync_api import expect

from support import vision
from support.chat_page import attach, button, chat, last_reply, send, set_options
from support.serving import serving

pytestmark = pytest.mark.slow
HAND_OVER_FILE = """(target, [type, bytes]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], `${type}.png`, { type: "image/png" }));
    const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
    target.dispatchEvent(type === "paste" ? new ClipboardEvent(type, options) : new DragEvent(type, options));
}"""


@pytest.fixture(scope="module")
def url(browser, tmp_path_factory):
    model = vision.write_seeing_model(tmp_path_factory.mktemp("seeing"))
    with serving("-m", model, "--image-max-tokens", 64, "--pool-workers", 1) as url:
        yield url


@pytest.fixture
def page(open_page, url):
    page = open_page(url)
    set_options(page, max_tokens=4)
    return page


def pictures_sent_by(page, text):
    """Chats, and returns the files of the request's pictures and the length of its prompt."""
    with page.expect_response("**/completions") as answered:
        chat(page, text)
    response = answered.value
    contents = [message["content"] for message in response.request.post_data_json["messages"]]
    urls = [part["image_url"]["url"] for parts in contents if isinstance(parts, list) for part in parts[:-1]]
    return [base64.b64decode(url.partition(",")[2]) for url in urls], int(response.headers["strata-prompt-tokens"])


def test_chosen_pasted_and_dropped_pictures_reach_the_model_with_each_turn(page):
    files = [vision.noise(seed, 64, 64) for seed in range(3)]
    attach(page, "chosen.png", files[0], "image/png")
    expect(page.locator("#attached li")).to_have_count(1)
    page.locator("#message").evaluate(HAND_OVER_FILE, ["paste", list(files[1])])
    page.locator("#turns").evaluate(HAND_OVER_FILE, ["drop", list(files[2])])
    sent, prompt_tokens = pictures_sent_by(page, "")
    assert sent == files
    assert prompt_tokens > 3 * 64
    expect(page.locator("#title")).to_have_text("chosen.png")
    expect(page.locator(".question img").last).to_have_js_property("naturalWidth", 64)
    assert pictures_sent_by(page, "And?")[0] == files
    expect(last_reply(page)).to_contain_text("cached")


def test_a_large_photo_is_scaled_down_and_stays_upright(page):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # on its side
    pixels = np.random.default_rng(0).integers(0, 256, (2000, 3000, 3), np.uint8)
    attach(page, "photo.jpg", vision.saved(Image.fromarray(pixels), "JPEG", exif=exif), "image/jpeg")
    (sent,), _ = pictures_sent_by(page, "What is this?")
    assert Image.open(io.BytesIO(sent)).size == (1673, 2509)


def test_a_damaged_picture_comes_back_with_its_message(page):
    attach(page, "cut.png", vision.noise(0)[:200], "image/png")
    send(page, "What is this?")
    expect(page.locator("#problem")).to_contain_text("is damaged")
    expect(page.locator("#message")).to_have_value("What is this?")
    button(page, "Remove cut.png").click()
    expect(page.locator("#problem")).to_be_hidden()
    assert pictures_sent_by(page, "Nothing")[0] == []
