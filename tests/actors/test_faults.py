"""Whatever fails, a client gets the right tokens or a clear error, and the engine recovers or ends."""

import ctypes
import itertools
import mmap
import os
import re
import subprocess
import sys
import threading

import httpx
import numpy as np
import pytest
import trio

import strata
from strata.actors import nursery, router, verifier
from strata.kernels.devices import cuda as driver
from strata.kernels.devices import pool as native
from strata.kernels.sizes import GIB, MIB
from strata.planning import card
from strata.runtime.backend import Backend
from support import emulator, tiny_models
from support.expected import HELLO, SEEDED

LONG = list(range(70))


async def test_a_failed_read_fails_its_request_and_not_the_engine(tmp_path, device):
    def table_last(tensors):
        return dict(sorted(tensors.items(), key=lambda item: "per_layer" in item[0]))

    (path,) = tiny_models.write(tmp_path / "m.gguf", "qwen4exp", change=table_last)
    whole = path.read_bytes()
    async with strata.open_engine(path, device=device, expert_cache=0, pcie_frac=0) as engine:
        before = await engine.complete([1, 2], max_tokens=2, **SEEDED)
        os.truncate(path, len(whole) - 128 * 16 * 2)
        with pytest.raises(strata.EngineError, match="n-gram table could not be read"):
            await engine.complete([1, 2], max_tokens=2)
        with path.open("ab") as file:
            file.write(whole[-128 * 16 * 2 :])
        assert (await engine.complete([1, 2], max_tokens=2, **SEEDED)).tokens == before.tokens


async def test_a_lost_gpu_ends_the_engine_with_one_error(models, emulated, monkeypatch):
    def fail(device, graph):
        raise driver.CudaError("CUDA_ERROR_LAUNCH_FAILED")

    monkeypatch.setattr(driver.Device, "launch", fail)
    with pytest.raises(strata.EngineError, match="LAUNCH_FAILED"):
        async with strata.open_engine(models["granitemoe"], device=emulated) as engine:
            with trio.fail_after(15):
                await engine.chat(HELLO)


class Nth:
    """Fails the nth call of some functions, whichever that is."""

    def __init__(self, monkeypatch, error, *functions):
        self.n = self.calls = 0
        for owner, name in functions:
            monkeypatch.setattr(owner, name, self._failing(getattr(owner, name), error))

    def _failing(self, real, error):
        def call(*arguments, **named):
            self.calls += 1
            if self.calls == self.n:
                raise error
            return real(*arguments, **named)

        return call


def of_device(*names):
    return [(emulator.Device, name) for name in names]


FAULTS = {
    "allocation": (
        driver.CardInUseError("CUDA_ERROR_OUT_OF_MEMORY"),
        *of_device("allocate", "allocate_shared", "load", "record"),
    ),
    "mapping": (OSError(12, "Cannot allocate memory"), (mmap, "mmap")),
    "read": (OSError(5, "Input/output error"), (os, "open"), (os, "posix_fadvise"), (np, "fromfile")),
    "copy": (driver.CudaError("CUDA_ERROR_UNKNOWN"), *of_device("copy_ahead", "copy_in_turn", "has_copied")),
}


@pytest.mark.parametrize("kind", FAULTS)
async def test_the_nth_call_fails_for_every_n(models, emulated, monkeypatch, kind):
    """A start, a pass, a checkpoint and a resumed prompt, with most experts missing."""
    settings = {"device": emulated, "kv": "fp16", "max_context": 256, "prefill": "auto", "prefill_cpu_share": 0}
    settings |= {"spec": 0, "expert_cache": 10, "pool_workers": 1, "pool_affinity": "none"}

    async def serve(replies):
        async with strata.open_engine(models["granitemoe"], **settings) as engine:
            with trio.fail_after(30):
                for _ in range(2):
                    replies.append((await engine.complete(LONG, max_tokens=1, **SEEDED)).tokens)

    await serve(expected := [])
    nth, outcomes = Nth(monkeypatch, *FAULTS[kind]), set()
    for nth.n in itertools.count(1):
        nth.calls, replies = 0, []
        try:
            await serve(replies)
            outcomes.add("served")
        except (strata.SetupError, strata.EngineError) as error:
            assert nth.calls >= nth.n and any(word in str(error) for word in ("CUDA_ERROR", "memory", "output error"))
            outcomes.add(type(error))
        assert replies == expected[: len(replies)]
        if nth.calls < nth.n:
            break
    assert nth.n > 3 and (outcomes == {"served"}) == (kind == "allocation")


async def test_vram_that_is_not_there_after_all_shrinks_the_cache(models, emulated, monkeypatch, caplog):
    sizes, real = [], emulator.Device.allocate

    def allocate(device, size_bytes):
        if size_bytes > 0.9 * max([*sizes, size_bytes]) > 500_000:
            sizes.append(size_bytes)
            raise driver.CardInUseError("CUDA_ERROR_OUT_OF_MEMORY")
        return real(device, size_bytes)

    async with strata.open_engine(models["qwen4exp"], device=emulated, max_context=256, spec=0) as engine:
        expected, slots = await engine.complete([1], max_tokens=2, **SEEDED), engine.loaded_model.blueprint.plan.slots
    monkeypatch.setattr(emulator.Device, "allocate", allocate)
    monkeypatch.setattr(emulator.Device, "allocate_shared", lambda device, size: (real(device, size),) * 2)
    async with strata.open_engine(models["qwen4exp"], device=emulated, max_context=256, spec=0) as engine:
        assert (await engine.complete([1], max_tokens=2, **SEEDED)).tokens == expected.tokens
        assert 0 < engine.loaded_model.blueprint.plan.slots < slots and "smaller expert cache" in caplog.text


