"""Where Strata keeps its files."""

import os
from pathlib import Path

from strata.kernels.system import user_cache_folder


def cache_folder() -> Path:
    """Returns the folder for downloads, converted models and compiled kernels. It may not exist yet."""
    if folder := os.environ.get("STRATA_CACHE"):
        return Path(folder).expanduser()
    return user_cache_folder() / "strata"
