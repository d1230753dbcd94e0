"""Reads and checks the header of one GGUF file."""

import itertools
import math
import mmap
import struct
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from strata.errors import SetupError
from strata.files.identity import FileIdentity
from strata.kernels.formats import FORMATS, FORMATS_BY_ID, Format
from strata.kernels.sizes import round_up

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
# Of a whole header. Flash-Next's has 750,000 items in 11 MB.
_MAX_ENTRIES, _MAX_ITEMS, _MAX_HEADER_BYTES = 1 << 17, 1 << 21, 1 << 26
_AGAIN = "Download it again."
Entry = tuple[str, tuple[int, ...], Format]  # a Tensor that has no place yet


@attrs.frozen
class Tensor:
    name: str
    shape: tuple[int, ...]  # the contiguous axis first
    format: Format
    path: Path  # as the user named it
    offset: int
    file: FileIdentity | None = None  # None for a tensor that is only laid out, and was not read from a file

    @property
    def size_bytes(self) -> int:
        return self.format.bytes_for(math.prod(self.shape))


@attrs.frozen
class Header:
    metadata: dict[str, Any]
    tensors: list[Tensor]


class _Reader:
    def __init__(self, path: Path, file: FileIdentity, data: mmap.mmap) -> None:
        self.file = file
        self.path, self.data, self.at, self.items_left = path, data, 4, _MAX_ITEMS

    def damaged(self, how: str) -> SetupError:
        return SetupError(f"{self.path} is damaged: {how}. {_AGAIN}")

    def numbers(self, codes: str) -> tuple[Any, ...]:
        values = struct.unpack_from("<" + codes, self.data, self.at)
        self.at += struct.calcsize("<" + codes)
        return values

    def count(self, most: int, code: str = "Q") -> int:
        count: int = self.numbers(code)[0]
        if count > most:
            raise self.damaged(f"its header claims a count of {count:,} at byte {self.at:,}")
        return count

    def strings(self, count: int) -> list[str]:
        data, at, length, strings = self.data, self.at, struct.Struct("<Q").unpack_from, []
        for _ in range(count):
            (size,) = length(data, at)
            at += 8 + size
            if at > _MAX_HEADER_BYTES:
                raise self.damaged(f"its header claims a text of {size:,} bytes at byte {at - 8 - size:,}")
            strings.append(data[at - size : at].decode(errors="replace"))
        self.at = at
        self.numbers("")  # fails past the end of the file
        return strings

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind in _NUMBERS:
            return self.numbers(_NUMBERS[kind])[0]
        if kind == _STRING:
            return self.strings(1)[0]
        if kind != _ARRAY or depth > 4:
            raise self.damaged(f"its header has a value of unknown type {kind} at byte {self.at:,}")
        kind, count = self.numbers("I")[0], self.count(self.items_left)
        self.items_left -= count
        if kind in _NUMBERS:
            return list(self.numbers(f"{count}{_NUMBERS[kind]}"))
        return self.strings(count) if kind == _STRING else [self.value(kind, depth + 1) for _ in range(count)]

    def tensor(self) -> Tensor:
        name = self.strings(1)[0]
        *shape, kind, offset = self.numbers(f"{self.count(4, 'I')}QIQ")
        if kind not in FORMATS_BY_ID:
            raise SetupError(
                f"{self.path}: tensor {name!r} has weight type {kind}, which Strata does not know. "
                f"Use a quantisation made of {', '.join(FORMATS)}."
            )
        format = FORMATS_BY_ID[kind]
        if not shape or not all(shape) or shape[0] % format.block_weights:
            raise self.damaged(f"tensor {name!r} of shape {shape} is not made of whole {format.name} blocks")
        return Tensor(name, tuple(shape), format, self.path, offset, self.file)

    def header(self) -> Header:
        (version,) = self.numbers("I")
        if version not in (2, 3):
            raise SetupError(f"{self.path} is GGUF version {version}. Use a little-endian file of version 3.")
        tensor_count, key_count = self.count(_MAX_ENTRIES), self.count(_MAX_ENTRIES)
        metadata = {self.strings(1)[0]: self.value(self.numbers("I")[0]) for _ in range(key_count)}
        tensors = sorted((self.tensor() for _ in range(tensor_count)), key=lambda tensor: tensor.offset)
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 8 or alignment % 8:
            raise self.damaged("its general.alignment is no multiple of 8")
        if tensors and tensors[0].offset:
            raise self.damaged(f"its first tensor, {tensors[0].name!r}, is not at the start of its data")
        if len({tensor.name for tensor in tensors}) < len(tensors):
            raise self.damaged("two of its tensors have one name")
        for tensor, following in itertools.pairwise(tensors):
            if (room := following.offset - tensor.offset) != round_up(tensor.size_bytes, alignment):
                raise SetupError(
                    f"{self.path}: tensor {tensor.name!r} has {room:,} bytes, but as type {tensor.format.id} "
                    f"({tensor.format.name}) it needs {tensor.size_bytes:,}. The file is damaged or uses another "
                    "program's weight types. Download a standard GGUF."
                )
        start = round_up(self.at, alignment)
        needed = max((start + tensor.offset + tensor.size_bytes for tensor in tensors), default=0)
        if needed > len(self.data):
            raise SetupError(
                f"{self.path} is cut short: it has {len(self.data):,} bytes and needs {needed:,}. {_AGAIN}"
            )
        return Header(metadata, [attrs.evolve(tensor, offset=start + tensor.offset) for tensor in tensors])


def read_header(path: Path) -> Header:
    """Raises SetupError unless the file is a whole GGUF of known weight types."""
    try:
        with path.open("rb") as file:
            identity = FileIdentity.of(file.fileno(), path)
            start = file.read(256)
            if not start.startswith(b"GGUF"):
                raise SetupError(f"{path} is not a GGUF file: {_describe(start)}. Download the .gguf file itself.")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Reader(path, identity, data).header()
    except struct.error:
        size = path.stat().st_size
        raise SetupError(f"{path} is cut short: its {size:,} bytes end inside the header. {_AGAIN}") from None
    except OSError as error:
        raise SetupError(f"{path} cannot be read: {error.strerror}. Check the path and its permissions.") from None


def _describe(start: bytes) -> str:
    if b"<html" in start.lower() or b"<!doctype" in start.lower():
        return "it is an HTML page"
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer"
    return f"it starts with {start[:8]!r}" if start else "it is empty"


def read_floats(tensor: Tensor) -> "np.ndarray[Any, np.dtype[np.float32]]":
    """Reads a small F32, F16 or BF16 tensor. Raises SetupError if its file has changed since the header was read."""
    assert tensor.file, "the tensor was only laid out"
    kind = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}[tensor.format.name]
    with tensor.file.open() as file:
        values = np.fromfile(file, kind, math.prod(tensor.shape), offset=tensor.offset)
    return (values.astype(np.uint32) << 16).view(np.float32) if kind == "<u2" else values.astype(np.float32)