async def test_a_card_that_is_still_held_is_waited_for_briefly(models, emulated, monkeypatch):
    opened, free, real = (
        itertools.count(),
        itertools.chain([MIB] * 3, itertools.repeat(8 * GIB)),
        emulator.Device.__init__,
    )

    def busy_at_first(device):
        if next(opened) < 2:
            raise driver.CardInUseError("CUDA_ERROR_DEVICE_UNAVAILABLE")
        real(device)

    monkeypatch.setattr(emulator.Device, "__init__", busy_at_first)
    monkeypatch.setattr(emulator.Device, "memory_bytes", lambda _: (next(free), 8 * GIB))
    async with strata.open_engine(models["granitemoe"]) as engine:
        assert engine.loaded_model.blueprint.plan.slots == 24
    monkeypatch.setattr(card, "_WAIT_S", 0.3)
    free = itertools.repeat(MIB)
    with pytest.raises(strata.SetupError, match="Close what else uses the card"):
        async with strata.open_engine(models["granitemoe"]):
            pass


async def test_free_vram_under_the_reserve_gets_one_warning(models, emulated, monkeypatch, caplog):
    monkeypatch.setattr(router, "_WINDOWS_PER_REPORT", 1)
    monkeypatch.setattr(card, "_WATCH_S", 0)
    async with strata.open_engine(models["granitemoe"], device=emulated) as engine:
        await engine.complete([1], max_tokens=4, **SEEDED)
        assert "reserve" not in caplog.text
        monkeypatch.setattr(emulator.Device, "memory_bytes", lambda _: (100 * MIB, 8 * GIB))
        await engine.complete([1], max_tokens=6, **SEEDED)
    assert caplog.text.count("only 100 MiB of VRAM are free") == 1


async def test_a_stalled_thread_ends_the_engine_though_it_cannot_be_joined(models, monkeypatch, caplog):
    released, real = threading.Event(), native.Pool.close
    monkeypatch.setattr(verifier, "_STALL_S", 0.3)
    monkeypatch.setattr(nursery, "_CLOSING_S", 0.2)
    monkeypatch.setattr(native.Pool, "acknowledge", lambda _: False)
    monkeypatch.setattr(native.Pool, "close", lambda pool: (released.wait(30), real(pool)))
    with trio.fail_after(20), pytest.raises(strata.EngineError, match="stalled"):
        async with strata.open_engine(models["granitemoe"], device="cpu") as engine:
            await engine.complete([1])
    released.set()
    assert "did not stop" in caplog.text


async def test_a_nan_in_a_stored_conversation_fails_one_request(models, device, monkeypatch):
    backends, real = [], Backend.__init__
    monkeypatch.setattr(Backend, "__init__", lambda backend, *rest: (backends.append(backend), real(backend, *rest))[1])
    async with strata.open_engine(models["qwen4exp"], device=device, max_context=256, spec=0) as engine:
        expected = await engine.complete(LONG, max_tokens=2, **SEEDED)
        await engine.complete([1], max_tokens=1)
        ctypes.memset(backends[0].store._store, 0xFF, 20 * engine.loaded_model.blueprint.program.page_bytes)
        with pytest.raises(strata.EngineError, match="not finite"):
            await engine.complete(LONG, max_tokens=2, **SEEDED)
        assert (await engine.complete(LONG, max_tokens=2, **SEEDED)).tokens == expected.tokens


FAILING_SERVER = """
import itertools, sys
from strata.api.cli import main as cli
from strata.runtime.backend import Backend
from strata.kernels.devices.cuda import CudaError

def start(*arguments, real=Backend.start, calls=itertools.count()):
    if next(calls) == 20:
        raise CudaError("CUDA_ERROR_LAUNCH_FAILED")
    return real(*arguments)

Backend.start = start
sys.exit(cli.main())
"""


def test_a_server_that_loses_its_gpu_tells_its_clients_and_exits(models):
    command = [sys.executable, "-c", FAILING_SERVER, "serve", "-m", models["granitemoe"], "--device=cpu", "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(found[1] for line in process.stderr if (found := re.search(r"ready in .* at (\S+)", line)))
            with httpx.Client(base_url=url, timeout=30) as http:
                stream = http.post("/v1/completions", json={"prompt": [1], "stream": True, "ignore_eos": True}).text
                assert '"server_error"' in stream.splitlines()[-2] and http.get("/health").status_code == 503
            assert process.wait(5) == 1 and "The GPU failed with CUDA_ERROR_LAUNCH_FAILED" in process.stderr.read()
        finally:
            process.kill()


async def test_a_nan_fails_only_its_own_sequence(tmp_path, device):
    poisoned = 77

    def poison(tensors):
        tensors["token_embd.weight"][poisoned] = np.nan
        return tensors

    (path,) = tiny_models.write(tmp_path / "m.gguf", "qwen3moe", change=poison)
    options = {"max_tokens": 24, "logit_bias": {poisoned: -100}, **SEEDED}
    async with strata.open_engine(path, device=device, max_context=256) as engine:
        alone = await engine.complete([1, 2, 3], **options)
        async with engine.stream_completion([1, 2, 3], **options) as events:
            first = await anext(events)
            with pytest.raises(strata.EngineError, match="not finite"):
                await engine.complete([4, poisoned], max_tokens=2)
            *rest, _ = [event async for event in events]
    assert tuple(event.token for event in [first, *rest]) == alone.tokens
