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
    """Sets every stream of the residual to the token's row of the table, times `scale`, or to a picture's row."""

    model: Model
    table: Matrix
    scale: float = 1.0

    def decode(self, recorder: DecodeRecorder) -> None:
        step = Embed(
            window=recorder.window,
            table=self.table,
            residual=recorder.residual,
            pictures=self.model.pictures,
            host_picture_rows=recorder.exchange.picture_rows.at() if self.model.pictures else None,
            scale=self.scale,
            streams=self.model.shape.streams,
        )
        recorder.add(step)

    def prefill(self, recorder: PrefillRecorder, decoded: None) -> None:
        step = PromptEmbed(
            table=self.table,
            history=recorder.history,
            pictures=self.model.pictures,
            picture_rows=recorder.x if self.model.pictures else None,  # No operation has an input there yet.
            scale=self.scale,
            streams=self.model.shape.streams,
            pages=self.model.limits.pages,
        )
        recorder.add(step)
