"""A model's forward pass for one decode window, as steps and the buffers that they use. Nothing is allocated yet."""

import bisect
import ctypes
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs
import numpy as np
from numpy.typing import NDArray

from strata.files.gguf_header import Tensor
from strata.kernels import abi
from strata.kernels.launch.base import DecodeStep
from strata.kernels.sizes import WORD_BYTES, ceil_div, round_up
from strata.kernels.steps import Buffer, Kind, Matrix, Pointer
from strata.program.tower import TowerProgram
from strata.settings.fields import MOST_CARDS

if TYPE_CHECKING:
    from strata.program.prefill import PrefillRecorder

# The placement tells a window where the experts are. In 32-bit words, it holds each stage's PCIe share, then from
# LANDINGS_AT on a Landings for each slot class, and then the expert table.
LANDINGS_AT = round_up(MOST_CARDS, 4)
LANDINGS_WORDS = ctypes.sizeof(abi.Landings) // WORD_BYTES

# KV pages are reserved in groups of this many, since a change of reservation stops the windows for a few milliseconds.
_PAGES_AT_ONCE = 32


@attrs.frozen
class Reservation:
    """The sequence slots and the groups of KV pages that are in use. The bytes of the others hold experts."""

    slots: frozenset[int]
    groups: frozenset[int]


@attrs.frozen
class Limits:
    """The settings that shape a program."""

    rows: int  # the most in a window
    slots: int  # the most sequences at once
    context: int
    kv: str  # the format of keys and values, as --kv names it
    drafts: int = 0  # the most for one sequence in a window
    draft_min_p: float = 0.0
    cache_per_layer: bool = False
    route_tail_skip: int = 0
    route_resident: float = 0.0
    kv_resident: int = 0  # If it is not 0, the KV pages beyond this many tokens are in RAM.
    prefetch_blocks: int = 0  # the multiprocessors that prefetch experts, if any do
    pass_rows: int = 0  # the most in a prefill pass, or 0 if prompts are read through windows
    has_tails: bool = False  # whether some layers of a pass run only a Tail; the architecture sets this
    picture_tokens: int = 0  # the most of one picture, or 0 if there is no vision tower
    split: tuple[int, ...] = ()  # the first layer of each stage but the first

    def stage_of(self, layer: int) -> int:
        """Returns the number of the stage that has a layer. The draft layer belongs to the last."""
        return bisect.bisect_right(self.split, layer)

    @property
    def least_draft_logprob(self) -> float:
        """Returns the logarithm of draft_min_p in float32, so that the host and the device end a chain alike."""
        return float(np.log(np.float32(self.draft_min_p))) if self.draft_min_p else -np.inf

    @property
    def pages(self) -> int:
        """Returns the KV pages of one sequence at its longest."""
        return ceil_div(self.context, abi.PAGE_TOKENS)

    @property
    def pool_pages(self) -> int:
        """Returns the KV pages of all sequences together: one context, and each further sequence's unfinished page."""
        return self.pages + self.slots - 1

    @property
    def near_pages(self) -> int:
        """Returns how many of the pool's pages are in the arena."""
        if not self.kv_resident:
            return self.pool_pages
        return min(ceil_div(self.kv_resident, abi.PAGE_TOKENS), self.pool_pages)

    @property
    def far_pages(self) -> int:
        """Returns how many of the pool's pages are in RAM."""
        return self.pool_pages - self.near_pages

    def draft_choice(self, draft: int, run: int) -> int:
        """Returns the index, among a window's choices, of one run's draft. The rows' own choices come first."""
        return self.rows + draft * self.slots + run

    def group_of(self, page: int) -> int:
        """Returns the group with which a KV page is reserved."""
        return page // _PAGES_AT_ONCE

    def reservation(self, slots: Iterable[int], groups: Iterable[int]) -> Reservation:
        """Returns the reservation of these. If there are none, it keeps the first of each for the next request."""
        return Reservation(frozenset(slots) or frozenset([0]), frozenset(groups) or frozenset([0]))


@attrs.frozen(kw_only=True)
class Cache:
    """One kind of memory that sequences keep between windows.

    It is an array of records in the arena, and each operation that uses it has its own part of every record.
    """

    kind: Kind
    is_paged: bool  # whether there is a record for each KV page, or else for each sequence slot
    spills_to_ram: bool = False  # whether the records of the far pages are in RAM

    def records_in_arena(self, limits: Limits) -> int:
        if not self.is_paged:
            return limits.slots
        return limits.near_pages if self.spills_to_ram else limits.pool_pages


# The caches, in their order at the start of the arena.
CACHES = (
    Cache(kind=Kind.STATE, is_paged=False),
    Cache(kind=Kind.INDEX, is_paged=True),
    Cache(kind=Kind.KV, is_paged=True, spills_to_ram=True),
)


