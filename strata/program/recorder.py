"""Collects the steps and buffers of a pass as its blocks are called, and makes the Program of them."""

import itertools
from ctypes import sizeof
from typing import Any

import attrs

from strata.kernels import abi
from strata.kernels.abi import C
from strata.kernels.sizes import ceil_div, round_up
from strata.kernels.steps import Buffer, Kind, Matrix, Pointer, Step
from strata.program.program import Exchange, ExpertLayer, Limits, Program, Shape
from strata.program.weights import Weights

_STRIDES = {Kind.STATE: "slot_bytes", Kind.KV: "page_bytes", Kind.INDEX: "index_bytes"}


def _only_storing(layer: list[Step]) -> list[Step]:
    """What a layer does up to its attention, without the queries."""
    *before, project, attention = layer[: 1 + [step.name for step in layer].index("attention")]
    queries = attention["q"], attention["index_q"]
    matrices, out = zip(
        *(p for p in zip(project["matrix"], project["out"], strict=True) if p[1] not in queries), strict=True
    )
    project = attrs.evolve(project, label="k/v").with_fields(matrix=matrices, matrices=len(matrices), out=out)
    return [*before, project, attention.with_fields(q=None)]


class Recorder:
    def __init__(self, weights: Weights, shape: Shape, limits: Limits) -> None:
        self.weights, self.shape, self.limits = weights, shape, limits
        self.layers: list[ExpertLayer] = []
        self._steps: list[Step] = []
        self._draft_steps: list[Step] | None = None  # of one step of the chain
        self._buffers: list[Buffer] = []
        self._reused: dict[tuple[str, int], Pointer] = {}
        self._records = {kind: self.new(kind, 0) for kind in _STRIDES}  # their ends so far
        self._state_ends = [0]
        self._depth_picks = limits.slots * shape.used
        picks_bytes = (limits.drafts * self._depth_picks + limits.rows * shape.layers * shape.used) * sizeof(abi.Pick)
        choices_bytes = limits.draft_choice(limits.drafts, 0) * sizeof(abi.Choice)
        self.exchange = Exchange(
            window=self.new(Kind.SHARED, sizeof(abi.Window)).buffer,
            placement=self.new(Kind.SHARED, 4 * shape.placement_words).buffer,
            sampling=self.new(Kind.SHARED, limits.slots * sizeof(abi.Sampling)).buffer,
            masks=self.new(Kind.SHARED, 4 * limits.rows * ceil_div(shape.vocabulary, 32)).buffer,
            mailbox=self.new(Kind.SHARED, sizeof(abi.Mailbox)).buffer,
            choices=self.new(Kind.SHARED, choices_bytes).buffer,
            earlier_choices=self.new(Kind.SHARED, choices_bytes).buffer,
            picks=self.new(Kind.SHARED, picks_bytes).buffer,
            history=self.per_slot(limits.pages * abi.PAGE_TOKENS, Kind.SHARED).buffer,
            page_table=self.per_slot(limits.pages, Kind.SHARED).buffer,
        )
        self.mailbox = self.exchange.mailbox.at()
        self._window = self.new(Kind.SCRATCH, sizeof(abi.Window))
        self.placement = self.new(Kind.SCRATCH, 4 * shape.placement_words)
        self._draft_picks = self.new(Kind.SCRATCH, picks_bytes)
        self.picks = self._draft_picks + limits.drafts * self._depth_picks * sizeof(abi.Pick)
        self.history = self.per_slot(limits.pages * abi.PAGE_TOKENS)
        self.page_table = self.per_slot(limits.pages)
        self.residual = self.per_row("residual", shape.streams * shape.width)
        self.sampling = self.new(Kind.SCRATCH, limits.slots * sizeof(abi.Sampling))
        self.arena = self.new(Kind.ARENA, 0)
        self.step(
            "begin", C.Begin, host_window=self.exchange.window.at(), host_placement=self.exchange.placement.at(),
            placement=self.placement, placement_words=shape.placement_words, history=self.history,
            page_table=self.page_table, pages=limits.pages, host_earlier=self.exchange.earlier_choices.at(),
            host_sampling=self.exchange.sampling.at(), sampling=self.sampling,
        )  # fmt: skip

    def new(self, kind: Kind, size_bytes: int) -> Pointer:
        self._buffers.append(Buffer(kind, size_bytes))
        return self._buffers[-1].at()

    def per_slot(self, words: int, kind: Kind = Kind.SCRATCH) -> Pointer:
        return self.new(kind, 4 * self.limits.slots * words)

    def _carve(self, kind: Kind, size_bytes: int) -> Pointer:
        part = self._records[kind]
        self._records[kind] += round_up(size_bytes, abi.SLOT_UNIT)
        return part

    def in_state(self, words: int) -> Pointer:
        return self._carve(Kind.STATE, 4 * words)

    def in_page(self, size_bytes: int, kind: Kind = Kind.KV) -> Pointer:
        return self._carve(kind, size_bytes)

    def reused(self, name: str, size_bytes: int, kind: Kind = Kind.SCRATCH) -> Pointer:
        """A buffer that the layers take turns with."""
        if (name, size_bytes) not in self._reused:
            self._reused[name, size_bytes] = self.new(kind, size_bytes)
        return self._reused[name, size_bytes]

    def per_row(self, name: str, words: int, kind: Kind = Kind.SCRATCH) -> Pointer:
        return self.reused(name, 4 * self.limits.rows * words, kind)

    @property
    def is_drafting(self) -> bool:
        return self._draft_steps is not None

    def begin_draft(self) -> None:
        """The steps from here on are the draft layer's, which has a residual of its own."""
        self._draft_steps = []
        self.residual = self.per_row("draft residual", self.shape.streams * self.shape.width)

    def step(self, name: str, struct: Any, label: str = "", /, **fields: object) -> None:
        steps = self._steps if self._draft_steps is None else self._draft_steps
        steps.append(Step(name, struct, {"window": self._window, **fields}, label, self.is_drafting))

    def end_layer(self) -> None:
        self._state_ends.append(self._records[Kind.STATE].offset)

    def project(
        self, label: str, x: Pointer, matrices: tuple[Matrix, ...], out: tuple[Pointer, ...], **fields: object
    ) -> None:
        fields = {"scale": 1.0, "repeats": 1, **fields}
        self.step("project", C.Project, label, x=x, matrix=matrices, matrices=len(matrices), out=out, **fields)

    def products(self, x: Pointer, matrices: dict[str, Matrix], **fields: object) -> dict[str, Pointer]:
        """Projects x by each matrix, into the buffer of that name."""
        out = {name: self.per_row(name, matrix.rows) for name, matrix in matrices.items()}
        self.project("/".join(list(matrices)[:3]), x, tuple(matrices.values()), tuple(out.values()), **fields)
        return out

    def _draft_chain(self, layer: list[Step]) -> list[list[Step]]:
        """The steps of each depth (draft_window.h). Each has its own window, since kernels read it early."""
        chain, window, choices, limits = [], self._window, self.exchange.choices.at(), self.limits
        for depth in range(1 + limits.drafts):
            fields: dict[str, Any] = dict(
                window=window, next=self.new(Kind.SCRATCH, sizeof(abi.Window)), host_choices=choices, depth=depth,
                history=self.history, page_table=self.page_table, pages=limits.pages,
                least_logprob=limits.least_draft_logprob, mailbox=self.mailbox,
            )  # fmt: skip
            window, before = fields["next"], max(depth - 1, 0)
            choices = self.exchange.choices.at(limits.draft_choice(before, 0) * sizeof(abi.Choice))
            picks = self._draft_picks + before * self._depth_picks * sizeof(abi.Pick)
            by_struct: dict[type, dict[str, object]] = {
                C.Sample: {"host_choices": choices},
                C.Moe: {"picks": picks, "layers": 1, "ticket": self.shape.layers + depth},
                C.DraftInput: {"residual": self.residual} if depth > 1 else {},
            }
            steps = layer if depth else _only_storing(layer)
            own = [step.with_fields(window=window, **by_struct.get(step.struct, {})) for step in steps]
            chain.append([Step("draft_window", C.DraftWindow, fields, drafts=True), *own])
        return chain

    def program(self) -> Program:
        shape, weights = self.shape, self.weights
        strides, near = {name: self._records[kind].offset for kind, name in _STRIDES.items()}, self.limits.near_pages
        far = self.new(Kind.SHARED, (self.limits.pool_pages - near) * strides["page_bytes"])

        def placed(step: Step) -> Step:
            fields: dict[str, object] = {name: n for name, n in strides.items() if hasattr(step.struct, name)}
            if step["kv"] and far.buffer.size_bytes:
                fields |= {"far_kv": far + step["kv"].offset, "far_bytes": strides["page_bytes"], "first_far": near}
            return step.with_fields(**fields)

        def whole(steps: list[Step]) -> list[Step]:
            return list(map(placed, steps))

        upkeep, *chain = self._draft_chain(whole(self._draft_steps)) if self._draft_steps else [[]]
        finish = dict(
            window=self._window, picks=self._draft_picks, host_picks=self.exchange.picks.at(), mailbox=self.mailbox,
            draft_picks=self.limits.drafts * self._depth_picks, row_picks=shape.layers * shape.used,
        )  # fmt: skip
        return Program(
            shape=shape,
            limits=self.limits,
            **strides,
            layer_states=[range(*ends) for ends in itertools.pairwise(self._state_ends)],
            far_pages=far.buffer,
            steps=[*whole(self._steps), *upkeep],
            draft_chain=chain,
            finish=Step("finish", C.Finish, finish),
            buffers=[*weights.tensors, *weights.constants, *self._buffers],
            tensors=weights.tensors,
            constants=weights.constants,
            layers=self.layers,
            exchange=self.exchange,
            logits=self.per_row("logits", shape.vocabulary).buffer,
            history=self.history.buffer,
            page_table=self.page_table.buffer,
        )
