"""Unloading and loading again: what is freed, what is kept, and what becomes of the requests meanwhile."""

import asyncio
import gc
import shutil
import sys
import threading
from pathlib import Path

import attrs
import httpx
import numpy as np
import pytest
import trio

import strata
from strata.kernels.devices.base import CardInUseError
from strata.kernels.sizes import MIB
from strata.kernels.system import PAGE_BYTES
from strata.planning.memory import _context_bytes, vram_bytes
from support import scripted
from support.emulator import EmulatedDevice
from support.engines import open_engine

SEEDED = {"seed": 1, "temperature": 1, "ignore_eos": True, "logprobs": 3}
SMALL = {"max_context": 256, "spec": 0, "prefill": "0", "pool_workers": 1}
PROMPT = np.random.default_rng(0).integers(256, size=66).tolist()


def client_of(engine):
    return httpx.AsyncClient(transport=httpx.ASGITransport(strata.make_app(engine)), base_url="http://localhost")


async def until(condition):
    with trio.fail_after(20):
        while not condition():
            await trio.sleep(0.005)


class Cards:
    """Opens emulated cards, and knows those that are open. Loading waits for `may_load`."""

    def __init__(self):
        self.open = set()
        self.may_load = threading.Event()
        self.may_load.set()
        self.free_bytes = None
        self.refuses = False

    def __call__(self):
        cards = self

        class Watched(EmulatedDevice):
            def vram(self):
                vram = super().vram()
                return vram._replace(free_bytes=cards.free_bytes, total_bytes=0) if cards.free_bytes else vram

            def allocate(self, size_bytes):
                cards.may_load.wait(20)
                if cards.refuses:
                    raise CardInUseError("CUDA_ERROR_OUT_OF_MEMORY")
                return super().allocate(size_bytes)

            def close(self):
                super().close()
                cards.open.discard(self)

        device = Watched()
        self.open.add(device)
        return device


@pytest.mark.slow_on_emulator
async def test_a_conversation_survives_an_unload_bit_for_bit(models, device):
    async def converse(engine, between):
        first = await engine.complete(PROMPT, max_tokens=3, **SEEDED)
        await between()
        return await engine.complete([*PROMPT, *(token.id for token in first.tokens), 7], max_tokens=3, **SEEDED)

    async with open_engine(models["qwen4exp"], device, **SMALL) as engine:
        expected = await converse(engine, engine.load)
    async with open_engine(models["qwen4exp"], device, **SMALL) as engine:
        reply = await converse(engine, engine.unload)
        assert (await engine.statistics()).loads == 2
    assert reply.tokens == expected.tokens
    assert reply.finish.cached_tokens == expected.finish.cached_tokens == 68


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.slow
async def test_the_ram_of_unused_frames_is_given_back(models):
    def resident_mib():
        return int(Path("/proc/self/statm").read_text().split()[1]) * PAGE_BYTES / MIB

    room = {"conversation_cache_mib": 128, "conversation_cache_slots": 1024}
    async with open_engine(models["qwen4exp"], "emulator", **room, **SMALL) as engine:
        loaded_mib = resident_mib()
        await engine.unload()
        assert resident_mib() < loaded_mib - 100


async def test_the_card_is_closed_and_the_next_request_waits_with_its_stream_open(models):
    cards = Cards()
    async with open_engine(models["granitemoe"], cards, **SMALL) as engine:
        http = client_of(engine)
        unloading = await http.post("/models/unload", json={"model": engine.name})
        assert unloading.json() == {"success": True, "state": "unloaded"}
        assert not cards.open
        assert (await http.get("/health")).json() == {"status": "ok", "state": "unloaded"}
        assert (await http.get("/v1/models")).json()["data"][0]["status"] == {"value": "unloaded"}
        assert 'strata_model_state{state="unloaded"} 1.0' in (await http.get("/metrics")).text
        assert (await http.post("/tokenize", json={"content": "a"})).is_success
        assert not cards.open, "only a request that generates wakes the model"

        cards.may_load.clear()
        async with engine.stream_completion([1], max_tokens=1) as events:
            stats = (await http.get("/stats")).json()
            assert (stats["state"], stats["waiting"]) == ("loading", 1)
            assert (await http.get("/health")).status_code == 200
            cards.may_load.set()
            assert [event async for event in events][-1].reply_tokens == 1
        assert engine.state == "loaded" and len(cards.open) == 1
    assert not cards.open


