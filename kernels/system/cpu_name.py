"""Asks the operating system what the processor is called."""

import re
from pathlib import Path


def cpu_name() -> str | None:
    """Returns the first processor's model name, or None if the system does not state one."""
    try:
        info = Path("/proc/cpuinfo").read_text()
    except OSError:
        return None
    found = re.search(r"model name\s*: (.*)", info)
    return found[1] if found else None
