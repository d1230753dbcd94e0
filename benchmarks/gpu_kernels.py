"""Checks each GPU kernel against the CPU library at a model's real shapes, then prints its time beside its floor.

A kernel is timed inside whole windows, from the end of the one before, since neighbours overlap. Its floor is its bytes
at the card's bandwidth. `python -m strata.benchmarks.generate m.gguf --layers 12 --mtp` makes a model that suits.
"""

import argparse
import collections
from pathlib import Path

import attrs
import numpy as np
from numpy.typing import NDArray

from strata.benchmarks.direct import Direct, open_direct
from strata.benchmarks.gpu_check import check_window
from strata.kernels import abi
from strata.kernels.devices.base import DeviceOpener, Launch
from strata.kernels.devices.cuda import CudaDevice
from strata.kernels.launch.base import DecodeStep
from strata.kernels.ops.moe import RunExperts
from strata.kernels.ops.project import Project
from strata.kernels.steps import Matrix
from strata.planning.blueprint import make_blueprint
from strata.planning.card import Gpus, open_hardware
from strata.planning.graphs import CAPACITIES
from strata.runtime.timing import stage_name
from strata.runtime.window_buffers import WindowBuffers
from strata.scheduling.runs import Run
from strata.settings.fields import Settings

_TIMED_WINDOWS = 24  # Each launch is reported by its median over these.
_MOST_ROWS = CAPACITIES[-1]


class _RandomSequence:
    """One sequence of random tokens in the first sequence slot. All rows of its windows are kept."""

    def __init__(self, model: Direct) -> None:
        self._model = model
        self._rng = np.random.default_rng(0)
        self._position = 0
        self._last_rows = 0
        sampling = model.blueprint.sampling.with_options({"temperature": 1, "top_k": 20, "seed": 1})
        self._sampling = sampling.for_device(prompt_tokens=1, vocabulary=model.blueprint.tokenizer.size, end_tokens=())

    def run_window(self, rows: int) -> WindowBuffers:
        """Runs the next window. Its rows after the first count as drafts, and then the draft layer runs too."""
        program = self._model.blueprint.program
        run = Run(
            slot=0,
            position=self._position,
            tokens=tuple(self._rng.integers(program.shape.vocabulary, size=rows).tolist()),
            pages=tuple(range(program.limits.pages)),
            end=program.limits.context,
            replay=self._last_rows,
            sampling=self._sampling,
            guessed=rows - 1,
            drafts=1 if rows > 1 and program.draft_chain else 0,
        )
        self._position += rows
        self._last_rows = rows
        return self._model.window([run])


@attrs.frozen(eq=False)
class _Timing:
    """The median time of each launch of a window, but for the first, which has no launch before it."""

    launches: list[tuple[Launch, DecodeStep]]
    times_us: NDArray[np.float64]
    last_window: WindowBuffers


@attrs.frozen
class _Sample:
    """The figures of one launch. Its error is NaN if its step has no result that is compared."""

    time_us: float
    floor_us: float
    error: float


def _time_launches(model: Direct, rows: int, context: int, windows: int) -> _Timing:
    sequence = _RandomSequence(model)
    for _ in range(context // _MOST_ROWS):
        sequence.run_window(_MOST_ROWS)
    ends_ns = []
    for _ in range(windows):
        window = sequence.run_window(rows)
        # A launch that overlaps the one before may also end before it, and then counts as taking no time.
        ends_ns.append(np.maximum.accumulate(window.stages[0].launch_ends(window.graph_keys)))
    in_order = [launch for key in window.graph_keys for launch in model.blueprint.stages[0].graphs[key]]
    return _Timing(in_order[1:], np.median(np.diff(ends_ns), axis=0) / 1000, window)


def _expert_reads(window: WindowBuffers) -> float:
    """Returns the experts that a layer reads, as a multiple of one row's. Rows that pick the same expert share it."""
    picks_by_layer = window.trace().picks["expert"].swapaxes(0, 1)
    picks_per_row = picks_by_layer.shape[2]
    return float(np.mean([len(np.unique(picks)) for picks in picks_by_layer]) / picks_per_row)


def _row_name(launch: Launch, step: DecodeStep) -> str:
    """Returns the stage and the formats of its weights. Launches of the same name share a row of the table."""
    matrices: tuple[Matrix, ...] = ()
    if isinstance(step, Project):
        matrices = step.matrix
    elif isinstance(step, RunExperts):
        matrices = (step.gate, step.down)
    formats = dict.fromkeys(matrix.format.name for matrix in matrices)
    return f"{stage_name(launch, step)} {'+'.join(formats)}"


def _print_table(title: str, samples_by_name: dict[str, list[_Sample]]) -> None:
    print(f"\n{title:56}{'launches':>9}{'us each':>9}{'floor':>7}{'error':>9}")
    for name, samples in sorted(samples_by_name.items()):
        time_us = np.mean([sample.time_us for sample in samples])
        floor_us = np.mean([sample.floor_us for sample in samples])
        error = max(sample.error for sample in samples)
        error_text = "" if np.isnan(error) else f"{error:.0e}"
        print(f"{name:56}{len(samples):9}{time_us:9.1f}{floor_us:7.1f}{error_text:>9}")


def _report(model: Direct, rows: int, timing: _Timing, gb_per_s: float) -> None:
    """Checks the window that was timed last, and prints the table."""
    expert_reads = _expert_reads(timing.last_window)
    errors = check_window(model, timing.last_window)
    samples_by_name = collections.defaultdict(list)
    for (launch, step), time_us in zip(timing.launches, timing.times_us, strict=True):
        size_bytes: float = step.moved_bytes(launch)
        if isinstance(step, RunExperts) and not step.drafts:
            size_bytes *= expert_reads
        sample = _Sample(time_us, floor_us=size_bytes / gb_per_s / 1000, error=errors.get(step, np.nan))
        samples_by_name[_row_name(launch, step)].append(sample)
    _print_table(f"{rows} rows: {timing.times_us.sum():.0f} us", samples_by_name)


def main(
    arguments: list[str] | None = None, open_gpu: DeviceOpener = CudaDevice, *, windows: int = _TIMED_WINDOWS
) -> None:
    """Prints a table for each number of rows that the command line gives, from that many timed windows."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="it must fit in VRAM")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 4], choices=range(1, _MOST_ROWS + 1))
    parser.add_argument("--context", type=int, default=0, help="tokens that are read first; the indexer needs 2,052")
    parser.add_argument("--gb-per-s", type=float, default=3140, help="the card's bandwidth; the default is an H100's")
    options = parser.parse_args(arguments)
    context = options.context + windows * max(options.rows) + abi.PAGE_TOKENS
    settings = Settings(device="cuda", decode_timing=True, max_context=context, parallel=1, spec_min_p=0, prefill="0")
    with (
        open_hardware(settings, Gpus(open_gpu)) as (hardware, devices),
        open_direct(make_blueprint(options.model, settings, hardware), devices) as model,
    ):
        for rows in options.rows:
            timing = _time_launches(model, rows, options.context, windows)
            _report(model, rows, timing, options.gb_per_s)


if __name__ == "__main__":
    main()
