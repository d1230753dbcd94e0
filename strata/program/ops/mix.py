"""Hyper-connections: the residual has several streams, and each operation reads and writes its own mixture of them."""

import attrs

from strata.kernels.ops.mix import Mix, MixLow, MixMean
from strata.kernels.sizes import HALF_BYTES, round_up
from strata.kernels.steps import Matrix, Pointer
from strata.program.model import Model
from strata.program.ops.base import Branch
from strata.program.ops.norm import residual_norm
from strata.program.prefill import PrefillRecorder
from strata.program.recorder import DecodeRecorder

_WHOLE_BLOCKS_COLUMNS = 256  # A multiple of this many weights is whole blocks in every format.


@attrs.frozen(kw_only=True)
class MixInput:
    """A BranchInput that mixes the streams, and gives a gate for each. steps.h has the formula, at Mix."""

    model: Model
    norm: Pointer
    down: Matrix
    inject: Matrix | None  # None before the head, which adds nothing to the residual
    up: Matrix

    def decode(self, recorder: DecodeRecorder) -> Branch:
        shape = self.model.shape
        rank = self.down.rows
        x = recorder.words_per_row("x", shape.width)
        gates = recorder.words_per_row("gates", shape.streams)
        # Each stream has its own share of the products by `down` and `inject`, and the factor of its norm.
        partial = recorder.words_per_row("mix", shape.streams * round_up(rank + shape.streams + 1, 4))
        step = Mix(
            window=recorder.window,
            residual=recorder.residual,
            norm=self.norm,
            down=self.down,
            inject=self.inject,
            up=self.up,
            partial=partial,
            x=x,
            gates=gates,
            handovers=recorder.handovers,
            mailbox=recorder.mailbox,
            eps=self.model.eps,
            streams=shape.streams,
            width=shape.width,
            rank=rank,
        )
        recorder.add(step)
        return Branch(x, gates)

    def prefill(self, recorder: PrefillRecorder) -> Branch:
        streams = self.model.shape.streams
        width = self.model.shape.width
        rank = self.down.rows
        recorder.begin_overlay()
        normed = recorder.bytes_per_row(HALF_BYTES * streams * width)
        low = recorder.bytes_per_row(HALF_BYTES * rank)
        recorder.add(residual_norm(self.model, self.norm, out=normed))

        # These matrices have few rows, so each stream's columns get their own blocks if they can be split off.
        splits = streams if width % _WHOLE_BLOCKS_COLUMNS == 0 else 1
        inject: Pointer | None = None
        if self.inject:
            down, inject = recorder.multiply_pair("mix down", self.down, self.inject, normed, splits=splits)
        else:
            down = recorder.multiply("mix down", self.down, normed, floats=True, splits=splits)
        recorder.add(
            MixLow(
                down=down,
                inject=inject,
                low=low,
                gates=recorder.gates,
                streams=streams,
                width=width,
                rank=rank,
                splits=splits,
            )
        )

        logits = recorder.multiply("mix up", self.up, low)
        recorder.add(
            MixMean(
                down=down,
                inject=inject,
                normed=normed,
                logits=logits,
                x=recorder.x,
                streams=streams,
                width=width,
                rank=rank,
            )
        )
        recorder.begin_overlay()
        return Branch(recorder.x, recorder.gates)
