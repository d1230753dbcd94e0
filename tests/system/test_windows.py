"""What only Windows' side of kernels/system does."""

import contextlib
import ctypes
import signal
import struct
import subprocess
import sys
import threading

import pytest
import trio

from strata.kernels import system
from strata.kernels.sizes import GIB
from strata.machine.topology import pool_cpus
from support.processes import IS_WINDOWS, IS_WINE

if not IS_WINDOWS:
    pytest.skip("needs Windows or Wine", allow_module_level=True)

import psutil

from strata.kernels.system.windows import cpus, files, terminal

ALL_PROCESSOR_GROUPS = 0xFFFF
CTRL_CLOSE_EVENT = 2
EXCEPTION_IN_PAGE_ERROR = 0xC0000006
STATUS_DEVICE_NOT_CONNECTED = 0xC000009D
kernel32 = ctypes.windll.kernel32


# CPUs. The records are written out from winnt.h, for machines that were not at hand.


def record(relation, body, group, mask):
    group_affinity = struct.pack("<QH6x", mask, group)
    return struct.pack("<II", relation, 48) + body.ljust(22, b"\0") + struct.pack("<H", 1) + group_affinity


def core(mask, efficiency_class=0, group=0):
    return record(0, bytes([mask.bit_count() > 1, efficiency_class]), group, mask)


def node(number, mask, group=0):
    return record(1, struct.pack("<I", number), group, mask)


def chosen(records, affinity="auto"):
    among = system.Processors(cpus.parse_cpus(b"".join(records)), quota=float("inf"))
    return pool_cpus(None, affinity, beside_gpu=True, among=among).cpus


def test_the_highest_efficiency_class_is_the_fast_one():
    cache = struct.pack("<II48x", 2, 56)
    fast = [core(3 << cpu, efficiency_class=1) + cache for cpu in range(0, 16, 2)]
    i7_13700k = [*fast, *(core(1 << cpu) for cpu in range(16, 24)), node(0, (1 << 24) - 1)]
    assert chosen(i7_13700k) == [*range(14, 2, -2), 16, 18, 20, 22]
    assert chosen(i7_13700k, "p-cores") == [*range(14, 0, -2)]


def test_cpus_of_a_second_group_are_numbered_from_64():
    first = [*(core(3 << cpu) for cpu in range(0, 8, 2)), node(0, 0xFF)]
    second = [*(core(3 << cpu, group=1) for cpu in range(0, 10, 2)), node(1, 0x3FF, group=1)]
    assert chosen([*first, *second]) == [72, 70, 68, 66]
    assert chosen([*first, *second], "all") == [72, 70, 68, 66, 64, 6, 4]


def test_this_machines_cpus_are_found():
    found = system.processors().cpus
    assert len(found) == kernel32.GetActiveProcessorCount(ALL_PROCESSOR_GROUPS)
    assert len({cpu.core for cpu in found}) == psutil.cpu_count(logical=False)
    assert all(cpu.node for cpu in found)
    assert system.cpu_name()


CONFINED = """
import psutil
from strata.kernels import system

psutil.Process().cpu_affinity([0])
print(system.allowed_cpus())
"""


def test_a_confined_process_has_only_its_own_cpus():
    assert subprocess.check_output([sys.executable, "-c", CONFINED], text=True) == "{0}\n"


def test_a_thread_is_pinned_for_the_block_only():
    before = cpus._thread_affinity().mask
    with system.thread_pinned_to({0}):
        assert cpus._thread_affinity().mask == 1
    assert cpus._thread_affinity().mask == before


@pytest.mark.skipif(IS_WINE, reason="Wine has no power throttling")
def test_power_throttling_is_off():
    state = (ctypes.c_ulong * 3)(1)
    with system.at_full_speed():
        if not kernel32.GetProcessInformation(ctypes.c_void_p(-1), 4, state, ctypes.sizeof(state)):
            pytest.skip("only Windows 11 tells")
    _, control_mask, state_mask = state
    assert (control_mask & 1, state_mask) == (1, 0)


# Memory


def test_available_ram_is_what_the_task_manager_shows():
    assert system.available_ram_bytes({}) == pytest.approx(psutil.virtual_memory().available, abs=GIB)
    assert GIB < system.available_commit_bytes() < 1024 * GIB


def test_memory_that_cannot_be_committed_names_the_page_file():
    with pytest.raises(OSError, match="enlarge the page file"):
        system.AnonymousMemory(1 << 50)


def test_a_model_in_use_cannot_be_changed(tmp_path):
    path = tmp_path / "a"
    path.write_bytes(b"weights")
    with contextlib.closing(system.MappableFile(path.open("rb"))):
        for change in (lambda: path.open("r+b"), path.unlink, lambda: path.rename(tmp_path / "b")):
            with pytest.raises(PermissionError):
                change()
        assert path.read_bytes() == b"weights"


def test_a_drive_that_is_unplugged_makes_its_views_read_as_zeros(tmp_path):
    """No drive can be unplugged here, so this raises the exception that Windows then would."""
    (tmp_path / "a").write_bytes(b"x" * 100_000)
    with contextlib.closing(system.MappableFile((tmp_path / "a").open("rb"))) as file:
        address = file.map(range(100_000))
        is_write = 0
        details = (ctypes.c_size_t * 3)(is_write, address + 5000, STATUS_DEVICE_NOT_CONNECTED)
        kernel32.RaiseException(ctypes.c_ulong(EXCEPTION_IN_PAGE_ERROR), 0, len(details), details)
        assert file.has_faulted
        assert ctypes.string_at(address, 100_000) == bytes(100_000)


# Files and the console


def test_a_file_that_stays_open_is_left_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_PATIENCE_S", 0.1)
    (tmp_path / "old").write_bytes(b"old")
    (tmp_path / "new").write_bytes(b"new")
    with (tmp_path / "old").open("rb"), pytest.raises(PermissionError):
        system.replace_file(tmp_path / "new", tmp_path / "old")
    assert (tmp_path / "old").read_bytes() == b"old"


def test_a_private_folder_allows_only_its_user(tmp_path):
    folder = tmp_path / "parent/private"
    system.make_private_folder(folder)
    advapi32 = ctypes.windll.advapi32
    access_list_only = 4
    descriptor = ctypes.create_string_buffer(4096)
    assert advapi32.GetFileSecurityW(str(folder), access_list_only, descriptor, 4096, ctypes.byref(ctypes.c_ulong()))
    text = ctypes.c_wchar_p()
    to_text = advapi32.ConvertSecurityDescriptorToStringSecurityDescriptorW
    assert to_text(descriptor, 1, access_list_only, ctypes.byref(text), None)
    allowed = {rule.rpartition(";")[2] for rule in text.value.split(")")[:-1]}
    assert allowed - {"SY"} == {files._user_sid()}  # Wine always adds the system itself.


async def test_closing_the_window_asks_the_server_to_stop(monkeypatch):
    monkeypatch.setattr(terminal, "_CLOSING_S", 0)
    with system.stop_signals() as stopping, trio.open_signal_receiver(*stopping) as signals, trio.fail_after(10):
        threading.Thread(target=terminal._on_close, args=[CTRL_CLOSE_EVENT]).start()
        assert await anext(signals) == signal.SIGINT