async def test_a_running_request_ends_first_and_a_later_one_waits_for_the_next_load(tmp_path):
    order = []

    async def unload():
        await engine.unload()
        order.append("unloaded")

    async def ask():
        await engine.complete([2], max_tokens=1)
        order.append("answered")

    async with open_engine(scripted.write_model(tmp_path), pool_workers=1) as engine, trio.open_nursery() as nursery:
        async with engine.stream_completion([1], ignore_eos=True) as endless:
            nursery.start_soon(unload)
            await until(lambda: engine.state == "unloading")
            nursery.start_soon(ask)
            for _ in range(50):
                assert isinstance(await anext(endless), strata.Text)
            assert not order
        await until(lambda: len(order) == 2)
        assert order == ["unloaded", "answered"]
        assert (await engine.statistics()).loads == 2


async def test_a_lazy_engine_holds_no_card_and_an_idle_one_lets_it_go(models):
    cards = Cards()
    async with open_engine(models["granitemoe"], cards, lazy_load=True, idle_unload_s=0.05, **SMALL) as engine:
        assert (engine.state, cards.open) == ("unloaded", set())
        await engine.unload()
        assert len((await engine.complete([1], max_tokens=8, ignore_eos=True)).tokens) == 8
        await until(lambda: engine.state == "unloaded")
        assert not cards.open
        assert (await engine.statistics()).loads == 1, "it is not idle while a request runs"


@pytest.mark.slow
async def test_a_load_takes_what_a_game_has_left_and_one_that_fails_leaves_the_engine_usable(models):
    cards = Cards()
    async with open_engine(models["granitemoe"], cards, vram_reserve_mib=0, **SMALL) as engine:
        expected = await engine.complete([1], max_tokens=2, **SEEDED)
        whole = engine.blueprint
        await engine.unload()

        cards.refuses = True
        with pytest.raises(strata.SetupError, match="OUT_OF_MEMORY"):
            await engine.load()
        cards.free_bytes = 1
        with pytest.raises(strata.EngineError, match=r"could not be loaded.*Close what else uses the card"):
            await engine.complete([1])
        assert (engine.state, cards.open) == ("unloaded", set())

        cards.refuses = False
        cards.free_bytes = _free_bytes_for_half_the_experts(whole)
        assert (await engine.complete([1], max_tokens=2, **SEEDED)).tokens == expected.tokens
        assert 0 < engine.blueprint.plan.expert_cache.slots < whole.plan.expert_cache.slots


def _free_bytes_for_half_the_experts(blueprint):
    cache_bytes = blueprint.plan.arena_bytes - blueprint.program.sequences_bytes
    return vram_bytes(blueprint.program, blueprint.plan) - cache_bytes // 2 - _context_bytes(blueprint.stages[0].card)


async def test_a_file_that_was_replaced_while_unloaded_never_meets_the_stored_conversations(models, tmp_path):
    path = shutil.copy(models["granitemoe"], tmp_path / "m.gguf")
    async with open_engine(path, **SMALL) as engine:
        await engine.unload()
        shutil.copy(models["granitemoe"], tmp_path / "next.gguf").replace(path)
        with pytest.raises(strata.EngineError, match="has changed"):
            await engine.complete([1])


async def test_live_settings_outlast_an_unload(models):
    async with open_engine(models["granitemoe"], "emulator", **SMALL) as engine:
        await engine.unload()
        engine.tune(attrs.evolve(engine.configuration.settings, pcie_frac=0.125))
        await engine.complete([1], max_tokens=1)
        assert (await engine.statistics()).router.pcie_share == 0.125


async def test_leaving_the_engine_ends_the_wait_for_a_load(models):
    cards = Cards()
    cards.may_load.clear()

    async def load():
        with pytest.raises(strata.EngineError, match="stopped"):
            await engine.load()

    async with (
        trio.open_nursery() as outliving,
        open_engine(models["granitemoe"], cards, lazy_load=True, **SMALL) as engine,
    ):
        outliving.start_soon(load)
        await until(lambda: cards.open)
        threading.Timer(0.05, cards.may_load.set).start()
    assert not cards.open


def test_asyncio_callers_can_unload_and_load(models):
    async def cycle():
        async with strata.open_engine(models["granitemoe"], device="cpu", **SMALL) as engine:
            states = []
            for change in (engine.unload, engine.unload, engine.load, engine.load):
                await change()
                states.append(engine.state)
            return states

    assert asyncio.run(cycle()) == ["unloaded", "unloaded", "loaded", "loaded"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
async def test_twenty_cycles_leave_no_mapping_descriptor_or_object(models, device):
    def holdings():
        maps = Path("/proc/self/maps").read_text()
        assert str(models["qwen4exp"]) not in maps
        return len(list(Path("/proc/self/fd").iterdir())), len(gc.get_objects())

    async def cycle():
        await engine.complete([1], max_tokens=1)
        await engine.unload()

    async with open_engine(models["qwen4exp"], device, **SMALL) as engine:
        for _ in range(2):
            await cycle()
        descriptors, objects = holdings()
        for _ in range(20):
            await cycle()
        later_descriptors, later_objects = holdings()
    assert later_descriptors == descriptors
    assert later_objects - objects < 1000
