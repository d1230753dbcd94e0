"""Link files, by which a folder of the cache uses a file that lies elsewhere, without a copy.

NAME.link holds the absolute path of the file that stands for NAME. A symbolic link would need privileges on Windows,
and a hard link cannot reach another drive.
"""

import os
from pathlib import Path

from strata.kernels.system import remove_file
from strata.kernels.system.whole_file import write_whole

SUFFIX = ".link"


def _link_file(path: Path) -> Path:
    return path.with_name(path.name + SUFFIX)


def followed(path: Path) -> Path:
    """Returns the file that stands for `path`. That is `path` itself if it exists, or has no readable link file."""
    try:
        if path.exists():
            return path
        return Path(os.fsdecode(_link_file(path).read_bytes()))
    except (OSError, ValueError):
        return path


def write_link(path: Path, target: Path) -> None:
    """Makes `target` stand for `path`. Raises OSError."""
    write_whole(_link_file(path), os.fsencode(target.absolute()))


def remove_with_link(path: Path) -> None:
    """Removes a file or its link file, whichever exists. The file that a link names stays. Raises OSError."""
    remove_file(path)
    remove_file(_link_file(path))
