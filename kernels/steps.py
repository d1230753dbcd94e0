"""A forward pass as data: steps over buffers that have no address yet. Either back end can run it."""

import ctypes
import enum
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from strata.kernels import abi
from strata.kernels.formats import Format


class Kind(enum.Enum):
    """What a buffer holds, which decides where it lives."""

    WEIGHTS = "dense weights"
    CONSTANT = "norms and codebooks"  # on both sides
    KV = "KV pages"  # these three and ARENA have no size of their own: the memory plan places them in the arena
    INDEX = "indexer keys"
    STATE = "sequence state"
    SCRATCH = "working buffers"
    SHARED = "embedding and exchange"  # RAM that the GPU can reach
    EXPERTS = "experts"
    ARENA = "expert cache"
    FILE = "n-gram table"  # its address is a file descriptor


@attrs.frozen(eq=False)
class Buffer:
    kind: Kind
    size_bytes: int

    def at(self, offset: int = 0) -> "Pointer":
        return Pointer(self, offset)


@attrs.frozen
class Pointer:
    buffer: Buffer
    offset: int

    def __add__(self, offset: int) -> "Pointer":
        return Pointer(self.buffer, self.offset + offset)


@attrs.frozen
class Matrix:
    data: Pointer
    codebook: Pointer | None
    format: Format
    rows: int
    columns: int

    @property
    def row_bytes(self) -> int:
        return self.format.bytes_for(self.columns)

    @property
    def size_bytes(self) -> int:
        return self.rows * self.row_bytes

    def slice(self, first: int, rows: int) -> "Matrix":
        return attrs.evolve(self, data=self.data + first * self.row_bytes, rows=rows)


Addresses = Callable[[Buffer], int]


@attrs.frozen(eq=False)
class Step:
    """One step of steps.h or prompt.h. Fields that are left out, or None, are zero."""

    name: str
    struct: type[ctypes.Structure]
    fields: Mapping[str, Any]
    label: str = ""  # tells projections apart in reports
    drafts: bool = False  # whether it belongs to the draft layer

    def __getitem__(self, field: str) -> Any:
        return self.fields.get(field) or 0

    def with_fields(self, **fields: object) -> "Step":
        return attrs.evolve(self, fields={**self.fields, **fields})

    def shapes(self) -> dict[str, int]:
        """The i32 fields, under the names that CUDA kernels know them by."""
        return {name.upper(): int(self[name]) for name, kind, *_ in self.struct._fields_ if kind is ctypes.c_int32}

    def pack(self, address: Addresses) -> ctypes.Structure:
        def raw(value: object) -> Any:
            match value:
                case Pointer(buffer, offset):
                    return address(buffer) + offset
                case Matrix(data, codebook, format, rows, columns):
                    return abi.Matrix(
                        data=raw(data),
                        codebook=raw(codebook),
                        type=format.id,
                        rows=rows,
                        columns=columns,
                        row_bytes=value.row_bytes,
                    )
                case Step():
                    return value.pack(address)
                case tuple():
                    return tuple(map(raw, value))
            return value or 0

        packed = self.struct()
        for name, value in self.fields.items():
            if value is not None:
                setattr(packed, name, raw(value))
        return packed
