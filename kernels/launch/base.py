"""What a card offers a kernel, and what a launch asks of it."""

from collections.abc import Sequence

import attrs

from strata.kernels import abi
from strata.kernels.devices.base import Card, Kernel, Launch
from strata.kernels.formats import Format
from strata.kernels.sizes import ceil_div, round_up
from strata.kernels.steps import Step

REGISTER_FILE = 1 << 16


class ShapeError(Exception):
    """A step is too large for the card."""


def registers_each(share: int, threads: int) -> int:
    """In a block that may have `share` of them. A quarter of the warps share each quarter of the file."""
    return share // round_up(threads, 128) // 8 * 8


def staged_bytes(size: int) -> int:
    """As in dot.cuh."""
    return round_up(size + 19, 16)


def kv_pair_bytes(key_type: int, value_type: int, size: int) -> int:
    """As in formulas.h."""
    steps = 2 * ceil_div(size, 32)
    record_bytes = {abi.KV_FP16: 2 * size, abi.KV_INT8: size + steps, abi.KV_Q4: size // 2 + steps}
    return round_up(round_up(record_bytes[key_type], 8) + round_up(record_bytes[value_type], 8), 16)


def input_bytes(format: Format, columns: int, rows: int) -> int:
    """Shared memory for the codebook and for dot.cuh's Inputs."""
    return format.codebook_bytes + 16 + rows * round_up(4 * columns if format.is_float else columns * 5 // 4, 16)


@attrs.frozen
class Launcher:
    """Of one step, for up to `capacity` rows."""

    step: Step
    capacity: int
    card: Card

    def launch(
        self, file: str, name: str, grid: Sequence[int], threads: int, shared: int = 0, /, **constants: int | str
    ) -> Launch:
        if shared > self.card.shared_bytes or threads > 1024:
            raise ShapeError(f"its {self.step.name} step needs {threads} threads and {shared} B of shared memory")
        registers = min(int(constants.get("REGISTERS", 128)), registers_each(REGISTER_FILE, threads))
        constants |= self.step.shapes() | {"THREADS": threads, "SHARED_BYTES": shared, "REGISTERS": registers}
        kernel = Kernel(f"{file}.cu", name, self.step.struct.__name__, tuple(sorted(constants.items())))
        x, y, z = (*grid, 1, 1)[:3]
        return Launch(kernel, (x, y, z), threads, shared)
