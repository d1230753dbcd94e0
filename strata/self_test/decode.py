"""Compares each kernel of the decode graphs with the CPU library.

A window of each capacity goes through the GPU a step at a time. Where a step has a kernel that is still unproven, the
CPU runs that step on a copy of the GPU's inputs. So no error is carried along, and a model takes only as long as it has
different kernels.
"""

import ctypes
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from strata.kernels import abi
from strata.kernels.devices.base import DeviceError, Kernel, Launch
from strata.kernels.launch.base import DecodeStep
from strata.kernels.ops.delta_net import DeltaNet
from strata.kernels.ops.moe import Moe, RunExperts
from strata.kernels.ops.project import Project
from strata.kernels.ops.sinkhorn import Sinkhorn
from strata.kernels.steps import Buffer, Step
from strata.planning.graphs import CAPACITIES, graphs_for_window
from strata.runtime.memory import AddressBook
from strata.runtime.window_buffers import WindowBuffers
from strata.scheduling.runs import Run
from strata.self_test import results
from strata.self_test.mismatch import blame, describe, describe_error
from strata.self_test.reference import Reference, pointers_of
from strata.self_test.results import ERROR_OF_FIELD, Outcome
from strata.self_test.rig import MOST_STAND_INS, Rig

# This is a relative L2 error. The two sides round their 8-bit activations and 16-bit keys at different points.
_TOLERANCE = 0.02

_Launches = dict[DecodeStep, list[Launch]]


