"""Experts that cross PCIe before their layer has picked them."""

import ctypes
import functools

import attrs
import numpy as np
import pytest

from strata.experts.placement import Placement
from strata.kernels import abi
from strata.kernels.launch import matvec
from support import tiny_models
from support.devices import available, plan
from support.direct import errors, open_direct
from support.emulator import EmulatedDevice
from support.expected import DATA, DEEPSEEK, SIXTEEN_BIT

PROMPT = np.load(DATA / "qwen4exp.npz")["tokens"][:6]
PIECE_BYTES = 2048
PIECE_BITS = 20
CACHE_LINE_BYTES = 128


class Prefetching(EmulatedDevice):
    """Has the fewest multiprocessors with which some are spared for prefetching."""

    def __init__(self):
        super().__init__()
        self.card = attrs.evolve(self.card, multiprocessors=16)


class Slow(Prefetching):
    """Its prefetcher gets no further than a few pieces, and what follows them in the buffer is wrong."""

    def __init__(self, pieces):
        super().__init__()
        self.pieces = pieces

    def run_beside(self, launch, arguments):
        super().run_beside(launch, arguments)
        progress = abi.PrefetchSignals.from_address(arguments.prefetch_signals).progress
        furthest = min(progress[warp] % (1 << PIECE_BITS) for warp in range(32 * arguments.prefetch_blocks))
        if furthest > self.pieces:
            progress[5] = progress[5] >> PIECE_BITS << PIECE_BITS | self.pieces
            layer = abi.PrefetchSignals.from_address(arguments.prefetch_signals).request % (abi.TICKET_END + 1) // 2
            first = abi.Guesses.from_address(arguments.guesses + layer * ctypes.sizeof(abi.Guesses)).matrix[0]
            buffer = first.target - first.source % CACHE_LINE_BYTES
            ctypes.memset(buffer + self.pieces * PIECE_BYTES, 0x55, (furthest - self.pieces) * PIECE_BYTES)


class Serial(Prefetching):
    """Runs a graph's branches one after the other, the prefetcher first, and notes when that has waited."""

    def __init__(self):
        super().__init__()
        self.silent_windows = []

    def launch_graph(self, graph):
        launches, clock = graph
        for launch, arguments in launches:
            if launch.runs_beside:
                self._compute.add(functools.partial(self.run_beside, launch, arguments))
        super().launch_graph(([one for one in launches if not one[0].runs_beside], clock))

    def run_beside(self, launch, arguments):
        super().run_beside(launch, arguments)
        self.silent_windows.append(abi.PrefetchSignals.from_address(arguments.prefetch_signals).silent_windows)


@pytest.fixture(scope="module")
def quantised(tmp_path_factory):
    return tiny_models.write(tmp_path_factory.mktemp("q8") / "m.gguf", "qwen4exp", kind="Q8_0")[0]


def answer_and_picks(model, device, **settings):
    with open_direct(model, device=device, expert_cache=12, **settings) as direct:
        ((logits, tokens),) = direct.run([PROMPT], 8, temperature=1, seed=5)
        return (logits.tobytes(), tuple(tokens)), np.concatenate(direct.traces)


@pytest.mark.slow_on_emulator
def test_prefetching_changes_no_bit(quantised, cuda):
    device = Prefetching if cuda == "emulator" else available(cuda)
    without, picks_without = answer_and_picks(quantised, device, pcie_frac=0.0)
    answer, picks = answer_and_picks(quantised, device, pcie_frac=0.5)
    assert not (picks_without["route"] == abi.BY_PREFETCH).any()
    is_prefetched = picks["route"] == abi.BY_PREFETCH
    assert is_prefetched[:, 1:].any() and not is_prefetched[:, 0].any()
    assert answer == without


@pytest.mark.slow
@pytest.mark.parametrize("pieces", [1, 2, 5])
def test_a_fetch_completes_what_the_prefetcher_has_begun(quantised, pieces):
    without, _ = answer_and_picks(quantised, Prefetching, pcie_frac=0.0)
    answer, picks = answer_and_picks(quantised, functools.partial(Slow, pieces), pcie_frac=0.5)
    assert (picks["route"] == abi.BY_PREFETCH).any()
    assert answer == without


@pytest.mark.slow_on_emulator
def test_a_prefetched_expert_lands_whole(quantised, cuda, monkeypatch):
    """Every expert misses, and every window is offered all the slots."""
    device = Prefetching if cuda == "emulator" else available(cuda)
    landed_routes = set()
    with open_direct(quantised, device=device, expert_cache=24) as direct:
        runner = direct.runner
        shape = direct.blueprint.program.shape
        classes = direct.blueprint.plan.expert_cache.classes
        offers = [tuple(abi.AT_VRAM + offset // abi.SLOT_UNIT for offset in one.offsets[-12:]) for one in classes]
        words = Placement.pack(shape, 1, [1.0], np.array(runner.loaded.homes, np.uint32), offers, None, ()).words

        def checked_window(runs):
            window = runner.placed_window(runs, words)
            trace = window.trace()
            has_landed = trace.flat("landed") >= abi.AT_VRAM
            landed_routes.update(trace.flat("route")[has_landed].tolist())
            swaps = np.column_stack([trace.experts(shape), trace.flat("landed")])[has_landed]
            copies = runner.loaded.weights.copies_for(swaps, runner.backend.memory.arenas[0])
            for target, source, size_bytes in copies.tolist():
                assert runner.backend.devices[0].read(target, size_bytes) == ctypes.string_at(source, size_bytes)
            return window

        monkeypatch.setattr(runner, "window", checked_window)
        direct.run([PROMPT[:1]], 8, temperature=1, seed=5)
    assert landed_routes == {abi.BY_FETCH, abi.BY_PREFETCH}


@pytest.mark.slow
def test_a_driver_that_runs_the_branches_in_turn_changes_no_bit(quantised):
    device = Serial()
    without, _ = answer_and_picks(quantised, Prefetching, pcie_frac=0.0)
    answer, picks = answer_and_picks(quantised, lambda: device, pcie_frac=0.5)
    assert not (picks["route"] == abi.BY_PREFETCH).any()
    assert device.silent_windows[:3] == [1, 2, 3]
    assert answer == without


def test_no_multiprocessor_is_spared_if_the_experts_fit(quantised):
    def prefetch_blocks(**settings):
        return plan(quantised, Prefetching, **settings).program.limits.prefetch_blocks

    assert prefetch_blocks(expert_cache=12) == 2
    assert prefetch_blocks() == 0


@pytest.mark.slow
def test_deepseeks_biased_router_guesses_too(cuda, monkeypatch):
    """As at the real width, the routers go by slices."""
    monkeypatch.setattr(matvec, "_MOST_UNSLICED_COLUMNS", 128)
    oracle = np.load(DEEPSEEK.with_name("deepseek41.npz"))
    device = Prefetching if cuda == "emulator" else cuda
    with open_direct(DEEPSEEK, device=device, expert_cache=0, pcie_frac=1.0) as model:
        ((logits, _),) = model.run([oracle["tokens"][:4]])
    assert errors(logits, oracle["logits"][:4])[1] < SIXTEEN_BIT[1]
    if cuda == "emulator":  # A real card may finish such a small layer before a piece has arrived.
        assert (model.traces[0]["route"] == abi.BY_PREFETCH).any()
