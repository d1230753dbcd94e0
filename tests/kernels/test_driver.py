"""How a card is opened, against a stand-in for the libraries of NVIDIA and of WSL2."""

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


@pytest.mark.parametrize(
    "variables, expected",
    [({"FAKE_WDDM": "1"}, "True [9, 31] for CUDA 13.1\n"), ({}, "False None for CUDA 13.1\n")],
    ids=["WSL2", "Linux"],
)
@pytest.mark.slow
def test_a_card_has_budgets_and_a_watchdog_under_wddm(tmp_path, variables, expected):
    source = Path(__file__).parents[1] / "support/fake_driver.c"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", tmp_path / "libcuda.so.1"], check=True)
    shutil.copy(tmp_path / "libcuda.so.1", tmp_path / "libdxcore.so")
    environment = {**os.environ, "LD_LIBRARY_PATH": str(tmp_path), **variables}
    result = subprocess.run([sys.executable, "-c", OPENING], env=environment, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == (expected, "")
