"""Declares functions of the Windows API for ctypes. Each module declares those that it calls, by Microsoft's names."""

import ctypes
from collections.abc import Callable
from ctypes.wintypes import BOOL, HANDLE
from typing import Any

INVALID_HANDLE_VALUE = HANDLE(-1).value


def declare(library: str, name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
    """Returns a function of a system library. After a failure, `last_error` tells its cause."""
    function = ctypes.WinDLL(library, use_last_error=True)[name]
    function.restype = result
    function.argtypes = arguments
    return function


def last_error() -> OSError:
    """Returns the error of this thread's latest call of a declared function."""
    return ctypes.WinError(ctypes.get_last_error())


def checked(result: int | None) -> int:
    """Returns the result of a function that reports a failure by zero or by an invalid handle, or raises OSError."""
    if not result or result == INVALID_HANDLE_VALUE:
        raise last_error()
    return result


CloseHandle = declare("kernel32", "CloseHandle", BOOL, HANDLE)
GetCurrentProcess = declare("kernel32", "GetCurrentProcess", HANDLE)
