"""Writes a small file so that a kill or a full disk leaves the old one."""

import fcntl
import os
from pathlib import Path


def write_whole(path: Path, data: bytes) -> None:
    """Raises OSError. It does not wait for the drive, so a reader must notice what a power cut may leave.

    A folder's writers take turns with one partial file, so the next write clears away what a kill left behind.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    folder, partial = os.open(path.parent, os.O_RDONLY), path.parent / ".strata.part"
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        partial.unlink(missing_ok=True)
        with partial.open("xb") as file:
            file.write(data)
        partial.replace(path)
    except OSError:
        partial.unlink(missing_ok=True)
        raise
    finally:
        os.close(folder)
