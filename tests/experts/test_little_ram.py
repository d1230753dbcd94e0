"""Tests what stays in the file cache when RAM cannot hold the experts, and that no reply changes."""

import contextlib
import ctypes
import mmap
import os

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
from support.serving import wait_until


def test_ram_holds_the_best_that_vram_lacks(models):
    program = plan(models["granitemoe"], device="cpu").program
    tier = RamTier(program, budget_bytes=int(3.5 * program.layers[0].slot_bytes))
    expected_picks = np.arange(24, dtype=np.float32)  # The higher its number, the better an expert is.
    table = np.full(24, abi.AT_DRIVE)
    table[23] = abi.AT_VRAM

    def dropped_after_adding(*experts):
        tier.add(np.array(experts))
        return tier.trim(table, expected_picks).tolist()

    assert dropped_after_adding(5, 20, 21, 22, 23) == [5, 23]
    assert dropped_after_adding(1) == [20], "a copy may be waiting for the newcomer"
    assert dropped_after_adding(9) == [1]


def cached_share(address, size_bytes):
    """Returns the share of a mapping's pages that are in the file cache."""
    offset_in_page = address % mmap.PAGESIZE
    page_flags = np.zeros((offset_in_page + size_bytes) // mmap.PAGESIZE, np.uint8)
    start = ctypes.c_void_p(address - offset_in_page)
    length = ctypes.c_size_t(len(page_flags) * mmap.PAGESIZE)
    assert ctypes.CDLL(None).mincore(start, length, page_flags.ctypes) == 0
    is_cached = page_flags & 1
    return is_cached.mean()


def test_a_tensor_leaves_the_file_cache_and_is_read_ahead(tmp_path):
    (path,) = tiny_models.write(tmp_path / "m.gguf", "granitemoe")
    with path.open() as file:  # Writing has left the file in the cache.
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    program = plan(path).program
    with contextlib.closing(HostWeights(program)) as weights:
        tensor = [buffer for buffer in program.tensors if buffer.kind is Kind.EXPERTS][-1]
        address = weights.host_addresses()[tensor]
        size_bytes = tensor.size_bytes
        if cached_share(address, size_bytes) > 0:
            pytest.skip("this file system keeps its files in RAM")

        weights.read_only_as_asked()
        weights.read_ahead(tensor, range(size_bytes))
        wait_until(lambda: cached_share(address, size_bytes) == 1, timeout_s=10)
        assert any(ctypes.string_at(address, size_bytes))  # Reading maps the pages, which must not keep them cached.
        weights.drop(tensor, range(size_bytes))
        assert cached_share(address, size_bytes) == 0


async def test_little_ram_changes_no_reply(models, cuda, last_logits, monkeypatch, caplog):
    """The fixture `last_logits` is here to have the prompt read by a prefill pass."""
    caplog.set_level("INFO")
    oracle = np.load(DATA / "qwen4exp.npz")
    settings = {"kv": "fp16", "max_context": 256, "prefill": "auto", "spec": 0, "expert_cache": 10, "prompt_cache": 0}
    program = plan(models["qwen4exp"], device=cuda, **settings).program
    most_held = 6  # beside the room for one layer's experts
    experts_bytes = (program.shape.experts + most_held) * program.layers[0].slot_bytes
    ram_bytes = memory_plan.SPARE_RAM_BYTES + memory_plan.bytes_of(program, Kind.SHARED) + experts_bytes

    held_after_trims = []
    trim = RamTier.trim

    def trim_and_check(tier, table, expected):
        dropped = trim(tier, table, expected)
        held_after_trims.append(tier.held.sum())
        assert not (tier.held & (table >= abi.AT_VRAM)).any()
        return dropped

    monkeypatch.setattr(RamTier, "trim", trim_and_check)
    reply_tokens = 6  # The oracle's seventh token is a tie.
    async with open_engine(models["qwen4exp"], device=cuda, ram=ram_bytes / GIB, **settings) as engine:
        reply = await engine.complete(oracle["tokens"].tolist(), temperature=0, max_tokens=reply_tokens)
    assert [token.id for token in reply.tokens] == oracle["greedy"][:reply_tokens].tolist()
    assert reply.finish.prompt_passes
    assert 3 < max(held_after_trims) <= most_held
    assert "the rest is read from the drive" in caplog.text
