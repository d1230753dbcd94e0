"""Grouped-query attention over KV pages. With an indexer, a row attends only to its best blocks of tokens."""

import math

import attrs

from strata.kernels import abi
from strata.kernels.ops.attention import (
    SCORE_TILE_ROWS,
    TILE_TOKENS,
    Attention,
    FarPages,
    PromptAttend,
    PromptAttention,
    PromptIndex,
    PromptPrepare,
    kv_pair_bytes,
)
from strata.kernels.ops.rows import KeepRecent
from strata.kernels.sizes import HALF_BYTES, MIB, WORD_BYTES, ceil_div, round_up
from strata.kernels.steps import Kind, Matrix, Pointer
from strata.program.model import Model
from strata.program.ops.base import BranchInput, Operation, OutputProjection
from strata.program.ops.rope import Rope
from strata.program.prefill import PrefillRecorder
from strata.program.recorder import DecodeRecorder

# The formats of keys and of values, for each value of --kv.
_KV_TYPES = {
    "fp16": (abi.KV_FP16, abi.KV_FP16),
    "int8": (abi.KV_INT8, abi.KV_INT8),
    "k8v4": (abi.KV_INT8, abi.KV_Q4),
    "q4_0": (abi.KV_Q4, abi.KV_Q4),
}
_MAX_HEAD_SIZE = 1024  # The splits of a head are joined by a thread for each channel.
_MAX_SPLITS = 66  # A row's tokens are split among blocks. These many take a sparse row's 2,051 tokens in one round.
_SPLIT_TOTALS_WORDS = 4  # A split's result comes with its largest score and its sum, padded to a float4.
_SCORES_ALIGNMENT = 16  # A row of scores has whole tiles, as ROW_SCORES in heads.cuh says.
_SCORES_BYTES = 128 * MIB  # In a prefill pass, the indexer takes as many rows at a time as have their scores in this.


@attrs.frozen(kw_only=True)
class Indexer:
    """The small attention that scores blocks of tokens, so that the real one can skip most of them."""

    q: Matrix
    k: Matrix
    q_norm: Pointer
    k_norm: Pointer
    ratio: int  # the tokens in a block
    budget: int  # the blocks that a row attends to

    @property
    def head_size(self) -> int:
        return self.k.rows


@attrs.frozen(kw_only=True)
class AttentionWeights:
    """One layer's weights. If q has twice as many rows as `out` has columns, each query is followed by its gate."""

    q: Matrix
    k: Matrix
    v: Matrix
    out: Matrix
    head_size: int
    rope: Rope
    scale: float = 0.0  # of the scores; 0 stands for the usual 1 / sqrt(head_size)
    q_norm: Pointer | None = None
    k_norm: Pointer | None = None
    indexer: Indexer | None = None

    @property
    def heads(self) -> int:
        return self.out.columns // self.head_size

    @property
    def kv_heads(self) -> int:
        return self.k.rows // self.head_size


def _check(model: Model, weights: AttentionWeights) -> None:
    require = model.weights.require
    head_size = weights.head_size
    rope = weights.rope
    indexer = weights.indexer
    require(
        head_size % 8 == 0 and weights.heads % weights.kv_heads == 0,
        "attention heads of a multiple of 8, in whole groups",
    )
    require(head_size <= _MAX_HEAD_SIZE, f"attention heads of up to {_MAX_HEAD_SIZE}")
    narrowest = min(head_size, indexer.head_size) if indexer else head_size
    require(rope.rotated % 2 == 0 and rope.rotated <= narrowest, "RoPE on an even part of each head")
    if indexer:
        require(indexer.head_size % 8 == 0, "indexer heads whose size is a multiple of 8")


