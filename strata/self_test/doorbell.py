"""Tries the doorbell, fetches and graphs, in real windows with the model's real experts."""

import logging

import numpy as np
from numpy.typing import NDArray

from strata.kernels import abi
from strata.scheduling.runs import Run
from strata.self_test.mismatch import MismatchError
from strata.self_test.rig import Rig

log = logging.getLogger(__name__)

_GRAPH_TRIALS = 4  # Each of the two sets of buffers then has its graph run, and replayed with another token.


def _first_run(rig: Rig) -> Run:
    """Returns a run that begins a sequence with a random token."""
    sampling = rig.sequence(slot=0).sampling
    end = rig.program.limits.context
    return Run(slot=0, position=0, tokens=rig.tokens(1), pages=(0,), end=end, replay=0, sampling=sampling)


def give_up_graphs_if_wrong(rig: Rig) -> None:
    """Makes the back end launch kernel by kernel from now on, unless graphs give the very same logits.

    Raises MismatchError if a window fails even without a graph.
    """
    backend = rig.backend
    runs = [_first_run(rig) for _ in range(_GRAPH_TRIALS)]
    backend.uses_graphs = False
    expected = [_logits_and_fetches(rig, run, pcie_share=0)[0] for run in runs]

    backend.uses_graphs = True
    found = (_logits_and_fetches(rig, run, pcie_share=0)[0] for run in runs)
    try:
        backend.uses_graphs = all(np.array_equal(*pair, equal_nan=True) for pair in zip(found, expected, strict=True))
    except MismatchError:
        backend.uses_graphs = False
    if not backend.uses_graphs:
        log.warning("this driver's graphs give wrong results, so kernels are launched one by one, which is slower")
        rig.clear()


def check_doorbell_and_fetches(rig: Rig) -> int:
    """Raises MismatchError unless a token's logits are the same whether the pool takes its experts or the GPU fetches.

    The window goes through every stage, but only the rig's fetches. Returns how often, which is 0 if none of its
    experts is page-locked.
    """
    run = _first_run(rig)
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
