"""Gives types to the values of a call in XML form, which writes every value as bare text."""

import ast
import contextlib
import json
import math
import urllib.parse
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from strata.text.json_scanner import MAX_VALUE_DEPTH
from strata.text.messages import Json, is_deeper

STRING = frozenset({"string"})
_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
ALL_TYPES = frozenset(_TYPE_NAMES.values())
_JSON_CONSTANTS = {"true": True, "false": False, "null": None}
_PYTHON_BOOLEANS = {"True": "true", "False": "false"}  # Older templates show these to the model.


@attrs.frozen
class ParameterTypes:
    """The JSON types that each parameter of one tool may have."""

    declared: Mapping[str, frozenset[str]] = attrs.Factory(dict)
    others: frozenset[str] = STRING

    def of(self, name: str) -> frozenset[str]:
        return self.declared.get(name, self.others)


def type_of(value: object) -> str:
    """Returns the narrowest JSON schema type of a value."""
    if isinstance(value, float) and value.is_integer():
        return "integer"
    return _TYPE_NAMES.get(type(value), "array")


def resolve_reference(reference: object, root: Any) -> Any:
    """Returns the part of `root` that a `$ref` points to, or None if it points to nothing there."""
    if not isinstance(reference, str) or reference.split("/")[0] != "#":
        return None
    target = root
    for step in urllib.parse.unquote(reference).split("/")[1:]:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        if not isinstance(target, dict):
            return None
        target = target.get(step.replace("~1", "/").replace("~0", "~"))
    return target


def _branches(schemas: list[Any], root: Any) -> Iterator[Json]:
    """Yields the schemas, and once each every schema that they refer to or are composed of."""
    seen = set()
    waiting = list(schemas)
    while waiting:
        schema = waiting.pop()
        if not isinstance(schema, dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        yield schema
        waiting += [resolve_reference(schema.get("$ref"), root), schema.get("then"), schema.get("else")]
        for keyword in ("anyOf", "oneOf", "allOf"):
            waiting += _list_at(schema, keyword)
        for keyword in ("dependentSchemas", "dependencies"):
            waiting += _object_at(schema, keyword).values()


def _list_at(schema: Json, keyword: str) -> list[Any]:
    return value if isinstance(value := schema.get(keyword), list) else []


def _object_at(schema: Json, keyword: str) -> Json:
    return value if isinstance(value := schema.get(keyword), dict) else {}


def _types(schemas: list[Any], root: Any) -> frozenset[str]:
    """Returns every type that one of the schemas names or implies, or all types if none does."""
    found: list[Any] = []
    for schema in _branches(schemas, root):
        if schema.get("type"):
            found += _list_at(schema, "type") or [schema["type"]]
        elif "const" in schema:
            found.append(type_of(schema["const"]))
        elif "enum" in schema:
            found += map(type_of, _list_at(schema, "enum"))
        elif "properties" in schema:
            found.append("object")
        elif "items" in schema:
            found.append("array")
        if schema.get("nullable") is True:
            found.append("null")
    return ALL_TYPES.intersection(name for name in found if isinstance(name, str)) or ALL_TYPES


def parameter_types(schema: Json) -> ParameterTypes:
    """Collects the parameters of a tool from every branch of its schema."""
    declarations: dict[str, list[Any]] = {}
    other_declarations: list[Any] = []
    required = []
    for branch in _branches([schema], schema):
        for name, declaration in _object_at(branch, "properties").items():
            declarations.setdefault(name, []).append(declaration)
        other_declarations += _object_at(branch, "patternProperties").values()
        if isinstance(branch.get("additionalProperties"), dict):
            other_declarations.append(branch["additionalProperties"])
        required += [name for name in _list_at(branch, "required") if isinstance(name, str)]
    others = _types(other_declarations, schema) if other_declarations else STRING
    declared = {name: _types(own, schema) for name, own in declarations.items()}
    return ParameterTypes(dict.fromkeys(required, others) | declared, others)


def cast(text: str, types: frozenset[str]) -> str:
    """Returns, as JSON, the value that `text` spells if that has one of `types`, and otherwise the text itself.

    Python's spelling is read too where no string is allowed, since the text can then mean nothing else.
    """
    value = _spelled_value(text, may_be_python="string" not in types)
    kind = type_of(value)
    fits = kind in types or (kind == "integer" and "number" in types)
    if kind == "string" or not fits or is_deeper(value, MAX_VALUE_DEPTH):
        value = text
    return json.dumps(value, ensure_ascii=False).encode(errors="replace").decode()


def _spelled_value(text: str, *, may_be_python: bool) -> object:
    spelling = text.strip()
    with contextlib.suppress(ValueError, RecursionError):
        spelling = _PYTHON_BOOLEANS.get(spelling, spelling)
        return json.loads(spelling, strict=False, parse_float=_finite, parse_constant=_finite)
    if may_be_python:
        # Python's parser reports a text that is nested too deep as a MemoryError, and warns of unknown escapes.
        errors = (ValueError, SyntaxError, RecursionError, MemoryError, OverflowError)
        with contextlib.suppress(*errors), warnings.catch_warnings(action="ignore"):
            return _python_value(ast.parse(spelling, mode="eval").body)
    return text


def _python_value(node: ast.expr | None) -> object:
    """Returns the JSON value of a Python literal. Raises ValueError for any other expression."""
    match node:
        case ast.List(items) | ast.Tuple(items) | ast.Set(items):
            return [_python_value(item) for item in items]
        case ast.Dict(keys, values):
            pairs = zip(keys, values, strict=True)
            return {_python_key(key): _python_value(value) for key, value in pairs}
        case ast.Name(name) if name in _JSON_CONSTANTS:
            return _JSON_CONSTANTS[name]
        case ast.Constant() | ast.UnaryOp(operand=ast.Constant()):
            value = ast.literal_eval(node)
            if type(value) in _TYPE_NAMES and (not isinstance(value, int | float) or math.isfinite(value)):
                return value
    raise ValueError("This is no literal that JSON can hold.")


def _python_key(node: ast.expr | None) -> str:
    if isinstance(node, ast.Constant) and type(node.value) in (str, int):
        return str(node.value)
    raise ValueError("This is no key that JSON can hold.")


def _finite(text: str) -> float:
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(f"JSON cannot hold {text}.")
    return number
