"""A ranking of experts, hottest first, in the C++ Strata's expert-profile.bin format.

Little-endian: "STRP"; u32 version, layers, experts, slots, n; n pairs of u16 layer and expert; then an i32 for each
expert with its rank or -1, which readers ignore.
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

_HEADER, _VERSION = struct.Struct("<4s5I"), 1
Ranking = NDArray[np.intp]  # of layer * experts + expert


def learned_path(files: ModelFiles) -> Path:
    """Where a model's own ranking is kept between runs. The name is the same if the model is moved."""
    tensors = repr([(tensor.name, tensor.shape, tensor.format.id) for tensor in files.tensors.values()])
    return cache_folder() / "profiles" / f"{files.name}-{hashlib.sha256(tensors.encode()).hexdigest()[:12]}.bin"


def read_profile(path: Path, shape: Shape) -> Ranking:
    def refused(why: str) -> SetupError:
        return SetupError(f"{path} is no expert profile for this model: {why}. Name another --expert-profile, or none.")

    try:
        with path.open("rb") as file:
            magic, version, layers, experts, _, count = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size))
            if (magic, version) != (b"STRP", _VERSION):
                raise refused(f"it does not start with STRP and version {_VERSION}")
            if (layers, experts) != (shape.layers, shape.experts):
                raise refused(f"it has {layers} layers of {experts} experts, not {shape.layers} of {shape.experts}")
            data = file.read(4 * min(count, layers * experts))
    except OSError as error:
        raise refused(error.strerror or str(error)) from None
    if len(data) < 4 * count:
        raise refused("it is cut short")
    layer, expert = np.frombuffer(data, "<u2").reshape(-1, 2).astype(np.intp).T
    if (layer >= layers).any() or (expert >= experts).any():
        raise refused("it names an expert that does not exist")
    return np.array(list(dict.fromkeys((layer * experts + expert).tolist())), np.intp)


def write_profile(path: Path, shape: Shape, ranking: Ranking, slots: int) -> None:
    ranks = np.full(shape.layers * shape.experts, -1, "<i4")
    ranks[ranking] = np.arange(len(ranking))
    pairs = np.stack(np.divmod(ranking, shape.experts), axis=1).astype("<u2")
    header = _HEADER.pack(b"STRP", _VERSION, shape.layers, shape.experts, slots, len(ranking))
    write_whole(path, header + pairs.tobytes() + ranks.tobytes())
