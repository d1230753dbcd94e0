"""The head, with which a forward pass ends: logits, and the choice of a token."""

from ctypes import sizeof

import attrs

from strata.kernels import abi
from strata.kernels.ops.head import Sample
from strata.kernels.ops.project import Project
from strata.kernels.sizes import WORD_BYTES, ceil_div
from strata.kernels.steps import Matrix, Pointer
from strata.program.model import Model
from strata.program.ops.base import BranchInput, Operation
from strata.program.prefill import PrefillRecorder
from strata.program.recorder import DecodeRecorder


@attrs.frozen(kw_only=True)
class DraftVocabulary:
    """The tokens that a draft may be: the first `common`, and those in `seen`. By default, it may be any token.

    With fewer tokens, the draft layer reads only a part of the head. steps.h describes `seen`, at DraftInput.
    """

    common: int = 0
    seen: Pointer | None = None


@attrs.frozen
class HeadOp(Operation[None]):
    """Computes the logits of a window's outputs, times `scale`, and samples from them."""

    model: Model
    source: BranchInput
    output: Matrix
    scale: float = 1.0
    vocabulary: DraftVocabulary = attrs.Factory(DraftVocabulary)

    def decode(self, recorder: DecodeRecorder) -> None:
        tokens = self.model.shape.vocabulary
        branch = self.source.decode(recorder)
        project = Project(
            label="logits",
            window=recorder.window,
            x=branch.x,
            matrix=(self.output,),
            out=(recorder.logits,),
            scale=self.scale,
            outputs_only=True,
            seen=self.vocabulary.seen,
            common=self.vocabulary.common,
        )
        recorder.add(project)

        chunks_words = ceil_div(tokens, abi.CHUNK_TOKENS) * sizeof(abi.Chunk) // WORD_BYTES
        sample = Sample(
            window=recorder.window,
            logits=recorder.logits,
            adjusted=recorder.words_per_row("adjusted", tokens),
            chunks=recorder.words_per_row("chunks", chunks_words),
            history=recorder.history,
            host_sampling=recorder.exchange.sampling.at(),
            sampling=recorder.sampling,
            host_masks=recorder.exchange.masks.at(),
            host_choices=recorder.choices,
            seen=self.vocabulary.seen,
            vocabulary=tokens,
            pages=self.model.limits.pages,
            common=self.vocabulary.common,
            ahead=1 if recorder.is_drafting else 0,
        )
        recorder.add(sample)

    def prefill(self, recorder: PrefillRecorder, decoded: None) -> None:
        """Records nothing, because a window reads the last token of a prompt."""
