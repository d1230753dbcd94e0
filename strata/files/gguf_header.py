"""Reads the header of one GGUF file, and checks that its tensors have known formats and lie where they should.

gguf_parser.py decodes the bytes, and shards.py joins the headers of a model's files. The runtime maps the weights by
the offsets given here, and trusts them.
"""

import contextlib
import itertools
import math
import mmap
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from strata.errors import SetupError
from strata.files import engram
from strata.files.gguf_parser import CutShortError, FileBytes, HeaderParser, TensorRecord, damaged
from strata.files.identity import FileIdentity
from strata.files.links import followed
from strata.kernels.formats import FORMATS, FORMATS_BY_ID, Format
from strata.kernels.sizes import round_up

# GGUF's rules for the key general.alignment, to which the data and each tensor are padded.
_DEFAULT_ALIGNMENT_BYTES = 32
_ALIGNMENT_UNIT_BYTES = 8

# NumPy has no BF16, which is the upper half of an F32, so that format is read as integers.
_FLOAT_DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}

# The name, shape and format of a tensor that has no place in a file yet. They are the first fields of a Tensor.
Entry = tuple[str, tuple[int, ...], Format]


@attrs.frozen
class Tensor:
    """A tensor's shape and format, and where its bytes are. It holds none of the bytes."""

    name: str
    shape: tuple[int, ...]  # the contiguous axis first
    format: Format
    path: Path  # as the user named it
    offset: int  # in bytes, from the start of the file
    file: FileIdentity | None = None  # None for a tensor that is only laid out, and was not read from a file

    @property
    def size_bytes(self) -> int:
        return self.format.bytes_for(math.prod(self.shape))


@attrs.frozen
class Header:
    """The contents of one file's header, with the tensors in the order of their bytes."""

    metadata: dict[str, Any]
    tensors: list[Tensor]


@contextlib.contextmanager
def mapped(path: Path) -> Iterator[tuple[FileIdentity, FileBytes]]:
    """Maps a file for as long as its header is parsed. Raises SetupError if it cannot be read."""
    real_path = followed(path)
    try:
        with real_path.open("rb") as file:
            identity = FileIdentity.of(file.fileno(), real_path)
            if identity.size_bytes == 0:  # an empty file cannot be mapped
                yield identity, b""
                return
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                yield identity, data
    except OSError as error:
        raise SetupError(f"{real_path} cannot be read: {error.strerror}. Check the path and its permissions.") from None


def read_header(path: Path) -> Header:
    """Reads a file's header. Raises SetupError unless the file is a whole GGUF of known weight types."""
    with mapped(path) as (identity, data):
        parser = HeaderParser(path, data)
        metadata = dict(parser.metadata())
        records = sorted(parser.tensor_records(), key=lambda record: record.offset)

    if engram.OLD_LAYOUT_KEY in metadata:  # Such a file has integer tensors, which would be refused less helpfully.
        raise engram.old_layout_error(path)
    alignment_bytes = _alignment_bytes(path, metadata)
    data_start = round_up(parser.position, alignment_bytes)
    tensors = [
        Tensor(
            name=record.name,
            shape=record.shape,
            format=_format_of(path, record),
            path=path,
            offset=data_start + record.offset,
            file=identity,
        )
        for record in records
    ]
    if tensors:
        _check_layout(path, tensors, data_start, alignment_bytes)
        _check_length(path, tensors[-1], identity.size_bytes)
    return Header(metadata, tensors)


def _alignment_bytes(path: Path, metadata: dict[str, Any]) -> int:
    alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT_BYTES)
    if not isinstance(alignment, int) or alignment <= 0 or alignment % _ALIGNMENT_UNIT_BYTES:
        raise damaged(path, f"its general.alignment is no multiple of {_ALIGNMENT_UNIT_BYTES}")
    return alignment


def unknown_type_error(path: PurePath | str, record: TensorRecord) -> SetupError:
    """Returns the error for a tensor whose weight type is not in FORMATS_BY_ID."""
    return SetupError(
        f"{path}: tensor {record.name!r} has weight type {record.type_id}, which Strata does not know. "
        f"Use a quantisation made of {', '.join(FORMATS)}."
    )


def _format_of(path: Path, record: TensorRecord) -> Format:
    """Returns a tensor's format, after checking that its rows are whole quant blocks of that format."""
    if record.type_id not in FORMATS_BY_ID:
        raise unknown_type_error(path, record)
    format = FORMATS_BY_ID[record.type_id]
    shape = list(record.shape)
    if not shape or 0 in shape or shape[0] % format.block_weights:
        raise damaged(path, f"tensor {record.name!r} of shape {shape} is not made of whole {format.name} blocks")
    return format


def _check_layout(path: Path, tensors: list[Tensor], data_start: int, alignment_bytes: int) -> None:
    """Checks that the tensors follow each other with nothing but padding between them.

    Forks of llama.cpp give the same type ids to other formats. The room that a tensor takes is the only sign of that.
    """
    if tensors[0].offset != data_start:
        raise damaged(path, f"its first tensor, {tensors[0].name!r}, is not at the start of its data")
    if len({tensor.name for tensor in tensors}) < len(tensors):
        raise damaged(path, "two of its tensors have one name")
    for tensor, following in itertools.pairwise(tensors):
        room_bytes = following.offset - tensor.offset
        if room_bytes != round_up(tensor.size_bytes, alignment_bytes):
            raise SetupError(
                f"{path}: tensor {tensor.name!r} has {room_bytes:,} bytes, but as type {tensor.format.id} "
                f"({tensor.format.name}) it needs {tensor.size_bytes:,}. The file is damaged or uses another "
                "program's weight types. Download a standard GGUF."
            )


def _check_length(path: Path, last: Tensor, file_bytes: int) -> None:
    needed_bytes = last.offset + last.size_bytes
    if needed_bytes > file_bytes:
        raise CutShortError(
            f"{path} is cut short: it has {file_bytes:,} bytes and needs {needed_bytes:,}. Download it again."
        )


def read_floats(tensor: Tensor) -> NDArray[np.float32]:
    """Reads a small F32, F16 or BF16 tensor into a flat array.

    Raises SetupError if its file has changed since the header was read.
    """
    assert tensor.file, "the tensor was only laid out"
    with tensor.file.open() as file:
        values = np.fromfile(file, _FLOAT_DTYPES[tensor.format.name], math.prod(tensor.shape), offset=tensor.offset)
    if tensor.format.name == "BF16":
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32)
