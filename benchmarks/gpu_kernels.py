"""Checks each GPU kernel against the CPU library at a model's real shapes, then prints its time beside its floor.

A kernel is timed inside whole windows, from the end of the one before, since neighbours overlap. Its floor is its bytes
at the card's bandwidth. `python -m strata.benchmarks.generate m.gguf --layers 12 --mtp` makes a model that suits.
"""

import argparse
import ctypes
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from strata.benchmarks.direct import Direct, open_direct
from strata.kernels import abi
from strata.kernels.devices.base import BoundLaunch, Device, DeviceOpener, Launch
from strata.kernels.devices.cuda import CudaDevice
from strata.kernels.devices.pool import Calls
from strata.kernels.launch.base import DecodeStep
from strata.kernels.ops.attention import Attention
from strata.kernels.ops.delta_net import DeltaNet
from strata.kernels.ops.draft import DraftInput
from strata.kernels.ops.embed import Embed
from strata.kernels.ops.head import Sample
from strata.kernels.ops.mix import Mix
from strata.kernels.ops.moe import Combine, RunExperts
from strata.kernels.ops.ngrams import NgramMix, NgramRows
from strata.kernels.ops.norm import Norm
from strata.kernels.ops.project import Project
from strata.kernels.ops.window import Begin
from strata.kernels.steps import Buffer, Kind, Matrix, Pointer
from strata.planning.blueprint import make_blueprint
from strata.planning.card import open_hardware
from strata.planning.graphs import CAPACITIES
from strata.runtime.timing import stage_name
from strata.runtime.window_buffers import WindowBuffers
from strata.scheduling.runs import Run
from strata.settings.fields import Settings

_TOLERANCE = 0.02  # relative L2: the two sides round their 8-bit activations and 16-bit keys at different points
_WINDOWS = 24


class _Sequence:
    """Random tokens. Windows of several rows are drafted, and all their rows are kept."""

    def __init__(self, model: Direct) -> None:
        self._model, self._random, self._position, self._replay = model, np.random.default_rng(0), 0, 0
        sampling = model.blueprint.sampling.with_options({"temperature": 1, "top_k": 20, "seed": 1})
        self._sampling = sampling.for_device(1, model.blueprint.tokenizer.size, ())

    def window(self, rows: int) -> WindowBuffers:
        program, position = self._model.blueprint.program, self._position
        tokens, pages = self._random.integers(program.shape.vocabulary, size=rows).tolist(), range(program.limits.pages)
        run = Run(0, position, tuple(tokens), tuple(pages), program.limits.context, self._replay, self._sampling)
        self._position, self._replay = position + rows, rows
        return self._model.window([run._replace(guessed=rows - 1, drafts=int(rows > 1 and bool(program.draft_chain)))])


def _results_of(step: DecodeStep) -> tuple[Pointer | None, ...]:
    """Returns the results of a step that the GPU and the CPU are to agree on."""
    match step:
        case Embed() | Combine() | NgramMix():
            return (step.residual,)
        case Norm() | DraftInput():
            return (step.x,)
        case Mix():
            return (step.x, step.gates)
        case Project():
            return step.out
        case DeltaNet():
            return (step.out,)
        case Attention() if step.q:
            return (step.out,)
    return ()


class _Replay:
    """Runs the last window's steps again, one at a time, on the GPU and on the CPU with a copy of its buffers."""

    def __init__(self, model: Direct, device: Device) -> None:
        self._model, self._device, self._on_device = model, device, model.backend.memory.on_device
        program = model.blueprint.program
        sizes = {kind: len(part) for kind, part in program.sequence_ranges.items()}
        own = (buffer for buffer in program.buffers if buffer.kind in (*sizes, Kind.SCRATCH))
        self._copies = {buffer: self._download(buffer, sizes.get(buffer.kind, buffer.size_bytes)) for buffer in own}
        self._host = model.backend.memory.host | {buffer: values.ctypes.data for buffer, values in self._copies.items()}

    def _download(self, buffer: Buffer, size_bytes: int) -> NDArray[np.float32]:
        return np.frombuffer(self._device.read(self._on_device[buffer], size_bytes), np.float32)

    def _upload(self, buffers: list[Buffer]) -> None:
        self._device.queue_copies([(self._on_device[b], self._host[b], b.size_bytes) for b in buffers])
        self._device.finish_copies()

    def _run(self, step: DecodeStep, rows: int) -> None:
        device, pool, bound = self._device, self._model.pool, step.pack(lambda b: self._on_device.get(b, 0))
        device.launch_graph(
            device.record_graph([BoundLaunch(one, bound) for one in step.launches(rows, device.card)], overlap=False)
        )
        while not device.is_idle():
            pass
        if not isinstance(step, Sample | NgramRows):  # their results lie in RAM that both sides read
            calls = Calls(pool.instruction_set, [step], lambda buffer: self._host.get(buffer, 0), by_ticket=False)
            mailbox = abi.Mailbox()
            pool.start(calls, ctypes.addressof(mailbox))
            while not pool.done.take():
                pool.done.wait_blocking(timeout_s=1)

    def errors(self, step: DecodeStep, rows: int) -> list[float]:
        """Relative L2 of each result, or of what is added to the residual. The GPU then gets the CPU's results."""
        results = [pointer.buffer for pointer in _results_of(step) if pointer]
        adds = isinstance(step, Combine | NgramMix) or step.label == "output"
        for buffer in () if adds else results:
            self._copies[buffer][:] = np.nan
        self._upload(results)
        before, errors = {buffer: np.nan_to_num(self._copies[buffer]) for buffer in results}, []
        self._run(step, rows)
        for buffer, old in before.items():
            on_gpu, on_cpu = self._download(buffer, buffer.size_bytes), self._copies[buffer]
            if (made := ~np.isnan(on_gpu if isinstance(step, Project) and step.common else on_cpu)).any():
                errors.append(float(np.linalg.norm((on_gpu - on_cpu)[made]) / np.linalg.norm((on_cpu - old)[made])))
        self._upload(results)
        return errors


