import contextlib
import resource
import sys
from unittest import mock


@contextlib.contextmanager
def files_end_at(size_bytes):
    """As on a full disk, a write stops part of the way and then raises OSError."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    with mock.patch.object(sys, "dont_write_bytecode", True):  # an import would leave half of a .pyc
        resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
