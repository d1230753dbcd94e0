"""The step of manifold-constrained hyper-connections, which mixes the streams of the residual with each other too."""

from typing import Annotated

import attrs

from strata.kernels import abi
from strata.kernels.c_types import F32, I32, U32, Flag
from strata.kernels.launch.base import QUAD, WARP_SIZE, RowLaunch
from strata.kernels.launch.rows import Launcher, RowStep, SpanStep
from strata.kernels.sizes import ceil_div
from strata.kernels.steps import Ptr

_WARP_LOGITS = 4  # as in sum_slices
_WINDOW_BLOCK_ROWS = 4
_PASS_BLOCK_ROWS = 28  # A block stages 1 KiB for each, and two blocks are to fit in 64 KiB.
_SUMMING_REGISTERS = 72  # so that one block's loads overlap another's sums
_FINISHING_THREADS = 256
_FINISHING_REGISTERS = 48  # so that the loads of many blocks hide one block's iteration


@attrs.frozen(kw_only=True, eq=False)
class Sinkhorn(RowStep):
    """Makes an operation's input and its gates, and mixes the streams among themselves."""

    name = "sinkhorn"

    residual: Ptr = None
    weights: Ptr = None
    base: Ptr = None
    scale: Ptr = None
    norm: Ptr = None
    pre: Ptr = None
    partial: Ptr = None
    raw_x: Ptr = None
    x: Ptr = None
    gates: Ptr = None
    mixing: Ptr = None
    carried_bytes: U32 = 0
    eps: F32 = 0
    mix_eps: F32 = 0
    width: I32 = 0
    rounds: I32 = 0
    is_first: Flag = False

    def row_launches(self, launcher: Launcher) -> list[RowLaunch]:
        file = "sinkhorn.cu"
        logit_warps = abi.SINKHORN_LOGITS // _WARP_LOGITS if self.rounds else 0
        sums = launcher.launch(
            file,
            "sum_slices",
            grid=[self.width // abi.SINKHORN_SLICE],
            threads=WARP_SIZE * (logit_warps + 1),
            block_rows=_PASS_BLOCK_ROWS if launcher.is_prefill else _WINDOW_BLOCK_ROWS,
            registers=_SUMMING_REGISTERS,
        )
        blocks = ceil_div(self.width, QUAD * _FINISHING_THREADS)
        finish = launcher.launch(
            file, "finish_mixer", grid=[blocks], threads=_FINISHING_THREADS, registers=_FINISHING_REGISTERS
        )
        return [sums, finish]


@attrs.frozen(kw_only=True, eq=False)
class PromptSinkhorn(SpanStep):
    """Runs Sinkhorn on a span."""

    name = "sinkhorn"

    step: Annotated[Sinkhorn, Sinkhorn.struct()]
