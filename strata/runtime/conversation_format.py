"""The files of a conversation folder, and the identity of the model that they belong to.

docs/conversations.md describes the format. A block is the raw bytes of one frame, and is named by their SHA-256. A
manifest has the tokens of some checkpoints, and names their blocks.

Raise VERSION with any change to this, or to what the bytes of a KV page or of the recurrent state mean.
"""

import functools
import hashlib
import io
import json
import struct
from typing import Self

import attrs
import numpy as np

from strata.files.gguf_header import Tensor
from strata.files.identity import FileIdentity
from strata.kernels import abi
from strata.kernels.sizes import MIB, ceil_div
from strata.kernels.threads import CancellationCheck
from strata.planning.blueprint import Blueprint
from strata.scheduling.prefix_cache import resume_position
from strata.scheduling.prompt import Prompt

VERSION = 1
_MAGIC = b"STRC"
_DIGEST_BYTES = 32
_TOKEN = np.dtype("<i4")
# The magic, the version, the model's identity, the bytes of a page's block and of a state's, and the checkpoints.
_HEADER = struct.Struct(f"<4sI{_DIGEST_BYTES}s3I")
_CHECKPOINT = struct.Struct("<4I")  # its tokens, its base, its settled tokens and its blocks of state
_SAMPLE_BYTES = 4096  # of each tensor
_MOST_HEADER_BYTES = 64 * MIB  # Tensors that are not used may lie between the header and the first that is.


class DamagedError(Exception):
    """A file of the folder is not what was written."""


