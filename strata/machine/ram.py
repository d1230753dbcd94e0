"""How much RAM Linux lets this process use, inside its cgroups."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

# The limit, the use and the file cache's part of it, in cgroup v2 and v1.
_MEMORY_NAMES = (
    ("memory.max", "memory.current", "file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache"),
)


def read(path: Path) -> str:
    try:
        return path.read_text().strip("\n\0")  # some kernels end their CPU lists with a null
    except OSError:
        return ""


def _field(text: str, name: str) -> int:
    found = re.search(rf"^{name}:?\s+(\d+)", text, re.MULTILINE)
    return int(found[1]) if found else 0


def cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroups and those above them, each of which may set a limit. Only v1 names its controllers."""
    for names, own in re.findall(r"^\d+:(.*?):/(.*)", read(root / "proc/self/cgroup"), re.MULTILINE):
        if not names or controller in names.split(","):
            mount = root / "sys/fs/cgroup" / (controller if names else "")
            yield from (mount / folder for folder in (own, *Path(own).parents))


def available_ram_bytes(root: Path = Path("/")) -> int:
    """RAM that can hold a model. The file cache counts as free, and so do files in /dev/shm, which may be the model."""
    info = read(root / "proc/meminfo")
    room = [1024 * (_field(info, "MemAvailable") + _field(info, "Shmem"))]
    for group, (most, used, cached) in itertools.product(cgroups(root, "memory"), _MEMORY_NAMES):
        if (limit := read(group / most)).isdigit():
            room.append(int(limit) - int(read(group / used)) + _field(read(group / "memory.stat"), cached))
    return min(room)
