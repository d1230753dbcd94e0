"""Names the machine that a benchmark runs on, for the head of its report."""

import os
import platform
import re
import shutil
import subprocess
from pathlib import Path


def _gpu_names() -> list[str]:
    """Asks nvidia-smi, since opening the GPU here would take VRAM from the server that is measured."""
    if not shutil.which("nvidia-smi"):
        return []
    query = subprocess.run(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"], capture_output=True, text=True)
    return query.stdout.splitlines() if query.returncode == 0 else []


def _cpu_name() -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return found[1] if found else platform.machine()


def describe_machine() -> str:
    """Returns one line with the GPUs, the CPU, and how many CPUs this process may use."""
    return ", ".join([*_gpu_names(), _cpu_name(), f"{len(os.sched_getaffinity(0))} CPUs"])
