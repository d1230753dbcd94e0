"""The chat of `strata run`, through a pseudo-terminal."""

import re
import sys

import pytest

from support import scripted
from support.serving import STRATA

if sys.platform == "win32":
    pytest.skip("Windows has no pseudo-terminals of this kind", allow_module_level=True)

from support.terminal import ALT_ENTER, CTRL_C, CTRL_D, ROWS, UP, in_terminal, pasted

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with scripted.scripted_server(tmp_path_factory.mktemp("terminal"), "--max-context", 32768) as server:
        yield server


@pytest.fixture
def terminal(server):
    server.says("</think>\n\nYes.")
    with in_terminal(*STRATA, "run", "--url", server.url) as terminal:
        yield terminal


def questions_in(prompt):
    return re.findall(r"<\|im_start\|>user\n(.*?)<\|im_end\|>", prompt, re.DOTALL)


def test_history_pastes_and_new_lines(terminal, server):
    for keys in (pasted("one\ntwö\n/bye"), "a" + ALT_ENTER + "b", UP + "!", "/etc/hosts is?"):
        terminal.say(keys)
    assert questions_in(server.prompts[-1]) == ["one\ntwö\n/bye", "a\nb", "a\nb!", "/etc/hosts is?"]
    terminal.process.send("unsent" + CTRL_C)
    terminal.wait_for("Use /bye or Ctrl-D to leave.")
    terminal.wait_for_prompt()
    terminal.process.send(CTRL_D)
    assert terminal.wait_for_exit() == 0


def test_commands_do_not_go_to_the_model(terminal, server):
    terminal.say("Forgotten")
    requests = len(server.prompts)
    for command, shown in [
        ("/help", "/image FILE"),
        ("/system Be brief.", "The system prompt is set."),
        ("/clear", "The chat is cleared."),
        ("/claer", "There is no command /claer"),
        ("/image missing.png", "The picture missing.png cannot be read"),
    ]:
        terminal.say(command)
        terminal.wait_for(shown)
    assert len(server.prompts) == requests

    terminal.say("Hi")
    assert questions_in(server.prompts[-1]) == ["Hi"]
    assert "Be brief." in server.prompts[-1]
    terminal.say("/system off")
    terminal.say("Hi")
    assert "Be brief." not in server.prompts[-1]
    terminal.enter("/bye")
    assert terminal.wait_for_exit() == 0


def test_markdown_is_rendered_once_even_if_it_is_higher_than_the_screen(terminal, server):
    code = [f"    x = {number}" for number in range(2 * ROWS)]
    blocks = ["A **bold** List<int>\nin two lines", "\n".join(["```python", *code, "```"]), "1. a\n\n2. b", "End."]
    server.says("Hm.</think>\n\n" + "\n\n".join(blocks))
    terminal.say("Go")
    start = terminal.lines.index("> Go") + 1
    shown = terminal.lines[start : terminal.lines.index("End.") + 1]
    assert shown == ["Hm.", "", "A bold List<int>", "in two lines", "", *code, "", " 1 a", " 2 b", "", "End."]
    assert "\x1b[1mbold" in terminal.output


def test_a_reply_cannot_drive_the_terminal(terminal, server):
    attack = "\x1b]0;title\x07\x9b2J\x1b[2J"
    escaped = "&#27;]0;title&#7; [a](http://a/&#27;c) <http://a/%1Bc%C2%9B2J> ![<http://a/%1Bc>](http://a/%1Bc)"
    server.says(f"{attack}</think>\n\n{attack}\n\n{escaped}\n```\n{attack}\n```")
    terminal.say("Go")
    assert terminal.screen.title == ""
    assert not re.search("\x07|\x9b|\x1bc|\x1b]", terminal.output)
    assert "".join(terminal.lines).count(r"\x1b]0;title\x07\x9b2J\x1b[2J") == 3


@pytest.mark.parametrize("has_own_engine", [False, True])
def test_ctrl_c_stops_the_reply_and_not_the_chat(server, has_own_engine):
    server.says("</think>\n\n" + "yyy " * 7000, after={"Second": "</think>\n\nStill here."})
    command = [*STRATA, "run", "--url", server.url]
    if has_own_engine:
        settings = ["--device", "cpu", "--pool-workers", 1, "--max-context", 32768]
        command = [*scripted.PROGRAM, server.folder, "run", "-m", server.folder, *settings]
    with in_terminal(*command) as terminal:
        terminal.enter("First")
        terminal.wait_for("yyy yyy")
        terminal.process.send(CTRL_C)
        terminal.wait_for("[stopped]")
        terminal.say("Second")
        terminal.wait_for("Still here.")
        assert re.search("First.*yyy.*Second", server.prompts[-1], re.DOTALL)
        terminal.enter("/bye")
        assert terminal.wait_for_exit() == 0
        assert not terminal.screen.cursor.hidden


def test_a_pipe_gets_only_the_plain_answer_of_a_chat_at_a_terminal(server, tmp_path):
    server.says("Hm.</think>\n\n**Yes.**")
    answers = tmp_path / "answers"
    with in_terminal("sh", "-c", '"$@" >"$0"', answers, *STRATA, "run", "--url", server.url) as terminal:
        terminal.say("Hi")
        terminal.enter("/bye")
        assert terminal.wait_for_exit() == 0
    assert answers.read_text() == "**Yes.**\n"
