"""Tests prefill passes through the actors: their logits are transformers', however they are cut and shared."""

import types

import numpy as np
import pytest
import trio

import strata
from strata.actors import prefill
from strata.actors.messages import Borrow, Traced
from strata.actors.passes import Prefiller
from strata.actors.placements import Placements
from strata.experts import usage
from strata.experts.costs import PcieSpeed, PoolSpeed
from strata.experts.staging import MissSplit
from strata.kernels import abi
from strata.kernels.ops.product import Product
from strata.kernels.sizes import GIB
from strata.kernels.steps import Kind
from strata.planning import passes
from strata.planning.memory import VRAM_KINDS, bytes_of
from strata.planning.passes import PassPlanner
from strata.runtime.prefill import PackedArguments
from support import tiny_models
from support.devices import plan
from support.direct import errors
from support.engines import open_engine
from support.expected import DATA, EIGHT_BIT, SIXTEEN_BIT, each_architecture, oracle_of

ORACLE = np.load(DATA / "qwen4exp.npz")


async def check(path, oracle, tolerance, last_logits, lengths, **settings):
    """Compares the logits after each length of the oracle's prompt. Returns the summaries of the last one's passes."""
    settings = {"max_context": 256, "prefill": "auto", "mtp": "off", "spec": 0, "prompt_cache": 0, **settings}
    logits = []
    async with open_engine(path, **settings) as engine:
        for length in lengths:
            reply = await engine.complete(oracle["tokens"][:length].tolist(), max_tokens=1)
            logits.append(last_logits())
    last_positions = np.array(lengths) - 1
    overall, worst = errors(np.array(logits), oracle["logits"][last_positions])
    overall_tolerance, worst_tolerance = tolerance
    assert overall < overall_tolerance
    assert worst < worst_tolerance
    return reply.finish.prompt_passes


async def check_hybrid(models, last_logits, length=80, **settings):
    """Is `check` for one prompt of the tiny hybrid model, with 16-bit KV."""
    return await check(models["qwen4exp"], ORACLE, SIXTEEN_BIT, last_logits, [length], kv="fp16", **settings)


@each_architecture
@pytest.mark.parametrize("kv, tolerance", [("fp16", SIXTEEN_BIT), ("int8", EIGHT_BIT)], ids=["fp16", "int8"])
async def test_one_pass(models, architecture, cuda, kv, tolerance, last_logits):
    oracle = np.load(DATA / f"{architecture}.npz")
    summaries = await check(models[architecture], oracle, tolerance, last_logits, [2, 35, 80], device=cuda, kv=kv)
    assert summaries == ("79 rows (the whole prompt)",)


@pytest.mark.slow
@pytest.mark.parametrize("in_int8", [pytest.param(False, marks=pytest.mark.exhaustive), True], ids=["fp16", "int8"])
async def test_quantised_weights_in_either_arithmetic(tmp_path, cuda, last_logits, monkeypatch, in_int8):
    monkeypatch.setattr("strata.program.prefill.multiplies_in_int8", lambda card: in_int8)
    (path,) = tiny_models.write(tmp_path / "m.gguf", "qwen4exp", kind="Q8_0")
    steps = plan(path, cuda, max_context=256, spec=0).stages[0].prefill.device_steps()
    assert any(isinstance(step, Product) and step.in_int8 for step in steps) == in_int8
    await check(path, ORACLE, EIGHT_BIT, last_logits, [35, 80], device=cuda, kv="fp16")


@pytest.mark.parametrize(
    "chunk_rows, settings, says",
    [
        (256, {"prefill": "7"}, "the most that --prefill allows"),
        (17, {"expert_cache": 10}, "79 rows in 5 chunks, by layer"),
        (256, {"prefill": "auto:40", "expert_cache": 10, "prefill_cpu_share": 0.5}, "40 rows"),
        (256, {"expert_cache": 0, "prefill_cpu_share": 1}, "79 rows"),
    ],
    ids=["short passes", "by layer", "half on the CPU", "all that the CPU takes"],
)
async def test_any_size_order_and_share(models, cuda, last_logits, monkeypatch, chunk_rows, settings, says):
    monkeypatch.setattr(passes, "MOST_CHUNK_ROWS", chunk_rows)
    monkeypatch.setattr(prefill, "_FIRST_SPARE_S_PER_ROW", 0)
    rows_on_pool = []  # of each expert that the pool has computed
    after_prefill = PoolSpeed.after_prefill

    def record_rows(speed, rows, expert_bytes, seconds):
        rows_on_pool.extend(rows)
        return after_prefill(speed, rows, expert_bytes, seconds)

    monkeypatch.setattr(PoolSpeed, "after_prefill", record_rows)
    summaries = await check_hybrid(models, last_logits, device=cuda, **settings)
    assert says in summaries[0]
    if "prefill_cpu_share" in settings:
        assert rows_on_pool
    else:
        assert not rows_on_pool


