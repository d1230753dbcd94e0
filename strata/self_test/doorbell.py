"""Tries the doorbell and fetches, in real windows with the model's real experts."""

import numpy as np
from numpy.typing import NDArray

from strata.kernels import abi
from strata.scheduling.runs import Run
from strata.self_test.mismatch import MismatchError
from strata.self_test.rig import Rig


def check_doorbell_and_fetches(rig: Rig) -> int:
    """Raises MismatchError unless a token's logits are the same whether the pool takes its experts or the GPU fetches.

    The window goes through every stage, but only the rig's fetches. Returns how often, which is 0 if none of its
    experts is page-locked.
    """
    sequence = rig.sequence(slot=0)
    end = rig.program.limits.context
    run = Run(slot=0, position=0, tokens=rig.tokens(1), pages=(0,), end=end, replay=0, sampling=sequence.sampling)
    by_pool, _ = _logits_and_fetches(rig, run, pcie_share=0)
    by_fetches, fetches = _logits_and_fetches(rig, run, pcie_share=1)
    if not np.array_equal(by_pool, by_fetches, equal_nan=True):
        raise MismatchError(
            "the kernel experts gives one result when it fetches from page-locked RAM, and another when it rings the "
            "doorbell for the CPU pool"
        )
    return fetches


def _logits_and_fetches(rig: Rig, run: Run, pcie_share: float) -> tuple[NDArray[np.float32], int]:
    rig.check_cancelled()
    window = rig.backend.run([run], rig.placement(np.array(rig.loaded.homes, np.uint32), pcie_share))
    rig.await_idle()
    rig.check_reads()
    if rig.backend.fault:
        rig.backend.fault = abi.FAULT_NONE
        raise MismatchError("the doorbell that the kernels route and finish ring does not reach the CPU pool")
    return rig.backend.logits(1), int(np.isin(window.trace().picks["route"], (abi.BY_PREFETCH, abi.BY_FETCH)).sum())
