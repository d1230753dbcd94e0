"""The steps that lead from the model's window into the draft layer."""

import attrs

from strata.kernels.c_types import F32, I32, U32
from strata.kernels.devices.base import Card, Launch
from strata.kernels.launch.base import DecodeStep, launch
from strata.kernels.steps import Ptr


@attrs.frozen(kw_only=True, eq=False)
class DraftWindow(DecodeStep):
    """Makes the window of one depth of the draft chain from the window before it and its choices."""

    name = "draft_window"

    next: Ptr = None
    host_choices: Ptr = None
    history: Ptr = None
    page_table: Ptr = None
    mailbox: Ptr = None
    least_logprob: F32 = 0
    depth: U32 = 0
    pages: I32 = 0

    def launches(self, capacity: int, card: Card) -> list[Launch]:
        return [launch(self, card, "draft.cu", "draft_window", grid=[1], threads=256)]


@attrs.frozen(kw_only=True, eq=False)
class DraftInput(DecodeStep):
    """Puts the normalised embedding beside each normalised stream of the residual."""

    name = "draft_input"

    embedding: Ptr = None
    embedding_norm: Ptr = None
    residual: Ptr = None
    residual_norm: Ptr = None
    x: Ptr = None
    seen: Ptr = None
    eps: F32 = 0
    streams: I32 = 0
    width: I32 = 0
    vocabulary: I32 = 0
    common: I32 = 0

    def launches(self, capacity: int, card: Card) -> list[Launch]:
        return [launch(self, card, "draft.cu", "draft_input", grid=[2 * self.streams, capacity], threads=512)]
