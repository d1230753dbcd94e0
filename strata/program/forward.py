"""Makes a Program of the operations that an architecture has listed."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs

from strata.kernels.launch.base import DecodeStep
from strata.kernels.steps import Buffer, Kind
from strata.program.model import Model
from strata.program.ops.base import Operation
from strata.program.prefill import PrefillRecorder
from strata.program.program import LayerEnd, Program
from strata.program.recorder import DecodeRecorder


def record_program(
    model: Model, operations: Sequence[Operation[Any]], draft_layer: Sequence[Operation[Any]] = ()
) -> Program:
    """Records the decode window of a model, whose operations go from the embedding to the head.

    The draft layer's operations, if there are any, go from its input to its own head.
    """
    recorder = DecodeRecorder(model)
    recorder.begin_window()
    layer_ends = [index + 1 for index, operation in enumerate(operations) if operation.ends_layer]
    first_operations = [0, *(layer_ends[layer - 1] for layer in model.limits.split)]  # of each stage
    prefills = []
    steps_by_stage = []
    for first, end in itertools.pairwise(first_operations):
        prefills += _decode(operations[first:end], recorder)
        steps_by_stage.append(recorder.hand_over())
    prefills += _decode(operations[first_operations[-1] :], recorder)

    if draft_layer:  # Every row that the model reads also needs the draft layer's keys and values, in a pass too.
        recorder.begin_draft(depth=0)
        last_storing = max(index for index, operation in enumerate(draft_layer) if operation.stores_kv)
        prefills += _decode(draft_layer[: last_storing + 1], recorder)
    steps_by_stage.append(recorder.take_steps())

    draft_chain = []
    if draft_layer:
        for depth in range(1, model.limits.drafts + 1):
            recorder.begin_draft(depth)
            _decode(draft_layer, recorder)
            draft_chain.append(recorder.take_steps())

    weights = model.weights
    whole = Program(
        shape=model.shape,
        limits=model.limits,
        layers=model.expert_layers,
        own_layers=range(model.shape.layers),
        steps=[step for steps in steps_by_stage for step in steps],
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
        record_bytes=model.whole_layout.record_bytes,
        layer_states=model.whole_layout.layer_states,
        record_starts=model.record_starts(stage=0),
        layer_ends=[LayerEnd(*end) for end in zip(layer_ends, model.layer_ends, strict=False)],
    )
    if not model.limits.split:
        return whole
    operations_by_stage = itertools.starmap(slice, itertools.pairwise([*first_operations, len(prefills)]))
    stages = map(functools.partial(_stage_of, whole, model), itertools.count(), steps_by_stage, operations_by_stage)
    return attrs.evolve(whole, split_stages=tuple(stages))


def _stage_of(whole: Program, model: Model, number: int, steps: list[DecodeStep], operations: slice) -> Program:
    """Returns the stage that has these steps and operations of a model."""
    first_layers = (0, *model.limits.split, model.shape.layers)
    layout = model.stage_layouts[number]
    is_last = number == len(model.limits.split)
    stage = attrs.evolve(
        whole,
        own_layers=range(first_layers[number], first_layers[number + 1]),
        steps=steps,
        draft_chain=whole.draft_chain if is_last else [],
        prefills=whole.prefills[operations],
        operations=whole.operations[operations],
        record_bytes=layout.record_bytes,
        layer_states=layout.layer_states,
        record_starts=model.record_starts(number),
    )
    used = buffers_of(stage.window_steps(len(stage.draft_chain)))
    # The constants are small, and passes and the vision tower have some that no window uses.
    buffers = [buffer for buffer in whole.buffers if buffer in used or buffer.kind not in (Kind.WEIGHTS, Kind.SCRATCH)]
    constants = {buffer: whole.constants[buffer] for buffer in buffers if buffer in whole.constants}
    return attrs.evolve(stage, buffers=buffers, constants=constants)


def buffers_of(steps: Iterable[DecodeStep]) -> set[Buffer]:
    """Returns every buffer that these steps point into."""
    return {pointer.buffer for step in steps for pointer in step.pointers()}


def _decode(operations: Sequence[Operation[Any]], recorder: DecodeRecorder) -> list[Callable[[PrefillRecorder], None]]:
    """Records each operation's decode steps, and returns its `prefill`, bound to what its `decode` returned."""
    prefills: list[Callable[[PrefillRecorder], None]] = []
    for operation in operations:
        prefills.append(functools.partial(operation.prefill, decoded=operation.decode(recorder)))
        recorder.end_operation()
    return prefills
