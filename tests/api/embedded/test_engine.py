"""The embedded API, through all the actors."""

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
    assert (reply.finish.reason, reply.finish.prompt_tokens, reply.finish.reply_tokens) == ("length", 80, 8)


async def test_swaps_and_the_split_change_no_reply(models, cuda, monkeypatch):
    swapped, hits, replies = [], [], []
    monkeypatch.setattr(
        ExpertCache,
        "swapped",
        lambda cache, swaps, real=ExpertCache.swapped: (swapped.append(swaps), real(cache, swaps)),
    )
    monkeypatch.setattr(
        ExpertCache,
        "observe",
        lambda cache, trace, *rest, real=ExpertCache.observe: (
            hits.append(trace.picks["route"] == abi.BY_HIT),
            real(cache, trace, *rest),
        )[1],
    )
    for settings in [{}, {"expert_cache": 10, "pcie_frac": 0}, {"expert_cache": 14, "pcie_frac": 1}]:
        async with open_engine(models["granitemoe"], device=cuda, **settings) as engine:
            replies.append(await engine.complete([5, 6, 7], max_tokens=40, logprobs=3, **SEEDED))
    assert replies[0].tokens == replies[1].tokens == replies[2].tokens
    assert len(swapped) > 3, "more than the three first fills"
    assert 0.4 < np.concatenate(hits).mean() < 0.95


async def test_sequences_borrow_from_the_expert_cache_and_give_back(models, cuda, monkeypatch):
    monkeypatch.setattr(program, "_PAGES_AT_ONCE", 1)
    settings, resident = {"device": cuda, "max_context": 256, "spec": 0, "prefill": "0"}, []
    blueprint = plan(models["qwen4exp"], **settings)
    least_bytes = blueprint.plan.driver_bytes + bytes_of(blueprint.program, *VRAM_KINDS)
    least_bytes += blueprint.program.sequences_bytes

    def publish(cache, share, real=ExpertCache.publish):
        resident.append((cache.table >= abi.AT_VRAM).sum())
        return real(cache, share)

    async def replies(**more):
        found = {}

        async def ask(length):
            found[length] = (await engine.complete([7] * length, max_tokens=8, logprobs=2, **SEEDED)).tokens

        async with open_engine(models["qwen4exp"], **settings, **more) as engine:
            async with trio.open_nursery() as nursery:
                for length in (3, 60, 9, 5):
                    nursery.start_soon(ask, length)
            await ask(2)
        return found

    expected = await replies()
    monkeypatch.setattr(ExpertCache, "publish", publish)
    assert await replies(vram=(least_bytes + 4096) / GIB) == expected
    assert min(resident) < resident[0] / 2 < resident[-1]


@pytest.mark.parametrize("refused", ["the file", "everything"])
async def test_refused_page_locks_change_no_reply(models, cuda, refused):
    def open_refusing():
        device = opener_of(cuda)()
        lock = device.lock

        def lock_or_refuse(address, size_bytes, *, read_only):
            return None if read_only or refused == "everything" else lock(address, size_bytes, read_only=read_only)

        device.lock = lock_or_refuse
        return device

    async def reply(device):
        async with open_engine(models["granitemoe"], device, expert_cache=8, pcie_frac=1) as engine:
            return (await engine.complete([5, 6, 7], max_tokens=8, **SEEDED)).tokens

    assert await reply(open_refusing) == await reply(cuda)


async def test_clients_together_get_what_they_get_alone_even_when_pages_run_out(models):
    prompts, together = [list(range(n, 3 * n + 5)) for n in range(0, 30, 5)], {}

    async def ask(n):
        together[n] = (await engine.complete(prompts[n], max_tokens=120, **SEEDED)).tokens

    async with strata.open_engine(models["qwen4exp"], device="cpu", max_context=192, parallel=3) as engine:
        alone = {
            n: (await engine.complete(prompt, max_tokens=120, **SEEDED)).tokens for n, prompt in enumerate(prompts)
        }
        async with trio.open_nursery() as nursery:
            for n in alone:
                nursery.start_soon(ask, n)
    assert together == alone


async def test_the_default_is_the_models_own_sampling_and_never_greedy(tmp_path, models):
    (top_one,) = tiny_models.write(tmp_path / "m.gguf", "granitemoe", metadata={"general.sampling.top_k": 1})
    for path, varies in [(models["granitemoe"], True), (top_one, False)]:
        async with strata.open_engine(path, device="cpu") as engine:
            replies = {tuple(ids(await engine.chat(HELLO, max_tokens=40, ignore_eos=True, seed=n))) for n in range(4)}
        assert (len(replies) > 1) == varies


async def test_the_context_bounds_prompt_and_reply(models):
    async with strata.open_engine(models["granitemoe"], device="cpu", max_context=70) as engine:
        reply = await engine.complete([1] * 60, max_tokens=32000, ignore_eos=True)
        assert (len(reply.tokens), reply.finish.reason) == (10, "length")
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
    assert "64 windows of 1 rows" in caplog.text and "100.0% hit" in caplog.text and "combine" in caplog.text


async def test_the_public_names_exist():
    assert all(getattr(strata, name) for name in strata.__all__)
    with pytest.raises(strata.SetupError, match="vramm is no setting"):
        async with strata.open_engine("x.gguf", vramm=3):
            pass
