"""The graphs that a decode window is made of on a GPU.

A graph has fixed launches, so there is one for each of a few capacities of rows, and a window takes the smallest that
holds it. It runs the model's graph, then one for each depth of its draft chain, and then the graph that finishes it.
If the model is split, the last stage runs all of those, and each earlier one only its own part of the model.
"""

import functools
from typing import NamedTuple

import attrs

from strata.kernels import abi
from strata.kernels.devices.base import Card, Launch
from strata.kernels.launch.base import DecodeStep
from strata.program.program import Program

CAPACITIES = (1, 2, 4, 8, 16)
_MODEL = 0
_FINISH = abi.MAX_DRAFTS + 1


class GraphKey(NamedTuple):
    capacity: int  # of rows
    part: int  # of a window: _MODEL, a depth of the draft chain from 1 on, or _FINISH


Graphs = dict[GraphKey, list[tuple[Launch, DecodeStep]]]


def _capacity_for(rows: int) -> int:
    return next(capacity for capacity in CAPACITIES if capacity >= rows)


@functools.cache
def graphs_for_window(rows: int, sequences: int, draft_depth: int) -> tuple[GraphKey, ...]:
    """Returns a window's graphs in order. Its draft chain has one row for each sequence."""
    chain = [GraphKey(_capacity_for(sequences), depth) for depth in range(1, draft_depth + 1)]
    return (GraphKey(_capacity_for(rows), _MODEL), *chain, GraphKey(1, _FINISH))


def plan_graphs(program: Program, card: Card) -> Graphs:
    """Returns the launches of every graph that a stage can need. Raises ShapeError if the card is too small."""
    card = attrs.evolve(card, multiprocessors=card.multiprocessors - program.limits.prefetch_blocks)
    steps_of = {GraphKey(capacity, _MODEL): program.steps for capacity in CAPACITIES}
    if program.has_head:
        steps_of[GraphKey(1, _FINISH)] = [program.finish]
    for sequences in range(1, program.limits.slots + 1):
        for depth, steps in enumerate(program.draft_chain, 1):
            steps_of[GraphKey(_capacity_for(sequences), depth)] = steps
    return {
        key: [(launch, step) for step in steps for launch in step.launches(key.capacity, card)]
        for key, steps in steps_of.items()
    }
