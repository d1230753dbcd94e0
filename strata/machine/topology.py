"""Chooses the CPUs on which the pool's threads run, and thereby those that are left for everything else."""

import math
from collections import Counter

import attrs

from strata.kernels import system
from strata.kernels.system import Cpu, Processors

_MOST_THREADS = 32  # more only contend for the same memory
_FAST_CAPACITY_SHARE = 0.9  # the boost clocks of equal cores differ by less than this
_FEW_CORES = 8  # with no more than these, a second core for Python's clients would cost the pool too much


@attrs.frozen
class PoolCpus:
    """Where the CPU pool runs. The pool has one thread for each of `cpus`."""

    cpus: list[int]
    pinned: bool
    why: str  # how they were chosen, for the log


def _slow_cpus(cpus: list[Cpu]) -> set[Cpu]:
    """Returns the efficiency cores that the vendor names, or else the CPUs whose capacity is clearly the lower one."""
    if named := {cpu for cpu in cpus if cpu.is_efficiency_core}:
        return named
    least = min(cpu.capacity for cpu in cpus)
    most = max(cpu.capacity for cpu in cpus)
    threshold = min(_FAST_CAPACITY_SHARE * most, (least + most) / 2)
    return {cpu for cpu in cpus if cpu.capacity < threshold}


def _one_for_each_core(cpus: list[Cpu]) -> list[Cpu]:
    """Returns the first hardware thread of each physical core."""
    first_threads: dict[str, Cpu] = {}
    for cpu in cpus:
        first_threads.setdefault(cpu.core, cpu)
    return list(first_threads.values())


def _preferred(fast: list[Cpu], efficient: list[Cpu], affinity: str, *, beside_gpu: bool) -> list[Cpu]:
    """Returns the cores that the pool takes unless told a number of threads, the best first."""
    if not fast or affinity == "all":
        extra = efficient
    elif affinity == "p-cores":
        extra = []
    else:
        # Efficiency cores share a cache and a path to memory in fours, so half of them bring most of their gain.
        extra = efficient[::2]

    # Beside a GPU, Python needs a core and its clients another. They get the lowest, as CPU 0 takes most interrupts.
    reserved = 0
    if beside_gpu:
        reserved = 1 if len(fast) + len(extra) <= _FEW_CORES else 2
    if not fast:
        return extra[reserved:]
    return [*reversed(fast[reserved:]), *extra]


def pool_cpus(workers: int | None, affinity: str, *, beside_gpu: bool, among: Processors | None = None) -> PoolCpus:
    """Chooses the pool's CPUs: by default one for each physical core of one NUMA node, the fast cores first.

    `workers` and `affinity` are the settings --pool-workers and --pool-affinity. The choice is made `among` CPUs
    that default to those that this process may use.
    """
    processors = among or system.processors()
    cpus = processors.cpus
    slow = _slow_cpus(cpus)
    cores = _one_for_each_core(cpus)
    ((home_node, _),) = Counter(cpu.node for cpu in cores).most_common(1)
    local = [cpu for cpu in cores if affinity == "all" or cpu.node == home_node]
    fast = [cpu for cpu in local if cpu not in slow]
    efficient = [cpu for cpu in local if cpu in slow]
    preferred = _preferred(fast, efficient, affinity, beside_gpu=beside_gpu)

    quota = processors.quota
    pool_quota = quota - 1 if beside_gpu else quota  # Python's thread needs its part
    count = workers or max(1, int(min(len(preferred), pool_quota, _MOST_THREADS)))
    # Further threads get whole cores before second hardware threads, and fast cores before slow ones.
    others = sorted(set(cpus) - set(preferred), key=lambda cpu: (cpu not in cores, cpu in slow, cpu.number))
    chosen = [*preferred, *others][:count]

    reasons = [f"{len(fast)} fast and {len(efficient)} efficiency cores of {len(cpus)} allowed CPUs"]
    if len(local) < len(cores):
        reasons.append(f"on {home_node}")
    if math.isfinite(quota):
        reasons.append(f"a quota of {quota:g}")
    if workers:
        reasons.append("--pool-workers")
    return PoolCpus(cpus=[cpu.number for cpu in chosen], pinned=affinity != "none", why=", ".join(reasons))


def cpus_beside(pool: PoolCpus) -> set[int]:
    """Returns the CPUs for Strata's other threads, one of which, woken beside a spinning thread, would stall both.

    These are all allowed CPUs if the pool is not pinned, or if it leaves none.
    """
    allowed = system.allowed_cpus()
    if not pool.pinned:
        return allowed
    return allowed - set(pool.cpus) or allowed
