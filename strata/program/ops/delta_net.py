"""Gated DeltaNet: linear attention, whose memory of a sequence is a state of fixed size."""

from ctypes import sizeof

import attrs

from strata.kernels import abi
from strata.kernels.ops.delta_net import KEY_GROUP_CHANNELS, DeltaNet, PromptDeltaNet
from strata.kernels.ops.rows import KeepRecent
from strata.kernels.sizes import HALF_BYTES, WORD_BYTES, ceil_div
from strata.kernels.steps import Kind, Matrix, Pointer
from strata.program.model import Model
from strata.program.ops.base import BranchInput, Operation, OutputProjection
from strata.program.prefill import PrefillRecorder
from strata.program.recorder import DecodeRecorder

_MAX_HEAD_SIZE = 128  # A head's state has to fit in a block's registers.
_DECAY_WORDS = 4  # A pending update ends with its decay, padded to a float4.


@attrs.frozen(kw_only=True)
class DeltaNetWeights:
    """One layer's weights. The sizes of the heads follow from the shapes of the matrices."""

    qkv: Matrix
    z: Matrix  # gives the gate of the output
    beta: Matrix
    alpha: Matrix
    out: Matrix
    conv: Pointer
    a: Pointer
    dt_bias: Pointer
    norm: Pointer
    key_heads: int
    taps: int  # of the convolution over qkv
    silu_gate: bool  # whether silu(z) gates the output, or else sigmoid(z)

    @property
    def value_heads(self) -> int:
        return self.beta.rows

    @property
    def key_size(self) -> int:
        return (self.qkv.rows - self.z.rows) // (2 * self.key_heads)

    @property
    def value_size(self) -> int:
        return self.z.rows // self.value_heads


class DeltaNetOp(Operation[DeltaNet]):
    """One layer's DeltaNet, with its projections."""

    def __init__(self, model: Model, source: BranchInput, weights: DeltaNetWeights) -> None:
        heads = weights.value_heads
        key_size = weights.key_size
        value_size = weights.value_size
        model.weights.require(key_size % 8 == 0 and value_size % 8 == 0, "DeltaNet heads whose size is a multiple of 8")
        model.weights.require(
            max(key_size, value_size) <= _MAX_HEAD_SIZE and weights.key_heads <= heads,
            f"DeltaNet heads of up to {_MAX_HEAD_SIZE}",
        )
        self._model = model
        self._source = source
        self._weights = weights
        self._output = OutputProjection(model, weights.out, value_size)

        rows = model.limits.rows
        self._ring_rows = rows + weights.taps - 1
        self._state = model.reserve(Kind.STATE, WORD_BYTES * heads * key_size * value_size)
        self._pending = model.reserve(Kind.STATE, WORD_BYTES * heads * rows * (key_size + value_size + _DECAY_WORDS))
        self._ring = model.reserve(Kind.STATE, WORD_BYTES * self._ring_rows * weights.qkv.rows)

    def decode(self, recorder: DecodeRecorder) -> DeltaNet:
        model = self._model
        weights = self._weights
        branch = self._source.decode(recorder)
        qkv = recorder.words_per_row("qkv", weights.qkv.rows)
        z = recorder.words_per_row("z", weights.z.rows)
        beta = recorder.words_per_row("beta", weights.beta.rows)
        alpha = recorder.words_per_row("alpha", weights.alpha.rows)
        recorder.project(
            "qkv/z/beta", branch.x, {qkv: weights.qkv, z: weights.z, beta: weights.beta, alpha: weights.alpha}
        )

        results = self._output.inputs(recorder)
        step = DeltaNet(
            window=recorder.window,
            qkv=qkv,
            z=z,
            beta=beta,
            alpha=alpha,
            conv=weights.conv,
            a=weights.a,
            dt_bias=weights.dt_bias,
            norm=weights.norm,
            state=self._state,
            pending=self._pending,
            ring=self._ring,
            out=results.floats,
            packed=results.packed,
            slot_bytes=recorder.record_bytes[Kind.STATE],
            eps=model.eps,
            key_heads=weights.key_heads,
            value_heads=weights.value_heads,
            key_size=weights.key_size,
            value_size=weights.value_size,
            taps=weights.taps,
            pending_rows=model.limits.rows,
            ring_rows=self._ring_rows,
            silu_gate=weights.silu_gate,
        )
        step = recorder.add(step)
        self._output.decode(recorder, branch, results)
        return step

    def prefill(self, recorder: PrefillRecorder, decoded: DeltaNet) -> None:
        weights = self._weights
        branch = self._source.prefill(recorder)
        qkv = recorder.multiply("qkv", weights.qkv, branch.x)
        z = recorder.multiply("z", weights.z, branch.x)
        beta, alpha = recorder.multiply_pair("beta/alpha", weights.beta, weights.alpha, branch.x)

        def per_chunk(size_bytes: int) -> Pointer:
            """Returns a buffer with this much for every DELTA_ROWS rows, and for the rows that are left over."""
            return recorder.bytes_per_row(size_bytes // abi.DELTA_ROWS, extra_bytes=size_bytes)

        values_bytes = HALF_BYTES * weights.value_heads * weights.value_size
        key_groups = weights.key_heads * ceil_div(weights.key_size, KEY_GROUP_CHANNELS)
        results = recorder.bytes_per_row(values_bytes)
        step = PromptDeltaNet(
            step=decoded,
            qkv=qkv,
            z=z,
            beta=beta,
            alpha=alpha,
            keys=per_chunk(key_groups * sizeof(abi.DeltaKeys)),
            chunks=per_chunk(weights.value_heads * sizeof(abi.DeltaChunk)),
            values=per_chunk(abi.DELTA_ROWS * values_bytes),
            out=results,
            key_heads=decoded.key_heads,
            value_heads=decoded.value_heads,
            key_size=decoded.key_size,
            value_size=decoded.value_size,
            taps=decoded.taps,
            pending_rows=decoded.pending_rows,
            ring_rows=decoded.ring_rows,
            silu_gate=decoded.silu_gate,
        )
        recorder.add(step)
        if weights.taps > 1:
            keep = KeepRecent(
                x=qkv,
                ring=self._ring,
                slot_bytes=decoded.slot_bytes,
                width=weights.qkv.rows,
                ring_rows=self._ring_rows,
                kept=weights.taps - 1,
            )
            recorder.add(keep)
        self._output.prefill(recorder, branch, results)
        recorder.end_mixing()
