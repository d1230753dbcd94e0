"""The real Claude Code, Codex and OpenCode, set up as docs/clients.md says, which also says how to run these."""

import json
import os
import re
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from support.scripted import call, scripted_server

PROGRAMS = os.environ.get("CLIENTS_FROM")
CONTEXT = 1 << 17
TASK = "What does note.txt say?"
pytestmark = pytest.mark.skipif(not PROGRAMS, reason="needs CLIENTS_FROM")


def claude(home, url):
    variables = {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_AUTH_TOKEN": "dummy",
        "ANTHROPIC_MODEL": "strata",
        "ANTHROPIC_DEFAULT_HAIKU_MODEL": "strata",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(CONTEXT),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS": "3600000",
        "API_TIMEOUT_MS": "3600000",
    }
    return ["-p", TASK], variables, call("Read", file_path=home / "work/note.txt", limit=5)


def codex(home, url):
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(f"""
model = "strata"
model_provider = "strata"
model_context_window = {CONTEXT}
model_reasoning_effort = "medium"

[model_providers.strata]
name = "Strata"
base_url = "{url}/v1"
env_key = "STRATA_API_KEY"
""")
    return (
        ["exec", "--skip-git-repo-check", TASK],
        {"STRATA_API_KEY": "dummy"},
        call("exec_command", cmd="cat note.txt"),
    )


def opencode(home, url):
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1", "apiKey": "dummy"},
        "models": {"local": {"limit": {"context": CONTEXT, "output": 32000}}},
    }
    (home / "work/opencode.json").write_text(json.dumps({"model": "strata/local", "provider": {"strata": provider}}))
    return ["run", TASK], {}, call("read", filePath=home / "work/note.txt", limit=5)


@pytest.mark.parametrize("client", [claude, codex, opencode])
def test_a_client_calls_a_tool_and_its_second_turn_reuses_the_first(tmp_path, client):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this in a network namespace of its own"
    home = tmp_path / "home"
    (home / "work").mkdir(parents=True)
    (home / "work/note.txt").write_text("The heron is grey.\n")
    with scripted_server(tmp_path, "--api-key", "dummy", "--max-context", CONTEXT) as server:
        arguments, variables, written = client(home, server.url)
        first_reply = f"I must read it.\n</think>\n\n{written}"
        replies = {"heron": "I have it.\n</think>\n\nIt tells of a bird.", '{"type": "function"': first_reply}
        server.says("</think>\n\nA title", after=replies)
        path = f"{Path(shutil.which('node')).parent}:/usr/bin:/bin"
        result = subprocess.run(
            [Path(PROGRAMS, client.__name__).absolute(), *arguments],
            env={"HOME": str(home), "PATH": path, **variables},
            cwd=home / "work",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=1500,
        )
    print(result.stdout, result.stderr, *server.log, sep="\n")
    assert result.returncode == 0 and "It tells of a bird." in result.stdout
    first, second = (prompt for prompt in server.prompts if '{"type": "function"' in prompt)
    assert second.startswith(first + first_reply + "<|im_end|>")
    counts = sorted(tuple(map(int, found)) for found in re.findall(r"prompt (\d+) tokens = (\d+)", "".join(server.log)))
    (first_tokens, _), (_, reused) = counts[-2:]
    assert reused > first_tokens
