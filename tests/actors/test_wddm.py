"""What the driver of Windows and WSL2 does differently: its budgets, its page locks and its watchdog.

It also holds launches back until it is asked about them. The emulator always does so, and test_waits.py tests that.
"""

import collections
import ctypes
import functools
import itertools
import threading
import time

import attrs
import numpy as np
import pytest
from test_loading import reply_of

import strata
from strata.experts.locking import choose_locked
from strata.experts.profile import write_profile
from strata.kernels import abi
from strata.kernels.devices.base import Kernel, Launch, PageLockError
from strata.kernels.devices.pool import Calls
from strata.kernels.sizes import GIB, MIB
from strata.kernels.steps import Kind
from strata.planning.card import ReserveWatch
from strata.planning.memory import VRAM_KINDS, bytes_of
from strata.program.program import Shape
from strata.runtime import backend, host_weights
from strata.runtime.expert_copies import ExpertCopies
from support import tiny_models
from support.devices import opener_of, plan
from support.direct import open_direct
from support.emulator import CARD, DRIVERS_OWN_BYTES, EmulatedDevice, build, run_kernel
from support.engines import always_drafting, open_engine
from support.expected import SEEDED

RESERVE_BYTES = 128 * MIB  # that the loader leaves unlocked

# Page locks


def homes_in(table):
    return set(table[table < abi.AT_VRAM].tolist())


def ceiling_for(program, share_of_experts):
    return bytes_of(program, Kind.SHARED) + RESERVE_BYTES + int(share_of_experts * bytes_of(program, Kind.EXPERTS))


@pytest.mark.parametrize("locks_files", [True, False], ids=["the file's pages", "no read-only registration"])
@pytest.mark.parametrize(
    "share, homes",
    [(-1, {abi.AT_RAM}), (0, {abi.AT_RAM}), (0.2, {abi.AT_RAM, abi.AT_LOCKED}), (100, {abi.AT_LOCKED})],
)
async def test_a_ceiling_on_locked_ram_changes_no_reply(models, locks_files, share, homes):
    """Under WSL2 and Windows the driver locks only so much, and at that ceiling it cannot allocate anything else."""
    settings = {"expert_cache": 8, "pcie_frac": 0.6, "conversation_cache_mib": 64}
    expected, blueprint, _ = await reply_of(models["qwen4exp"], "emulator", **settings)
    ceiling_bytes = ceiling_for(blueprint.program, share)
    limited = functools.partial(EmulatedDevice, lockable_bytes=ceiling_bytes, locks_files=locks_files)
    tokens, _, table = await reply_of(models["qwen4exp"], limited, **settings)
    assert tokens == expected
    assert homes_in(table) == homes


async def test_a_budget_that_windows_tells_is_never_run_into(models):
    """Locking until the driver refuses makes the desktop's allocations fail meanwhile."""
    refusals = []

    class Watched(EmulatedDevice):
        def lock(self, host_address, size_bytes, *, read_only):
            address = super().lock(host_address, size_bytes, read_only=read_only)
            refusals.append(address is None)
            return address

    expected, blueprint, _ = await reply_of(models["qwen4exp"], "emulator", expert_cache=0)
    ceiling_bytes = ceiling_for(blueprint.program, 0.6)
    limited = functools.partial(Watched, lockable_bytes=ceiling_bytes, vram_budget_bytes=8 * GIB)
    tokens, _, table = await reply_of(models["qwen4exp"], limited, expert_cache=0)
    assert tokens == expected
    assert 0.45 < np.mean(table == abi.AT_LOCKED) < 0.6 * 7 / 8
    assert not any(refusals)


def without_read_only_locks(device_name):
    device = opener_of(device_name)()
    lock = device.lock
    device.lock = lambda *pages, read_only: None if read_only else lock(*pages, read_only=False)
    return device


