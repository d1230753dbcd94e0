"""When RAM cannot hold the experts: what stays in the file cache, and that it changes no reply."""

import contextlib
import ctypes
import mmap
import os
import time

import numpy as np
import pytest

from strata.experts.ram_tier import RamTier
from strata.kernels import abi
from strata.kernels.sizes import GIB
from strata.kernels.steps import Kind
from strata.planning import memory as memory_plan
from strata.runtime.host_weights import HostWeights
from support import tiny_models
from support.devices import plan
from support.engines import open_engine
from support.expected import DATA


def test_ram_holds_the_best_that_vram_lacks(models):
    blueprint = plan(models["granitemoe"], device="cpu")
    tier = RamTier(blueprint.program, int(3.5 * blueprint.program.layers[0].slot_bytes))
    table, expected = np.where(np.arange(24) == 23, abi.AT_VRAM, abi.AT_DRIVE), np.arange(24, dtype=np.float32)
    tier.add(np.array([5, 20, 21, 22, 23]))
    assert tier.trim(table, expected).tolist() == [5, 23]
    tier.add(np.array([1]))
    assert tier.trim(table, expected).tolist() == [20], "a copy may be waiting for the newcomer"
    tier.add(np.array([9]))
    assert tier.trim(table, expected).tolist() == [1]


def cached_share(address, size_bytes):
    pages = np.zeros((address % mmap.PAGESIZE + size_bytes) // mmap.PAGESIZE, np.uint8)
    start, length = ctypes.c_void_p(address - address % mmap.PAGESIZE), ctypes.c_size_t(len(pages) * mmap.PAGESIZE)
    assert ctypes.CDLL(None).mincore(start, length, pages.ctypes) == 0
    return (pages & 1).mean()


def test_a_tensor_leaves_the_file_cache_and_is_read_ahead(tmp_path):
    (path,) = tiny_models.write(tmp_path / "m.gguf", "granitemoe")
    with path.open() as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    blueprint = plan(path)
    with contextlib.closing(HostWeights(blueprint.program)) as weights:
        buffer = [buffer for buffer in blueprint.program.tensors if buffer.kind is Kind.EXPERTS][-1]
        whole = weights.host_addresses()[buffer], buffer.size_bytes
        if cached_share(*whole):
            pytest.skip("this file system keeps its files in RAM")
        weights.read_only_as_asked()
        weights.read_ahead(buffer, range(buffer.size_bytes))
        deadline = time.monotonic() + 10
        while cached_share(*whole) < 1:
            assert time.monotonic() < deadline
        assert any(ctypes.string_at(*whole))
        weights.drop(buffer, range(buffer.size_bytes))
        assert cached_share(*whole) == 0


async def test_little_ram_changes_no_reply(models, cuda, last_logits, monkeypatch, caplog):
    caplog.set_level("INFO")
    oracle, held, real = np.load(DATA / "qwen4exp.npz"), [], RamTier.trim
    settings = {"device": cuda, "kv": "fp16", "max_context": 256, "prefill": "auto", "spec": 0, "expert_cache": 10}
    settings["prompt_cache"] = 0
    blueprint = plan(models["qwen4exp"], **settings)
    program = blueprint.program
    ram_bytes = memory_plan.bytes_of(program, Kind.SHARED) + (program.shape.experts + 6) * program.layers[0].slot_bytes

    def trim(tier, table, expected):
        dropped = real(tier, table, expected)
        held.append(tier.held.sum())
        assert not (tier.held & (table >= abi.AT_VRAM)).any()
        return dropped

    monkeypatch.setattr(RamTier, "trim", trim)
    async with open_engine(
        models["qwen4exp"], ram=(memory_plan.SPARE_RAM_BYTES + ram_bytes) / GIB, **settings
    ) as engine:
        reply = await engine.complete(oracle["tokens"].tolist(), temperature=0, max_tokens=6)  # the seventh is a tie
    assert [token.id for token in reply.tokens] == oracle["greedy"][:6].tolist() and reply.finish.prompt_passes
    assert 3 < max(held) <= 6 and "the rest is read from the drive" in caplog.text
