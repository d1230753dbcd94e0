"""How much RAM this process can give to a model."""

import logging
from collections.abc import Mapping
from pathlib import Path

from strata.kernels import system
from strata.kernels.sizes import GIB

log = logging.getLogger(__name__)


def available_ram_bytes(model_sizes: Mapping[Path, int] | None = None) -> int:
    """Returns the RAM that is unused or holds only the file cache, within the limits that this process has.

    `model_sizes` gives the bytes of the model's files by real path, since those on a RAM disk are in RAM already.
    """
    return system.available_ram_bytes(model_sizes or {})


def warn_if_commit_is_short(needed_bytes: int) -> None:
    """Warns if the system cannot promise this much memory now. Windows may yet find it, by enlarging its page file."""
    left_bytes = system.available_commit_bytes()
    if needed_bytes > left_bytes:
        log.warning(
            "this start commits %.1f GiB, its VRAM included, but RAM and the page file have %.1f GiB left. "
            "If it fails for lack of memory, enlarge the page file or lower --conversation-cache-mib",
            needed_bytes / GIB,
            left_bytes / GIB,
        )