@pytest.mark.parametrize("pcie_frac", [0, 1])
def test_nothing_reads_the_files_pages_of_an_expert_that_has_a_locked_copy(tmp_path, cuda, pcie_frac, monkeypatch):
    """If anything did, RAM would hold the expert twice. So the file's are dropped, and here they are then spoilt."""
    (path,) = tiny_models.write(tmp_path / "m.gguf", "granitemoe")
    settings = {"expert_cache": 4, "pcie_frac": pcie_frac}
    with open_direct(path, device=cuda, **settings) as model:
        ((expected, _),) = model.run([[1, 2, 3]], new_tokens=3)
        tensors = model.blueprint.program.tensors.items()
    dropped_bytes = []

    def spoil(weights, buffer, part):
        dropped_bytes.append(len(part))
        with path.open("r+b") as file:
            file.seek(weights._program.tensors[buffer].offset + part.start)
            file.write(b"\xff" * len(part))

    monkeypatch.setattr(host_weights.HostWeights, "drop", spoil)
    with open_direct(path, device=functools.partial(without_read_only_locks, cuda), **settings) as model:
        ((logits, _),) = model.run([[1, 2, 3]], new_tokens=3)
    assert sum(dropped_bytes) == sum(tensor.size_bytes for buffer, tensor in tensors if buffer.kind is Kind.EXPERTS)
    assert np.array_equal(logits, expected)


async def test_copies_that_the_page_file_cannot_back_are_made_fewer(models, monkeypatch):
    def with_up_to_five(slots, *sizes):
        if len(slots) > 5:
            raise OSError("The paging file is too small for this operation to complete")
        return ExpertCopies(slots, *sizes)

    monkeypatch.setattr(host_weights, "ExpertCopies", with_up_to_five)
    limited = functools.partial(EmulatedDevice, locks_files=False)
    _, _, table = await reply_of(models["granitemoe"], limited, expert_cache=0)
    assert homes_in(table) == {abi.AT_RAM, abi.AT_LOCKED}


SHAPE = Shape(layers=10, width=32, streams=1, vocabulary=1, experts=100, used=1, draft_experts=50)


def test_the_locked_experts_are_the_most_used_that_vram_lacks():
    profile = np.random.default_rng(0).permutation(1000)
    is_locked = choose_locked(SHAPE, np.full(1050, 7), profile, cached=400, room_bytes=700)
    ranks = np.flatnonzero(is_locked[profile])
    assert is_locked.sum() == 100
    assert 300 < ranks.min() < 400 < ranks.max() < 500


def test_without_a_profile_every_layer_gets_its_share_of_the_locks():
    """PCIe and the pool can then share each layer's misses."""
    is_locked = choose_locked(SHAPE, np.ones(1050, np.int64), None, cached=400, room_bytes=525)
    assert is_locked[:1000].reshape(10, -1).sum(axis=1).tolist() == [50] * 10
    assert is_locked[1000:].sum() == 25


async def test_a_start_locks_by_the_profile(models, tmp_path):
    program = plan(models["granitemoe"], "emulator", max_context=256, spec=0).program
    profile = np.random.default_rng(0).permutation(program.shape.all_experts)
    write_profile(tmp_path / "profile", program.shape, profile, slots=0)
    limited = functools.partial(EmulatedDevice, lockable_bytes=ceiling_for(program, 0.5), vram_budget_bytes=8 * GIB)
    _, _, table = await reply_of(models["granitemoe"], limited, expert_cache=0, expert_profile=tmp_path / "profile")
    assert table[profile].tolist() == [abi.AT_LOCKED] * 10 + [abi.AT_RAM] * 14


def test_pcie_takes_its_share_of_all_misses_from_those_that_are_locked(models):
    program = plan(models["granitemoe"], "emulator", max_context=256, prefill="0").program
    limited = functools.partial(EmulatedDevice, lockable_bytes=ceiling_for(program, 0.4), vram_budget_bytes=8 * GIB)
    with open_direct(models["granitemoe"], device=limited, expert_cache=0, pcie_frac=0.5) as model:
        model.run([list(range(16))])
    for layer in model.traces[0].swapaxes(0, 1):
        assert len(set(layer["expert"].flat)) >= 10
        assert len(set(layer["expert"][layer["route"] == abi.BY_FETCH])) == 4, "all that are locked"


async def test_the_host_block_is_allocated_before_any_expert_is_locked(models):
    """A real model's experts can take all that the driver will lock. A tiny model's are only treated so."""

    class FilledByAnyLock(EmulatedDevice):
        def allocate_shared(self, size_bytes):
            if self.locked_bytes:
                raise PageLockError("CUDA_ERROR_OUT_OF_MEMORY")
            return super().allocate_shared(size_bytes)

    _, _, table = await reply_of(models["granitemoe"], FilledByAnyLock, expert_cache=0)
    assert (table == abi.AT_LOCKED).all()


