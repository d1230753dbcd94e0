"""What the modules of all systems share: the records that they return, and the size of a page."""

import mmap
from pathlib import Path

import attrs

from strata.kernels.sizes import round_up

PAGE_BYTES = mmap.PAGESIZE


def whole_pages(span: range) -> range:
    """Returns the bytes of all the pages that hold any of these bytes."""
    return range(span.start - span.start % PAGE_BYTES, round_up(span.stop, PAGE_BYTES))


@attrs.frozen
class Cpu:
    """One logical CPU, as the system describes it."""

    number: int
    core: str  # the same for all hardware threads of one physical core
    node: str | None  # the NUMA node, if the system names one
    capacity: int  # its speed, relative to the other CPUs
    is_efficiency_core: bool  # whether the system says so; otherwise only the capacity can tell


@attrs.frozen
class Processors:
    """The CPUs that this process may use."""

    cpus: list[Cpu]  # by ascending number
    quota: float  # how many CPUs' worth of time it may use, which is infinite unless a container limits it


@attrs.frozen
class RocmLayout:
    """Where a system keeps ROCm's libraries, and the patterns of their names."""

    subfolder: str  # of an installation
    usual_folders: tuple[Path, ...]
    runtime: str
    compiler: str
    companions: tuple[str, ...]  # The compiler loads these by name alone, and finds them only if they are loaded.
    advice: str  # how to get them
