"""Lays out GGUF files whose tensors are filled in afterwards, in place. The gguf package cannot write Q2_0."""

import math
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path

import attrs
import numpy as np
from gguf import GGUF_DEFAULT_ALIGNMENT, GGUFValueType

from strata.files.gguf_header import Entry, Tensor
from strata.kernels.sizes import round_up

_GGUF_VERSION = 3
_VALUE_TYPES_BY_DTYPE = {
    "uint16": GGUFValueType.UINT16,
    "uint32": GGUFValueType.UINT32,
    "int32": GGUFValueType.INT32,
    "float32": GGUFValueType.FLOAT32,
    "bool": GGUFValueType.BOOL,
    "uint64": GGUFValueType.UINT64,
}
# Python's numbers have no width, so they get the one that published models use.
_DTYPES_OF_NUMBERS = {int: np.uint32, float: np.float32}


@attrs.frozen
class Layout:
    """Where everything goes in one GGUF file. Nothing has been written yet: that is left to the caller."""

    path: Path
    header: bytes  # the start of the file, padded up to the first tensor
    tensors: list[Tensor]
    size_bytes: int


def _encode_text(text: str) -> bytes:
    encoded = text.encode()
    return struct.pack("<Q", len(encoded)) + encoded


def _encode_array_head(element_type: GGUFValueType, count: int) -> bytes:
    return struct.pack("<IIQ", GGUFValueType.ARRAY, element_type, count)


def _encode_value(value: object) -> bytes:
    """Returns a metadata value, preceded by its type."""
    if isinstance(value, str):
        return struct.pack("<I", GGUFValueType.STRING) + _encode_text(value)
    if isinstance(value, list):
        return _encode_array_head(GGUFValueType.STRING, len(value)) + b"".join(map(_encode_text, value))
    numbers = np.asarray(value, _DTYPES_OF_NUMBERS.get(type(value)))
    value_type = _VALUE_TYPES_BY_DTYPE[numbers.dtype.name]
    if numbers.ndim == 0:
        return struct.pack("<I", value_type) + numbers.tobytes()
    return _encode_array_head(value_type, len(numbers)) + numbers.tobytes()


def _lay_out_file(path: Path, metadata: Mapping[str, object], entries: Sequence[Entry]) -> Layout:
    parts = [b"GGUF", struct.pack("<IQQ", _GGUF_VERSION, len(entries), len(metadata))]
    parts += [_encode_text(key) + _encode_value(value) for key, value in metadata.items()]

    offsets = []  # from the end of the header
    data_bytes = 0
    for name, shape, format in entries:
        parts.append(_encode_text(name))
        parts.append(struct.pack(f"<I{len(shape)}Q", len(shape), *shape))
        parts.append(struct.pack("<IQ", format.id, data_bytes))
        offsets.append(data_bytes)
        data_bytes += round_up(format.bytes_for(math.prod(shape)), GGUF_DEFAULT_ALIGNMENT)

    header = b"".join(parts)
    header = header.ljust(round_up(len(header), GGUF_DEFAULT_ALIGNMENT), b"\0")
    tensors = [Tensor(*entry, path, len(header) + offset) for entry, offset in zip(entries, offsets, strict=True)]
    return Layout(path, header, tensors, size_bytes=len(header) + data_bytes)


def lay_out(path: Path, metadata: Mapping[str, object], shards: Sequence[Sequence[Entry]]) -> list[Layout]:
    """Lays out one file at `path`, or several shards that are named after it in the standard way.

    A list in `metadata` must hold texts. An array of numbers must be NumPy's.
    """
    if len(shards) == 1:
        return [_lay_out_file(path, metadata, shards[0])]
    layouts = []
    for index, entries in enumerate(shards):
        shard_metadata = dict(metadata) if index == 0 else {}
        shard_metadata["split.no"] = np.uint16(index)
        shard_metadata["split.count"] = np.uint16(len(shards))
        shard_metadata["split.tensors.count"] = np.int32(sum(map(len, shards)))
        shard_path = path.with_stem(f"{path.stem}-{index + 1:05}-of-{len(shards):05}")
        layouts.append(_lay_out_file(shard_path, shard_metadata, entries))
    return layouts
