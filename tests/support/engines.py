"""Starts an engine with stand-ins, which go in through the engine's own Hooks."""

import os

import attrs

from strata.api.embedded.start import Hooks, start_engine
from strata.scheduling.depth_tuner import DepthTuner
from strata.settings.configuration import Configuration
from strata.settings.sources import read_keywords
from support.devices import gpus_of, setting_for


def open_engine(model, device="cpu", **options):
    """Is `strata.open_engine` under trio, for a device as support.devices names it. It also takes Hooks' fields."""
    hooks = {name: options.pop(name) for name in attrs.fields_dict(Hooks) if name in options}
    configuration = Configuration.load(read_keywords(os.fspath(model), {"device": setting_for(device), **options}))
    open_gpu, list_cards, _ = gpus_of(device)
    return start_engine(
        configuration, Hooks(**{"open_gpu": open_gpu, "list_cards": list_cards, **hooks}), pin_thread=False
    )


def always_drafting(depth):
    """Returns a tuner's class. Whether drafts pay is a matter of timing, which most tests must not depend on."""

    class FixedDepth(DepthTuner):
        def depth(self, source, sequences, room, draft_steps=None):
            return min(depth, self.most)

    return FixedDepth
