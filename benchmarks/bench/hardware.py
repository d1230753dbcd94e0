"""Names the machine that a benchmark runs on, for the head of its report."""

import platform
import shutil
import subprocess

from strata.kernels import system


def _gpu_names() -> list[str]:
    """Asks nvidia-smi, since opening the GPU here would take VRAM from the server that is measured."""
    if not shutil.which("nvidia-smi"):
        return []
    query = subprocess.run(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"], capture_output=True, text=True)
    return query.stdout.splitlines() if query.returncode == 0 else []


def describe_machine() -> str:
    """Returns one line with the GPUs, the CPU, and how many CPUs this process may use."""
    return ", ".join([*_gpu_names(), system.cpu_name() or platform.machine(), f"{len(system.allowed_cpus())} CPUs"])
