"""Prompt passes, through the actors: the logits after them are transformers', however they are cut and shared."""

import numpy as np
import pytest
import trio

import strata
from strata.actors import prefill
from strata.actors.prefill import Prefiller
from strata.experts.costs import PcieSpeed, PoolSpeed
from strata.experts.staging import MissSplit
from strata.kernels.sizes import GIB
from strata.kernels.steps import Kind
from strata.planning import passes
from strata.planning.memory import VRAM_KINDS, bytes_of
from strata.planning.passes import PassPlanner
from strata.runtime.prefill import PackedArguments
from strata.scheduling.drafting import Drafting
from support import tiny_models
from support.devices import plan
from support.direct import errors
from support.engines import open_engine
from support.expected import DATA, EIGHT_BIT, SIXTEEN_BIT, each_architecture, oracle_of


async def check(path, oracle, tolerance, last_logits, lengths, **settings):
    """Returns the passes of the longest prompt."""
    settings = {"max_context": 256, "prefill": "auto", "mtp": "off", "spec": 0, "prompt_cache": 0, **settings}
    tokens, logits = oracle["tokens"].tolist(), []
    async with open_engine(path, **settings) as engine:
        for length in lengths:
            reply = await engine.complete(tokens[:length], max_tokens=1)
            logits.append(last_logits())
    overall, worst = errors(np.array(logits), oracle["logits"][np.array(lengths) - 1])
    assert overall < tolerance[0] and worst < tolerance[1]
    return reply.finish.prompt_passes


@each_architecture
@pytest.mark.parametrize("kv, tolerance", [("fp16", SIXTEEN_BIT), ("int8", EIGHT_BIT)], ids=["fp16", "int8"])
async def test_one_pass(models, architecture, cuda, kv, tolerance, last_logits):
    oracle = np.load(DATA / f"{architecture}.npz")
    summaries = await check(models[architecture], oracle, tolerance, last_logits, [2, 35, 80], device=cuda, kv=kv)
    assert summaries == ("79 rows (the whole prompt)",)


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
    oracle, pool_picks, real = np.load(DATA / "qwen4exp.npz"), [], PoolSpeed.after_prefill
    monkeypatch.setattr(prefill, "_FIRST_SPARE_S_PER_ROW", 0)

    def after_prefill(speed, rows, *rest):
        pool_picks.extend(rows)
        return real(speed, rows, *rest)

    monkeypatch.setattr(PoolSpeed, "after_prefill", after_prefill)
    summaries = await check(
        models["qwen4exp"], oracle, SIXTEEN_BIT, last_logits, [80], device=cuda, kv="fp16", **settings
    )
    assert says in summaries[0] and bool(pool_picks) == ("prefill_cpu_share" in settings)


async def test_with_the_least_vram_experts_come_in_waves(models, cuda, last_logits):
    settings = {"device": cuda, "kv": "fp16", "prefill_cpu_share": 0, "prompt_cache": 0}
    blueprint = plan(models["qwen4exp"], max_context=256, spec=0, **settings)
    program, planner = blueprint.program, PassPlanner(blueprint.program, blueprint.prefill, 256)
    least_bytes = blueprint.plan.driver_bytes + bytes_of(program, *VRAM_KINDS) + program.sequences_bytes
    oracle, vram = np.load(DATA / "qwen4exp.npz"), (least_bytes + planner.least_bytes + 256) / GIB
    assert await check(models["qwen4exp"], oracle, SIXTEEN_BIT, last_logits, [80], vram=vram, **settings)
    assert not await check(models["qwen4exp"], oracle, SIXTEEN_BIT, last_logits, [20], vram=vram - 1e-6, **settings)


async def test_a_pass_fills_the_draft_layer_s_kv(tmp_path, cuda, last_logits, monkeypatch):
    monkeypatch.setattr(Drafting, "add_drafts", lambda drafting, runs: [run._replace(drafts=1) for run in runs])
    oracle, draft = np.load(DATA / "qwen4exp.npz"), tiny_models.write_draft(tmp_path / "mtp-m.gguf")
    (path,) = tiny_models.write(tmp_path / "m.gguf", "qwen4exp")
    async with open_engine(path, device=cuda, kv="fp16", max_context=256, prefill="auto", mtp=draft) as engine:
        for length, chain in zip(oracle["drafted_after"], oracle["draft_chains"], strict=True):
            await engine.complete(oracle["tokens"][:length].tolist(), max_tokens=1, temperature=0)
            assert errors(last_logits()[None], chain[:1])[0] < SIXTEEN_BIT[0]


