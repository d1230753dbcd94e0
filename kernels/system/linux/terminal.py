"""How a command on Linux is asked to stop, and what its standard streams carry."""

import contextlib
import signal
from collections.abc import Iterator


@contextlib.contextmanager
def stop_signals() -> Iterator[tuple[signal.Signals, ...]]:
    """Yields the signals that ask a server to stop."""
    yield (signal.SIGTERM, signal.SIGINT)


def prepare_standard_streams() -> None:
    """Does nothing, since the locale says what the user's terminal and pipes carry."""


def is_broken_pipe(error: OSError) -> bool:
    """Returns whether a write failed because its pipe's reader has left."""
    return isinstance(error, BrokenPipeError)
