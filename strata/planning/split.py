"""Chooses which layers each card gets, and judges whether a further card pays. This is arithmetic only.

The cards take turns with a window, so its time is the sum of theirs. A card's time is that of reading its dense weights
and its hits from VRAM, and its misses from RAM or the drive. That is a rough guess, which only has to rank the choices.
"""

import bisect
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from strata.errors import SetupError
from strata.experts.usage import share_of_picks
from strata.kernels.devices.base import Card
from strata.kernels.steps import Buffer, Kind
from strata.planning import memory
from strata.program.forward import buffers_of
from strata.program.program import CACHES, Program
from strata.settings.fields import Settings

Split = tuple[int, ...]  # the first layer of each card but the first

_TYPICAL_VRAM_BYTES_PER_S = 500e9  # for a card that does not tell its own speed
_MISS_BYTES_PER_S = 35e9  # PCIe 4 and eight cores together
_DRIVE_BYTES_PER_S = 2e9
_HAND_OVER_S = 50e-6  # from one card to the next
_UNEVENNESS_S = 1e-12  # times the square of a card's layers. It only breaks ties, for the sake of prefill.
_LEAST_GAIN_TO_MENTION = 1.1


class _Cost(NamedTuple):
    """What speaks against giving some layers to some cards, the gravest first."""

    missing_bytes: int
    cards_without_passes: int
    seconds: float  # of a window with one row

    def plus(self, other: "_Cost") -> "_Cost":
        return _Cost(
            self.missing_bytes + other.missing_bytes,
            self.cards_without_passes + other.cards_without_passes,
            self.seconds + other.seconds,
        )


def possible_first_layers(program: Program) -> list[int]:
    """Returns the layers with which a later card may begin: those from which on none uses an earlier one's caches."""
    ends = program.layer_ends
    record_ends = {cache.kind: [end.record_bytes[cache.kind] for end in ends] for cache in CACHES}
    possible = set(range(1, len(ends)))
    for layer, operations in enumerate(_operations_by_layer(program)):
        steps = [step for operation in program.operations[operations] for step in operation.steps]
        for pointer in itertools.chain.from_iterable(step.pointers() for step in steps):
            if pointer.buffer.kind in record_ends:
                owner = bisect.bisect_right(record_ends[pointer.buffer.kind], pointer.offset)
                possible -= set(range(owner + 1, layer + 1))
    return sorted(possible)


def _operations_by_layer(program: Program) -> list[slice]:
    """The embedding counts as part of the first layer, and the head and the draft layer as part of the last."""
    bounds = [0, *(end.operations for end in program.layer_ends[:-1]), len(program.operations)]
    return list(itertools.starmap(slice, itertools.pairwise(bounds)))


