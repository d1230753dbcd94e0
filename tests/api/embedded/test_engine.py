"""Tests the embedded API, through all the actors."""

import numpy as np
import pytest
import trio

import strata
from strata.experts.cache import ExpertCache
from strata.kernels import abi
from strata.kernels.sizes import GIB
from strata.planning.memory import VRAM_KINDS, bytes_of
from strata.program import program
from support import tiny_models
from support.devices import opener_of, plan
from support.engines import open_engine
from support.expected import DATA, HELLO, SEEDED


def ids(reply):
    return [token.id for token in reply.tokens]


async def test_a_greedy_reply_is_transformers(models):
    oracle = np.load(DATA / "qwen4exp.npz")
    async with strata.open_engine(models["qwen4exp"], device="cpu") as engine:
        reply = await engine.complete(oracle["tokens"].tolist(), temperature=0, max_tokens=8)
    assert ids(reply) == oracle["greedy"].tolist()
    assert reply.finish.reason == "length"
    assert reply.finish.prompt_tokens == 80
    assert reply.finish.reply_tokens == 8


async def test_swaps_and_the_split_change_no_reply(models, cuda, monkeypatch):
    batches_of_swaps = []
    swapped = ExpertCache.swapped

    def record_swaps(cache, swaps):
        batches_of_swaps.append(swaps)
        swapped(cache, swaps)

    monkeypatch.setattr(ExpertCache, "swapped", record_swaps)
    all_in_vram = {}
    misses_on_the_cpu = {"expert_cache": 10, "pcie_frac": 0}
    misses_fetched = {"expert_cache": 14, "pcie_frac": 1}
    replies = []
    picks_by_route = []
    for settings in (all_in_vram, misses_on_the_cpu, misses_fetched):
        async with open_engine(models["granitemoe"], device=cuda, **settings) as engine:
            replies.append(await engine.complete([5, 6, 7], max_tokens=40, logprobs=3, **SEEDED))
            picks_by_route.append((await engine.statistics()).router.picks)

    assert replies[0].tokens == replies[1].tokens == replies[2].tokens
    assert len(batches_of_swaps) > 3, "nothing was swapped after the three first fills"
    picks = np.sum(picks_by_route, axis=0)
    assert 0.4 < picks[abi.BY_HIT] / picks.sum() < 0.95


async def four_replies_together_and_one_after(model, **settings):
    """Returns the tokens of each reply, by the length of its prompt."""
    replies = {}

    async def ask(length):
        reply = await engine.complete([7] * length, max_tokens=8, logprobs=2, **SEEDED)
        replies[length] = reply.tokens

    async with open_engine(model, **settings) as engine:
        async with trio.open_nursery() as nursery:
            for length in (3, 60, 9, 5):
                nursery.start_soon(ask, length)
        await ask(2)
    return replies


async def test_sequences_borrow_from_the_expert_cache_and_give_back(models, cuda, monkeypatch):
    monkeypatch.setattr(program, "_PAGES_AT_ONCE", 1)
    model = models["qwen4exp"]
    settings = {"device": cuda, "max_context": 256, "spec": 0, "prefill": "0"}
    blueprint = plan(model, **settings)
    fixed_bytes = blueprint.plan.driver_bytes + bytes_of(blueprint.program, *VRAM_KINDS)
    least_bytes = fixed_bytes + blueprint.program.sequences_bytes
    expected = await four_replies_together_and_one_after(model, **settings)

    experts_in_vram = []  # at each placement
    publish = ExpertCache.publish

    def count_and_publish(cache, pcie_share):
        experts_in_vram.append((cache.table >= abi.AT_VRAM).sum())
        return publish(cache, pcie_share)

    monkeypatch.setattr(ExpertCache, "publish", count_and_publish)
    assert await four_replies_together_and_one_after(model, vram=(least_bytes + 4096) / GIB, **settings) == expected
    assert min(experts_in_vram) < experts_in_vram[0] / 2 < experts_in_vram[-1]


@pytest.mark.parametrize("refused", ["the file", "everything"])
async def test_refused_page_locks_change_no_reply(models, cuda, refused):
    def open_refusing():
        device = opener_of(cuda)()
        lock = device.lock

        def lock_or_refuse(address, size_bytes, *, read_only):
            is_the_file = read_only
            if is_the_file or refused == "everything":
                return None
            return lock(address, size_bytes, read_only=read_only)

        device.lock = lock_or_refuse
        return device

    async def reply(device):
        async with open_engine(models["granitemoe"], device, expert_cache=8, pcie_frac=1) as engine:
            return (await engine.complete([5, 6, 7], max_tokens=8, **SEEDED)).tokens

    assert await reply(open_refusing) == await reply(cuda)


async def test_clients_together_get_what_they_get_alone_even_when_pages_run_out(models):
    prompts = [list(range(first, 3 * first + 5)) for first in range(0, 30, 5)]
    alone = {}
    together = {}

    async def ask(index, replies):
        reply = await engine.complete(prompts[index], max_tokens=120, **SEEDED)
        replies[index] = reply.tokens

    async with strata.open_engine(models["qwen4exp"], device="cpu", max_context=192, parallel=3) as engine:
        for index in range(len(prompts)):
            await ask(index, alone)
        async with trio.open_nursery() as nursery:
            for index in range(len(prompts)):
                nursery.start_soon(ask, index, together)
    assert together == alone


async def test_the_default_is_the_models_own_sampling_and_never_greedy(tmp_path, models):
    async def count_distinct_replies(model):
        async with strata.open_engine(model, device="cpu") as engine:
            replies = [await engine.chat(HELLO, max_tokens=40, ignore_eos=True, seed=seed) for seed in range(4)]
        return len({tuple(ids(reply)) for reply in replies})

    (with_top_k_1,) = tiny_models.write(tmp_path / "m.gguf", "granitemoe", metadata={"general.sampling.top_k": 1})
    assert await count_distinct_replies(models["granitemoe"]) > 1
    assert await count_distinct_replies(with_top_k_1) == 1


async def test_the_context_bounds_prompt_and_reply(models):
    async with strata.open_engine(models["granitemoe"], device="cpu", max_context=70) as engine:
        reply = await engine.complete([1] * 60, max_tokens=32000, ignore_eos=True)
        assert len(reply.tokens) == 10
        assert reply.finish.reason == "length"
        with pytest.raises(strata.ContextOverflowError, match="prompt is too long: 70 tokens > 69 maximum"):
            await engine.complete([1] * 70)


async def test_the_callers_own_error_passes_through_and_the_engine_is_closed(models):
    with pytest.raises(KeyError):
        async with strata.open_engine(models["granitemoe"], device="cpu") as engine:
            raise KeyError
    with pytest.raises(strata.EngineError, match="stopped"):
        await engine.chat(HELLO)


async def test_decode_timing_reports_each_stage(models, caplog):
    caplog.set_level("INFO")
    async with open_engine(models["granitemoe"], device="emulator", decode_timing=True, spec=0) as engine:
        await engine.complete([1], max_tokens=66, ignore_eos=True)
    assert "64 windows of 1 rows" in caplog.text
    assert "100.0% hit" in caplog.text
    assert "output projection" in caplog.text


def test_the_public_names_exist():
    assert all(getattr(strata, name) for name in strata.__all__)


async def test_an_unknown_setting_is_refused():
    with pytest.raises(strata.SetupError, match="vramm is no setting"):
        async with strata.open_engine("x.gguf", vramm=3):
            pass
