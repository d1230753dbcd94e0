"""The constants and structs of the C headers, read from the headers so that each is declared once."""

import ctypes
import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any

SOURCES = Path(__file__).parent

_SCALARS = {
    "u16": ctypes.c_uint16,
    "u32": ctypes.c_uint32,
    "i32": ctypes.c_int32,
    "u64": ctypes.c_uint64,
    "float": ctypes.c_float,
}


def _parse(text: str) -> SimpleNamespace:
    text = re.sub(r"//.*|\bconst\b", "", text)
    names: dict[str, Any] = {name: int(value) for name, value in re.findall(r"\b([A-Z][A-Z0-9_]+) = (\d+)", text)}
    for body, name in re.findall(r"typedef struct \{(.*?)\} (\w+);", text, re.DOTALL):
        fields = []
        for base, declarators in re.findall(r"(\w+)([^;]+);", body):
            for star, field, length in re.findall(r"(\*?)\s*(\w+)(?:\[(\w+)\])?", declarators):
                kind: Any = ctypes.c_uint64 if star else _SCALARS.get(base) or names[base]
                fields.append((field, kind * int(names.get(length, length)) if length else kind))
        names[name] = type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})
    return SimpleNamespace(**names)


C = _parse("".join((SOURCES / "common" / name).read_text() for name in ("window.h", "steps.h", "prompt.h")))
