"""How Linux measures a process, and limits a helper process."""

import contextlib
import os
import resource
import signal
from collections.abc import Collection, Iterator, Mapping

from strata.kernels.system.linux.cpus import pin_thread
from strata.kernels.system.linux.procfs import ROOT, read_entry

_HELPER_NICENESS = 5  # enough to lose against the decode loop, and little enough to make progress on a busy machine

# These options of `subprocess.Popen` give a child a session of its own, where the terminal's Ctrl-C does not reach it.
DETACHED_PROCESS_OPTIONS: Mapping[str, int] = {"start_new_session": True}


def become_helper(cpus: Collection[int]) -> None:
    """Makes this process run on `cpus` at a low priority, leave no core dump, and end when its output is closed."""
    pin_thread(cpus)
    os.nice(_HELPER_NICENESS)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)


def process_ram_bytes() -> int:
    """Returns this process's resident set, which includes the pages of mapped files that it has touched."""
    return int(read_entry(ROOT / "proc/self/statm").split()[1]) * resource.getpagesize()


def limit_memory_growth(extra_bytes: int) -> None:
    """Makes allocations fail once this process has mapped `extra_bytes` more. A hard limit in force is left alone."""
    mapped_pages = int(read_entry(ROOT / "proc/self/statm").split()[0])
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
