"""What Windows tells about the host's CPUs, how it pins threads, and how it is kept from slowing a process down.

Windows puts logical CPUs in processor groups of up to 64. Here, CPU n of group g has the number 64 * g + n.
"""

import contextlib
import ctypes
import math
import struct
import winreg
from collections import Counter
from collections.abc import Collection, Iterator
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPVOID, UINT, ULONG, WORD

from strata.kernels.system.base import Cpu, Processors
from strata.kernels.system.windows.win32 import GetCurrentProcess, checked, declare

GetCurrentThread = declare("kernel32", "GetCurrentThread", HANDLE)
GetLogicalProcessorInformationEx = declare("kernel32", "GetLogicalProcessorInformationEx", BOOL, DWORD, LPVOID, LPVOID)
GetProcessAffinityMask = declare("kernel32", "GetProcessAffinityMask", BOOL, HANDLE, LPVOID, LPVOID)
GetThreadGroupAffinity = declare("kernel32", "GetThreadGroupAffinity", BOOL, HANDLE, LPVOID)
SetThreadGroupAffinity = declare("kernel32", "SetThreadGroupAffinity", BOOL, HANDLE, LPVOID, LPVOID)
SetProcessInformation = declare("kernel32", "SetProcessInformation", BOOL, HANDLE, DWORD, LPVOID, DWORD)
timeBeginPeriod = declare("winmm", "timeBeginPeriod", UINT, UINT)
timeEndPeriod = declare("winmm", "timeEndPeriod", UINT, UINT)

_GROUP_CPUS = 64

_RELATION_PROCESSOR_CORE = 0
_RELATION_NUMA_NODE = 1
_RELATION_ALL = 0xFFFF
# A SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX starts with its relation and its size. The rest depends on the relation.
_RECORD_HEAD = struct.Struct("<II")
_CORE_RECORD = struct.Struct("<9xB22xQH")  # the efficiency class, the mask of CPUs, and their group
_NODE_RECORD = struct.Struct("<8xI20xQH")  # the node's number, the mask of CPUs, and their group

_PROCESS_POWER_THROTTLING = 4
_POWER_THROTTLING_VERSION = 1
_THROTTLE_EXECUTION_SPEED = 1
_THROTTLE_TIMER_RESOLUTION = 4
_TIMER_PERIOD_MS = 1  # the shortest that there is; by default, no sleep is shorter than 16 ms


class _GroupAffinity(ctypes.Structure):
    _fields_ = (("mask", ctypes.c_size_t), ("group", WORD), ("reserved", WORD * 3))


class _PowerThrottlingState(ctypes.Structure):
    """Of the kinds of throttling in `control_mask`, those in `state_mask` are on. Windows decides on all others."""

    _fields_ = (("version", ULONG), ("control_mask", ULONG), ("state_mask", ULONG))


def cpu_name() -> str | None:
    """Returns the first processor's model name, or None if the system does not state one."""
    try:
        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, r"HARDWARE\DESCRIPTION\System\CentralProcessor\0") as key:
            name, _ = winreg.QueryValueEx(key, "ProcessorNameString")
    except OSError:
        return None
    return str(name).strip()


def allowed_cpus() -> set[int]:
    """Returns the CPUs that this process may use."""
    return {cpu.number for cpu in processors().cpus}


def processors() -> Processors:
    """Describes the CPUs of all groups, unless the process is confined to some, as by `start /affinity`."""
    cpus = parse_cpus(_processor_records())
    process_mask = ctypes.c_size_t()
    group_mask = ctypes.c_size_t()
    checked(GetProcessAffinityMask(GetCurrentProcess(), ctypes.byref(process_mask), ctypes.byref(group_mask)))
    if process_mask.value != group_mask.value:
        allowed = _numbers(_thread_affinity().group, process_mask.value)
        cpus = [cpu for cpu in cpus if cpu.number in allowed]
    return Processors(cpus=cpus, quota=math.inf)


