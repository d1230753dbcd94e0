"""The RMS norm before each operation of a model whose residual has one stream."""

import attrs

from strata.kernels.ops.norm import Norm, PromptNorm
from strata.kernels.steps import Pointer
from strata.program.model import Model
from strata.program.ops.base import Branch
from strata.program.prefill import PrefillRecorder
from strata.program.recorder import DecodeRecorder


def residual_norm(model: Model, weight: Pointer, out: Pointer) -> PromptNorm:
    """Returns the prefill step that normalises each stream of the residual with its own part of `weight`."""
    shape = model.shape
    return PromptNorm(
        weight=weight,
        out=out,
        eps=model.eps,
        streams=shape.streams,
        width=shape.width,
        x_streams=shape.streams,
        weight_streams=shape.streams,
        out_pitch=shape.width,
    )


@attrs.frozen
class NormInput:
    """A BranchInput that normalises the residual."""

    model: Model
    weight: Pointer
    buffer_name: str = "x"  # Under a name of its own, a window's result outlasts the operations that follow.

    def result(self, recorder: DecodeRecorder) -> Pointer:
        """Returns the buffer that `decode` fills for each row of the window."""
        return recorder.words_per_row(self.buffer_name, self.model.shape.width)

    def decode(self, recorder: DecodeRecorder) -> Branch:
        width = self.model.shape.width
        x = self.result(recorder)
        recorder.add(
            Norm(
                window=recorder.window,
                residual=recorder.residual,
                weight=self.weight,
                x=x,
                eps=self.model.eps,
                width=width,
            )
        )
        return Branch(x)

    def prefill(self, recorder: PrefillRecorder) -> Branch:
        recorder.begin_overlay()
        recorder.add(residual_norm(self.model, self.weight, out=recorder.x))
        return Branch(recorder.x)
