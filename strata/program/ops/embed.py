"""The token embedding, with which a forward pass begins."""

import attrs

from strata.kernels.ops.embed import Embed, PromptEmbed
from strata.kernels.steps import Matrix
from strata.program.model import Model
from strata.program.ops.base import Operation
from strata.program.prefill import PrefillRecorder
from strata.program.recorder import DecodeRecorder


@attrs.frozen
class EmbedOp(Operation[None]):
    """Sets every stream of the residual to the token's row of the table, times `scale`."""

    model: Model
    table: Matrix
    scale: float = 1.0

    def decode(self, recorder: DecodeRecorder) -> None:
        streams = self.model.shape.streams
        recorder.add(
            Embed(
                window=recorder.window, table=self.table, residual=recorder.residual, scale=self.scale, streams=streams
            )
        )

    def prefill(self, recorder: PrefillRecorder, decoded: None) -> None:
        step = PromptEmbed(
            table=self.table,
            history=recorder.history,
            scale=self.scale,
            streams=self.model.shape.streams,
            pages=self.model.limits.pages,
        )
        recorder.add(step)
