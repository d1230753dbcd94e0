"""Writes the opposite of a JSON schema, which `not`, `if` and `oneOf` need before they can become a grammar."""

import itertools
from typing import Any

from strata.text.keywords import EXCLUDED_PATTERN, EXCLUDED_STRINGS, KEYWORD_KINDS, named_types
from strata.text.messages import Json
from strata.text.tool_schemas import ALL_TYPES, resolve_reference, type_of

_MAX_DEPTH = 48
_NESTING_COST = 16  # Counting a property as this much depth keeps the opposite of a recursive schema small.
_MAX_STEPS = 50_000  # This bounds the work for a schema whose references multiply.
_OPPOSITE_BOUNDS = {
    "minimum": "exclusiveMaximum",
    "maximum": "exclusiveMinimum",
    "exclusiveMinimum": "maximum",
    "exclusiveMaximum": "minimum",
}
_COUNTED_TYPES = {"Length": "string", "Items": "array", "Properties": "object"}


class Negation:
    """Finds the opposites of the parts of one schema, within one budget of work. A `ShapeFinder` owns it."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._steps = 0

    def opposite(self, schema: Any, depth: int = 0) -> Any:
        """Returns a schema whose values all break `schema`, or None if it knows of no such value.

        A value breaks a schema by breaking one keyword, so a keyword without an opposite only narrows the choice.
        """
        self._steps += 1
        if isinstance(schema, bool):
            return not schema
        if not isinstance(schema, dict) or depth > _MAX_DEPTH or self._steps > _MAX_STEPS:
            return None
        if not schema.keys() & KEYWORD_KINDS.keys():
            return False
        choices = []
        for keyword, value in schema.items():
            if isinstance(value, KEYWORD_KINDS.get(keyword, ())):
                choices += self._ways_to_break(keyword, value, depth + 1)
        choices = [choice for choice in choices if choice is not None]
        return {"anyOf": choices} if choices else None

    def _ways_to_break(self, keyword: str, value: Any, depth: int) -> list[Any]:
        """Returns schemas whose values break one keyword. An entry is None where an opposite is unknown."""
        match keyword:
            case "type":
                others = ALL_TYPES - named_types(value)
                return [{"type": sorted(others if "integer" in others else others - {"number"})} if others else False]
            case "const" | "enum":
                return _values_other_than([value] if keyword == "const" else value)
            case "required":
                return [{"type": "object", "properties": {str(key): False}} for key in value]
            case "properties":
                opposites = {key: self.opposite(own, depth + _NESTING_COST) for key, own in value.items()}
                return [
                    {"type": "object", "required": [key], "properties": {key: opposite}}
                    for key, opposite in opposites.items()
                    if opposite is not None
                ]
            case "pattern":
                return [{"type": "string", EXCLUDED_PATTERN: value}]
            case "not":
                return [value]
            case "$ref":
                return [self.opposite(resolve_reference(value, self._root), depth)]
            case "allOf":
                return [self.opposite(branch, depth) for branch in value]
            case "anyOf" | "oneOf":
                each = [self.opposite(branch, depth) for branch in value]
                return [] if None in each else [{"allOf": each}]
        if keyword in _OPPOSITE_BOUNDS and not isinstance(value, bool):
            return [{"type": "number", _OPPOSITE_BOUNDS[keyword]: value}]
        for counted, kind in _COUNTED_TYPES.items():
            if keyword == f"max{counted}":
                return [{"type": kind, f"min{counted}": value + 1}]
            if keyword == f"min{counted}" and value > 0:
                return [{"type": kind, f"max{counted}": value - 1}]
        return []


def _values_other_than(values: list[Any]) -> list[Json]:
    """Returns schemas that together allow the scalars that are not listed, and the types of which none is listed."""
    constants = [constant for constant in (True, False, None) if not any(value is constant for value in values)]
    choices: list[Json] = [{"enum": constants}, {"type": "string", EXCLUDED_STRINGS: values}]
    choices += [{"type": kind} for kind in ("array", "object") if kind not in map(type_of, values)]
    numbers = sorted(value for value in values if type(value) in (int, float))
    for lower, upper in itertools.pairwise([None, *numbers, None]):
        bounds = {"exclusiveMinimum": lower, "exclusiveMaximum": upper}
        choices.append({"type": "number"} | {name: bound for name, bound in bounds.items() if bound is not None})
    return choices
