"""An exclusive lock between processes, which the operating system releases even if its holder is killed."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from strata.kernels.system import try_lock


@contextlib.contextmanager
def locked(path: Path, wait: Callable[[], None]) -> Iterator[None]:
    """Holds the lock of the file `path`, which is created if need be and is left in place. Raises OSError.

    `wait` is called after each try that finds the lock taken. It should sleep a little, and can give up by raising.
    The lock is polled because a blocking wait could not be cancelled.
    """
    with path.open("ab") as file:
        while not try_lock(file.fileno()):
            wait()
        yield
