"""The n-gram embedding: each row's last tokens are hashed into a table that is too large to leave the drive."""

from collections.abc import Sequence
from typing import NamedTuple

import attrs
import numpy as np

from strata.kernels.ops.ngrams import NgramMix, NgramRows, PromptNgramMix, PromptNgramRows
from strata.kernels.ops.rows import KeepRecent
from strata.kernels.sizes import HALF_BYTES, WORD_BYTES
from strata.kernels.steps import Kind, Matrix, Pointer
from strata.program.model import Model
from strata.program.ops.base import Operation
from strata.program.prefill import PrefillNgrams, PrefillRecorder
from strata.program.recorder import OPENING_TICKET, DecodeRecorder


@attrs.frozen(kw_only=True)
class NgramHash:
    """How tokens pick rows of the table. Each head has its own range of rows."""

    multipliers: Sequence[int]  # one for each token of the longest n-gram
    sizes: Sequence[int]  # of each head's range
    offsets: Sequence[int]
    reset_token: int  # No n-gram reaches back across it.


@attrs.frozen(kw_only=True)
class NgramWeights:
    """The table, and the weights that turn its rows into an addition to the residual."""

    table: Matrix
    hash: NgramHash
    key: Matrix
    value: Matrix
    key_norm: Pointer
    query_norm: Pointer
    conv_norm: Pointer
    conv: Pointer
    taps: int  # of the convolution over time


class _Steps(NamedTuple):
    rows: NgramRows
    mix: NgramMix


def _u64_constant(model: Model, values: Sequence[int]) -> Pointer:
    array = np.array([value % 2**64 for value in values], np.uint64)
    return model.weights.constant(array.nbytes, lambda: array)


def check_heads(model: Model, table: Matrix, hash: NgramHash) -> None:
    """Refuses a file in which a head would read outside the table."""
    heads = zip(hash.offsets, hash.sizes, strict=True)
    model.weights.require(
        all(0 <= first < first + size <= table.rows for first, size in heads), "n-gram heads inside their table"
    )


def look_up(model: Model, recorder: DecodeRecorder, table: Matrix, hash: NgramHash, *, out: Pointer) -> NgramRows:
    """Returns the step that leaves the rows of all heads in `out`. It is to be added with the opening ticket."""
    exchange = recorder.exchange
    width = len(hash.sizes) * table.columns
    return NgramRows(
        window=recorder.window,
        host_window=exchange.window.at(),
        host_earlier=exchange.earlier_choices.at(),
        table=table,
        file_offset=model.weights.tensors[table.data.buffer].offset,
        host_multipliers=_u64_constant(model, hash.multipliers),
        host_sizes=_u64_constant(model, hash.sizes),
        host_offsets=_u64_constant(model, hash.offsets),
        host_history=exchange.history.at(),
        host_out=recorder.words_per_row("host_ngrams", width, Kind.SHARED),
        out=out,
        mailbox=recorder.mailbox,
        file=table.data,
        reset_token=hash.reset_token,
        order=len(hash.multipliers),
        heads=len(hash.sizes),
        width=width,
        pages=model.limits.pages,
    )


class NgramOp(Operation[_Steps]):
    """Adds the n-gram embedding to the residual. It takes the opening ticket, so a model can have only one."""

    def __init__(self, model: Model, weights: NgramWeights) -> None:
        check_heads(model, weights.table, weights.hash)
        self._model = model
        self._weights = weights
        self._order = len(weights.hash.multipliers)
        self._reach_rows = (weights.taps - 1) * self._order  # The convolution's taps are `order` rows apart.
        self._ring_rows = model.limits.rows + self._reach_rows
        self._ring = model.reserve(Kind.STATE, WORD_BYTES * self._ring_rows * weights.key.rows)
        model.end_layer()

    def decode(self, recorder: DecodeRecorder) -> _Steps:
        model = self._model
        weights = self._weights
        embedding = recorder.words_per_row("ngrams", weights.key.columns)
        rows = look_up(model, recorder, weights.table, weights.hash, out=embedding)
        rows = recorder.add(rows, ticket=OPENING_TICKET)

        key = recorder.words_per_row("ngram key", weights.key.rows)
        value = recorder.words_per_row("value", weights.value.rows)
        recorder.project("ngram key/value", embedding, {key: weights.key, value: weights.value})
        mix = NgramMix(
            window=recorder.window,
            key=key,
            value=value,
            key_norm=weights.key_norm,
            query_norm=weights.query_norm,
            conv_norm=weights.conv_norm,
            conv=weights.conv,
            ring=self._ring,
            residual=recorder.residual,
            slot_bytes=recorder.record_bytes[Kind.STATE],
            eps=model.eps,
            streams=model.shape.streams,
            width=model.shape.width,
            taps=weights.taps,
            dilation=self._order,
            ring_rows=self._ring_rows,
        )
        return _Steps(rows, recorder.add(mix))

    def prefill(self, recorder: PrefillRecorder, decoded: _Steps) -> None:
        weights = self._weights
        width = weights.key.columns
        recorder.begin_overlay()
        rows = attrs.evolve(weights.table, rows=recorder.most_chunk_rows, columns=width)
        rows = attrs.evolve(rows, data=recorder.in_ram(rows.size_bytes))
        embedding = recorder.bytes_per_row(HALF_BYTES * width)
        recorder.add(PromptNgramRows(rows=rows, out=embedding))

        mix = decoded.mix
        key = recorder.multiply("key", weights.key, embedding)
        value = recorder.multiply("value", weights.value, embedding)
        all_streams = mix.streams * mix.width
        normed = recorder.bytes_per_row(HALF_BYTES * all_streams)
        step = PromptNgramMix(
            step=mix,
            key=key,
            value=value,
            normed=normed,
            streams=mix.streams,
            width=mix.width,
            taps=mix.taps,
            dilation=mix.dilation,
            ring_rows=mix.ring_rows,
        )
        recorder.add(step)
        if self._reach_rows:
            keep = KeepRecent(
                x=normed,
                ring=self._ring,
                slot_bytes=mix.slot_bytes,
                width=all_streams,
                ring_rows=self._ring_rows,
                kept=self._reach_rows,
            )
            recorder.add(keep)
        recorder.end_mixing()
        recorder.end_layer(ngrams=PrefillNgrams(look_up=decoded.rows, rows=rows.data.buffer))
