"""How much RAM this process can give to a model."""

from collections.abc import Mapping
from pathlib import Path

from strata.kernels import system


def available_ram_bytes(model_sizes: Mapping[Path, int] | None = None) -> int:
    """Returns the RAM that is unused or holds only the file cache, within the limits that this process has.

    `model_sizes` gives the bytes of the model's files by real path, since those on a RAM disk are in RAM already.
    """
    return system.available_ram_bytes(model_sizes or {})
