"""How Windows limits a helper process."""

import contextlib
import ctypes
import functools
import signal
import subprocess
from collections.abc import Collection, Iterator, Mapping
from ctypes import c_size_t
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR, LPVOID, UINT

from strata.kernels.system.libraries import load_library
from strata.kernels.system.windows.cpus import pin_thread
from strata.kernels.system.windows.win32 import GetCurrentProcess, checked, declare

AssignProcessToJobObject = declare("kernel32", "AssignProcessToJobObject", BOOL, HANDLE, HANDLE)
CreateJobObjectW = declare("kernel32", "CreateJobObjectW", HANDLE, LPVOID, LPCWSTR)
K32GetProcessMemoryInfo = declare("kernel32", "K32GetProcessMemoryInfo", BOOL, HANDLE, LPVOID, DWORD)
SetErrorMode = declare("kernel32", "SetErrorMode", UINT, UINT)
SetInformationJobObject = declare("kernel32", "SetInformationJobObject", BOOL, HANDLE, DWORD, LPVOID, DWORD)
SetPriorityClass = declare("kernel32", "SetPriorityClass", BOOL, HANDLE, DWORD)

_SEM_NOGPFAULTERRORBOX = 2
_JOB_OBJECT_EXTENDED_LIMIT_INFORMATION = 9
_JOB_OBJECT_LIMIT_PROCESS_MEMORY = 0x100
_STATUS_QUOTA_EXCEEDED = 0xC0000044  # the exit status that cpu_timer.c gives
_STATUS_STACK_BUFFER_OVERRUN = 0xC0000409  # despite its name, the exit status of every abort in C or Rust

# These options of `subprocess.Popen` give a child a process group of its own, for which Windows turns Ctrl-C off.
DETACHED_PROCESS_OPTIONS: Mapping[str, int] = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}


class _MemoryCounters(ctypes.Structure):
    """Mirrors PROCESS_MEMORY_COUNTERS."""

    _fields_ = (
        ("size_bytes", DWORD),
        ("page_faults", DWORD),
        ("peak_working_set_bytes", c_size_t),
        ("working_set_bytes", c_size_t),
        ("pool_quotas", c_size_t * 4),
        ("committed_bytes", c_size_t),
        ("peak_committed_bytes", c_size_t),
    )


class _JobLimits(ctypes.Structure):
    """Mirrors JOBOBJECT_EXTENDED_LIMIT_INFORMATION."""

    _fields_ = (
        ("user_time_limits", ctypes.c_int64 * 2),
        ("flags", DWORD),
        ("working_set_limits", c_size_t * 2),
        ("active_process_limit", DWORD),
        ("affinity", c_size_t),
        ("priority_and_scheduling_classes", DWORD * 2),
        ("io_counters", ctypes.c_uint64 * 6),
        ("process_memory_limit", c_size_t),
        ("job_memory_limit", c_size_t),
        ("peaks", c_size_t * 2),
    )


def become_helper(cpus: Collection[int]) -> None:
    """Makes this process run on `cpus` at a low priority, leave no crash report, and ignore Ctrl-Break."""
    pin_thread(cpus)
    SetPriorityClass(GetCurrentProcess(), subprocess.BELOW_NORMAL_PRIORITY_CLASS)
    SetErrorMode(_SEM_NOGPFAULTERRORBOX)
    signal.signal(signal.SIGBREAK, signal.SIG_IGN)


def _memory_counters() -> _MemoryCounters:
    counters = _MemoryCounters()
    checked(K32GetProcessMemoryInfo(GetCurrentProcess(), ctypes.byref(counters), ctypes.sizeof(counters)))
    return counters


def process_ram_bytes() -> int:
    """Returns this process's working set, which includes the pages of mapped files that it has touched."""
    return int(_memory_counters().working_set_bytes)


def limit_memory_growth(extra_bytes: int) -> None:
    """Makes allocations fail once this process has committed `extra_bytes` more. A tighter limit stays in force."""
    limit_bytes = _memory_counters().committed_bytes + extra_bytes
    limits = _JobLimits(flags=_JOB_OBJECT_LIMIT_PROCESS_MEMORY, process_memory_limit=limit_bytes)
    job = checked(CreateJobObjectW(None, None))  # It stays open for as long as the process lives.
    kind = _JOB_OBJECT_EXTENDED_LIMIT_INFORMATION
    checked(SetInformationJobObject(job, kind, ctypes.byref(limits), ctypes.sizeof(limits)))
    checked(AssignProcessToJobObject(job, GetCurrentProcess()))


@functools.cache
def _cpu_timer() -> ctypes.CDLL:
    timer = load_library("cpu_timer")
    timer.cpu_timer_start.restype = ctypes.c_bool
    timer.cpu_timer_set.argtypes = [ctypes.c_double]
    timer.cpu_timer_set.restype = ctypes.c_double
    if not timer.cpu_timer_start():
        raise OSError("could not start the thread that watches the CPU time")
    return timer


def end_after_cpu_time(seconds: float) -> None:
    """Ends this process once it has used `seconds` more of CPU time, even in native code. A later call starts anew."""
    _cpu_timer().cpu_timer_set(seconds)


@contextlib.contextmanager
def cpu_time_not_counted() -> Iterator[None]:
    """Stops the clock of `end_after_cpu_time` during the block."""
    remaining_s = _cpu_timer().cpu_timer_set(0)
    try:
        yield
    finally:
        _cpu_timer().cpu_timer_set(remaining_s)


def ended_at_a_limit(exit_status: int) -> bool:
    """Returns whether a child ended by `end_after_cpu_time`, or aborted as native code does when it has no memory."""
    return exit_status in (_STATUS_QUOTA_EXCEEDED, _STATUS_STACK_BUFFER_OVERRUN)
