"""The parts of latent attention that layers share: compressed rows, and the choice among them (latent.h)."""

import attrs

from strata.kernels import abi
from strata.kernels.ops.attention import Attention, FarPages
from strata.kernels.ops.latent import (
    SCORE_BLOCK_ROWS,
    SCORES_UNIT,
    IndexChoose,
    IndexKeys,
    IndexQueries,
    Latent,
    LatentAttend,
    LatentKeys,
    PromptLatent,
    score_words,
)
from strata.kernels.sizes import HALF_BYTES, MIB, WORD_BYTES, round_up
from strata.kernels.steps import Kind, Matrix, Pointer
from strata.program.model import Model
from strata.program.prefill import PrefillRecorder
from strata.program.recorder import DecodeRecorder

_SCORES_BYTES = 256 * MIB  # In a prefill pass, the indexer takes as many rows at a time as have their scores in this.
_INDEX_SIZE_UNIT = 32  # the depth of a product on the tensor cores
_MOST_INDEX_SIZE = 128  # A warp keeps a row's queries in registers.
_MOST_INDEX_HEADS = 64
_CANDIDATE_SIZES = (4, 8, 16, 32)  # A block's scores are whole quads, and lie in one of the indexer's groups.


@attrs.frozen(kw_only=True)
class CompressorWeights:
    """What makes a layer's compressed rows, and the indexer's key of each."""

    value: Matrix
    gate: Matrix | None  # None if a row stands for one token, and not for two
    norm: Pointer
    index_key: Matrix
    index_key_norm: Pointer


class CompressedRows:
    """The compressed rows that one layer makes. That layer and the ones that follow attend to them."""

    def __init__(self, model: Model, weights: CompressorWeights) -> None:
        self._model = model
        self._weights = weights
        self.ratio = 2 if weights.gate else 1
        page_rows = abi.PAGE_TOKENS // self.ratio
        self._page_part_bytes = HALF_BYTES * page_rows * weights.value.rows
        self._rows = model.reserve(Kind.KV, self._page_part_bytes)
        self._keys = model.reserve(Kind.INDEX, HALF_BYTES * page_rows * weights.index_key.rows)
        self._pair_rows = 0
        self._ring = None
        if weights.gate:
            self._pair_rows = model.limits.rows + 1
            self._ring = model.reserve(Kind.STATE, WORD_BYTES * self._pair_rows * 2 * weights.value.rows)

    def added_to(self, step: Latent, recorder: DecodeRecorder) -> Latent:
        """Returns a window's arguments with the fields by which any step finds these rows."""
        model = self._model
        step = attrs.evolve(
            step,
            page_table=recorder.page_table,
            compressed=self._rows,
            compressed_keys=self._keys,
            page_bytes=recorder.record_bytes[Kind.KV],
            index_bytes=recorder.record_bytes[Kind.INDEX],
            ratio=self.ratio,
            pages=model.limits.pages,
            index_size=self._weights.index_key.rows,
        )
        if not model.limits.far_pages:
            return step
        far = recorder.far_kv + self._rows.offset
        return attrs.evolve(step, far_compressed=far, far_bytes=step.page_bytes, first_far=model.limits.near_pages)

    # In the layer that makes them

    def decode_inputs(self, recorder: DecodeRecorder, step: LatentKeys) -> tuple[LatentKeys, dict[Pointer, Matrix]]:
        """Returns the step as one that compresses, and the buffers that it needs x projected into."""
        weights = self._weights
        size = weights.value.rows
        value = recorder.words_per_row("raw value", size)
        projections = {value: weights.value}
        gate = None
        if weights.gate:
            gate = recorder.words_per_row("raw gate", size)
            projections[gate] = weights.gate
        step = attrs.evolve(
            step,
            ring=self._ring,
            raw_value=value,
            raw_gate=gate,
            compressed_norm=weights.norm,
            pooled=recorder.words_per_row("pooled", size),
            compresses=True,
            pair_rows=self._pair_rows,
        )
        return step, projections

    def decode_index_keys(self, recorder: DecodeRecorder, common: Latent, pooled: Pointer) -> IndexKeys:
        weights = self._weights
        raw = recorder.words_per_row("raw index key", weights.index_key.rows)
        recorder.project("index key", pooled, {raw: weights.index_key})
        step = attrs.evolve(common, raw_index_key=raw, index_key_norm=weights.index_key_norm)
        return recorder.add(step.as_step(IndexKeys))

    def prefill_inputs(self, recorder: PrefillRecorder, decoded: LatentKeys, x: Pointer) -> LatentKeys:
        """Adds the products that a span's compression needs, and returns the step with their results."""
        weights = self._weights
        return attrs.evolve(
            decoded,
            raw_value=recorder.multiply("compressor", weights.value, x, floats=True),
            raw_gate=recorder.multiply("compressor", weights.gate, x, floats=True) if weights.gate else None,
            pooled=recorder.bytes_per_row(HALF_BYTES * weights.value.rows),
        )

    def prefill_index_keys(self, recorder: PrefillRecorder, decoded: IndexKeys, pooled: Pointer) -> None:
        raw = recorder.multiply("index key", self._weights.index_key, pooled, floats=True)
        recorder.add(PromptLatent(step=attrs.evolve(decoded, raw_index_key=raw)))

    # In every layer that attends to them

    def bring_far_pages(self, recorder: PrefillRecorder, step: LatentAttend) -> LatentAttend:
        """Copies the rows of the far pages to the GPU for a span, and returns the step as one that reads the copy."""
        part_bytes = self._page_part_bytes
        copy = recorder.fixed(self._model.limits.far_pages * part_bytes)
        pages = Attention(
            page_table=step.page_table, far_kv=step.far_compressed, far_bytes=step.far_bytes, first_far=step.first_far
        )
        recorder.add(FarPages(step=pages, to=copy, pages=step.pages, part_bytes=part_bytes))
        return attrs.evolve(step, far_compressed=copy, far_bytes=part_bytes)


