"""`strata run` without a terminal: its options, a server in place of its own engine, and a full context."""

import io
import logging
import re
import socket

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput

from strata.api.cli import terminal_chat
from strata.api.cli.main import main
from strata.api.embedded.start import Hooks
from strata.files import hub
from strata.settings import sampling_options
from strata.settings.rules import flag
from support import scripted
from support.emulator import EmulatedDevice


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    with scripted.scripted_server(folder, "--api-key", "secret", "--max-context", 256) as server:
        yield server


@pytest.fixture
def run(server, capsys, monkeypatch):
    """Runs the command against the server, and returns its status, its standard output and its standard error."""
    monkeypatch.setattr("gc.freeze", lambda: None)
    server.says("Hm.</think>\n\nYes.")

    def run(*words, url=server.url, key="secret", stdin=""):
        monkeypatch.setattr("sys.stdin", io.StringIO(stdin))
        status = main(["run", "--url", url, "--api-key", key, *map(str, words)])
        return status, *capsys.readouterr()

    return run


def test_a_server_answers_under_the_options(run, server):
    url = server.url.removeprefix("http://") + "/v1/"
    status, answer, log = run("--system", "Be brief.", "--reasoning-effort", "low", "Hi", url=url)
    assert (status, answer) == (0, "Yes.\n")
    assert re.fullmatch(r"Hm\.\s+\[\d+ tokens, [\d.]+ tok/s\]\n", log)
    assert "Effort: low.\n\nBe brief.<|im_end|>" in server.prompts[-1]
    assert run("--max-tokens", 2, "Hi")[2].endswith("cut off]\n")


def test_every_sampling_flag_reaches_a_server(run, server):
    server.says(None)
    seeded = ["--max-tokens", 16, "--temperature", 5, "--seed", 1, "--reasoning-effort", "none", "Hi"]
    every_flag = [word for option in sampling_options.HELP for word in (flag(option), 1)]
    assert run(*every_flag, "Hi")[0] == 0
    assert run(*seeded)[1] == run(*seeded)[1] != run(*seeded, "--top-k", 1)[1]


def test_a_key_without_a_server_is_refused(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr("gc.freeze", lambda: None)
    assert main(["run", "-m", str(tmp_path / "missing.gguf"), "--api-key", "secret", "Hi"]) == 1
    assert "Name that server with --url" in capsys.readouterr().err


def test_a_pipe_gets_the_markdown_as_it_is_without_control_characters(run, server):
    server.says("\x1b[2J</think>\n\n# A\r\n\t**b**\x1b[2J")
    _, answer, log = run("Hi")
    assert answer == "# A\n\t**b**\\x1b[2J\n"
    assert "\x1b" not in log


def test_a_full_context_has_a_way_on(run, server):
    server.says("</think>\n\nYes.", after={"Go on": "</think>\n\nGone on.", "Long": "</think>\n\n" + "yyy " * 200})
    status, answer, log = run(stdin=f"Oldest\nLong\nGo on{'!' * 60}\n{'x ' * 300}\nLast\n")
    assert status == 0
    assert answer.endswith("Gone on.\nGone on.\n")
    assert "has forgotten the start of this chat" in log
    assert log.count("prompt is too long") == 1
    assert "Oldest" not in server.prompts[-1]
    assert re.search("Long.*yyy.*Go on", server.prompts[-2], re.DOTALL)


def test_each_mistake_is_one_message(run, server, tmp_path):
    (tmp_path / "text.png").write_text("text")
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        outcomes = {
            "cannot be reached": run("Hi", url=f"127.0.0.1:{not_listening.getsockname()[1]}"),
            "is not a server's URL": run("Hi", url="http://127.0.0.1:port"),
            "API key is missing or wrong": run("Hi", key="wrong"),
            "cannot be sent in a header": run("Hi", key="sec\nret"),
            "Leave out --vram": run("--vram", 8, "Hi"),
            "--temperature must be": run("--temperature", -1, "Hi"),
            "missing.png cannot be read": run("--image", tmp_path / "missing.png", "Hi"),
            "text.png is not a PNG": run("--image", tmp_path / "text.png", "Hi"),
        }
    for complaint, (status, answer, log) in outcomes.items():
        assert (status, answer, log.count("\n")) == (1, "", 1), log
        assert complaint in log


def test_the_line_editor_runs_on_every_system(run, server, monkeypatch):
    """Keys come through prompt_toolkit's own pipe, so this needs no pseudo-terminal."""
    monkeypatch.setattr("strata.api.cli.run._has_terminal", lambda: True)
    monkeypatch.setattr(terminal_chat, "create_output", lambda **_: DummyOutput())
    with create_pipe_input() as keys, create_app_session(input=keys):
        keys.send_text("/system Be brief.\rHi\r/bye\r")
        assert run()[:2] == (0, "Yes.\n")
    assert "Be brief." in server.prompts[-1]


@pytest.mark.slow
def test_a_gpu_with_the_default_model_is_told_of_the_real_one(models, monkeypatch, caplog):
    monkeypatch.setattr("gc.freeze", lambda: None)
    monkeypatch.setattr(hub, "locate", lambda *_: models["granitemoe"])
    monkeypatch.setattr("sys.stdin", io.StringIO())
    caplog.set_level(logging.INFO)
    for words, is_told in [(["--device", "cpu"], False), (["-m", "own.gguf"], False), ([], True)]:
        caplog.clear()
        assert main(["run", "--lazy-load", *words], Hooks(open_gpu=EmulatedDevice)) == 0
        assert ("`strata models`" in caplog.text) == is_told
