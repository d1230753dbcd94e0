"""How cards are listed and opened, against a stand-in for the libraries of NVIDIA and of WSL2."""

import ctypes.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

OPENING = """
from strata.kernels.devices.cuda import CudaDevice

device = CudaDevice()
budget = device.budget()
print(device.card.has_watchdog, budget and [size >> 30 for size in budget], device.driver_version()[-13:])
device.close()
"""
LISTING = """
from strata.kernels.devices.cuda_cards import list_cuda_cards

devices = []
for listed in list_cuda_cards():
    print(listed.card.number, listed.card.free_bytes >> 30, listed.uuid[:6])
    devices.append(listed.open())
devices[1].wait_for_event(devices[0].record_event())
"""


@pytest.mark.parametrize(
    "variables, expected",
    [({"FAKE_WDDM": "1"}, "True [9, 31] for CUDA 13.1\n"), ({}, "False None for CUDA 13.1\n")],
    ids=["WSL2", "Linux"],
)
@pytest.mark.slow
def test_a_card_has_budgets_and_a_watchdog_under_wddm(tmp_path, variables, expected):
    assert run_with_fake(tmp_path, OPENING, "libdxcore.so", variables) == expected


@pytest.mark.parametrize("library, numbers", [("libnvidia-ml.so.1", (2, 1)), ("libother.so", (1, 0))])
@pytest.mark.slow
def test_cards_have_the_numbers_of_nvidia_smi_or_else_their_order_on_the_bus(tmp_path, library, numbers):
    if library == "libother.so" and ctypes.util.find_library("nvidia-ml"):
        pytest.skip("this machine has the real management library")
    assert run_with_fake(tmp_path, LISTING, library, {}) == "{} 24 00a000\n{} 12 00a100\n".format(*numbers)


def run_with_fake(folder, program, second_library, variables):
    """Returns what a program prints if the stand-in is the driver's library, and one more."""
    source = Path(__file__).parents[1] / "support/fake_driver.c"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", folder / "libcuda.so.1"], check=True)
    shutil.copy(folder / "libcuda.so.1", folder / second_library)
    environment = {**os.environ, "LD_LIBRARY_PATH": str(folder), **variables}
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert result.stderr == ""
    return result.stdout
