"""Prints the speed of one core on each published expert type, for each instruction set that this CPU has.

Each product is first checked to have the same bits as the portable library's. The weights exceed the L2 cache.
"""

import contextlib
import ctypes
import os
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata.benchmarks.random_weights import make_block_pool
from strata.kernels import abi
from strata.kernels.devices import pool as native
from strata.kernels.formats import FORMATS, Format
from strata.kernels.ops.project import Project
from strata.kernels.steps import Buffer, Kind, Matrix, Pointer

_TYPES = ("Q2_0", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS", "Q4_K", "Q8_0")
_COLUMNS, _RUNS = 2560, 7


def _product(instruction_set: str, format: Format, blocks: NDArray[np.uint8], runs: int) -> tuple[bytes, float]:
    """The result, and the least seconds that it took."""
    arrays: dict[Buffer, NDArray[Any]] = {}

    def held(values: NDArray[Any]) -> Pointer:
        buffer = Buffer(Kind.SCRATCH, values.nbytes)
        arrays[buffer] = values
        return buffer.at()

    window, mailbox, rows = abi.Window(rows=1), abi.Mailbox(), blocks.nbytes // format.bytes_for(_COLUMNS)
    matrix = Matrix(held(blocks), held(format.codebook()) if format.codebook_bytes else None, format, rows, _COLUMNS)
    x, out = np.random.default_rng(0).standard_normal(_COLUMNS, np.float32), np.zeros(rows, np.float32)
    step = Project(window=held(np.frombuffer(bytes(window), np.uint8)), x=held(x), matrix=(matrix,), out=(held(out),))
    calls, seconds = (
        native.Calls(instruction_set, [step], lambda buffer: arrays[buffer].ctypes.data, by_ticket=False),
        [],
    )
    with contextlib.closing(native.Pool(instruction_set, [max(os.sched_getaffinity(0))])) as pool:
        for _ in range(runs):
            began = time.perf_counter()
            pool.start(calls, ctypes.addressof(mailbox))
            while not pool.done.take():
                pool.done.wait_blocking(timeout_s=1)
            seconds.append(time.perf_counter() - began)
    return out.tobytes(), min(seconds)


def main() -> None:
    sets = native.instruction_sets()
    print(f"{'GB/s a core':12}" + "".join(f"{name:>10}" for name in sets))
    for name in _TYPES:
        blocks = make_block_pool(np.random.default_rng(0), FORMATS[name], 0.02).blocks
        results = [_product(one, FORMATS[name], blocks, 1 if one == "portable" else _RUNS) for one in sets]
        if any(result != results[-1][0] for result, _ in results):
            raise SystemExit(f"{name}: the instruction sets disagree")
        print(f"{name:12}" + "".join(f"{blocks.nbytes / seconds / 1e9:10.1f}" for _, seconds in results))


if __name__ == "__main__":
    main()