async def test_windows_run_between_a_pass_s_layers_and_a_cancelled_pass_leaves_nothing(
    models, cuda, last_logits, monkeypatch
):
    oracle, order, real = np.load(DATA / "qwen4exp.npz"), [], Prefiller.run_layer
    prompt, seeded = oracle["tokens"].tolist(), {"seed": 1, "max_tokens": 14, "ignore_eos": True, "logprobs": 1}

    async def run_layer(prefiller, job, reservation):
        order.append(job)
        return await real(prefiller, job, reservation)

    monkeypatch.setattr(Prefiller, "run_layer", run_layer)
    settings = {"device": cuda, "kv": "fp16", "max_context": 256, "prefill": "auto", "spec": 0, "expert_cache": 20}
    async with open_engine(models["qwen4exp"], **settings) as engine:
        alone = await engine.complete([5], **seeded)
        async with engine.stream_completion([5], **seeded) as events:
            tokens = [(await anext(events)).token]
            async with engine.stream_completion(prompt[::-1]):
                while not order:
                    await trio.sleep(0)
            greedy = await engine.complete(prompt, temperature=0, max_tokens=3)
            tokens += [event.token async for event in events if isinstance(event, strata.Text)]
    assert tuple(tokens) == alone.tokens and [token.id for token in greedy.tokens] == oracle["greedy"][:3].tolist()
    assert order.count(order[-1]) == 4, "the second pass has all its layers"
    assert order.count(order[0]) < 4


async def test_a_slow_drive_gives_the_n_gram_rows_in_several_turns(models, cuda, last_logits, monkeypatch):
    oracle, turns, real = np.load(DATA / "qwen4exp.npz"), [], Prefiller._add_ngrams

    async def ngrams(prefiller, current, *rest):
        await real(prefiller, current, *rest)
        turns.append(not current.pieces_without_ngrams)

    monkeypatch.setattr(prefill, "NGRAM_ROWS", 30)
    monkeypatch.setattr(prefill, "_NGRAM_TURN_S", 0)
    monkeypatch.setattr(Prefiller, "_add_ngrams", ngrams)
    await check(models["qwen4exp"], oracle, SIXTEEN_BIT, last_logits, [80], device=cuda, kv="fp16", expert_cache=10)
    assert turns == [False, False, True]


def test_arguments_that_were_moved_are_those_packed_for_that_size(models):
    blueprint = plan(models["qwen4exp"], device="emulator", max_context=256, spec=0)
    prompt, start = blueprint.prefill, 1 << 40
    arguments = PackedArguments(prompt, start, {})
    for rows, capacity in (700, 768), (1, 256), (8192, 8192):
        arguments.make_room(rows)
        addresses = {buffer: start + offset for buffer, offset in prompt.lay_out(capacity)[0].items()}
        for step in prompt.device_steps():
            assert bytes(arguments.of[step]) == bytes(step.pack(lambda buffer, own=addresses: own.get(buffer, 0)))


def test_a_batch_whose_end_was_seen_late_leaves_pcies_speed_as_it_is():
    before = PcieSpeed()
    seconds = 10**8 * before.seconds_per_byte
    after = before.after(10**8, copies=3, seconds=1.99 * seconds).after(10**8, copies=3, seconds=0.01 * seconds)
    assert after.copy_bytes_per_s == pytest.approx(before.copy_bytes_per_s, rel=0.03)


def test_the_pool_takes_the_experts_with_the_fewest_rows_until_both_sides_finish_together():
    split = MissSplit(PoolSpeed.guess(threads=10))
    rows = np.array([30, 1, 2, 1, 9, 1, 17, 3])
    assert rows[split.on_pool(rows, 10**6, backlog_s=0)].tolist() == [1, 1, 1]
    assert rows[split.on_pool(rows, 10**6, backlog_s=0.0001)].tolist() == [1, 2, 1, 1]
    split.gpu_took(5 * 10**6, 0.0006)
    assert rows[split.on_pool(rows, 10**6, backlog_s=0)].tolist() == [1, 2, 1, 1]
    split.pcie = split.pcie.after(10**9, copies=3000, seconds=1.0)
    assert rows[split.on_pool(rows, 10**6, backlog_s=0)].tolist() == [1, 2, 1, 9, 1, 3]


async def test_further_fixtures(further, cuda, last_logits):
    oracle = np.load(oracle_of(further))
    lengths = [len(oracle["tokens"]) * n // 3 for n in (1, 2, 3)]
    await check(
        further, oracle, SIXTEEN_BIT, last_logits, lengths, device=cuda, kv="fp16", expert_cache=8, prefill="50"
    )


async def test_kv_in_ram_changes_no_bit(tmp_path, cuda):
    tiny_models.write_draft(tmp_path / "mtp-m.gguf")
    (path,), replies, arenas = tiny_models.write(tmp_path / "m.gguf", "qwen4exp"), [], []
    prompt, settings = np.random.default_rng(0).integers(256, size=185).tolist(), {"max_context": 256, "prefill": "100"}
    for resident in (0, 64):
        async with open_engine(path, device=cuda, kv_resident=resident, **settings) as engine:
            replies.append((await engine.complete(prompt, seed=1, max_tokens=10, logprobs=2, ignore_eos=True)).tokens)
            arenas.append(
                len(engine.loaded_model.blueprint.program.sequence_ranges[Kind.KV])
                // engine.loaded_model.blueprint.program.page_bytes
            )
    assert replies[0] == replies[1] and arenas == [7, 1]
