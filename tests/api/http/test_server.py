"""`strata serve`, through the official client and plain HTTP."""

import contextlib
import json
import subprocess
import time

import httpx
import numpy as np
import openai
import pytest

from strata.api.http.access import Access
from strata.api.http.app import build_app
from strata.api.http.exchange import MAX_BODY_BYTES
from support import scripted, tiny_models
from support.expected import DATA
from support.serving import send_post, serving, strata, wait_until

COMPLETIONS = "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
SEEDED = {"model": "any", "seed": 1, "max_tokens": 30}
ORACLE = np.load(DATA / "qwen4exp.npz")
LOGPROBS = ORACLE["logits"] - np.logaddexp.reduce(ORACLE["logits"], axis=1, keepdims=True)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    (path,) = tiny_models.write(
        tmp_path_factory.mktemp("served") / "tiny.gguf", "qwen4exp", metadata={"qwen4exp.context_length": 1 << 16}
    )
    with serving("-m", path, "--kv", "fp16", "--parallel", 1, "--max-context", 60000) as url:
        yield url


@pytest.fixture
def client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)


def post(url, route, **body):
    return httpx.post(url + route, content=json.dumps(body), timeout=20)


async def test_every_route_is_503_until_the_model_is_loaded():
    async with httpx.AsyncClient(
        transport=httpx.ASGITransport(build_app(Access())), base_url="http://localhost"
    ) as http:
        for response in [await http.get("/health"), await http.post("/v1/completions", json={"prompt": "a"})]:
            assert response.status_code == 503 and "not loaded" in response.json()["error"]["message"]


def test_health_and_models(url, client):
    assert httpx.get(url + "/health").json() == {"status": "ok", "state": "loaded"}
    assert [model.id for model in client.models.list()] == ["tiny"]


def test_a_streamed_chat_is_the_whole_one_in_pieces(client):
    options = {"messages": HELLO, "logprobs": True, "top_logprobs": 2, "extra_body": {"ignore_eos": True}, **SEEDED}
    whole = client.chat.completions.create(**options)
    with client.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
        for _ in stream:
            pass
        joined = stream.current_completion_snapshot
    for reply in (whole, joined):
        choice = reply.choices[0]
        assert (choice.message.role, choice.finish_reason, reply.usage.completion_tokens) == ("assistant", "length", 30)
        assert [len(entry.top_logprobs) for entry in choice.logprobs.content] == [2] * 30
    assert joined.choices[0].message.content == whole.choices[0].message.content != ""
    assert joined.choices[0].logprobs.content == whole.choices[0].logprobs.content
    timings = whole.timings
    assert (timings["prompt_n"], timings["predicted_n"], timings["cache_n"]) == (whole.usage.prompt_tokens, 30, 0)
    assert timings["predicted_per_second"] == pytest.approx(29_000 / timings["predicted_ms"])


def test_completion_logprobs_by_token_id_are_transformers(client):
    extra = {"return_tokens_as_token_ids": True}
    reply = client.completions.create(
        model="any", prompt=ORACLE["tokens"].tolist(), max_tokens=8, temperature=0, logprobs=5, extra_body=extra
    )
    logprobs = reply.choices[0].logprobs
    assert logprobs.tokens == [f"token_id:{token}" for token in ORACLE["greedy"]]
    assert logprobs.top_logprobs[0] == pytest.approx(
        {f"token_id:{t}": LOGPROBS[-1, t] for t in np.argsort(-LOGPROBS[-1])[:5]}, abs=0.01
    )


@pytest.mark.parametrize("stream", [False, True])
def test_echo_scores_the_prompt(client, stream):
    tokens = ORACLE["tokens"].tolist()
    reply = client.completions.create(model="any", prompt=[tokens], max_tokens=0, echo=True, logprobs=0, stream=stream)
    found = [value for part in (reply if stream else [reply]) for value in part.choices[0].logprobs.token_logprobs]
    assert found == pytest.approx([None, *LOGPROBS[np.arange(79), tokens[1:]]], abs=0.01)


def test_stops_and_the_end_token(url):
    forced = {"prompt": "a", "max_tokens": 5, "logit_bias": {str(tiny_models.TOKENS.index("th")): 100}}
    assert post(url, "/v1/completions", **forced).json()["choices"][0]["text"] == "ththththth"
    choice = post(url, "/v1/completions", **forced, stop="hth").json()["choices"][0]
    assert (choice["text"], choice["finish_reason"]) == ("t", "stop")
    ending = {"prompt": "a", "max_tokens": 5, "logit_bias": {str(tiny_models.END_OF_TURN): 100}}
    choice = post(url, "/v1/completions", **ending).json()["choices"][0]
    assert (choice["text"], choice["finish_reason"]) == ("", "stop")
    assert post(url, "/v1/completions", **ending, ignore_eos=True).json()["usage"]["completion_tokens"] == 5


def test_tokenize_and_detokenize(url):
    text = "<|im_start|>in the été 🙂\r\n"
    tokens = post(url, "/tokenize", content=text).json()["tokens"]
    assert [tiny_models.TOKENS[token] for token in tokens[:3]] == ["<|im_start|>", "in", "Ġthe"]
    assert post(url, "/detokenize", tokens=tokens).json() == {"content": text}
    assert tokens[0] not in post(url, "/tokenize", content=text, parse_special=False).json()["tokens"]
    pieces = post(url, "/tokenize", content="thé", with_pieces=True).json()["tokens"]
    assert [entry["piece"] for entry in pieces] == ["th", [0xC3], [0xA9]]


