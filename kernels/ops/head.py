"""The step that turns logits into tokens."""

import attrs

from strata.kernels import abi
from strata.kernels.c_types import I32
from strata.kernels.devices.base import Card, Launch
from strata.kernels.launch.base import MAX_THREADS, WARP_SIZE, DecodeStep, launch
from strata.kernels.sizes import ceil_div
from strata.kernels.steps import Ptr


@attrs.frozen(kw_only=True, eq=False)
class Sample(DecodeStep):
    """Applies each sequence's penalties and filters to its logits, and draws or scores a token."""

    name = "sample"

    logits: Ptr = None
    adjusted: Ptr = None
    chunks: Ptr = None
    history: Ptr = None
    host_sampling: Ptr = None
    sampling: Ptr = None
    host_masks: Ptr = None
    host_choices: Ptr = None
    seen: Ptr = None
    vocabulary: I32 = 0
    pages: I32 = 0
    common: I32 = 0
    ahead: I32 = 0

    def launches(self, capacity: int, card: Card) -> list[Launch]:
        warps = 8  # Each adjusts one chunk of the vocabulary.
        blocks = ceil_div(self.vocabulary, warps * abi.CHUNK_TOKENS)
        return [
            launch(self, card, "sample.cu", "sample_adjust", grid=[blocks, capacity], threads=WARP_SIZE * warps),
            launch(self, card, "sample.cu", "sample_choose", grid=[1, capacity], threads=MAX_THREADS),
        ]
