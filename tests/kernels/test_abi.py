"""Python's mirrors of the C declarations, checked by the C compiler."""

import ctypes
import importlib
import pkgutil
import re
import subprocess

import pytest

from strata.kernels import abi, ops
from strata.kernels.c_types import Struct, new_struct
from strata.kernels.ops.norm import Norm
from strata.kernels.steps import Step
from support.processes import IS_WINDOWS

HEADERS = ("window.h", "steps.h", "prompt.h", "latent.h", "tower.h")
SCALARS = {
    ctypes.c_uint16: "u16",
    ctypes.c_int32: "i32",
    ctypes.c_uint32: "u32",
    ctypes.c_uint64: "u64",
    ctypes.c_float: "float",
}
POINTER_TYPE_CLASS = 5  # what __builtin_classify_type gives for any pointer


def subclasses_in(module, base):
    for value in vars(module).values():
        if isinstance(value, type) and issubclass(value, base) and value.__module__ == module.__name__:
            yield value


def mirrored_structs():
    """Returns the plain structs of abi.py, and the struct of every step in kernels/ops, by name."""
    structs = list(subclasses_in(abi, Struct))
    for module in pkgutil.iter_modules(ops.__path__, prefix=f"{ops.__name__}."):
        structs += [step.struct() for step in subclasses_in(importlib.import_module(module.name), Step)]
    return {struct.__name__: struct for struct in structs}


def declared_fields():
    """Returns the field names of each struct in the headers."""
    text = "".join((abi.SOURCES / "common" / header).read_text() for header in HEADERS)
    structs = re.findall(r"typedef struct \{(.*?)\} (\w+);", re.sub(r"//.*", "", text), re.DOTALL)
    return {name: re.findall(r"(\w+)(?:\[[^\]]+\])?[,;]", body) for body, name in structs}


def layout_claims(struct):
    """Yields C expressions that all hold if the struct of that name has the layout and the types of its mirror."""
    name = struct.__name__
    yield f"sizeof({name}) == {ctypes.sizeof(struct)}"
    for field, kind in struct._fields_:
        member = f"(({name}*)0)->{field}"
        yield f"offsetof({name}, {field}) == {getattr(struct, field).offset}"
        yield f"sizeof({member}) == {ctypes.sizeof(kind)}"
        if issubclass(kind, ctypes.Array):
            member += "[0]"
            kind = kind._type_
        claim = f"_Generic({member}, {SCALARS.get(kind, kind.__name__)}: 1, default: 0)"
        if kind is ctypes.c_uint64:  # Python holds an address as an integer
            claim += f" || __builtin_classify_type({member}) == {POINTER_TYPE_CLASS}"
        yield claim


def compiler_errors(claims):
    if IS_WINDOWS:
        pytest.skip("needs a compiler")
    lines = ["#include <stddef.h>", "#define INLINE static inline", '#include "base.h"']
    lines += [f'#include "{header}"' for header in HEADERS]
    lines += [f'_Static_assert({claim}, "{claim}");' for claim in claims]
    command = ["cc", "-std=c11", "-fsyntax-only", "-w", f"-I{abi.SOURCES / 'common'}", "-xc", "-"]
    return subprocess.run(command, input="\n".join(lines), text=True, capture_output=True).stderr


def test_constants_have_the_compilers_values():
    constants = {name: value for name, value in vars(abi).items() if name.isupper() and isinstance(value, int)}
    assert "PAGE_TOKENS" in constants
    assert compiler_errors(f"{name} == {value}" for name, value in constants.items()) == ""


def test_every_struct_is_mirrored_field_for_field():
    mirrored = {name: [field for field, _ in struct._fields_] for name, struct in mirrored_structs().items()}
    assert mirrored == declared_fields()


def test_structs_have_the_compilers_sizes_offsets_and_types():
    assert compiler_errors(claim for struct in mirrored_structs().values() for claim in layout_claims(struct)) == ""


def test_a_mirror_with_a_wrong_type_is_caught():
    wrong = new_struct("Pick", [(field, ctypes.c_int32) for field, _ in abi.Pick._fields_])
    assert "weight" in compiler_errors(layout_claims(wrong))


def test_a_misspelt_field_is_an_error():
    with pytest.raises(AttributeError, match="postion"):
        abi.Row(postion=1)
    with pytest.raises(AttributeError, match="postion"):
        abi.Window().row[0].postion = 1
    with pytest.raises(TypeError, match="widht"):
        Norm(widht=1)
    with pytest.raises(AttributeError, match="widht"):
        _ = Norm().widht
