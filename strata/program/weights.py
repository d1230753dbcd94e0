"""A model's tensors and hyper-parameters as an architecture asks for them, each checked against what it expects."""

import copy
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import attrs
from numpy.typing import NDArray

from strata.errors import SetupError
from strata.files.gguf_header import Tensor, read_floats
from strata.files.shards import ModelFiles
from strata.kernels.formats import Format
from strata.kernels.steps import Buffer, Kind, Matrix, Pointer
from strata.program.program import Experts, Shape

_MAX_COLUMNS = 1 << 16  # the CPU kernels keep a decoded row on the stack


class Weights:
    """Reads nothing. `tensors` and `constants` say what each buffer that it handed out must be filled with."""

    def __init__(self, files: ModelFiles) -> None:
        self.files = files
        self.architecture = files.value("general.architecture", str)
        self.tensors: dict[Buffer, Tensor] = {}
        self.constants: dict[Buffer, Callable[[], NDArray[Any]]] = {}
        self._buffers: dict[Tensor | Format, Buffer] = {}
        self._read_tensors: set[str] = set()
        self._read_keys: set[str] = set()
        self.draft: Weights | None = None

    def add_draft(self, files: ModelFiles) -> None:
        """`draft` reads the draft layer's file into the same buffers."""
        draft = copy.copy(self)
        draft.files = files
        draft._read_tensors = set()
        draft._read_keys = set()
        same = all(
            files.metadata.get(key) == self.files.metadata.get(key)
            for key in ("general.architecture", "tokenizer.ggml.tokens")
        )
        if not same or not draft.count("nextn_predict_layers", 0, least=0):
            raise SetupError(
                f"{files.path} is no draft layer for {self.files.path}. Name that model's MTP file, or --mtp off."
            )
        self.draft = draft

    def require(self, condition: object, what: str) -> None:
        if not condition:
            raise self.files.unusable(f"Strata needs {what}")

    def unapplied(self, what: str) -> SetupError:
        """Returns the error for a part of the file that changes the arithmetic in a way that Strata lacks."""
        return SetupError(
            f"{self.files.path} {what}, which Strata does not apply, so its answers would be wrong. "
            "Use another GGUF of this model."
        )

    def unread_tensors(self) -> list[str]:
        return [name for name in self.files.tensors if name not in self._read_tensors]

    def unread_keys(self) -> list[str]:
        return [key for key in self.files.metadata if key not in self._read_keys]

    def full_key(self, key: str) -> str:
        return f"{self.architecture}.{key}"

    def _read_key(self, key: str) -> str:
        self._read_keys.add(self.full_key(key))
        return self.full_key(key)

    def flag(self, key: str, default: bool) -> bool:
        return self.files.value(self._read_key(key), bool, default)

    def is_per_layer(self, key: str) -> bool:
        return isinstance(self.files.metadata.get(self.full_key(key)), list)

    def count(self, key: str, default: int | None = None, least: int = 1, most: int = 1 << 24) -> int:
        value = self.files.value(self._read_key(key), int, default)
        self.require(least <= value <= most, f"{key} to be from {least} to {most}, and it is {value}")
        return value

    def counts(self, key: str, default: list[int] | None = None) -> list[int]:
        return self.files.items(self._read_key(key), int, default)

    def number(self, key: str, default: float | None = None) -> float:
        value = self.files.value(self._read_key(key), float, default)
        self.require(0 <= value < math.inf, f"{key} to be finite and not negative, and it is {value}")
        return value

    def has(self, name: str) -> bool:
        return f"{name}.weight" in self.files.tensors

    def tensor(self, name: str, *shape: int | None) -> Tensor:
        """Axes of length 1 are ignored, and None matches any length."""
        tensor = self.files.tensors.get(f"{name}.weight") or self.files.tensors.get(name)
        if tensor is None:
            raise self.files.unusable(f"its tensor {name} is missing")
        found, wanted = ([n for n in axes if n != 1] for axes in (tensor.shape, shape))
        if len(found) != len(wanted) or any(b not in (a, None) for a, b in zip(found, wanted, strict=True)):
            raise self.files.unusable(f"its tensor {name} has the shape {list(tensor.shape)}, not {list(shape)}")
        self._read_tensors.add(tensor.name)
        return tensor

    def constant(self, size_bytes: int, values: Callable[[], NDArray[Any]]) -> Pointer:
        buffer = Buffer(Kind.CONSTANT, size_bytes)
        self.constants[buffer] = values
        return buffer.at()

    def floats(self, name: str, *shape: int) -> Pointer:
        """A norm, a bias or a convolution kernel, as F32."""
        tensor = self.tensor(name, *shape)
        self.require(tensor.format.is_float, f"{name} in F32, F16 or BF16")
        return self.constant(4 * math.prod(shape), functools.partial(read_floats, tensor))

    def _matrix(self, tensor: Tensor, kind: Kind, columns: int, rows: int) -> Matrix:
        format = tensor.format
        self.require(
            columns % 4 == 0 and columns <= _MAX_COLUMNS,
            f"rows of a multiple of 4, up to {_MAX_COLUMNS}, in {tensor.name}",
        )
        if tensor not in self._buffers:
            self._buffers[tensor] = Buffer(kind, tensor.size_bytes)
            self.tensors[self._buffers[tensor]] = tensor
        if format.codebook_bytes and format not in self._buffers:
            self._buffers[format] = self.constant(format.codebook().nbytes, format.codebook).buffer
        codebook = self._buffers[format].at() if format.codebook_bytes else None
        return Matrix(self._buffers[tensor].at(), codebook, format, rows, columns)

    def matrix(self, name: str, columns: int, rows: int) -> Matrix:
        return self._matrix(self.tensor(name, columns, rows), Kind.WEIGHTS, columns, rows)

    def embedding(self, shape: Shape) -> Matrix:
        """A row of it is read for each token, so it stays in RAM, unless it is the head too."""
        kind = Kind.SHARED if self.has("output") else Kind.WEIGHTS
        return self._matrix(
            self.tensor("token_embd", shape.width, shape.vocabulary), kind, shape.width, shape.vocabulary
        )

    def output(self, shape: Shape) -> Matrix:
        return self.matrix("output" if self.has("output") else "token_embd", shape.width, shape.vocabulary)

    def table(self, name: str, columns: int) -> Matrix:
        """A matrix of any number of rows that stays in its file."""
        tensor = self.tensor(name, columns, None)
        return self._matrix(tensor, Kind.FILE, columns, tensor.shape[1])

    def stacked(self, block: str, merged: str, columns: int, **rows: int) -> list[Matrix]:
        """Matrices, each given by its name and rows, which some converters stack into one."""
        if not self.has(block + merged):
            return [self.matrix(block + name, columns, count) for name, count in rows.items()]
        whole = self.matrix(block + merged, columns, sum(rows.values()))
        return list(map(whole.slice, itertools.accumulate(rows.values(), initial=0), rows.values()))

    def experts(self, block: str, width: int, ff: int, count: int) -> tuple[Experts, Experts, Experts]:
        """Gate, up and down."""

        def stack(name: str, columns: int, rows: int) -> Experts:
            tensor = self.tensor(block + name, columns, rows, count)
            first = self._matrix(tensor, Kind.EXPERTS, columns, rows)
            self.require(
                tensor.offset % 16 == first.size_bytes % 16 == 0, f"the experts of {tensor.name} 16-byte aligned"
            )
            return Experts(first, first.size_bytes)

        down = stack("ffn_down_exps", ff, width)
        if not self.has(block + "ffn_gate_up_exps"):
            return stack("ffn_gate_exps", width, ff), stack("ffn_up_exps", width, ff), down
        both = stack("ffn_gate_up_exps", width, 2 * ff)
        return (
            attrs.evolve(both, first=both.first.slice(0, ff)),
            attrs.evolve(both, first=both.first.slice(ff, ff)),
            down,
        )

    def shape(self, streams: int = 1) -> Shape:
        blocks = self.count("block_count", most=1000)
        return Shape(
            layers=blocks - self.count("nextn_predict_layers", 0, least=0, most=blocks - 1),
            width=self.count("embedding_length"),
            streams=streams,
            vocabulary=len(self.files.items("tokenizer.ggml.tokens", str)),
            experts=self.count("expert_count", most=4096),
            used=self.count("expert_used_count"),
            draft_experts=self.draft.shape().experts if self.draft else 0,
        )