class AttentionOp(Operation[Attention]):
    """One layer's attention, with its projections."""

    stores_kv = True

    def __init__(self, model: Model, source: BranchInput, weights: AttentionWeights) -> None:
        _check(model, weights)
        self._model = model
        self._source = source
        self._weights = weights
        self._output = OutputProjection(model, weights.out, weights.head_size)

        limits = model.limits
        self._key_type, self._value_type = _KV_TYPES[limits.kv]
        pair_bytes = kv_pair_bytes(self._key_type, self._value_type, weights.head_size)
        self._page_part_bytes = abi.PAGE_TOKENS * weights.kv_heads * pair_bytes
        self._kv = model.reserve(Kind.KV, self._page_part_bytes)

        self._frequencies = weights.rope.table(model.weights)
        self._index = _Index(model, weights.indexer) if weights.indexer else None

    def decode(self, recorder: DecodeRecorder) -> Attention:
        model = self._model
        weights = self._weights
        branch = self._source.decode(recorder)
        q = recorder.words_per_row("q", weights.q.rows)
        k = recorder.words_per_row("k", weights.k.rows)
        v = recorder.words_per_row("v", weights.v.rows)
        projections = {q: weights.q, k: weights.k, v: weights.v}
        results = self._output.inputs(recorder)
        splits = self._splits()
        step = Attention(
            window=recorder.window,
            page_table=recorder.page_table,
            q=None if recorder.only_stores_kv else q,
            k=k,
            v=v,
            q_norm=weights.q_norm,
            k_norm=weights.k_norm,
            frequencies=self._frequencies,
            pictures=model.pictures,
            height_pairs=model.height_pairs,
            width_pairs=model.width_pairs,
            kv=self._kv,
            partial=recorder.words_per_row(
                "splits", weights.heads * splits * (weights.head_size + _SPLIT_TOTALS_WORDS)
            ),
            out=results.floats,
            packed=results.packed,
            handovers=recorder.handovers,
            mailbox=recorder.mailbox,
            slot_bytes=recorder.record_bytes[Kind.STATE],
            page_bytes=recorder.record_bytes[Kind.KV],
            index_bytes=recorder.record_bytes[Kind.INDEX],
            eps=model.eps,
            scale=weights.scale or 1 / math.sqrt(weights.head_size),
            rope_gain=weights.rope.yarn.gain if weights.rope.yarn else 1.0,
            heads=weights.heads,
            kv_heads=weights.kv_heads,
            head_size=weights.head_size,
            gated=weights.q.rows == 2 * weights.out.columns,
            key_type=self._key_type,
            value_type=self._value_type,
            pages=model.limits.pages,
            splits=splits,
            rotated=weights.rope.rotated,
            adjacent_pairs=weights.rope.adjacent_pairs,
            index_ratio=1,
        )
        if model.limits.far_pages:
            far_kv = recorder.far_kv + self._kv.offset
            step = attrs.evolve(step, far_kv=far_kv, far_bytes=step.page_bytes, first_far=model.limits.near_pages)
        if self._index:
            projections |= self._index.projections(recorder)
            step = self._index.added_to(step, recorder)

        if recorder.only_stores_kv:
            keys_and_values = {out: matrix for out, matrix in projections.items() if out not in (q, step.index_q)}
            recorder.project("k/v", branch.x, keys_and_values)
            return recorder.add(step)
        recorder.project("q/k/v", branch.x, projections)
        step = recorder.add(step)
        self._output.decode(recorder, branch, results)
        return step

    def _splits(self) -> int:
        tokens = self._model.limits.context
        if indexer := self._weights.indexer:  # A row attends to its budget of blocks, and to the unfinished one.
            tokens = min(tokens, (indexer.budget + 1) * indexer.ratio)
        return min(ceil_div(tokens, TILE_TOKENS), _MAX_SPLITS)

    def prefill(self, recorder: PrefillRecorder, decoded: Attention) -> None:
        weights = self._weights
        indexer = weights.indexer
        attends = decoded.q is not None
        branch = self._source.prefill(recorder)
        k = recorder.multiply("k", weights.k, branch.x)
        v = recorder.multiply("v", weights.v, branch.x)
        index_k = recorder.multiply("index_k", indexer.k, branch.x) if indexer else None
        q = recorder.multiply("q", weights.q, branch.x) if attends else None
        index_q = recorder.multiply("index_q", indexer.q, branch.x) if indexer and attends else None
        results = recorder.bytes_per_row(HALF_BYTES * weights.heads * weights.head_size)
        prepare = PromptPrepare(
            step=decoded,
            q=q,
            index_q=index_q,
            out=results,
            k=k,
            v=v,
            index_k=index_k,
            heads=decoded.heads,
            kv_heads=decoded.kv_heads,
            head_size=decoded.head_size,
            gated=decoded.gated,
            key_type=decoded.key_type,
            value_type=decoded.value_type,
            pages=decoded.pages,
            rotated=decoded.rotated,
            adjacent_pairs=decoded.adjacent_pairs,
            index_heads=decoded.index_heads,
            index_size=decoded.index_size,
            index_ratio=decoded.index_ratio,
            index_budget=decoded.index_budget,
            ring_rows=decoded.ring_rows,
        )
        recorder.add(prepare)
        if self._index:
            self._index.keep_unfinished_block(recorder, prepare)

        if attends:
            attend = prepare.as_step(PromptAttend)
            if self._index:
                attend = self._index.select(recorder, attend)
            if decoded.far_kv:
                attend = attrs.evolve(attend, step=self._bring_far_pages(recorder, decoded))
            recorder.add(attend)
            self._output.prefill(recorder, branch, results)
        recorder.end_mixing()

    def _bring_far_pages(self, recorder: PrefillRecorder, decoded: Attention) -> Attention:
        """Copies the layer's far pages to the GPU, since each row would read thousands of records over PCIe.

        Returns arguments that read the copy.
        """
        part_bytes = self._page_part_bytes
        copy = recorder.fixed(self._model.limits.far_pages * part_bytes)
        recorder.add(FarPages(step=decoded, to=copy, pages=decoded.pages, part_bytes=part_bytes))
        return attrs.evolve(decoded, far_kv=copy, far_bytes=part_bytes)


