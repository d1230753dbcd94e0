"""How much RAM Linux and the cgroups leave to this process."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import attrs

from strata.kernels.system.linux.procfs import ROOT, cgroups, read_entry

_KIB = 1024


def available_ram_bytes(model_sizes: Mapping[Path, int], root: Path = ROOT) -> int:
    """Returns the room under the tightest of the machine's and the cgroups' bounds. The file cache counts as free.

    Files on a tmpfs cannot be dropped from RAM, so they do not count as free. The model's own files are the exception,
    because they are in the very RAM that the model would be read into. `model_sizes` gives their bytes by real path.
    """
    resident_bytes = sum(size for path, size in model_sizes.items() if _is_in_ram(path, root))
    rooms = (bound.free_bytes + min(resident_bytes, bound.shared_bytes) for bound in _memory_bounds(root))
    return max(min(rooms), 0)


def _number(text: str, name: str) -> int:
    """Returns the number on the line of `text` that begins with `name`, or 0 if there is no such line."""
    found = re.search(rf"^{name}:?\s+(\d+)", text, re.MULTILINE)
    return int(found[1]) if found else 0


@attrs.frozen
class _MemoryBound:
    """One bound on this process's RAM: the machine's own size, or the limit of a cgroup."""

    free_bytes: int  # unused, or file cache that the kernel can drop
    shared_bytes: int  # what tmpfs files and shared memory take of it, which the kernel cannot drop


@attrs.frozen
class _CgroupMemoryNames:
    """What one version of cgroups calls its memory figures."""

    limit_files: tuple[str, ...]
    usage_file: str
    cache_key: str  # in memory.stat; this figure includes the shared memory
    shared_key: str


_CGROUP_VERSIONS = (
    # Past memory.high nothing is killed, but the kernel reclaims and throttles, which is as bad for a model.
    _CgroupMemoryNames(
        limit_files=("memory.max", "memory.high"), usage_file="memory.current", cache_key="file", shared_key="shmem"
    ),
    _CgroupMemoryNames(
        limit_files=("memory.limit_in_bytes",),
        usage_file="memory.usage_in_bytes",
        cache_key="total_cache",
        shared_key="total_shmem",
    ),
)


def _memory_bounds(root: Path) -> Iterator[_MemoryBound]:
    """Yields the machine's bound, and then one for each cgroup that limits this process's memory."""
    info = read_entry(root / "proc/meminfo")
    yield _MemoryBound(free_bytes=_KIB * _number(info, "MemAvailable"), shared_bytes=_KIB * _number(info, "Shmem"))
    for group in cgroups(root, "memory"):
        for names in _CGROUP_VERSIONS:
            limits = [int(text) for name in names.limit_files if (text := read_entry(group / name)).isdigit()]
            if not limits:
                continue
            statistics = read_entry(group / "memory.stat")
            shared_bytes = _number(statistics, names.shared_key)
            droppable_bytes = _number(statistics, names.cache_key) - shared_bytes
            used_bytes = int(read_entry(group / names.usage_file) or 0)
            yield _MemoryBound(free_bytes=min(limits) - used_bytes + droppable_bytes, shared_bytes=shared_bytes)


def _is_in_ram(path: Path, root: Path) -> bool:
    """Returns whether `path`, which is absolute and has no symbolic links, lies on a tmpfs such as /dev/shm."""
    kinds = {}  # by mount point; a later mount hides an earlier one
    for point, kind in re.findall(r"^\S* (\S+) (\S+)", read_entry(root / "proc/self/mounts"), re.MULTILINE):
        unescaped = re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), point)
        kinds[Path(unescaped)] = kind
    return next((kinds[place] for place in (path, *path.parents) if place in kinds), None) == "tmpfs"


def available_commit_bytes() -> float:
    """Returns how much more this process can allocate. Linux by default sets no limit, and counts pages when used."""
    return math.inf
