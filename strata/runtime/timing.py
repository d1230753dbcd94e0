"""Says where the GPU's time goes, for --decode-timing. Each launch is timed from the end of the one before it."""

from collections import Counter
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from strata.kernels import abi
from strata.kernels.devices.base import Device, Launch
from strata.kernels.steps import Step
from strata.planning.blueprint import Stage
from strata.planning.graphs import GraphKey
from strata.runtime.memory import LaunchClock
from strata.runtime.window_buffers import WindowBuffers

_WINDOWS_PER_REPORT = 64
_WINDOWS_PER_SAMPLE = 8  # Reading the GPU's clocks takes time itself.
_PASS_CLOCKS = 4096  # the most launches of one layer that are timed


def stage_name(launch: Launch, step: Step) -> str:
    """Returns the name under which a launch is reported."""
    name = f"{step.label} projection" if step.label else launch.kernel.name
    return f"draft {name}" if step.drafts else name


def durations_ns(ends: NDArray[np.int64]) -> NDArray[np.int64]:
    """Takes the ends of launches in order, and returns the time of each but the first. One that did nothing has 0."""
    return np.diff(np.maximum.accumulate(ends))


@attrs.define
class _Stage:
    """The launches of one name in a window."""

    launches: int = 0
    us: float = 0
    size_bytes: int = 0


class WindowTiming:
    """Reports on one card's part of each unbroken series of windows with the same graphs. The verifier owns it."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._layers = slice(stage.program.own_layers.start, stage.program.own_layers.stop)
        self._start_series(())

    def _start_series(self, keys: tuple[GraphKey, ...]) -> None:
        self._keys = keys
        self._picks: list[NDArray[Any]] = []
        self._ended_at: list[float] = []
        self._samples: list[NDArray[np.int64]] = []

    def add(self, window: WindowBuffers, picks: NDArray[Any], ended_at: float) -> str | None:
        """Takes a window that has just ended, and returns a report if that completes a series."""
        graphs = window.stages[self._stage.number]
        keys = graphs.own_keys(window.graph_keys)
        if keys != self._keys or len(self._picks) == _WINDOWS_PER_REPORT:
            self._start_series(keys)
        self._picks.append(picks[:, self._layers])
        self._ended_at.append(ended_at)
        if len(self._picks) % _WINDOWS_PER_SAMPLE == 0:
            self._samples.append(durations_ns(graphs.launch_ends(keys)))
        return self._report() if len(self._picks) == _WINDOWS_PER_REPORT else None

    def _report(self) -> str:
        launch_us = np.mean(self._samples, axis=0) / 1000
        launches = [launch for key in self._keys for launch in self._stage.graphs[key]]
        stages: dict[str, _Stage] = {}
        for (launch, step), us in zip(launches[1:], launch_us, strict=True):
            stage = stages.setdefault(stage_name(launch, step), _Stage())
            stage.launches += 1
            stage.us += us
            stage.size_bytes += step.moved_bytes(launch)

        routes = np.concatenate(self._picks)["route"]
        period_us = 1e6 * np.diff(self._ended_at).mean()
        lines = [
            f"decode timing{self._stage.on_card}: {_WINDOWS_PER_REPORT} windows of "
            f"{len(routes) / _WINDOWS_PER_REPORT:.2g} rows, "
            f"{period_us:.0f} us each, of which {period_us - launch_us.sum():.0f} between graphs; "
            f"experts {np.mean(routes == abi.BY_HIT):.1%} hit, {np.mean(routes == abi.BY_PREFETCH):.1%} prefetched, "
            f"{np.mean(routes == abi.BY_FETCH):.1%} fetched, {np.mean(routes == abi.BY_CPU):.1%} on the CPU",
            f"  {'stage':36}{'launches':>9}{'us':>8}{'us each':>9}{'MB':>8}",
        ]
        for name, stage in stages.items():
            us_each = stage.us / stage.launches
            lines.append(f"  {name:36}{stage.launches:9}{stage.us:8.0f}{us_each:9.1f}{stage.size_bytes / 1e6:8.0f}")
        return "\n".join(lines)


class PassTiming:
    """Adds up the stages of a prefill pass. A stage's time includes any wait of the GPU before it."""

    def __init__(self, device: Device) -> None:
        self._clock = LaunchClock(device, _PASS_CLOCKS)
        self._unread_stages: list[str] = []
        self._stage_us: Counter[str] = Counter()

    def clock_for(self, stage: str) -> int | None:
        """Returns the address at which the next launch is to leave its time, if there is one left."""
        if len(self._unread_stages) == self._clock.launches:
            return None
        self._unread_stages.append(stage)
        return self._clock.address_of(len(self._unread_stages) - 1)

    def read(self) -> None:
        """Takes the times of the launches so far. The GPU must be idle."""
        ends = self._clock.read()[: len(self._unread_stages)]
        for stage, ns in zip(self._unread_stages[1:], durations_ns(ends).tolist(), strict=True):
            self._stage_us[stage] += ns // 1000
        self._unread_stages.clear()

    def take_report(self) -> str:
        """Returns the total and a line for each stage, and starts again."""
        lines = [f"{self._stage_us.total() / 1000:.1f} ms on the GPU"]
        lines += [f"  {stage:24}{us / 1000:9.1f}" for stage, us in self._stage_us.items()]
        self._stage_us.clear()
        return "\n".join(lines)
