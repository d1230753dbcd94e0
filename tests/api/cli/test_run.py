"""What `strata run` takes for the model and for the prompt."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from strata import SetupError
from strata.api.cli.arguments import parse_arguments
from support import scripted
from support.processes import INTERRUPTIBLE, linux_only, press_ctrl_c

YES = f"Yes.{os.linesep}".encode()


@pytest.fixture
def script(tmp_path):
    """A model in `tmp_path` that always says yes, and the record of its prompts."""
    scripted.write_model(tmp_path)
    script = scripted.Server("", tmp_path, [])
    script.says("</think>\n\nYes.")
    return script


def start(script, *words, stdin=subprocess.PIPE):
    command = [*scripted.PROGRAM, script.folder, "run", *words, "--device", "cpu"]
    return subprocess.Popen(command, stdin=stdin, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **INTERRUPTIBLE)


def question_in(prompt):
    return prompt.partition("<|im_start|>user\n")[2].partition("<|im_end|>")[0]


@pytest.mark.parametrize(
    "piped, question",
    [
        ("one\ntwö\n".encode(), "one\ntwö\n\nHow many?"),
        ("one\ntwö\n".encode("utf-8-sig"), "one\ntwö\n\nHow many?"),
        ("one\r\ntwö\r\n".encode("utf-16"), "one\ntwö\n\nHow many?"),
        (b"", "How many?"),
    ],
    ids=["utf-8", "marked utf-8", "from PowerShell", "empty"],
)
def test_piped_text_goes_before_the_prompt(script, piped, question):
    with start(script, "-m", script.folder, "How many?") as process:
        answer, _ = process.communicate(piped, timeout=60)
    assert answer == YES
    assert [question_in(prompt) for prompt in script.prompts] == [question]


@pytest.mark.parametrize("is_blocking", [True, pytest.param(False, marks=linux_only("pipes block on Windows"))])
def test_a_slow_producer_is_waited_for(script, is_blocking):
    read_end, write_end = os.pipe()
    if not is_blocking:
        os.set_blocking(read_end, False)
    with start(script, "-m", script.folder, "How many?", stdin=read_end) as process:
        os.close(read_end)
        with os.fdopen(write_end, "wb") as producer:
            assert b"waiting for standard input" in process.stderr.readline()
            producer.write(b"late")
        process.communicate(timeout=60)
    assert question_in(script.prompts[0]) == "late\n\nHow many?"


def test_ctrl_c_ends_the_wait_for_piped_text(script):
    with start(script, "-m", script.folder, "How many?") as process:
        assert b"waiting for standard input" in process.stderr.readline()
        press_ctrl_c(process)
        assert process.wait(timeout=10) == 130
        assert process.stderr.read() == b""


def test_an_input_that_nohup_has_made_unreadable_counts_as_empty(script):
    with (
        Path(os.devnull).open("wb") as unreadable,
        start(script, "-m", script.folder, "Hi", stdin=unreadable) as process,
    ):
        assert process.communicate(timeout=60)[0] == YES


@pytest.mark.parametrize(
    "unit, count, complaint", [(b"\x89PNG\0\0", 1, b"not UTF-8 text"), (b"y\n", 17 << 20, b"more than 32 MiB")]
)
def test_an_input_that_is_no_prompt_is_one_message(script, unit, count, complaint):
    with start(script, "-m", script.folder, "What is this?") as process:
        _, log = process.communicate(unit * count, timeout=60)
    assert process.returncode == 1
    (message,) = [line for line in log.splitlines() if b"waiting for standard input" not in line]  # A pipe may be slow.
    assert complaint in message


def test_a_model_in_place_of_the_prompt_starts_a_chat_with_it(script, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # a failure must not fetch the default model
    with start(script, script.folder / "tiny.gguf") as process:
        answer, _ = process.communicate(b"Hello\n", timeout=60)
    assert answer == YES
    assert [question_in(prompt) for prompt in script.prompts] == ["Hello"]


def test_a_chat_through_pipes_is_in_utf8(script):
    script.says("</think>\n\n→ é")
    with start(script, "-m", script.folder) as process:
        answer, _ = process.communicate("東京\n".encode(), timeout=60)
    assert answer.decode().strip() == "→ é"
    assert [question_in(prompt) for prompt in script.prompts] == ["東京"]


def test_a_reader_that_leaves_ends_the_command_without_a_word(script):
    with start(script, "-m", script.folder, "Hi") as process:
        process.stdout.close()
        process.stdin.close()
        assert process.wait(timeout=60) == 141
        assert b"Error" not in process.stderr.read()


def test_a_chat_line_in_another_encoding_is_one_message(script, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "utf-8:strict")
    with start(script, "-m", script.folder) as process:
        _, log = process.communicate("Zoë\n".encode("cp1252"), timeout=60)
    assert process.returncode == 1
    assert log.splitlines()[-1].startswith(b"strata: Standard input is not utf-8 text")


def model_and_prompt(*words):
    arguments = parse_arguments(["run", *words])
    return dict(arguments.flags).get("-m"), arguments.prompt


@pytest.fixture
def in_models_folder(models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("my model.gguf", "folder/m.gguf", "blobs/sha256"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(models["granitemoe"], name)
    (tmp_path / "notes").write_text("Some text.")


@pytest.mark.parametrize(
    "word", ["my model.gguf", "folder", "blobs/sha256", "mistyped.GGUF", "own/model-GGUF", "own/model:Q4_0"]
)
def test_a_word_that_names_a_model(in_models_folder, word):
    assert model_and_prompt(word) == (word, None)
    assert model_and_prompt(word, "Hi") == (word, "Hi")
    assert model_and_prompt(word, "--seed", "1", "- a list") == (word, "- a list")
    assert model_and_prompt("-m", "other.gguf", word) == ("other.gguf", word)


@pytest.mark.parametrize("word", ["Hi", "TCP/IP", "What is in model.gguf", "notes", "blobs", "~nobody?", "x" * 999, ""])
def test_a_word_that_is_a_prompt(in_models_folder, word):
    assert model_and_prompt(word) == (None, word)


def test_a_prompt_without_quotes_is_refused():
    with pytest.raises(SetupError, match="Put the prompt in quotes"):
        parse_arguments(["run", "Why", "so?"])
