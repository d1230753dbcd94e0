"""Whatever fails while serving, a client gets the right tokens or a clear error, and the engine recovers or ends."""

import contextlib
import ctypes
import itertools
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import httpx
import numpy as np
import pytest
import trio

import strata
from strata.actors import nursery, verifier
from strata.kernels.devices.base import DeviceError
from strata.kernels.devices.pool import Pool
from strata.kernels.sizes import GIB, MIB
from strata.planning.card import ReserveWatch
from strata.text.detokenizer import ReplyText
from support import tiny_models
from support.emulator import EmulatedDevice
from support.engines import always_drafting, open_engine
from support.expected import HELLO, SEEDED
from support.processes import linux_only

LONG = list(range(70))


@contextlib.contextmanager
def unreadable(path):
    """Makes every read of this file through a descriptor fail for a while, as a failing drive would."""
    links = Path("/proc/self/fd")
    descriptors = [int(link.name) for link in links.iterdir() if link.resolve() == path.resolve()]
    originals = [os.dup(descriptor) for descriptor in descriptors]
    write_only = os.open(path, os.O_WRONLY)
    for descriptor in descriptors:
        os.dup2(write_only, descriptor)
    yield
    for descriptor, original in zip(descriptors, originals, strict=True):
        os.dup2(original, descriptor)
        os.close(original)
    os.close(write_only)


@pytest.mark.parametrize("prompt", [[1, 2], [3] * 150], ids=["in a window", "in a pass"])
@linux_only("it swaps the file's descriptors")
async def test_a_failed_read_fails_its_request_and_not_the_engine(tmp_path, device, prompt):
    (path,) = tiny_models.write(tmp_path / "m.gguf", "qwen4exp")
    settings = {"kv": "fp16", "max_context": 256, "spec": 0, "expert_cache": 0, "pcie_frac": 0}
    async with open_engine(path, device, **settings) as engine:
        before = await engine.complete([1, 2], max_tokens=2, **SEEDED)
        with unreadable(path), pytest.raises(strata.EngineError, match="n-gram table could not be read"):
            await engine.complete(prompt, max_tokens=2)
        after = await engine.complete([1, 2], max_tokens=2, **SEEDED)
    assert after.tokens == before.tokens


async def test_a_lost_gpu_ends_the_engine_with_one_error(models):
    class Lost(EmulatedDevice):
        def launch_graph(self, graph):
            raise DeviceError("CUDA_ERROR_LAUNCH_FAILED")

    with pytest.raises(strata.EngineError, match="LAUNCH_FAILED"):
        async with open_engine(models["granitemoe"], Lost) as engine:
            with trio.fail_after(15):
                await engine.chat(HELLO)


def test_free_vram_under_the_reserve_gets_one_warning():
    class Shared(EmulatedDevice):
        free_bytes = GIB

        def vram(self):
            return super().vram()._replace(free_bytes=self.free_bytes)

    device = Shared()
    watch = ReserveWatch(device, reserve_mib=700)
    assert watch.check(now=0) is None
    device.free_bytes = 100 * MIB
    assert watch.check(now=1) is None, "it looks only every few seconds"
    assert "only 100 MiB of VRAM are free" in watch.check(now=10)
    assert watch.check(now=20) is None


async def test_the_router_watches_the_reserve(models, caplog):
    async with open_engine(models["granitemoe"], device := FillingUp(), spec=0) as engine:
        device.is_full = True
        await engine.complete([1], max_tokens=70, **SEEDED)
    assert caplog.text.count("only 100 MiB of VRAM are free") == 1


class FillingUp(EmulatedDevice):
    """A card that another program comes to fill. It is its own opener."""

    is_full = False

    def __call__(self):
        return self

    def vram(self):
        return super().vram()._replace(free_bytes=100 * MIB) if self.is_full else super().vram()


async def test_a_stalled_thread_ends_the_engine_though_it_cannot_be_joined(models, monkeypatch, caplog):
    released = threading.Event()
    close = Pool.close

    def close_late(pool):
        released.wait(30)
        close(pool)

    monkeypatch.setattr(verifier, "STALL_S", 0.3)
    monkeypatch.setattr(nursery, "_CLOSING_S", 0.2)
    monkeypatch.setattr(Pool, "start", lambda *_: None)
    monkeypatch.setattr(Pool, "close", close_late)
    with trio.fail_after(20), pytest.raises(strata.EngineError, match="stalled"):
        async with open_engine(models["granitemoe"]) as engine:
            await engine.complete([1])
    released.set()
    assert "did not stop" in caplog.text


async def test_a_nan_in_a_stored_conversation_fails_one_request(models):
    class Watched(EmulatedDevice):
        def lock(self, host_address, size_bytes, *, read_only):
            last_locked[:] = host_address, size_bytes
            return super().lock(host_address, size_bytes, read_only=read_only)

    last_locked = []  # The prefix cache is locked last.
    async with open_engine(models["qwen4exp"], Watched, max_context=256, spec=0) as engine:
        expected = await engine.complete(LONG, max_tokens=2, **SEEDED)
        await engine.complete([1], max_tokens=1)
        address, size_bytes = last_locked
        ctypes.memset(address, 0xFF, size_bytes)
        with pytest.raises(strata.EngineError, match="not finite"):
            await engine.complete(LONG, max_tokens=2, **SEEDED)
        assert (await engine.complete(LONG, max_tokens=2, **SEEDED)).tokens == expected.tokens


