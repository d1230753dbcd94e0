"""A stand-in for a full disk, made of the limit on the size of a process's files."""

import contextlib
import resource
import sys
from unittest import mock


@contextlib.contextmanager
def files_end_at(size_bytes):
    """Makes a write past `size_bytes` of any file stop part of the way and raise OSError, as on a full disk."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    with mock.patch.object(sys, "dont_write_bytecode", True):  # an import would leave half of a .pyc
        resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, hard_limit))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
