"""How much RAM this process can give to a model."""

from collections.abc import Mapping
from pathlib import Path

from strata.kernels.system import linux_host


def available_ram_bytes(model_sizes: Mapping[Path, int] | None = None, root: Path = linux_host.ROOT) -> int:
    """Returns the room under the tightest of the machine's and the cgroups' bounds. The file cache counts as free.

    Files on a tmpfs cannot be dropped from RAM, so they do not count as free. The model's own files are the exception,
    because they are in the very RAM that the model would be read into. `model_sizes` gives their bytes by real path.
    """
    resident_bytes = sum(size for path, size in (model_sizes or {}).items() if linux_host.is_in_ram(path, root))
    rooms = (bound.free_bytes + min(resident_bytes, bound.shared_bytes) for bound in linux_host.memory_bounds(root))
    return max(min(rooms), 0)
