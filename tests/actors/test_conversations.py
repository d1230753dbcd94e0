"""Stored conversations, through the actors: what resumes gives the logits of what is read cold."""

import numpy as np
import pytest
import trio

from strata.scheduling.drafting import Drafting
from support import tiny_models
from support.direct import errors
from support.engines import open_engine
from support.expected import SIXTEEN_BIT, each_architecture

TURN = tiny_models.TOKENS.index("<|im_start|>")
HEADER = [TURN, 5, 6]
SEEDED = {"seed": 1, "temperature": 1, "ignore_eos": True, "logprobs": 5, "repeat_penalty": 1.3, "repeat_last_n": -1}


def turn(seed, length):
    return [TURN, *np.random.default_rng(seed).integers(256, size=length - 1).tolist()]


async def converse(engine):
    """A chat, a side chat, a follow-up, another at once, an edit, and a new chat with the same system prompt."""
    system, replies = turn(1, 70), []

    async def ask(prompt, count=6):
        replies.append(await engine.complete(prompt, max_tokens=count, **SEEDED))
        return prompt + [token.id for token in replies[-1].tokens]

    so_far = await ask(system + turn(2, 56) + HEADER)
    await ask(turn(3, 66), 1)
    await ask(await ask(so_far + turn(4, 20) + HEADER) + HEADER)
    await ask(so_far + turn(5, 9) + HEADER)
    await ask(system + turn(6, 9) + HEADER)
    return replies


@each_architecture
async def test_resuming_after_windows_changes_no_bit(models, architecture):
    async with open_engine(models[architecture], device="cpu", prompt_cache=0) as engine:
        cold = await converse(engine)
    async with open_engine(models[architecture], device="cpu") as engine:
        resumed = await converse(engine)
    assert [reply.tokens for reply in resumed] == [reply.tokens for reply in cold]
    assert [reply.finish.cached_tokens for reply in cold] == [0] * 6
    assert [reply.finish.cached_tokens for reply in resumed] == [0, 0, 134, 163, 135, 70]


@pytest.mark.parametrize("kv_resident", [0, 64])
async def test_resuming_after_passes_agrees_with_a_cold_read(tmp_path, cuda, kv_resident, last_logits):
    """The checkpoints at 70 and 90 are saved inside the first pass."""
    (path,), logits = tiny_models.write(tmp_path / "m.gguf", "qwen4exp"), {}
    system, second = turn(1, 70), turn(2, 20)
    prompts = [system + second + turn(3, 45) + HEADER, system + turn(4, 4), system + second + turn(5, 3)]
    prompts.append(prompts[0] + turn(6, 9))
    settings = {"device": cuda, "kv": "fp16", "max_context": 256, "prefill": "auto", "spec": 0, "expert_cache": 20}
    for checkpoints in (0, 6):
        async with open_engine(path, prompt_cache=checkpoints, kv_resident=kv_resident, **settings) as engine:
            cached, logits[checkpoints] = [], []
            for prompt in prompts:
                cached.append((await engine.complete(prompt, max_tokens=1)).finish.cached_tokens)
                logits[checkpoints].append(last_logits())
    assert cached == [0, 70, 90, 137]
    assert errors(np.array(logits[6]), np.array(logits[0]))[1] < SIXTEEN_BIT[0]


async def test_the_draft_layer_s_kv_is_stored_too(tmp_path, device, last_logits, monkeypatch):
    real = Drafting.add_drafts
    monkeypatch.setattr(Drafting, "add_drafts", lambda *both: [run._replace(drafts=1) for run in real(*both)])
    tiny_models.write_draft(tmp_path / "mtp-m.gguf")
    (path,), drafted, prompt = tiny_models.write(tmp_path / "m.gguf", "qwen4exp"), [], turn(1, 71)
    async with open_engine(path, device=device, max_context=256) as engine:
        for _ in range(2):
            reply = await engine.complete(prompt, max_tokens=1, **SEEDED)
            drafted.append(last_logits())
            await engine.complete(turn(2, 20), max_tokens=1)
    assert reply.finish.cached_tokens == 70 and np.array_equal(*drafted)


async def test_clients_that_share_a_prefix_get_what_they_get_alone_in_a_small_store(models):
    system, settings = turn(1, 130), {"device": "cpu", "max_context": 512, "parallel": 3}

    async def chat(n, replies):
        prompt = system
        for number in range(3):
            prompt = prompt + turn(10 * n + number, 10 + 7 * n) + HEADER
            replies[n, number] = await engine.complete(prompt, max_tokens=20, **SEEDED)
            prompt += [token.id for token in replies[n, number].tokens]

    alone, together = {}, {}
    async with open_engine(models["qwen4exp"], prompt_cache=0, **settings) as engine:
        for n in range(5):
            await chat(n, alone)
    async with (
        open_engine(models["qwen4exp"], conversation_cache_slots=3, prompt_cache=3, **settings) as engine,
        trio.open_nursery() as nursery,
    ):
        for n in range(5):
            nursery.start_soon(chat, n, together)
    assert all(together[key].tokens == reply.tokens for key, reply in alone.items())
    assert sum(reply.finish.cached_tokens >= 130 for reply in together.values()) >= 10
