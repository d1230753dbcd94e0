"""Prints the speed of one core on each published expert type, for each instruction set that this CPU has.

Each product is first checked to have the same bits as the portable library's. The weights exceed the L2 cache.
"""

import contextlib
import os
import time
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from strata.benchmarks.direct import run_on_pool
from strata.benchmarks.random_weights import make_block_pool
from strata.kernels import abi
from strata.kernels.devices.pool import Calls, Pool, instruction_sets
from strata.kernels.formats import FORMATS, Format
from strata.kernels.ops.project import Project
from strata.kernels.steps import Buffer, Kind, Matrix, Pointer
from strata.planning.flash_next import WIDTH

_FORMAT_NAMES = ("Q2_0", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS", "Q4_K", "Q8_0")
_WEIGHT_RMS = 0.02  # This is typical of a real matrix, and keeps the scales within FP16's range.
_RUNS = 7  # The fastest counts, since a disturbance can only slow a run down.


@attrs.frozen
class _Measurement:
    """What one instruction set made of a product, and the least time that it took."""

    result: bytes
    seconds: float


class _Arrays:
    """Stands in for a model's memory: it makes a buffer of each array, and keeps the array alive."""

    def __init__(self) -> None:
        self._arrays: dict[Buffer, NDArray[Any]] = {}

    def add(self, values: NDArray[Any]) -> Pointer:
        buffer = Buffer(Kind.SCRATCH, values.nbytes)
        self._arrays[buffer] = values
        return buffer.at()

    def address_of(self, buffer: Buffer) -> int:
        return self._arrays[buffer].ctypes.data


def _product_step(arrays: _Arrays, format: Format, blocks: NDArray[np.uint8], out: NDArray[np.float32]) -> Project:
    """Returns the step that multiplies one random row by the matrix of `blocks`, into `out`."""
    codebook = arrays.add(format.codebook()) if format.codebook_bytes else None
    matrix = Matrix(arrays.add(blocks), codebook, format, len(out), WIDTH)
    window = arrays.add(np.frombuffer(bytes(abi.Window(rows=1)), np.uint8))
    x = arrays.add(np.random.default_rng(0).standard_normal(WIDTH, np.float32))
    return Project(window=window, x=x, matrix=(matrix,), out=(arrays.add(out),))


def _measure(instruction_set: str, format: Format, blocks: NDArray[np.uint8]) -> _Measurement:
    arrays = _Arrays()
    out = np.zeros(blocks.nbytes // format.bytes_for(WIDTH), np.float32)
    calls = Calls(instruction_set, [_product_step(arrays, format, blocks, out)], arrays.address_of, by_ticket=False)
    runs = 1 if instruction_set == "portable" else _RUNS  # The portable library is slow, and mainly the reference.
    cpu = max(os.sched_getaffinity(0))
    seconds = []
    with contextlib.closing(Pool(instruction_set, [cpu])) as pool:
        for _ in range(runs):
            started_at = time.perf_counter()
            run_on_pool(pool, calls)
            seconds.append(time.perf_counter() - started_at)
    return _Measurement(out.tobytes(), min(seconds))


def main() -> None:
    """Prints a row for each format, and exits at the first on which the instruction sets disagree."""
    available = instruction_sets()
    print(f"{'GB/s a core':12}" + "".join(f"{name:>10}" for name in available))
    for name in _FORMAT_NAMES:
        format = FORMATS[name]
        blocks = make_block_pool(np.random.default_rng(0), format, _WEIGHT_RMS).blocks
        measurements = [_measure(instruction_set, format, blocks) for instruction_set in available]
        if len({measurement.result for measurement in measurements}) > 1:
            raise SystemExit(f"{name}: the instruction sets disagree")
        speeds = [blocks.nbytes / measurement.seconds / 1e9 for measurement in measurements]
        print(f"{name:12}" + "".join(f"{speed:10.1f}" for speed in speeds))


if __name__ == "__main__":
    main()
