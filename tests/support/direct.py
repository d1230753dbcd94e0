"""Whole logits of prompts and replies, from a back end without the actors."""

import contextlib
from pathlib import Path

import numpy as np

from strata.benchmarks import direct
from strata.planning.blueprint import draw_up
from strata.scheduling.batch import Batch, Sequence
from strata.scheduling.prefix_store import Store, StoreLimits
from strata.settings.fields import Settings


class Model:
    def __init__(self, runner):
        self.runner, self.blueprint, self.traces = runner, runner.blueprint, []

    def window(self, runs, outputs=None):
        """Returns the logits. Notes in `traces` how the experts were served."""
        self.flight = self.runner.window(runs)
        self.traces.append(self.flight.trace().picks)
        return self.runner.backend.logits(outputs or sum(run.scored + run.sampled for run in runs))

    def run(self, prompts, new_tokens=0, **options):
        """For each prompt, the logits at every position and the tokens that follow. The prompts share windows."""
        self.traces = []
        tokenizer, batch = self.blueprint.tokenizer, Batch(self.blueprint.program.limits, Store(StoreLimits()))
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
        while window := batch.next_window():
            rows = iter(self.window(list(window.values())))
            for sequence, outcome in zip(window, self.flight.outcomes(), strict=True):
                logits[sequence] += [next(rows) for _ in outcome.choices]
                sequence.commit(outcome)
                if sequence.read == sequence.end:
                    batch.remove(sequence)
        return [(np.array(logits[s]), s.tokens[len(prompt) :][:new_tokens]) for s, prompt in sequences.items()]


@contextlib.contextmanager
def open_direct(path, instruction_set=None, **settings):
    with (
        draw_up(Path(path), Settings(**{"max_context": 256, "mtp": "off", "prefill": "0", **settings})) as blueprint,
        direct.open_direct(blueprint, instruction_set) as runner,
    ):
        yield Model(runner)


def errors(logits, expected):
    """Relative L2 over all positions, and at the worst position."""
    difference = logits[: len(expected)] - expected
    by_position = np.linalg.norm(difference, axis=1) / np.linalg.norm(expected, axis=1)
    return np.linalg.norm(difference) / np.linalg.norm(expected), by_position.max()
