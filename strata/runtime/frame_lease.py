"""How threads that work on the conversation folder reach the prefix cache's RAM."""

import ctypes
import threading
from typing import NamedTuple

import numpy as np

from strata.kernels.steps import Kind
from strata.runtime.cache_memory import FrameMemory


class Frame(NamedTuple):
    """One frame of the prefix cache, which holds a KV page or else a piece of recurrent state."""

    number: int
    holds_state: bool


class FrameLease:
    """Lets threads copy frames until it is closed. The task that waits for those threads owns it.

    A thread that hangs on a drive is abandoned, and may wake when its frames hold something else, or are gone.
    """

    def __init__(self, memory: FrameMemory) -> None:
        self._memory: FrameMemory | None = memory
        self._part_bytes = memory.part_bytes
        self._copying = threading.Lock()

    def close(self) -> None:
        """Returns once no thread can touch a frame any more, which takes at most one frame's copy."""
        self._memory = None
        with self._copying:
            pass

    def size_of(self, frame: Frame) -> int:
        return sum(self._parts(frame).values())

    def read(self, frame: Frame) -> bytes:
        """Returns a frame's parts, joined. Raises TimeoutError if the lease is closed."""
        with self._copying:
            parts = self._parts(frame).items()
            return b"".join(ctypes.string_at(self._address_of(frame, kind), size) for kind, size in parts)

    def write(self, frame: Frame, data: bytes) -> None:
        """Is the reverse of `read`."""
        assert len(data) == self.size_of(frame)
        source = np.frombuffer(data, np.uint8).ctypes.data
        with self._copying:
            for kind, size in self._parts(frame).items():
                ctypes.memmove(self._address_of(frame, kind), source, size)
                source += size

    def _parts(self, frame: Frame) -> dict[Kind, int]:
        return {Kind.KV: self._part_bytes[Kind.KV]} if frame.holds_state else self._part_bytes

    def _address_of(self, frame: Frame, kind: Kind) -> int:
        if memory := self._memory:
            return memory.address_of(frame.number, kind)
        raise TimeoutError("the frames are no longer lent")
