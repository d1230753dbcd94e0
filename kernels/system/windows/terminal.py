"""How a command on Windows is asked to stop, and what its standard streams carry."""

import contextlib
import ctypes
import errno
import io
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from ctypes.wintypes import BOOL, DWORD

from strata.kernels.system.windows.win32 import checked, declare

_ConsoleHandler = ctypes.WINFUNCTYPE(BOOL, DWORD)
SetConsoleCtrlHandler = declare("kernel32", "SetConsoleCtrlHandler", BOOL, _ConsoleHandler, BOOL)

_CTRL_CLOSE_EVENT = 2
_EXIT_INTERRUPTED = 130  # as the command line's own
_INTERRUPT_WAIT_S = 1
_CLOSING_S = 5  # Windows ends the process this long after its console was closed.


def _on_close(event: int) -> bool:
    """Makes the closing of the console a Ctrl-C. Windows ends the process when this returns, so it takes its time."""
    if event != _CTRL_CLOSE_EVENT:
        return False
    signal.raise_signal(signal.SIGINT)
    time.sleep(_CLOSING_S)
    return True


_CLOSE_HANDLER = _ConsoleHandler(_on_close)  # It must live for as long as Windows may call it.


@contextlib.contextmanager
def stop_signals() -> Iterator[tuple[signal.Signals, ...]]:
    """Yields the signals that ask a server to stop: Ctrl-C and Ctrl-Break. Closing its window sends one meanwhile."""
    checked(SetConsoleCtrlHandler(_CLOSE_HANDLER, True))
    try:
        yield (signal.SIGINT, signal.SIGBREAK)
    finally:
        SetConsoleCtrlHandler(_CLOSE_HANDLER, False)


def _main_threads_place() -> object:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return frame and (frame, frame.f_lasti)


def _exit_if_main_thread_is_at(place: object) -> None:
    if _main_threads_place() == place:
        os._exit(_EXIT_INTERRUPTED)


def _on_ctrl_c(event: int) -> bool:
    """Ends the process if its main thread cannot raise KeyboardInterrupt, as Windows interrupts no wait for a socket.

    Under trio, which has a handler of its own and waits in another way, this does nothing.
    """
    if event == signal.CTRL_C_EVENT and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        timer = threading.Timer(_INTERRUPT_WAIT_S, _exit_if_main_thread_is_at, [_main_threads_place()])
        timer.daemon = True
        timer.start()
    return False  # Python's own handler comes next.


_CTRL_C_HANDLER = _ConsoleHandler(_on_ctrl_c)


def prepare_terminal() -> None:
    """Makes Ctrl-C end a command that waits for the network, and the standard streams carry UTF-8."""
    checked(SetConsoleCtrlHandler(_CTRL_C_HANDLER, True))
    _use_utf8()


def _use_utf8() -> None:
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
