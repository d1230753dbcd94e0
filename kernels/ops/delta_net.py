"""The steps of Gated DeltaNet between its projections."""

from ctypes import sizeof
from typing import Annotated

import attrs

from strata.kernels import abi
from strata.kernels.c_types import F32, I32, U64, Flag
from strata.kernels.devices.base import Card, Launch
from strata.kernels.launch.base import MAX_REGISTERS, WARP_SIZE, DecodeStep, PrefillStep, RowLaunch, launch
from strata.kernels.sizes import WORD_BYTES, ceil_div
from strata.kernels.steps import Ptr

KEY_GROUP_CHANNELS = 32  # A DeltaKeys holds this many channels of a key head.
_STRIP_COLUMNS = 16  # In a prefill pass, a warp keeps this many columns of a head's state.


@attrs.frozen(kw_only=True, eq=False)
class DeltaNet(DecodeStep):
    """Runs the recurrence for a window's rows, with a block for each value head of each sequence."""

    name = "delta_net"

    qkv: Ptr = None
    z: Ptr = None
    beta: Ptr = None
    alpha: Ptr = None
    conv: Ptr = None
    a: Ptr = None
    dt_bias: Ptr = None
    norm: Ptr = None
    state: Ptr = None
    pending: Ptr = None
    ring: Ptr = None
    out: Ptr = None
    packed: Ptr = None
    slot_bytes: U64 = 0
    eps: F32 = 0
    key_heads: I32 = 0
    value_heads: I32 = 0
    key_size: I32 = 0
    value_size: I32 = 0
    taps: I32 = 0
    pending_rows: I32 = 0
    ring_rows: I32 = 0
    silu_gate: Flag = False

    def launches(self, capacity: int, card: Card) -> list[Launch]:
        # A thread keeps one part of one column of the state, and each input channel of the head needs a thread too.
        head_channels = 2 * self.key_size + self.value_size
        parts = next(
            parts
            for parts in range(4, self.key_size + 1, 4)
            if self.key_size % parts == 0 and parts * self.value_size >= head_channels
        )
        return [
            launch(
                self,
                card,
                "delta_net.cu",
                "delta_net",
                grid=[self.value_heads, capacity],
                threads=parts * self.value_size,
                registers=64 if capacity == 1 else 128,
                CAPACITY=capacity,
            )
        ]

    def moved_bytes(self, launch: Launch) -> int:
        state_bytes = WORD_BYTES * self.value_heads * self.key_size * self.value_size
        return 2 * state_bytes  # The state is read and written.


@attrs.frozen(kw_only=True, eq=False)
class PromptDeltaNet(PrefillStep):
    """Runs the recurrence for a span, in chunks of DELTA_ROWS."""

    name = "delta_net"

    step: Annotated[DeltaNet, DeltaNet.struct()]
    qkv: Ptr = None
    z: Ptr = None
    beta: Ptr = None
    alpha: Ptr = None
    keys: Ptr = None
    chunks: Ptr = None
    values: Ptr = None
    out: Ptr = None
    key_heads: I32 = 0
    value_heads: I32 = 0
    key_size: I32 = 0
    value_size: I32 = 0
    taps: I32 = 0
    pending_rows: I32 = 0
    ring_rows: I32 = 0
    silu_gate: Flag = False

    def launches(self, card: Card) -> list[RowLaunch]:
        file = "prompt_delta_net.cu"
        heads = self.value_heads
        strips = ceil_div(self.value_size, _STRIP_COLUMNS)
        # A block takes half a head if each can then have a multiprocessor.
        warps = min(strips, 4 if 2 * heads <= card.multiprocessors else 8)
        chunk_bytes = ceil_div(self.key_size, KEY_GROUP_CHANNELS) * sizeof(abi.DeltaKeys) + sizeof(abi.DeltaChunk)

        prepare = launch(self, card, file, "delta_prepare", grid=[self.key_heads + heads], threads=128, registers=96)
        recur = launch(
            self,
            card,
            file,
            "delta_recur",
            grid=[ceil_div(strips, warps), 1, heads],
            threads=WARP_SIZE * warps,
            shared_bytes=2 * chunk_bytes,  # One chunk is staged while another is used.
            registers=MAX_REGISTERS,
        )
        output = launch(
            self, card, file, "delta_output", grid=[ceil_div(heads, 8)], threads=8 * WARP_SIZE, registers=48
        )
        return [
            RowLaunch(prepare, items_per_block=abi.DELTA_ROWS),
            RowLaunch.once(recur),
            RowLaunch(output, items_per_block=4),
        ]
