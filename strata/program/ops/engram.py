"""Engram layers: n-gram embeddings at several depths, whose rows all lie in one table on the drive."""

from collections.abc import Sequence
from typing import NamedTuple

import attrs
import numpy as np

from strata.kernels.ops.engram import CarryTableRows, EngramGate, PromptEngramGate, PromptEngramRows
from strata.kernels.ops.ngrams import NgramRows
from strata.kernels.ops.project import ProjectGroups
from strata.kernels.sizes import HALF_BYTES, WORD_BYTES
from strata.kernels.steps import Matrix, Pointer
from strata.program.model import Model
from strata.program.ops.base import Operation
from strata.program.ops.ngrams import NgramHash, check_heads, look_up
from strata.program.prefill import PrefillNgrams, PrefillRecorder
from strata.program.recorder import OPENING_TICKET, DecodeRecorder


class EngramTable:
    """The table that a model's EngramOps share. The first of them looks each row's n-grams up for all.

    That takes the opening ticket, so a model can have only one table.
    """

    def __init__(self, model: Model, table: Matrix, hash: NgramHash, token_map: Sequence[int], layers: int) -> None:
        """The hash has the multipliers and the heads of one layer after another. Its reset token is only a pad."""
        check_heads(model, table, hash)
        vocabulary = model.shape.vocabulary
        model.weights.require(
            len(token_map) == vocabulary > hash.reset_token and 0 <= min(token_map) <= max(token_map) < vocabulary,
            "an engram.token_map of the vocabulary, and a pad token in it",
        )
        self._model = model
        self._table = table
        self._hash = hash
        self._layers = layers
        self._token_map = model.weights.constant(WORD_BYTES * vocabulary, lambda: np.array(token_map, np.int32))
        self.width = len(hash.sizes) * table.columns  # of all layers' rows together
        self.layer_width = self.width // layers
        self._stored_bytes = len(hash.sizes) * table.row_bytes
        self._stored_at = model.carry(self._stored_bytes)

    def decoded_rows(self, recorder: DecodeRecorder, layer: int) -> Pointer:
        """Returns the first row's embedding for one of the layers. The rows of a window are `width` floats apart."""
        return recorder.for_later_layers("ngrams", self.width) + WORD_BYTES * layer * self.layer_width

    def stored_rows(self, recorder: PrefillRecorder, layer: int) -> Matrix:
        """Returns the same for a pass, where it is carried as the table has it."""
        first = recorder.carried + self._stored_at + layer * self._stored_bytes // self._layers
        return attrs.evolve(self._table, data=first, rows=1, columns=self.layer_width)

    def add_look_up(self, recorder: DecodeRecorder) -> NgramRows:
        step = look_up(self._model, recorder, self._table, self._hash, out=self.decoded_rows(recorder, 0))
        step = attrs.evolve(step, host_token_map=self._token_map, layers=self._layers, order=step.order // self._layers)
        return recorder.add(step, ticket=OPENING_TICKET)

    def add_carrying(self, recorder: PrefillRecorder, decoded: NgramRows) -> None:
        """Records the layer of a pass that waits for the drive, and takes the rows from the host."""
        rows = recorder.in_ram(recorder.most_chunk_rows * self._stored_bytes)
        carry = CarryTableRows(
            host_rows=rows,
            stored=recorder.carried + self._stored_at,
            carried_bytes=self._model.carried_bytes,
            row_bytes=self._stored_bytes,
        )
        recorder.add(carry)
        recorder.end_mixing()
        recorder.end_layer(ngrams=PrefillNgrams(look_up=decoded, rows=rows.buffer))


class _Steps(NamedTuple):
    look_up: NgramRows | None
    gate: EngramGate


class EngramOp(Operation[_Steps]):
    """Adds one layer's n-gram embedding to the residual."""

    def __init__(self, model: Model, table: EngramTable, number: int, *, keys_and_value: Matrix, gate: Pointer) -> None:
        """`number` counts the model's Engram layers from 0."""
        self._model = model
        self._table = table
        self._number = number
        self._keys_and_value = keys_and_value
        self._gate = gate
        if number == 0:
            model.end_layer()

    def decode(self, recorder: DecodeRecorder) -> _Steps:
        model = self._model
        rows = self._table.add_look_up(recorder) if self._number == 0 else None
        projected = recorder.words_per_row("engram keys and value", self._keys_and_value.rows)
        project = ProjectGroups(
            label="engram",
            window=recorder.window,
            x=self._table.decoded_rows(recorder, self._number),
            matrix=self._keys_and_value,
            out=projected,
            x_pitch=self._table.width,
        )
        recorder.add(project)
        gate = EngramGate(
            window=recorder.window,
            keys_and_value=projected,
            weight=self._gate,
            residual=recorder.residual,
            eps=model.eps,
            streams=model.shape.streams,
            width=model.shape.width,
        )
        return _Steps(rows, recorder.add(gate))

    def prefill(self, recorder: PrefillRecorder, decoded: _Steps) -> None:
        if decoded.look_up:
            self._table.add_carrying(recorder, decoded.look_up)
        recorder.begin_overlay()
        rows = self._table.stored_rows(recorder, self._number)
        embedding = recorder.bytes_per_row(HALF_BYTES * rows.columns)
        recorder.add(PromptEngramRows(rows=rows, out=embedding, carried_bytes=self._model.carried_bytes))
        projected = recorder.multiply("engram", self._keys_and_value, embedding)
        recorder.add(PromptEngramGate(step=attrs.evolve(decoded.gate, keys_and_value=projected, residual=None)))