FAILING_SERVER = """
import itertools, sys
from strata.api.cli.main import main
from strata.api.embedded.start import Hooks
from strata.kernels.devices.base import DeviceError
from support.emulator import EmulatedDevice

class Failing(EmulatedDevice):
    launches = itertools.count()

    def launch_graph(self, graph):
        if next(self.launches) == 20:
            raise DeviceError("CUDA_ERROR_LAUNCH_FAILED")
        super().launch_graph(graph)

sys.exit(main(hooks=Hooks(open_gpu=Failing)))
"""


def test_a_server_that_loses_its_gpu_tells_its_clients_and_exits(models):
    command = [sys.executable, "-c", FAILING_SERVER, "serve", "-m", models["granitemoe"], "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(found[1] for line in process.stderr if (found := re.search(r"ready in .* at (\S+)", line)))
            with httpx.Client(base_url=url, timeout=30) as http:
                stream = http.post("/v1/completions", json={"prompt": [1], "stream": True, "ignore_eos": True}).text
                assert '"server_error"' in stream.splitlines()[-2]
                assert http.get("/health").status_code == 503
            assert process.wait(5) == 1
            assert "The GPU failed with CUDA_ERROR_LAUNCH_FAILED" in process.stderr.read()
        finally:
            process.kill()


# Faults of one request, beside a bystander whose reply must not change


async def fails_alone(engine, prompt, says, **options):
    bystander = {"max_tokens": 24, "logit_bias": {POISONED: -100}, **SEEDED}
    alone = await engine.complete([1, 2, 3], **bystander)
    async with engine.stream_completion([1, 2, 3], **bystander) as events:
        first = await anext(events)
        with pytest.raises(strata.EngineError, match=says):
            await engine.complete(prompt, **{"max_tokens": 8, "ignore_eos": True, **options})
        *rest, _finish = [event async for event in events]
    assert tuple(event.token for event in [first, *rest]) == alone.tokens


POISONED = 77


async def test_a_nan_fails_only_its_own_sequence(tmp_path, device):
    def poison(tensors):
        tensors["token_embd.weight"][POISONED] = np.nan
        return tensors

    (path,) = tiny_models.write(tmp_path / "m.gguf", "qwen3moe", change=poison)
    async with open_engine(path, device, max_context=256) as engine:
        await fails_alone(engine, [4, POISONED], "not finite")


def raising(tokens):
    raise KeyError("no such context")


@pytest.mark.parametrize(
    "misbehave",
    [raising, lambda tokens: None, lambda tokens: ["a"], lambda tokens: [1.5]],
    ids=["raises", "returns None", "returns text", "returns floats"],
)
@pytest.mark.parametrize("depth", [0, 3])
async def test_a_drafter_that_fails_ends_only_that_request(models, misbehave, depth):
    def drafter(tokens, count):
        return misbehave(tokens) if tokens[0] == POISONED else []

    async with open_engine(models["granitemoe"], drafter=drafter, new_depth_tuner=always_drafting(depth)) as engine:
        await fails_alone(engine, [POISONED], "the drafter")


async def test_a_drafter_may_change_its_tokens_and_return_without_end(models):
    def drafter(tokens, count):
        tokens.clear()
        return itertools.repeat(5)

    async with open_engine(models["granitemoe"]) as engine:
        expected = await engine.complete([1, 2, 1, 2, 1, 2], max_tokens=20, **SEEDED)
    async with open_engine(models["granitemoe"], drafter=drafter, new_depth_tuner=always_drafting(3)) as engine:
        assert (await engine.complete([1, 2, 1, 2, 1, 2], max_tokens=20, **SEEDED)).tokens == expected.tokens


async def test_a_constraint_that_fails_in_any_way_ends_only_its_request(models):
    class Broken:
        def masks(self, reply, drafts):
            return [None] * (1 // (3 - len(reply)) + 1)

    def constrain(prepared, own_constraint, tokenizer):
        return Broken() if prepared.tokens[0] == POISONED else None

    async with open_engine(models["granitemoe"], constrain=constrain) as engine:
        await fails_alone(engine, [POISONED], "ZeroDivisionError")


async def test_a_reply_that_cannot_be_parsed_ends_only_its_request(models, monkeypatch):
    add = ReplyText.add

    def add_or_fail(text, token):
        if token.id == POISONED:
            raise RecursionError
        return add(text, token)

    monkeypatch.setattr(ReplyText, "add", add_or_fail)
    async with open_engine(models["granitemoe"]) as engine:
        await fails_alone(engine, [4], "RecursionError", logit_bias={POISONED: 100})
