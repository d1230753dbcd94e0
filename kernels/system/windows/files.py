"""Locks, renames and private folders on Windows."""

import contextlib
import ctypes
import msvcrt
import os
import time
from collections.abc import Callable, Iterator
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR, LPVOID, LPWSTR
from pathlib import Path

from strata.kernels.system.windows.win32 import CloseHandle, GetCurrentProcess, checked, declare, last_error

CreateMutexW = declare("kernel32", "CreateMutexW", HANDLE, LPVOID, BOOL, LPCWSTR)
LocalFree = declare("kernel32", "LocalFree", LPVOID, LPVOID)
ReleaseMutex = declare("kernel32", "ReleaseMutex", BOOL, HANDLE)
WaitForSingleObject = declare("kernel32", "WaitForSingleObject", DWORD, HANDLE, DWORD)
ConvertSidToStringSidW = declare("advapi32", "ConvertSidToStringSidW", BOOL, LPVOID, LPVOID)
ConvertStringSecurityDescriptorToSecurityDescriptorW = declare(
    "advapi32", "ConvertStringSecurityDescriptorToSecurityDescriptorW", BOOL, LPCWSTR, DWORD, LPVOID, LPVOID
)
GetTokenInformation = declare("advapi32", "GetTokenInformation", BOOL, HANDLE, DWORD, LPVOID, DWORD, LPVOID)
OpenProcessToken = declare("advapi32", "OpenProcessToken", BOOL, HANDLE, DWORD, LPVOID)
SetFileSecurityW = declare("advapi32", "SetFileSecurityW", BOOL, LPCWSTR, DWORD, LPVOID)

_INFINITE = 0xFFFFFFFF
_WAIT_FAILED = 0xFFFFFFFF
_TOKEN_QUERY = 8
_TOKEN_USER = 1
_TOKEN_USER_BYTES = 128  # more than a TOKEN_USER and the longest SID take
_SDDL_REVISION = 1
_DACL_SECURITY_INFORMATION = 4

# A virus scanner or the search indexer opens each new file for a moment, and no open file can be renamed or removed.
_PATIENCE_S = 2
_RETRY_S = 0.02


def user_cache_folder() -> Path:
    """Returns the folder in which this user's programs keep what they can make again."""
    return Path(os.environ.get("LOCALAPPDATA") or "~/AppData/Local").expanduser()


def make_private_folder(path: Path) -> None:
    """Makes a folder, and any parents that it lacks. Only its owner can read what is put there. Raises OSError.

    If the folder exists, it is made private.
    """
    path.mkdir(parents=True, exist_ok=True)
    # The folder inherits no rule from its parent. Its one rule allows the user everything, and passes to new files.
    rule = f"D:P(A;OICI;FA;;;{_user_sid()})"
    descriptor = LPVOID()
    checked(ConvertStringSecurityDescriptorToSecurityDescriptorW(rule, _SDDL_REVISION, ctypes.byref(descriptor), None))
    try:
        checked(SetFileSecurityW(str(path), _DACL_SECURITY_INFORMATION, descriptor))
    finally:
        LocalFree(descriptor)


def _user_sid() -> str:
    """Returns the security identifier of this process's user, which is the same when it runs as an administrator."""
    with contextlib.ExitStack() as owned:
        token = HANDLE()
        checked(OpenProcessToken(GetCurrentProcess(), _TOKEN_QUERY, ctypes.byref(token)))
        owned.callback(CloseHandle, token)
        user = ctypes.create_string_buffer(_TOKEN_USER_BYTES)  # It begins with a pointer to the SID.
        checked(GetTokenInformation(token, _TOKEN_USER, user, len(user), ctypes.byref(DWORD())))
        text = LPWSTR()
        checked(ConvertSidToStringSidW(LPVOID.from_buffer(user), ctypes.byref(text)))
        owned.callback(LocalFree, text)
        return str(text.value)


def try_lock(descriptor: int) -> bool:
    """Takes an empty file's exclusive lock if it is free, and returns whether it was. Closing the file releases it."""
    try:
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    except PermissionError:
        return False
    return True


@contextlib.contextmanager
def folder_locked(folder: Path) -> Iterator[None]:
    """Waits for a folder's lock, which needs no file in it, and holds it during the block. A kill releases it."""
    status = folder.stat()  # Unlike the folder's name, its number has only one spelling.
    mutex = checked(CreateMutexW(None, False, f"strata-folder-{status.st_dev}-{status.st_ino}"))
    try:
        if WaitForSingleObject(mutex, _INFINITE) == _WAIT_FAILED:
            raise last_error()
        yield
    finally:
        ReleaseMutex(mutex)
        CloseHandle(mutex)


def replace_file(source: Path, target: Path) -> None:
    """Renames `source` to `target` in one step. Raises PermissionError if either stays open for seconds."""
    _once_closed(lambda: source.replace(target))


def remove_file(path: Path) -> None:
    """Removes a file if it exists. Raises PermissionError if it stays open for seconds."""
    _once_closed(lambda: path.unlink(missing_ok=True))


def _once_closed(change: Callable[[], object]) -> None:
    deadline = time.monotonic() + _PATIENCE_S
    while True:
        try:
            change()
            return
        except PermissionError:
            if time.monotonic() > deadline:
                raise
        time.sleep(_RETRY_S)
