"""Writing messages and reading replies, by mouse and by keyboard."""

import re

import pytest
from playwright.sync_api import expect

from support.chat_page import ENDLESS, PHONE, attach, button, chat, last_reply, press_sending_key, send, set_options
from support.scripted import scripted_server

slow = pytest.mark.slow
CODE = 'if a < b:\n    print("<b>&amp;</b>")'
MARKDOWN = f"""A **bold** List<int>, [a link](https://example.invalid/a).

```python
{CODE}
```

| Left | Right |
|---|--:|
| one<br>two | {"wide" * 30} |

3. third"""
MARKUP = '<img src="/x" onerror="document.title=1"> <script>document.title=1</script> <a id="send">a</a>'
NOT_INERT = f"{MARKUP}\n\n![picture](/y) [script](javascript:document.title=1) [route](/z) [data](data:text/html,a)"


def test_a_reply_is_markdown_and_stays_inert(open_page, server):
    page = open_page(server.url, PHONE)
    paths = []
    page.on("request", lambda request: paths.append(request.url.removeprefix(server.url)))
    server.says(f"*Hm* <i>\n</think>\n\n{MARKDOWN}\n\n{NOT_INERT}")
    chat(page, MARKUP)
    reply = last_reply(page)

    expect(reply.locator("strong")).to_have_text("bold")
    expect(reply).to_contain_text("List<int>")
    expect(reply.locator(".hljs-keyword")).to_have_text("if")
    expect(reply.locator("td").last).to_have_attribute("align", "right")
    expect(reply.locator("td br")).to_have_count(1)
    expect(reply.locator("ol")).to_have_attribute("start", "3")
    button(reply.locator(".code"), "Copy").click()
    expect(button(reply, "Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == CODE

    expect(reply.locator(".reasoning em")).to_be_hidden()
    reply.get_by_text("Reasoning").click()
    expect(reply.locator(".reasoning em")).to_be_visible()

    expect(page.locator(".question .text")).to_have_text(MARKUP)
    expect(reply).to_contain_text(MARKUP)
    expect(page.locator("#turns :is(img, script, b, i, [id])")).to_have_count(0)
    links = reply.locator("a[href]").evaluate_all("(all) => all.map((link) => link.href)")
    assert links == ["https://example.invalid/a"]
    assert page.title() == "Strata"
    assert set(paths) <= {"/page/icon.svg", "/stats", "/v1/chat/completions"}


@slow
def test_markdown_is_rendered_while_it_streams(page, server):
    server.says("</think>\n\n**First**\n\n```python\n" + "pass\n" * 5000)
    send(page, "Go")
    expect(page.locator(".reply .hljs-keyword").first).to_have_text("pass")
    first_block = page.locator(".reply strong").element_handle()
    lines = page.locator(".reply .hljs-keyword").count()
    expect(page.locator(".reply .hljs-keyword").nth(lines)).to_be_attached()
    assert first_block.evaluate("(block) => block.isConnected")
    expect(page.locator(".reply footer")).to_have_text("Writing")


@slow
def test_copying_works_without_the_clipboard_of_secure_pages(page):
    chat(page, "Hi")
    page.evaluate("window.clipboard = navigator.clipboard; delete Navigator.prototype.clipboard")
    button(last_reply(page), "Copy").click()
    expect(button(page, "Copied")).to_be_focused()
    assert page.evaluate("clipboard.readText()") == "Yes."


@slow
def test_the_keyboard_sends_and_stops_and_keeps_the_focus(any_page, server):
    page = any_page
    server.says(ENDLESS)
    for turn, stopping_keys in enumerate([["Tab", "Enter"], ["Escape"]]):
        expect(page.locator("#message")).to_be_focused()
        page.keyboard.type(" a b")
        press_sending_key(page)
        reply = page.locator(".reply").nth(turn)
        expect(reply).to_contain_text("yyy")
        for key in stopping_keys:
            page.keyboard.press(key)
        expect(reply.locator("footer")).to_contain_text("Stopped")
    expect(page.locator(".question")).to_have_count(2)
    expect(last_reply(page).locator("footer")).to_be_in_viewport()


@slow
def test_a_double_click_sends_and_a_later_click_stops(any_page, server):
    page = any_page
    server.says(ENDLESS)
    page.fill("#message", "Hi")
    page.dblclick("#send")
    expect(last_reply(page)).to_contain_text("yyy " * 100)
    expect(page.locator("#send")).to_have_text("Stop")
    page.fill("#message", "A draft")
    page.wait_for_timeout(500)
    page.dblclick("#send")
    expect(last_reply(page)).to_contain_text("Stopped")
    expect(page.locator("#message")).to_have_value("A draft")


@slow
def test_the_box_grows_and_a_phone_has_large_controls(open_page, server):
    server.says("Hm.</think>\n\n```\ncode\n```")
    page = open_page(server.url, PHONE)
    chat(page, "Hi")
    one_line = page.locator("#message").bounding_box()["height"]
    page.keyboard.type("line\n" * 5)
    expect(page.locator("#message")).to_have_value("line\n" * 5)
    assert page.locator("#message").bounding_box()["height"] > 3 * one_line
    page.fill("#message", "line\n" * 200)
    expect(page.locator("#send")).to_be_in_viewport(ratio=1)

    for control in page.locator("button:visible, summary:visible").all():
        box = control.bounding_box()
        assert min(box["width"], box["height"]) >= 44, control.text_content()
    sizes = "(all) => all.map((one) => parseFloat(getComputedStyle(one).fontSize))"
    assert min(page.locator("body :visible").evaluate_all(sizes)) >= 14
    page.locator("#tiers").scroll_into_view_if_needed()
    expect(page.locator("#status")).to_be_in_viewport()


@slow
def test_options_reach_the_model_and_new_chats(any_page, server):
    page = any_page
    button(page, "Options").click()
    expect(page.locator("[name=temperature]")).to_have_attribute("placeholder", "0.8")
    page.select_option("[name=reasoning_effort]", "low")
    button(page, "Save").click()
    set_options(page, system="Be <brief>.", temperature=0, top_p=0.5)
    with page.expect_request("**/completions") as sent:
        chat(page, "Hi")
    assert (sent.value.post_data_json["temperature"], sent.value.post_data_json["top_p"]) == (0, 0.5)
    assert "top_k" not in sent.value.post_data_json

    button(page, "New chat").click()
    expect(page.locator(".reply")).to_have_count(0)
    expect(page.locator("#system")).to_contain_text("Be <brief>.")
    chat(page, "Again")
    assert server.prompts[-1].startswith("<|im_start|>system\nEffort: low.\n\nBe <brief>.<|im_end|>")


@slow
def test_retry_continue_and_edit(any_page, server):
    page = any_page
    chat(page, "First")
    server.says("Hm.</think>\n\n" + "z" * 40, after={"zz": "!"})
    set_options(page, max_tokens=20)
    chat(page, "Second")
    expect(last_reply(page)).to_contain_text("cut off at the limit")
    button(page, "Continue").click()
    expect(last_reply(page)).to_contain_text("zz!")
    assert re.search(r"Hm\.\s*</think>\s*z+$", server.prompts[-1])

    server.says("</think>\n\nOther.")
    button(page, "Retry").focus()
    page.keyboard.press("Enter")
    expect(page.locator(".reply > .markdown")).to_have_text(["Yes.", "Other."])
    expect(page.locator("#message")).to_be_focused()
    assert "zz" not in server.prompts[-1]

    first = page.locator(".question").first
    button(first, "Edit").click()
    page.keyboard.press("Escape")
    expect(button(first, "Edit")).to_be_focused()
    page.keyboard.press("Enter")
    page.keyboard.type(" again")
    press_sending_key(page)
    expect(page.locator(".reply > .markdown")).to_have_text(["Other."])
    assert "First again" in server.prompts[-1]

    button(page, "Chats").click()
    expect(page.locator("#chats a").first).to_contain_text("First (edited)")
    page.locator("#chats a").last.click()
    expect(page.locator(".question .text")).to_have_text(["First", "Second"])


@slow
def test_text_files_are_attached_as_people_save_them(page, server):
    attach(page, "notes.md", "Zoë\r\n```\r\n".encode("utf-16"))
    attach(page, "unwanted.txt", b"unwanted")
    button(page, "Remove unwanted.txt").click()
    attach(page, "old.txt", "Zoë".encode("cp1252"))
    expect(page.locator("#problem")).to_contain_text("old.txt is neither a picture nor text in UTF-8")
    attach(page, "photo.png", b"\x89PNG", "image/png")
    expect(page.locator("#problem")).to_contain_text("takes only text")
    chat(page, "Sum up.")
    expect(page.locator("#problem")).to_be_hidden()
    expect(page.locator(".question li")).to_have_text(["notes.md"])
    assert "user\nnotes.md:\n````\nZoë\n```\n````\n\nSum up.<|im_end|>" in server.prompts[-1]


@slow
def test_a_full_context_has_a_way_on(open_page, tmp_path):
    with scripted_server(tmp_path, "--max-context", 256) as server:
        page = open_page(server.url)
        server.says("</think>\n\nYes.", after={"Long": ENDLESS})
        chat(page, "Oldest")
        chat(page, "Long")
        expect(last_reply(page)).to_contain_text("the context is full")
        expect(page.locator("#context")).to_have_text("256 of 256 tokens")

        server.says("More.", after={"Go on": "</think>\n\nGone on."})
        button(page, "Continue").click()
        expect(last_reply(page)).to_contain_text("More.")
        expect(last_reply(page)).to_contain_text("the first 2 messages had to be left out")
        assert "Oldest" not in server.prompts[-1]

        chat(page, "Go on" + "!" * 60)
        expect(last_reply(page)).to_contain_text("the start of the last reply")
        assert re.search("Long.*yyy.*More.*Go on", server.prompts[-1], re.DOTALL)

        send(page, "x " * 300)
        expect(page.locator("#problem")).to_contain_text("This message is too long")
        expect(page.locator("#message")).to_have_value("x " * 300)
        expect(page.locator(".question")).to_have_count(3)
        page.keyboard.press("Backspace")
        expect(page.locator("#problem")).to_be_hidden()