def _processor_records() -> bytes:
    size_bytes = DWORD()
    GetLogicalProcessorInformationEx(_RELATION_ALL, None, ctypes.byref(size_bytes))  # This only asks for the size.
    records = ctypes.create_string_buffer(size_bytes.value)
    checked(GetLogicalProcessorInformationEx(_RELATION_ALL, records, ctypes.byref(size_bytes)))
    return records.raw[: size_bytes.value]


def parse_cpus(records: bytes) -> list[Cpu]:
    """Returns the CPUs that GetLogicalProcessorInformationEx describes, by ascending number."""
    cores: list[tuple[int, list[int]]] = []  # the efficiency class of each, which is highest for the fastest, and CPUs
    nodes: dict[int, str] = {}
    offset = 0
    while offset < len(records):
        relation, size_bytes = _RECORD_HEAD.unpack_from(records, offset)
        if relation == _RELATION_PROCESSOR_CORE:
            efficiency_class, mask, group = _CORE_RECORD.unpack_from(records, offset)
            cores.append((efficiency_class, _numbers(group, mask)))
        elif relation == _RELATION_NUMA_NODE:
            node, mask, group = _NODE_RECORD.unpack_from(records, offset)
            nodes |= dict.fromkeys(_numbers(group, mask), f"node{node}")
        offset += size_bytes

    fastest_class = max(efficiency_class for efficiency_class, _ in cores)
    cpus = [
        Cpu(
            number=number,
            core=str(core),
            node=nodes.get(number),
            capacity=1,
            is_efficiency_core=efficiency_class < fastest_class,
        )
        for core, (efficiency_class, numbers) in enumerate(cores)
        for number in numbers
    ]
    return sorted(cpus, key=lambda cpu: cpu.number)


def _numbers(group: int, mask: int) -> list[int]:
    return [_GROUP_CPUS * group + bit for bit in range(_GROUP_CPUS) if mask >> bit & 1]


def _thread_affinity() -> _GroupAffinity:
    affinity = _GroupAffinity()
    checked(GetThreadGroupAffinity(GetCurrentThread(), ctypes.byref(affinity)))
    return affinity


@contextlib.contextmanager
def thread_pinned_to(cpus: Collection[int]) -> Iterator[None]:
    """Keeps the calling thread on `cpus` during the block. Threads that it starts do not inherit that."""
    before = _thread_affinity()
    pin_thread(cpus)
    try:
        yield
    finally:
        SetThreadGroupAffinity(GetCurrentThread(), ctypes.byref(before), None)


def pin_thread(cpus: Collection[int]) -> None:
    """Keeps the calling thread on those of `cpus` that are in the group with most of them, as it can be in only one."""
    ((group, _),) = Counter(cpu // _GROUP_CPUS for cpu in cpus).most_common(1)
    mask = sum(1 << cpu % _GROUP_CPUS for cpu in cpus if cpu // _GROUP_CPUS == group)
    # A refusal is ignored: the CPUs may have been taken from this process, and pinning only buys speed.
    SetThreadGroupAffinity(GetCurrentThread(), ctypes.byref(_GroupAffinity(mask=mask, group=group)), None)


@contextlib.contextmanager
def at_full_speed() -> Iterator[None]:
    """Has sleeps end within a millisecond during the block, and opts out of power throttling.

    Windows otherwise gives a process whose window is hidden low clocks, efficiency cores and a coarse timer. The
    opt-out lasts as long as the process, where another engine may be running, and costs nothing while that is idle.
    """
    # Windows 10 throttles no timers, and refuses the second call as a whole.
    for kinds in (_THROTTLE_EXECUTION_SPEED, _THROTTLE_EXECUTION_SPEED | _THROTTLE_TIMER_RESOLUTION):
        state = _PowerThrottlingState(version=_POWER_THROTTLING_VERSION, control_mask=kinds, state_mask=0)
        SetProcessInformation(GetCurrentProcess(), _PROCESS_POWER_THROTTLING, ctypes.byref(state), ctypes.sizeof(state))
    timeBeginPeriod(_TIMER_PERIOD_MS)
    try:
        yield
    finally:
        timeEndPeriod(_TIMER_PERIOD_MS)
