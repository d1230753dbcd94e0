"""Every wait for the GPU is needed. These tests use a device that does nothing sooner than it must."""

import numpy as np
import pytest
import trio
from test_faults import unreadable
from test_prompts import check

import strata
from strata.actors import prefill, windows
from strata.actors.passes import Prefiller
from strata.kernels.sizes import GIB
from strata.planning import passes
from strata.planning.memory import VRAM_KINDS, bytes_of
from strata.planning.passes import PassPlanner
from support import tiny_models
from support.devices import plan
from support.direct import errors
from support.emulator import EmulatedDevice
from support.engines import open_engine
from support.expected import DATA, SEEDED, SIXTEEN_BIT

ORACLE = np.load(DATA / "qwen4exp.npz")


class LazyDevice(EmulatedDevice):
    """Runs kernels only when it is asked whether it is idle, and a window only after several flushes.

    A batch of copies is complete only after many questions about it.
    """

    flushes_to_ignore = None  # while no window is queued

    def __init__(self):
        super().__init__()
        self.questions_about_copies = 0

    @property
    def has_kernels_to_run(self):
        return bool(self._compute.queue)

    def _advance(self, asked, other):
        if asked is self._compute:
            asked.advance(len(asked.queue))
            return
        self.questions_about_copies += 1
        if asked.queue and self.questions_about_copies % 20 == 0:
            asked.advance(1)

    def read(self, address, size_bytes):
        assert not self.has_kernels_to_run
        return super().read(address, size_bytes)

    def launch_graph(self, graph):
        super().launch_graph(graph)
        self.flushes_to_ignore = 5

    def flush(self):
        if self.flushes_to_ignore:
            self.flushes_to_ignore -= 1
        elif self.flushes_to_ignore == 0:
            self.flushes_to_ignore = None
            super().flush()


async def check_pass(models, last_logits, **settings):
    await check(models["qwen4exp"], ORACLE, SIXTEEN_BIT, last_logits, [80], device=LazyDevice, kv="fp16", **settings)


async def test_a_window_that_the_driver_holds_back_is_started(models):
    async with open_engine(models["granitemoe"], LazyDevice) as engine:
        with trio.fail_after(15):
            reply = await engine.complete([1, 2], max_tokens=6, **SEEDED)
    assert len(reply.tokens) == 6


async def test_a_window_is_flushed_as_soon_as_it_is_launched(models, monkeypatch):
    """Otherwise each window would start only at the next periodic flush."""

    class StartedByOneFlush(LazyDevice):
        def launch_graph(self, graph):
            super().launch_graph(graph)
            self.flushes_to_ignore = 0

    monkeypatch.setattr(windows, "_FLUSH_INTERVAL_S", 3600)
    async with open_engine(models["granitemoe"], StartedByOneFlush) as engine:
        with trio.fail_after(15):
            reply = await engine.complete([1, 2], max_tokens=6, **SEEDED)
    assert len(reply.tokens) == 6


@pytest.mark.parametrize("cpu_share", [0, 0.5])
async def test_the_picks_and_the_pools_inputs(models, last_logits, monkeypatch, cpu_share):
    monkeypatch.setattr(prefill, "_FIRST_SPARE_S_PER_ROW", 0)
    await check_pass(models, last_logits, expert_cache=10, prefill_cpu_share=cpu_share)


async def test_the_buffer_of_the_ngram_rows(models, last_logits, monkeypatch):
    monkeypatch.setattr(passes, "MOST_CHUNK_ROWS", 30)
    await check_pass(models, last_logits)


async def test_the_waves_of_a_small_staging(models, last_logits):
    settings = {"prefill_cpu_share": 0, "prompt_cache": 0, "max_context": 256, "spec": 0}
    blueprint = plan(models["qwen4exp"], "emulator", kv="fp16", **settings)
    program = blueprint.program
    least_bytes = blueprint.plan.driver_bytes + bytes_of(program, *VRAM_KINDS) + program.sequences_bytes
    least_bytes += PassPlanner(program, blueprint.stages[0].prefill, 256).least_bytes
    await check_pass(models, last_logits, vram=(least_bytes + 256) / GIB, **settings)


async def test_the_clocks_of_a_timed_pass(models, last_logits, caplog):
    caplog.set_level("INFO")
    await check_pass(models, last_logits, decode_timing=True)
    assert "prompt timing: 79 rows" in caplog.text


async def test_the_copies_of_a_pass_that_is_abandoned(models, last_logits, monkeypatch):
    """If their reports were left over, the next pass would take them for those of its own copies."""
    monkeypatch.setattr(prefill, "_LEAST_EXPECTED_PICKS", 0)
    monkeypatch.setattr(passes, "_MOST_SHORT_PASS_ROWS", 0)
    run_layer = Prefiller.run_layer
    prompt = ORACLE["tokens"].tolist()

    async def run_layer_and_leave(*arguments):
        client.cancel()
        return await run_layer(*arguments)

    monkeypatch.setattr(Prefiller, "run_layer", run_layer_and_leave)
    settings = {"kv": "fp16", "max_context": 256, "spec": 0, "expert_cache": 24, "prefill_cpu_share": 0}
    async with open_engine(models["qwen4exp"], LazyDevice, **settings) as engine:
        with trio.CancelScope() as client:
            await engine.complete(prompt[:50], max_tokens=1)
        await engine.complete(prompt, max_tokens=1)
        assert errors(last_logits()[None], ORACLE["logits"][79:80])[0] < SIXTEEN_BIT[0]


async def test_the_places_of_one_layer_before_the_next(models, tmp_path, last_logits):
    """A pass leaves out the last layer's experts, so it takes a draft layer for two with experts to be adjacent."""
    await check_pass(models, last_logits, mtp=tiny_models.write_draft(tmp_path / "mtp.gguf"), spec=4)


async def test_a_checkpoint_after_a_pass(tmp_path, last_logits, draft_in_every_window):
    """The pass's last kernels write the draft layer's KV, and the copy stream then saves it."""
    tiny_models.write_draft(tmp_path / "mtp-m.gguf")
    (path,) = tiny_models.write(tmp_path / "m.gguf", "qwen4exp")
    draft_logits = []
    async with open_engine(path, LazyDevice, kv="fp16", max_context=256, prefill="70") as engine:
        for _ in range(2):
            reply = await engine.complete(list(range(135)), max_tokens=1, **SEEDED)
            draft_logits.append(last_logits())
            await engine.complete(list(range(100, 170)), max_tokens=1)
    assert reply.finish.cached_tokens == 134
    assert np.array_equal(*draft_logits)


async def test_the_kernels_of_a_failed_window(tmp_path):
    """If its fault were cleared before they had run, they would wait for a pool that has given up."""
    (path,) = tiny_models.write(tmp_path / "m.gguf", "qwen4exp")
    device = LazyDevice()
    async with open_engine(path, lambda: device, kv="fp16", max_context=256, spec=0, expert_cache=0) as engine:
        before = await engine.complete([1, 2], max_tokens=2, **SEEDED)
        with unreadable(path), pytest.raises(strata.EngineError, match="n-gram table could not be read"):
            await engine.complete([1, 2], max_tokens=2)
        assert not device.has_kernels_to_run
        after = await engine.complete([1, 2], max_tokens=2, **SEEDED)
    assert after.tokens == before.tokens