async def test_with_the_least_vram_experts_come_in_waves(models, cuda, last_logits):
    settings = {"device": cuda, "prefill_cpu_share": 0, "prompt_cache": 0}
    blueprint = plan(models["qwen4exp"], kv="fp16", max_context=256, spec=0, **settings)
    program = blueprint.program
    decoding_bytes = blueprint.plan.driver_bytes + bytes_of(program, *VRAM_KINDS) + program.sequences_bytes
    pass_bytes = PassPlanner(program, blueprint.stages[0].prefill, 256).least_bytes
    least_gib = (decoding_bytes + pass_bytes + 256) / GIB

    summaries = await check_hybrid(models, last_logits, vram=least_gib, **settings)
    assert summaries
    summaries = await check_hybrid(models, last_logits, length=20, vram=least_gib - 1e-6, **settings)
    assert not summaries, "with a kilobyte less, windows must read the prompt"


@pytest.mark.parametrize("architecture", ["qwen4exp", "qwen35moe"])
async def test_a_pass_fills_the_draft_layer_s_kv(tmp_path, architecture, cuda, last_logits, draft_in_every_window):
    path = tiny_models.write_with_draft_layer(tmp_path, architecture)
    oracle = np.load(DATA / f"{architecture}.npz")
    overall_tolerance, _ = SIXTEEN_BIT
    async with open_engine(path, device=cuda, kv="fp16", max_context=256, prefill="auto") as engine:
        for length, chain in zip(oracle["drafted_after"], oracle["draft_chains"], strict=True):
            reply = await engine.complete(oracle["tokens"][:length].tolist(), max_tokens=1, temperature=0)
            assert reply.finish.prompt_passes
            overall, _ = errors(last_logits()[None], chain[:1])
            assert overall < overall_tolerance


async def test_windows_run_between_a_pass_s_layers_and_a_cancelled_pass_leaves_nothing(
    models, cuda, last_logits, monkeypatch
):
    layers = 4
    jobs = []  # one entry for each layer that a pass has run
    run_layer = Prefiller.run_layer

    async def record_and_run_layer(prefiller, job, reservation):
        completed = await run_layer(prefiller, job, reservation)
        if not prefiller.awaits_drive:
            jobs.append(job)
        return completed

    monkeypatch.setattr(Prefiller, "run_layer", record_and_run_layer)
    prompt = ORACLE["tokens"].tolist()
    seeded = {"seed": 1, "max_tokens": 14, "ignore_eos": True, "logprobs": 1}
    settings = {"device": cuda, "kv": "fp16", "max_context": 256, "prefill": "auto", "spec": 0, "expert_cache": 20}
    async with open_engine(models["qwen4exp"], **settings) as engine:
        alone = await engine.complete([5], **seeded)
        async with engine.stream_completion([5], **seeded) as events:
            streamed = [(await anext(events)).token]
            async with engine.stream_completion(prompt[::-1]):  # This is cancelled as soon as its pass has begun.
                while not jobs:
                    await trio.sleep(0)
            greedy = await engine.complete(prompt, temperature=0, max_tokens=3)
            streamed += [event.token async for event in events if isinstance(event, strata.Text)]

    assert tuple(streamed) == alone.tokens
    assert [token.id for token in greedy.tokens] == ORACLE["greedy"][:3].tolist()
    cancelled_job, *_, finished_job = jobs
    assert jobs.count(cancelled_job) < layers
    assert jobs.count(finished_job) == layers