class DecodeCheck:
    """`run` raises MismatchError at the first wrong result. `errors` has the error of each kernel that is proven."""

    def __init__(self, rig: Rig, reference: Reference) -> None:
        program = rig.program
        self._rig = rig
        self._reference = reference
        self._layer_of = {layer.copies: number for number, layer in enumerate(program.layers)}
        self._residuals = {operation.residual.buffer for operation in program.operations}
        self._moe_steps = {self._layer(step): step for step in program.tickets if isinstance(step, Moe)}
        self.errors: dict[Kernel, float] = {}

    def run(self) -> None:
        rig = self._rig
        rig.clear()
        for slot in range(rig.sequences):
            rig.backend.fill_slot(rig.sequence(slot), range(0))
        placement = rig.placement(self._table(), pcie_share=0)
        kept_rows = [0] * rig.sequences
        for capacity in reversed(CAPACITIES):  # A kernel that all capacities share is then tried with the most rows.
            # The second sequence, if there is room for it, has one row.
            counts = [capacity - 1, 1] if rig.sequences > 1 and capacity > rig.sequences else [capacity]
            runs = [self._run_of(slot, rows, kept_rows[slot]) for slot, rows in enumerate(counts)]
            self._check_window(rig.backend.write(runs, placement), capacity)
            kept_rows[: len(counts)] = counts

    def _run_of(self, slot: int, rows: int, replay: int) -> Run:
        """Every row but the first counts as a draft, so that each samples a token."""
        rig = self._rig
        sequence = rig.sequence(slot)
        return Run(
            slot=slot,
            position=rig.first_position + replay,
            tokens=rig.tokens(rows),
            pages=sequence.pages,
            end=rig.program.limits.context,
            replay=replay,
            sampling=sequence.sampling,
            guessed=rows - 1,
            drafts=1 if rig.program.draft_chain else 0,
        )

    # Every expert is a hit. Its stand-in lies in the buffer for fetches, which takes the arena's place.

    def _layer(self, step: Moe) -> int:
        assert step.host_copies
        return self._layer_of[step.host_copies.buffer]

    def _stand_in_count(self, step: Moe) -> int:
        return min(MOST_STAND_INS, step.most_fetches, step.experts)

    def _table(self) -> NDArray[np.uint32]:
        steps = sorted(self._moe_steps.items())
        return np.concatenate([self._rig.stand_in_places(n, self._stand_in_count(step), 0) for n, step in steps])

    # A window

    def _check_window(self, window: WindowBuffers, capacity: int) -> None:
        rig = self._rig
        if opening := rig.program.ticket_steps(0)[0]:  # The pool does this without being asked.
            self._reference.run(opening, instead=window.host_addresses)
        rig.answer_every_ticket(window.stamp(abi.TICKET_END))

        for launches in self._groups(window, capacity):
            rig.check_cancelled()
            first = next(iter(launches))
            is_proven = all(launch.kernel in self.errors for launch in itertools.chain(*launches.values()))
            if isinstance(first, Moe):
                if not is_proven:
                    self._check_experts(window, first, launches)
            elif is_proven:
                for step in launches:
                    self._launch(launches[step], rig.graphs_of(window).arguments[step])
            else:
                self._check_steps(window, launches, rig.graphs_of(window).addresses, on_cpu={})
        rig.await_idle()

    def _groups(self, window: WindowBuffers, capacity: int) -> Iterator[_Launches]:
        """Yields a window's steps one by one, but those of a layer's experts together: they share private buffers."""
        graphs = self._rig.stage.graphs
        keys = graphs_for_window(capacity, capacity, window.depth)  # A draft graph gets fewer rows than it takes.
        launches: _Launches = {}
        for launch, step in itertools.chain(*(graphs.get(key, ()) for key in keys)):
            if not launch.runs_beside:  # The prefetcher is tried with the fetches.
                launches.setdefault(step, []).append(launch)
        for _, steps in itertools.groupby(launches, lambda step: self._layer(step) if isinstance(step, Moe) else step):
            yield {step: launches[step] for step in steps}

    def _launch(self, launches: Sequence[Launch], arguments: ctypes.Structure) -> None:
        for launch in launches:
            self._rig.device.launch_kernel(launch, launch.grid, arguments)

    def _check_experts(self, window: WindowBuffers, first: Moe, launches: _Launches) -> None:
        assert first.arena and first.staging and first.host_copies
        addresses = self._rig.graphs_of(window).addresses
        staging = addresses[first.staging.buffer]
        with self._rig.stand_ins(self._layer(first), self._stand_in_count(first), staging) as copies:
            on_gpu = addresses | {first.arena.buffer: staging}
            self._check_steps(window, launches, on_gpu, on_cpu={first.host_copies.buffer: copies})

    def _check_steps(
        self, window: WindowBuffers, launches: _Launches, on_gpu: AddressBook, on_cpu: AddressBook
    ) -> None:
        """Runs steps on both sides. One that leaves no result is judged together with the next."""
        self._reference.copy_inputs(window, launches)
        suspects: list[Kernel] = []
        for step in launches:
            suspects += [launch.kernel for launch in launches[step] if launch.kernel not in self.errors]
            where = describe([step], f"a window of {sum(len(run.tokens) for run in window.runs)}")
            named = suspects or [launch.kernel for launch in launches[step]]
            try:
                self._launch(launches[step], step.pack(lambda buffer: on_gpu.get(buffer, 0)))
                self._rig.await_idle()
            except DeviceError as error:
                raise blame(named, where, f"failed with {error}") from None
            errors = self._errors_after(window, step, on_cpu)
            if not errors:
                continue
            if max(errors) > _TOLERANCE:
                raise blame(named, where, describe_error(max(errors)))
            self.errors |= dict.fromkeys(suspects, max(errors))
            suspects = []

    def _errors_after(self, window: WindowBuffers, step: Step, on_cpu: AddressBook) -> list[float]:
        """Runs on the CPU a step that the GPU has run, and returns the error of each of its results."""
        reference = self._reference
        fields = {
            (pointer.buffer, part): field
            for field, pointer in pointers_of(step)
            if field in ERROR_OF_FIELD
            for part in reference.parts_at(pointer)
        }
        before = {key: reference.words(self._on_cpu(step, key[0]), key[1]).copy() for key in fields}
        reference.run(step, instead=on_cpu)

        errors = []
        for (buffer, part), field in fields.items():
            after = reference.words(self._on_cpu(step, buffer), part)
            if np.array_equal(after, before[buffer, part]):
                continue
            outcome = Outcome(before[buffer, part], after, reference.words_on_gpu(window, buffer, part))
            errors.append(self._error_of(step, field, buffer, outcome))
        return errors

    def _error_of(self, step: Step, field: str, buffer: Buffer, outcome: Outcome) -> float:
        if isinstance(step, Sinkhorn):  # It rewrites the residual, which hardly changes where the streams are alike.
            return results.of_floats(outcome)
        if buffer in self._residuals:
            return results.of_residual(outcome)
        if isinstance(step, Project) and step.common:
            return results.of_some_floats(outcome)
        if isinstance(step, DeltaNet) and field == "pending":
            return results.of_updates(outcome, step.key_size, step.value_size)
        return ERROR_OF_FIELD[field](outcome)

    def _on_cpu(self, step: Step, buffer: Buffer) -> Buffer:
        """Returns the buffer in which the CPU's step leaves what the GPU's leaves in this one."""
        if isinstance(step, RunExperts) and step.out and step.host_out and buffer is step.out.buffer:
            return step.host_out.buffer
        return buffer
