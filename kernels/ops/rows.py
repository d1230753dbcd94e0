"""The small steps of a prefill pass that several operations use to add or move rows."""

import attrs

from strata.kernels.c_types import F32, I32, U64, Flag
from strata.kernels.devices.base import Card
from strata.kernels.launch.base import MAX_THREADS, PrefillStep, RowLaunch, elementwise_launch, launch
from strata.kernels.steps import Ptr


@attrs.frozen(kw_only=True, eq=False)
class PromptAdd(PrefillStep):
    """Adds an operation's result to each stream of the residual."""

    name = "prompt_add"

    y: Ptr = None
    y_gate: Ptr = None
    gates: Ptr = None
    mixing: Ptr = None
    weights: Ptr = None
    picked: Ptr = None
    scale: F32 = 0
    streams: I32 = 0
    width: I32 = 0
    used: I32 = 0
    mixes_streams: Flag = attrs.Factory(lambda self: self.mixing is not None, takes_self=True)

    def launches(self, card: Card) -> list[RowLaunch]:
        return [elementwise_launch(self, card, "prompt_add", self.width)]


@attrs.frozen(kw_only=True, eq=False)
class KeepRecent(PrefillStep):
    """Leaves a span's last rows in a ring of the sequence's state, for the rows that follow."""

    name = "keep_recent"

    x: Ptr = None
    ring: Ptr = None
    slot_bytes: U64 = 0
    width: I32 = 0
    ring_rows: I32 = 0
    kept: I32 = 0

    def launches(self, card: Card) -> list[RowLaunch]:
        return [
            RowLaunch.once(launch(self, card, "prompt_rows.cu", "keep_recent", grid=[self.kept], threads=MAX_THREADS))
        ]


@attrs.frozen(kw_only=True, eq=False)
class HostRows(PrefillStep):
    """The arguments of a copy of rows between the GPU, which has them as fp16, and the CPU pool."""

    x: Ptr = None
    host_x: Ptr = None
    host_list: Ptr = None
    width: I32 = 0
    used: I32 = 0

    def launches(self, card: Card) -> list[RowLaunch]:
        return [elementwise_launch(self, card, self.name, self.width)]


class ToHost(HostRows):
    """Writes rows to RAM as floats."""

    name = "to_host"


class FromHost(HostRows):
    """Reads rows of floats from RAM."""

    name = "from_host"
