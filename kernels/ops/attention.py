"""The steps of attention between its projections, with or without an indexer."""

from typing import Annotated

import attrs

from strata.kernels import abi
from strata.kernels.c_types import F32, I32, U32, U64, Flag
from strata.kernels.devices.base import Card, Launch
from strata.kernels.launch.base import (
    DEFAULT_REGISTERS,
    MAX_REGISTERS,
    MAX_THREADS,
    REGISTER_FILE,
    VECTOR_BYTES,
    WARP_SIZE,
    DecodeStep,
    PrefillStep,
    RowLaunch,
    launch,
    registers_each,
)
from strata.kernels.sizes import HALF_BYTES, WORD_BYTES, ceil_div, round_up
from strata.kernels.steps import Ptr

TILE_TOKENS = 32  # In a window, a block attends to this many tokens at a time.
SCORE_TILE_ROWS = 128  # In a prefill pass, a block of the indexer scores this many rows.
_QUERY_TILE = 16  # the queries that the tensor cores multiply at once, and the tokens that they take with them
_KV_GROUP_VALUES = 32  # These many values of a quantised key or value share an fp16 scale.
_POINTER_BYTES = 8
_ROWS_FOR_TWO_BLOCKS = 4  # So many rows have more blocks than the card holds, unless two share a multiprocessor.


def _kv_record_bytes(kv_type: int, size: int) -> int:
    if kv_type == abi.KV_FP16:
        return round_up(HALF_BYTES * size, 8)
    code_bytes = size // 2 if kv_type == abi.KV_Q4 else size
    return round_up(code_bytes + HALF_BYTES * ceil_div(size, _KV_GROUP_VALUES), 8)


def kv_pair_bytes(key_type: int, value_type: int, size: int) -> int:
    """Returns the bytes of one token's key and value in one head. It mirrors the function in formulas.h."""
    return round_up(_kv_record_bytes(key_type, size) + _kv_record_bytes(value_type, size), VECTOR_BYTES)