def digest_of(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


@attrs.frozen(eq=False)
class DiskCheckpoint:
    """A Checkpoint as a manifest has it, with the digest of a block in the place of each frame."""

    prompt: Prompt
    base: int
    settled: int
    pages: tuple[bytes, ...]
    state: tuple[bytes, ...]

    @property
    def position(self) -> int:
        return len(self.prompt) - 1

    def resumes_at(self, prompt: Prompt) -> int:
        return resume_position(self.prompt, self.base, prompt)

    def up_to(self, position: int) -> Self:
        """Returns as much of this checkpoint as is needed to resume at a position that it serves."""
        return attrs.evolve(
            self,
            prompt=self.prompt.prefix(position + 1),
            settled=min(self.settled, position),
            pages=self.pages[: ceil_div(position, abi.PAGE_TOKENS)],
        )


@attrs.frozen
class Layout:
    """Whose blocks a manifest names, and how large they are."""

    model: bytes  # see `identify`
    page_bytes: int
    state_bytes: int


@attrs.frozen(eq=False, slots=False)
class Manifest:
    """The contents of one manifest file."""

    layout: Layout
    checkpoints: tuple[DiskCheckpoint, ...]

    @functools.cached_property
    def block_bytes(self) -> dict[bytes, int]:
        """The size of each block that it names, by the block's digest."""
        sizes: dict[bytes, int] = {}
        for checkpoint in self.checkpoints:
            sizes |= dict.fromkeys(checkpoint.pages, self.layout.page_bytes)
            sizes |= dict.fromkeys(checkpoint.state, self.layout.state_bytes)
        return sizes

    @property
    def size_bytes(self) -> int:
        """The size of the file itself."""
        size_bytes = _HEADER.size + _DIGEST_BYTES
        for checkpoint in self.checkpoints:
            blocks = len(checkpoint.pages) + len(checkpoint.state)
            size_bytes += _CHECKPOINT.size + len(checkpoint.prompt) * _TOKEN.itemsize + blocks * _DIGEST_BYTES
        return size_bytes

    def encode(self) -> bytes:
        layout = self.layout
        count = len(self.checkpoints)
        parts = [_HEADER.pack(_MAGIC, VERSION, layout.model, layout.page_bytes, layout.state_bytes, count)]
        for checkpoint in self.checkpoints:
            tokens = checkpoint.prompt.keys.astype(_TOKEN)
            parts.append(_CHECKPOINT.pack(len(tokens), checkpoint.base, checkpoint.settled, len(checkpoint.state)))
            parts += [tokens.tobytes(), *checkpoint.pages, *checkpoint.state]
        body = b"".join(parts)
        return body + digest_of(body)

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """Raises DamagedError unless the bytes are a whole manifest of this version."""
        body = data[:-_DIGEST_BYTES]
        if digest_of(body) != data[-_DIGEST_BYTES:]:
            raise DamagedError("its checksum is wrong")
        stream = io.BytesIO(body)
        magic, version, model, page_bytes, state_bytes, count = _HEADER.unpack(_read(stream, _HEADER.size))
        if (magic, version) != (_MAGIC, VERSION) or not count:
            raise DamagedError(f"it is no manifest of version {VERSION}")
        return cls(Layout(model, page_bytes, state_bytes), tuple(_read_checkpoint(stream) for _ in range(count)))


def _read(stream: io.BytesIO, size_bytes: int) -> bytes:
    data = stream.read(size_bytes)
    if len(data) != size_bytes:
        raise DamagedError("it is cut short")
    return data


def _read_checkpoint(stream: io.BytesIO) -> DiskCheckpoint:
    length, base, settled, state_blocks = _CHECKPOINT.unpack(_read(stream, _CHECKPOINT.size))
    tokens = np.frombuffer(_read(stream, length * _TOKEN.itemsize), _TOKEN)
    pages = tuple(_read(stream, _DIGEST_BYTES) for _ in range(ceil_div(length - 1, abi.PAGE_TOKENS)))
    state = tuple(_read(stream, _DIGEST_BYTES) for _ in range(state_blocks))
    return DiskCheckpoint(Prompt.of(tokens), base, settled, pages, state)


def identify(blueprint: Blueprint, check_cancelled: CancellationCheck) -> Layout:
    """Returns the layout of a model's blocks. Raises SetupError or OSError if its files cannot be read.

    The identity covers the weights, and each setting that changes what is stored for the same tokens. It does not cover
    the files' names, the context or the memory plan.
    """
    program = blueprint.program
    limits = program.limits
    with blueprint.files.path.open("rb") as first_shard:  # It has the metadata, and may have no tensor.
        tensors_by_file = {FileIdentity.of(first_shard.fileno(), blueprint.files.path): set[Tensor]()}
    for tensor in program.tensors.values():
        assert tensor.file
        tensors_by_file.setdefault(tensor.file, set()).add(tensor)
    facts = {
        "files": sorted(_fingerprint(file, tensors, check_cancelled) for file, tensors in tensors_by_file.items()),
        "back_end": "gpu" if blueprint.has_gpu else "cpu",
        "kv": limits.kv,
        "lossy_routing": [limits.route_tail_skip, float(limits.route_resident)],
        "sizes": [program.slot_bytes, program.page_bytes, program.frame_bytes],
        "layer_states": [[part.start, part.stop] for part in program.layer_states],
    }
    return Layout(digest_of(json.dumps(facts).encode()), program.frame_bytes, program.page_bytes)


def _fingerprint(file: FileIdentity, tensors: set[Tensor], check_cancelled: CancellationCheck) -> str:
    """Hashes a file's size, its time of change, its header and the middle of each tensor.

    To read all of a model would take minutes. The time shows any edit, and the samples tell models apart where a
    store gives all files one time.
    """
    fingerprint = hashlib.sha256(struct.pack("<2q", file.size_bytes, file.mtime_ns))
    offsets = sorted(tensor.offset + tensor.size_bytes // 2 for tensor in tensors)
    header_bytes = min([_MOST_HEADER_BYTES, *(tensor.offset for tensor in tensors)])
    with file.open() as stream:
        fingerprint.update(stream.read(header_bytes))
        for offset in offsets:
            check_cancelled()
            stream.seek(offset)
            fingerprint.update(stream.read(_SAMPLE_BYTES))
    return fingerprint.hexdigest()
