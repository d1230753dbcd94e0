"""What clients of other servers expect beyond one chat: several choices, llama-server's routes and flags, the log."""

import json
import re

import httpx
import openai
import pytest

from strata.api.http.openai_format import MAX_CHOICES
from support import scripted, tiny_models
from support.scripted import call, said, scripted_server
from support.serving import ROUTES, asking, wait_until

STAMP = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{3} "
TEMPLATE = scripted.QWEN.replace("Effort: ", "Mühe: ")
SEEDED = {"max_tokens": 8, "temperature": 1.5, "extra_body": {"ignore_eos": True}}
SECRET = "heron"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("expected")
    (folder / "own.jinja").write_text(TEMPLATE, encoding="utf-8-sig", newline="\r\n")
    (folder / "strata.json").write_text(json.dumps({"log": "logs/strata.log", "args": ["--no-kv-grow", "--top-k", 7]}))
    flags = ["-c", 4096, "--kv", "q8_0", "--temp", 0.5, "--min-p", 0.25, "--aliases", "own/other"]
    files = ["--config", folder / "strata.json", "--chat-template-file", folder / "own.jinja"]
    with scripted_server(folder, *flags, *files) as server:
        yield server


@pytest.fixture
def gpt(server):
    server.says(None)
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


@pytest.fixture
def http(server):
    server.says(None)
    with httpx.Client(base_url=server.url, timeout=60) as http:
        yield http


def logged_after(server, action):
    """Returns what the server logs for a request. A last refusal marks the end."""

    def mark():
        marks = "".join(server.log).count("/mark")
        httpx.get(server.url + "/mark")
        wait_until(lambda: "".join(server.log).count("/mark") > marks)
        return len(server.log)

    start = mark()
    action()
    return "".join(server.log[start : mark() - 1])


def test_a_model_is_described_under_each_of_its_names(gpt, http):
    assert http.get("/models").json() == http.get("/v1/models").json()
    assert [gpt.models.retrieve(name) for name in ("tiny", "own/other")] == gpt.models.list().data
    with pytest.raises(openai.NotFoundError, match="This server has tiny, own/other"):
        gpt.models.retrieve("gpt-4")


def test_flags_set_the_sampling_the_context_and_the_template(http):
    props = http.get("/props").json()
    sampling = props["default_generation_settings"]["params"]
    assert (sampling["temperature"], sampling["min_p"], sampling["top_k"]) == (0.5, 0.25, 7)
    assert props["default_generation_settings"]["n_ctx"] == 4096
    assert props["settings"]["kv"]["value"] == "int8"
    assert props["chat_template"] == TEMPLATE


def test_apply_template_gives_the_prompt_of_the_same_chat(server, http):
    body = {
        "messages": [said("user", "Hi é")],
        "tools": [{"type": "function", "function": scripted.LS}],
        "think": False,
    }
    prompt = http.post("/apply-template", json=body).json()["prompt"]
    http.post(ROUTES[0], json=body | {"max_tokens": 1})
    assert prompt == server.prompts[-1]
    assert prompt.startswith("<|im_start|>system\nMühe: xhigh.\n{")


def test_each_choice_of_each_prompt_is_the_reply_that_it_would_be_alone(gpt):
    prompts = ["one", [5, 6, 7, 8]]
    alone = [
        gpt.completions.create(model="m", prompt=prompt, seed=seed, echo=True, logprobs=1, **SEEDED).choices[0]
        for prompt in prompts
        for seed in (3, 4)
    ]
    assert len({choice.text for choice in alone}) == 4
    options = {"model": "m", "prompt": prompts, "n": 2, "seed": 3, "echo": True, "logprobs": 1, **SEEDED}

    whole = gpt.completions.create(**options)
    assert whole.choices == [choice.model_copy(update={"index": index}) for index, choice in enumerate(alone)]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (3 + 4, 4 * 8)
    assert whole.timings["predicted_per_second"] == pytest.approx(4 * 7 * 1000 / whole.timings["predicted_ms"])

    *chunks, last = gpt.completions.create(**options, stream=True, stream_options={"include_usage": True})
    for index, choice in enumerate(alone):
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert "".join(part.text for part in parts) == choice.text
        assert [part.finish_reason for part in parts if part.finish_reason] == ["length"]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert [chunk.timings["predicted_n"] for chunk in chunks if hasattr(chunk, "timings")] == [4 * 8]


def test_the_choices_of_a_chat_read_its_prompt_once(server, gpt, http):
    server.says(f"Hm.\n</think>\n\n{call('ls', dir='a')}")
    tools = [{"type": "function", "function": scripted.LS}]
    before = http.get("/stats").json()["totals"]
    with gpt.chat.completions.stream(model="m", messages=[said("user", "x" * 1500)], tools=tools, n=6) as stream:
        choices = stream.get_final_completion().choices
    after = http.get("/stats").json()["totals"]
    calls = [choice.message.tool_calls[0] for choice in choices]
    assert [call.function.arguments for call in calls] == ['{"dir": "a"}'] * 6
    assert len({call.id for call in calls}) == 6
    prompt_tokens = after["prompt_tokens"] - before["prompt_tokens"]
    read_tokens = prompt_tokens - (after["cached_tokens"] - before["cached_tokens"])
    assert read_tokens < 1.25 * prompt_tokens / 6


