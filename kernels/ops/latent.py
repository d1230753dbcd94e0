"""The steps of latent attention and of its indexer, between their projections. They mirror latent.h."""

from typing import Annotated

import attrs

from strata.kernels import abi
from strata.kernels.c_types import F32, I32, U32, U64, Flag
from strata.kernels.devices.base import Vendor
from strata.kernels.launch.base import (
    MAX_REGISTERS,
    MAX_THREADS,
    QUAD,
    REGISTER_FILE,
    VECTOR_BYTES,
    WARP_SIZE,
    RowLaunch,
    registers_each,
    tile_columns,
)
from strata.kernels.launch.rows import Launcher, RowStep, SpanStep
from strata.kernels.sizes import HALF_BYTES, KIB, WORD_BYTES, ceil_div, round_up
from strata.kernels.steps import Ptr

SCORE_BLOCK_ROWS = 16  # In a pass, a block of the indexer scores this many rows, or half as many.
SCORE_GROUP_KEYS = WARP_SIZE  # The indexer keeps the best score of each group of this many keys.
SCORES_UNIT = QUAD * SCORE_GROUP_KEYS  # The room for a row's scores is a multiple of this.

_TILE_ROWS = 16  # tile.cuh's MMA_ROWS
_OCTET = 8
_POINTER_BYTES = 8
_SPLIT_TOKENS = 64  # In a window, a block attends to this many records.
_SPLIT_TOTALS_WORDS = 4  # A split's result comes with its largest score and its sum, padded to a float4.
_ROOMY_SHARED_BYTES = 96 * KIB
_MOST_PAIRED_QUERY = 4096  # A warp has the registers for two rows' indexer queries of up to this many values.
_LEAST_KEY_BLOCKS = 4  # share a row's keys in a pass, so that the last blocks of a launch are short


@attrs.frozen(kw_only=True, eq=False)
class Latent(RowStep):
    """The arguments of the steps of latent attention."""

    page_table: Ptr = None
    frequencies: Ptr = None
    recent_keys: Ptr = None
    span_keys: Ptr = None
    ring: Ptr = None
    compressed: Ptr = None
    far_compressed: Ptr = None
    compressed_keys: Ptr = None
    raw_query: Ptr = None
    raw_key: Ptr = None
    raw_value: Ptr = None
    raw_gate: Ptr = None
    query_norm: Ptr = None
    key_norm: Ptr = None
    compressed_norm: Ptr = None
    low_query: Ptr = None
    pooled: Ptr = None
    raw_index_key: Ptr = None
    index_key_norm: Ptr = None
    raw_index_queries: Ptr = None
    index_queries: Ptr = None
    index_weights: Ptr = None
    scores: Ptr = None
    chosen: Ptr = None
    candidates: Ptr = None
    q: Ptr = None
    sinks: Ptr = None
    partial: Ptr = None
    out: Ptr = None
    slot_bytes: U64 = 0
    page_bytes: U64 = 0
    index_bytes: U64 = 0
    far_bytes: U64 = 0
    first_far: U32 = 0
    carried_bytes: U32 = 0
    eps: F32 = 0
    heads: I32 = 0
    head_size: I32 = 0
    rotated: I32 = 0
    sliding_window: I32 = 0
    ring_rows: I32 = 0
    ratio: I32 = 0
    pages: I32 = 0
    query_rank: I32 = 0
    compresses: Flag = False
    pair_rows: I32 = 0
    index_heads: I32 = 0
    index_size: I32 = 0
    index_budget: I32 = 0
    candidate_role: I32 = 0
    candidate_size: I32 = 0
    candidate_budget: I32 = 0
    most_scores: I32 = 0
    row_scores: I32 = 0


@attrs.frozen(kw_only=True, eq=False)
class PromptLatent(SpanStep):
    """Runs a step of latent attention on a span."""

    name = "latent"

    step: Annotated[Latent, Latent.struct()]


class LatentKeys(Latent):
    """Normalises the low-rank queries, and stores the keys and any compressed rows."""

    name = "latent_keys"

    def row_launches(self, launcher: Launcher) -> list[RowLaunch]:
        file = "latent_keys.cu"
        keys = launcher.launch(file, self.name, grid=[3 if self.compresses else 2], threads=128)
        if not launcher.is_prefill:
            return [keys]
        recall, keep = (
            RowLaunch.once(launcher.launch(file, name, grid=[self.sliding_window - 1], threads=64).launch)
            for name in ("recall_keys", "keep_keys")
        )
        return [recall, keys, keep]


class IndexKeys(Latent):
    """Stores the indexer's key of each new compressed row."""

    name = "index_keys"

    def row_launches(self, launcher: Launcher) -> list[RowLaunch]:
        return [launcher.launch("latent_keys.cu", self.name, grid=[1], threads=WARP_SIZE)]


class IndexQueries(Latent):
    """Rotates the indexer's queries, and rounds them for the tensor cores."""

    name = "index_queries"

    def row_launches(self, launcher: Launcher) -> list[RowLaunch]:
        threads = 256
        blocks = ceil_div(self.index_heads * self.index_size, QUAD * threads)
        return [launcher.launch("latent_keys.cu", self.name, grid=[blocks], threads=threads)]


