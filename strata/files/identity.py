"""Tells whether a file on the drive is still the file whose header was read.

A model's header is read when the start is planned, and its tensors later. In between, a symbolic link can be repointed
and a file replaced, so every later reader goes by the FileIdentity that the header's reader recorded.
"""

import os
from pathlib import Path
from typing import BinaryIO, Self

import attrs

from strata.errors import SetupError


@attrs.frozen
class FileIdentity:
    """One version of one file. It is plain data, holds nothing open, and can be sent to another process."""

    path: Path  # absolute, with no symbolic link left in it
    device: int
    inode: int
    size_bytes: int
    mtime_ns: int

    @classmethod
    def of(cls, descriptor: int, path: Path) -> Self:
        """Returns the present identity of the open file `descriptor`, which was opened as `path`."""
        status = os.fstat(descriptor)
        return cls(
            path=path.resolve(),
            device=status.st_dev,
            inode=status.st_ino,
            size_bytes=status.st_size,
            mtime_ns=status.st_mtime_ns,
        )

    def change_in(self, descriptor: int) -> str | None:
        """Says what has been done to this file's bytes since, given a descriptor of it. Its name does not matter."""
        status = os.fstat(descriptor)
        if status.st_size < self.size_bytes:
            return "truncated"
        if (status.st_size, status.st_mtime_ns) != (self.size_bytes, self.mtime_ns):
            return "overwritten or touched"  # Only reading the whole file could tell the two apart.
        return None

    def open(self) -> BinaryIO:
        """Opens the file for reading, and the caller closes it. Raises SetupError if it is gone or has changed."""
        try:
            file = self.path.open("rb")
        except OSError as error:
            raise SetupError(f"{self.path} cannot be opened again: {error.strerror}. Check it, and restart.") from None
        if self.of(file.fileno(), self.path) != self:
            file.close()
            raise SetupError(f"{self.path} has changed since its header was read. Let it be written, and restart.")
        return file
