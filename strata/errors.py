"""The errors that users see. Each message says what happened and what to do about it.

The command line prints the message of a StrataError and exits with status 1. The HTTP server turns each kind into a
status code. Any other exception is a bug in Strata.
"""

import contextlib
from collections.abc import Iterator


class StrataError(Exception):
    """The base class of every error that Strata raises on purpose."""


class SetupError(StrataError):
    """A model file, a setting or this machine keeps the engine from starting."""


class RequestError(StrataError):
    """A request cannot be served as it stands. Other requests are not affected."""


class ContextOverflowError(RequestError):
    """A request's prompt leaves no room for a reply in the context."""


class BusyError(StrataError):
    """The queue of requests is full. The same request may succeed later."""


class EngineError(StrataError):
    """The engine failed while it served a request."""


@contextlib.contextmanager
def ungrouped() -> Iterator[None]:
    """Unwraps an exception group that holds a single exception, and raises that exception itself.

    Each trio nursery wraps what passes through it in a group. With this around the nurseries, a caller can write
    `except SetupError` without knowing of them.
    """
    try:
        yield
    except BaseExceptionGroup as group:
        error: BaseException = group
        while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]
        raise error from error.__cause__  # keeps its own cause, and leaves the group out of the traceback
