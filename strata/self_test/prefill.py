"""Compares the kernels of a prefill pass with the CPU library.

The CPU library has no prefill steps. So the unit here is an operation: the GPU runs its prefill steps and the CPU its
decode steps, from the same residual, and both are to add the same to it. An operation whose kernels are all proven is
left out.
"""

from collections.abc import Sequence
from typing import NamedTuple

import attrs
import numpy as np
from numpy.typing import NDArray

from strata.kernels import abi
from strata.kernels.abi import Span
from strata.kernels.devices.base import Copy, DeviceError, Kernel
from strata.kernels.launch.base import DecodeStep, PrefillStep
from strata.kernels.ops.attention import Attention
from strata.kernels.ops.moe import Route
from strata.kernels.ops.ngram_table import NgramTable
from strata.kernels.sizes import WORD_BYTES
from strata.kernels.steps import Pointer
from strata.planning.passes import PassPlanner
from strata.program.prefill import PrefillExperts, PrefillLayer, PrefillNgrams
from strata.runtime.memory import array_at
from strata.runtime.prefill import PassLauncher
from strata.scheduling.runs import PrefillJob, Run
from strata.self_test.mismatch import MismatchError, blame, describe, describe_error
from strata.self_test.reference import Reference
from strata.self_test.results import relative_error, relative_errors
from strata.self_test.rig import MOST_STAND_INS, Rig

Rows = NDArray[np.float32]  # of the residual

# These are relative L2 errors of what an operation adds. A pass has 16-bit activations where the CPU has 8-bit ones,
# which puts the real Granite's operations 0.01 off. A head whose query is nearly orthogonal to its key can turn that
# into a large error in one row, so the median row is judged more strictly than all together.
_TYPICAL_TOLERANCE = 0.15
_OVERALL_TOLERANCE = 0.4
_Q4_LENIENCE = 2  # 4-bit keys and values then round differently too, which puts Granite's attention up to 0.1 off.

# The rows go through a token mixer in spans that begin here, so that the later ones need what the earlier ones left.
_CUTS = (7, 10, 13)
# The experts also get this many copies of the first row, since an expert with many picks has other kernels.
_REPEATS = 144
_POOL_TAKES_ONE_IN = 2  # of the experts with few picks
_TIE_MARGIN = 0.2  # Router logits that are closer than this share of their standard deviation may fall either way.


@attrs.frozen
class _Operation:
    """One operation, as each side runs it."""

    layer: PrefillLayer
    on_gpu: list[PrefillStep]
    on_cpu: list[DecodeStep]
    experts: PrefillExperts | None
    result: Pointer  # where the CPU's steps leave the residual


class StageOutput(NamedTuple):
    """The CPU's rows at the end of one stage's check, from which the next stage's begins."""

    residual: Rows
    carried: Rows


class _Error(NamedTuple):
    typical: float  # of the median row
    overall: float

    def is_too_large_for(self, operation: _Operation) -> bool:
        if operation.experts:  # They have no heads, and a kernel of theirs may serve only a few of the rows.
            return max(self) > _TYPICAL_TOLERANCE
        has_q4 = any(isinstance(step, Attention) and step.value_type == abi.KV_Q4 for step in operation.on_cpu)
        lenience = _Q4_LENIENCE if has_q4 else 1
        return self.typical > lenience * _TYPICAL_TOLERANCE or self.overall > lenience * _OVERALL_TOLERANCE


def _operations(rig: Rig) -> list[_Operation]:
    """Returns the operations that a pass runs. One that it has no steps for, as the head, joins the next on the CPU."""
    prefill = rig.stage.prefill
    assert prefill
    layer_of = {step: layer for layer in prefill.layers for step in (*layer.mixing, *layer.routing)}
    operations = []
    on_cpu: list[DecodeStep] = []
    for decoded, steps in zip(rig.program.operations, prefill.operations, strict=True):
        on_cpu += decoded.steps
        if not steps:
            continue
        if layer := layer_of.get(steps[0]):
            experts = layer.experts if steps[0] in layer.routing else None
            if experts:
                steps = [*layer.routing, experts.to_host, *experts.cached_products, experts.from_host, experts.add]
            operations.append(_Operation(layer, steps, on_cpu, experts, decoded.residual))
        on_cpu = []
    return operations


