"""Makes a Program of the operations that an architecture has listed."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from strata.program.model import Model
from strata.program.ops.base import Operation
from strata.program.prefill import PrefillRecorder
from strata.program.program import Program
from strata.program.recorder import DecodeRecorder


def record_program(
    model: Model, operations: Sequence[Operation[Any]], draft_layer: Sequence[Operation[Any]] = ()
) -> Program:
    """Records the decode window of a model, whose operations go from the embedding to the head.

    The draft layer's operations, if there are any, go from its input to its own head.
    """
    recorder = DecodeRecorder(model)
    recorder.begin_window()
    prefills = _decode(operations, recorder)

    if draft_layer:  # Every row that the model reads also needs the draft layer's keys and values, in a pass too.
        recorder.begin_draft(depth=0)
        last_storing = max(index for index, operation in enumerate(draft_layer) if operation.stores_kv)
        prefills += _decode(draft_layer[: last_storing + 1], recorder)
    steps = recorder.take_steps()

    draft_chain = []
    if draft_layer:
        for depth in range(1, model.limits.drafts + 1):
            recorder.begin_draft(depth)
            _decode(draft_layer, recorder)
            draft_chain.append(recorder.take_steps())

    weights = model.weights
    return Program(
        shape=model.shape,
        limits=model.limits,
        layers=model.expert_layers,
        steps=steps,
        draft_chain=draft_chain,
        finish=recorder.finish_step(),
        tickets=recorder.tickets,
        prefills=prefills,
        operations=recorder.operations[: len(prefills)],
        buffers=[*weights.tensors, *weights.constants, *recorder.buffers],
        tensors=weights.tensors,
        constants=weights.constants | recorder.first_values,
        exchange=recorder.exchange,
        logits=recorder.logits.buffer,
        history=recorder.history.buffer,
        page_table=recorder.page_table.buffer,
        far_pages=recorder.far_pages,
        carried=recorder.carried.buffer if model.carried_bytes else None,
        pictures=model.pictures.buffer if model.pictures else None,
        record_bytes=model.record_bytes,
        layer_states=model.layer_states,
    )


def _decode(operations: Sequence[Operation[Any]], recorder: DecodeRecorder) -> list[Callable[[PrefillRecorder], None]]:
    """Records each operation's decode steps, and returns its `prefill`, bound to what its `decode` returned."""
    prefills: list[Callable[[PrefillRecorder], None]] = []
    for operation in operations:
        prefills.append(functools.partial(operation.prefill, decoded=operation.decode(recorder)))
        recorder.end_operation()
    return prefills
