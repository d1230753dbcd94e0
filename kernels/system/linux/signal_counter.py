"""The counter under a `Wakeup`, which on Linux is an eventfd."""

import os


class SignalCounter:
    """A count that native code raises through `handle`. While it is above zero, `fileno()` is readable."""

    def __init__(self) -> None:
        self.handle = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK | os.EFD_SEMAPHORE)

    def close(self) -> None:
        os.close(self.handle)

    def fileno(self) -> int:
        return self.handle

    def take(self) -> bool:
        """Lowers the count by one unless it is zero, and returns whether it did."""
        try:
            os.eventfd_read(self.handle)
        except BlockingIOError:
            return False
        return True
