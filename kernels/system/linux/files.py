"""Locks, renames and private folders on Linux."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

_OWNER_ONLY = 0o700


def user_cache_folder() -> Path:
    """Returns the folder in which this user's programs keep what they can make again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()


def make_private_folder(path: Path) -> None:
    """Makes a folder, and any parents that it lacks. Only its owner can read what is put there. Raises OSError.

    If the folder exists, it is made private.
    """
    path.mkdir(_OWNER_ONLY, parents=True, exist_ok=True)
    path.chmod(_OWNER_ONLY)


def try_lock(descriptor: int) -> bool:
    """Takes an open file's exclusive lock if it is free, and returns whether it was. Closing the file releases it."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextlib.contextmanager
def folder_locked(folder: Path) -> Iterator[None]:
    """Waits for a folder's lock, which needs no file in it, and holds it during the block. A kill releases it."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def replace_file(source: Path, target: Path) -> None:
    """Renames `source` to `target` in one step. Whoever has the old `target` open goes on reading the old bytes."""
    source.replace(target)


def remove_file(path: Path) -> None:
    """Removes a file if it exists."""
    path.unlink(missing_ok=True)
