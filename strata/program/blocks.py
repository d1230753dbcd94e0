"""The operations that architectures are written in. Each is a whole block, adds its result to the
residual, and records its steps (steps.h)."""

import math
from collections.abc import Sequence
from ctypes import sizeof
from typing import Any

import attrs
import numpy as np

from strata.kernels import abi
from strata.kernels.abi import C
from strata.kernels.launch.base import kv_pair_bytes
from strata.kernels.sizes import ceil_div, round_up
from strata.kernels.steps import Kind, Matrix, Pointer
from strata.program.program import (
    LANDINGS_AT,
    LANDINGS_WORDS,
    ExpertLayer,
    Experts,
    Limits,
    Program,
    Shape,
)
from strata.program.recorder import Recorder
from strata.program.weights import Weights

_COMMON_TOKENS = 1 << 16  # BPE numbers its tokens from the most frequent on
_KV_TYPES = {
    "fp16": (abi.KV_FP16,) * 2,
    "int8": (abi.KV_INT8,) * 2,
    "k8v4": (abi.KV_INT8, abi.KV_Q4),
    "q4_0": (abi.KV_Q4,) * 2,
}
_STAGING_BYTES = 32 << 20  # for the fetches of one layer; any more go to the CPU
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
    """Call embed, the layers' blocks and head, then perhaps draft_input, that layer's blocks and head again."""

    def __init__(self, weights: Weights, shape: Shape, limits: Limits, eps: float, residual_scale: float = 1.0) -> None:
        weights.require(shape.width % 32 == 0 and shape.width <= 8192, "an embedding length of 32, 64, ... 8192")
        weights.require(shape.used <= min(32, shape.experts), "at most 32 experts used, and no more than there are")
        self._weights, self._shape, self._limits, self._eps, self._scale = weights, shape, limits, eps, residual_scale
        self._rec = Recorder(weights, shape, limits)
        self._draft_vocabulary: dict[str, Any] = {}

    def program(self) -> Program:
        return self._rec.program()

    def _mixed(self, out: Matrix, head_size: int) -> dict[str, Any]:
        """Where the heads of a token mixer put their results, for `out` to project."""
        is_packed = not out.format.is_float and head_size % 32 == 0
        packed = self._rec.per_row("packed y", out.columns // 2) if is_packed else None
        return {"out": self._rec.per_row("y", out.columns), "packed": packed}

    def _add(self, branch: Branch, matrix: Matrix, out: Pointer, packed: Pointer | None) -> None:
        self._rec.project(
            "output", out, (matrix,), (self._rec.residual,), gates=branch.gates, scale=self._scale,
            streams=self._shape.streams, packed=packed, is_packed=packed is not None,
        )  # fmt: skip

    def embed(self, table: Matrix, scale: float = 1.0) -> None:
        self._rec.step(
            "embed", C.Embed, table=table, residual=self._rec.residual, scale=scale, streams=self._shape.streams
        )

    def draft_input(self, table: Matrix, embedding_norm: Pointer, residual_norm: Pointer, projection: Matrix) -> None:
        """Replaces the residual by a projection of it and of the next token's embedding, stream by stream."""
        model_residual = self._rec.residual
        self._rec.begin_draft()
        streams, width, vocabulary = self._shape.streams, self._shape.width, self._shape.vocabulary
        if vocabulary > _COMMON_TOKENS:
            seen = self._weights.constant(4 + 8 * vocabulary, lambda: np.zeros(1 + 2 * vocabulary, np.int32))
            self._draft_vocabulary = {"seen": seen, "common": _COMMON_TOKENS}
        embedding, x = self._rec.per_row("embedding", width), self._rec.per_row("draft input", 2 * streams * width)
        self._rec.step("embed", C.Embed, table=table, residual=embedding, scale=1.0, streams=1)
        self._rec.step(
            "draft_input", C.DraftInput, embedding=embedding, embedding_norm=embedding_norm,
            residual=model_residual, residual_norm=residual_norm, x=x, eps=self._eps, streams=streams, width=width,
            vocabulary=vocabulary, **self._draft_vocabulary,
        )  # fmt: skip
        self._rec.project("input", x, (projection,), (self._rec.residual,), repeats=streams)

    def norm(self, weight: Pointer) -> Branch:
        x = self._rec.per_row("x", self._shape.width)
        self._rec.step(
            "norm", C.Norm, residual=self._rec.residual, weight=weight, x=x, eps=self._eps, width=self._shape.width
        )
        return Branch(x)

    def mix(self, norm: Pointer, down: Matrix, inject: Matrix | None, up: Matrix) -> Branch:
        streams, width = self._shape.streams, self._shape.width
        branch = Branch(self._rec.per_row("x", width), self._rec.per_row("gates", streams))
        self._rec.step(
            "mix", C.Mix, residual=self._rec.residual, norm=norm, down=down, inject=inject, up=up, x=branch.x,
            gates=branch.gates, partial=self._rec.per_row("mix", streams * round_up(down.rows + streams + 1, 4)),
            eps=self._eps, streams=streams, width=width, rank=down.rows,
        )  # fmt: skip
        return branch

    def delta_net(
        self, branch: Branch, *, qkv: Matrix, z: Matrix, beta: Matrix, alpha: Matrix, out: Matrix, conv: Pointer,
        a: Pointer, dt_bias: Pointer, norm: Pointer, key_heads: int, taps: int, silu_gate: bool,
    ) -> None:  # fmt: skip
        heads, rows = beta.rows, self._limits.rows
        key_size, value_size = (qkv.rows - z.rows) // (2 * key_heads), z.rows // heads
        self._weights.require(key_size % 8 == value_size % 8 == 0, "DeltaNet heads whose size is a multiple of 8")
        self._weights.require(max(key_size, value_size) <= 128 and key_heads <= heads, "DeltaNet heads of up to 128")
        inputs = {"qkv": qkv, "z": z, "beta": beta, "alpha": alpha}
        y, ring_rows = self._mixed(out, value_size), rows + taps - 1
        self._rec.step(
            "delta_net", C.DeltaNet, **self._rec.products(branch.x, inputs),
            conv=conv, a=a, dt_bias=dt_bias, norm=norm, **y, eps=self._eps,
            state=self._rec.in_state(heads * key_size * value_size),
            pending=self._rec.in_state(heads * rows * (key_size + value_size + 4)), pending_rows=rows,
            ring=self._rec.in_state(ring_rows * qkv.rows), ring_rows=ring_rows,
            key_heads=key_heads, value_heads=heads, key_size=key_size, value_size=value_size, taps=taps,
            silu_gate=silu_gate,
        )  # fmt: skip
        self._add(branch, out, **y)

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
        self._weights.require(head_size <= 1024, "attention heads of up to 1024")
        narrowest = min(head_size, indexer.k.rows) if indexer else head_size
        self._weights.require(rope.rotated % 2 == 0 and rope.rotated <= narrowest, "RoPE on an even part of each head")
        self._weights.require(rope.base >= 1, "a rope.freq_base of 1 or more")
        inputs = {"q": q, "k": k, "v": v} | ({"index_q": indexer.q, "index_k": indexer.k} if indexer else {})
        key_type, value_type = _KV_TYPES[limits.kv]
        attended = min(limits.context, (indexer.budget + 1) * indexer.ratio) if indexer else limits.context
        splits, y = min(ceil_div(attended, 32), _MAX_SPLITS), self._mixed(out, head_size)
        exponents = np.arange(0, rope.rotated, 2, dtype=np.float32) / rope.rotated
        self._rec.step(
            "attention", C.Attention, **self._rec.products(branch.x, inputs),
            **(self._indexer_fields(indexer) if indexer else {"index_ratio": 1}),
            page_table=self._rec.page_table, pages=limits.pages, q_norm=q_norm, k_norm=k_norm, eps=self._eps,
            kv=self._rec.in_page(abi.PAGE_TOKENS * kv_heads * kv_pair_bytes(key_type, value_type, head_size)),
            key_type=key_type, value_type=value_type,
            frequencies=self._weights.constant(exponents.nbytes, lambda: 1 / np.float32(rope.base) ** exponents),
            rotated=rope.rotated, adjacent_pairs=rope.adjacent_pairs, scale=scale or 1 / math.sqrt(head_size),
            heads=heads, kv_heads=kv_heads, head_size=head_size, gated=q.rows == 2 * out.columns, **y,
            splits=splits, partial=self._rec.per_row("splits", heads * splits * (head_size + 4)),
        )  # fmt: skip
        self._add(branch, out, **y)

    def _indexer_fields(self, indexer: Indexer) -> dict[str, object]:
        limits, size, ratio = self._limits, indexer.k.rows, indexer.ratio
        self._weights.require(size % 8 == 0, "indexer heads whose size is a multiple of 8")
        ring_rows = limits.rows + limits.drafts + ratio
        return {
            "index_q_norm": indexer.q_norm,
            "index_k_norm": indexer.k_norm,
            "index_ring": self._rec.in_state(ring_rows * size),
            "ring_rows": ring_rows,
            "index_keys": self._rec.in_page(ceil_div(abi.PAGE_TOKENS, ratio) * size * 2, Kind.INDEX),
            "scores": self._rec.per_row("scores", round_up(limits.pages * abi.PAGE_TOKENS // ratio, 8)),
            "selected": self._rec.per_row("selected", indexer.budget),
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
        shape, (gate, up, down) = self._shape, experts
        inputs = {"router": router} | ({"gate": shared.gate, "up": shared.up, "share": shared.weight} if shared else {})
        logits, *shared_inputs = self._rec.products(branch.x, inputs).values()
        job_words = (shape.used + 1) * sizeof(abi.Job) // 4
        fields: dict[str, Any] = dict(
            x=branch.x, gates=branch.gates, logits=logits, residual=self._rec.residual, scale=self._scale,
            gate=gate.first, up=up.first, down=down.first,
            gate_stride=gate.stride_bytes, up_stride=up.stride_bytes, down_stride=down.stride_bytes,
            **self._cached_experts(ExpertLayer(experts)), arena=self._rec.arena, mailbox=self._rec.mailbox,
            jobs=self._rec.per_row("jobs", job_words), host_jobs=self._rec.per_row("host_jobs", job_words, Kind.SHARED),
            packed_x=self._rec.per_row("packed_x", shape.width // 2),
            hidden=self._rec.per_row("hidden", shape.used * 2 * gate.first.rows),
            out=self._rec.per_row("out", shape.used * shape.width),
            host_x=self._rec.per_row("host_x", shape.width, Kind.SHARED),
            host_out=self._rec.per_row("host_out", shape.used * shape.width, Kind.SHARED),
            experts=router.rows, used=shape.used, width=shape.width, streams=shape.streams,
        )  # fmt: skip
        if shared:
            fields |= dict(zip(("shared_x", "shared_up", "shared_gate"), shared_inputs, strict=True))
            fields |= {"shared_down": shared.down, "shared_ff": shared.up.rows}
            fields["shared"] = self._rec.per_row("shared", shape.width)
        for name in ("route", "experts", "combine"):
            self._rec.step(name, C.Moe, **fields)
        self._rec.end_layer()

    def _cached_experts(self, layer: ExpertLayer) -> dict[str, Any]:
        shape, layers, placement = self._shape, self._rec.layers, self._rec.placement
        index, limits = len(layers), self._limits
        is_apart = limits.cache_per_layer or self._rec.is_drafting
        shared = (other.slot_class for other in layers if other.slot_bytes == layer.slot_bytes and not is_apart)
        layers.append(attrs.evolve(layer, slot_class=next(shared, len({other.slot_class for other in layers}))))
        staging_bytes = max(layer.slot_bytes, min(_STAGING_BYTES, abi.MAX_FETCHES * layer.slot_bytes))
        return {
            "staging": self._rec.reused("staging", staging_bytes),
            "most_fetches": staging_bytes // layer.slot_bytes,
            "plan": self._rec.reused("plan", sizeof(abi.Plan)),
            "table": placement + 4 * (shape.table_at + index * shape.experts),
            "landings": placement + 4 * (LANDINGS_AT + layers[-1].slot_class * LANDINGS_WORDS),
            "pcie_share": placement,
            "picks": self._rec.picks + index * shape.used * sizeof(abi.Pick),
            "layers": shape.layers,
            "ticket": index + 1,
            "skip_from": limits.route_tail_skip,
            "substitute_from": bool(limits.route_resident) * ceil_div(3 * shape.used, 5),
            "margin": limits.route_resident,
        }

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

        embedding = self._rec.per_row("ngrams", key.columns)
        self._rec.step(
            "ngram_rows", C.NgramRows, host_window=self._rec.exchange.window.at(),
            host_earlier=self._rec.exchange.earlier_choices.at(), mailbox=self._rec.mailbox, table=table,
            file=table.data, file_offset=self._weights.tensors[table.data.buffer].offset, reset_token=hash.reset_token,
            host_multipliers=numbers(hash.multipliers), host_sizes=numbers(hash.sizes),
            host_offsets=numbers(hash.offsets),
            host_history=self._rec.exchange.history.at(), pages=self._limits.pages,
            host_out=self._rec.per_row("host_ngrams", key.columns, Kind.SHARED), out=embedding,
            order=order, heads=len(hash.sizes), width=key.columns,
        )  # fmt: skip
        keys, values = self._rec.products(embedding, {"ngram key": key, "value": value}).values()
        ring_rows = rows + (taps - 1) * order
        self._rec.step(
            "ngram_mix", C.NgramMix, key=keys, value=values, key_norm=key_norm, query_norm=query_norm,
            conv_norm=conv_norm, conv=conv, ring=self._rec.in_state(ring_rows * key.rows), ring_rows=ring_rows,
            residual=self._rec.residual, eps=self._eps, streams=shape.streams, width=shape.width,
            taps=taps, dilation=order,
        )  # fmt: skip
        self._rec.end_layer()

    def head(self, branch: Branch, output: Matrix, scale: float = 1.0) -> None:
        """Logits and sampling."""
        shape, exchange = self._shape, self._rec.exchange
        logits = self._rec.products(
            branch.x, {"logits": output}, scale=scale, outputs_only=True, **self._draft_vocabulary
        )
        self._rec.step(
            "sample", C.Sample, **logits, **self._draft_vocabulary,
            adjusted=self._rec.per_row("adjusted", shape.vocabulary), history=self._rec.history,
            chunks=self._rec.per_row("chunks", ceil_div(shape.vocabulary, abi.CHUNK_TOKENS) * sizeof(abi.Chunk) // 4),
            host_sampling=exchange.sampling.at(), host_choices=exchange.choices.at(),
            vocabulary=shape.vocabulary, pages=self._limits.pages, ahead=self._rec.is_drafting,
            sampling=self._rec.sampling, host_masks=exchange.masks.at(),
        )  # fmt: skip
