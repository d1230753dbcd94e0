"""Pictures in the three HTTP APIs, on a real server."""

import base64
import json

import httpx
import pytest

from support import vision
from support.serving import ROUTES, asking, serving
from support.vision import data_url, noise

CHAT, MESSAGES, RESPONSES = ROUTES


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It is started as the C++ Strata's users start theirs."""
    folder = tmp_path_factory.mktemp("seeing")
    model = vision.write_seeing_model(folder)
    vision.tower_of(model).rename(folder / "tower.gguf")
    block = {"exe": "strata-vision", "mmproj": "tower.gguf", "gpu": False, "max_tokens": 100}
    (folder / "run.json").write_text(json.dumps({"args": ["--vision"], "vision": block}), encoding="utf-8")
    with (
        serving("-m", model, "--config", folder / "run.json", "--kv", "fp16") as url,
        httpx.Client(base_url=url, timeout=60) as client,
    ):
        yield client


def text_part(route, text):
    return {"type": "input_text" if route == RESPONSES else "text", "text": text}


def url_part(route, url):
    return {
        CHAT: {"type": "image_url", "image_url": {"url": url, "detail": "auto"}},
        MESSAGES: {"type": "image", "source": {"type": "url", "url": url}},
        RESPONSES: {"type": "input_image", "image_url": url},
    }[route]


def picture_part(route, file):
    if route != MESSAGES:
        return url_part(route, data_url(file))
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(file).decode()}
    return {"type": "image", "source": source}


def post(server, route, body, max_tokens=1):
    limit = "max_output_tokens" if route == RESPONSES else "max_tokens"
    return server.post(route, json=body | {limit: max_tokens, "temperature": 0})


def reply_text(route, reply):
    if route == CHAT:
        return reply["choices"][0]["message"]["content"]
    return (reply if route == MESSAGES else reply["output"][0])["content"][0]["text"]


def prompt_tokens(response):
    assert response.status_code == 200, response.text
    timings = response.json()["timings"]
    return timings["cache_n"] + timings["prompt_n"]


def with_tool_result(route, parts):
    user = {"role": "user", "content": "Look"}
    if route == CHAT:
        call = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "look", "arguments": "{}"}}]}
        return {"messages": [user, call, {"role": "tool", "tool_call_id": "a", "content": parts}]}
    if route == MESSAGES:
        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]}
        result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": parts}]}
        return {"messages": [user, call, result]}
    call = {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"}
    return {"input": [user, call, {"type": "function_call_output", "call_id": "a", "output": parts}]}


def test_the_props_say_that_the_model_sees(server):
    assert server.get("/props").json()["modalities"]["vision"] is True


@pytest.mark.parametrize("route", ROUTES)
def test_the_reply_is_that_of_transformers(server, route):
    (message,) = vision.oracle_messages("qwen35moe")
    parts = [
        picture_part(route, p["image"]) if "image" in p else text_part(route, p["text"]) for p in message["content"]
    ]
    reply = post(server, route, asking(route, parts), max_tokens=24).json()
    assert reply_text(route, reply).strip() == str(vision.oracle("qwen35moe")["greedy_text"]).strip()


@pytest.mark.parametrize("route", ROUTES)
def test_a_picture_in_a_tool_result_is_seen(server, route):
    caption = text_part(route, "A screenshot:")
    without = post(server, route, with_tool_result(route, [caption]))
    shown = post(server, route, with_tool_result(route, [caption, picture_part(route, noise(1))]))
    assert prompt_tokens(shown) == prompt_tokens(without) + 64 + 2


def test_tokens_are_counted_within_the_configs_limit(server):
    body = asking(MESSAGES, [picture_part(MESSAGES, noise(1, 640, 640))])
    counted = server.post("/v1/messages/count_tokens", json=body).json()["input_tokens"]
    assert counted == prompt_tokens(post(server, MESSAGES, body))
    assert counted == prompt_tokens(post(server, MESSAGES, asking(MESSAGES, ""))) + 100 + 2


@pytest.mark.parametrize("route", ROUTES)
def test_a_damaged_picture_gets_a_400_that_says_which(server, route):
    no_base64 = url_part(route, "data:image/png;base64,%%%")
    for damaged in (picture_part(route, noise(2)[:5000]), picture_part(route, b"<svg/>"), no_base64):
        response = post(server, route, asking(route, [picture_part(route, noise(1)), damaged], stream=True))
        assert response.status_code == 400
        assert response.json()["error"]["message"].startswith("Picture 2 of the request is damaged")


@pytest.mark.parametrize("route", ROUTES)
def test_no_url_is_fetched_and_no_path_is_opened(server, route, tmp_path):
    path = tmp_path / "picture.png"
    path.write_bytes(noise(1))
    for url in (f"{server.base_url}/icon.png", path.as_uri(), str(path)):
        response = post(server, route, asking(route, [url_part(route, url)]))
        assert response.status_code == 400
        assert "fetches no URL and opens no path" in response.json()["error"]["message"]
