"""The steps of hyper-connections, which mix the streams of the residual into an operation's input."""

from collections.abc import Sequence

import attrs

from strata.kernels.c_types import F32, I32
from strata.kernels.devices.base import Card, Launch
from strata.kernels.launch.base import DecodeStep, PrefillStep, RowLaunch, elementwise_launch
from strata.kernels.launch.matvec import Part, Stage, matvec_launch
from strata.kernels.steps import Mat, Matrix, OptionalMat, Ptr


@attrs.frozen(kw_only=True, eq=False)
class Mix(DecodeStep):
    """Makes an operation's input and its gates, by a product down to a low rank and one back up."""

    name = "mix"

    residual: Ptr = None
    norm: Ptr = None
    down: Mat
    inject: OptionalMat = None
    up: Mat
    partial: Ptr = None
    x: Ptr = None
    gates: Ptr = None
    handovers: Ptr = None
    mailbox: Ptr = None
    eps: F32 = 0
    streams: I32 = 0
    width: I32 = 0
    rank: I32 = 0

    def launches(self, capacity: int, card: Card) -> list[Launch]:
        down = [
            Part(format=matrix.format, columns=self.width, items=matrix.rows).sliced() for matrix in self._down_matrices
        ]
        up = Part(format=self.up.format, columns=self.rank, items=self.width, streams=self.streams)
        stages = {
            "DOWN": Stage(parts=down, other_blocks=1, repeats=self.streams),
            "UP": Stage(parts=[up], other_blocks=1),
        }
        return [matvec_launch(self, card, "mix.cu", "mix", stages=stages, capacity=capacity)]

    def first_weights(self) -> Sequence[Matrix]:
        return [self.down]

    def moved_bytes(self, launch: Launch) -> int:
        return sum(matrix.size_bytes for matrix in (*self._down_matrices, self.up))

    @property
    def _down_matrices(self) -> list[Matrix]:
        return [self.down, self.inject] if self.inject else [self.down]


@attrs.frozen(kw_only=True, eq=False)
class PromptMix(PrefillStep):
    """The arguments of the two steps that lie between and after the products of a prefill mixer."""

    down: Ptr = None
    inject: Ptr = None
    normed: Ptr = None
    logits: Ptr = None
    low: Ptr = None
    x: Ptr = None
    gates: Ptr = None
    streams: I32 = 0
    width: I32 = 0
    rank: I32 = 0
    splits: I32 = 0

    def launches(self, card: Card) -> list[RowLaunch]:
        return [elementwise_launch(self, card, self.name, self.width)]


class MixLow(PromptMix):
    """Sums the split products, and makes the low-rank activation and the gates of them."""

    name = "mix_low"


class MixMean(PromptMix):
    """Averages the normalised streams, each weighted by the sigmoid of its logits."""

    name = "mix_mean"
