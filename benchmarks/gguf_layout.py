"""Lays out GGUF files whose tensors are filled in afterwards, in place. The gguf package cannot write Q2_0."""

import math
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path

import attrs
import numpy as np

from strata.files.gguf_header import Entry, Tensor
from strata.kernels.sizes import round_up

_TAGS = {"uint16": 2, "uint32": 4, "int32": 5, "float32": 6, "bool": 7, "uint64": 10}


@attrs.frozen
class Layout:
    path: Path
    header: bytes
    tensors: list[Tensor]
    size_bytes: int


def _text(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()


def _value(value: object) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", 8) + _text(value)
    if isinstance(value, list):
        return struct.pack("<IIQ", 9, 8, len(value)) + b"".join(map(_text, value))
    array = np.asarray(value, {int: np.uint32, float: np.float32}.get(type(value)))
    tag = _TAGS[array.dtype.name]
    return (struct.pack("<IIQ", 9, tag, len(array)) if array.ndim else struct.pack("<I", tag)) + array.tobytes()


def _file(path: Path, metadata: Mapping[str, object], entries: Sequence[Entry]) -> Layout:
    parts = [b"GGUF", struct.pack("<IQQ", 3, len(entries), len(metadata))]
    parts += [_text(key) + _value(value) for key, value in metadata.items()]
    offsets = [0]
    for name, shape, format in entries:
        parts.append(_text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, format.id, offsets[-1]))
        offsets.append(offsets[-1] + round_up(format.bytes_for(math.prod(shape)), 32))
    header = b"".join(parts)
    header += bytes(-len(header) % 32)
    tensors = [Tensor(*entry, path, len(header) + offset) for entry, offset in zip(entries, offsets, strict=False)]
    return Layout(path, header, tensors, len(header) + offsets[-1])


def lay_out(path: Path, metadata: Mapping[str, object], shards: Sequence[Sequence[Entry]]) -> list[Layout]:
    """One file, or standard shards named after `path`. Lists in `metadata` hold texts; other arrays are NumPy's."""
    if len(shards) == 1:
        return [_file(path, metadata, shards[0])]
    counts = {"split.count": np.uint16(len(shards)), "split.tensors.count": np.int32(sum(map(len, shards)))}
    return [
        _file(
            path.with_stem(f"{path.stem}-{n + 1:05}-of-{len(shards):05}"),
            {**({} if n else metadata), "split.no": np.uint16(n), **counts},
            entries,
        )
        for n, entries in enumerate(shards)
    ]
