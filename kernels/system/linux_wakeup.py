"""How a native thread wakes a trio task on Linux."""

import os
import select

import trio


class Wakeup:
    """A count of signals that have not been taken yet. Native code adds one by writing to `handle`, an eventfd."""

    def __init__(self) -> None:
        self.handle = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK | os.EFD_SEMAPHORE)

    def close(self) -> None:
        os.close(self.handle)

    def take(self) -> bool:
        """Takes one signal if there is any, and returns whether there was."""
        try:
            os.eventfd_read(self.handle)
        except BlockingIOError:
            return False
        return True

    async def wait(self) -> None:
        """Returns once there is a signal to take."""
        await trio.lowlevel.wait_readable(self.handle)

    def wait_blocking(self, timeout_s: float) -> None:
        """Blocks this thread until there is a signal to take, or the time is up."""
        poll = select.poll()
        poll.register(self.handle, select.POLLIN)
        poll.poll(1000 * timeout_s)
