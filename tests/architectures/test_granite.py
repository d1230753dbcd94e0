"""The real default model, behind --granite: served, against transformers (data/granite.json), and on a long prompt."""

import json
from pydoc_data.topics import topics

import httpx
import numpy as np
import openai
import pytest

from strata import SetupError, open_engine
from strata.files import hub
from strata.settings.fields import DEFAULT_MODEL
from support.expected import DATA
from support.serving import serving


@pytest.fixture(scope="module")
def model(request):
    if not request.config.getoption("--granite"):
        pytest.skip("needs --granite")
    try:
        return hub.locate(DEFAULT_MODEL)
    except SetupError as error:
        if "fetching it from Hugging Face" not in str(error):
            raise
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def url(model):
    with serving() as url:
        yield url


def test_it_answers_the_openai_client(url):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
    messages = [{"role": "user", "content": "What is the capital of France? Answer in one sentence."}]
    choice = client.chat.completions.create(model="any", messages=messages, max_tokens=60, temperature=0).choices[0]
    assert "Paris" in choice.message.content
    assert choice.finish_reason == "stop"


def test_its_tokens_and_logprobs_are_transformers(url):
    gaps = []
    for case in json.loads((DATA / "granite.json").read_text()):
        assert httpx.post(url + "/tokenize", json={"content": case["text"]}).json()["tokens"] == case["tokens"]
        body = {
            "prompt": case["tokens"],
            "max_tokens": 1,
            "echo": True,
            "logprobs": 20,
            "return_tokens_as_token_ids": True,
        }
        reply = httpx.post(url + "/v1/completions", json=body, timeout=120).json()
        tops = reply["choices"][0]["logprobs"]["top_logprobs"]
        for top, tokens, logprobs in zip(tops[1:], case["top_tokens"], case["top_logprobs"], strict=True):
            gaps += [abs(top[f"token_id:{token}"] - logprob) for token, logprob in zip(tokens, logprobs, strict=True)]
    print(f"{len(gaps)} gaps: mean {np.mean(gaps):.3f}, 99% {np.quantile(gaps, 0.99):.3f}, worst {max(gaps):.3f}")
    # llama.cpp 3c585b3, on the same Q8_0 file and texts, is off by 0.125 on average and 0.92 at the 99th percentile.
    assert np.mean(gaps) < 1.15 * 0.125
    assert np.quantile(gaps, 0.99) < 1.15 * 0.92


async def test_it_finds_a_fact_early_in_a_long_prompt(model, request):
    """The prose around the fact is from Python's language reference."""
    if not request.config.getoption("--long"):
        pytest.skip("needs --long")
    prose = " ".join(topics[name] for name in ("execmodel", "comparisons", "assignment", "import", "exceptions"))
    async with open_engine(model, device="cpu", max_context=8192, pool_affinity="none") as engine:
        tokens = await engine.tokenize(" ".join(prose.split()))
        parts = [
            engine.detokenize(tokens[:200]),
            "The key to the boathouse is kept under the blue flowerpot, and its tag reads 48213.",
            engine.detokenize(tokens[200:8000]),
            "What number is on the tag of the boathouse key?",
        ]
        reply = await engine.chat([{"role": "user", "content": "\n\n".join(parts)}], temperature=0, max_tokens=32)
    assert reply.finish.prompt_tokens > 8000
    assert "48213" in reply.text
