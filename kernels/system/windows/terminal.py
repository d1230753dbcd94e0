"""How a command on Windows is asked to stop, and what its standard streams carry."""

import contextlib
import ctypes
import errno
import io
import os
import signal
import sys
import time
from collections.abc import Iterator
from ctypes.wintypes import BOOL, DWORD

from strata.kernels.system.windows.win32 import checked, declare

_ConsoleHandler = ctypes.WINFUNCTYPE(BOOL, DWORD)
SetConsoleCtrlHandler = declare("kernel32", "SetConsoleCtrlHandler", BOOL, _ConsoleHandler, BOOL)

_CTRL_CLOSE_EVENT = 2
_CLOSING_S = 5  # Windows ends the process this long after its console was closed.


def on_console_event(event: int) -> bool:
    """Makes the closing of the console a Ctrl-C. Windows ends the process when this returns, so it takes its time."""
    if event != _CTRL_CLOSE_EVENT:
        return False
    signal.raise_signal(signal.SIGINT)
    time.sleep(_CLOSING_S)
    return True


_CONSOLE_HANDLER = _ConsoleHandler(on_console_event)  # It must outlive the block, since it may still be running then.


@contextlib.contextmanager
def stop_signals() -> Iterator[tuple[signal.Signals, ...]]:
    """Yields the signals that ask a server to stop: Ctrl-C and Ctrl-Break. Closing its window sends one meanwhile."""
    checked(SetConsoleCtrlHandler(_CONSOLE_HANDLER, True))
    try:
        yield (signal.SIGINT, signal.SIGBREAK)
    finally:
        SetConsoleCtrlHandler(_CONSOLE_HANDLER, False)


def prepare_standard_streams() -> None:
    """Makes pipes and files carry UTF-8 as the console does, unless PYTHONIOENCODING says otherwise.

    Python would use the ANSI code page for them, which lacks most characters.
    """
    if os.environ.get("PYTHONIOENCODING"):
        return
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and stream.encoding != "utf-8":
            stream.reconfigure(encoding="utf-8", errors="strict" if stream is sys.stdin else "backslashreplace")


def is_broken_pipe(error: OSError) -> bool:
    """Returns whether a write failed because its pipe's reader has left, which the C runtime reports as EINVAL."""
    is_from_a_stream = error.filename is None and error.winerror is None
    return isinstance(error, BrokenPipeError) or (error.errno == errno.EINVAL and is_from_a_stream)
