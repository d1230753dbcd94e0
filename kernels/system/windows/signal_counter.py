"""The counter under a `Wakeup`, which on Windows is a pair of sockets: trio waits for anything else in a thread."""

import socket


class SignalCounter:
    """A count that native code raises by sending a byte to `handle`. While it is above zero, `fileno()` is readable."""

    def __init__(self) -> None:
        self._receiver, self._sender = socket.socketpair()
        self._receiver.setblocking(False)
        self._sender.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self.handle = self._sender.fileno()

    def close(self) -> None:
        self._sender.close()
        self._receiver.close()

    def fileno(self) -> int:
        return self._receiver.fileno()

    def take(self) -> bool:
        """Lowers the count by one unless it is zero, and returns whether it did."""
        try:
            return bool(self._receiver.recv(1))
        except BlockingIOError:
            return False
