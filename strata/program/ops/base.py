"""What an operation is, and the parts that several operations have in common."""

import abc
from typing import ClassVar, Generic, Protocol, TypeVar

import attrs

from strata.kernels.ops.project import Project
from strata.kernels.ops.rows import PromptAdd
from strata.kernels.steps import Matrix, Pointer
from strata.program.model import Model
from strata.program.prefill import PrefillRecorder
from strata.program.recorder import DecodeRecorder

_QUANTISED_GROUP = 32  # the activations that share a scale

_DecodedT = TypeVar("_DecodedT")


class Operation(abc.ABC, Generic[_DecodedT]):
    """A part of a model that reads the residual or adds to it, such as one layer's attention.

    Its constructor checks its weights, and reserves its parts of the model's caches. It never changes after that.
    """

    stores_kv: ClassVar[bool] = False  # If it does, its `decode` must heed the recorder's `only_stores_kv`.
    ends_layer: ClassVar[bool] = False  # Only after such an operation may the next card take over.

    @abc.abstractmethod
    def decode(self, recorder: DecodeRecorder) -> _DecodedT:
        """Records the steps for a decode window, and returns those that `prefill` builds on.

        In the draft layer, this is called once for each depth of the chain.
        """

    @abc.abstractmethod
    def prefill(self, recorder: PrefillRecorder, decoded: _DecodedT) -> None:
        """Records the steps for a prefill pass. They must leave the caches as the steps of `decode` would.

        An operation that looks at earlier rows ends with `recorder.end_mixing()`, so that a checkpoint can cut it.
        """


@attrs.frozen
class Branch:
    """An operation's input, and the weight of its result in each stream of the residual."""

    x: Pointer
    gates: Pointer | None = None  # None for weights of 1
    mixing: Pointer | None = None  # in a pass, how the streams are to be mixed before the result is added


class BranchInput(Protocol):
    """The way in which an operation gets its input from the residual: by a norm, or by hyper-connections."""

    def decode(self, recorder: DecodeRecorder) -> Branch: ...

    def prefill(self, recorder: PrefillRecorder) -> Branch: ...


@attrs.frozen
class HeadResults:
    """Where the heads of attention or DeltaNet leave their results in a window."""

    floats: Pointer
    packed: Pointer | None  # the same values quantised, which saves the projection that work


@attrs.frozen
class OutputProjection:
    """The end of attention and of DeltaNet: it projects the heads' results and adds them to the residual."""

    model: Model
    matrix: Matrix
    head_size: int

    def inputs(self, recorder: DecodeRecorder) -> HeadResults:
        columns = self.matrix.columns
        packed = None
        if not self.matrix.format.is_float and self.head_size % _QUANTISED_GROUP == 0:
            packed = recorder.words_per_row("packed y", columns // 2)
        return HeadResults(recorder.words_per_row("y", columns), packed)

    def decode(self, recorder: DecodeRecorder, branch: Branch, results: HeadResults) -> None:
        step = Project(
            label="output",
            window=recorder.window,
            x=results.floats,
            gates=branch.gates,
            matrix=(self.matrix,),
            out=(recorder.residual,),
            scale=self.model.residual_scale,
            streams=self.model.shape.streams,
            packed=results.packed,
            is_packed=results.packed is not None,
        )
        recorder.add(step)

    def prefill(self, recorder: PrefillRecorder, branch: Branch, results: Pointer) -> None:
        shape = self.model.shape
        y = recorder.multiply("output", self.matrix, results, floats=True)
        recorder.add(
            PromptAdd(
                y=y,
                gates=branch.gates,
                mixing=branch.mixing,
                scale=self.model.residual_scale,
                streams=shape.streams,
                width=shape.width,
            )
        )
