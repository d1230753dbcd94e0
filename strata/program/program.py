"""A model's forward pass for one window, as steps and the buffers that they use. Nothing is allocated yet."""

import ctypes
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import attrs
import numpy as np
from numpy.typing import NDArray

from strata.files.gguf_header import Tensor
from strata.kernels import abi
from strata.kernels.sizes import ceil_div, round_up
from strata.kernels.steps import Buffer, Kind, Matrix, Pointer, Step

# The placement, in 32-bit words: the PCIe share, a Landings for each slot class, then the table.
LANDINGS_AT = 4
LANDINGS_WORDS: int = ctypes.sizeof(abi.Landings) // 4
_PAGES_AT_ONCE = 32  # a change of reservation stops the windows for a few milliseconds


@attrs.frozen
class Limits:
    rows: int  # of a window
    slots: int  # sequences at once
    context: int
    kv: str
    drafts: int = 0  # of one sequence in a window
    draft_min_p: float = 0.0
    cache_per_layer: bool = False
    route_tail_skip: int = 0
    route_resident: float = 0.0
    kv_resident: int = 0  # if not 0, the KV pages beyond this many tokens are in RAM
    pass_rows: int = 0  # the most of a prompt pass, if long prompts are read by those

    @property
    def least_draft_logprob(self) -> float:
        """As a float32, so that the host and the device end a chain at the same draft."""
        return float(np.log(np.float32(self.draft_min_p))) if self.draft_min_p else -np.inf

    @property
    def pages(self) -> int:
        """Of one sequence at its longest."""
        return ceil_div(self.context, abi.PAGE_TOKENS)

    @property
    def pool_pages(self) -> int:
        """Of all sequences together: one context, and each further sequence's unfinished page."""
        return self.pages + self.slots - 1

    @property
    def near_pages(self) -> int:
        """Those of the pool that are in the arena. The others are far."""
        return min(ceil_div(self.kv_resident, abi.PAGE_TOKENS) or self.pool_pages, self.pool_pages)

    def draft_choice(self, draft: int, run: int) -> int:
        """Its number among a window's choices."""
        return self.rows + draft * self.slots + run

    def group_of(self, page: int) -> int:
        return page // _PAGES_AT_ONCE

    def reservation(self, slots: Iterable[int], groups: Iterable[int]) -> "Reservation":
        """With none, the first of each, for the next request."""
        return Reservation(frozenset(slots) or frozenset([0]), frozenset(groups) or frozenset([0]))


@attrs.frozen
class Reservation:
    """The slots and the groups of KV pages that the sequences have. The bytes of the others hold experts."""

    slots: frozenset[int]
    groups: frozenset[int]