async def test_short_layers_share_a_turn(models, cuda, last_logits, monkeypatch):
    turns = 0
    run_layer = Prefiller.run_layer

    async def count_turn(prefiller, *arguments):
        nonlocal turns
        completed = await run_layer(prefiller, *arguments)
        if not prefiller.awaits_drive:
            turns += 1
        return completed

    monkeypatch.setattr(Prefiller, "run_layer", count_turn)
    monkeypatch.setattr("strata.actors.passes._TURN_S", 1000)
    settings = {"device": cuda, "kv": "fp16", "max_context": 256, "prefill": "auto", "spec": 0, "expert_cache": 20}
    async with open_engine(models["qwen4exp"], **settings) as engine:
        reply = await engine.complete(ORACLE["tokens"].tolist(), max_tokens=1)
        assert errors(last_logits()[None], ORACLE["logits"][79:80])[0] < SIXTEEN_BIT[0]
    assert len(reply.finish.prompt_passes) == 1
    assert turns == 1


@pytest.mark.usefixtures("last_logits")  # That fixture has even a short prompt read by a pass.
async def test_a_pass_stages_early_what_earlier_prompts_have_picked(models, cuda, monkeypatch):
    monkeypatch.setattr(prefill, "_FIRST_SPARE_S_PER_ROW", 1)
    staged_early = []  # for each layer, the picks of the experts that were staged before its routing was known
    divide_misses = prefill.StagePrefiller._divide_misses

    async def note_staged(prefiller, current, staging, *arguments):
        misses = await divide_misses(prefiller, current, staging, *arguments)
        staged_early.extend(misses.rows[staging.places >= abi.AT_VRAM])
        return misses

    monkeypatch.setattr(prefill.StagePrefiller, "_divide_misses", note_staged)
    monkeypatch.setattr(usage, "HORIZON_ROWS", 1)  # A tiny prompt then outweighs what windows have seen.
    monkeypatch.setattr(usage.Usage, "expected", lambda usage: np.zeros_like(usage.scores))
    settings = {"device": cuda, "max_context": 256, "prefill": "auto", "spec": 0, "prompt_cache": 0, "expert_cache": 0}
    async with open_engine(models["qwen4exp"], **settings) as engine:
        await engine.complete(ORACLE["tokens"].tolist(), max_tokens=1)
        assert not staged_early
        await engine.complete(ORACLE["tokens"].tolist(), max_tokens=1)
    assert staged_early
    assert min(staged_early) > 0


def test_what_passes_have_picked_fades():
    picks = usage.PassUsage(experts=2)
    by_windows = np.zeros(2, np.float32)
    picks.count(np.array([8192, 0]), rows=8192)
    assert picks.expected(by_windows) == pytest.approx([8 / 9, 0])
    picks.count(np.array([0, 8192]), rows=8192)
    first, second = picks.expected(by_windows)
    assert second > 5 * first > 0


async def test_a_pass_borrows_before_the_last_window_s_trace_can_refill_that_room(models):
    blueprint = plan(models["qwen4exp"], device="emulator", max_context=256, spec=0)
    to_router, router_inbox = trio.open_memory_channel(10)
    to_verifier, from_router = trio.open_memory_channel(10)
    placements = Placements(types.SimpleNamespace(router=to_router, placements=from_router), blueprint)
    placements.window_ended(None)
    with to_verifier, trio.move_on_after(0.05):
        await placements.borrow(blueprint.program.limits.reservation((), ()), {0: range(1 << 20, 2 << 20)})
    assert [type(router_inbox.receive_nowait()) for _ in range(2)] == [Borrow, Traced]


def test_a_short_pass_borrows_less_staging_than_a_layer_lacks(models):
    blueprint = plan(models["qwen4exp"], device="emulator", max_context=256, spec=0)
    program = blueprint.program
    planner = PassPlanner(program, blueprint.stages[0].prefill, most_rows=4096)
    nothing_cached = np.full(program.shape.all_experts, abi.AT_LOCKED, np.uint32)

    def staged_share(*chunks):
        staging = planner.plan_chunks(chunks, "", nothing_cached, arena_bytes=GIB).staging
        return len(staging) / (program.shape.experts * max(layer.slot_bytes for layer in program.layers))

    assert 0.6 < staged_share(600) < 0.8
    assert staged_share(2000) == staged_share(300, 300) == 1