@pytest.mark.parametrize(
    "fields, says",
    [
        ({"n": 0}, "n must be 1 or more"),
        ({"n": 10**9}, f"can have {MAX_CHOICES} choices"),
        ({"n": 2, "prompt": ["a"] * (MAX_CHOICES // 2 + 1)}, f"can have {MAX_CHOICES} choices"),
        ({"n": 2, "best_of": 3}, "best_of"),
        ({"prompt": ["a", "a" * 5000], "stream": True}, "prompt is too long"),
        ({"prompt": ["a", ""]}, "The prompt is empty"),
        ({"prompt": ["a", 1]}, "token ids"),
        *[
            ({"logit_bias": pairs}, "pairs of a token id")
            for pairs in ([1], [[1]], [[1.5, 1]], [[1, True]], [[1, "2"]])
        ],
        ({"logit_bias": [[10**6, 1]]}, "not in this model's vocabulary"),
    ],
)
def test_a_bad_batch_is_refused_whole_and_leaves_nothing_running(http, fields, says):
    response = http.post("/v1/completions", json={"prompt": "a", "ignore_eos": True, **fields})
    assert response.status_code == 400
    assert says in response.json()["error"]["message"]
    wait_until(lambda: not any(slot["is_processing"] for slot in http.get("/slots").json()), timeout_s=2)


def test_the_most_choices_fit_in_the_queue(gpt):
    assert len(gpt.completions.create(model="m", prompt="a", n=MAX_CHOICES, max_tokens=1).choices) == MAX_CHOICES


def test_a_client_that_leaves_cancels_all_of_its_choices(http):
    cancelled = http.get("/stats").json()["totals"]["cancelled"]
    with http.stream("POST", "/v1/completions", json={"prompt": "a", "n": 6, "ignore_eos": True, "stream": True}):
        pass
    wait_until(lambda: http.get("/stats").json()["totals"]["cancelled"] == cancelled + 6)


def test_logit_bias_may_be_a_list_of_pairs(http):
    def text(logit_bias):
        body = {"prompt": "a", "max_tokens": 3, "logit_bias": logit_bias}
        return http.post("/v1/completions", json=body).json()["choices"][0]["text"]

    x, y = (tiny_models.TOKENS.index(letter) for letter in "xy")
    assert text([[x, 100]]) == "xxx"
    assert text([[x, 100], [y, 75], ["y", 75]]) == "yyy"
    assert text([["xy", 100], [x, False]]) == "yyy"
    assert text({x: 100, y: False}) == "xxx"


def test_a_sampling_field_that_is_ignored_is_logged_once(server, http):
    def ask_twice():
        for route in ROUTES[:2]:
            assert http.post(route, json=asking(route, max_tokens=1, typical_p=0.5, mirostat=2)).is_success

    assert re.findall("are ignored: (.*)", logged_after(server, ask_twice)) == ["typical_p, mirostat"]


@pytest.mark.parametrize(
    "fields, reason",
    [
        ({"temperature": SECRET}, "temperature must be a number from 0 to 1000, not ..."),
        ({"stop": [[SECRET]]}, "stop must be up to 64 texts of up to 1024 characters, not ..."),
        ({"tool_choice": {"type": "function", "function": {"name": SECRET}}}, "tool_choice names ..."),
        ({"json_schema": {"properties": {SECRET: {"contains": {}}}}}, "Strata cannot enforce this JSON schema ..."),
        ({"messages": [said("user", SECRET * 1000)]}, "tokens > 4096 maximum"),
        ({"messages": SECRET}, "messages must be a list."),
    ],
)
def test_a_refusal_is_logged_with_its_reason_and_without_the_requests_text(server, http, fields, reason):
    line = logged_after(server, lambda: http.post(ROUTES[0], json=asking(ROUTES[0]) | fields))
    assert re.fullmatch(rf"{STAMP}strata serve: 400 for POST '{ROUTES[0]}': .*{re.escape(reason)}\n", line)
    assert SECRET not in line


def test_each_line_has_its_time_and_is_in_the_log_file_too(server, http):
    assert "403 for GET '/props': The host" in logged_after(server, lambda: http.get("/props", headers={"host": "a.b"}))
    assert all(re.match(f"{STAMP}strata serve: ", line) for line in server.log)
    assert "--no-kv-grow is not supported: KV always takes its VRAM" in server.log[0]
    wait_until(lambda: (server.folder / "logs/strata.log").read_text("utf-8") == "".join(server.log))


@pytest.mark.slow
def test_a_stream_that_the_servers_end_cuts_gets_its_apis_error_event(tmp_path):
    with httpx.Client(timeout=60) as http:
        with scripted_server(tmp_path, "--log", tmp_path) as server:
            assert "cannot be opened" in server.log[0], "a folder is no log file, and the server starts all the same"
            bodies = {route: asking(route, stream=True, ignore_eos=True) for route in ROUTES}
            bodies[ROUTES[0]]["n"] = 2
            requests = [http.build_request("POST", server.url + route, json=body) for route, body in bodies.items()]
            streams = [http.send(request, stream=True) for request in requests]
        chat, messages, responses = (json.loads(stream.read().rpartition(b"data: ")[2]) for stream in streams)
    assert chat["error"]["message"] == "The engine has stopped."
    assert (messages["type"], responses["type"]) == ("error", "response.failed")
