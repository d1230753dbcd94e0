"""Confines a process to one server on loopback, so that a test can never reach the real Hugging Face by mistake.

The guard sits under every HTTP library and session: it audits the socket calls, and raises before a name is looked up
or a connection is made. `python -m support.network_guard PORT ARGUMENTS...` runs the `strata` command under it.
"""

import contextlib
import runpy
import socket
import sys

LOOPBACK = "127.0.0.1"
_NAME_LOOKUPS = ("socket.getaddrinfo", "socket.gethostbyname")
_SENDS = ("socket.connect", "socket.sendto")


class StrayRequest(BaseException):
    """A request was aimed at another address than the allowed one. No handler of ordinary errors can swallow it."""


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
        if event in _SENDS and arguments[0].family != socket.AF_UNIX and arguments[1] != (LOOPBACK, port):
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
