"""`strata run --image` and `/image`, with a model that sees."""

import shlex
import sys

import httpx
import pytest

from support import vision
from support.serving import STRATA, serving, strata

pytestmark = pytest.mark.slow
GREEDY = ["--temperature", 0, "--max-tokens", 8]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    model = vision.write_seeing_model(tmp_path_factory.mktemp("seeing"))
    for seed, name in enumerate(["one.png", "Zoë's two.png"]):
        model.with_name(name).write_bytes(vision.noise(seed))
    model.with_name("cut.png").write_bytes(vision.noise(0)[:200])
    return model


@pytest.fixture(scope="module")
def url(model):
    with serving("-m", model, "--pool-workers", 1) as url:
        yield url


def test_an_engine_and_a_server_answer_alike_and_by_the_picture(model, url):
    def answer(picture, *words):
        result = strata("run", *words, *GREEDY, "--image", model.with_name(picture), "What is this?")
        assert result.returncode == 0, result.stderr
        return result.stdout

    of_server = answer("one.png", "--url", url)
    assert answer("Zoë's two.png", "--url", url) != of_server
    assert answer("one.png", "-m", model, "--device", "cpu", "--pool-workers", 1) == of_server


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no pseudo-terminals of this kind")
def test_the_command_adds_a_picture_to_one_message(model, url):
    from support.terminal import in_terminal

    def prompt_tokens_of(message):
        before = httpx.get(url + "/stats").json()["totals"]["prompt_tokens"]
        terminal.say(message)
        return httpx.get(url + "/stats").json()["totals"]["prompt_tokens"] - before

    picture = str(model.with_name("Zoë's two.png"))
    with in_terminal(*STRATA, "run", "--url", url, *GREEDY) as terminal:
        terminal.say(f"/image {model.with_name('cut.png')}")
        terminal.say("Hi")
        terminal.wait_for("is damaged")
        without_picture = prompt_tokens_of("Hi")
        escaped = picture.replace(" ", r"\ ").replace("'", r"\'")
        for typed in (picture, escaped, shlex.quote(picture), f'"{picture}"'):
            terminal.say("/clear")
            terminal.say(f"/image {typed}")
            with_picture = prompt_tokens_of("Hi")
            assert with_picture > without_picture + 64
        assert with_picture < prompt_tokens_of("And?") < with_picture + 64