def _check(model: Direct, window: WindowBuffers) -> dict[DecodeStep, float]:
    assert model.backend.device
    replay, worst = _Replay(model, model.backend.device), {}
    for key in window.graph_keys[:-1]:
        for step in dict.fromkeys(step for _, step in model.blueprint.graphs[key] if not isinstance(step, Begin)):
            if errors := replay.errors(step, key.capacity):
                worst[step] = float(np.max(errors))
                if not worst[step] < _TOLERANCE:
                    raise SystemExit(f"{step.label} {step.name} is {worst[step]:.2g} off the CPU's result")
    return worst


def _name(launch: Launch, step: DecodeStep) -> str:
    matrices: tuple[Matrix, ...] = ()
    if isinstance(step, Project):
        matrices = step.matrix
    elif isinstance(step, RunExperts):
        matrices = (step.gate, step.down)
    types = dict.fromkeys(matrix.format.name for matrix in matrices)
    return f"{stage_name(launch, step)} {'+'.join(types)}"


def measure(
    model: Direct, rows: int, context: int
) -> tuple[list[tuple[Launch, DecodeStep]], NDArray[np.float64], WindowBuffers]:
    """A window's launches after its first, the microseconds of each, and the last window."""
    sequence, ends = _Sequence(model), []
    for _ in range(context // CAPACITIES[-1]):
        sequence.window(CAPACITIES[-1])
    for _ in range(_WINDOWS):
        window = sequence.window(rows)
        ends.append(np.maximum.accumulate(window.launch_ends()))
    in_order = [launch for key in window.graph_keys for launch in model.blueprint.graphs[key]]
    return in_order[1:], np.median(np.diff(ends), axis=0) / 1000, window


def report(model: Direct, rows: int, context: int, gb_per_s: float) -> None:
    in_order, times_us, window = measure(model, rows, context)
    picked = window.trace().picks["expert"].swapaxes(0, 1)
    distinct = np.mean([len(np.unique(layer)) for layer in picked]) / picked.shape[2]
    errors = _check(model, window)
    kinds: dict[str, list[tuple[float, float, float]]] = {}
    for (launch, step), us in zip(in_order, times_us, strict=True):
        size_bytes = step.moved_bytes(launch) * (distinct if isinstance(step, RunExperts) and not step.drafts else 1)
        kinds.setdefault(_name(launch, step), []).append((us, size_bytes / gb_per_s / 1000, errors.get(step, np.nan)))
    print(f"\n{f'{rows} rows: {times_us.sum():.0f} us':56}{'launches':>9}{'us each':>9}{'floor':>7}{'error':>9}")
    for name, samples in sorted(kinds.items()):
        (us, floor_us, _), error = np.mean(samples, axis=0), max(sample[2] for sample in samples)
        print(f"{name:56}{len(samples):9}{us:9.1f}{floor_us:7.1f}{f'{error:.0e}'.replace('nan', ''):>9}")


def main(arguments: list[str] | None = None, open_gpu: DeviceOpener = CudaDevice) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="it must fit in VRAM")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 4], choices=range(1, CAPACITIES[-1] + 1))
    parser.add_argument("--context", type=int, default=0, help="tokens that are read first; the indexer needs 2,052")
    parser.add_argument("--gb-per-s", type=float, default=3140, help="the card's bandwidth; the default is an H100's")
    a = parser.parse_args(arguments)
    context = a.context + _WINDOWS * max(a.rows) + abi.PAGE_TOKENS
    settings = Settings(device="cuda", decode_timing=True, max_context=context, parallel=1, spec_min_p=0, prefill="0")
    with (
        open_hardware(settings, open_gpu) as (hardware, device),
        open_direct(make_blueprint(a.model, settings, hardware), device) as model,
    ):
        for rows in a.rows:
            report(model, rows, a.context, a.gb_per_s)


if __name__ == "__main__":
    main()
