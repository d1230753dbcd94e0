"""How a command on Linux is asked to stop, and what its standard streams carry."""

import contextlib
import signal
from collections.abc import Iterator


@contextlib.contextmanager
def stop_signals() -> Iterator[tuple[signal.Signals, ...]]:
    """Yields the signals that ask a server to stop."""
    yield (signal.SIGTERM, signal.SIGINT)


def prepare_terminal() -> None:
    """Does nothing, since Ctrl-C interrupts any wait, and the locale says what the terminal and pipes carry."""


def is_broken_pipe(error: OSError) -> bool:
    """Returns whether a write failed because its pipe's reader has left."""
    return isinstance(error, BrokenPipeError)
