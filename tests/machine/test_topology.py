"""What is read of the machine: its CPUs and its RAM."""

import tomllib
from pathlib import Path

import pytest

from strata.kernels.sizes import GIB
from strata.machine.topology import pool_cpus
from support.expected import DATA
from support.processes import IS_WINDOWS

if IS_WINDOWS:
    pytest.skip("it reads Linux's files", allow_module_level=True)

from strata.kernels.system.linux import cpus, ram

RECORDED = tomllib.loads((DATA / "machines.toml").read_text())


def tree(root, files):
    """Writes the files under `root`. A name with {} stands for one file for each word of its value, numbered from 0."""
    for name, value in files.items():
        for n, text in enumerate(value.split() if "{}" in name else [value]):
            path = root / name.format(n)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")
    return root


def cgroup(name, files):
    return {f"sys/fs/cgroup/{name}/{file}": text for file, text in files.items()}


def available(root, files, model_sizes=None):
    return ram.available_ram_bytes(model_sizes or {}, tree(root, files))


HOST = {"proc/meminfo": f"MemAvailable:  {100 * GIB // 1024} kB", "proc/self/cgroup": "0::/a/b"}
MOUNTS = {
    "proc/self/mounts": "/dev/sda1 / ext4 rw 0 0\ntmpfs /dev/shm tmpfs rw 0 0\n"
    "tmpfs /mnt/ram\\040disk tmpfs rw 0 0\n/dev/sdb1 /dev/shm/drive ext4 rw 0 0"
}


def test_ram_is_the_tightest_limit_with_the_file_cache_as_free(tmp_path):
    assert available(tmp_path, HOST | cgroup("a", {"memory.max": "max"})) == 100 * GIB
    own = {"memory.max": 32 * GIB, "memory.current": 30 * GIB, "memory.stat": f"anon 1\nfile {28 * GIB}\nfile_dirty 5"}
    assert available(tmp_path, cgroup("a/b", own)) == 30 * GIB
    assert available(tmp_path, cgroup("a", {"memory.max": 8 * GIB, "memory.current": GIB})) == 7 * GIB


@pytest.mark.parametrize("most", ["max", 32 * GIB])
def test_memory_high_is_a_limit_too(tmp_path, most):
    own = {"memory.max": most, "memory.high": 16 * GIB, "memory.current": GIB}
    assert available(tmp_path, HOST | cgroup("a/b", own)) == 15 * GIB


@pytest.mark.parametrize(
    "folder, model_gib", [("/home", 0), ("/dev/shm/drive", 0), ("/dev/shm/models", 12), ("/mnt/ram disk", 12)]
)
def test_of_shared_memory_only_the_models_own_files_count_as_free(tmp_path, folder, model_gib):
    sizes = {Path(folder, "1.gguf"): 10 * GIB, Path(folder, "2.gguf"): 2 * GIB}
    info = {"proc/meminfo": f"MemAvailable: {50 * GIB // 1024} kB\nShmem: {20 * GIB // 1024} kB"}
    assert available(tmp_path, HOST | MOUNTS | info, sizes) == (50 + model_gib) * GIB
    own = {"memory.max": 32 * GIB, "memory.current": 25 * GIB, "memory.stat": f"file {24 * GIB}\nshmem {20 * GIB}"}
    assert available(tmp_path, cgroup("a/b", own), sizes) == (11 + model_gib) * GIB


def test_ram_under_cgroup_v1(tmp_path):
    assert available(tmp_path, RECORDED["vm"]) == 1024 * 22670268
    limit = cgroup("memory/a", {"memory.limit_in_bytes": 8 * GIB})
    assert available(tmp_path, limit) == 8 * GIB - (4256174080 - 3923910656)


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
def test_the_pools_cpus(tmp_path, files, allowed, workers, affinity, expected):
    chosen = pool_cpus(workers, affinity, beside_gpu=True, among=cpus.processors(allowed, tree(tmp_path, files)))
    assert chosen.cpus == expected
