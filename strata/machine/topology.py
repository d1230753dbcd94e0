"""Which CPUs the pool's threads run on."""

import contextlib
import math
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import attrs

from strata.machine.ram import cgroups, read

_MOST_THREADS = 32  # more only contend for the same memory


@attrs.frozen
class PoolCpus:
    cpus: list[int]
    pinned: bool
    why: str


def _cpu_list(text: str) -> set[int]:
    """Linux's form: 0-3,8."""
    ranges = [[int(n) for n in part.split("-")] for part in text.split(",") if part]
    return {cpu for bounds in ranges for cpu in range(bounds[0], bounds[-1] + 1)}


def _slow_cpus(allowed: list[int], root: Path) -> set[int]:
    """Intel's efficiency cores, else those with under 90% of the largest capacity and nearer to the smallest."""
    capacity = {cpu: int(read(root / f"sys/devices/system/cpu/cpu{cpu}/cpu_capacity") or 1) for cpu in allowed}
    atoms = _cpu_list(read(root / "sys/devices/cpu_atom/cpus"))
    least, most = min(capacity.values()), max(capacity.values())
    return atoms or {cpu for cpu in allowed if capacity[cpu] < min(0.9 * most, (least + most) / 2)}


def _quota(root: Path) -> float:
    names = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"  # v2 has both numbers in one file
    limits = (" ".join(read(group / name) for name in names).split() for group in cgroups(root, "cpu"))
    return min((int(limit[0]) / int(limit[1]) for limit in limits if limit and limit[0].isdigit()), default=math.inf)


def pool_cpus(workers: int | None, affinity: str, beside_gpu: bool, root: Path = Path("/")) -> PoolCpus:
    """By default a thread for each physical core of one NUMA node, the fast cores first."""
    allowed, system = sorted(os.sched_getaffinity(0)), root / "sys/devices/system"
    slow, cores = _slow_cpus(allowed, root), dict[str, int]()
    for cpu in allowed:
        cores.setdefault(read(system / f"cpu/cpu{cpu}/topology/thread_siblings_list") or str(cpu), cpu)
    node = {cpu: folder.name for folder in system.glob("node/node*") for cpu in _cpu_list(read(folder / "cpulist"))}
    ((home, _),) = Counter(node.get(cpu) for cpu in cores.values()).most_common(1)
    local = [cpu for cpu in cores.values() if affinity == "all" or node.get(cpu) == home]
    fast, efficient = [cpu for cpu in local if cpu not in slow], [cpu for cpu in local if cpu in slow]

    # Efficiency cores share a cache and a path to memory in fours, so half of them bring most of their gain.
    extra = {"all": efficient, "p-cores": []}.get(affinity, efficient[::2]) if fast else efficient
    # Beside a GPU, Python needs a core and its clients another. CPU 0 takes the most interrupts.
    left = beside_gpu * (2 if len(fast) + len(extra) > 8 else 1)
    chosen = [*reversed(fast[left:]), *extra] if fast else extra[left:]
    count = workers or max(1, int(min(len(chosen), _quota(root) - beside_gpu, _MOST_THREADS)))
    spare = sorted(set(allowed) - set(chosen), key=lambda cpu: (cpu not in cores.values(), cpu in slow, cpu))
    why = f"{len(fast)} fast and {len(efficient)} efficiency cores of {len(allowed)} allowed CPUs"
    why += f", on {home}" * (len(local) < len(cores)) + f", a quota of {_quota(root):g}" * math.isfinite(_quota(root))
    return PoolCpus([*chosen, *spare][:count], affinity != "none", why + ", --pool-workers" * bool(workers))


@contextlib.contextmanager
def beside(pool: PoolCpus) -> Iterator[None]:
    """Keeps this thread off the pool's CPUs. Woken beside a spinning thread, it would stall that and itself."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, (allowed - set(pool.cpus) if pool.pinned else None) or allowed)
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)
