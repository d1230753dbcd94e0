"""The operations that architectures are written in. Each is a whole block, and records its steps (steps.h)."""

import math
from collections.abc import Sequence
from ctypes import sizeof
from typing import Any

import attrs
import numpy as np

from strata.kernels.abi import C
from strata.kernels.launches import ceil_div, round_up
from strata.kernels.steps import Buffer, Kind, Matrix, Pointer, Step
from strata.program import (
    LANDINGS_AT,
    LANDINGS_WORDS,
    Exchange,
    ExpertLayer,
    Experts,
    Limits,
    Program,
    Shape,
    slot_sizes,
)
from strata.weights import Weights

_MAX_SPLITS = 66  # of a row's attended tokens: at 32 a tile, enough for a sparse row's 2,051 in one round


@attrs.frozen
class Branch:
    """A block's input, and the weight of its result in each residual stream (None for 1)."""

    x: Pointer
    gates: Pointer | None = None


@attrs.frozen
class Rope:
    rotated: int
    base: float
    adjacent_pairs: bool = False


@attrs.frozen(kw_only=True)
class Indexer:
    q: Matrix
    k: Matrix
    q_norm: Pointer
    k_norm: Pointer
    ratio: int  # tokens to a block
    budget: int  # blocks that a row attends to


@attrs.frozen(kw_only=True)
class SharedExpert:
    gate: Matrix
    up: Matrix
    down: Matrix
    weight: Matrix  # one row, the logit of its share


@attrs.frozen(kw_only=True)
class NgramHash:
    multipliers: Sequence[int]  # one for each token of the longest n-gram
    sizes: Sequence[int]  # each head's range of rows in the table
    offsets: Sequence[int]
    reset_token: int


