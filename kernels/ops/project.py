"""The matrix by vector products that all operations use in a window."""

import ctypes
from collections.abc import Sequence
from typing import Annotated

import attrs

from strata.kernels import abi
from strata.kernels.c_types import F32, I32, U32, Flag
from strata.kernels.devices.base import Card, Launch
from strata.kernels.launch.base import DecodeStep
from strata.kernels.launch.matvec import Part, Stage, matvec_launch, parts_of
from strata.kernels.steps import Mat, Matrix, Pointer, Ptr


@attrs.frozen(kw_only=True, eq=False)
class Project(DecodeStep):
    """Multiplies one input by a few matrices."""

    name = "project"

    x: Ptr = None
    gates: Ptr = None
    matrix: Annotated[tuple[Matrix, ...], abi.Matrix * abi.MAX_MATRICES]
    out: Annotated[tuple[Pointer, ...], ctypes.c_uint64 * abi.MAX_MATRICES]
    scale: F32 = 1.0
    matrices: I32 = attrs.Factory(lambda self: len(self.matrix), takes_self=True)
    streams: I32 = 0
    outputs_only: Flag = False
    repeats: I32 = 1
    packed: Ptr = None
    seen: Ptr = None
    is_packed: Flag = False
    common: I32 = 0

    def launches(self, capacity: int, card: Card) -> list[Launch]:
        parts = parts_of(self.matrix)
        stages = {"MATRIX": Stage(parts=parts)}
        inputs = capacity * self.repeats
        return [
            matvec_launch(
                self,
                card,
                "project.cu",
                "project",
                stages=stages,
                capacity=inputs,
                is_mostly_full=not self.outputs_only,
                WIDTH=parts[0].columns,
            )
        ]

    def first_weights(self) -> Sequence[Matrix]:
        return self.matrix

    def moved_bytes(self, launch: Launch) -> int:
        return sum(matrix.row_bytes * (self.common or matrix.rows) for matrix in self.matrix)


@attrs.frozen(kw_only=True, eq=False)
class ProjectGroups(DecodeStep):
    """Multiplies each group of an input's columns by its own rows of a matrix."""

    name = "project_groups"

    x: Ptr = None
    matrix: Mat
    out: Ptr = None
    x_pitch: U32 = 0
    group_count: I32 = 1

    def launches(self, capacity: int, card: Card) -> list[Launch]:
        part = Part.of(self.matrix.slice(0, self.matrix.rows // self.group_count))
        stages = {"GROUP": Stage(parts=[part], repeats=self.group_count)}
        file = "project_groups.cu"
        return [matvec_launch(self, card, file, self.name, stages=stages, capacity=capacity, WIDTH=part.columns)]

    def moved_bytes(self, launch: Launch) -> int:
        return self.matrix.size_bytes