class SplitPlanner:
    """Estimates the splits of one program, which must not be split itself."""

    def __init__(self, program: Program, settings: Settings, ram_bytes: int, least_pass_bytes: int) -> None:
        self._program = program
        self._settings = settings
        self._ram = memory.plan_ram(program, settings, ram_bytes)
        self._least_pass_bytes = least_pass_bytes
        self._common_bytes = memory.bytes_of(program, Kind.CONSTANT, Kind.SCRATCH)
        self._all_experts_bytes = program.expert_bytes(program.own_layers)
        self._first_layers = possible_first_layers(program)

        steps_by_layer = [
            [step for operation in program.operations[operations] for step in operation.steps]
            for operations in _operations_by_layer(program)
        ]
        steps_by_layer[-1] += itertools.chain.from_iterable(program.draft_chain[:1])
        self._weights: list[set[Buffer]] = [
            {buffer for buffer in buffers_of(steps) if buffer.kind is Kind.WEIGHTS} for steps in steps_by_layer
        ]

        # What the caches of the layers before each layer take at their largest
        records = [end.record_bytes for end in program.layer_ends[:-1]] + [program.record_bytes]
        self._caches_before = [0] + [
            sum(record[cache.kind] * cache.records_in_arena(program.limits) for cache in CACHES) for record in records
        ]

    def choose(self, cards: Sequence[Card]) -> Split:
        """Returns the split that --layer-split names, or else the best. Raises SetupError if there is none."""
        if len(cards) > 1 + len(self._first_layers):
            raise SetupError(
                f"This model can be split over at most {1 + len(self._first_layers)} cards, and not over {len(cards)}. "
                "Name fewer."
            )
        named = self._settings.first_layers
        if not named:
            return self._best(cards)[1]
        if len(named) != len(cards) - 1 or named != tuple(sorted(set(named) & set(self._first_layers))):
            raise SetupError(
                f"--layer-split is {self._settings.layer_split}, but must be auto or the first layer of each card "
                f"after the first: {len(cards) - 1} of {_listed(self._first_layers)}, in rising order."
            )
        return named

    def verdict(self, cards: Sequence[Card], split: Split) -> str | None:
        """Returns a warning if one of the cards would be faster alone than all are with this split."""
        layers = _layers_of(split, self._program.shape.layers)
        together = functools.reduce(_Cost.plus, map(self._cost, itertools.count(), cards, layers))
        alone = [self._cost(number, card, self._program.own_layers) for number, card in enumerate(cards)]
        if min(alone) > together:
            return None
        best = cards[alone.index(min(alone))]
        return f"{best.label} alone would probably decode faster, so the split only slows things down"

    def advice(self, card: Card, unused: Sequence[Card]) -> str | None:
        """Returns a sentence about the unused card that would help this one most, if any would."""
        if not self._first_layers:
            return None
        alone = self._cost(0, card, self._program.own_layers)
        seconds = {}
        for other in unused:
            cost, _ = self._best([card, other])
            if not cost.missing_bytes and cost.cards_without_passes <= alone.cards_without_passes:
                seconds[other] = cost.seconds
        best = min(seconds, key=seconds.__getitem__, default=None)
        if best is None or alone.seconds < _LEAST_GAIN_TO_MENTION * seconds[best]:
            return None
        return f"{best.label} is unused, and would probably speed up decoding. Try --gpu {card.number},{best.number}"

    def _best(self, cards: Sequence[Card]) -> tuple[_Cost, Split]:
        all_layers = self._program.shape.layers

        @functools.cache
        def best_from(number: int, first: int) -> tuple[_Cost, Split]:
            """Gives the layers from `first` on to the cards from `number` on."""
            later_cards = len(cards) - 1 - number
            if not later_cards:
                return self._cost(number, cards[number], range(first, all_layers)), ()
            choices = []
            ends = [layer for layer in self._first_layers if layer > first]
            for end in ends[: len(ends) + 1 - later_cards]:
                later_cost, later_split = best_from(number + 1, end)
                cost = self._cost(number, cards[number], range(first, end))
                choices.append((cost.plus(later_cost), (end, *later_split)))
            return min(choices)

        return best_from(0, 0)

    def _cost(self, number: int, card: Card, layers: range) -> _Cost:
        """Returns the cost of these layers on a card. `number` says which of the caps of --vram applies."""
        program = self._program
        shape = program.shape
        dense_bytes = sum(buffer.size_bytes for buffer in set().union(*self._weights[layers.start : layers.stop]))
        fixed_bytes = memory.driver_bytes(program, card, self._ram) + self._common_bytes + dense_bytes
        arena_bytes = memory.vram_budget(self._settings, number, card) - fixed_bytes
        free_bytes = arena_bytes - (self._caches_before[layers.stop] - self._caches_before[layers.start])
        tower_bytes = memory.tower_bytes(program) if layers.start == 0 else 0

        # A context is seldom full, so the whole arena counts as cache.
        expert_bytes = program.expert_bytes(layers)
        in_vram = max(arena_bytes, 0) / expert_bytes
        in_ram = 1.0 if self._ram.expert_bytes is None else self._ram.expert_bytes / self._all_experts_bytes
        hits = share_of_picks(in_vram)
        from_drive = 1 - share_of_picks(in_vram + in_ram)
        picked_bytes = expert_bytes * shape.used / shape.experts
        seconds = (dense_bytes + hits * picked_bytes) / (card.vram_bytes_per_s or _TYPICAL_VRAM_BYTES_PER_S)
        seconds += picked_bytes * ((1 - hits) / _MISS_BYTES_PER_S + from_drive / _DRIVE_BYTES_PER_S)
        seconds += _UNEVENNESS_S * len(layers) ** 2
        if layers != program.own_layers:
            seconds += _HAND_OVER_S
        return _Cost(max(tower_bytes - free_bytes, 0), int(free_bytes < self._least_pass_bytes), seconds)


def _layers_of(split: Split, layers: int) -> list[range]:
    return list(itertools.starmap(range, itertools.pairwise((0, *split, layers))))


def _listed(layers: Sequence[int]) -> str:
    if len(layers) > 2 and layers[-1] - layers[0] == len(layers) - 1:
        return f"{layers[0]} to {layers[-1]}"
    return ", ".join(map(str, layers))
