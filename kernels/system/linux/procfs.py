"""Reads /proc and /sys.

The functions that do so take a `root`, under which a test can lay out the files of another machine.
"""

import re
from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")


def read_entry(path: Path) -> str:
    """Returns the text of a file in /proc or /sys, or an empty text if this kernel does not have the file."""
    try:
        return path.read_text(errors="replace").strip("\n\0")  # some kernels end their CPU lists with a null
    except OSError:
        return ""


def cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yields the folders of this process's cgroups and of all their ancestors, since each may set a limit."""
    for controllers, own in re.findall(r"^\d+:(.*?):/(.*)", read_entry(root / "proc/self/cgroup"), re.MULTILINE):
        if not controllers:  # v2 has one hierarchy for all controllers
            mount = root / "sys/fs/cgroup"
        elif controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / controller
        else:
            continue
        for folder in (own, *Path(own).parents):
            yield mount / folder
