"""The real Open WebUI in a browser, set up as docs/clients.md says, which also says how to run this."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from support.scripted import scripted_server
from support.serving import wait_until

PROGRAM = os.environ.get("OPEN_WEBUI")
PORT = 3000  # It is free, since the test has the network to itself.
PATIENCE_S = 1500  # Its start alone takes minutes on a busy machine.
# Nothing but the connection to Strata is on.
OFFLINE = {
    "OFFLINE_MODE": "true",
    "HF_HUB_OFFLINE": "1",
    "ENABLE_VERSION_UPDATE_CHECK": "false",
    "ANONYMIZED_TELEMETRY": "false",
    "DO_NOT_TRACK": "true",
    "SCARF_NO_ANALYTICS": "true",
    "ENABLE_OTEL": "false",
    "ENABLE_OLLAMA_API": "false",
    "ENABLE_COMMUNITY_SHARING": "false",
    "ENABLE_EVALUATION_ARENA_MODELS": "false",
    "RAG_EMBEDDING_ENGINE": "openai",  # or it would look for a model of its own
}
pytestmark = pytest.mark.skipif(not PROGRAM, reason="needs OPEN_WEBUI")


@contextlib.contextmanager
def open_webui(home, strata_url, provider):
    """Yields the URL of a new installation, which asks for no login."""
    variables = OFFLINE | {
        "HOME": str(home),
        "DATA_DIR": str(home),
        "PATH": os.defpath,
        "WEBUI_AUTH": "false",
        "WEBUI_SECRET_KEY": "for this test only, and long enough",
        "OPENAI_API_BASE_URL": f"{strata_url}/v1",
        "OPENAI_API_KEY": "dummy",
        "OPENAI_API_CONFIGS": json.dumps({"0": {"provider": provider}}),
        "RAG_OPENAI_API_BASE_URL": f"{strata_url}/v1",
    }
    url = f"http://127.0.0.1:{PORT}"

    def is_up():
        assert process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", PORT)) == 0

    command = [os.path.abspath(PROGRAM), "serve", "--host", "127.0.0.1", "--port", str(PORT)]  # noqa: PTH100
    with subprocess.Popen(command, env=variables, cwd=home) as process:
        try:
            wait_until(is_up, PATIENCE_S)
            yield url
        finally:
            process.kill()


@contextlib.contextmanager
def chat_page(folder, provider):
    """Yields a scripted server, and a page of Open WebUI with an empty chat."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this in a network namespace of its own"
    with (
        scripted_server(folder, "--api-key", "dummy", "--max-context", 65536) as server,
        open_webui(folder, server.url, provider) as url,
        sync_playwright() as playwright,
    ):
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(locale="en-US")
        page.set_default_timeout(1000 * PATIENCE_S)
        expect.set_options(timeout=1000 * PATIENCE_S)
        try:
            page.goto(url)
            page.get_by_role("button", name="Okay, Let's Go!").click()  # It closes the release notes.
            yield server, page
        finally:
            page.screenshot(path=folder / "last.png")
            print(*server.log, sep="")


def script(server, reply):
    """Dictates the chat's next reply. Open WebUI's own requests, for titles, tags and follow-ups, get others."""
    server.says(reply, after={"### Task:": '</think>\n\n{"title": "Birds", "tags": [], "follow_ups": []}'})


def ask(server, page, question, answer):
    script(server, f"Let me see.\n</think>\n\n{answer}")
    page.locator("#chat-input").fill(question)
    page.locator("#chat-input").press("Enter")
    expect(page.get_by_text(answer)).to_be_visible()
    expect(page.get_by_label("Continue Response")).to_be_visible()


def turns(server):
    """Returns the chat's own prompts."""
    return [prompt for prompt in server.prompts if "### Task:" not in prompt]


def test_it_holds_a_chat_continues_a_reply_and_ejects_the_model(tmp_path):
    with chat_page(tmp_path, provider="llama.cpp") as (server, page):
        ask(server, page, "Name a bird.", "The heron is one.")
        ask(server, page, "And another?", "The wren is")
        first, second = turns(server)
        assert second.startswith(first + "Let me see.\n</think>\n\nThe heron is one.<|im_end|>")

        script(server, " a small one.")
        page.get_by_label("Continue Response").click()
        expect(page.get_by_text("The wren is a small one.")).to_be_visible()
        assert turns(server)[-1] == second + "Let me see.\n</think>\n\nThe wren is"

        page.reload()
        page.get_by_role("button", name=re.compile("Selected model")).click()
        page.get_by_role("option", name=re.compile("tiny")).hover()
        page.get_by_label("Eject model").click()
        wait_until(lambda: httpx.get(server.url + "/health").json()["state"] == "unloaded", PATIENCE_S)

        page.keyboard.press("Escape")
        ask(server, page, "A third?", "The swift is a third.")
