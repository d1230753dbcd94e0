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

    def decode(self, recorder: DecodeRecorder) -> Branch:
        width = self.model.shape.width
        x = recorder.words_per_row("x", width)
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