async def test_a_ceiling_just_above_the_experts_leaves_the_driver_its_reserve(models):
    program = plan(models["granitemoe"], "emulator", max_context=256, spec=0).program
    ceiling_bytes = bytes_of(program, Kind.SHARED, Kind.EXPERTS) + DRIVERS_OWN_BYTES + 4096
    tokens, _, _ = await reply_of(models["granitemoe"], functools.partial(EmulatedDevice, lockable_bytes=ceiling_bytes))
    assert len(tokens) == 6


async def test_a_driver_that_has_refused_a_lock_gets_some_of_the_experts_back(models):
    """The desktop shares that driver's ceiling, and may need more than the fixed reserve."""
    program = plan(models["qwen4exp"], "emulator", max_context=256, spec=0).program
    limited = functools.partial(EmulatedDevice, lockable_bytes=ceiling_for(program, 0.99))
    _, _, table = await reply_of(models["qwen4exp"], limited, expert_cache=0)
    assert 0.5 < np.mean(table == abi.AT_LOCKED) < 7 / 8


async def test_too_little_locked_ram_is_not_blamed_on_vram(models, caplog):
    with pytest.raises(strata.SetupError, match="too little page-locked RAM"):
        await reply_of(models["granitemoe"], functools.partial(EmulatedDevice, lockable_bytes=1000))
    assert "VRAM" not in caplog.text


# The budget for VRAM


def test_the_plan_keeps_within_the_budget_though_more_vram_is_free(models):
    whole = plan(models["qwen4exp"], "emulator", max_context=256, prefill="0", vram_reserve_mib=0)
    code_bytes = 80 * MIB  # The rest of what the driver takes is in use before the budget is asked for.
    budget_bytes = code_bytes + bytes_of(whole.program, *VRAM_KINDS) + whole.plan.arena_bytes // 2
    limited = functools.partial(EmulatedDevice, vram_budget_bytes=budget_bytes)
    smaller = plan(models["qwen4exp"], limited, max_context=256, prefill="0", vram_reserve_mib=0)
    assert smaller.stages[0].card.free_bytes == budget_bytes
    assert 0 < smaller.plan.expert_cache.slots < whole.plan.expert_cache.slots


async def test_a_start_that_has_spilt_into_ram_is_made_again_with_less(models, caplog):
    requested = []

    class ShrinkingBudget(EmulatedDevice):
        def allocate(self, size_bytes):
            requested.append(size_bytes)
            self.vram_budget_bytes = int(0.9 * requested[0])
            return super().allocate(size_bytes)

    await reply_of(models["qwen4exp"], ShrinkingBudget, prefill="0")
    assert requested[-1] <= 0.9 * requested[0]
    assert "smaller expert cache" in caplog.text


def test_a_budget_that_falls_under_the_use_gets_one_warning():
    device = EmulatedDevice(vram_budget_bytes=2 * GIB)
    device.allocated_bytes = GIB
    watch = ReserveWatch(device, reserve_mib=700)
    assert watch.check(now=0) is None
    device.vram_budget_bytes = GIB + 100 * MIB
    assert "only 100 MiB of VRAM are free" in watch.check(now=10)
    device.vram_budget_bytes = GIB - 300 * MIB
    assert "grants 300 MiB less VRAM than the engine has, and moves the rest into RAM" in watch.check(now=20)
    assert watch.check(now=30) is None


# The watchdog

PATIENCE_S = 0.05
STEP = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)


class SlowDrive:
    """Holds up every nth step of the CPU pool for longer than a window may wait."""

    def __init__(self, monkeypatch):
        self.every = None
        self.held_up = 0
        self._steps = itertools.count(1)
        self._callbacks = []
        construct = Calls.__init__

        def construct_slow(calls, *arguments, by_ticket):
            construct(calls, *arguments, by_ticket=by_ticket)
            for call in calls.table:
                if call.function:
                    self._callbacks.append(STEP(functools.partial(self._run, STEP(call.function))))
                    call.function = ctypes.cast(self._callbacks[-1], ctypes.c_void_p)

        monkeypatch.setattr(Calls, "__init__", construct_slow)

    def _run(self, step, pool, arguments):
        if self.every and next(self._steps) % self.every == 0:
            self.held_up += 1
            time.sleep(3 * PATIENCE_S)
        step(pool, arguments)


