"""Where Strata keeps its files."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """Where downloads, converted models and compiled kernels are kept."""
    if folder := os.environ.get("STRATA_CACHE"):
        return Path(folder).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "strata"
