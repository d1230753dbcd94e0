"""Declares C structs as annotated Python classes, so that mypy checks every use of a field.

A field's annotation gives both its Python type and its C type, as `I32` does. The fields follow the order of the C
declaration, and ctypes pads them as the compiler does.
"""

import ctypes
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, TypeVar, cast, dataclass_transform, get_type_hints

I32 = Annotated[int, ctypes.c_int32]
U32 = Annotated[int, ctypes.c_uint32]
U64 = Annotated[int, ctypes.c_uint64]
F32 = Annotated[float, ctypes.c_float]
Flag = Annotated[bool, ctypes.c_int32]

# The default of an array field. It serves only the type checker, since a new struct is all zeros.
ZEROS: Any = ()


class Struct(ctypes.Structure):
    """A ctypes structure on which a misspelt field is an error, both for mypy and at run time."""

    __slots__ = ()

    if TYPE_CHECKING:
        # The stubs of ctypes accept any attribute through these two methods.
        __getattr__: ClassVar[None]  # type: ignore[assignment, misc]
        __setattr__: ClassVar[None]  # type: ignore[assignment, misc]


_StructT = TypeVar("_StructT", bound=Struct)


def new_struct(name: str, fields: Iterable[tuple[str, Any]], docstring: str | None = None) -> type[Struct]:
    """Returns a struct type with the given pairs of field name and ctypes type."""
    return type(name, (Struct,), {"_fields_": list(fields), "__slots__": (), "__doc__": docstring})


@dataclass_transform(kw_only_default=True, eq_default=False)
def c_struct(declaration: type[_StructT]) -> type[_StructT]:
    """Turns a class of annotated fields into a ctypes structure. Fields that its caller leaves out are zero."""
    hints = get_type_hints(declaration, include_extras=True)
    fields = [(name, hint.__metadata__[0]) for name, hint in hints.items()]
    struct = new_struct(declaration.__name__, fields, declaration.__doc__)
    struct.__module__ = declaration.__module__
    return cast(type[_StructT], struct)
