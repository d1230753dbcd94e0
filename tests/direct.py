"""Runs windows on a back end without the actors, to see whole logits and to place experts at will."""

import contextlib
import select
from pathlib import Path

import numpy as np

from strata.backend import Backend
from strata.batching import Batch, Sequence, commit
from strata.blueprint import draw_up
from strata.expert_cache import ExpertCache
from strata.host_weights import HostWeights
from strata.kernels import native
from strata.kernels.abi import C
from strata.settings import Settings


class Direct:
    def __init__(self, blueprint, weights, pool):
        self.blueprint, self.weights, self.pool, self.device = blueprint, weights, pool, blueprint.device
        self.traces = []
        self.backend = Backend(blueprint, weights, pool)
        if self.device:
            shape = blueprint.program.shape
            self.cache = ExpertCache(shape, blueprint.plan, [C.AT_LOCKED] * shape.layers, blueprint.profile)
            self.swap(self.cache.first_fill())

    def swap(self, swaps):
        for swap in swaps:
            target = self.backend.arena + (swap.place - C.AT_VRAM) * C.SLOT_UNIT
            for pointer, size in self.blueprint.program.expert_parts(swap.expert):
                self.device.copy_ahead([(target, self.weights.host[pointer.buffer] + pointer.offset, size)])
                target += size
        self.device.finish_copies()
        self.cache.swapped(swaps)

    def window(self, runs, outputs=None):
        """Returns the logits. Notes in `traces` how the experts were served."""
        words = None
        if self.device:
            share = self.blueprint.settings.pcie_frac
            placement = self.cache.publish(0.5 if share is None else share)
            words = placement.words
        self.flight = self.backend.start(runs, words)
        assert select.select([self.pool.done_fd], [], [], 60)[0]
        self.pool.acknowledge()
        assert self.backend.fault == C.FAULT_NONE
        self.traces.append(self.flight.trace())
        if self.device:
            self.swap(self.cache.observe(self.traces[-1], placement, swap_cost=1))
        return self.backend.logits(outputs or sum(run.scored + run.sampled for run in runs))

    def run(self, prompts, new_tokens=0, **options):
        """For each prompt, the logits at every position and the tokens that follow. The prompts share windows."""
        self.traces = []
        tokenizer, batch = self.blueprint.tokenizer, Batch(self.blueprint.program.limits)
        sampling = self.blueprint.sampling.with_options({"temperature": 0, **options})
        sequences = {
            Sequence(
                list(map(int, p)), sampling.for_device(len(p), tokenizer.size, ()), 1, len(p) + max(new_tokens - 1, 0)
            ): p
            for p in prompts
        }
        logits = {sequence: [] for sequence in sequences}
        for sequence in sequences:
            batch.add(sequence)
        while batch:
            window = batch.next_window()
            rows = iter(self.window(list(window.values())))
            for sequence, outcome in zip(window, self.flight.outcomes(), strict=True):
                logits[sequence] += [next(rows) for _ in outcome.choices]
                commit(sequence, outcome)
                if sequence.read == sequence.end:
                    batch.remove(sequence)
        return [(np.array(logits[s]), s.tokens[len(prompt) :][:new_tokens]) for s, prompt in sequences.items()]


@contextlib.contextmanager
def open_direct(path, instruction_set=None, **settings):
    with contextlib.ExitStack() as owned:
        blueprint = owned.enter_context(draw_up(Path(path), Settings(**{"max_context": 256, "mtp": "off", **settings})))
        weights = owned.enter_context(contextlib.closing(HostWeights(blueprint.program)))
        if blueprint.device:
            owned.callback(blueprint.device.close)
            weights.lock_experts(blueprint.device, 1 << 40)
        pool = owned.enter_context(
            contextlib.closing(native.Pool(instruction_set or native.instruction_sets()[0], blueprint.pool.cpus))
        )
        yield Direct(blueprint, weights, pool)


def errors(logits, expected):
    """Relative L2 over all positions, and at the worst position."""
    difference = logits[: len(expected)] - expected
    by_position = np.linalg.norm(difference, axis=1) / np.linalg.norm(expected, axis=1)
    return np.linalg.norm(difference) / np.linalg.norm(expected), by_position.max()
