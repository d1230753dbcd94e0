"""A stand-in for a full disk: a limit on the size of each file that this process writes."""

import builtins
import contextlib
import errno
import io
import os
import sys
from unittest import mock

from support.processes import IS_WINDOWS


def files_end_at(size_bytes):
    """During the block, a write past `size_bytes` of any file stops part of the way and raises OSError."""
    return _limited_by_python(size_bytes) if IS_WINDOWS else _limited_by_linux(size_bytes)


@contextlib.contextmanager
def _limited_by_linux(size_bytes):
    import resource

    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    with mock.patch.object(sys, "dont_write_bytecode", True):  # an import would leave half of a .pyc
        resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, hard_limit))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))


@contextlib.contextmanager
def _limited_by_python(size_bytes):
    """Windows has no such limit, so it is put into the binary files that Python opens for writing."""
    open_unlimited = io.open

    class LimitedFile(io.FileIO):
        def write(self, data):
            room_bytes = size_bytes - self.tell()
            if room_bytes <= 0:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return super().write(memoryview(data).cast("B")[:room_bytes])

        def seek(self, *arguments):
            """NumPy writes an array through the file's descriptor, and then seeks to the end of what it wrote."""
            position = super().seek(*arguments)
            if position > size_bytes:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return position

    def open_limited(file, mode="r", buffering=-1, *arguments, **options):
        if "b" not in mode or mode == "rb":
            return open_unlimited(file, mode, buffering, *arguments, **options)
        raw = LimitedFile(file, mode, opener=options.get("opener"))
        if buffering == 0:
            return raw
        return io.BufferedRandom(raw) if "+" in mode else io.BufferedWriter(raw)

    with mock.patch.object(io, "open", open_limited), mock.patch.object(builtins, "open", open_limited):
        yield
