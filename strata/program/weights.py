"""A model's tensors and hyper-parameters as an architecture asks for them, each checked against what it expects."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any

import attrs
from numpy.typing import NDArray

from strata.errors import SetupError
from strata.files.gguf_header import Tensor, read_floats
from strata.files.shards import ModelFiles
from strata.kernels.formats import Format
from strata.kernels.launch.base import QUAD, VECTOR_BYTES
from strata.kernels.sizes import WORD_BYTES
from strata.kernels.steps import Buffer, Kind, Matrix, Pointer
from strata.program.program import ExpertMatrices, Experts, Shape

_MAX_COLUMNS = 1 << 16  # The CPU kernels keep a decoded row on the stack.

# These are far above any real model's. They keep a damaged header from asking for absurd sizes.
MAX_EXPERT_FF = 1 << 14
_MAX_COUNT = 1 << 24
_MAX_LAYERS = 1000
_MAX_EXPERTS = 4096


class Weights:
    """Hands out buffers for a model's tensors, and notes which tensors and keys were asked for.

    It reads only the header. `tensors` and `constants` say what each buffer must be filled with. One trace of the
    model owns it. Keys are given without the architecture's prefix, and tensors may leave out ".weight". Whatever is
    missing or has the wrong shape raises SetupError.
    """

    def __init__(self, files: ModelFiles) -> None:
        self.files = files
        self.architecture = files.value("general.architecture", str)
        self.tensors: dict[Buffer, Tensor] = {}
        self.constants: dict[Buffer, Callable[[], NDArray[Any]]] = {}
        self.draft: Weights | None = None
        self.tower: Weights | None = None
        self._tensor_buffers: dict[Tensor, Buffer] = {}
        self._codebooks: dict[Format, Pointer] = {}
        self._read_tensors: set[str] = set()
        self._read_keys: set[str] = set()

    def _sharing_buffers(self, files: ModelFiles) -> "Weights":
        """Returns the weights of another file, whose buffers join this model's."""
        other = copy.copy(self)
        other.files = files
        other._read_tensors = set()
        other._read_keys = set()
        return other

    def add_tower(self, files: ModelFiles) -> None:
        """Sets `tower` to the weights of a vision tower's file."""
        self.tower = self._sharing_buffers(files)
        self.tower.architecture = files.value("general.architecture", str)

    def add_draft(self, files: ModelFiles) -> None:
        """Sets `draft` to the weights of a draft layer's file."""
        draft = self._sharing_buffers(files)
        is_for_this_model = all(
            files.metadata.get(key) == self.files.metadata.get(key)
            for key in ("general.architecture", "tokenizer.ggml.tokens")
        )
        if not is_for_this_model or not draft.count("nextn_predict_layers", default=0, least=0):
            raise SetupError(
                f"{files.path} is no draft layer for {self.files.path}. Name that model's MTP file, or --mtp off."
            )
        self.draft = draft

    # Refusing a file

    def require(self, condition: bool, what: str) -> None:
        """Refuses the file unless the condition holds. `what` completes the sentence "Strata needs ..."."""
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

    # Hyper-parameters. A key without a default must be in the file.

    def full_key(self, key: str) -> str:
        return f"{self.architecture}.{key}"

    def _read_key(self, key: str) -> str:
        full_key = self.full_key(key)
        self._read_keys.add(full_key)
        return full_key

    def has_key(self, key: str) -> bool:
        return self.full_key(key) in self.files.metadata

    def is_per_layer(self, key: str) -> bool:
        return isinstance(self.files.metadata.get(self.full_key(key)), list)

    def flag(self, key: str, *, default: bool) -> bool:
        return self.files.value(self._read_key(key), bool, default)

    def count(self, key: str, default: int | None = None, *, least: int = 1, most: int = _MAX_COUNT) -> int:
        value = self.files.value(self._read_key(key), int, default)
        self.require(least <= value <= most, f"{key} to be from {least} to {most}, and it is {value}")
        return value

    def counts(self, key: str, default: list[int] | None = None) -> list[int]:
        return self.files.items(self._read_key(key), int, default)

    def number(self, key: str, default: float | None = None) -> float:
        value = self.files.value(self._read_key(key), float, default)
        self.require(0 <= value < math.inf, f"{key} to be finite and not negative, and it is {value}")
        return value

    def numbers_by_layer(self, key: str, layers: int, default: list[float]) -> list[float]:
        """Returns a number for each layer, from a key that has either those or one for all."""
        if not self.has_key(key):
            return default
        if not self.is_per_layer(key):
            return [self.number(key)] * layers
        values = self.files.items(self._read_key(key), float)
        is_sound = len(values) >= layers and all(0 <= value < math.inf for value in values)
        self.require(is_sound, f"{key} to be finite and not negative for each layer")
        return values[:layers]

    def shape(self, streams: int = 1) -> Shape:
        blocks = self.count("block_count", most=_MAX_LAYERS)
        draft_layers = self.count("nextn_predict_layers", default=0, least=0, most=blocks - 1)
        return Shape(
            layers=blocks - draft_layers,
            width=self.count("embedding_length"),
            streams=streams,
            vocabulary=len(self.files.items("tokenizer.ggml.tokens", str)),
            experts=self.count("expert_count", most=_MAX_EXPERTS),
            used=self.count("expert_used_count"),
            draft_experts=self.draft.shape().experts if self.draft else 0,
        )

    # Tensors. As in GGUF, a shape begins with the columns.

    def has(self, name: str) -> bool:
        return f"{name}.weight" in self.files.tensors

    def tensor(self, name: str, *shape: int | None) -> Tensor:
        """Returns a tensor of the given shape. Axes of length 1 are ignored, and None matches any length."""
        tensor = self.files.tensors.get(f"{name}.weight") or self.files.tensors.get(name)
        if tensor is None:
            raise self.files.unusable(f"its tensor {name} is missing")
        if not _has_shape(tensor, shape):
            raise self.files.unusable(f"its tensor {name} has the shape {list(tensor.shape)}, not {list(shape)}")
        self._read_tensors.add(tensor.name)
        return tensor

    def ignore(self, name: str) -> None:
        """Notes that a tensor, if the file has it, has no part in a text's logits."""
        self._read_tensors.add(name)

    def constant(self, size_bytes: int, values: Callable[[], NDArray[Any]]) -> Pointer:
        """Returns a new buffer, which will be filled with `values()` when the model is loaded."""
        buffer = Buffer(Kind.CONSTANT, size_bytes)
        self.constants[buffer] = values
        return buffer.at()

    def floats(self, name: str, *shape: int) -> Pointer:
        """Returns a norm, a bias or a convolution kernel, which will be loaded as F32."""
        tensor = self.tensor(name, *shape)
        self.require(tensor.format.is_float, f"{name} in F32, F16 or BF16")
        return self.constant(WORD_BYTES * math.prod(shape), functools.partial(read_floats, tensor))

    def matrix(self, name: str, columns: int, rows: int) -> Matrix:
        return self._matrix(self.tensor(name, columns, rows), Kind.WEIGHTS, columns, rows)

    def grouped_matrix(self, name: str, columns: int, group_rows: int, groups: int) -> Matrix:
        """Returns a matrix whose rows come in groups, which some converters give an axis of their own."""
        rows = groups * group_rows
        found = self.files.tensors.get(f"{name}.weight")
        has_axis = found is not None and _has_shape(found, (columns, group_rows, groups))
        tensor = self.tensor(name, columns, group_rows, groups) if has_axis else self.tensor(name, columns, rows)
        return self._matrix(tensor, Kind.WEIGHTS, columns, rows)

    def tower_matrix(self, name: str, columns: int, *shape: int) -> Matrix:
        """Returns a vision tower's tensor of this shape, taken as rows of `columns`."""
        return self._matrix(self.tensor(name, *shape), Kind.TOWER, columns, math.prod(shape) // columns)

    def embedding(self, shape: Shape) -> Matrix:
        """Returns the token embedding. A token needs only one row, so it stays in RAM unless it is the head too."""
        kind = Kind.SHARED if self.has("output") else Kind.WEIGHTS
        tensor = self.tensor("token_embd", shape.width, shape.vocabulary)
        return self._matrix(tensor, kind, shape.width, shape.vocabulary)

    def output(self, shape: Shape) -> Matrix:
        """Returns the matrix of the head, which is the embedding if the file has no other."""
        return self.matrix("output" if self.has("output") else "token_embd", shape.width, shape.vocabulary)

    def table(self, name: str, columns: int) -> Matrix:
        """Returns a matrix of any number of rows that stays in its file."""
        tensor = self.tensor(name, columns, None)
        return self._matrix(tensor, Kind.FILE, columns, tensor.shape[1])

    def stacked(self, prefix: str, merged: str, columns: int, **rows_by_name: int) -> list[Matrix]:
        """Returns the named matrices, which some converters stack into one tensor with the name `merged`."""
        if not self.has(prefix + merged):
            return [self.matrix(prefix + name, columns, rows) for name, rows in rows_by_name.items()]
        whole = self.matrix(prefix + merged, columns, sum(rows_by_name.values()))
        matrices = []
        first = 0
        for rows in rows_by_name.values():
            matrices.append(whole.slice(first, rows))
            first += rows
        return matrices

    def experts(self, prefix: str, width: int, ff: int, count: int) -> ExpertMatrices:
        """Returns a layer's `count` experts, each of which has `ff` hidden units."""

        def stack(name: str, columns: int, rows: int) -> Experts:
            tensor = self.tensor(prefix + name, columns, rows, count)
            first = self._matrix(tensor, Kind.EXPERTS, columns, rows)
            is_aligned = tensor.offset % VECTOR_BYTES == 0 and first.size_bytes % VECTOR_BYTES == 0
            self.require(is_aligned, f"the experts of {tensor.name} {VECTOR_BYTES}-byte aligned")
            return Experts(first, stride_bytes=first.size_bytes)

        down = stack("ffn_down_exps", ff, width)
        if self.has(prefix + "ffn_gate_up_exps"):
            both = stack("ffn_gate_up_exps", width, 2 * ff)
            gate = attrs.evolve(both, first=both.first.slice(0, ff))
            up = attrs.evolve(both, first=both.first.slice(ff, ff))
        else:
            gate = stack("ffn_gate_exps", width, ff)
            up = stack("ffn_up_exps", width, ff)
        return ExpertMatrices(gate=gate, up=up, down=down)

    def _matrix(self, tensor: Tensor, kind: Kind, columns: int, rows: int) -> Matrix:
        """A tensor has one buffer, however often it is asked for."""
        self.require(
            columns % QUAD == 0 and columns <= _MAX_COLUMNS,
            f"rows of a multiple of {QUAD}, up to {_MAX_COLUMNS}, in {tensor.name}",
        )
        buffer = self._tensor_buffers.get(tensor)
        if buffer is None:
            buffer = Buffer(kind, tensor.size_bytes)
            self._tensor_buffers[tensor] = buffer
            self.tensors[buffer] = tensor
        return Matrix(buffer.at(), self._codebook(tensor.format), tensor.format, rows, columns)

    def _codebook(self, format: Format) -> Pointer | None:
        if format.codebook_bytes and format not in self._codebooks:
            self._codebooks[format] = self.constant(format.codebook().nbytes, format.codebook)
        return self._codebooks.get(format)


def _has_shape(tensor: Tensor, shape: tuple[int | None, ...]) -> bool:
    found = [length for length in tensor.shape if length != 1]
    wanted = [length for length in shape if length != 1]
    if len(found) != len(wanted):
        return False
    return all(expected in (length, None) for length, expected in zip(found, wanted, strict=True))
