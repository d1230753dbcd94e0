"""Collects the steps and the buffers of a decode window, as the operations record them."""

import functools
from collections.abc import Callable, Mapping
from ctypes import sizeof
from typing import Any, TypeVar

import attrs
import numpy as np
from numpy.typing import NDArray

from strata.kernels import abi
from strata.kernels.launch.base import DecodeStep
from strata.kernels.ops.draft import DraftWindow
from strata.kernels.ops.project import Project
from strata.kernels.ops.window import Begin, CopyRows, Finish
from strata.kernels.sizes import HALF_BYTES, WORD_BYTES, ceil_div
from strata.kernels.steps import Buffer, Kind, Matrix, Pointer
from strata.program.model import Model
from strata.program.program import DecodedOperation, Exchange

OPENING_TICKET = 0  # The CPU pool begins this work with the window, without waiting for the doorbell.
_MASK_WORD_BITS = 32
_PREFETCH_PADDING_BYTES = 4096  # covers the two pieces that a prefetched matrix may fill only in part

_StepT = TypeVar("_StepT", bound=DecodeStep)


@attrs.frozen
class PrefetchBuffers:
    """What the prefetcher and the layers share (prefetch.cuh)."""

    signals: Pointer
    guesses: Pointer
    experts: tuple[Pointer, ...]  # The layers take turns with these, so one is filled while another is read.


