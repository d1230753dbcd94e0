"""The graphs of one stage of a decode window, and the order in which the cards run theirs (window.h)."""

import ctypes
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from strata.kernels import abi
from strata.kernels.devices.base import CLOCK_BYTES, BoundLaunch, ComputeEvent, Device, Graph, Launch
from strata.kernels.launch.base import DecodeStep
from strata.kernels.steps import Matrix
from strata.kernels.threads import CancellationCheck
from strata.planning.blueprint import Blueprint, Stage
from strata.planning.graphs import GraphKey
from strata.runtime.memory import AddressBook, LaunchClock


class Turns:
    """Makes each stage wait on its card for the stage that was queued before it. The back end owns it.

    One card's stream keeps that order by itself, and gets no events.
    """

    def __init__(self, stages: int) -> None:
        self._is_split = stages > 1
        self._last_end: ComputeEvent | None = None

    def begin(self, device: Device) -> None:
        """Call this before a stage's first launch."""
        if self._last_end is not None:
            device.wait_for_event(self._last_end)

    def end(self, device: Device) -> None:
        """Call this after its last launch. It also makes the driver start them."""
        if self._is_split:
            self._last_end = device.record_event()
        device.flush()


class StageGraphs:
    """One stage's graphs, for one of the two sets of a window's buffers, which owns them."""

    def __init__(
        self,
        blueprint: Blueprint,
        stage: Stage,
        device: Device,
        addresses: AddressBook,
        check_cancelled: CancellationCheck,
    ) -> None:
        """Blocks while it records every graph that the stage can need. `addresses` are the device's."""
        self.stage = stage
        self.device = device
        self.addresses = addresses
        self.arguments: dict[DecodeStep, ctypes.Structure] = {
            step: step.pack(lambda buffer: addresses.get(buffer, 0))
            for step in stage.program.window_steps(abi.MAX_DRAFTS)
        }
        self.uses_graphs = blueprint.settings.graphs  # The self-test turns this off if they give wrong results.
        self._has_head = stage.program.has_head
        self._graphs: dict[GraphKey, Graph] = {}
        self._clocks: dict[GraphKey, LaunchClock] = {}
        for key, launches in stage.graphs.items():
            check_cancelled()
            clock = None
            if blueprint.settings.decode_timing:
                self._clocks[key] = LaunchClock(device, len(launches))
                clock = self._clocks[key].address
            if self.uses_graphs:
                overlap = blueprint.overlaps_kernels(stage)
                bound = self._bind(launches, looks_ahead=not overlap)
                self._graphs[key] = device.record_graph(bound, overlap=overlap, clock=clock)

    def _bind(self, launches: Sequence[tuple[Launch, DecodeStep]], *, looks_ahead: bool) -> list[BoundLaunch]:
        """Gives each launch its arguments and, if it is to look ahead, the weights of the launch after it."""
        bound = [BoundLaunch(launch, self.arguments[step]) for launch, step in launches]
        if looks_ahead:
            for index, (_, next_step) in enumerate(launches[1:]):
                next_weights = [self._addresses_of(matrix) for matrix in next_step.first_weights()]
                bound[index] = bound[index]._replace(next_weights=next_weights)
        return bound

    def _addresses_of(self, matrix: Matrix) -> range:
        start = self.addresses[matrix.data.buffer] + matrix.data.offset
        return range(start, start + matrix.size_bytes)

    def own_keys(self, keys: tuple[GraphKey, ...]) -> tuple[GraphKey, ...]:
        """Returns those of a window's graphs that this stage runs."""
        return keys if self._has_head else keys[:1]

    def launch(self, keys: tuple[GraphKey, ...]) -> None:
        """Queues the stage's part of the window that has these graphs."""
        for key in self.own_keys(keys):
            if self.uses_graphs:
                self.device.launch_graph(self._graphs[key])
            else:
                self._launch_one_by_one(key)

    def _launch_one_by_one(self, key: GraphKey) -> None:
        """This leaves out the prefetcher, which needs a branch of its own, and which no kernel waits for."""
        clock = self._clocks.get(key)
        for index, (launch, step) in enumerate(self.stage.graphs[key]):
            if not launch.runs_beside:
                own_clock = clock.address + CLOCK_BYTES * index if clock else None
                self.device.launch_kernel(launch, launch.grid, self.arguments[step], own_clock)

    def launch_ends(self, keys: tuple[GraphKey, ...]) -> NDArray[np.int64]:
        """Returns the nanosecond at which each launch of that part ended. This needs --decode-timing."""
        return np.concatenate([self._clocks[key].read() for key in self.own_keys(keys)])
