"""Tests the prefix cache through the actors: a prompt that resumes gives the logits of one that is read cold."""

import numpy as np
import pytest
import trio

from support import tiny_models
from support.direct import errors
from support.engines import open_engine
from support.expected import SIXTEEN_BIT, each_architecture

TURN = tiny_models.TOKENS.index("<|im_start|>")
HEADER = [TURN, 5, 6]  # This opens the assistant's turn.
SEEDED = {"seed": 1, "temperature": 1, "ignore_eos": True, "logprobs": 5, "repeat_penalty": 1.3, "repeat_last_n": -1}


def turn(seed, length):
    """Returns that many tokens, which open a turn and then are random."""
    return [TURN, *np.random.default_rng(seed).integers(256, size=length - 1).tolist()]


async def converse(engine):
    """Returns the replies to six requests, which resume from a stored conversation in every way that there is."""
    system = turn(1, 70)
    replies = []

    async def ask(prompt, max_tokens=6):
        """Returns the prompt with its reply."""
        reply = await engine.complete(prompt, max_tokens=max_tokens, **SEEDED)
        replies.append(reply)
        return prompt + [token.id for token in reply.tokens]

    chat = await ask(system + turn(2, 56) + HEADER)
    await ask(turn(3, 66), max_tokens=1)  # a side chat
    followed_up = await ask(chat + turn(4, 20) + HEADER)
    await ask(followed_up + HEADER)  # another reply at once
    await ask(chat + turn(5, 9) + HEADER)  # an edit of the follow-up
    await ask(system + turn(6, 9) + HEADER)  # a new chat with the same system prompt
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
@pytest.mark.slow
async def test_resuming_after_passes_agrees_with_a_cold_read(tmp_path, cuda, kv_resident, last_logits):
    """The checkpoints at 70 and 90 are saved inside the first pass."""
    (path,) = tiny_models.write(tmp_path / "m.gguf", "qwen4exp")
    system = turn(1, 70)
    second_turn = turn(2, 20)
    first_prompt = system + second_turn + turn(3, 45) + HEADER
    prompts = [first_prompt, system + turn(4, 4), system + second_turn + turn(5, 3), first_prompt + turn(6, 9)]
    settings = {"device": cuda, "kv": "fp16", "max_context": 256, "prefill": "auto", "spec": 0, "expert_cache": 20}

    async def read_prompts(checkpoints):
        """Returns the cached tokens of each prompt, and the logits after it."""
        cached_tokens = []
        logits = []
        async with open_engine(path, prompt_cache=checkpoints, kv_resident=kv_resident, **settings) as engine:
            for prompt in prompts:
                reply = await engine.complete(prompt, max_tokens=1)
                cached_tokens.append(reply.finish.cached_tokens)
                logits.append(last_logits())
        return cached_tokens, np.array(logits)

    _, cold_logits = await read_prompts(checkpoints=0)
    cached_tokens, resumed_logits = await read_prompts(checkpoints=6)
    assert cached_tokens == [0, 70, 90, 137]
    _, worst_error = errors(resumed_logits, cold_logits)
    overall_tolerance, _ = SIXTEEN_BIT  # This is the tighter of the two.
    assert worst_error < overall_tolerance


@pytest.mark.slow
async def test_the_draft_layer_s_kv_is_stored_too(tmp_path, device, last_logits, draft_in_every_window):
    tiny_models.write_draft(tmp_path / "mtp-m.gguf")
    (path,) = tiny_models.write(tmp_path / "m.gguf", "qwen4exp")
    draft_logits = []
    async with open_engine(path, device=device, max_context=256) as engine:
        for _ in range(2):
            reply = await engine.complete(turn(1, 71), max_tokens=1, **SEEDED)
            draft_logits.append(last_logits())
            await engine.complete(turn(2, 20), max_tokens=1)  # This overwrites the KV on the device.
    cold, resumed = draft_logits
    assert reply.finish.cached_tokens == 70
    assert np.array_equal(resumed, cold)


async def test_requests_that_arrive_together_read_their_prefix_once_and_get_what_they_get_alone(models):
    prompts = [turn(1, 150) + turn(seed, 9)[1:] + HEADER for seed in range(2, 6)]
    together = {}

    async def ask(number):
        together[number] = await engine.complete(prompts[number], max_tokens=3, **SEEDED)

    async with open_engine(models["qwen4exp"], prompt_cache=0) as engine:
        alone = [await engine.complete(prompt, max_tokens=3, **SEEDED) for prompt in prompts]
    async with open_engine(models["qwen4exp"]) as engine, trio.open_nursery() as nursery:
        for number in range(len(prompts)):
            nursery.start_soon(ask, number)
    assert [together[number].tokens for number in range(len(prompts))] == [reply.tokens for reply in alone]
    first, *others = sorted(reply.finish.cached_tokens for reply in together.values())
    assert first == 0 and min(others) >= 149


async def test_clients_that_share_a_prefix_get_what_they_get_alone_in_a_small_store(models):
    system = turn(1, 130)
    clients = range(5)
    settings = {"device": "cpu", "max_context": 512, "parallel": 3}

    async def chat(engine, client, replies):
        prompt = system
        for number in range(3):
            prompt = prompt + turn(seed=10 * client + number, length=10 + 7 * client) + HEADER
            reply = await engine.complete(prompt, max_tokens=20, **SEEDED)
            replies[client, number] = reply
            prompt += [token.id for token in reply.tokens]

    alone = {}
    async with open_engine(models["qwen4exp"], prompt_cache=0, **settings) as engine:
        for client in clients:
            await chat(engine, client, alone)
    together = {}
    async with (
        open_engine(models["qwen4exp"], conversation_cache_slots=3, prompt_cache=3, **settings) as engine,
        trio.open_nursery() as nursery,
    ):
        for client in clients:
            nursery.start_soon(chat, engine, client, together)

    for key, reply in alone.items():
        assert together[key].tokens == reply.tokens
    resumed = [reply for reply in together.values() if reply.finish.cached_tokens >= len(system)]
    assert len(resumed) >= 10
