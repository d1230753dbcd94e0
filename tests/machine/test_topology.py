"""What is read of the machine: its CPUs and its RAM."""

import os
import tomllib

import pytest

from strata.kernels.sizes import GIB
from strata.machine import ram as machine
from strata.machine.topology import pool_cpus
from support.expected import DATA

RECORDED = tomllib.loads((DATA / "machines.toml").read_text())


def tree(root, files):
    for name, value in files.items():
        for n, text in enumerate(value.split() if "{}" in name else [value]):
            path = root / name.format(n)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")
    return root


def test_ram_is_the_tightest_limit_with_the_file_cache_as_free(tmp_path):
    own = {"memory.max": 32 * GIB, "memory.current": 30 * GIB, "memory.stat": f"anon 1\nfile {28 * GIB}\nfile_dirty 5"}
    files = {
        "proc/meminfo": f"MemAvailable:  {100 << 20} kB",
        "proc/self/cgroup": "0::/a/b",
        "sys/fs/cgroup/a/memory.max": "max",
    }
    assert machine.available_ram_bytes(tree(tmp_path, files)) == 100 * GIB
    assert (
        machine.available_ram_bytes(tree(tmp_path, {f"sys/fs/cgroup/a/b/{k}": v for k, v in own.items()})) == 30 * GIB
    )
    parent = {"sys/fs/cgroup/a/memory.max": 8 * GIB, "sys/fs/cgroup/a/memory.current": GIB}
    assert machine.available_ram_bytes(tree(tmp_path, parent)) == 7 * GIB


def test_ram_under_cgroup_v1(tmp_path):
    assert machine.available_ram_bytes(tree(tmp_path, RECORDED["vm"])) == 1024 * (22670268 + 1428260)
    limit = {"sys/fs/cgroup/memory/a/memory.limit_in_bytes": 8 * GIB}
    assert machine.available_ram_bytes(tree(tmp_path, limit)) == 8 * GIB - (4256174080 - 3923910656)


def siblings(*groups):
    return {
        f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": ",".join(map(str, g)) for g in groups for n in g
    }


# These are not recordings: they are written out from specifications. The laptop is a Core Ultra 9 275HX, 8P + 16E with
# no SMT. Under WSL2, lscpu shows it as 24 equal cores on one node.
LAPTOP_IN_WSL = siblings(*([n] for n in range(24)))
LAPTOP = LAPTOP_IN_WSL | {"sys/devices/cpu_atom/cpus": "8-23"}
DESKTOP = siblings(*([n, n + 1] for n in range(0, 16, 2)), *([n] for n in range(16, 24))) | {
    "sys/devices/cpu_atom/cpus": "16-23"
}
BY_CAPACITY = {f"sys/devices/system/cpu/cpu{n}/cpu_capacity": 1024 if n < 4 else 600 for n in range(12)}
QUOTA_V1 = RECORDED["vm"] | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": 350000}
QUOTA_V2 = {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "350000 100000"}


@pytest.mark.parametrize(
    "files, allowed, workers, affinity, expected",
    [
        (LAPTOP, range(24), None, "auto", [*range(7, 1, -1), *range(8, 24, 2)]),
        (LAPTOP, range(24), None, "p-cores", [*range(7, 0, -1)]),
        (LAPTOP, range(24), None, "all", [*range(7, 1, -1), *range(8, 24)]),
        (LAPTOP, range(10, 14), None, "p-cores", [11, 12, 13]),
        (DESKTOP, range(24), None, "auto", [*range(14, 2, -2), 16, 18, 20, 22]),
        (DESKTOP, range(6), 5, "auto", [4, 2, 0, 1, 3]),
        (BY_CAPACITY, range(2, 6), None, "auto", [3, 4]),
        (LAPTOP_IN_WSL, range(24), None, "auto", [*range(23, 1, -1)]),
        (RECORDED["vm"], range(2), None, "auto", [1]),
        (RECORDED["two_sockets"], range(32), None, "auto", [*range(7, 0, -1)]),
        (RECORDED["two_sockets"], range(32), None, "all", [*range(15, 1, -1)]),
        (RECORDED["two_sockets"], range(5, 16), None, "auto", [*range(15, 8, -1)]),
        (RECORDED["four_sockets"], range(40), None, "auto", [*range(36, 4, -4)]),
        (RECORDED["arm"], range(8), None, "auto", [7, 6, 5, 4, 0, 2]),
        (RECORDED["arm"], range(8), None, "p-cores", [7, 6, 5, 4]),
        (RECORDED["arm_server"], range(28, 40), None, "auto", [*range(39, 32, -1)]),
        (RECORDED["arrow_lake"], range(20), None, "auto", [*range(7, 1, -1), *range(8, 20, 2)]),
        (QUOTA_V1, range(2, 10), None, "auto", [9, 8]),
        (QUOTA_V2 | RECORDED["two_sockets"], range(32), None, "all", [15, 14]),
        ({}, [0], None, "auto", [0]),
    ],
    ids=range(20),
)
def test_the_pools_cpus(tmp_path, monkeypatch, files, allowed, workers, affinity, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed))
    assert pool_cpus(workers, affinity, True, tree(tmp_path, files)).cpus == expected
