"""The cards that tests stand in for, and the choice between the CPU, the emulator and a real GPU."""

import functools

import pytest

from strata.kernels.devices import cuda as driver
from strata.kernels.launch.base import Card
from support import emulator

CARDS = {
    75: Card("RTX 2080 Ti", 75, 68, 1024, 64 << 10, 0),
    86: Card("RTX 3090", 86, 82, 1536, 99 << 10, 0),
    89: Card("RTX 4090", 89, 128, 1536, 99 << 10, 0),
    90: Card("H100", 90, 132, 2048, 227 << 10, 0),
    120: Card("RTX 5090", 120, 170, 1536, 99 << 10, 0),
}


@functools.cache
def has_gpu():
    try:
        driver.Device().close()
    except driver.CudaError:
        return False
    return True


def use(kind, monkeypatch):
    """Returns the value of the `device` setting."""
    if kind == "gpu" and not has_gpu():
        pytest.skip("no GPU")
    if kind == "emulator":
        monkeypatch.setattr(driver, "Device", emulator.Device)
    return "cpu" if kind == "cpu" else "cuda"
