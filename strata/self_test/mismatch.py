"""How the self-test says which kernel has given a wrong result."""

import math
from collections.abc import Iterable, Sequence

from strata.kernels.devices.base import Kernel
from strata.kernels.steps import Matrix, Step


class MismatchError(Exception):
    """The card has given a wrong result. The message says where, as a clause."""


def blame(suspects: Iterable[Kernel], where: str, what: str) -> MismatchError:
    """Returns the error for a wrong result that one of these kernels has caused."""
    *others, last = dict.fromkeys(kernel.name for kernel in suspects)
    names = f"{', '.join(others)} or {last}" if others else last
    return MismatchError(f"the kernel {names} ({where}) {what}")


def describe(steps: Sequence[Step], occasion: str) -> str:
    """Returns what tells these steps from others with kernels of the same names: their labels and weight formats."""
    labels = dict.fromkeys(step.label for step in steps if step.label)
    matrices = [value for step in steps for _, value in step.arguments() if isinstance(value, Matrix)]
    formats = dict.fromkeys(matrix.format.name for matrix in matrices)
    return ", ".join([*labels, *formats, f"in {occasion}"])


def describe_error(error: float) -> str:
    """Takes a relative error, which is infinite for a wrong integer and for a result that is not finite."""
    return f"is {error:.0%} off the CPU's result" if math.isfinite(error) else "differs from the CPU's result"