class _Index:
    """An indexer's share of an AttentionOp, which owns it.

    A finished block has one key, beside its KV page. The keys of the unfinished block wait in a ring in the state.
    """

    def __init__(self, model: Model, indexer: Indexer) -> None:
        limits = model.limits
        self._indexer = indexer
        self._ring_rows = limits.rows + limits.drafts + indexer.ratio
        self._ring = model.reserve(Kind.STATE, WORD_BYTES * self._ring_rows * indexer.head_size)
        self._keys = model.reserve(
            Kind.INDEX, HALF_BYTES * ceil_div(abi.PAGE_TOKENS, indexer.ratio) * indexer.head_size
        )
        self._scores_per_row = round_up(limits.pages * abi.PAGE_TOKENS // indexer.ratio, _SCORES_ALIGNMENT)

    def projections(self, recorder: DecodeRecorder) -> dict[Pointer, Matrix]:
        """Returns the buffers of the queries and of the key, in that order, each with its matrix."""
        q = recorder.words_per_row("index_q", self._indexer.q.rows)
        k = recorder.words_per_row("index_k", self._indexer.k.rows)
        return {q: self._indexer.q, k: self._indexer.k}

    def added_to(self, step: Attention, recorder: DecodeRecorder) -> Attention:
        """Returns a window's attention step with the indexer's fields filled in."""
        indexer = self._indexer
        q, k = self.projections(recorder)
        return attrs.evolve(
            step,
            index_q=q,
            index_k=k,
            index_q_norm=indexer.q_norm,
            index_k_norm=indexer.k_norm,
            index_ring=self._ring,
            index_keys=self._keys,
            scores=recorder.words_per_row("scores", self._scores_per_row),
            selected=recorder.words_per_row("selected", indexer.budget),
            index_heads=indexer.q.rows // indexer.head_size,
            index_size=indexer.head_size,
            index_ratio=indexer.ratio,
            index_budget=indexer.budget,
            ring_rows=self._ring_rows,
        )

    def keep_unfinished_block(self, recorder: PrefillRecorder, prepare: PromptAttention) -> None:
        indexer = self._indexer
        if indexer.ratio > 1:
            keep = KeepRecent(
                x=prepare.index_k,
                ring=self._ring,
                slot_bytes=prepare.step.slot_bytes,
                width=indexer.head_size,
                ring_rows=self._ring_rows,
                kept=indexer.ratio - 1,
            )
            recorder.add(keep)

    def select(self, recorder: PrefillRecorder, attend: PromptAttend) -> PromptAttend:
        """Records the choice of each row's blocks, and returns `attend` with that choice among its arguments."""
        row_bytes = WORD_BYTES * self._scores_per_row
        tiles = max(1, _SCORES_BYTES // (SCORE_TILE_ROWS * row_bytes))
        rows = min(tiles * SCORE_TILE_ROWS, recorder.most_chunk_rows)
        scores = recorder.fixed(rows * row_bytes)
        selected = recorder.bytes_per_row(WORD_BYTES * self._indexer.budget)
        attend = attrs.evolve(attend, scores=scores, selected=selected)
        recorder.add(attrs.evolve(attend, most_rows=rows).as_step(PromptIndex))
        return attend