@pytest.fixture
def slow_drive(monkeypatch):
    monkeypatch.setattr(backend, "_WATCHDOG_PATIENCE_S", PATIENCE_S)
    return SlowDrive(monkeypatch)


def with_watchdog(device_name):
    device = opener_of(device_name)()
    device.card = attrs.evolve(device.card, has_watchdog=True)
    return device


@pytest.mark.parametrize("depth", [0, 3], ids=["a window queued behind", "drafts"])
@pytest.mark.slow_on_emulator
async def test_a_slow_drive_changes_no_reply_and_fails_none(tmp_path, cuda, slow_drive, monkeypatch, depth):
    """The model has recurrent state, which a window that is run twice must not take its replayed rows into twice."""
    path = tiny_models.write_with_draft_layer(tmp_path, "qwen4exp")
    repeated = collections.Counter()
    start_again = backend.Backend.start_again

    def count_and_start_again(self, window, has_ended):
        repeated["with a window queued"] += any(buffers.serial > window.serial for buffers in self._buffers)
        repeated["in all"] += 1
        return start_again(self, window, has_ended=has_ended)

    monkeypatch.setattr(backend.Backend, "start_again", count_and_start_again)
    settings = {"max_context": 256, "expert_cache": 0, "pcie_frac": 0, "spec_min_p": 0, "prompt_cache": 0}
    opener = functools.partial(with_watchdog, cuda)
    async with open_engine(path, cuda, **settings) as engine:
        expected = await engine.complete([1, 2, 3], max_tokens=10, **SEEDED)
    async with open_engine(path, opener, new_depth_tuner=always_drafting(depth), **settings) as engine:
        slow_drive.every = 7
        reply = await engine.complete([1, 2, 3], max_tokens=10, **SEEDED)
    assert reply.tokens == expected.tokens
    assert repeated["in all"] >= 3
    assert repeated["with a window queued"] > 0 or depth


def test_no_kernel_waits_for_a_pool_that_is_held_up(models, slow_drive, monkeypatch):
    """The pool is held up until the GPU has run the whole window, which a kernel that went on waiting would prevent."""
    gpu_has_ended = threading.Event()
    monkeypatch.setattr(time, "sleep", lambda seconds: gpu_has_ended.wait(10) if seconds else None)

    class Watched(EmulatedDevice):
        def flush(self):
            began_at = time.perf_counter()
            self._compute.advance(len(self._compute.queue))
            busy_s.append(time.perf_counter() - began_at)
            gpu_has_ended.set()

    busy_s = []
    opener = functools.partial(Watched, has_watchdog=True)
    with open_direct(models["qwen4exp"], device=opener, expert_cache=0, pcie_frac=0) as model:
        ((expected, _),) = model.run([[1]], new_tokens=3)
        gpu_has_ended.clear()
        slow_drive.every = 1
        run_window = model.window
        monkeypatch.setattr(model, "window", lambda runs: gpu_has_ended.clear() or run_window(runs))
        ((logits, _),) = model.run([[1]], new_tokens=3)
    assert slow_drive.held_up >= 3
    assert max(busy_s) < 2
    assert np.array_equal(logits, expected)


@pytest.mark.parametrize(
    "patience_s, counted_after_s, fault",
    [(abi.DEADLINE_S, 2.5, abi.FAULT_NONE), (PATIENCE_S, 15, abi.FAULT_GPU_LATE)],
    ids=["for as long as the pool may take", "and not much longer"],
)
@pytest.mark.slow
def test_a_block_waits_for_another_block(patience_s, counted_after_s, fault):
    """The other block may itself be waiting for the pool. The emulator runs one block at a time, so a thread counts."""
    kernel = Kernel(str(build.HERE / "waiter.cu"), "waiter", "Waiter", (("THREADS", 32), ("REGISTERS", 64)))
    launch = Launch(kernel, grid=(1, 1, 1), threads=32, shared_bytes=0)
    counter = ctypes.c_uint32()
    mailbox = abi.Mailbox(patience_ns=int(patience_s * 1e9))
    arguments = (ctypes.c_void_p * 2)(ctypes.addressof(counter), ctypes.addressof(mailbox))
    build.entry(kernel, CARD.target)
    counting = threading.Timer(counted_after_s, setattr, (counter, "value", 1))
    counting.start()
    run_kernel(CARD, launch, launch.grid, ctypes.byref(arguments), clock=None, must_await=False)
    counting.cancel()
    assert mailbox.fault == fault
