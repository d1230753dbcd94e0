"""The steps of an RMS norm."""

import attrs

from strata.kernels.c_types import F32, I32
from strata.kernels.devices.base import Card, Launch
from strata.kernels.launch.base import DecodeStep, PrefillStep, RowLaunch, launch
from strata.kernels.steps import Ptr


@attrs.frozen(kw_only=True, eq=False)
class Norm(DecodeStep):
    """Normalises a residual of one stream."""

    name = "norm"

    residual: Ptr = None
    weight: Ptr = None
    x: Ptr = None
    eps: F32 = 0
    width: I32 = 0

    def launches(self, capacity: int, card: Card) -> list[Launch]:
        return [launch(self, card, "window.cu", "rms_norm", grid=[capacity], threads=256)]


@attrs.frozen(kw_only=True, eq=False)
class PromptNorm(PrefillStep):
    """Normalises each stream of each row by itself."""

    name = "prompt_norm"

    x: Ptr = None
    weight: Ptr = None
    out: Ptr = None
    eps: F32 = 0
    streams: I32 = 0
    width: I32 = 0
    x_streams: I32 = 0
    weight_streams: I32 = 0
    out_pitch: I32 = 0

    def launches(self, card: Card) -> list[RowLaunch]:
        return [RowLaunch(launch(self, card, "prompt_rows.cu", "prompt_norm", grid=[self.streams], threads=128))]
