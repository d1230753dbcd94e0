"""What the page says of the server: its key, its queue, and its outages."""

import re

import httpx
import pytest
from playwright.sync_api import expect

from support.chat_page import ENDLESS, button, chat, last_reply, press_sending_key, process_of, send
from support.scripted import scripted_server
from support.serving import asking, send_post

pytestmark = pytest.mark.slow
CHAT = "/v1/chat/completions"


def test_the_key_form_takes_the_focus_and_stays_until_the_key_is_right(open_page, screen, tmp_path):
    with scripted_server(tmp_path, "--api-key", "secret") as server:
        server.says("</think>\n\nYes.")
        page = open_page(server.url, screen, status="Needs a key")
        expect(page.locator("#key-text")).to_be_focused()
        send(page, "Early")
        expect(page.locator("#problem")).to_contain_text("needs its API key")
        page.locator("#tiers").scroll_into_view_if_needed()
        expect(page.locator("#key")).to_be_in_viewport(ratio=1)

        page.fill("#key-text", "wrong")
        page.keyboard.press("Enter")
        expect(page.locator("#key")).to_contain_text("refused that API key")
        expect(page.locator("#key-text")).to_be_focused()
        page.keyboard.type("secret")
        page.keyboard.press("Enter")
        expect(page.locator("#key")).to_be_hidden()
        expect(page.locator("#problem")).to_be_hidden()
        press_sending_key(page)
        expect(last_reply(page)).to_contain_text("Yes.")
        assert "Early" in server.prompts[-1]


def test_a_queued_message_says_so_and_can_be_taken_back(page, server):
    server.says(ENDLESS)
    long_prompt = "x " * 15_000
    with send_post(server.url, CHAT, asking(CHAT, "Another client", stream=True)) as other:
        other.recv(1)
        send(page, long_prompt)
        expect(last_reply(page)).to_have_text(re.compile("Queued behind other requests"))
        page.keyboard.press("Escape")
        expect(page.locator("#message")).to_have_value(long_prompt)
        expect(page.locator(".reply")).to_have_count(0)
        page.keyboard.press("Enter")
        expect(last_reply(page)).to_contain_text("Queued")
    expect(last_reply(page)).to_contain_text(re.compile(r"Reading the prompt, [\d.]+%"))


def test_the_page_shows_an_unload_and_a_chat_loads_the_model_again(page, server):
    httpx.post(server.url + "/unload", timeout=20).raise_for_status()
    expect(page.locator("#status")).to_have_text("Unloaded")
    chat(page, "Hi")
    expect(page.locator("#status")).to_have_text("Ready")


def test_a_frozen_server_is_not_ready(page, server):
    process = process_of(server)
    process.suspend()
    try:
        expect(page.locator("#status")).to_have_text("Not responding")
        send(page, "Hi")
        expect(last_reply(page)).to_contain_text("The server is not responding")
    finally:
        process.resume()
    expect(last_reply(page)).to_contain_text("Yes.")
    expect(page.locator("#status")).to_have_text("Ready")


def test_an_outage_is_named_and_its_message_ends_with_it(open_page, tmp_path):
    with scripted_server(tmp_path, "--max-context", 32768) as server:
        server.says(ENDLESS)
        page = open_page(server.url)
        send(page, "Hi")
        expect(last_reply(page)).to_contain_text("yyy")
    expect(last_reply(page)).to_contain_text("Cut short by an error")
    expect(page.locator("#status")).to_have_text("Offline")
    button(page, "Retry").click()
    expect(page.locator("#problem")).to_have_text("The server cannot be reached. Check that it is running.")
    expect(last_reply(page)).to_contain_text("yyy")

    with scripted_server(tmp_path, "--port", httpx.URL(server.url).port) as server:
        expect(page.locator("#problem")).to_be_hidden()
        server.says("</think>\n\nBack.")
        chat(page, "Again")
        expect(last_reply(page)).to_contain_text("Back.")
