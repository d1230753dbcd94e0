"""Writes a small file so that a kill or a full disk leaves the old one."""

from pathlib import Path

from strata.kernels.system import folder_locked, remove_file, replace_file


def write_whole(path: Path, data: bytes) -> None:
    """Raises OSError. It does not wait for the drive, so a reader must notice what a power cut may leave.

    A folder's writers take turns with one partial file, so the next write clears away what a kill left behind.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.parent / ".strata.part"
    with folder_locked(path.parent):
        try:
            remove_file(partial)
            with partial.open("xb") as file:
                file.write(data)
            replace_file(partial, path)
        except OSError:
            remove_file(partial)
            raise