@attrs.frozen
class Shape:
    """The sizes that the whole forward pass shares.

    Experts are numbered through all layers, and the draft layer counts as one more layer after the model's.
    """

    layers: int
    width: int
    streams: int  # of the residual
    vocabulary: int
    experts: int  # in each layer
    used: int  # the experts that a row picks in each layer
    draft_experts: int = 0

    @property
    def all_experts(self) -> int:
        return self.layers * self.experts + self.draft_experts

    def numbers(self, layer: int) -> range:
        """Returns the numbers of a layer's experts."""
        first = layer * self.experts
        count = self.draft_experts if layer == self.layers else self.experts
        return range(first, first + count)

    def layer_of(self, expert: int) -> int:
        return min(expert // self.experts, self.layers)

    def layers_of(self, experts: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.minimum(experts // self.experts, self.layers)

    @property
    def table_at(self) -> int:
        """Returns the word of the placement at which the expert table begins."""
        return LANDINGS_AT + (self.layers + 1) * LANDINGS_WORDS

    @property
    def placement_words(self) -> int:
        """Returns the length of the placement, which the GPU copies four words at a time."""
        return round_up(self.table_at + self.all_experts, 4)


@attrs.frozen
class Experts:
    """One of the three matrices, for all the experts of a layer."""

    first: Matrix  # that of expert 0
    stride_bytes: int  # from one expert's to the next one's


class ExpertMatrices(NamedTuple):
    """The weights of a layer's experts, in the order that an expert slot has them."""

    gate: Experts
    up: Experts
    down: Experts


@attrs.frozen
class ExpertLayer:
    """A layer's router and experts."""

    router: Matrix
    matrices: ExpertMatrices
    bias: Pointer | None = None  # of the experts' scores, if the router is biased
    slot_class: int = 0  # Layers of one class share their expert slots.
    # This gets an address only if the loader makes page-locked copies of the layer's experts (host_copies in Moe).
    copies: Buffer = attrs.Factory(lambda: Buffer(Kind.EXPERTS, 0))

    @property
    def slot_bytes(self) -> int:
        return round_up(sum(experts.first.size_bytes for experts in self.matrices), abi.SLOT_UNIT)


@attrs.frozen
class Exchange:
    """The buffers in RAM through which the host and a window talk. window.h describes them."""

    window: Buffer
    placement: Buffer
    sampling: Buffer
    masks: Buffer
    mailbox: Buffer
    choices: Buffer
    earlier_choices: Buffer  # those of the window before
    picks: Buffer
    history: Buffer  # the host's copy of each slot's tokens
    page_table: Buffer  # the host's copy of each slot's KV pages
    pictures: Buffer  # the host's copy of each slot's Pictures; like the next, it is empty without a vision tower
    picture_rows: Buffer  # the tower's row for each row of the window that is a picture's


def joined_parts(whole: range, part_size: int, numbers: frozenset[int]) -> list[range]:
    """Cuts `whole` into equal parts and returns those with the given numbers, with neighbours joined."""
    firsts = sorted(number for number in numbers if number - 1 not in numbers)
    lasts = sorted(number for number in numbers if number + 1 not in numbers)
    return [whole[first * part_size : (last + 1) * part_size] for first, last in zip(firsts, lasts, strict=True)]


class DecodedOperation(NamedTuple):
    """The steps that one operation has recorded for a window, and the residual that they work on."""

    steps: list[DecodeStep]
    residual: Pointer


class LayerEnd(NamedTuple):
    """How many operations a model has up to the end of one of its layers, and how much of each cache's record."""

    operations: int
    record_bytes: dict[Kind, int]


@attrs.frozen(kw_only=True)
class Program:
    """Everything that a model does in a decode window, or one stage of that. It is plain data.

    A stage has the steps, the buffers and the part of each cache's record that belong to its own layers. A buffer that
    several stages have lies on each of their cards, unless it is in RAM. A model that is not split is its only stage.
    """

    shape: Shape
    limits: Limits
    layers: list[ExpertLayer]  # those of all stages
    own_layers: range  # without the draft layer

    steps: list[DecodeStep]  # They choose the tokens, and then store the draft layer's keys and values.
    draft_chain: list[list[DecodeStep]]  # the steps that make each draft, if there is a draft layer
    finish: DecodeStep
    tickets: dict[DecodeStep, int]  # the steps in which the CPU pool helps a GPU, each with its doorbell ticket
    prefills: list[Callable[["PrefillRecorder"], None]]  # Each records one operation's part of a prefill pass.
    operations: list[DecodedOperation]  # the same operations' parts of `steps`, by which the self-test judges a pass

    buffers: list[Buffer]
    tensors: dict[Buffer, Tensor]  # what the buffers of weights are filled with
    constants: dict[Buffer, Callable[[], NDArray[Any]]]  # the other buffers that are filled, and with what
    exchange: Exchange
    logits: Buffer
    history: Buffer
    page_table: Buffer
    far_pages: Buffer  # the KV pages that are in RAM, stage after stage
    carried: Buffer | None  # the values that a window's rows carry from layer to layer, if there are any
    pictures: Buffer | None  # each slot's Pictures, if there is a vision tower
    tower: TowerProgram | None = None

    record_bytes: dict[Kind, int]  # the size of a record in each of the CACHES
    layer_states: list[range]  # each layer's bytes of a slot's state, where the n-grams count as a layer
    record_starts: dict[Kind, int]  # where those records lie within the whole model's
    layer_ends: list[LayerEnd]  # of the whole model, from which planning finds where it may be split
    split_stages: tuple["Program", ...] = ()

    @property
    def stages(self) -> tuple["Program", ...]:
        return self.split_stages or (self,)

    @property
    def stage(self) -> int:
        """Returns the number of this stage."""
        return self.limits.stage_of(self.own_layers.start)

    @property
    def has_head(self) -> bool:
        """Returns whether this is the last stage, which also has any draft layer."""
        return self.own_layers.stop == self.shape.layers

    @property
    def cached_layers(self) -> range:
        """Returns the layers whose experts are cached here: its own, and the draft layer."""
        return range(self.own_layers.start, len(self.layers)) if self.has_head else self.own_layers

    def expert_bytes(self, layers: Iterable[int]) -> int:
        """Returns what all the experts of these layers take in slots."""
        return sum(self.layers[layer].slot_bytes * len(self.shape.numbers(layer)) for layer in layers)

    @property
    def slot_bytes(self) -> int:
        """Returns the size of one sequence's state."""
        return self.record_bytes[Kind.STATE]

    @property
    def carried_bytes(self) -> int:
        """Returns the size of what one row carries from layer to layer beside its residual."""
        return self.carried.size_bytes // self.limits.rows if self.carried else 0

    @property
    def page_bytes(self) -> int:
        """Returns the size of one page's keys and values."""
        return self.record_bytes[Kind.KV]

    @property
    def frame_bytes(self) -> int:
        """Returns the size of all that belongs to one page, which the prefix cache stores as a frame."""
        return sum(self.record_bytes[cache.kind] for cache in CACHES if cache.is_paged)

    @property
    def sequence_ranges(self) -> dict[Kind, range]:
        """Returns the bytes of the arena that each cache takes at its largest."""
        ranges = {}
        start = 0
        for cache in CACHES:
            end = start + cache.records_in_arena(self.limits) * self.record_bytes[cache.kind]
            ranges[cache.kind] = range(start, end)
            start = end
        return ranges

    @property
    def sequences_bytes(self) -> int:
        """Returns where in the arena the caches end at their largest."""
        return self.sequence_ranges[CACHES[-1].kind].stop

    def reserved_ranges(self, reservation: Reservation) -> tuple[range, ...]:
        """Returns the bytes of the arena that a reservation takes."""
        ranges = self.sequence_ranges
        reserved = []
        for cache in CACHES:
            record_bytes = self.record_bytes[cache.kind]
            if cache.is_paged:
                reserved += joined_parts(ranges[cache.kind], _PAGES_AT_ONCE * record_bytes, reservation.groups)
            else:
                reserved += joined_parts(ranges[cache.kind], record_bytes, reservation.slots)
        return tuple(reserved)

    def window_steps(self, drafts: int) -> list[DecodeStep]:
        """Returns all the steps of a window that makes this many drafts for each sequence."""
        chain = [step for steps in self.draft_chain[:drafts] for step in steps]
        return [*self.steps, *chain, self.finish]

    def ticket_steps(self, drafts: int) -> list[DecodeStep | None]:
        """Returns the CPU pool's work beside a GPU: for each doorbell ticket, its step, or None if it has none."""
        served = {self.tickets[step]: step for step in self.window_steps(drafts) if step in self.tickets}
        return [served.get(ticket) for ticket in range(1 + max(served))]

    def expert_parts(self, expert: int) -> list[tuple[Pointer, int]]:
        """Returns the place and the bytes of the gate, up and down matrices of the expert with that number."""
        layer = self.shape.layer_of(expert)
        index = expert - self.shape.numbers(layer).start
        matrices = self.layers[layer].matrices
        return [(part.first.data + index * part.stride_bytes, part.first.size_bytes) for part in matrices]
