"""What a client gets while it has to wait: keep-alives, or a 429 if the queue is full."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from support.scripted import LS, call, said, scripted_server
from support.serving import ROUTES, asking

CONTEXT = 30000
MESSAGES_TOOLS = [{"name": "ls", "description": LS["description"], "input_schema": LS["parameters"]}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with scripted_server(tmp_path_factory.mktemp("queue"), "--parallel", 1, "--max-context", CONTEXT) as server:
        yield server


@contextlib.contextmanager
def occupied(server):
    """The only slot decodes for the whole of this block."""
    server.says(None)
    body = {"prompt": "a", "ignore_eos": True, "stream": True}
    with httpx.stream("POST", server.url + "/v1/completions", json=body) as response:
        lines = response.iter_lines()
        assert next(lines).startswith("data")
        yield


def test_keep_alives_flow_while_a_request_waits_and_counting_does_not_wait(server):
    def first_lines(route, count):
        with httpx.stream("POST", server.url + route, json=asking(route, stream=True), timeout=2) as response:
            lines = filter(None, response.iter_lines())
            return [line for line in (next(lines) for _ in range(count)) if not line.startswith("data")]

    def count(n):
        return http.post("/v1/messages/count_tokens?beta=true", json={"messages": [said("user", "x" * n)]}).json()

    with occupied(server), ThreadPoolExecutor(53) as pool, httpx.Client(base_url=server.url) as http:
        chat, messages, responses = [pool.submit(first_lines, *one) for one in zip(ROUTES, (2, 4, 6), strict=True)]
        counts = [answer["input_tokens"] for answer in pool.map(count, range(1, 51))]
        assert counts == list(range(counts[0], counts[0] + 50))
        assert chat.result() == [": keep-alive"] * 2
        assert messages.result() == ["event: message_start", "event: ping"]
        assert responses.result() == ["event: response.created", *["event: response.in_progress"] * 2]


@pytest.mark.parametrize(
    "prompt_length, reply_length", [(CONTEXT - 999, 0), (1, CONTEXT - 999)], ids=["prompt", "value"]
)
def test_keep_alives_flow_during_a_long_prompt_and_a_value_that_is_held_back(server, prompt_length, reply_length):
    server.says("</think>" + call("ls", all="1" * reply_length))
    body = asking(ROUTES[1], "z" * prompt_length, stream=True, tools=MESSAGES_TOOLS, thinking={"type": "adaptive"})
    with httpx.stream("POST", server.url + ROUTES[1], json=body, timeout=2) as response:
        lines = response.iter_lines()
        assert any(("tool_use" if reply_length else "message_start") in line for line in lines)
        assert "event: ping" in lines


def test_past_the_queue_is_a_429_and_those_who_leave_it_make_room(server):
    with occupied(server), contextlib.ExitStack() as waiting, httpx.Client(base_url=server.url) as http:
        time.sleep(0.1)  # for the earlier tests' requests to be cancelled
        for n in range(64):
            response = waiting.enter_context(http.stream("POST", ROUTES[0], json=asking(ROUTES[0], stream=True)))
            assert response.status_code == 200, n
        for route in ROUTES:
            response = http.post(route, json=asking(route, stream=True))
            assert (response.status_code, response.headers["retry-after"]) == (429, "1")
            assert response.json()["error"]["type"] == "rate_limit_error"
        waiting.close()
    time.sleep(0.1)
    assert httpx.post(server.url + ROUTES[0], json=asking(ROUTES[0], max_tokens=1), timeout=20).status_code == 200
