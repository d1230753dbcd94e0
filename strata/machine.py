"""How much RAM Linux lets this process use, inside its cgroups."""

import re
from collections.abc import Iterator
from pathlib import Path


def read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _field(text: str, name: str) -> int:
    found = re.search(rf"^{name}:?\s+(\d+)", text, re.MULTILINE)
    return int(found[1]) if found else 0


def cgroups(root: Path) -> Iterator[Path]:
    """This process's cgroup (v2) and those above it, each of which may set a limit."""
    own = Path(next((line[4:] for line in read(root / "proc/self/cgroup").splitlines() if line.startswith("0::/")), ""))
    return (root / "sys/fs/cgroup" / folder for folder in (own, *own.parents))


def available_ram_bytes(root: Path = Path("/")) -> int:
    """RAM that can hold a model. The file cache counts as free, and so do files in /dev/shm, which may be the model."""
    info = read(root / "proc/meminfo")
    room = [1024 * (_field(info, "MemAvailable") + _field(info, "Shmem"))]
    for group in cgroups(root):
        if (limit := read(group / "memory.max")).isdigit():
            used = int(read(group / "memory.current")) - _field(read(group / "memory.stat"), "file")
            room.append(int(limit) - used)
    return min(room)