@pytest.mark.parametrize(
    "route, body, says",
    [
        ("/v1/chat/completions", {}, "messages must be a list"),
        ("/v1/chat/completions", {"messages": []}, "one or more"),
        ("/v1/chat/completions", {"messages": ["hello"]}, "each with a role"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ("/v1/completions", {"prompt": "\ud800"}, "surrogate"),
        ("/v1/chat/completions", {"messages": HELLO, "n": "2"}, "n must be"),
        ("/v1/chat/completions", {"messages": HELLO, "temperature": "hot"}, "temperature must be a number"),
        ("/v1/chat/completions", {"messages": HELLO, "top_p": float("nan")}, "top_p must be"),
        ("/v1/chat/completions", {"messages": HELLO, "logprobs": True, "top_logprobs": 21}, "to 20"),
        ("/v1/chat/completions", {"messages": HELLO, "tools": json.loads("[" * 500 + "]" * 500)}, "nested"),
        ("/v1/completions", {"prompt": ""}, "empty"),
        ("/v1/completions", {"prompt": [1, 99999]}, "Token 99999"),
        ("/v1/completions", {"prompt": [["a"], "b"]}, "token ids"),
        ("/v1/completions", {"prompt": "a", "logit_bias": {"-1": 1}}, "Token -1"),
        ("/v1/completions", {"prompt": "a", "logit_bias": {"a": 1}}, "token ids"),
        ("/v1/completions", {"prompt": "a", "stop": [1]}, "stop must be"),
        ("/v1/completions", {"prompt": [1] * 60000, "stream": True}, "prompt is too long: 60000 tokens"),
        ("/v1/completions", {"prompt": "ab" * 4_000_000}, "prompt is too long"),
        ("/detokenize", {"tokens": [1.5]}, "token ids"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_a_400_that_says_why(url, route, body, says):
    response = post(url, route, **body)
    assert response.status_code == 400 and says in response.json()["error"]["message"]
    assert response.elapsed.total_seconds() < 3


@pytest.mark.parametrize("body", [b"{", b"[]", b"[" * 100_000, b"\xff"], ids=["cut", "list", "deep", "not UTF-8"])
def test_a_body_that_is_no_object(url, body):
    assert httpx.post(url + "/tokenize", content=body).status_code == 400


def test_a_huge_body_is_refused_unread(url):
    with send_post(url, COMPLETIONS, b"", length=MAX_BODY_BYTES + 1) as connection:
        assert b" 413" in connection.recv(100)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_the_only_slot(url, stream):
    body = {"prompt": "a", "ignore_eos": True, "stream": stream}
    with send_post(url, COMPLETIONS, body), send_post(url, COMPLETIONS, body):  # one runs and one waits
        time.sleep(0.3)
    assert httpx.post(url + "/v1/completions", json={"prompt": "a", "max_tokens": 1}, timeout=5).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_in_its_prompt_stops_it_and_what_was_read_is_kept(url, stream):
    def wait_for(condition):
        def slot_if_ready():
            (slot,) = http.get("/slots").json()
            return slot if condition(slot) else None

        return wait_until(slot_if_ready, timeout_s=10)

    token = 8 if stream else 7  # so that neither case finds the other's prompt in the prefix cache
    body = {"prompt": [token] * 59_000, "stream": stream}
    with httpx.Client(base_url=url) as http:
        with send_post(url, COMPLETIONS, body):
            seen = wait_for(lambda slot: slot.get("n_read", 0) > 2000)["n_read"]
        wait_for(lambda slot: not slot["is_processing"])
        with send_post(url, COMPLETIONS, body):
            assert wait_for(lambda slot: slot["is_processing"])["n_read"] >= seen


def test_sigterm_ends_a_server_that_is_streaming(models):
    body = {"prompt": "a", "ignore_eos": True, "stream": True}
    with contextlib.ExitStack() as outer, serving("-m", models["qwen4exp"]) as own:
        assert b" 200" in outer.enter_context(send_post(own, COMPLETIONS, body)).recv(100)


def test_run_keeps_the_reasoning_out_of_standard_output_and_in_the_history(tmp_path):
    server = scripted.Server("", tmp_path, [])
    server.says("Hm.\n</think>\n\nYes.")
    command = [*scripted.PROGRAM, tmp_path, "run", "-m", scripted.write_model(tmp_path)]
    result = subprocess.run([*command, "--device", "cpu"], input="a\nb\n", capture_output=True, text=True, timeout=60)
    assert result.stdout == "Yes.\nYes.\n" and result.stderr.count("Hm.") == 2
    assert server.prompts[1].startswith(server.prompts[0] + "Hm.\n</think>\n\nYes.<|im_end|>")


def test_a_port_in_use_is_one_message(url, models):
    result = strata("serve", "-m", models["granitemoe"], "--port", httpx.URL(url).port)
    assert result.returncode == 1 and result.stderr.count("\n") == 1 and "Cannot listen" in result.stderr
