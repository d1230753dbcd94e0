"""Measures PCIe and the CPU pool on the model's own experts, for the self-test's report."""

import contextlib
import time

import numpy as np

from strata.kernels import abi
from strata.kernels.ops.moe import RunExperts
from strata.kernels.sizes import MIB
from strata.self_test.reference import Reference
from strata.self_test.rig import Rig

_TIMED_BYTES = 256 * MIB  # This is more than a CPU's caches hold.
_MOST_COPIED_EXPERTS = 256


def _layers(rig: Rig) -> list[RunExperts]:
    return [step for step in rig.program.steps if isinstance(step, RunExperts)]


def pcie_bytes_per_s(rig: Rig) -> float:
    """Times copies of the stage's first layer's page-locked experts into VRAM, or of its others if it has none."""
    staging = _layers(rig)[0].staging
    assert staging
    weights = rig.loaded.weights
    layer = rig.program.own_layers.start
    numbers = np.array(rig.program.shape.numbers(layer))
    locked = numbers[weights.is_locked[numbers]]
    count = min(_TIMED_BYTES // rig.program.layers[layer].slot_bytes + 1, _MOST_COPIED_EXPERTS)
    experts = np.resize(locked if len(locked) else numbers, count)
    swaps = np.column_stack([experts, np.full(count, abi.AT_VRAM)])
    copies = weights.copies_for(swaps, arena=rig.on_device[staging.buffer]).tolist()
    rig.upload(copies)  # The first time may have to wait for the drive.
    began_at = time.perf_counter()
    rig.upload(copies)
    return float(sum(size_bytes for _, _, size_bytes in copies) / (time.perf_counter() - began_at))


def pool_bytes_per_s(rig: Rig) -> float:
    """Times the pool on one row's experts in each of the first layers, as if all had missed."""
    used = rig.program.shape.used
    steps = _layers(rig)[: _TIMED_BYTES // (used * rig.program.layers[0].slot_bytes) + 1]
    host_jobs = steps[0].host_jobs
    assert host_jobs
    with contextlib.closing(Reference(rig)) as reference:
        jobs = reference.words(host_jobs.buffer, range(host_jobs.buffer.size_bytes)).view(abi.Job)[:used]
        jobs["expert"] = jobs["pick"][:, 0] = np.arange(used)
        jobs["count"] = 1
        jobs["place"] = abi.AT_RAM
        for _ in range(2):  # The first time may have to wait for the drive.
            before = rig.pool.totals()
            for step in steps:
                reference.run(step)
    work = rig.pool.totals().since(before)
    return 1e9 * work.expert_bytes / work.nanoseconds