class RowChoice:
    """The sizes of a model's indexers, and the places where a row carries the latest one's choices."""

    def __init__(
        self, model: Model, *, heads: int, head_size: int, budget: int, candidate_size: int, candidate_budget: int
    ) -> None:
        """The last two are 0 if no indexer makes candidates."""
        require = model.weights.require
        require(
            head_size % _INDEX_SIZE_UNIT == 0 and head_size <= _MOST_INDEX_SIZE and heads <= _MOST_INDEX_HEADS,
            f"up to {_MOST_INDEX_HEADS} indexer heads of a multiple of {_INDEX_SIZE_UNIT}, up to {_MOST_INDEX_SIZE}",
        )
        require(
            not candidate_size
            or (candidate_size in _CANDIDATE_SIZES and (candidate_budget - 1) * candidate_size >= budget),
            f"candidate blocks of one of the sizes {_CANDIDATE_SIZES}, which hold more rows than are chosen",
        )
        self.heads = heads
        self.head_size = head_size
        self.budget = budget
        self.candidate_size = candidate_size
        self.candidate_budget = candidate_budget
        self.chosen_at = model.carry(WORD_BYTES * budget)
        self.candidates_at = model.carry(WORD_BYTES * candidate_budget)


@attrs.frozen(kw_only=True)
class RowIndexer:
    """One layer's indexer, which chooses compressed rows for that layer and the ones that follow."""

    model: Model
    choice: RowChoice
    queries: Matrix  # of the low-rank query
    weights: Matrix  # of x: one for each head
    candidate_role: int

    def decode(
        self, recorder: DecodeRecorder, common: Latent, low_query: Pointer, weights: Pointer
    ) -> tuple[IndexQueries, IndexChoose]:
        choice = self.choice
        raw_queries = recorder.words_per_row("raw index queries", self.queries.rows)
        recorder.project("index queries", low_query, {raw_queries: self.queries})
        common = attrs.evolve(
            common,
            index_queries=recorder.words_per_row("index queries", self.queries.rows // 2),
            index_heads=choice.heads,
        )
        queries = recorder.add(attrs.evolve(common, raw_index_queries=raw_queries).as_step(IndexQueries))
        most_scores = self._most_scores(common.ratio)
        makes_candidates = self.candidate_role == abi.CANDIDATES_MADE
        most_words = score_words(self._most_scores(ratio=1), choice.budget, choice.candidate_size)  # of any layer
        choose = attrs.evolve(
            common,
            index_weights=weights,
            scores=recorder.words_per_row("scores", most_words),
            index_budget=choice.budget,
            candidate_role=self.candidate_role,
            candidate_size=choice.candidate_size,
            candidate_budget=choice.candidate_budget,
            most_scores=most_scores,
            row_scores=score_words(most_scores, choice.budget, choice.candidate_size if makes_candidates else 0),
        )
        return queries, recorder.add(self._writing_to(recorder.carried, choose.as_step(IndexChoose)))

    def prefill(
        self, recorder: PrefillRecorder, decoded: tuple[IndexQueries, IndexChoose], x: Pointer, low_query: Pointer
    ) -> None:
        queries, choose = decoded
        weights = recorder.multiply("index weights", self.weights, x, floats=True)
        raw = recorder.multiply("index queries", self.queries, low_query)
        recorder.add(PromptLatent(step=attrs.evolve(queries, raw_index_queries=raw, index_queries=raw)))

        row_bytes = WORD_BYTES * choose.row_scores
        blocks = max(1, _SCORES_BYTES // (SCORE_BLOCK_ROWS * row_bytes))
        rows = min(blocks * SCORE_BLOCK_ROWS, recorder.most_chunk_rows)
        choose = attrs.evolve(choose, index_queries=raw, index_weights=weights, scores=recorder.fixed(rows * row_bytes))
        recorder.add(PromptLatent(step=self._writing_to(recorder.carried, choose), most_rows=rows))

    def _writing_to(self, carried: Pointer, step: IndexChoose) -> IndexChoose:
        choice = self.choice
        return attrs.evolve(step, chosen=carried + choice.chosen_at, candidates=carried + choice.candidates_at)

    def _most_scores(self, ratio: int) -> int:
        choice = self.choice
        rows = self.model.limits.pages * abi.PAGE_TOKENS // ratio
        if self.candidate_role == abi.CANDIDATES_USED:
            rows = min(rows, choice.candidate_budget * choice.candidate_size)
        return round_up(rows, SCORES_UNIT)
