"""Reads the text that is piped into `strata run`, as in `cat notes.txt | strata run "Summarise this"`."""

import codecs
import errno
import logging
import os
import sys

import trio

from strata.errors import RequestError, ungrouped
from strata.kernels.sizes import MIB

log = logging.getLogger(__name__)
_MAX_BYTES = 32 * MIB  # far more than any context holds, so that only an endless input meets it
_READ_BYTES = MIB
_SILENT_WAIT_S = 2


async def read_piped_text() -> str:
    """Returns all of standard input, or nothing if that is a terminal. Raises RequestError if it holds no text.

    A slow producer cannot be told from a pipe that was merely inherited. The read waits for both, since the other
    choice would drop text, and says what it is waiting for.
    """
    try:
        descriptor = sys.stdin.fileno()
    except (AttributeError, ValueError):
        return ""  # it is closed, or a host program has replaced it with an object that is no file
    if os.isatty(descriptor):
        return ""

    with ungrouped():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(_explain_long_wait)
            data = await _read_to_end(descriptor)
            nursery.cancel_scope.cancel()
    return _decode(data).rstrip()


async def _explain_long_wait() -> None:
    await trio.sleep(_SILENT_WAIT_S)
    log.info("waiting for standard input to end, as it goes before the prompt; add <%s if there is none", os.devnull)


async def _read_to_end(descriptor: int) -> bytes:
    """Reads the descriptor itself, because a thread that is abandoned inside `sys.stdin.buffer` aborts the exit."""
    data = bytearray()
    while len(data) <= _MAX_BYTES:
        try:
            piece = await trio.to_thread.run_sync(os.read, descriptor, _READ_BYTES, abandon_on_cancel=True)
        except BlockingIOError:  # the parent process has made the pipe non-blocking
            await trio.lowlevel.wait_readable(descriptor)
            continue
        except OSError as error:
            if error.errno == errno.EBADF:  # nohup leaves it open for writing only
                return b""
            raise RequestError(f"Standard input cannot be read: {error.strerror}.") from None
        if not piece:
            return bytes(data)
        data += piece
    raise RequestError(f"Standard input holds more than {_MAX_BYTES // MIB} MiB, which no context can. Pipe in less.")


def _decode(data: bytes) -> str:
    """Takes UTF-8, and the marked UTF-16 that Windows PowerShell writes. Lines may end as they do on Windows."""
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return data.decode(encoding).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise RequestError(
            f"Standard input is not UTF-8 text, from byte {error.start:,} on. If it is text, save it as UTF-8."
        ) from None
