"""A forward pass as data: steps over buffers that have no address yet. Either back end can run it.

The kinds of step are in kernels/ops.
"""

import ctypes
import enum
import functools
from collections.abc import Callable, Iterator
from typing import Annotated, Any, ClassVar, TypeVar

import attrs

from strata.kernels import abi
from strata.kernels.c_types import Struct, new_struct
from strata.kernels.formats import Format


class Kind(enum.Enum):
    """What a buffer holds, which decides where it lives. The value is its name in the memory plan."""

    WEIGHTS = "dense weights"
    CONSTANT = "norms and codebooks"  # Both the GPU and the CPU have a copy.
    SCRATCH = "working buffers"
    SHARED = "embedding and exchange"  # RAM that the GPU can reach
    EXPERTS = "experts"
    TOWER = "vision tower"  # It stays in RAM, and a GPU gets a stage of it at a time.
    FILE = "n-gram table"  # Its address is a file descriptor.

    # Buffers of these kinds have no size of their own. The memory plan places them in the arena.
    KV = "KV pages"
    INDEX = "indexer keys"
    STATE = "sequence state"
    ARENA = "expert cache"


@attrs.frozen(eq=False)
class Buffer:
    """Memory that will be allocated. Each is distinct, so that it can be the key under which its address is kept."""

    kind: Kind
    size_bytes: int

    def at(self, offset: int = 0) -> "Pointer":
        return Pointer(self, offset)


@attrs.frozen
class Pointer:
    """A place in a buffer. Offsets are in bytes."""

    buffer: Buffer
    offset: int

    def __add__(self, offset: int) -> "Pointer":
        return Pointer(self.buffer, self.offset + offset)


@attrs.frozen
class Matrix:
    """A weight matrix. Each of its rows gives one result, and has a weight for each of `columns` inputs."""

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
        """Returns the matrix of `rows` rows from the row `first` on."""
        return attrs.evolve(self, data=self.data + first * self.row_bytes, rows=rows)


Addresses = Callable[[Buffer], int]

# The annotations of a step's fields, beside the scalars of c_types.py.
Ptr = Annotated[Pointer | None, ctypes.c_uint64]
Mat = Annotated[Matrix, abi.Matrix]
OptionalMat = Annotated[Matrix | None, abi.Matrix]

_StepT = TypeVar("_StepT", bound="Step")


@attrs.frozen
class _Layout:
    """What a class of steps says about its C struct."""

    struct: type[Struct]
    fields: tuple[str, ...]
    shape_fields: tuple[str, ...]


@attrs.frozen(kw_only=True, eq=False)
class Step:
    """One call of a CPU function, or a few launches of CUDA kernels, with its arguments.

    A subclass mirrors the struct of its name in steps.h or prompt.h, where the fields are described. The fields whose
    annotation has a C type make up that struct, in order, and those that are None are packed as zeros. Steps that take
    the same struct are plain subclasses of the class that declares it.
    """

    name: ClassVar[str]  # The CPU library's function for the step is step_<name>.

    label: str = ""  # tells products apart in reports
    drafts: bool = False  # whether the step belongs to the draft layer

    @classmethod
    def struct(cls) -> type[Struct]:
        """Returns the ctypes type of the packed arguments."""
        return cls._layout().struct

    @classmethod
    @functools.cache
    def _layout(cls) -> _Layout:
        parent = cls.__mro__[1]
        declared = attrs.fields(cls)
        if issubclass(parent, Step) and declared is attrs.fields(parent):  # The class has no fields of its own.
            return parent._layout()
        c_types = {field.name: field.type.__metadata__[0] for field in declared if hasattr(field.type, "__metadata__")}
        return _Layout(
            struct=new_struct(cls.__name__, c_types.items()),
            fields=tuple(c_types),
            shape_fields=tuple(name for name, c_type in c_types.items() if c_type is ctypes.c_int32),
        )

    def shapes(self) -> dict[str, int]:
        """Returns the i32 fields, under the names by which CUDA kernels know them as constants."""
        return {field.upper(): int(getattr(self, field)) for field in self._layout().shape_fields}

    def arguments(self) -> Iterator[tuple[str, object]]:
        """Yields the name and the value of each field of the struct, and for an array each item."""
        for field in self._layout().fields:
            value = getattr(self, field)
            for item in value if isinstance(value, tuple) else (value,):
                yield field, item

    def pointers(self) -> Iterator[Pointer]:
        """Yields every pointer among the arguments, also those inside matrices and other steps."""
        for _, value in self.arguments():
            match value:
                case Pointer():
                    yield value
                case Matrix():
                    yield from filter(None, (value.data, value.codebook))
                case Step():
                    yield from value.pointers()

    def as_step(self, kind: type[_StepT]) -> _StepT:
        """Returns a step of another kind that takes the same struct, with the same arguments."""
        return kind(**{field.name: getattr(self, field.name) for field in attrs.fields(type(self))})

    def pack(self, address_of: Addresses) -> Struct:
        """Returns the arguments as the kernels take them."""
        layout = self._layout()
        values = ((field, getattr(self, field)) for field in layout.fields)
        return layout.struct(**{field: _packed(value, address_of) for field, value in values if value})


def _packed(value: object, address_of: Addresses) -> Any:
    match value:
        case Pointer():
            return address_of(value.buffer) + value.offset
        case Matrix():
            return abi.Matrix(
                data=_packed(value.data, address_of),
                codebook=_packed(value.codebook or 0, address_of),
                type=value.format.id,
                rows=value.rows,
                columns=value.columns,
                row_bytes=value.row_bytes,
            )
        case Step():
            return value.pack(address_of)
        case tuple():
            return tuple(_packed(item, address_of) for item in value)
    return value
