"""Where a window's time goes, for `decode_timing`: each stage's time on the GPU beside the bytes that it reads."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata.kernels.abi import C
from strata.kernels.launch.base import Launch
from strata.kernels.steps import Step
from strata.planning.blueprint import Blueprint, GraphKey

_WINDOWS_PER_REPORT, _WINDOWS_PER_SAMPLE = 64, 8  # reading the GPU's clocks takes time itself


def stage_name(launch: Launch, step: Step) -> str:
    return "draft " * step.drafts + (f"{step.label} projection" if step.label else launch.kernel.name)


def launch_bytes(launch: Launch, step: Step) -> int:
    """The weights and recurrent state that a launch must move for one row."""
    match launch.kernel.name:
        case "project":
            return sum(matrix.row_bytes * (step["common"] or matrix.rows) for matrix in step["matrix"])
        case "mix_down":
            return sum(matrix.size_bytes for matrix in (step["down"], step["inject"]) if matrix)
        case "mix_up":
            return int(step["up"].size_bytes)
        case "route":
            return int(step["shared_ff"] and step["shared_down"].size_bytes)
        case "experts":
            return int(step["used"] * sum(step[name].size_bytes for name in ("gate", "up", "down")))
        case "delta_net":
            return int(2 * 4 * step["value_heads"] * step["key_size"] * step["value_size"])
    return 0


class WindowTiming:
    """Reports on unbroken stretches of windows that use the same graphs."""

    def __init__(self, blueprint: Blueprint) -> None:
        self._graphs = blueprint.graphs
        self._keys: tuple[GraphKey, ...] = ()
        self._picks: list[NDArray[Any]] = []
        self._ended_at: list[float] = []
        self._samples: list[NDArray[np.int64]] = []

    def add(
        self, keys: tuple[GraphKey, ...], picks: NDArray[Any], now: float, launch_ends: Callable[[], NDArray[np.int64]]
    ) -> str | None:
        if keys != self._keys or len(self._picks) == _WINDOWS_PER_REPORT:
            self._keys, self._picks, self._ended_at, self._samples = keys, [], [], []
        self._picks.append(picks)
        self._ended_at.append(now)
        if len(self._picks) % _WINDOWS_PER_SAMPLE == 0:
            self._samples.append(np.diff(np.maximum.accumulate(launch_ends())))
        return self._report() if len(self._picks) == _WINDOWS_PER_REPORT else None

    def _report(self) -> str:
        launch_us, routes = np.mean(self._samples, axis=0) / 1000, np.concatenate(self._picks)["route"]
        stages: dict[str, NDArray[np.float64]] = {}
        launches = [launch for key in self._keys for launch in self._graphs[key]]
        for (launch, step), us in zip(launches[1:], launch_us, strict=True):
            name = stage_name(launch, step)
            stages[name] = stages.get(name, 0) + np.array([1, us, launch_bytes(launch, step) / 1e6])
        period_us = 1e6 * np.diff(self._ended_at).mean()
        hit, fetched, on_cpu = (100 * np.mean(routes == route) for route in (C.BY_HIT, C.BY_FETCH, C.BY_CPU))
        lines = [
            f"decode timing: {_WINDOWS_PER_REPORT} windows of {len(routes) / _WINDOWS_PER_REPORT:.2g} rows, "
            f"{period_us:.0f} us each, of which "
            f"{period_us - launch_us.sum():.0f} between graphs; "
            f"experts {hit:.1f}% hit, {fetched:.1f}% fetched, {on_cpu:.1f}% on the CPU",
            f"  {'stage':36}{'launches':>9}{'us':>8}{'us each':>9}{'MB':>8}",
        ]
        lines += [f"  {name:36}{n:9.0f}{us:8.0f}{us / n:9.1f}{mb:8.0f}" for name, (n, us, mb) in stages.items()]
        return "\n".join(lines)
