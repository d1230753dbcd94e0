"""A prompt gives the same bits whatever the caches hold, whoever computes its experts, and whatever else is running."""

import numpy as np
import pytest
import trio

from strata.actors import prefill
from strata.actors.passes import Prefiller
from strata.experts.costs import PoolSpeed
from strata.kernels import abi
from strata.planning import passes
from support import tiny_models
from support.devices import plan
from support.engines import open_engine
from support.expected import SEEDED

SETTINGS = {"max_context": 1024, "spec": 0}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its weights are quantised, so the two kinds of arithmetic for experts differ widely."""
    return tiny_models.write(tmp_path_factory.mktemp("q8") / "m.gguf", "qwen4exp", kind="Q8_0")[0]


def random_prompt(length):
    return np.random.default_rng(length).integers(256, size=length).tolist()


async def reply_to(engine, prompt):
    """Returns the tokens, each with its log-probability."""
    return (await engine.complete(prompt, max_tokens=2, **SEEDED)).tokens


@pytest.mark.slow
async def test_where_the_experts_are_changes_no_bit(model, cuda, monkeypatch):
    monkeypatch.setattr(passes, "MOST_CHUNK_ROWS", 64)  # Then some experts have few picks, and others many.
    monkeypatch.setattr(prefill, "_LEAST_EXPECTED_PICKS", np.inf)
    pool_rows = []
    after_prefill = PoolSpeed.after_prefill

    def note_rows(speed, rows, *rest):
        pool_rows.extend(rows)
        return after_prefill(speed, rows, *rest)

    monkeypatch.setattr(PoolSpeed, "after_prefill", note_rows)
    replies = set()
    for placement in ({}, {"expert_cache": 0, "prefill_cpu_share": 1}, {"expert_cache": 10, "prefill_cpu_share": 0}):
        async with open_engine(model, cuda, prefill="64", prompt_cache=0, **SETTINGS, **placement) as engine:
            replies.add(await reply_to(engine, random_prompt(210)))
    assert len(replies) == 1
    assert max(pool_rows) > 4, "the pool had more picks of an expert than the GPU takes at once"


def test_the_size_of_a_pass_does_not_depend_on_what_is_cached(tmp_path):
    (path,) = tiny_models.write(tmp_path / "m.gguf", "qwen4exp", metadata={"qwen4exp.context_length": 1 << 15})
    blueprint = plan(path, "emulator", max_context=1 << 15, spec=0)
    planner = passes.PassPlanner(blueprint.program, blueprint.stages[0].prefill, most_rows=1 << 15)
    experts = blueprint.program.shape.layers * blueprint.program.shape.experts
    nothing_cached = np.full(experts, abi.AT_LOCKED, np.uint32)
    all_cached = np.full(experts, abi.AT_VRAM + (1 << 30), np.uint32)
    start = blueprint.program.sequences_bytes
    sizes = set()
    for arena_bytes in np.geomspace(start + planner.least_bytes, start + 2 * planner.most_bytes, 300, dtype=int):
        one, other = (planner.plan(20_000, table, arena_bytes) for table in (nothing_cached, all_cached))
        assert (one.rows, one.chunk_rows) == (other.rows, other.chunk_rows)
        sizes.add(one.rows)
    assert len(sizes) > 2


@pytest.mark.parametrize("unread", [8_192, 12_200, 20_001, 32_767])
def test_the_chunks_are_the_same_however_many_a_pass_takes(tmp_path, unread):
    (path,) = tiny_models.write(tmp_path / "m.gguf", "qwen4exp", metadata={"qwen4exp.context_length": 1 << 15})
    blueprint = plan(path, "emulator", max_context=1 << 15, spec=0)
    planner = passes.PassPlanner(blueprint.program, blueprint.stages[0].prefill, most_rows=1 << 15)
    table = np.zeros(blueprint.program.shape.all_experts, np.uint32)

    def all_chunks(arena_bytes, most_at_once):
        chunks = []
        while sum(chunks) < unread:
            one_pass = planner.plan(unread - sum(chunks), table, arena_bytes)
            assert one_pass.staging.start < one_pass.staging.stop <= arena_bytes
            chunks += one_pass.chunks[:most_at_once]
        return chunks

    for borrowed_bytes in np.linspace(planner.least_bytes, planner.most_bytes, 12, dtype=int):
        arena_bytes = blueprint.program.sequences_bytes + borrowed_bytes
        assert all_chunks(arena_bytes, most_at_once=1) == all_chunks(arena_bytes, most_at_once=None)


@pytest.mark.slow
async def test_a_prefix_cache_without_room_changes_no_bit(model, cuda):
    replies = set()
    for room_mib in (0, 64):
        async with open_engine(model, cuda, conversation_cache_mib=room_mib, **SETTINGS) as engine:
            chat = [{"role": "system", "content": "x" * 70}, {"role": "user", "content": "y" * 80}]
            reply = await engine.chat(chat, max_tokens=2, **SEEDED)
            assert reply.finish.prompt_passes
            replies.add(reply.tokens)
    assert len(replies) == 1


@pytest.mark.slow
async def test_a_short_pass_interrupts_a_long_one_and_neither_changes(model, cuda, monkeypatch):
    long_prompt = random_prompt(610)
    short_prompt = random_prompt(150)
    layers = []  # the job of each layer that has run
    may_go_on = trio.Event()
    run_layer = Prefiller.run_layer

    async def note_layer(prefiller, job, reservation):
        layers.append(job)
        await may_go_on.wait()
        return await run_layer(prefiller, job, reservation)

    async with open_engine(model, cuda, prompt_cache=0, expert_cache=10, **SETTINGS) as engine:
        long_alone = await reply_to(engine, long_prompt)
        short_alone = await reply_to(engine, short_prompt)
        monkeypatch.setattr(Prefiller, "run_layer", note_layer)
        async with engine.stream_completion(long_prompt, max_tokens=2, **SEEDED) as events:
            while not layers:
                await trio.sleep(0.01)
            async with engine.stream_completion(short_prompt, max_tokens=2, **SEEDED) as short_events:
                may_go_on.set()
                *short_texts, _finish = [event async for event in short_events]
            *long_texts, _finish = [event async for event in events]
    assert tuple(text.token for text in short_texts) == short_alone
    assert tuple(text.token for text in long_texts) == long_alone
    assert any(job.interrupts for job in layers)
    assert layers[0] is layers[-1]


@pytest.mark.slow
@pytest.mark.parametrize("length", [600, 4096])
async def test_a_seeded_request_has_one_reply_alone_and_beside_other_clients(tmp_path, cuda, length):
    metadata = {"qwen4exp.context_length": 8192}
    (path,) = tiny_models.write(tmp_path / "m.gguf", "qwen4exp", kind="Q8_0", metadata=metadata)
    settings = {"max_context": 8192, "spec": 0, "prompt_cache": 0}
    async with open_engine(path, cuda, **settings) as engine:
        alone = await reply_to(engine, random_prompt(length))

    async def keep_asking(engine, other_length):
        while True:
            await engine.complete(random_prompt(other_length), max_tokens=8, ignore_eos=True)

    async with open_engine(path, cuda, expert_cache=10, **settings) as engine, trio.open_nursery() as others:
        others.start_soon(keep_asking, engine, 5)
        others.start_soon(reply_to, engine, random_prompt(150))
        beside_others = await reply_to(engine, random_prompt(length))
        others.cancel_scope.cancel()
    assert beside_others == alone