@attrs.frozen(kw_only=True, eq=False)
class Attention(DecodeStep):
    """Stores a window's keys and values, and attends if it is given queries."""

    name = "attention"

    page_table: Ptr = None
    q: Ptr = None
    k: Ptr = None
    v: Ptr = None
    q_norm: Ptr = None
    k_norm: Ptr = None
    frequencies: Ptr = None
    pictures: Ptr = None
    height_pairs: U32 = 0
    width_pairs: U32 = 0
    kv: Ptr = None
    far_kv: Ptr = None
    index_q: Ptr = None
    index_k: Ptr = None
    index_q_norm: Ptr = None
    index_k_norm: Ptr = None
    index_ring: Ptr = None
    index_keys: Ptr = None
    scores: Ptr = None
    selected: Ptr = None
    partial: Ptr = None
    out: Ptr = None
    packed: Ptr = None
    handovers: Ptr = None
    mailbox: Ptr = None
    slot_bytes: U64 = 0
    page_bytes: U64 = 0
    index_bytes: U64 = 0
    far_bytes: U64 = 0
    first_far: U32 = 0
    eps: F32 = 0
    scale: F32 = 0
    rope_gain: F32 = 1
    heads: I32 = 0
    kv_heads: I32 = 0
    head_size: I32 = 0
    gated: Flag = False
    key_type: I32 = 0
    value_type: I32 = 0
    pages: I32 = 0
    splits: I32 = 0
    rotated: I32 = 0
    adjacent_pairs: Flag = False
    index_heads: I32 = 0
    index_size: I32 = 0
    index_ratio: I32 = 0
    index_budget: I32 = 0
    ring_rows: I32 = 0

    def launches(self, capacity: int, card: Card) -> list[Launch]:
        heads_to_prepare = self.heads + 2 * self.kv_heads
        if self.index_heads:
            heads_to_prepare += self.index_heads + 1  # The indexer's queries share one key.
        launches = [
            launch(
                self, card, "attention.cu", "attention_prepare", grid=[heads_to_prepare, capacity], threads=WARP_SIZE
            )
        ]
        if self.q and self.index_heads:
            launches.append(self._indexer_launch(capacity, card))
        if self.q:
            launches.append(self._attending_launch(capacity, card))
        return launches

    def _indexer_launch(self, capacity: int, card: Card) -> Launch:
        """A block fills a multiprocessor, and the rows divide those among themselves."""
        keys = self.pages * abi.PAGE_TOKENS // self.index_ratio
        blocks = max(1, min(ceil_div(keys, WARP_SIZE), card.multiprocessors // capacity - 1))
        grid = [blocks + 1, capacity]
        return launch(self, card, "indexer.cu", "indexer", grid=grid, threads=MAX_THREADS, SCORING_BLOCKS=blocks)

    def _attending_launch(self, capacity: int, card: Card) -> Launch:
        group = self.heads // self.kv_heads
        tile_bytes = 2 * TILE_TOKENS * (HALF_BYTES * self.head_size + VECTOR_BYTES)  # keys and values, padded
        queries_bytes = WORD_BYTES * group * self.head_size
        registers = DEFAULT_REGISTERS
        if capacity >= _ROWS_FOR_TWO_BLOCKS:
            registers = min(registers, registers_each(REGISTER_FILE // 2, WARP_SIZE * group))
        return launch(
            self,
            card,
            "attention.cu",
            "attend",
            grid=[self.splits * self.kv_heads + self.heads, capacity],
            threads=WARP_SIZE * group,
            shared_bytes=tile_bytes + queries_bytes + TILE_TOKENS * _POINTER_BYTES,
            registers=registers,
        )


@attrs.frozen(kw_only=True, eq=False)
class PromptAttention(PrefillStep):
    """The arguments of the three steps of attention in a prefill pass."""

    step: Annotated[Attention, Attention.struct()]
    q: Ptr = None
    index_q: Ptr = None
    out: Ptr = None
    k: Ptr = None
    v: Ptr = None
    index_k: Ptr = None
    scores: Ptr = None
    selected: Ptr = None
    heads: I32 = 0
    kv_heads: I32 = 0
    head_size: I32 = 0
    gated: Flag = False
    key_type: I32 = 0
    value_type: I32 = 0
    pages: I32 = 0
    rotated: I32 = 0
    adjacent_pairs: Flag = False
    index_heads: I32 = 0
    index_size: I32 = 0
    index_ratio: I32 = 0
    index_budget: I32 = 0
    ring_rows: I32 = 0


class PromptPrepare(PromptAttention):
    """Normalises and rotates a span's queries and keys, and stores its keys and values."""

    name = "prepare"

    def launches(self, card: Card) -> list[RowLaunch]:
        heads = 2 * self.kv_heads + 1  # with the indexer's key
        if self.q:
            heads += self.heads + self.index_heads
        warps = 4
        return [
            RowLaunch(
                launch(
                    self,
                    card,
                    "prompt_attention.cu",
                    "prompt_prepare",
                    grid=[ceil_div(heads, warps)],
                    threads=WARP_SIZE * warps,
                )
            )
        ]


class PromptIndex(PromptAttention):
    """Scores the earlier blocks of tokens for each row, and selects the best."""

    name = "index"

    def launches(self, card: Card) -> list[RowLaunch]:
        file = "prompt_attention.cu"
        blocks = ceil_div(card.multiprocessors, 4)
        score = launch(self, card, file, "prompt_score", grid=[blocks], threads=256, registers=MAX_REGISTERS)
        select = launch(self, card, file, "prompt_select", grid=[1], threads=MAX_THREADS, registers=32)
        return [RowLaunch(score, items_per_block=SCORE_TILE_ROWS), RowLaunch(select)]


class PromptAttend(PromptAttention):
    """Attends for each row of a span."""

    name = "attend"

    def launches(self, card: Card) -> list[RowLaunch]:
        group = self.heads // self.kv_heads
        # Rows can share a warp only if they attend to the same tokens.
        rows_per_warp = 1 if self.index_heads else max(1, _QUERY_TILE // group)
        warp_bytes = self._warp_shared_bytes()
        warps = max(1, min(4, card.shared_bytes // warp_bytes))
        attend = launch(
            self,
            card,
            "prompt_attention.cu",
            "prompt_attend",
            grid=[ceil_div(group, _QUERY_TILE), 1, self.kv_heads],
            threads=WARP_SIZE * warps,
            shared_bytes=warps * warp_bytes,
            registers=MAX_REGISTERS,
            ROWS=rows_per_warp,
        )
        return [RowLaunch(attend, items_per_block=warps * rows_per_warp)]

    def _warp_shared_bytes(self) -> int:
        """Returns the size of prompt_attend's struct Shared, which the kernel asserts."""
        queries_bytes = _QUERY_TILE * HALF_BYTES * round_up(self.head_size, WARP_SIZE)
        pair_vectors = kv_pair_bytes(self.key_type, self.value_type, self.head_size) // VECTOR_BYTES
        padded_vectors = pair_vectors // 4 * 4 + 6  # Tokens then start 32 bytes apart in the banks.
        return queries_bytes + _QUERY_TILE * VECTOR_BYTES * padded_vectors


@attrs.frozen(kw_only=True, eq=False)
class FarPages(PrefillStep):
    """Brings one layer's part of the KV pages that are in RAM to the GPU."""

    name = "far_pages"

    step: Annotated[Attention, Attention.struct()]
    to: Ptr = None
    pages: I32 = 0
    part_bytes: I32 = 0

    def launches(self, card: Card) -> list[RowLaunch]:
        return [RowLaunch.once(launch(self, card, "prompt_rows.cu", "far_pages", grid=[16], threads=512))]
