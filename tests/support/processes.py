"""Does to child processes what a user or the system would, on Linux and on Windows."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

IS_WINDOWS = sys.platform == "win32"
if IS_WINDOWS:
    import ctypes

    import psutil

IS_WINE = IS_WINDOWS and hasattr(ctypes.windll.ntdll, "wine_get_version")

# These options of `subprocess.Popen` let `press_ctrl_c` reach a child. On Windows, it gets a hidden console of its own.
INTERRUPTIBLE = {"creationflags": subprocess.CREATE_NO_WINDOW} if IS_WINDOWS else {}

# Only a process in a console can send it an event, which then goes to all the processes there.
_PRESS_CTRL_C = """
import ctypes, sys
kernel32 = ctypes.windll.kernel32
kernel32.FreeConsole()
assert kernel32.AttachConsole(int(sys.argv[1]))
assert kernel32.SetConsoleCtrlHandler(None, True)
assert kernel32.GenerateConsoleCtrlEvent(0, 0)
"""


def linux_only(reason):
    """Marks a test of what cannot happen or cannot be arranged on Windows."""
    return pytest.mark.skipif(IS_WINDOWS, reason=reason)


def press_ctrl_c(process):
    """Interrupts a child that was started as INTERRUPTIBLE."""
    if IS_WINDOWS:
        subprocess.run([sys.executable, "-S", "-c", _PRESS_CTRL_C, str(process.pid)], check=True, timeout=60)
    else:
        process.send_signal(signal.SIGINT)


def ask_to_stop(process):
    """Sends SIGTERM to a child that was started as INTERRUPTIBLE. Windows has no such signal, so there it is Ctrl-C."""
    if IS_WINDOWS:
        press_ctrl_c(process)
    else:
        process.terminate()


def child_pids(parent="self"):
    """Returns the ids of the children of this process, or of the one with the id `parent`."""
    if IS_WINDOWS:
        return {child.pid for child in psutil.Process(None if parent == "self" else parent).children()}
    lists = (path.read_text() for path in Path("/proc", str(parent)).glob("task/*/children"))
    return {int(pid) for pids in lists for pid in pids.split()}
