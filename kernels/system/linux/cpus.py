"""What Linux tells about the host's CPUs, and how it pins threads."""

import contextlib
import math
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from strata.kernels.system.base import Cpu, Processors
from strata.kernels.system.linux.procfs import ROOT, cgroups, read_entry


def cpu_name() -> str | None:
    """Returns the first processor's model name, or None if the system does not state one."""
    found = re.search(r"model name\s*: (.*)", read_entry(ROOT / "proc/cpuinfo"))
    return found[1] if found else None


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


def processors(allowed: Collection[int] | None = None, root: Path = ROOT) -> Processors:
    """Describes the CPUs that this process may use, or else those in `allowed`."""
    return Processors(cpus=_describe_cpus(allowed or allowed_cpus(), root), quota=_cpu_quota(root))


def _describe_cpus(numbers: Collection[int], root: Path) -> list[Cpu]:
    """Returns the descriptions of the CPUs with these numbers, in ascending order."""
    system = root / "sys/devices/system"
    atoms = _cpu_list(read_entry(root / "sys/devices/cpu_atom/cpus"))
    nodes = {
        cpu: folder.name for folder in system.glob("node/node*") for cpu in _cpu_list(read_entry(folder / "cpulist"))
    }
    return [
        Cpu(
            number=number,
            core=read_entry(system / f"cpu/cpu{number}/topology/thread_siblings_list") or str(number),
            node=nodes.get(number),
            capacity=int(read_entry(system / f"cpu/cpu{number}/cpu_capacity") or 1),
            is_efficiency_core=number in atoms,  # only Intel's driver says so
        )
        for number in sorted(numbers)
    ]


def _cpu_quota(root: Path) -> float:
    """Returns how many CPUs' worth of time the cgroups allow this process, or infinity if they set no quota."""
    quota = math.inf
    for group in cgroups(root, "cpu"):
        # v2 has the allowed time and the period in one file, and v1 has a file for each.
        words = read_entry(group / "cpu.max").split()
        allowed_us, period_us = words or [
            read_entry(group / "cpu.cfs_quota_us"),
            read_entry(group / "cpu.cfs_period_us"),
        ]
        if allowed_us.isdigit():
            quota = min(quota, int(allowed_us) / int(period_us))
    return quota


@contextlib.contextmanager
def thread_pinned_to(cpus: Collection[int]) -> Iterator[None]:
    """Keeps the calling thread on `cpus` during the block. Threads that it starts meanwhile inherit that."""
    before = os.sched_getaffinity(0)
    pin_thread(cpus)
    try:
        yield
    finally:
        pin_thread(before)


def pin_thread(cpus: Collection[int]) -> None:
    """Keeps the calling thread on `cpus` from now on."""
    with contextlib.suppress(OSError):  # the CPUs may have been taken from this process, and pinning only buys speed
        os.sched_setaffinity(0, cpus)


@contextlib.contextmanager
def at_full_speed() -> Iterator[None]:
    """Does nothing, since Linux does not slow a process down for being in the background."""
    yield