@attrs.frozen
class Shape:
    """The sizes that the whole pass shares."""

    layers: int
    width: int
    streams: int
    vocabulary: int
    experts: int
    used: int
    draft_experts: int = 0  # the draft layer counts as one more after the model's

    def numbers(self, layer: int) -> range:
        """Of a layer's experts, in the table."""
        return range(layer * self.experts, self.all_experts if layer == self.layers else (layer + 1) * self.experts)

    def layer_of(self, expert: int) -> int:
        return min(expert // self.experts, self.layers)

    def layers_of(self, experts: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.minimum(experts // self.experts, self.layers)

    @property
    def all_experts(self) -> int:
        return self.layers * self.experts + self.draft_experts

    @property
    def table_at(self) -> int:
        return LANDINGS_AT + (self.layers + 1) * LANDINGS_WORDS

    @property
    def placement_words(self) -> int:
        return round_up(self.table_at + self.all_experts, 4)


@attrs.frozen
class Experts:
    """One matrix of each expert of a layer."""

    first: Matrix
    stride_bytes: int


@attrs.frozen
class ExpertLayer:
    matrices: tuple[Experts, Experts, Experts]
    slot_class: int = 0  # layers of one class share their slots in the cache

    @property
    def slot_bytes(self) -> int:
        return round_up(sum(experts.first.size_bytes for experts in self.matrices), abi.SLOT_UNIT)


@attrs.frozen
class Exchange:
    """The buffers of window.h that the host writes and reads."""

    window: Buffer
    placement: Buffer
    sampling: Buffer
    masks: Buffer
    mailbox: Buffer
    choices: Buffer
    earlier_choices: Buffer  # of the window before
    picks: Buffer
    history: Buffer  # the host's copies of those of the device
    page_table: Buffer


class SequenceRanges(NamedTuple):
    """Of the arena's bytes."""

    state: range
    keys: range  # the indexer's
    kv: range

    def by_kind(self) -> dict[Kind, range]:
        return {Kind.STATE: self.state, Kind.INDEX: self.keys, Kind.KV: self.kv}


def _parts(stretch: range, size: int, numbers: frozenset[int]) -> list[range]:
    """With neighbours joined."""
    firsts, lasts = (sorted(n for n in numbers if n + step not in numbers) for step in (-1, 1))
    return [stretch[first * size : (last + 1) * size] for first, last in zip(firsts, lasts, strict=True)]


@attrs.frozen
class Program:
    shape: Shape
    limits: Limits
    slot_bytes: int  # of one sequence's state
    layer_states: list[range]  # each layer's part of that; the n-grams count as a layer
    page_bytes: int
    index_bytes: int  # of a page's indexer keys
    far_pages: Buffer
    steps: list[Step]  # up to the chosen tokens, and the draft layer's KV
    draft_chain: list[list[Step]]  # the steps that make each draft, if there is a draft layer
    finish: Step
    buffers: list[Buffer]
    tensors: dict[Buffer, Tensor]
    constants: dict[Buffer, Callable[[], NDArray[Any]]]
    layers: list[ExpertLayer]
    exchange: Exchange
    logits: Buffer
    history: Buffer
    page_table: Buffer

    @property
    def frame_bytes(self) -> int:
        """Of a whole page."""
        return self.page_bytes + self.index_bytes

    @property
    def sequence_ranges(self) -> SequenceRanges:
        """The most that the sequences can take."""
        keys_at = self.limits.slots * self.slot_bytes
        kv_at = keys_at + self.limits.pool_pages * self.index_bytes
        return SequenceRanges(
            range(keys_at), range(keys_at, kv_at), range(kv_at, kv_at + self.limits.near_pages * self.page_bytes)
        )

    def reserved_ranges(self, reservation: Reservation) -> tuple[range, ...]:
        """The parts of those that a reservation takes."""
        state, keys, kv = self.sequence_ranges
        return (
            *_parts(state, self.slot_bytes, reservation.slots),
            *_parts(keys, _PAGES_AT_ONCE * self.index_bytes, reservation.groups),
            *_parts(kv, _PAGES_AT_ONCE * self.page_bytes, reservation.groups),
        )

    @property
    def sequences_bytes(self) -> int:
        """Where in the arena the state and KV end at their largest."""
        return self.sequence_ranges.kv.stop

    def window_steps(self, drafts: int) -> list[Step]:
        return [*self.steps, *(step for steps in self.draft_chain[:drafts] for step in steps), self.finish]

    def ticket_steps(self, drafts: int) -> list[Step | None]:
        """Returns the CPU pool's work beside a GPU: for each doorbell ticket, its step, or None if it has none."""
        served = {step["ticket"]: step for step in self.window_steps(drafts) if step.name in ("ngram_rows", "experts")}
        return [served.get(ticket) for ticket in range(1 + max(served))]

    def expert_parts(self, expert: int) -> list[tuple[Pointer, int]]:
        """The place and bytes of gate, up and down, for the expert of that number."""
        layer = self.shape.layer_of(expert)
        n = expert - self.shape.numbers(layer).start
        return [
            (part.first.data + n * part.stride_bytes, part.first.size_bytes) for part in self.layers[layer].matrices
        ]