class PrefillCheck:
    """`run` raises MismatchError at the first wrong result. `errors` has the error of each kernel that is proven."""

    def __init__(self, rig: Rig, reference: Reference) -> None:
        """Begins a pass, and writes the window that has its first rows."""
        blueprint = rig.blueprint
        stage = rig.stage
        program = rig.program
        assert stage.prefill
        self._rig = rig
        self._reference = reference
        self.errors: dict[Kernel, float] = {}

        planner = PassPlanner(program, stage.prefill, blueprint.settings.pass_rows)
        table = np.array(rig.loaded.homes, np.uint32)
        self._plan = planner.plan(program.limits.rows + _REPEATS, table, stage.plan.arena_bytes)
        self._rows = min(program.limits.rows, self._plan.rows)
        rig.clear()
        rig.zero(rig.arena + program.sequences_bytes, self._plan.staging.start - program.sequences_bytes)
        for buffer in stage.prefill.shared:
            array_at(rig.backend.memory.host[buffer], buffer)[:] = 0

        *tokens, next_token = rig.tokens(self._rows + 1)
        sequence = rig.sequence(slot=0, tokens=[*tokens, next_token])
        untimed = attrs.evolve(blueprint, settings=attrs.evolve(blueprint.settings, decode_timing=False))
        self._launcher = PassLauncher(untimed, stage, rig.backend, rig.pool.instruction_set)
        self._tokens = sequence.tokens
        job = PrefillJob(request_id=0, sequence=sequence, position=rig.first_position, replay=0, checkpoint_frames={})
        rig.backend.fill_slot(sequence, range(job.position, job.position + self._plan.rows + 1))
        self._launcher.make_room(self._plan)
        (self._whole,) = self._launcher.chunks_of(job, self._plan)
        run = Run(
            slot=0,
            position=job.position,
            tokens=tuple(tokens),
            pages=sequence.pages,
            end=program.limits.context,
            replay=0,
            sampling=sequence.sampling,
            next_token=next_token,
        )
        all_cached = np.full(len(table), abi.AT_VRAM, np.uint32)  # Lossy routing then changes nothing.
        self._window = rig.backend.write([run], rig.placement(all_cached, pcie_share=0))
        # What the rows carry beside the residual, as the CPU's latest operation has left it.
        self._carried = np.zeros((self._rows, program.carried_bytes // WORD_BYTES), np.float32)

    def run(self, earlier: StageOutput | None) -> StageOutput:
        """Takes what the stage before has left, if there is one, and returns what this stage leaves."""
        shape = self._rig.program.shape
        residual = np.zeros((self._rows, shape.streams * shape.width), np.float32)
        if earlier:
            residual[:] = earlier.residual
            self._carried[:] = earlier.carried
        operations = _operations(self._rig)
        for number, operation in enumerate(operations):
            suspects = [kernel for kernel in self._kernels(operation.on_gpu) if kernel not in self.errors]
            if not suspects:
                continue
            try:
                after, error = self._compare(operation, residual)
            except DeviceError as failure:
                raise self._blame(operation, suspects, f"failed with {failure}") from None
            if error.is_too_large_for(operation):
                suspects = self._narrowed(suspects, operations[number + 1 :], after)
                raise self._blame(operation, suspects, describe_error(max(error)))
            if not np.array_equal(after, residual, equal_nan=True):  # The draft layer's attention only stores.
                self.errors |= dict.fromkeys(suspects, error.typical)
            residual = after
        return StageOutput(residual, self._carried)

    def _kernels(self, steps: Sequence[PrefillStep]) -> list[Kernel]:
        return [one.launch.kernel for step in steps for one in self._rig.stage.prefill_launches[step]]

    def _blame(self, operation: _Operation, suspects: Sequence[Kernel], what: str) -> MismatchError:
        steps = [step for step in operation.on_gpu if set(self._kernels([step])) & set(suspects)]
        return blame(suspects, describe(steps, "a prefill pass"), what)

    def _narrowed(self, suspects: list[Kernel], later: Sequence[_Operation], residual: Rows) -> list[Kernel]:
        """Runs the later operations to clear suspects. A fault may lie in all the kernels of one name."""
        for operation in later:
            own = self._kernels(operation.on_gpu)
            if set(own) >= set(suspects) or set(own).isdisjoint(suspects):
                continue
            after, error = self._compare(operation, residual)
            if error.is_too_large_for(operation):
                names = {kernel.name for kernel in own}
                suspects = [kernel for kernel in suspects if kernel.name in names]
            elif not np.array_equal(after, residual):
                suspects = [kernel for kernel in suspects if kernel not in own]
        return suspects

    def _compare(self, operation: _Operation, before: Rows) -> tuple[Rows, _Error]:
        """Runs an operation on both sides. Returns the CPU's residual after it, and how far the GPU's is from that."""
        self._rig.check_cancelled()
        begin = self._rig.program.steps[0]
        self._reference.copy_inputs(self._window, [begin, *operation.on_cpu])
        self._reference.run(begin)
        # The draft layer's input reads the model's residual and writes its own. A pass has one for both.
        for residual in (self._rig.program.operations[0].residual, operation.result):
            self._rows_on_cpu(residual)[:] = before
        carried = self._rig.program.carried
        if carried:
            self._rows_on_cpu(carried.at(), self._carried.shape[1])[:] = self._carried
            self._upload_carried()
        if operation.experts:
            on_gpu = self._run_experts(operation, operation.experts, before)
        else:
            on_gpu = self._run_mixer(operation, before)
        on_cpu = self._rows_on_cpu(operation.result).copy()
        if carried:
            self._carried[:] = self._rows_on_cpu(carried.at(), self._carried.shape[1])

        errors = [_error_of(before, on_cpu, on_gpu[: self._rows])]
        if len(repeats := on_gpu[self._rows :]):
            errors.append(_error_of(before[:1], on_cpu[:1].repeat(len(repeats), axis=0), repeats))
        return on_cpu, _Error(*np.max(errors, axis=0).tolist())

    def _run_mixer(self, operation: _Operation, before: Rows) -> Rows:
        """Runs an operation without experts on both sides, and returns the GPU's residual."""
        span = self._upload(before)
        for piece in self._launcher.cut(span, [span.position + cut for cut in _CUTS]):
            if operation.layer.ngrams:
                self._read_ngram_rows(operation.layer.ngrams, piece)
            self._launcher.run(operation.on_gpu, piece)
            self._rig.await_idle()
        for step in operation.on_cpu:
            self._reference.run(step)
        return self._download(span)

    def _read_ngram_rows(self, ngrams: PrefillNgrams, piece: Span) -> None:
        addresses = self._rig.backend.memory.host
        table = NgramTable(ngrams.look_up, lambda buffer: addresses.get(buffer, 0), cpus=[])
        rows = table.read(self._tokens, range(piece.position, piece.position + piece.count))
        if rows is None:
            self._rig.backend.fault = abi.FAULT_READ
            self._rig.check_reads()
        else:
            self._launcher.set_ngram_rows(ngrams, [rows])

    def _run_experts(self, operation: _Operation, experts: PrefillExperts, before: Rows) -> Rows:
        """Does the same for a layer's experts. As in a real pass, the pool takes some of the GPU's side."""
        rig = self._rig
        launcher = self._launcher
        layer = rig.program.layers[experts.layer]
        staging = self._plan.staging
        count = min(MOST_STAND_INS, len(staging) // layer.slot_bytes, rig.program.shape.experts)
        span = self._upload(self._with_repeats(before))
        with rig.stand_ins(experts.layer, count, rig.arena + staging.start) as copies:
            launcher.run(operation.layer.routing, span)
            rig.await_idle()
            # A kernel that is wrong may pick experts that do not exist.
            picks = launcher.picks(span.count * rig.program.shape.used).clip(0, rig.program.shape.experts - 1)
            rows = np.bincount(picks, minlength=rig.program.shape.experts)
            for_pool = np.flatnonzero((rows > 0) & (rows <= self._rows))[::_POOL_TAKES_ONE_IN]
            places = rig.stand_in_places(experts.layer, count, staging.start)
            places[for_pool] = abi.AT_RAM
            launcher.set_cached_places(places)

            launcher.run(experts.cached_products, span)
            if len(for_pool):
                pool_span = launcher.send_to_pool(experts, picks, rows, for_pool)
                rig.await_idle()
                self._reference.run(experts.on_pool, instead=rig.backend.memory.host | {layer.copies: copies})
                launcher.run([experts.from_host], pool_span)
            launcher.run([experts.add], span)
            rig.await_idle()

            for step in operation.on_cpu:
                if isinstance(step, Route):
                    self._settle_ties(step, picks.reshape(span.count, -1))
                self._reference.run(step, instead={layer.copies: copies})
        return self._download(span)

    def _settle_ties(self, route: Route, picks: NDArray[np.int32]) -> None:
        """Lowers the CPU's logits of all but the GPU's picks. That decides near ties, and changes no weight."""
        assert route.logits
        logits = self._rows_on_cpu(route.logits, route.experts)
        for row, picked in zip(logits, picks, strict=False):
            row[np.setdiff1d(np.arange(len(row)), picked)] -= _TIE_MARGIN * row.std()

    def _rows_on_cpu(self, pointer: Pointer, width: int | None = None) -> Rows:
        """Returns a view of the window's rows in one of the CPU's buffers, by default of the residual's width."""
        shape = self._rig.program.shape
        width = width or shape.streams * shape.width
        values = self._reference.words(pointer.buffer, range(pointer.buffer.size_bytes)).view(np.float32)
        return values[: self._rows * width].reshape(self._rows, width)

    def _with_repeats(self, rows: Rows) -> Rows:
        """Returns the window's rows, and then the first of them again for each further row of the pass."""
        return np.concatenate([rows, rows[:1].repeat(self._whole.count - self._rows, axis=0)])

    def _upload_carried(self) -> None:
        carried = self._with_repeats(self._carried)
        address = self._rig.arena + self._plan.working_end
        self._rig.upload([Copy(address, carried.ctypes.data, carried.nbytes)])

    def _upload(self, residual: Rows) -> Span:
        """Makes these the first rows of the pass, and returns their span."""
        self._rig.upload([Copy(self._whole.residual, residual.ctypes.data, residual.nbytes)])
        return self._launcher.cut(self._whole, [self._whole.position + len(residual)])[0]

    def _download(self, span: Span) -> Rows:
        assert self._rig.stage.prefill
        data = self._rig.device.read(span.residual, span.count * self._rig.stage.prefill.residual_row_bytes)
        return np.frombuffer(data, np.float32).reshape(span.count, -1)


@np.errstate(all="ignore")
def _error_of(before: Rows, on_cpu: Rows, on_gpu: Rows) -> _Error:
    """An operation may add to the rows, or replace them."""
    added = on_cpu - before
    scale = added if np.linalg.norm(added) < np.linalg.norm(on_cpu) else on_cpu
    typical = float(np.median(relative_errors(on_gpu, on_cpu, scale)))
    return _Error(typical, overall=relative_error(on_gpu, on_cpu, scale))
