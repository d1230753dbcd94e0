"""The steps of the n-gram embedding, whose table stays on the drive."""

import ctypes
from typing import Annotated

import attrs

from strata.kernels.c_types import F32, I32, U32, U64
from strata.kernels.devices.base import Card, Launch
from strata.kernels.launch.base import (
    MAX_THREADS,
    DecodeStep,
    PrefillStep,
    RowLaunch,
    launch,
)
from strata.kernels.steps import Mat, Pointer, Ptr


@attrs.frozen(kw_only=True, eq=False)
class NgramRows(DecodeStep):
    """Looks each row's n-grams up. The CPU pool reads the table, and the GPU waits for it and takes the result."""

    name = "ngram_rows"

    host_window: Ptr = None
    host_earlier: Ptr = None
    table: Mat
    file_offset: U64 = 0
    host_multipliers: Ptr = None
    host_sizes: Ptr = None
    host_offsets: Ptr = None
    host_history: Ptr = None
    host_out: Ptr = None
    out: Ptr = None
    mailbox: Ptr = None
    file: Annotated[Pointer, ctypes.c_uint32]
    reset_token: U32 = 0
    order: I32 = 0
    heads: I32 = 0
    width: I32 = 0
    pages: I32 = 0
    host_token_map: Ptr = None
    layers: U32 = 1

    def launches(self, capacity: int, card: Card) -> list[Launch]:
        return [launch(self, card, "ngram.cu", "ngram_rows", grid=[capacity], threads=256)]


@attrs.frozen(kw_only=True, eq=False)
class NgramMix(DecodeStep):
    """Gates the n-gram value for each stream, convolves it over time, and adds it to the residual."""

    name = "ngram_mix"

    key: Ptr = None
    value: Ptr = None
    key_norm: Ptr = None
    query_norm: Ptr = None
    conv_norm: Ptr = None
    conv: Ptr = None
    ring: Ptr = None
    residual: Ptr = None
    slot_bytes: U64 = 0
    eps: F32 = 0
    streams: I32 = 0
    width: I32 = 0
    taps: I32 = 0
    dilation: I32 = 0
    ring_rows: I32 = 0

    def launches(self, capacity: int, card: Card) -> list[Launch]:
        return [launch(self, card, "ngram.cu", "ngram_mix", grid=[self.streams, capacity], threads=MAX_THREADS)]


@attrs.frozen(kw_only=True, eq=False)
class PromptNgramRows(PrefillStep):
    """Decodes the table's rows that the host has read for a span."""

    name = "prompt_ngram_rows"

    rows: Mat
    out: Ptr = None

    def launches(self, card: Card) -> list[RowLaunch]:
        rows = self.rows
        decode = launch(
            self,
            card,
            "prompt_rows.cu",
            self.name,
            grid=[1],
            threads=128,
            TABLE_TYPE=rows.format.name,
            WIDTH=rows.columns,
        )
        return [RowLaunch(decode)]


@attrs.frozen(kw_only=True, eq=False)
class PromptNgramMix(PrefillStep):
    """Does for a span what NgramMix does for a window."""

    name = "ngram_mix"

    step: Annotated[NgramMix, NgramMix.struct()]
    key: Ptr = None
    value: Ptr = None
    normed: Ptr = None
    streams: I32 = 0
    width: I32 = 0
    taps: I32 = 0
    dilation: I32 = 0
    ring_rows: I32 = 0

    def launches(self, card: Card) -> list[RowLaunch]:
        return [
            RowLaunch(launch(self, card, "prompt_rows.cu", kernel, grid=[self.streams], threads=256))
            for kernel in ("ngram_gate_rows", "ngram_convolve")
        ]
