"""Checks the GPU's result of each step of a decode window against the CPU library's, given the same inputs."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from strata.benchmarks.direct import Direct, run_on_pool
from strata.kernels.devices.base import BoundLaunch, Device, Launch
from strata.kernels.devices.pool import Calls
from strata.kernels.launch.base import DecodeStep
from strata.kernels.ops.attention import Attention
from strata.kernels.ops.delta_net import DeltaNet
from strata.kernels.ops.draft import DraftInput
from strata.kernels.ops.embed import Embed
from strata.kernels.ops.head import Sample
from strata.kernels.ops.mix import Mix
from strata.kernels.ops.moe import RunExperts
from strata.kernels.ops.ngrams import NgramMix, NgramRows
from strata.kernels.ops.norm import Norm
from strata.kernels.ops.project import Project
from strata.kernels.ops.window import Begin
from strata.kernels.steps import Buffer, Kind, Pointer
from strata.runtime.window_buffers import WindowBuffers

# The results of these steps lie in RAM that both sides read, so only the GPU runs them.
_GPU_ONLY_STEPS = (Sample, NgramRows)
# This is a relative L2 error. The two sides round their 8-bit activations and 16-bit keys at different points.
_TOLERANCE = 0.02


def _results_of(step: DecodeStep) -> tuple[Pointer | None, ...]:
    """Returns the results of a step that the GPU and the CPU are to agree on. Any other step is only run."""
    match step:
        case Embed() | RunExperts() | NgramMix():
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


def _adds_to_residual(step: DecodeStep) -> bool:
    return isinstance(step, RunExperts | NgramMix) or step.label == "output"


class _Replay:
    """Runs the last window's steps again, one at a time, on both sides. It owns the CPU's copy of the buffers."""

    def __init__(self, model: Direct, device: Device) -> None:
        self._pool = model.pool
        self._device = device
        self._gpu_addresses = model.backend.memory.on_devices[0]
        program = model.blueprint.program
        state_bytes = {kind: len(byte_range) for kind, byte_range in program.sequence_ranges.items()}
        self._copies: dict[Buffer, NDArray[np.float32]] = {}
        for buffer in program.buffers:
            if buffer.kind in state_bytes:
                self._copies[buffer] = self._download(buffer, state_bytes[buffer.kind])
            elif buffer.kind == Kind.SCRATCH:
                self._copies[buffer] = self._download(buffer, buffer.size_bytes)
        copy_addresses = {buffer: values.ctypes.data for buffer, values in self._copies.items()}
        self._cpu_addresses = model.backend.memory.host | copy_addresses

    def _download(self, buffer: Buffer, size_bytes: int) -> NDArray[np.float32]:
        return np.frombuffer(self._device.read(self._gpu_addresses[buffer], size_bytes), np.float32)

    def _upload(self, buffers: Iterable[Buffer]) -> None:
        copies = [(self._gpu_addresses[buffer], self._cpu_addresses[buffer], buffer.size_bytes) for buffer in buffers]
        self._device.queue_copies(copies)
        self._device.finish_copies()

    def _run_on_gpu(self, step: DecodeStep, launches: Iterable[Launch]) -> None:
        device = self._device
        arguments = step.pack(lambda buffer: self._gpu_addresses.get(buffer, 0))
        bound = [BoundLaunch(launch, arguments) for launch in launches]
        device.launch_graph(device.record_graph(bound, overlap=False))
        while not device.is_idle():
            pass

    def _run_on_cpu(self, step: DecodeStep) -> None:
        def address_of(buffer: Buffer) -> int:
            return self._cpu_addresses.get(buffer, 0)

        run_on_pool(self._pool, Calls(self._pool.instruction_set, [step], address_of, by_ticket=False))

    def errors(self, step: DecodeStep, launches: Iterable[Launch]) -> list[float]:
        """Returns the relative L2 error of each result of a step, or of what it adds to the residual.

        The GPU is then given the CPU's results, so that no error is carried into the next step.
        """
        results = [pointer.buffer for pointer in _results_of(step) if pointer]
        if not _adds_to_residual(step):
            for buffer in results:
                self._copies[buffer][:] = np.nan  # Whatever is no longer NaN afterwards was written by the step.
        self._upload(results)
        before = {buffer: np.nan_to_num(self._copies[buffer]) for buffer in results}

        self._run_on_gpu(step, launches)
        if not isinstance(step, _GPU_ONLY_STEPS):
            self._run_on_cpu(step)

        # In the draft layer's head, the GPU leaves out the tokens that are not in the draft vocabulary.
        gpu_skips_some = isinstance(step, Project) and step.common > 0
        errors = []
        for buffer, old_values in before.items():
            on_gpu = self._download(buffer, buffer.size_bytes)
            on_cpu = self._copies[buffer]
            is_written = ~np.isnan(on_gpu if gpu_skips_some else on_cpu)
            if is_written.any():
                difference = np.linalg.norm((on_gpu - on_cpu)[is_written])
                errors.append(float(difference / np.linalg.norm((on_cpu - old_values)[is_written])))
        self._upload(results)
        return errors


def check_window(model: Direct, window: WindowBuffers) -> dict[DecodeStep, float]:
    """Returns the worst error of each step of the window that ran last. Exits at the first that is too large."""
    (stage,) = window.stages
    graphs = stage.stage.graphs
    replay = _Replay(model, stage.device)
    worst_errors = {}
    for key in window.graph_keys[:-1]:  # The last graph only ends the window.
        # A step appears in a graph once for each of its launches.
        steps = dict.fromkeys(step for _, step in graphs[key] if not isinstance(step, Begin))
        for step in steps:
            errors = replay.errors(step, [launch for launch, owner in graphs[key] if owner is step])
            if not errors:
                continue
            worst = float(np.max(errors))
            if np.isnan(worst) or worst >= _TOLERANCE:
                raise SystemExit(f"{step.label} {step.name} is {worst:.2g} off the CPU's result")
            worst_errors[step] = worst
    return worst_errors