class IndexChoose(Latent):
    """Scores the compressed rows for each row, and chooses the best, and any candidates for later layers."""

    name = "index_choose"

    def row_launches(self, launcher: Launcher) -> list[RowLaunch]:
        makes_candidates = self.candidate_role == abi.CANDIDATES_MADE
        select = launcher.launch(
            "latent_indexer.cu", "index_select", grid=[2 if makes_candidates else 1], threads=MAX_THREADS
        )
        shares_keys = launcher.is_prefill and self.candidate_role != abi.CANDIDATES_USED
        return [self._span_score_launch(launcher) if shares_keys else self._score_launch(launcher), select]

    def _score_launch(self, launcher: Launcher) -> RowLaunch:
        """A pass has rows enough to fill the card. A window needs many loads in flight on each multiprocessor."""
        warps = 4
        blocks_each = 3  # as many as a multiprocessor has the registers for
        most_blocks = max(blocks_each * launcher.card.multiprocessors // (launcher.capacity or SCORE_BLOCK_ROWS), 1)
        threads = WARP_SIZE * warps
        return launcher.launch(
            "latent_indexer.cu",
            "index_score",
            grid=[min(self.most_scores // (warps * SCORE_GROUP_KEYS), most_blocks)],
            threads=threads,
            registers=registers_each(REGISTER_FILE // blocks_each, threads),
        )

    def _span_score_launch(self, launcher: Launcher) -> RowLaunch:
        """One block fills a multiprocessor, so the grid is just under a whole number of blocks for each."""
        warps = 8
        card = launcher.card
        holds_two_queries = card.vendor is Vendor.NVIDIA and self.index_heads * self.index_size <= _MOST_PAIRED_QUERY
        block_rows = SCORE_BLOCK_ROWS if holds_two_queries else warps
        row_blocks = ceil_div(launcher.most_rows or block_rows, block_rows)
        key_blocks = max(2 * card.multiprocessors // row_blocks, _LEAST_KEY_BLOCKS)
        return launcher.launch(
            "latent_indexer.cu",
            "index_score_span",
            grid=[min(self.most_scores // SCORES_UNIT, key_blocks)],
            threads=WARP_SIZE * warps,
            block_rows=block_rows,
            registers=MAX_REGISTERS,
        )


def score_words(most_scores: int, budget: int, candidate_size: int) -> int:
    """Returns the size of IndexChoose's `scores` for one row. `candidate_size` is 0 unless it makes candidates."""
    of_blocks = most_scores // candidate_size if candidate_size else QUAD
    of_groups = most_scores // SCORE_GROUP_KEYS
    of_finalists = (budget + 1) * SCORE_GROUP_KEYS
    return round_up(most_scores + of_blocks + of_groups + of_finalists, SCORE_GROUP_KEYS)


def partial_words(heads: int, head_size: int, records: int) -> int:
    """Returns the size of LatentAttend's `partial` for one row that attends to so many records at most."""
    return heads * ceil_div(records, _SPLIT_TOKENS) * (head_size + _SPLIT_TOTALS_WORDS)


class LatentAttend(Latent):
    """Attends to each row's sliding window and chosen rows."""

    name = "latent_attend"

    def row_launches(self, launcher: Launcher) -> list[RowLaunch]:
        file = "latent_attention.cu"
        card = launcher.card
        records = self.sliding_window + self.index_budget
        is_roomy = card.shared_bytes >= _ROOMY_SHARED_BYTES
        tile_tokens = 32 if is_roomy else 16
        head_tiles, parts = self._warps(launcher, is_roomy)
        split_tokens = records if launcher.is_prefill else _SPLIT_TOKENS
        records_bytes = 2 * tile_tokens * (HALF_BYTES * self.head_size + VECTOR_BYTES)
        scores_bytes = WORD_BYTES * head_tiles * parts * _TILE_ROWS * tile_tokens
        tables_bytes = _POINTER_BYTES * round_up(split_tokens, tile_tokens) + WORD_BYTES * self.rotated
        attend = launcher.launch(
            file,
            self.name,
            grid=[ceil_div(self.heads, head_tiles * _TILE_ROWS), 1, ceil_div(records, split_tokens)],
            threads=WARP_SIZE * head_tiles * parts,
            shared_bytes=records_bytes + scores_bytes + tables_bytes,
            registers=MAX_REGISTERS,
            HEAD_TILES=head_tiles,
            PARTS=parts,
            TILE_TOKENS=tile_tokens,
            SPLIT_TOKENS=split_tokens,
        )
        if launcher.is_prefill:
            return [attend]
        threads = round_up(self.head_size // QUAD, WARP_SIZE)
        return [
            attend,
            launcher.launch(file, "latent_join", grid=[self.heads], threads=threads, SPLIT_TOKENS=split_tokens),
        ]

    def _warps(self, launcher: Launcher, is_roomy: bool) -> tuple[int, int]:
        """Returns a block's tiles of heads, and the parts of their channels. A warp takes one of each."""
        head_tiles, parts = 1, 4
        if launcher.is_prefill:  # The more heads a block takes, the fewer times the records are read.
            head_tiles, parts = (4, 2) if is_roomy else (2, 4)
        most_parts = self.head_size // (_OCTET * tile_columns(launcher.card))
        return min(head_tiles, ceil_div(self.heads, _TILE_ROWS)), min(parts, most_parts)
