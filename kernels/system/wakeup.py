"""How a native thread wakes a trio task."""

import selectors

import trio

from strata.kernels.system import SignalCounter


class Wakeup:
    """A count of signals that have not been taken yet. Native code adds one by giving `handle` to os_notify()."""

    def __init__(self) -> None:
        self._counter = SignalCounter()
        self.handle = self._counter.handle

    def close(self) -> None:
        self._counter.close()

    def take(self) -> bool:
        """Takes one signal if there is any, and returns whether there was."""
        return self._counter.take()

    async def wait(self) -> None:
        """Returns once there is a signal to take."""
        await trio.lowlevel.wait_readable(self._counter.fileno())

    def wait_blocking(self, timeout_s: float) -> None:
        """Blocks this thread until there is a signal to take, or the time is up."""
        with selectors.DefaultSelector() as selector:
            selector.register(self._counter.fileno(), selectors.EVENT_READ)
            selector.select(timeout_s)
