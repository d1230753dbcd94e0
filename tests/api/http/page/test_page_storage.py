"""The chats and drafts that the browser keeps."""

import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

from support.chat_page import ENDLESS, attach, button, chat, last_reply, send

pytestmark = pytest.mark.slow
SAMPLE = Path(__file__).parents[3] / "data/chat-v1.json"

# This writes where version 1 did, without the page's own code.
STORE_AS_VERSION_1 = """(chat) => new Promise((resolve) => {
    const opening = indexedDB.open("strata-chats");
    opening.onupgradeneeded = () => opening.result.createObjectStore("chats");
    opening.onsuccess = () => {
        const transaction = opening.result.transaction("chats", "readwrite");
        transaction.objectStore("chats").put(chat, chat.id);
        transaction.oncomplete = resolve;
    };
})"""
STORED_TEXT = """async () => {
    const store = await import("./page/store.js");
    const id = location.hash.slice(1);
    return JSON.stringify([await store.loadChat(id), await store.loadDraft(id)]);
}"""


def wait_until_stored(page, text):
    for _ in range(300):
        if text in page.evaluate(STORED_TEXT):
            return
        page.wait_for_timeout(100)
    pytest.fail(f"{text} was not stored")


def exported(page):
    with page.expect_download() as download:
        button(page, "Export").first.click()
    return download.value


def import_file(page, data):
    page.set_input_files("#import-file", {"name": "chat.json", "mimeType": "application/json", "buffer": data})


def test_a_chat_of_version_1_opens_whole(page, server):
    sample = json.loads(SAMPLE.read_text("utf-8"))
    page.evaluate(STORE_AS_VERSION_1, sample)
    button(page, "Chats").click()
    assert json.loads(exported(page).path().read_text("utf-8")) == sample
    page.get_by_role("link", name="Zoë's notes").click()

    expect(page.locator(".question .text")).to_have_text(["What is in these?", "And in short?"])
    expect(page.locator(".question li")).to_have_text(["dot.png", "notes.txt"])
    expect(page.locator(".question img")).to_have_js_property("naturalWidth", 1)
    endings = ["12 tokens at 55 tok/s · 80 prompt tokens in 40 ms", "Stopped"]
    expect(page.locator(".reply footer span")).to_have_text(endings)
    expect(page.locator("#context")).to_contain_text("110 of")
    chat(page, "Thanks")
    for text in ("Effort: low", "Be brief.", "Buy milk.", "Let me look.", "A **dot** and a list.", "A dot"):
        assert text in server.prompts[-1]


def test_a_chat_of_a_newer_version_is_refused_and_kept(page):
    newer = {"version": 2, "id": "a", "title": "Newer", "updated": 1, "turns": ["kept"]}
    page.evaluate(STORE_AS_VERSION_1, newer)
    page.fill("#message", "A draft")
    button(page, "Chats").click()
    page.get_by_role("link", name="Newer").click()
    expect(page.locator("#problem")).to_contain_text("A newer Strata saved this chat")
    expect(page.locator("#message")).to_have_value("A draft")
    chat(page, "Hi")
    assert page.evaluate("import('./page/store.js').then((store) => store.loadChat('a'))") == newer


def test_the_chat_and_the_draft_outlast_a_reload_and_back(any_page, server):
    page = any_page
    chat(page, "Hi")
    attach(page, "notes.txt", b"notes")
    page.fill("#message", "A draft")
    wait_until_stored(page, "A draft")

    def leave_and_return():
        page.goto(server.url + "/health")
        page.go_back()

    def start_a_chat_and_return():
        button(page, "New chat").click()
        expect(page.locator("#message")).to_have_value("")
        expect(page.locator(".reply")).to_have_count(0)
        page.go_back()

    for action in (page.reload, leave_and_return, start_a_chat_and_return):
        action()
        expect(last_reply(page)).to_contain_text("Yes.")
        expect(page.locator("#message")).to_have_value("A draft")
        expect(page.locator("#attached")).to_contain_text("notes.txt")


def test_a_reply_is_kept_as_far_as_it_came_when_the_user_leaves(page, server):
    server.says(ENDLESS)
    send(page, "Hi")
    wait_until_stored(page, "yyy")
    page.reload()
    expect(last_reply(page)).to_contain_text("Cut short when the page closed")
    expect(last_reply(page)).to_contain_text("yyy")

    server.says("www " * 5000)
    button(page, "Continue").click()
    expect(last_reply(page)).to_contain_text("www")
    button(page, "New chat").click()
    expect(page.locator(".reply")).to_have_count(0)
    page.go_back()
    expect(last_reply(page)).to_contain_text("www")
    expect(last_reply(page)).to_contain_text("Stopped")


def test_two_tabs_with_one_chat_lose_no_turn(page):
    chat(page, "One")
    wait_until_stored(page, "Yes.")
    other = page.context.new_page()
    other.goto(page.url)
    expect(other.locator(".reply")).to_have_count(1)
    chat(other, "Two")
    expect(last_reply(page)).to_contain_text("tok/s")
    expect(page.locator(".reply > .markdown")).to_have_text(["Yes.", "Yes."])
    chat(page, "Three")
    expect(other.locator(".question .text")).to_have_text(["One", "Two", "Three"])


def test_a_chat_is_renamed_exported_deleted_and_imported(any_page):
    page = any_page
    chat(page, "Hi")
    button(page, "Chats").focus()
    page.keyboard.press("Enter")
    expect(page.locator("#chats a")).to_be_focused()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    page.keyboard.type("<b>a/b")
    page.keyboard.press("Enter")
    expect(page.locator("#title")).to_have_text("<b>a/b")
    file = exported(page)
    assert file.suggested_filename == "b a b.json"

    button(page, "Delete").click()
    expect(button(page.locator("#chats"), "Cancel")).to_be_focused()
    button(page, "Delete").click()
    expect(page.locator(".reply")).to_have_count(0)
    page.reload()
    button(page, "Chats").click()
    expect(page.locator("#chats")).to_be_visible()
    expect(page.locator("#chats li")).to_have_count(0)

    remote_picture = SAMPLE.read_bytes().replace(b"data:image/png", b"/x")
    for data in (b"not JSON", b'{"version": 1}', remote_picture):
        import_file(page, data)
        expect(page.locator("#import-file")).to_have_value("")
        expect(page.locator("#chats .problem")).to_have_text("This is not a chat that Strata has exported.")
    import_file(page, file.path().read_bytes())
    page.get_by_role("link", name="<b>a/b").click()
    expect(last_reply(page)).to_contain_text("Yes.")
