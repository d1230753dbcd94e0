"""The desktop set-up, which cuts a server's hardware down to what a gaming PC has.

    python -m strata.benchmarks.desktop MODULE [ARGUMENT ...]

runs a module, such as `strata serve ...`, with the CPU held to AVX2 and the GPU to a GeForce's shared memory. Those two
limits have no setting, so they are put in place inside the engine's process. `strata.benchmarks.compare --desktop` adds
the rest from outside: the cores, the variables, and the load on PCIe of `pcie_load`.
"""

import runpy
import sys
from typing import Any

import attrs

from strata.kernels.devices import cuda, pool
from strata.machine.topology import pool_cpus

CORES = 8
VARIABLES = {"STRATA_DEPENDENT_LAUNCH": "0"}  # Cards before sm_90 lack programmatic dependent launch.
SHARED_BYTES = 99 << 10  # The most that a thread block can have on an RTX 30, 40 or 50.
_INSTRUCTION_SETS = ("avx2", "portable")


def choose_cpus() -> list[int]:
    """Returns one CPU of each of eight physical cores, or as many CPUs as a smaller machine has."""
    return sorted(pool_cpus(CORES, "auto", beside_gpu=False).cpus)


def limit_instruction_sets() -> None:
    """Holds this process to AVX2. Call it before importing the engine, which may import the function by name."""
    instruction_sets = [name for name in pool.instruction_sets() if name in _INSTRUCTION_SETS]
    pool.instruction_sets = instruction_sets.copy


def limit_shared_memory(device_type: type[Any]) -> None:
    """Makes every device of this type report no more shared memory than a GeForce has."""
    open_device = device_type.__init__

    def open_limited_device(self: Any, *arguments: Any, **keywords: Any) -> None:
        open_device(self, *arguments, **keywords)
        self.card = attrs.evolve(self.card, shared_bytes=min(self.card.shared_bytes, SHARED_BYTES))

    device_type.__init__ = open_limited_device


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    limit_instruction_sets()
    limit_shared_memory(cuda.CudaDevice)
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