class DecodeRecorder:
    """Hands the operations their buffers and tickets, and takes their steps. `record_program` owns it.

    The draft layer is recorded once for each depth of its chain. So `window`, `residual`, `choices` and `picks` are
    those of the part that is being recorded, and an operation does not keep them. Nor does it keep what belongs to the
    stage: `stage`, `record_bytes` and `far_kv`.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        shape = self._shape = model.shape
        limits = self._limits = model.limits
        self.buffers = list(model.caches.values())
        self.first_values: dict[Buffer, Callable[[], NDArray[Any]]] = {}
        self.tickets: dict[DecodeStep, int] = {}
        self._last_ticket = OPENING_TICKET
        self._steps: list[DecodeStep] = []
        self.operations: list[DecodedOperation] = []
        self._steps_of_operation: list[DecodeStep] = []
        self._reused: dict[tuple[str, int], Pointer] = {}
        self._crossing: dict[Pointer, int] = {}  # what goes from stage to stage, each with the words of a row
        self.stage = 0

        # The trace has the draft layer's picks, depth by depth, and then the model's.
        self._picks_per_depth = limits.slots * shape.used
        draft_picks_bytes = limits.drafts * self._picks_per_depth * sizeof(abi.Pick)
        trace_bytes = draft_picks_bytes + limits.rows * shape.layers * shape.used * sizeof(abi.Pick)
        choices_bytes = limits.draft_choice(limits.drafts, run=0) * sizeof(abi.Choice)
        mask_bytes = WORD_BYTES * ceil_div(shape.vocabulary, _MASK_WORD_BITS)
        self.exchange = exchange = Exchange(
            window=self._new(Kind.SHARED, sizeof(abi.Window)),
            placement=self._new(Kind.SHARED, WORD_BYTES * shape.placement_words),
            sampling=self._new(Kind.SHARED, limits.slots * sizeof(abi.Sampling)),
            masks=self._new(Kind.SHARED, limits.rows * mask_bytes),
            mailbox=self._new(Kind.SHARED, sizeof(abi.Mailbox)),
            choices=self._new(Kind.SHARED, choices_bytes),
            earlier_choices=self._new(Kind.SHARED, choices_bytes),
            picks=self._new(Kind.SHARED, trace_bytes),
            history=self._new(Kind.SHARED, WORD_BYTES * limits.slots * limits.pages * abi.PAGE_TOKENS),
            page_table=self._new(Kind.SHARED, WORD_BYTES * limits.slots * limits.pages),
            pictures=self._new(Kind.SHARED, model.pictures.buffer.size_bytes if model.pictures else 0),
            picture_rows=self._new(Kind.SHARED, HALF_BYTES * limits.rows * shape.width if model.pictures else 0),
        )
        self.mailbox = exchange.mailbox.at()
        self.handovers = self._zeroed(WORD_BYTES * abi.MAX_ROWS)
        self._model_window = self._device_copy(exchange.window)
        self.placement = self._device_copy(exchange.placement)
        self._trace = self._device_copy(exchange.picks)
        self.history = self._device_copy(exchange.history)
        self.page_table = self._device_copy(exchange.page_table)
        self.model_residual = self.for_later_layers("residual", shape.streams * shape.width)
        self.sampling = self._device_copy(exchange.sampling)
        self.logits = self.words_per_row("logits", shape.vocabulary)
        self.prefetch = self._prefetch_buffers(model) if limits.prefetch_blocks else None
        self.arena = self._new(Kind.ARENA, 0).at()
        self.far_pages = self._new(Kind.SHARED, limits.far_pages * model.whole_layout.record_bytes[Kind.KV])

        self.draft_depth: int | None = None  # None while the model itself is recorded
        self.window = self._model_window
        self.residual = self.model_residual
        self.choices = exchange.choices.at()
        self.picks = self._trace + draft_picks_bytes
        self._crossing[self.picks] = shape.layers * shape.used * sizeof(abi.Pick) // WORD_BYTES

    # Buffers

    def _new(self, kind: Kind, size_bytes: int) -> Buffer:
        buffer = Buffer(kind, size_bytes)
        self.buffers.append(buffer)
        return buffer

    def _device_copy(self, buffer: Buffer) -> Pointer:
        return self._new(Kind.SCRATCH, buffer.size_bytes).at()

    def _zeroed(self, size_bytes: int) -> Pointer:
        """Returns a working buffer that holds zeros when the model has been loaded."""
        buffer = self._new(Kind.SCRATCH, size_bytes)
        self.first_values[buffer] = functools.partial(np.zeros, size_bytes, np.uint8)
        return buffer.at()

    def _prefetch_buffers(self, model: Model) -> PrefetchBuffers:
        layers = model.expert_layers[: self._shape.layers]
        expert_bytes = max(layer.slot_bytes for layer in layers) + abi.EXPERT_MATRICES * _PREFETCH_PADDING_BYTES
        return PrefetchBuffers(
            signals=self._zeroed(sizeof(abi.PrefetchSignals)),
            guesses=self._zeroed(len(layers) * sizeof(abi.Guesses)),
            experts=tuple(self._new(Kind.SCRATCH, abi.MAX_GUESSES * expert_bytes).at() for _ in range(2)),
        )

    def reused(self, name: str, size_bytes: int, kind: Kind = Kind.SCRATCH) -> Pointer:
        """Returns a buffer that the layers take turns with: the same name and size give the same buffer."""
        if (name, size_bytes) not in self._reused:
            self._reused[name, size_bytes] = self._new(kind, size_bytes).at()
        return self._reused[name, size_bytes]

    def words_per_row(self, name: str, words: int, kind: Kind = Kind.SCRATCH) -> Pointer:
        """Returns a reused buffer that has `words` 32-bit words for each row of a window."""
        return self.reused(name, WORD_BYTES * self._limits.rows * words, kind)

    def for_later_layers(self, name: str, words: int) -> Pointer:
        """Returns such a buffer for what one layer writes and later ones read. It crosses to the next card."""
        pointer = self.words_per_row(name, words)
        self._crossing[pointer] = words
        return pointer

    @property
    def carried(self) -> Pointer:
        """Returns the start of what the first row carries. `Model.carry` gives the offsets from there."""
        return self.for_later_layers("carried", self._model.carried_bytes // WORD_BYTES)

    @property
    def record_bytes(self) -> dict[Kind, int]:
        """Returns the size of a record in each of the stage's caches."""
        return self._model.stage_layouts[self.stage].record_bytes

    @property
    def far_kv(self) -> Pointer:
        """Returns the first of the stage's KV pages that are in RAM."""
        return self.far_pages.at(self._limits.far_pages * self._model.record_starts(self.stage)[Kind.KV])

    # Steps

    @property
    def is_drafting(self) -> bool:
        return self.draft_depth is not None

    @property
    def only_stores_kv(self) -> bool:
        """Returns whether this is depth 0, which only keeps the draft layer's KV up with the model's rows."""
        return self.draft_depth == 0

    def add(self, step: _StepT, *, ticket: int | None = None) -> _StepT:
        """Appends a step and returns it as recorded. With a ticket, the CPU pool has a part in it beside the GPU."""
        if self.is_drafting:
            step = attrs.evolve(step, drafts=True)
        if ticket is not None:
            self.tickets[step] = ticket
        self._steps.append(step)
        self._steps_of_operation.append(step)
        return step

    def end_operation(self) -> None:
        """Counts the steps since the last call as one operation's."""
        self.operations.append(DecodedOperation(self._steps_of_operation, self.residual))
        self._steps_of_operation = []

    def new_ticket(self) -> int:
        """Returns the next doorbell ticket. Steps must ring their tickets in the order in which they got them."""
        self._last_ticket += 1
        return self._last_ticket

    def project(self, label: str, x: Pointer, results: Mapping[Pointer, Matrix]) -> None:
        """Adds one step that fills each of the given buffers with the product of its matrix and x."""
        self.add(Project(label=label, window=self.window, x=x, matrix=tuple(results.values()), out=tuple(results)))

    def take_steps(self) -> list[DecodeStep]:
        """Returns the steps that were added since the last call."""
        steps, self._steps = self._steps, []
        return steps

    # The parts of a window

    def begin_window(self) -> None:
        exchange = self.exchange
        begin = Begin(
            window=self.window,
            host_window=exchange.window.at(),
            host_earlier=exchange.earlier_choices.at(),
            host_placement=exchange.placement.at(),
            placement=self.placement,
            host_sampling=exchange.sampling.at(),
            sampling=self.sampling,
            history=self.history,
            page_table=self.page_table,
            mailbox=self.mailbox,
            pages=self._limits.pages,
            placement_words=self._shape.placement_words,
        )
        if self.prefetch:
            begin = attrs.evolve(
                begin,
                prefetch_signals=self.prefetch.signals,
                guesses=self.prefetch.guesses,
                prefetch_blocks=self._limits.prefetch_blocks,
            )
        self.add(begin)

    def hand_over(self) -> list[DecodeStep]:
        """Ends a stage and returns its steps, and begins the next. The copies between them are no operation's."""
        steps = self.take_steps()
        self.stage += 1
        self.begin_window()
        for in_vram, words in self._crossing.items():
            in_ram = self._new(Kind.SHARED, WORD_BYTES * self._limits.rows * words).at()
            steps.append(CopyRows(window=self.window, source=in_vram, copy=in_ram, row_words=words))
            self._steps.append(CopyRows(window=self.window, source=in_ram, copy=in_vram, row_words=words))
        return steps

    def begin_draft(self, depth: int) -> None:
        """Begins one depth of the draft chain (draft_window.h). Each has its own window, as kernels read that early."""
        limits = self._limits
        self.draft_depth = depth
        next_window = self._device_copy(self.exchange.window)
        step = DraftWindow(
            window=self.window,
            next=next_window,
            host_choices=self.choices,
            history=self.history,
            page_table=self.page_table,
            mailbox=self.mailbox,
            least_logprob=limits.least_draft_logprob,
            depth=depth,
            pages=limits.pages,
        )
        self.add(step)

        draft = max(depth - 1, 0)  # Depth 1 makes the first draft.
        self.window = next_window
        self.residual = self.words_per_row("draft residual", self._shape.streams * self._shape.width)
        self.choices = self.exchange.choices.at(limits.draft_choice(draft, run=0) * sizeof(abi.Choice))
        self.picks = self._trace + draft * self._picks_per_depth * sizeof(abi.Pick)

    def finish_step(self) -> Finish:
        """Returns the step that ends a window, however many drafts it has made."""
        return Finish(
            window=self._model_window,
            picks=self._trace,
            host_picks=self.exchange.picks.at(),
            mailbox=self.mailbox,
            draft_picks=self._limits.drafts * self._picks_per_depth,
            row_picks=self._shape.layers * self._shape.used,
        )
