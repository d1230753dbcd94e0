"""Latent attention: all heads share one vector for each token, within a sliding window and in compressed rows."""

from typing import NamedTuple

import attrs

from strata.kernels.ops.latent import (
    IndexChoose,
    IndexKeys,
    IndexQueries,
    Latent,
    LatentAttend,
    LatentKeys,
    PromptLatent,
    partial_words,
)
from strata.kernels.ops.project import ProjectGroups
from strata.kernels.sizes import HALF_BYTES
from strata.kernels.steps import Kind, Matrix, Pointer
from strata.program.model import Model
from strata.program.ops.base import Branch, BranchInput, HeadResults, Operation, OutputProjection
from strata.program.ops.compression import CompressedRows, RowChoice, RowIndexer
from strata.program.ops.rope import Rope
from strata.program.prefill import PrefillRecorder
from strata.program.recorder import DecodeRecorder

_HEAD_SIZE_UNIT = 128  # the channels that the lines of a warp take at once, on any card
_MOST_HEAD_SIZE = 512  # Two tiles of records must fit in shared memory.


@attrs.frozen(kw_only=True)
class LatentWeights:
    """One layer's weights. Queries pass through a low rank, and so do the results, in groups of heads."""

    query_down: Matrix
    query_norm: Pointer
    query_up: Matrix
    key: Matrix
    key_norm: Pointer
    sinks: Pointer
    output_down: Matrix  # block-diagonal, as in ProjectGroups
    output_up: Matrix
    rope: Rope
    sliding_window: int

    @property
    def head_size(self) -> int:
        return self.key.rows

    @property
    def heads(self) -> int:
        return self.query_up.rows // self.head_size

    @property
    def groups(self) -> int:
        return self.query_up.rows // self.output_down.columns


@attrs.frozen(kw_only=True)
class Compression:
    """What a layer attends to beyond its sliding window, and which parts of that it makes itself."""

    rows: CompressedRows
    makes_rows: bool
    choice: RowChoice
    indexer: RowIndexer | None  # None if an earlier layer's choice stands


class _Steps(NamedTuple):
    keys: LatentKeys
    index_keys: IndexKeys | None
    indexing: tuple[IndexQueries, IndexChoose] | None
    attend: LatentAttend


