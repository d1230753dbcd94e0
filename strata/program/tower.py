"""The vision tower as steps (tower.h). It turns a picture's pixels into one row of the model's width for each token.

The steps come in stages: the patch embedding, each block, and the merger. A GPU holds only one stage's weights at a
time, and other sequences' windows can run between two stages.
"""

from collections.abc import Sequence

import attrs

from strata.kernels import abi
from strata.kernels.launch.base import PrefillStep
from strata.kernels.ops.product import Product
from strata.kernels.ops.tower import (
    TILE_PATCHES,
    TowerActivate,
    TowerAddNorm,
    TowerAttention,
    TowerPatches,
    TowerPlace,
    pair_bytes,
    query_bytes,
)
from strata.kernels.sizes import HALF_BYTES, WORD_BYTES, round_up
from strata.kernels.steps import Buffer, Kind, Matrix, Pointer

TOKEN_PATCHES = abi.MERGE_SIDE**2
PATCH_VALUES = abi.COLOURS * abi.PATCH_SIDE**2


@attrs.frozen
class Linear:
    """A matrix and its bias."""

    matrix: Matrix
    bias: Pointer


@attrs.frozen
class LayerNorm:
    """The weights of a LayerNorm."""

    weight: Pointer
    bias: Pointer


@attrs.frozen(kw_only=True)
class TowerBlock:
    """The weights of one transformer block."""

    attention_norm: LayerNorm
    qkv: Linear
    out: Linear
    feed_forward_norm: LayerNorm
    up: Linear
    down: Linear


@attrs.frozen(kw_only=True)
class TowerWeights:
    """All that a tower's file says."""

    mean: tuple[float, ...]  # of each colour
    deviation: tuple[float, ...]
    first_frame: Matrix  # The patch embedding is one for video. A picture is both frames of a patch.
    second_frame: Linear
    table: Pointer
    table_side: int
    blocks: Sequence[TowerBlock]
    heads: int
    eps: float
    merger_norm: LayerNorm
    merger_up: Linear
    merger_down: Linear


@attrs.frozen
class TowerStage:
    """Steps that run together."""

    steps: list[PrefillStep]
    rows_per_token: int  # of the span that they work on

    @property
    def weights(self) -> list[Buffer]:
        """Returns the tensors that the steps read."""
        values = (value for step in self.steps for _, value in step.arguments())
        pointers = (value.data if isinstance(value, Matrix) else value for value in values)
        buffers = (pointer.buffer for pointer in pointers if isinstance(pointer, Pointer))
        return [buffer for buffer in dict.fromkeys(buffers) if buffer.kind is Kind.TOWER]


@attrs.frozen(kw_only=True)
class TowerProgram:
    """Everything that a tower does for one picture. It is plain data, which the model's program holds."""

    stages: list[TowerStage]
    working: list[Buffer]  # These have an address only while a picture is read.
    pixels: Buffer  # the working buffer that the first stage reads
    rows: Buffer  # the one in which the last stage leaves the result, as fp16


def _multiply(matrix: Matrix, x: Pointer, out: Pointer, *, floats: bool = False) -> Product:
    return Product(label="tower", matrix=matrix, x=x, out=out, float_out=floats, repeats=1)