class Blocks:
    """Call embed, then the layers' blocks, then head. Each block adds its result to the residual."""

    def __init__(self, weights: Weights, shape: Shape, limits: Limits, eps: float, residual_scale: float = 1.0) -> None:
        weights.require(shape.width % 32 == 0, "an embedding length that is a multiple of 32")
        weights.require(shape.used <= min(32, shape.experts), "at most 32 experts used, and no more than there are")
        self._weights, self._shape, self._limits, self._eps, self._scale = weights, shape, limits, eps, residual_scale
        self._steps: list[Step] = []
        self._buffers: list[Buffer] = []
        self._reused: dict[tuple[str, int], Pointer] = {}
        self._layers: list[ExpertLayer] = []
        picks_bytes = limits.rows * shape.layers * shape.used * sizeof(C.Pick)
        self._exchange = Exchange(
            window=self._new(Kind.SHARED, sizeof(C.Window)).buffer,
            placement=self._new(Kind.SHARED, 4 * shape.placement_words).buffer,
            sampling=self._new(Kind.SHARED, limits.slots * sizeof(C.Sampling)).buffer,
            mailbox=self._new(Kind.SHARED, sizeof(C.Mailbox)).buffer,
            choices=self._new(Kind.SHARED, limits.rows * sizeof(C.Choice)).buffer,
            picks=self._new(Kind.SHARED, picks_bytes).buffer,
        )
        self._mailbox = self._exchange.mailbox.at()
        self._window = self._new(Kind.SCRATCH, sizeof(C.Window))
        self._placement = self._new(Kind.SCRATCH, 4 * shape.placement_words)
        self._picks = self._new(Kind.SCRATCH, picks_bytes)
        self._history = self._per_slot(limits.pages * C.PAGE_TOKENS)
        self._page_table = self._per_slot(limits.pages)
        self._residual = self._per_row("residual", shape.streams * shape.width)
        self._arena = self._new(Kind.ARENA, 0)

    def _new(self, kind: Kind, size_bytes: int) -> Pointer:
        self._buffers.append(Buffer(kind, size_bytes))
        return self._buffers[-1].at()

    def _per_slot(self, words: int, kind: Kind = Kind.STATE) -> Pointer:
        return self._new(kind, 4 * self._limits.slots * words)

    def _per_row(self, name: str, words: int, kind: Kind = Kind.SCRATCH) -> Pointer:
        """A buffer that the layers take turns with."""
        if (name, words) not in self._reused:
            self._reused[name, words] = self._new(kind, 4 * self._limits.rows * words)
        return self._reused[name, words]

    def _step(self, name: str, struct: Any, label: str = "", /, **fields: object) -> None:
        self._steps.append(Step(name, struct, {"window": self._window, **fields}, label))

    def _project(self, x: Pointer, matrices: dict[str, Matrix], scale: float = 1.0, **fields: Any) -> list[Pointer]:
        out = tuple(self._per_row(name, matrix.rows) for name, matrix in matrices.items())
        self._step(
            "project",
            C.Project,
            "/".join(list(matrices)[:3]),
            x=x,
            matrix=tuple(matrices.values()),
            matrices=len(out),
            out=out,
            scale=scale,
            **fields,
        )
        return list(out)

    def _add(self, branch: Branch, matrix: Matrix, y: Pointer) -> None:
        self._step(
            "project", C.Project, "output", x=y, matrix=(matrix,), matrices=1, out=(self._residual,),
            gates=branch.gates, scale=self._scale, streams=self._shape.streams,
        )  # fmt: skip

    def embed(self, table: Matrix, scale: float = 1.0) -> None:
        self._step(
            "begin", C.Begin, host_window=self._exchange.window.at(), host_placement=self._exchange.placement.at(),
            placement=self._placement, placement_words=self._shape.placement_words, history=self._history,
            page_table=self._page_table, pages=self._limits.pages,
        )  # fmt: skip
        self._step("embed", C.Embed, table=table, residual=self._residual, scale=scale, streams=self._shape.streams)

    def norm(self, weight: Pointer) -> Branch:
        x = self._per_row("x", self._shape.width)
        self._step("norm", C.Norm, residual=self._residual, weight=weight, x=x, eps=self._eps, width=self._shape.width)
        return Branch(x)

    def mix(self, norm: Pointer, down: Matrix, inject: Matrix | None, up: Matrix) -> Branch:
        streams, width = self._shape.streams, self._shape.width
        branch = Branch(self._per_row("x", width), self._per_row("gates", streams))
        self._step(
            "mix", C.Mix, residual=self._residual, norm=norm, down=down, inject=inject, up=up, x=branch.x,
            gates=branch.gates, partial=self._per_row("mix", streams * round_up(down.rows + streams + 1, 4)),
            eps=self._eps, streams=streams, width=width, rank=down.rows,
        )  # fmt: skip
        return branch

    def delta_net(
        self, branch: Branch, *, qkv: Matrix, z: Matrix, beta: Matrix, alpha: Matrix, out: Matrix, conv: Pointer,
        a: Pointer, dt_bias: Pointer, norm: Pointer, key_heads: int, taps: int,
    ) -> None:  # fmt: skip
        heads, rows = beta.rows, self._limits.rows
        key_size, value_size = (qkv.rows - z.rows) // (2 * key_heads), z.rows // heads
        self._weights.require(key_size % 8 == value_size % 8 == 0, "DeltaNet heads whose size is a multiple of 8")
        self._weights.require(max(key_size, value_size) <= 128 and key_heads <= heads, "DeltaNet heads of up to 128")
        inputs = {"qkv": qkv, "z": z, "beta": beta, "alpha": alpha}
        y, ring_rows = self._per_row("y", z.rows), rows + taps - 1
        self._step(
            "delta_net", C.DeltaNet, **dict(zip(inputs, self._project(branch.x, inputs), strict=True)),
            conv=conv, a=a, dt_bias=dt_bias, norm=norm, out=y, eps=self._eps,
            state=self._per_slot(heads * key_size * value_size),
            pending=self._per_slot(heads * rows * (key_size + value_size + 4)), pending_rows=rows,
            ring=self._per_slot(ring_rows * qkv.rows), ring_rows=ring_rows,
            key_heads=key_heads, value_heads=heads, key_size=key_size, value_size=value_size, taps=taps,
        )  # fmt: skip
        self._add(branch, out, y)

    def attention(
        self, branch: Branch, *, q: Matrix, k: Matrix, v: Matrix, out: Matrix, head_size: int, rope: Rope,
        scale: float | None = None, q_norm: Pointer | None = None, k_norm: Pointer | None = None,
        indexer: Indexer | None = None,
    ) -> None:  # fmt: skip
        """If q has twice the rows that out has columns, each head's query is followed by its output gate."""
        limits, heads, kv_heads = self._limits, out.columns // head_size, k.rows // head_size
        self._weights.require(
            head_size % 8 == 0 and heads % kv_heads == 0, "attention heads of a multiple of 8, in whole groups"
        )
        narrowest = min(head_size, indexer.k.rows) if indexer else head_size
        self._weights.require(rope.rotated % 2 == 0 and rope.rotated <= narrowest, "RoPE on an even part of each head")
        inputs = {"q": q, "k": k, "v": v} | ({"index_q": indexer.q, "index_k": indexer.k} if indexer else {})
        record_bytes = 2 * head_size if limits.kv == "fp16" else round_up(head_size + 2 * ceil_div(head_size, 32), 8)
        attended = min(limits.context, (indexer.budget + 1) * indexer.ratio) if indexer else limits.context
        splits, y = min(ceil_div(attended, 32), _MAX_SPLITS), self._per_row("y", out.columns)
        exponents = np.arange(0, rope.rotated, 2, dtype=np.float32) / rope.rotated
        self._step(
            "attention", C.Attention, **dict(zip(inputs, self._project(branch.x, inputs), strict=True)),
            **(self._indexer_fields(indexer) if indexer else {"index_ratio": 1}),
            page_table=self._page_table, pages=limits.pages, q_norm=q_norm, k_norm=k_norm, eps=self._eps,
            kv=self._new(Kind.KV, limits.pool_pages * C.PAGE_TOKENS * kv_heads * 2 * record_bytes),
            kv_type=C.KV_FP16 if limits.kv == "fp16" else C.KV_INT8,
            frequencies=self._weights.constant(exponents.nbytes, lambda: 1 / np.float32(rope.base) ** exponents),
            rotated=rope.rotated, adjacent_pairs=rope.adjacent_pairs, scale=scale or 1 / math.sqrt(head_size),
            heads=heads, kv_heads=kv_heads, head_size=head_size, gated=q.rows == 2 * out.columns, out=y,
            splits=splits, partial=self._per_row("splits", heads * splits * (head_size + 4)),
        )  # fmt: skip
        self._add(branch, out, y)

    def _indexer_fields(self, indexer: Indexer) -> dict[str, object]:
        limits, size, ratio = self._limits, indexer.k.rows, indexer.ratio
        self._weights.require(size % 8 == 0, "indexer heads whose size is a multiple of 8")
        return {
            "index_q_norm": indexer.q_norm,
            "index_k_norm": indexer.k_norm,
            "index_ring": self._per_slot((limits.rows + ratio) * size),
            "ring_rows": limits.rows + ratio,
            "index_keys": self._new(Kind.KV, limits.pool_pages * ceil_div(C.PAGE_TOKENS, ratio) * size * 2),
            "scores": self._per_row("scores", limits.pages * C.PAGE_TOKENS // ratio),
            "selected": self._per_row("selected", indexer.budget),
            "index_heads": indexer.q.rows // size,
            "index_size": size,
            "index_ratio": ratio,
            "index_budget": indexer.budget,
        }

    def moe(
        self,
        branch: Branch,
        router: Matrix,
        experts: tuple[Experts, Experts, Experts],
        shared: SharedExpert | None = None,
    ) -> None:
        """The best experts by the router's logits, weighted by the softmax over those. Once in each layer."""
        shape, index, (gate, up, down) = self._shape, len(self._layers), experts
        self._layers.append(ExpertLayer(experts))
        size_class = slot_sizes(self._layers).index(self._layers[-1].slot_bytes)
        inputs = {"router": router} | ({"gate": shared.gate, "up": shared.up, "share": shared.weight} if shared else {})
        logits, *shared_inputs = self._project(branch.x, inputs)
        job_words = (shape.used + 1) * sizeof(C.Job) // 4
        fields = dict(
            x=branch.x, gates=branch.gates, logits=logits, residual=self._residual, scale=self._scale,
            gate=gate.first, up=up.first, down=down.first,
            gate_stride=gate.stride_bytes, up_stride=up.stride_bytes, down_stride=down.stride_bytes,
            arena=self._arena, table=self._placement + 4 * (shape.table_at + index * shape.experts),
            pcie_share=self._placement, landings=self._placement + 4 * (LANDINGS_AT + size_class * LANDINGS_WORDS),
            picks=self._picks + index * shape.used * sizeof(C.Pick), mailbox=self._mailbox, ticket=index + 1,
            jobs=self._per_row("jobs", job_words), host_jobs=self._per_row("host_jobs", job_words, Kind.SHARED),
            hidden=self._per_row("hidden", shape.used * 2 * gate.first.rows),
            out=self._per_row("out", shape.used * shape.width),
            host_x=self._per_row("host_x", shape.width, Kind.SHARED),
            host_out=self._per_row("host_out", shape.used * shape.width, Kind.SHARED),
            experts=shape.experts, used=shape.used, width=shape.width, layers=shape.layers, streams=shape.streams,
            has_shared=shared is not None,
        )  # fmt: skip
        self._step("route", C.Moe, **fields)
        if shared:
            shared_gate, shared_up, fields["shared_gate"] = shared_inputs
            (fields["shared"],) = self._project(shared_gate, {"shared down": shared.down}, up=shared_up, gated=True)
        self._step("experts", C.Moe, **fields)
        self._step("combine", C.Moe, **fields)

    def ngrams(
        self, table: Matrix, hash: NgramHash, *, key: Matrix, value: Matrix, key_norm: Pointer, query_norm: Pointer,
        conv_norm: Pointer, conv: Pointer, taps: int,
    ) -> None:  # fmt: skip
        """Looks up each row's last tokens in a table on the drive. At most once in a pass."""
        shape, rows, order = self._shape, self._limits.rows, len(hash.multipliers)
        ranges = zip(hash.offsets, hash.sizes, strict=True)
        self._weights.require(
            all(0 <= at < at + size <= table.rows for at, size in ranges), "n-gram heads inside their table"
        )

        def numbers(values: Sequence[int]) -> Pointer:
            return self._weights.constant(8 * len(values), lambda: np.array([n % 2**64 for n in values], np.uint64))

        embedding = self._per_row("ngrams", key.columns)
        self._step(
            "ngram_rows", C.NgramRows, host_window=self._exchange.window.at(), mailbox=self._mailbox, table=table,
            file=table.data, file_offset=self._weights.tensors[table.data.buffer].offset, reset_token=hash.reset_token,
            host_multipliers=numbers(hash.multipliers), host_sizes=numbers(hash.sizes),
            host_offsets=numbers(hash.offsets),
            host_ring=self._per_slot(rows + order, Kind.SHARED), ring_rows=rows + order,
            host_out=self._per_row("host_ngrams", key.columns, Kind.SHARED), out=embedding,
            order=order, heads=len(hash.sizes), width=key.columns,
        )  # fmt: skip
        keys, values = self._project(embedding, {"ngram_key": key, "ngram_value": value})
        ring_rows = rows + (taps - 1) * order
        self._step(
            "ngram_mix", C.NgramMix, key=keys, value=values, key_norm=key_norm, query_norm=query_norm,
            conv_norm=conv_norm, conv=conv, ring=self._per_slot(ring_rows * key.rows), ring_rows=ring_rows,
            residual=self._residual, eps=self._eps, streams=shape.streams, width=shape.width, taps=taps, dilation=order,
        )  # fmt: skip

    def head(self, branch: Branch, output: Matrix, scale: float = 1.0) -> Program:
        """Logits and sampling, which end the pass."""
        shape, exchange, weights = self._shape, self._exchange, self._weights
        (logits,) = self._project(branch.x, {"logits": output}, scale, outputs_only=True)
        self._step(
            "sample", C.Sample, logits=logits, adjusted=self._per_row("adjusted", shape.vocabulary),
            chunks=self._per_row("chunks", ceil_div(shape.vocabulary, C.CHUNK_TOKENS) * sizeof(C.Chunk) // 4),
            history=self._history, host_sampling=exchange.sampling.at(), host_choices=exchange.choices.at(),
            mailbox=self._mailbox, vocabulary=shape.vocabulary, pages=self._limits.pages,
        )  # fmt: skip
        self._step(
            "finish", C.Finish, picks=self._picks, host_picks=exchange.picks.at(), mailbox=self._mailbox,
            row_picks=shape.layers * shape.used,
        )  # fmt: skip
        buffers = [*weights.tensors, *weights.constants, *self._buffers]
        return Program(
            shape,
            self._limits,
            self._steps,
            buffers,
            weights.tensors,
            weights.constants,
            self._layers,
            exchange,
            logits.buffer,
        )
