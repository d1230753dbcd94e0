"""The input of the draft (MTP) layer, which predicts from a row's residual and the token after it."""

import attrs
import numpy as np

from strata.kernels.ops.draft import DraftInput
from strata.kernels.ops.embed import Embed, PromptEmbed
from strata.kernels.ops.product import Product
from strata.kernels.ops.project import Project
from strata.kernels.ops.rows import ToHost
from strata.kernels.sizes import HALF_BYTES, WORD_BYTES
from strata.kernels.steps import Matrix, Pointer
from strata.program.model import Model
from strata.program.ops.base import Operation
from strata.program.ops.head import DraftVocabulary
from strata.program.ops.norm import NormInput, residual_norm
from strata.program.prefill import PrefillRecorder
from strata.program.recorder import DecodeRecorder

_COMMON_TOKENS = 1 << 16  # BPE numbers its tokens from the most frequent on.


def _draft_vocabulary(model: Model) -> DraftVocabulary:
    if model.shape.vocabulary <= _COMMON_TOKENS:
        return DraftVocabulary()
    words = 1 + 2 * model.shape.vocabulary  # a count, a list and a flag for each token
    seen = model.weights.constant(WORD_BYTES * words, lambda: np.zeros(words, np.int32))
    return DraftVocabulary(common=_COMMON_TOKENS, seen=seen)


@attrs.frozen
class HeadNorms:
    """The norms before the model's head and the draft layer's. Each must have a `buffer_name` of its own."""

    model: NormInput
    draft: NormInput


class DraftInputOp(Operation[None]):
    """Makes the draft layer's residual by projecting, stream by stream, the next token's embedding and a residual.

    It also notes each token in `vocabulary`, which the draft layer's head is to be given. With `head_norms`, it
    takes each residual as the head before it did: normalised.
    """

    def __init__(
        self,
        model: Model,
        *,
        table: Matrix,
        embedding_norm: Pointer,
        residual_norm: Pointer,
        projection: Matrix,
        head_norms: HeadNorms | None = None,
    ) -> None:
        self._model = model
        self._table = table
        self._embedding_norm = embedding_norm
        self._residual_norm = residual_norm
        self._projection = projection
        self._head_norms = head_norms
        self.vocabulary = _draft_vocabulary(model)

    def _window_residual(self, recorder: DecodeRecorder) -> Pointer:
        """The first draft follows from the model's residual, and each later one from that of the draft before it."""
        follows_model = recorder.draft_depth in (0, 1)
        if norms := self._head_norms:
            return (norms.model if follows_model else norms.draft).result(recorder)
        return recorder.model_residual if follows_model else recorder.residual

    def _pass_residual(self, recorder: PrefillRecorder) -> Pointer | None:
        """Returns the floats that stand in for the model's residual, or None if that is taken as it is."""
        if not self._head_norms:
            return None
        # A pass has no head, so its norm is applied here. That gives fp16, and the next norm reads floats.
        width = self._model.shape.width
        floats = recorder.bytes_per_row(WORD_BYTES * width)
        recorder.add(residual_norm(self._model, self._head_norms.model.weight, out=recorder.x))
        recorder.add(ToHost(x=recorder.x, host_x=floats, width=width, used=1))  # It writes to VRAM as well as to RAM.
        return floats

    def decode(self, recorder: DecodeRecorder) -> None:
        shape = self._model.shape
        embedding = recorder.words_per_row("embedding", shape.width)
        recorder.add(Embed(window=recorder.window, table=self._table, residual=embedding, scale=1.0, streams=1))

        x = recorder.words_per_row("draft input", 2 * shape.streams * shape.width)
        step = DraftInput(
            window=recorder.window,
            embedding=embedding,
            embedding_norm=self._embedding_norm,
            residual=self._window_residual(recorder),
            residual_norm=self._residual_norm,
            x=x,
            seen=self.vocabulary.seen,
            eps=self._model.eps,
            streams=shape.streams,
            width=shape.width,
            vocabulary=shape.vocabulary,
            common=self.vocabulary.common,
        )
        recorder.add(step)
        project = Project(
            label="input",
            window=recorder.window,
            x=x,
            matrix=(self._projection,),
            out=(recorder.residual,),
            repeats=shape.streams,
        )
        recorder.add(project)

    def prefill(self, recorder: PrefillRecorder, decoded: None) -> None:
        model = self._model
        shape = model.shape
        recorder.begin_overlay()
        embedding = recorder.bytes_per_row(WORD_BYTES * shape.width)
        embed = PromptEmbed(
            table=self._table,
            history=recorder.history,
            out=embedding,
            seen=self.vocabulary.seen,
            scale=1.0,
            streams=1,
            pages=model.limits.pages,
            ahead=1,
            vocabulary=shape.vocabulary,
            common=self.vocabulary.common,
        )
        recorder.add(embed)

        # Each stream of x has the one embedding in its first half, and its own residual in the second.
        pitch = 2 * shape.width
        x = recorder.bytes_per_row(HALF_BYTES * shape.streams * pitch)
        first_halves = residual_norm(model, self._embedding_norm, out=x)
        recorder.add(attrs.evolve(first_halves, x=embedding, x_streams=1, weight_streams=1, out_pitch=pitch))
        second_halves = residual_norm(model, self._residual_norm, out=x + HALF_BYTES * shape.width)
        recorder.add(attrs.evolve(second_halves, x=self._pass_residual(recorder), out_pitch=pitch))

        # Without `out`, the product overwrites the model's residual, which the pass no longer needs.
        recorder.add(Product(label="input", matrix=self._projection, x=x, float_out=True, repeats=shape.streams))
