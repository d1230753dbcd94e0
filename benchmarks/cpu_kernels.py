"""Prints the speed of one core on each published expert type, for each instruction set that this CPU has.

Each type is measured at the width that it has in an expert, with one row of inputs and with four. The last line is for
the mix of types in the IQ3_XXS file. Each product is also checked to have the same bits as the portable library's. The
weights exceed the L2 cache.
"""

import contextlib
import time
from collections import Counter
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
from strata.kernels.system import allowed_cpus
from strata.planning.flash_next import EXPERT_WIDTH, WIDTH
from strata.planning.published import IQ3_XXS

_FORMAT_NAMES = ("Q2_0", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS", "Q4_K", "Q8_0")
_DOWN_FORMAT_NAMES = ("Q2_0", "IQ4_NL")  # These serve as down matrices, whose rows are the shorter.
_INPUT_ROWS = (1, 4)  # a plain decode window, and one with three drafts
_WEIGHT_RMS = 0.02  # This is typical of a real matrix, and keeps the scales within FP16's range.
_RUNS = 7  # The fastest counts, since a disturbance can only slow a run down.


@attrs.frozen
class _Case:
    """One column of the table: a library, and the rows of inputs that it multiplies at once."""

    instruction_set: str
    input_rows: int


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


def _columns(format: Format) -> int:
    return EXPERT_WIDTH if format.name in _DOWN_FORMAT_NAMES else WIDTH


def _random_rows(format: Format) -> NDArray[np.uint8]:
    blocks = make_block_pool(np.random.default_rng(0), format, _WEIGHT_RMS).blocks.ravel()
    row_bytes = format.bytes_for(_columns(format))
    return blocks[: len(blocks) // row_bytes * row_bytes].reshape(-1, row_bytes)


def _product_step(arrays: _Arrays, format: Format, weights: NDArray[np.uint8], out: NDArray[np.float32]) -> Project:
    """Returns the step that multiplies random rows by the rows of `weights`, into out[input row][row of weights]."""
    columns = _columns(format)
    codebook = arrays.add(format.codebook()) if format.codebook_bytes else None
    matrix = Matrix(arrays.add(weights), codebook, format, len(weights), columns)
    window = arrays.add(np.frombuffer(bytes(abi.Window(rows=len(out))), np.uint8))
    x = arrays.add(np.random.default_rng(0).standard_normal((len(out), columns), np.float32))
    return Project(window=window, x=x, matrix=(matrix,), out=(arrays.add(out),))


def _measure(case: _Case, format: Format, weights: NDArray[np.uint8]) -> _Measurement:
    instruction_set = case.instruction_set
    arrays = _Arrays()
    out = np.zeros((case.input_rows, len(weights)), np.float32)
    calls = Calls(instruction_set, [_product_step(arrays, format, weights, out)], arrays.address_of, by_ticket=False)
    runs = 1 if instruction_set == "portable" else _RUNS  # The portable library is slow, and mainly the reference.
    cpu = max(allowed_cpus())
    seconds = []
    with contextlib.closing(Pool(instruction_set, [cpu])) as pool:
        for _ in range(runs):
            started_at = time.perf_counter()
            run_on_pool(pool, calls)
            seconds.append(time.perf_counter() - started_at)
    return _Measurement(out.tobytes(), min(seconds))


def _speeds(format: Format, cases: list[_Case]) -> dict[_Case, float]:
    """Returns GB/s of weights for each case, and exits if the instruction sets disagree."""
    weights = _random_rows(format)
    measurements = {case: _measure(case, format, weights) for case in cases}
    for case, measurement in measurements.items():
        if measurement.result != measurements[_Case("portable", case.input_rows)].result:
            raise SystemExit(f"{format.name}: {case.instruction_set} disagrees with the portable library")
    return {case: weights.nbytes / measurement.seconds / 1e9 for case, measurement in measurements.items()}


def _mix_bytes() -> Counter[str]:
    """Returns the bytes of each format in one expert from every layer of the IQ3_XXS file."""
    sizes: Counter[str] = Counter()
    for role in ("up", "up", "down"):  # The gate has the same format as up.
        for name in IQ3_XXS.formats[role]:
            sizes[name] += FORMATS[name].bytes_for(WIDTH * EXPERT_WIDTH)
    return sizes


def _print_line(title: str, cells: list[str]) -> None:
    print(f"{title:12}" + "".join(f"{cell:>10}" for cell in cells))


def main() -> None:
    """Prints a line for each format, and exits at the first on which the instruction sets disagree."""
    cases = [_Case(instruction_set, rows) for instruction_set in instruction_sets() for rows in _INPUT_ROWS]
    _print_line("GB/s a core", [case.instruction_set for case in cases])
    _print_line("Input rows", [str(case.input_rows) for case in cases])
    speeds = {}
    for name in _FORMAT_NAMES:
        speeds[name] = _speeds(FORMATS[name], cases)
        _print_line(name, [f"{speeds[name][case]:.2f}" for case in cases])

    sizes = _mix_bytes()
    mix_speeds = [sizes.total() / sum(size / speeds[name][case] for name, size in sizes.items()) for case in cases]
    _print_line("IQ3_XXS file", [f"{speed:.2f}" for speed in mix_speeds])


if __name__ == "__main__":
    main()