def test_arguments_that_were_moved_are_those_packed_for_that_size(models):
    program = plan(models["qwen4exp"], device="emulator", max_context=256, spec=0).stages[0].prefill
    working_memory = 1 << 40
    arguments = PackedArguments(program, working_memory, on_device={})

    def check_room_for(rows, capacity):
        arguments.make_room(rows, carried_at=0)
        offsets, _ = program.lay_out(capacity)
        addresses = {buffer: working_memory + offset for buffer, offset in offsets.items()}
        for step in program.device_steps():
            packed_anew = step.pack(lambda buffer: addresses.get(buffer, 0))
            assert bytes(arguments.of[step]) == bytes(packed_anew)

    check_room_for(rows=700, capacity=768)
    check_room_for(rows=1, capacity=256)
    check_room_for(rows=8192, capacity=8192)


def test_a_batch_whose_end_was_seen_late_leaves_pcies_speed_as_it_is():
    """The time that one batch seems to take longer is missing from the next."""
    batch_bytes = 10**8
    before = PcieSpeed()
    true_s = batch_bytes * before.seconds_per_byte
    after_late_batch = before.after(batch_bytes, copies=3, seconds=1.99 * true_s)
    after_both = after_late_batch.after(batch_bytes, copies=3, seconds=0.01 * true_s)
    assert after_both.copy_bytes_per_s == pytest.approx(before.copy_bytes_per_s, rel=0.03)


def test_the_pool_takes_the_experts_with_the_fewest_rows_until_both_sides_finish_together():
    split = MissSplit(PoolSpeed.guess(threads=10))
    expert_bytes = 10**6
    rows_by_expert = np.array([30, 1, 2, 1, 9, 1, 17, 3])

    def rows_on_pool(backlog_s=0):
        return rows_by_expert[split.on_pool(rows_by_expert, expert_bytes, backlog_s)].tolist()

    assert rows_on_pool() == [1, 1, 1]
    # The pool takes more if PCIe is busy, if the GPU ends well after its fetches, or if PCIe is slow.
    assert rows_on_pool(backlog_s=0.0001) == [1, 2, 1, 1]
    split.gpu_took(fetched_bytes=5 * expert_bytes, seconds=0.0006)
    assert rows_on_pool() == [1, 2, 1, 1]
    split.pcie = split.pcie.after(size_bytes=10**9, copies=3000, seconds=1.0)
    assert rows_on_pool() == [1, 2, 1, 9, 1, 3]


async def test_further_fixtures(further, cuda, last_logits):
    oracle = np.load(oracle_of(further))
    lengths = [len(oracle["tokens"]) * thirds // 3 for thirds in (1, 2, 3)]
    settings = {"device": cuda, "kv": "fp16", "expert_cache": 8, "prefill": "50"}
    await check(further, oracle, SIXTEEN_BIT, last_logits, lengths, **settings)


@pytest.mark.slow
async def test_kv_in_ram_changes_no_bit(tmp_path, cuda):
    tiny_models.write_draft(tmp_path / "mtp-m.gguf")
    (path,) = tiny_models.write(tmp_path / "m.gguf", "qwen4exp")
    prompt = np.random.default_rng(0).integers(256, size=185).tolist()

    async def reply_tokens(kv_resident, pages_in_vram):
        async with open_engine(path, device=cuda, kv_resident=kv_resident, max_context=256, prefill="100") as engine:
            program = engine.blueprint.program
            assert len(program.sequence_ranges[Kind.KV]) // program.page_bytes == pages_in_vram
            reply = await engine.complete(prompt, seed=1, max_tokens=10, logprobs=2, ignore_eos=True)
        return reply.tokens

    all_in_vram = await reply_tokens(kv_resident=0, pages_in_vram=7)
    mostly_in_ram = await reply_tokens(kv_resident=64, pages_in_vram=1)
    assert mostly_in_ram == all_in_vram


def test_copies_from_unlocked_ram_do_not_lower_the_speed_of_fetches():
    def after_unlocked_copies(pcie):
        return pcie.after(10**10, copies=3, seconds=1.0, are_locked=False)

    measured = PcieSpeed().after(10**10, copies=3, seconds=0.25)
    assert after_unlocked_copies(measured).copy_bytes_per_s < 0.5 * measured.copy_bytes_per_s
    assert after_unlocked_copies(measured).fetch_bytes_per_s == pytest.approx(40e9, rel=0.01)
    assert after_unlocked_copies(PcieSpeed()).fetch_bytes_per_s == PcieSpeed().fetch_bytes_per_s
