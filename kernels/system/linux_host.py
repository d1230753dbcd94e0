"""What Linux tells about the host's CPUs and memory, and how it pins threads and limits a process.

The functions that read /proc and /sys take a `root`, under which a test can lay out the files of another machine.
"""

import contextlib
import math
import os
import re
import resource
import signal
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import attrs

ROOT = Path("/")
_KIB = 1024
_HELPER_NICENESS = 5  # enough to lose against the decode loop, and little enough to make progress on a busy machine


def _read(path: Path) -> str:
    """Returns the text of a file in /proc or /sys, or an empty text if this kernel does not have the file."""
    try:
        return path.read_text(errors="replace").strip("\n\0")  # some kernels end their CPU lists with a null
    except OSError:
        return ""


def _number(text: str, name: str) -> int:
    """Returns the number on the line of `text` that begins with `name`, or 0 if there is no such line."""
    found = re.search(rf"^{name}:?\s+(\d+)", text, re.MULTILINE)
    return int(found[1]) if found else 0


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yields the folders of this process's cgroups and of all their ancestors, since each may set a limit."""
    for controllers, own in re.findall(r"^\d+:(.*?):/(.*)", _read(root / "proc/self/cgroup"), re.MULTILINE):
        if not controllers:  # v2 has one hierarchy for all controllers
            mount = root / "sys/fs/cgroup"
        elif controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / controller
        else:
            continue
        for folder in (own, *Path(own).parents):
            yield mount / folder


# CPUs


@attrs.frozen
class Cpu:
    """One logical CPU, as the system describes it."""

    number: int
    core: str  # the same for all hardware threads of one physical core
    node: str | None  # the NUMA node, if the system names one
    capacity: int  # its speed, relative to the other CPUs
    is_efficiency_core: bool  # whether the vendor's driver says so, as only Intel's does


def _cpu_list(text: str) -> set[int]:
    """Parses a list of CPUs in Linux's form, such as 0-3,8."""
    cpus: set[int] = set()
    for part in filter(None, text.split(",")):
        first, _, last = part.partition("-")
        cpus.update(range(int(first), int(last or first) + 1))
    return cpus


def allowed_cpus() -> set[int]:
    """Returns the CPUs that this process may use. The main thread is asked, since any other may have been pinned."""
    return os.sched_getaffinity(os.getpid())


def describe_cpus(numbers: Collection[int], root: Path = ROOT) -> list[Cpu]:
    """Returns the descriptions of the CPUs with these numbers, in ascending order."""
    system = root / "sys/devices/system"
    atoms = _cpu_list(_read(root / "sys/devices/cpu_atom/cpus"))
    nodes = {cpu: folder.name for folder in system.glob("node/node*") for cpu in _cpu_list(_read(folder / "cpulist"))}
    return [
        Cpu(
            number=number,
            core=_read(system / f"cpu/cpu{number}/topology/thread_siblings_list") or str(number),
            node=nodes.get(number),
            capacity=int(_read(system / f"cpu/cpu{number}/cpu_capacity") or 1),
            is_efficiency_core=number in atoms,
        )
        for number in sorted(numbers)
    ]


def cpu_quota(root: Path = ROOT) -> float:
    """Returns how many CPUs' worth of time the cgroups allow this process, or infinity if they set no quota."""
    quota = math.inf
    for group in _cgroups(root, "cpu"):
        # v2 has the allowed time and the period in one file, and v1 has a file for each.
        words = _read(group / "cpu.max").split()
        allowed_us, period_us = words or [_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")]
        if allowed_us.isdigit():
            quota = min(quota, int(allowed_us) / int(period_us))
    return quota


@contextlib.contextmanager
def thread_pinned_to(cpus: Collection[int]) -> Iterator[None]:
    """Keeps the calling thread on `cpus` during the block. Threads that it starts meanwhile inherit that."""
    before = os.sched_getaffinity(0)
    _pin_thread(cpus)
    try:
        yield
    finally:
        _pin_thread(before)


def _pin_thread(cpus: Collection[int]) -> None:
    with contextlib.suppress(OSError):  # the CPUs may have been taken from this process, and pinning only buys speed
        os.sched_setaffinity(0, cpus)


# Memory


@attrs.frozen
class MemoryBound:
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


def memory_bounds(root: Path = ROOT) -> Iterator[MemoryBound]:
    """Yields the machine's bound, and then one for each cgroup that limits this process's memory."""
    info = _read(root / "proc/meminfo")
    yield MemoryBound(free_bytes=_KIB * _number(info, "MemAvailable"), shared_bytes=_KIB * _number(info, "Shmem"))
    for group in _cgroups(root, "memory"):
        for names in _CGROUP_VERSIONS:
            limits = [int(text) for name in names.limit_files if (text := _read(group / name)).isdigit()]
            if not limits:
                continue
            statistics = _read(group / "memory.stat")
            shared_bytes = _number(statistics, names.shared_key)
            droppable_bytes = _number(statistics, names.cache_key) - shared_bytes
            used_bytes = int(_read(group / names.usage_file) or 0)
            yield MemoryBound(free_bytes=min(limits) - used_bytes + droppable_bytes, shared_bytes=shared_bytes)


def is_in_ram(path: Path, root: Path = ROOT) -> bool:
    """Returns whether `path`, which is absolute and has no symbolic links, lies on a tmpfs such as /dev/shm."""
    kinds = {}  # by mount point; a later mount hides an earlier one
    for point, kind in re.findall(r"^\S* (\S+) (\S+)", _read(root / "proc/self/mounts"), re.MULTILINE):
        unescaped = re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), point)
        kinds[Path(unescaped)] = kind
    return next((kinds[place] for place in (path, *path.parents) if place in kinds), None) == "tmpfs"


# The limits of a helper process

# These options of `subprocess.Popen` give a child a session of its own, where the terminal's Ctrl-C does not reach it.
DETACHED_PROCESS_OPTIONS: Mapping[str, bool] = {"start_new_session": True}


def become_helper(cpus: Collection[int]) -> None:
    """Makes this process run on `cpus` at a low priority, leave no core dump, and end when its output is closed."""
    _pin_thread(cpus)
    os.nice(_HELPER_NICENESS)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)


def limit_memory_growth(extra_bytes: int) -> None:
    """Makes allocations fail once this process has mapped `extra_bytes` more. A hard limit in force is left alone."""
    mapped_pages = int(_read(ROOT / "proc/self/statm").split()[0])
    _, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
    if hard_limit == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_AS, (mapped_pages * resource.getpagesize() + extra_bytes, hard_limit))


def end_after_cpu_time(seconds: float) -> None:
    """Ends this process once it has used `seconds` more of CPU time, even in native code. A later call starts anew."""
    signal.setitimer(signal.ITIMER_PROF, seconds)


@contextlib.contextmanager
def cpu_time_not_counted() -> Iterator[None]:
    """Stops the clock of `end_after_cpu_time` during the block."""
    remaining_s, _ = signal.setitimer(signal.ITIMER_PROF, 0)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, remaining_s)


def ended_at_a_limit(exit_status: int) -> bool:
    """Returns whether a child ended by `end_after_cpu_time`, or aborted as native code does when it has no memory."""
    return exit_status in (-signal.SIGPROF, -signal.SIGABRT)
