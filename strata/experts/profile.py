"""Reads and writes an expert profile: a ranking of experts, hottest first, in the C++ Strata's format.

The file is little-endian. It holds "STRP"; a u32 each for the version, the layers, the experts of a layer, the slots
and n; n pairs of u16 for a layer and an expert; and then an i32 for each expert, its rank or -1, which readers ignore.
"""

import hashlib
import struct
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from strata.errors import SetupError
from strata.files.shards import ModelFiles
from strata.kernels.system.whole_file import write_whole
from strata.machine.folders import cache_folder
from strata.program.program import Shape

Ranking = NDArray[np.intp]  # experts by their numbers, which are layer * experts + expert

_MAGIC = b"STRP"
_VERSION = 1
_HEADER = struct.Struct("<4s5I")
_ENTRY = np.dtype([("layer", "<u2"), ("expert", "<u2")])
_UNRANKED = -1


def learned_path(files: ModelFiles) -> Path:
    """Returns where a model's own ranking is kept between runs. The name stays the same if the model is moved."""
    tensors = repr([(tensor.name, tensor.shape, tensor.format.id) for tensor in files.tensors.values()])
    digest = hashlib.sha256(tensors.encode()).hexdigest()[:12]
    return cache_folder() / "profiles" / f"{files.name}-{digest}.bin"


def read_profile(path: Path, shape: Shape) -> Ranking:
    """Raises SetupError unless the file is a whole profile for a model of this shape."""

    def refused(why: str) -> SetupError:
        return SetupError(f"{path} is no expert profile for this model: {why}. Name another --expert-profile, or none.")

    try:
        with path.open("rb") as file:
            header = file.read(_HEADER.size).ljust(_HEADER.size)
            magic, version, layers, experts, _slots, count = _HEADER.unpack(header)
            if (magic, version) != (_MAGIC, _VERSION):
                raise refused(f"it does not start with STRP and version {_VERSION}")
            if (layers, experts) != (shape.layers, shape.experts):
                raise refused(f"it has {layers} layers of {experts} experts, not {shape.layers} of {shape.experts}")
            data = file.read(_ENTRY.itemsize * min(count, layers * experts))
    except OSError as error:
        raise refused(error.strerror or str(error)) from None
    if len(data) < _ENTRY.itemsize * count:
        raise refused("it is cut short")

    entries = np.frombuffer(data, _ENTRY)
    if (entries["layer"] >= layers).any() or (entries["expert"] >= experts).any():
        raise refused("it names an expert that does not exist")
    numbers = entries["layer"].astype(np.intp) * experts + entries["expert"]
    without_repeats = dict.fromkeys(numbers.tolist())
    return np.array(list(without_repeats), np.intp)


def write_profile(path: Path, shape: Shape, ranking: Ranking, slots: int) -> None:
    """Raises OSError, and then leaves the old file as it was."""
    header = _HEADER.pack(_MAGIC, _VERSION, shape.layers, shape.experts, slots, len(ranking))
    entries = np.zeros(len(ranking), _ENTRY)
    entries["layer"], entries["expert"] = np.divmod(ranking, shape.experts)
    ranks = np.full(shape.layers * shape.experts, _UNRANKED, "<i4")
    ranks[ranking] = np.arange(len(ranking))
    write_whole(path, header + entries.tobytes() + ranks.tobytes())