class _TowerRecorder:
    """Has the working buffers, which all stages share, and makes each stage's steps. `record_tower` owns it."""

    def __init__(self, weights: TowerWeights, most_tokens: int) -> None:
        self._weights = weights
        self._width = width = weights.first_frame.rows
        self._head_size = width // weights.heads
        self._patches = round_up(most_tokens * TOKEN_PATCHES, TILE_PATCHES)
        self.working: list[Buffer] = []

        block = weights.blocks[0]
        self.pixels = self._bytes_per_patch(PATCH_VALUES)
        self._residual = self._bytes_per_patch(WORD_BYTES * width)
        self._x = self._bytes_per_patch(HALF_BYTES * width)  # the input of a product
        self._y = self._bytes_per_patch(WORD_BYTES * width)  # a product's result for the residual
        self._wide = self._bytes_per_patch(HALF_BYTES * max(PATCH_VALUES, block.qkv.matrix.rows, block.up.matrix.rows))
        self._queries = self._bytes_per_patch(weights.heads * query_bytes(self._head_size))
        self._pairs = self._bytes_per_patch(weights.heads * pair_bytes(self._head_size))
        self.rows = self._bytes_per_patch(HALF_BYTES * weights.merger_down.matrix.rows // TOKEN_PATCHES)

    def _bytes_per_patch(self, patch_bytes: int) -> Pointer:
        self.working.append(Buffer(Kind.SCRATCH, self._patches * patch_bytes))
        return self.working[-1].at()

    def _add_to_residual(self, linear: Linear, x: Pointer, next_norm: LayerNorm) -> list[PrefillStep]:
        add_norm = TowerAddNorm(
            y=self._y,
            y_bias=linear.bias,
            weight=next_norm.weight,
            bias=next_norm.bias,
            residual=self._residual,
            out=self._x,
            eps=self._weights.eps,
            width=self._width,
        )
        return [_multiply(linear.matrix, x, self._y, floats=True), add_norm]

    def _activated(self, linear: Linear, x: Pointer, out: Pointer, activation: int) -> list[PrefillStep]:
        activate = TowerActivate(x=out, bias=linear.bias, width=linear.matrix.rows, activation=activation)
        return [_multiply(linear.matrix, x, out), activate]

    def embedding(self, next_norm: LayerNorm) -> TowerStage:
        weights = self._weights
        steps = [
            TowerPatches(pixels=self.pixels, out=self._wide, mean=weights.mean, deviation=weights.deviation),
            _multiply(weights.first_frame, self._wide, self._y, floats=True),
            TowerPlace(
                y=self._y, table=weights.table, residual=self._residual, side=weights.table_side, width=self._width
            ),
            *self._add_to_residual(weights.second_frame, self._wide, next_norm),
        ]
        return TowerStage(steps, TOKEN_PATCHES)

    def block(self, block: TowerBlock, next_norm: LayerNorm) -> TowerStage:
        attention = TowerAttention(
            qkv=self._wide,
            bias=block.qkv.bias,
            queries=self._queries,
            pairs=self._pairs,
            out=self._x,
            heads=self._weights.heads,
            head_size=self._head_size,
        )
        steps = [
            _multiply(block.qkv.matrix, self._x, self._wide),
            attention,
            *self._add_to_residual(block.out, self._x, block.feed_forward_norm),
            *self._activated(block.up, self._x, self._wide, abi.ACTIVATION_TANH_GELU),
            *self._add_to_residual(block.down, self._wide, next_norm),
        ]
        return TowerStage(steps, TOKEN_PATCHES)

    def merger(self) -> TowerStage:
        """A token's patches are consecutive rows of x, so the first product reads them as one row."""
        steps = [
            *self._activated(self._weights.merger_up, self._x, self._wide, abi.ACTIVATION_ERF_GELU),
            *self._activated(self._weights.merger_down, self._wide, self.rows, abi.ACTIVATION_NONE),
        ]
        return TowerStage(steps, rows_per_token=1)


def record_tower(weights: TowerWeights, most_tokens: int) -> TowerProgram:
    """Returns the program for pictures of up to `most_tokens`. A stage ends with the next one's first norm."""
    recorder = _TowerRecorder(weights, most_tokens)
    norms = [*(block.attention_norm for block in weights.blocks), weights.merger_norm]
    blocks = [recorder.block(block, norm) for block, norm in zip(weights.blocks, norms[1:], strict=True)]
    return TowerProgram(
        stages=[recorder.embedding(norms[0]), *blocks, recorder.merger()],
        working=recorder.working,
        pixels=recorder.pixels.buffer,
        rows=recorder.rows.buffer,
    )
