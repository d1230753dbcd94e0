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
    pre_at: int | None  # where a row carries those weights, unless this is the first mixer
    next_pre_at: int
    rounds: int
    mix_eps: float

    def decode(self, recorder: DecodeRecorder) -> Branch:
        shape = self.model.shape
        x = recorder.words_per_row("x", shape.width)
        gates = recorder.words_per_row("gates", shape.streams)
        partial = recorder.words_per_row("slice sums", self._partial_words)
        step = self._step(recorder.carried, partial, x, gates)
        recorder.add(attrs.evolve(step, window=recorder.window, residual=recorder.residual))
        return Branch(x, gates)

    def prefill(self, recorder: PrefillRecorder) -> Branch:
        recorder.begin_overlay()
        partial = recorder.bytes_per_row(WORD_BYTES * self._partial_words)
        recorder.add(PromptSinkhorn(step=self._step(recorder.carried, partial, recorder.x, recorder.gates)))
        recorder.begin_overlay()
        return Branch(recorder.x, recorder.gates)

    @property
    def _partial_words(self) -> int:
        return self.model.shape.width // abi.SINKHORN_SLICE * abi.SINKHORN_SUMS

    def _step(self, carried: Pointer, partial: Pointer, x: Pointer, gates: Pointer) -> Sinkhorn:
        step = Sinkhorn(
            norm=self.norm,
            pre=None if self.pre_at is None else carried + self.pre_at,
            partial=partial,
            x=x,
            carried_bytes=self.model.carried_bytes,
            eps=self.model.eps,
            width=self.model.shape.width,
            is_first=self.pre_at is None,
        )
        if not self.mixer:
            return step
        return attrs.evolve(
            step,
            weights=self.mixer.weights,
            base=self.mixer.base,
            scale=self.mixer.scale,
            next_pre=carried + self.next_pre_at,
            gates=gates,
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
        # A mixer's blocks read their weights while one of them writes the next, so two places take turns.
        self._places = [model.carry(WORD_BYTES * shape.streams) for _ in range(2)]
        self._made = 0

    def next_input(self, norm: Pointer, mixer: MixerWeights | None) -> SinkhornInput:
        pre_at = self._places[(self._made - 1) % 2] if self._made else None
        next_pre_at = self._places[self._made % 2]
        self._made += 1
        return SinkhornInput(
            model=self._model,
            norm=norm,
            mixer=mixer,
            pre_at=pre_at,
            next_pre_at=next_pre_at,
            rounds=self._rounds,
            mix_eps=self._eps,
        )
