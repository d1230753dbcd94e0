"""A call in XML form writes every value as bare text. The tool's schema says what that text is."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from strata.text.messages import is_deeper
from strata.text.scanner import MAX_VALUE_DEPTH

TEXT = frozenset({"string"})
_NAMES = {
    type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object",
}  # fmt: skip
_ANY = frozenset(_NAMES.values())
_PYTHONS = {"True": "true", "False": "false", "None": "null"}  # older templates show models these


@attrs.frozen
class ParameterTypes:
    declared: Mapping[str, frozenset[str]] = attrs.Factory(dict)
    others: frozenset[str] = TEXT

    def of(self, name: str) -> frozenset[str]:
        return self.declared.get(name, self.others)


def _target(reference: object, root: Any) -> Any:
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    for step in reference.split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        inside = dict(zip(map(str, range(len(root))), root, strict=True)) if isinstance(root, list) else root
        root = inside.get(key) if isinstance(inside, dict) else None
    return root


def _branches(schema: Any, root: Any) -> Iterator[dict[str, Any]]:
    """The schema, and once each all that it refers to or is combined from."""
    seen, waiting = set(), [schema]
    while waiting:
        if isinstance(one := waiting.pop(), dict) and id(one) not in seen:
            seen.add(id(one))
            yield one
            waiting.append(_target(one.get("$ref"), root))
            for combined in (one.get("anyOf"), one.get("oneOf"), one.get("allOf")):
                waiting += combined if isinstance(combined, list) else []


def _types(schemas: Any, root: Any) -> frozenset[str]:
    found: list[Any] = []
    for one in _branches(schemas, root):
        if named := one.get("type"):
            found += named if isinstance(named, list) else [named]
        elif isinstance(values := [one["const"]] if "const" in one else one.get("enum"), list):
            found += [_NAMES.get(type(value)) for value in values]
        else:
            found += ["object"] * ("properties" in one) + ["array"] * ("items" in one)
        found += ["null"] * (one.get("nullable") is True)
    return frozenset(name for name in found if isinstance(name, str)) & _ANY or _ANY


def listed_values(schema: Any, root: Any) -> list[Any] | None:
    """The values that `schema` allows, if it lists them all."""
    values: list[Any] = []
    for one in _branches(schema, root):
        if isinstance(own := [one["const"]] if "const" in one else one.get("enum"), list):
            values += own
        elif one.get("type") == "null":
            values.append(None)
        elif not one.keys() & {"$ref", "anyOf", "oneOf", "allOf"}:
            return None
    return values


def parameter_types(schema: dict[str, Any]) -> ParameterTypes:
    declared: dict[str, frozenset[str]] = {}
    others = TEXT
    for one in _branches(schema, schema):
        for name, own in (properties if isinstance(properties := one.get("properties"), dict) else {}).items():
            declared[name] = declared.get(name, frozenset()) | _types(own, schema)
        if isinstance(additional := one.get("additionalProperties"), dict):
            others = _types(additional, schema)
    return ParameterTypes(declared, others)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number


def cast(text: str, types: frozenset[str]) -> str:
    """As JSON: the value that `text` spells, if that has one of `types`, and otherwise the text itself."""
    spelled = text.strip()
    if spelled != "None" or "string" not in types:
        spelled = _PYTHONS.get(spelled, spelled)
    try:
        value = json.loads(spelled, strict=False, parse_float=_finite, parse_constant=_finite)
    except (ValueError, RecursionError):
        value = text
    name = "integer" if isinstance(value, float) and value.is_integer() else _NAMES[type(value)]
    fits = name in types or (name == "integer" and "number" in types)
    if name == "string" or not fits or is_deeper(value, MAX_VALUE_DEPTH):
        value = text
    return json.dumps(value, ensure_ascii=False).encode(errors="replace").decode()
