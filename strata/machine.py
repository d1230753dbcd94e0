"""What Linux lets this process use: cores and RAM, inside its affinity mask and its cgroups."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _field(text: str, name: str) -> int:
    found = re.search(rf"^{name}:?\s+(\d+)", text, re.MULTILINE)
    return int(found[1]) if found else 0


def _cgroups(root: Path) -> Iterator[Path]:
    """This process's cgroup (v2) and those above it, each of which may set a limit."""
    own = Path(
        next((line[4:] for line in _read(root / "proc/self/cgroup").splitlines() if line.startswith("0::/")), "")
    )
    return (root / "sys/fs/cgroup" / folder for folder in (own, *own.parents))


def available_ram_bytes(root: Path = Path("/")) -> int:
    """RAM that can hold a model. The file cache counts as free, and so do files in /dev/shm, which may be the model."""
    info = _read(root / "proc/meminfo")
    room = [1024 * (_field(info, "MemAvailable") + _field(info, "Shmem"))]
    for group in _cgroups(root):
        if (limit := _read(group / "memory.max")).isdigit():
            used = int(_read(group / "memory.current")) - _field(_read(group / "memory.stat"), "file")
            room.append(int(limit) - used)
    return min(room)


def pool_cpus(workers: int | None, beside_gpu: bool, root: Path = Path("/")) -> list[int]:
    """The CPUs for the pool's threads: one for each physical core, less one for Python beside a GPU."""
    allowed = sorted(os.sched_getaffinity(0))
    cores: dict[str, int] = {}
    for cpu in allowed:
        cores.setdefault(
            _read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or str(cpu), cpu
        )
    count = len(cores)
    for group in _cgroups(root):
        quota, _, period = _read(group / "cpu.max").partition(" ")
        if quota.isdigit():
            count = min(count, math.ceil(int(quota) / int(period)))
    # CPU 0 takes most interrupts, so it is the one to leave out.
    order = [*reversed(cores.values()), *(cpu for cpu in reversed(allowed) if cpu not in cores.values())]
    return order[: workers or max(count - beside_gpu, 1)]
