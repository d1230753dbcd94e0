"""Whole logits of prompts and replies, from a back end without the actors."""

import contextlib
from pathlib import Path

import numpy as np

from strata.benchmarks import direct
from strata.kernels import abi
from strata.planning.blueprint import make_blueprint
from strata.planning.card import open_hardware
from strata.scheduling.batch import Batch
from strata.scheduling.prefix_cache import PrefixCache, PrefixCacheLimits
from strata.scheduling.prompt import Prompt
from strata.scheduling.sequence import Sequence
from strata.settings.fields import Settings
from support.devices import gpus_of, setting_for


class Model:
    """`traces` has the picks of each window of the last `run`, and `last_window` that window's buffers."""

    def __init__(self, runner):
        self.runner = runner
        self.blueprint = runner.blueprint
        self.traces = []
        self.last_window = None

    def window(self, runs, outputs=None):
        """Runs a window, and returns its logits."""
        self.last_window = self.runner.window(runs)
        self.traces.append(self.last_window.trace().picks)
        return self.runner.backend.logits(outputs or sum(run.scored + run.sampled for run in runs))

    def routes(self):
        """Returns the routes that the picks of `traces` took. A fetch counts as one, whether or not it began early."""
        taken = {int(route) for trace in self.traces for route in trace["route"].flat}
        return {abi.BY_FETCH if route == abi.BY_PREFETCH else route for route in taken}

    def run(self, prompts, new_tokens=0, pictures=(), **options):
        """Returns, for each prompt, the logits at every position and the tokens that follow. They share windows."""
        self.traces = []
        blueprint = self.blueprint
        batch = Batch(blueprint.program.limits, PrefixCache(PrefixCacheLimits()))
        sampling = blueprint.sampling.with_options({"temperature": 0, **options})
        sequences = []
        for number, prompt in enumerate(prompts):
            for_device = sampling.for_device(len(prompt), blueprint.tokenizer.size, ())
            end = len(prompt) + max(new_tokens - 1, 0)
            sequences.append(Sequence(number, Prompt.of(prompt), for_device, end=end, scored=1, pictures=pictures))
            batch.add(sequences[-1])

        logits = {sequence: [] for sequence in sequences}
        while window := batch.next_window():
            rows = iter(self.window(list(window.values())))
            for sequence, outcome in zip(window, self.last_window.outcomes(), strict=True):
                logits[sequence] += [next(rows) for _ in outcome.choices]
                sequence.commit(outcome)
                if sequence.read == sequence.end:
                    batch.remove(sequence)
        return [
            (np.array(logits[sequence]), sequence.tokens[len(prompt) :][:new_tokens])
            for sequence, prompt in zip(sequences, prompts, strict=True)
        ]


@contextlib.contextmanager
def open_direct(path, instruction_set=None, device="cpu", **settings):
    """Without the actors there are no prefill passes, so none are planned."""
    settings = Settings(**{"device": setting_for(device), "max_context": 256, "mtp": "off", "prefill": "0", **settings})
    with open_hardware(settings, gpus_of(device)) as opened:
        blueprint = make_blueprint(Path(path), settings, opened.hardware)
        with direct.open_direct(blueprint, opened.devices, instruction_set) as runner:
            yield Model(runner)


def errors(logits, expected):
    """Returns the relative L2 error over all positions, and that at the worst position."""
    difference = logits[: len(expected)] - expected
    by_position = np.linalg.norm(difference, axis=1) / np.linalg.norm(expected, axis=1)
    return np.linalg.norm(difference) / np.linalg.norm(expected), by_position.max()
