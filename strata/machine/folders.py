"""Where Strata keeps its files."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """Returns the folder for downloads, converted models and compiled kernels. It may not exist yet."""
    if folder := os.environ.get("STRATA_CACHE"):
        return Path(folder).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "strata"
