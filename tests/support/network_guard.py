"""Confines a process to one server on loopback, so that a test can never reach the real Hugging Face by mistake.

The guard sits under every HTTP library and session: it audits the socket calls, and raises before a name is looked up
or a connection is made. `python -m support.network_guard PORT ARGUMENTS...` runs the `strata` command under it.
"""

import contextlib
import runpy
import socket
import sys

from support.processes import IS_WINDOWS

LOOPBACK = "127.0.0.1"
_NAME_LOOKUPS = ("socket.getaddrinfo", "socket.gethostbyname")
_SENDS = ("socket.connect", "socket.sendto")


class StrayRequest(BaseException):
    """A request was aimed at another address than the allowed one. No handler of ordinary errors can swallow it."""


def _is_local_pair(sender, caller):
    """Windows has no Unix sockets, so there `socket.socketpair` connects to a listener that it has just opened."""
    if IS_WINDOWS:
        return caller.f_code is socket.socketpair.__code__
    return sender.family == socket.AF_UNIX


@contextlib.contextmanager
def confined_to(port):
    """Allows only that port on loopback, in all threads. Yields the list of the addresses that were stopped."""
    stopped = []
    is_active = True

    def audit(event, arguments):
        if not is_active:
            return
        if event in _NAME_LOOKUPS and arguments[0] != LOOPBACK:
            stop(arguments[0])
        if event in _SENDS and arguments[1] != (LOOPBACK, port) and not _is_local_pair(arguments[0], sys._getframe(1)):
            stop(arguments[1])

    def stop(address):
        stopped.append(address)
        raise StrayRequest(f"{address} is not the mock at {LOOPBACK}:{port}")

    sys.addaudithook(audit)  # a hook cannot be removed, only silenced
    try:
        yield stopped
    finally:
        is_active = False


if __name__ == "__main__":
    with confined_to(int(sys.argv.pop(1))):
        runpy.run_module("strata", run_name="__main__")
