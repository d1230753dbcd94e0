"""Decodes the bytes of a GGUF header: its counts, then its metadata, then its table of tensors.

The parser knows the file format and nothing about models. gguf_header.py checks that what it decodes adds up.

A header may be damaged, so every length in it is checked against a limit before anything is allocated. That, and
speed, is why the gguf package's reader is not used: it makes a NumPy array for each of a vocabulary's strings.
"""

import mmap
import struct
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any, NamedTuple

from gguf import GGUFValueType

from strata.errors import SetupError

MAGIC = b"GGUF"
_VERSIONS = (2, 3)  # these two lay out a little-endian file alike

# Limits for a whole header, well above the largest real one: Flash-Next's has 750,000 array items in 11 MB.
_MAX_ENTRIES = 1 << 17  # of keys, and also of tensors
_MAX_ARRAY_ITEMS = 1 << 21
_MAX_HEADER_BYTES = 1 << 26
_MAX_ARRAY_DEPTH = 4  # real files do not nest arrays at all
_MAX_AXES = 4  # ggml's limit

# Codes of the struct module.
_UINT32 = "I"
_UINT64 = "Q"
_NUMBER_CODES: dict[int, str] = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: _UINT32,
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: _UINT64,
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}
_STRING_LENGTH = struct.Struct("<" + _UINT64)
_SNIFFED_BYTES = 256  # enough to recognise what was saved in place of a GGUF file

FileBytes = bytes | mmap.mmap


class DamagedFileError(SetupError):
    """A file is not as it was published, so that downloading it again would help."""


class CutShortError(DamagedFileError):
    """A file ends before its header does, or before its last tensor does."""


class TensorRecord(NamedTuple):
    """One row of the header's table of tensors, as the file has it."""

    name: str
    shape: tuple[int, ...]
    type_id: int
    offset: int  # from the start of the tensor data, which follows the header


class HeaderParser:
    """A cursor over one header. Read `metadata()` to its end before `tensor_records()`.

    `data` is the file, or as much of its start as is at hand, and `path` is only for messages. The constructor and
    every method raise SetupError for what they cannot decode, and in particular CutShortError where `data` ends.

    With `skips_string_arrays`, such arrays come back empty, which saves most of the time that a vocabulary takes.
    """

    def __init__(self, path: PurePath, data: FileBytes, *, skips_string_arrays: bool = False) -> None:
        self._path = path
        self._data = data
        self._skips_string_arrays = skips_string_arrays
        self._array_items_left = _MAX_ARRAY_ITEMS
        self.position = len(MAGIC)

        if data[: len(MAGIC)] != MAGIC:
            found = _describe_other_file(data[:_SNIFFED_BYTES])
            raise DamagedFileError(f"{path} is not a GGUF file: {found}. Download the .gguf file itself.")
        version = self._number(_UINT32)
        if version not in _VERSIONS:
            raise SetupError(f"{path} is GGUF version {version}. Use a little-endian file of version 3.")
        self.tensor_count = self._count(_UINT64, limit=_MAX_ENTRIES)
        self._key_count = self._count(_UINT64, limit=_MAX_ENTRIES)

    def metadata(self) -> Iterator[tuple[str, Any]]:
        """Yields each key with its value, which is a number, a string or a list."""
        for _ in range(self._key_count):
            key = self._string()
            value_type = self._number(_UINT32)
            yield key, self._value(value_type, depth=0)

    def tensor_records(self) -> Iterator[TensorRecord]:
        """Yields the table of tensors. After its last row, `position` is the end of the header."""
        for _ in range(self.tensor_count):
            name = self._string()
            axes = self._count(_UINT32, limit=_MAX_AXES)
            shape = self._numbers(_UINT64, axes)
            type_id = self._number(_UINT32)
            offset = self._number(_UINT64)
            yield TensorRecord(name=name, shape=shape, type_id=type_id, offset=offset)

    def _value(self, value_type: int, depth: int) -> Any:
        if value_type in _NUMBER_CODES:
            return self._number(_NUMBER_CODES[value_type])
        if value_type == GGUFValueType.STRING:
            return self._string()
        if value_type == GGUFValueType.ARRAY and depth <= _MAX_ARRAY_DEPTH:
            return self._array(depth)
        raise damaged(self._path, f"its header has a value of unknown type {value_type} at byte {self.position:,}")

    def _array(self, depth: int) -> list[Any]:
        item_type = self._number(_UINT32)
        count = self._count(_UINT64, limit=self._array_items_left)
        self._array_items_left -= count
        if item_type in _NUMBER_CODES:
            return list(self._numbers(_NUMBER_CODES[item_type], count))
        if item_type == GGUFValueType.STRING:
            return self._strings(count, skips=self._skips_string_arrays)
        return [self._value(item_type, depth + 1) for _ in range(count)]

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        layout = struct.Struct(f"<{count}{code}")
        if self.position + layout.size > len(self._data):
            raise self._cut_short()
        values = layout.unpack_from(self._data, self.position)
        self.position += layout.size
        return values

    def _number(self, code: str) -> Any:
        return self._numbers(code, 1)[0]

    def _count(self, code: str, limit: int) -> int:
        count: int = self._number(code)
        if count > limit:
            raise damaged(self._path, f"its header claims a count of {count:,} at byte {self.position:,}")
        return count

    def _string(self) -> str:
        return self._strings(1)[0]

    def _strings(self, count: int, *, skips: bool = False) -> list[str]:
        # This loop runs 500,000 times for a vocabulary and its merges, so it works on local names.
        data = self._data
        end = self.position
        unpack_length = _STRING_LENGTH.unpack_from
        length_bytes = _STRING_LENGTH.size
        strings = []
        try:
            for _ in range(count):
                (size_bytes,) = unpack_length(data, end)
                start = end + length_bytes
                if start + size_bytes > _MAX_HEADER_BYTES:
                    raise damaged(self._path, f"its header claims a text of {size_bytes:,} bytes at byte {end:,}")
                end = start + size_bytes
                if not skips:
                    strings.append(data[start:end].decode(errors="replace"))
        except struct.error:
            raise self._cut_short() from None
        if end > len(data):
            raise self._cut_short()
        self.position = end
        return strings

    def _cut_short(self) -> CutShortError:
        return CutShortError(
            f"{self._path} is cut short: its {len(self._data):,} bytes end inside the header. Download it again."
        )


def damaged(path: PurePath, how: str) -> DamagedFileError:
    """Returns the error for a file whose header contradicts the format or itself."""
    return DamagedFileError(f"{path} is damaged: {how}. Download it again.")


def _describe_other_file(start: bytes) -> str:
    """Says what a file that is no GGUF holds instead, since that shows how its download went wrong."""
    if not start:
        return "it is empty"
    if b"<html" in start.lower() or b"<!doctype" in start.lower():
        return "it is an HTML page"
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer"
    return f"it starts with {start[:8]!r}"
