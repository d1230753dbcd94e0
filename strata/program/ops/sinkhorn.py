"""Manifold-constrained hyper-connections: before each operation, the streams of the residual mix with each other."""

import attrs

from strata.kernels import abi
from strata.kernels.ops.sinkhorn import PromptSinkhorn, Sinkhorn
from strata.kernels.sizes import WORD_BYTES
from strata.kernels.steps import Pointer
from strata.program.model import Model
from strata.program.ops.base import Branch
from strata.program.prefill import PrefillRecorder
from strata.program.recorder import DecodeRecorder


@attrs.frozen(kw_only=True)
class MixerWeights:
    """What turns the residual into a mixer's logits. steps.h has the formula, at Sinkhorn."""

    weights: Pointer
    base: Pointer
    scale: Pointer


@attrs.frozen(kw_only=True)
class SinkhornInput:
    """A BranchInput that sums the streams by the weights that the mixer before it has made."""

    model: Model
    norm: Pointer
    mixer: MixerWeights | None  # None before the head
    pre_at: int  # where a row carries those weights
    is_first: bool  # If so, there are none yet.
    rounds: int
    mix_eps: float

    def decode(self, recorder: DecodeRecorder) -> Branch:
        shape = self.model.shape
        branch = Branch(recorder.words_per_row("x", shape.width), recorder.words_per_row("gates", shape.streams))
        step = attrs.evolve(
            self._step(recorder.carried, branch),
            window=recorder.window,
            residual=recorder.residual,
            partial=recorder.words_per_row("slice sums", self._partial_words),
            raw_x=recorder.words_per_row("raw x", shape.width),
        )
        recorder.add(step)
        return branch

    def prefill(self, recorder: PrefillRecorder) -> Branch:
        mixing = recorder.lasting("mixing", WORD_BYTES * self.model.shape.streams**2)
        branch = Branch(recorder.x, recorder.gates, mixing)
        recorder.begin_overlay()
        step = attrs.evolve(
            self._step(recorder.carried, branch),
            partial=recorder.bytes_per_row(WORD_BYTES * self._partial_words),
            raw_x=recorder.bytes_per_row(WORD_BYTES * self.model.shape.width),
        )
        recorder.add(PromptSinkhorn(step=step))
        recorder.begin_overlay()
        return branch

    @property
    def _partial_words(self) -> int:
        return self.model.shape.width // abi.SINKHORN_SLICE * abi.SINKHORN_SUMS

    def _step(self, carried: Pointer, branch: Branch) -> Sinkhorn:
        """Returns the step that makes this branch, without its working buffers."""
        step = Sinkhorn(
            norm=self.norm,
            pre=carried + self.pre_at,
            x=branch.x,
            carried_bytes=self.model.carried_bytes,
            eps=self.model.eps,
            width=self.model.shape.width,
            is_first=self.is_first,
        )
        if not self.mixer:
            return step
        return attrs.evolve(
            step,
            weights=self.mixer.weights,
            base=self.mixer.base,
            scale=self.mixer.scale,
            gates=branch.gates,
            mixing=branch.mixing,
            mix_eps=self.mix_eps,
            rounds=self.rounds,
        )


class SinkhornChain:
    """Makes a model's mixers in their order, and hands each the weights from the one before. `forward` owns it."""

    def __init__(self, model: Model, *, rounds: int, eps: float) -> None:
        shape = model.shape
        model.weights.require(
            shape.streams == abi.SINKHORN_STREAMS and shape.width % abi.SINKHORN_SLICE == 0,
            f"{abi.SINKHORN_STREAMS} streams, whose length is a multiple of {abi.SINKHORN_SLICE}",
        )
        self._model = model
        self._rounds = rounds
        self._eps = eps
        self._pre_at = model.carry(WORD_BYTES * shape.streams)
        self._has_made_any = False

    def next_input(self, norm: Pointer, mixer: MixerWeights | None) -> SinkhornInput:
        is_first = not self._has_made_any
        self._has_made_any = True
        return SinkhornInput(
            model=self._model,
            norm=norm,
            mixer=mixer,
            pre_at=self._pre_at,
            is_first=is_first,
            rounds=self._rounds,
            mix_eps=self._eps,
        )