class LatentAttentionOp(Operation[_Steps]):
    """One layer's attention, with its projections."""

    def __init__(
        self,
        model: Model,
        source: BranchInput,
        weights: LatentWeights,
        compression: Compression | None,
        *,
        local_layers_above: int | None,
    ) -> None:
        """If no later layer makes compressed rows, `local_layers_above` is how many later layers there are."""
        require = model.weights.require
        size = weights.head_size
        narrowest = min(size, compression.choice.head_size) if compression else size
        require(
            size % _HEAD_SIZE_UNIT == 0 and size <= _MOST_HEAD_SIZE,
            f"attention heads of a multiple of {_HEAD_SIZE_UNIT}, up to {_MOST_HEAD_SIZE}",
        )
        require(weights.rope.rotated % 4 == 0 and weights.rope.rotated <= narrowest, "RoPE on whole quads of each head")
        self._model = model
        self._source = source
        self._weights = weights
        self._compression = compression
        self._made_rows = compression.rows if compression and compression.makes_rows else None
        self._indexer = compression.indexer if compression else None
        self._local_layers_above = local_layers_above
        self._output = OutputProjection(model, weights.output_up, size)
        self._frequencies = weights.rope.table(model.weights)
        # The rows of rejected drafts must not have overwritten the keys that the next window needs.
        self._ring_rows = weights.sliding_window + model.limits.rows
        self._recent_keys = model.reserve(Kind.STATE, HALF_BYTES * self._ring_rows * size)

    # A window

    def decode(self, recorder: DecodeRecorder) -> _Steps:
        weights = self._weights
        indexer = self._indexer
        branch = self._source.decode(recorder)
        common = self._common_arguments(recorder)
        index_weights = recorder.words_per_row("index weights", indexer.weights.rows) if indexer else None
        keys = self._decode_keys(recorder, common, branch.x, index_weights)
        index_keys = None
        if self._made_rows and keys.pooled:
            index_keys = self._made_rows.decode_index_keys(recorder, common, keys.pooled)

        assert keys.low_query
        indexing = None
        if indexer and index_weights:
            indexing = indexer.decode(recorder, common, keys.low_query, index_weights)
        q = recorder.words_per_row("q", weights.query_up.rows)
        recorder.project("q", keys.low_query, {q: weights.query_up})  # Attention reads all else before this has ended.
        return _Steps(keys, index_keys, indexing, self._decode_attending(recorder, common, branch, q))

    def _common_arguments(self, recorder: DecodeRecorder) -> Latent:
        model = self._model
        weights = self._weights
        common = Latent(
            window=recorder.window,
            frequencies=self._frequencies,
            recent_keys=self._recent_keys,
            slot_bytes=recorder.record_bytes[Kind.STATE],
            carried_bytes=model.carried_bytes,
            eps=model.eps,
            heads=weights.heads,
            head_size=weights.head_size,
            rotated=weights.rope.rotated,
            sliding_window=weights.sliding_window,
            ring_rows=self._ring_rows,
        )
        return self._compression.rows.added_to(common, recorder) if self._compression else common

    def _decode_keys(
        self, recorder: DecodeRecorder, common: Latent, x: Pointer, index_weights: Pointer | None
    ) -> LatentKeys:
        """Records all projections of x, and the step that stores the keys."""
        weights = self._weights
        rank = weights.query_down.rows
        raw_query = recorder.words_per_row("raw query", rank)
        raw_key = recorder.words_per_row("raw key", weights.head_size)
        projections = {raw_query: weights.query_down, raw_key: weights.key}
        step = attrs.evolve(
            common.as_step(LatentKeys),
            raw_query=raw_query,
            raw_key=raw_key,
            query_norm=weights.query_norm,
            key_norm=weights.key_norm,
            low_query=recorder.words_per_row("low query", rank),
            query_rank=rank,
        )
        if self._made_rows:
            step, for_compression = self._made_rows.decode_inputs(recorder, step)
            projections |= for_compression
        if self._indexer and index_weights:
            projections[index_weights] = self._indexer.weights
        recorder.project("q down/k", x, projections)
        return recorder.add(step)

    def _decode_attending(self, recorder: DecodeRecorder, common: Latent, branch: Branch, q: Pointer) -> LatentAttend:
        """Records the attention itself, and the projections of its results into the residual."""
        weights = self._weights
        budget = self._compression.choice.budget if self._compression else 0
        words = partial_words(weights.heads, weights.head_size, weights.sliding_window + budget)
        results = recorder.words_per_row("attended", weights.query_up.rows)
        attend = attrs.evolve(
            common.as_step(LatentAttend),
            chosen=self._chosen(recorder.carried),
            q=q,
            sinks=weights.sinks,
            partial=recorder.words_per_row("splits", words),
            out=results,
            index_budget=budget,
        )
        attend = recorder.add(attend)
        low = recorder.words_per_row("y", weights.output_down.rows)
        down = ProjectGroups(
            label="output down",
            window=recorder.window,
            x=results,
            matrix=weights.output_down,
            out=low,
            x_pitch=weights.query_up.rows,
            group_count=weights.groups,
        )
        recorder.add(down)
        self._output.decode(recorder, branch, HeadResults(low, packed=None))
        return attend

    def _chosen(self, carried: Pointer) -> Pointer | None:
        return carried + self._compression.choice.chosen_at if self._compression else None

    # A pass

    def prefill(self, recorder: PrefillRecorder, decoded: _Steps) -> None:
        weights = self._weights
        branch = self._source.prefill(recorder)
        keys = self._prefill_keys(recorder, decoded, branch.x)
        self._limit_to_tail(recorder)

        assert keys.low_query
        if self._indexer and decoded.indexing:
            self._indexer.prefill(recorder, decoded.indexing, branch.x, keys.low_query)
        q = recorder.multiply("q", weights.query_up, keys.low_query)
        chosen = self._chosen(recorder.carried)
        attend = attrs.evolve(decoded.attend, span_keys=keys.span_keys, chosen=chosen, q=q, out=q)
        if self._compression and attend.far_compressed:
            attend = self._compression.rows.bring_far_pages(recorder, attend)
        recorder.add(PromptLatent(step=attend))
        low = recorder.multiply_groups("output down", weights.output_down, q, weights.groups)
        self._output.prefill(recorder, branch, low)
        recorder.end_mixing()

    def _prefill_keys(self, recorder: PrefillRecorder, decoded: _Steps, x: Pointer) -> LatentKeys:
        """Records all that writes the caches."""
        weights = self._weights
        key_bytes = HALF_BYTES * weights.head_size
        keys = attrs.evolve(
            decoded.keys,
            span_keys=recorder.bytes_per_row(key_bytes, extra_bytes=(weights.sliding_window - 1) * key_bytes),
            raw_query=recorder.multiply("q down", weights.query_down, x, floats=True),
            raw_key=recorder.multiply("k", weights.key, x, floats=True),
            low_query=recorder.bytes_per_row(HALF_BYTES * weights.query_down.rows),
        )
        if self._made_rows:
            keys = self._made_rows.prefill_inputs(recorder, keys, x)
        recorder.add(PromptLatent(step=keys))
        if self._made_rows and decoded.index_keys and keys.pooled:
            self._made_rows.prefill_index_keys(recorder, decoded.index_keys, keys.pooled)
        return keys

    def _limit_to_tail(self, recorder: PrefillRecorder) -> None:
        """Each layer above needs this many more of the last rows than the one above it, for its sliding window."""
        if self._local_layers_above is None:
            return
        reach = self._weights.sliding_window - 1
        output_rows = self._local_layers_above * reach
        recorder.limit_to_tail(output_rows=output_rows, stored_rows=None if self._made_rows else output_rows + reach)
