"""Takes the composition out of a JSON schema.

`$ref`, `allOf`, `anyOf`, `oneOf`, `not`, `if` and the `dependent` keywords are multiplied out into a list of shapes.
A value fits the schema if it fits one of the shapes, and a shape holds only keywords about the value itself.
"""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from strata.text.messages import Json
from strata.text.tool_schemas import ALL_TYPES, resolve_reference, type_of

# These two keywords are Strata's own. Negation produces them, since a grammar can subtract texts.
EXCLUDED_STRINGS = "x-strata-excluded-strings"
EXCLUDED_PATTERN = "x-strata-excluded-pattern"

NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_MAX_SHAPES = 256  # The parser follows every shape at once, so more would slow each token.
_MAX_STEPS = 200_000  # This bounds the work for a schema whose references multiply.
_MAX_REFERENCE_DEPTH = 48
_NESTING_COST = 16  # Counting a property as this many references keeps the opposite of a recursive schema small.
_NUMBER = (int, float)
_SCHEMA = (dict, bool)
# The keywords that can forbid a value, and what each must hold. Any other keyword is an annotation.
_KEYWORD_KINDS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(["allOf", "anyOf", "oneOf", "enum", "required", "prefixItems"], (list,)),
    **dict.fromkeys(["properties", "patternProperties"], (dict,)),
    **dict.fromkeys(["dependentRequired", "dependentSchemas", "dependencies"], (dict,)),
    **dict.fromkeys(["not", "if", "then", "else", "contains", "propertyNames"], _SCHEMA),
    **dict.fromkeys(["additionalProperties", "additionalItems", "unevaluatedProperties", "unevaluatedItems"], _SCHEMA),
    **dict.fromkeys(["minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"], (int,)),
    **dict.fromkeys(["$ref", "$dynamicRef", "$recursiveRef", "pattern", "format", EXCLUDED_PATTERN], (str,)),
    **dict.fromkeys(NUMBER_KEYWORDS, _NUMBER),
    "const": (object,),
    "items": (dict, bool, list),
    "type": (str, list),
    "uniqueItems": (bool,),
    EXCLUDED_STRINGS: (list,),
}
_OPPOSITE_BOUNDS = {
    "minimum": "exclusiveMaximum",
    "maximum": "exclusiveMinimum",
    "exclusiveMinimum": "maximum",
    "exclusiveMaximum": "minimum",
}
_COUNTED_TYPES = {"Length": "string", "Items": "array", "Properties": "object"}


class UnenforceableError(Exception):
    """No grammar can enforce a keyword. The message names the keyword and its place in the schema."""

    def __init__(self, keyword: str, place: str, reason: str) -> None:
        super().__init__(f"{keyword} at {place[:200]} ({reason})")


@attrs.frozen
class Node:
    """A schema and its place in the whole schema, which is written as a JSON pointer."""

    schema: Any
    place: str = "#"

    def child(self, *steps: str | int) -> "Node":
        schema = self.schema
        for step in steps:
            schema = schema[step]
        return Node(schema, "/".join([self.place, *map(str, steps)]))

    def children(self, keyword: str) -> list["Node"]:
        return [self.child(keyword, index) for index in range(len(self.schema[keyword]))]


@attrs.frozen
class Shape:
    """Schemas that a value must all fit. Their composing keywords are already accounted for."""

    nodes: tuple[Node, ...] = ()
    types: frozenset[str] = ALL_TYPES  # It holds `integer` wherever it holds `number`.
    values: tuple[Any, ...] | None = None  # The only values allowed, if the schemas list them.

    def having(self, keyword: str) -> list[Node]:
        return [node for node in self.nodes if keyword in node.schema]

    def all_of(self, keyword: str) -> list[Any]:
        """Returns what each of the schemas says under a keyword."""
        return [node.schema[keyword] for node in self.having(keyword)]

    @property
    def required_keys(self) -> list[str]:
        return list(dict.fromkeys(str(key) for keys in self.all_of("required") for key in keys))

    def declarations_of(self, key: str) -> list[Node]:
        return [node.child("properties", key) for node in self.having("properties") if key in node.schema["properties"]]

    def merged(self, other: "Shape") -> "Shape | None":
        """Returns the shape of the values that fit both shapes, or None if it is plain that none does."""
        shape = Shape(self.nodes + other.nodes, self.types & other.types)
        if any(node.schema is False for key in shape.required_keys for node in shape.declarations_of(key)):
            shape = attrs.evolve(shape, types=shape.types - {"object"})
        lists = [values for values in (self.values, other.values) if values is not None]
        if lists:
            allowed = set(map(_identity, lists[-1]))
            allowed -= {_identity(text) for texts in shape.all_of(EXCLUDED_STRINGS) for text in texts}
            values = tuple(value for value in lists[0] if _identity(value) in allowed and type_of(value) in shape.types)
            shape = Shape(shape.nodes, frozenset(map(type_of, values)), values)
        return shape if shape.types else None


def _identity(value: object) -> str:
    """Returns a text that is equal for values that JSON calls equal. Python's `==` would take 1 for true."""
    return json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value, sort_keys=True)


def _named_types(named: str | list[Any]) -> frozenset[str]:
    types = ALL_TYPES.intersection(map(str, named if isinstance(named, list) else [named]))
    return types | {"integer"} if "number" in types else types


def _forbids_nothing(schema: Any) -> bool:
    return schema is True or (isinstance(schema, dict) and not schema.keys() & _KEYWORD_KINDS.keys())


class ShapeFinder:
    """Finds the shapes of the parts of one schema. The writer of that schema's grammar owns it.

    If it is lenient, it passes over what it cannot enforce. Otherwise it raises UnenforceableError.
    """

    def __init__(self, root: Any, *, is_lenient: bool) -> None:
        self._root = root
        self._is_lenient = is_lenient
        self._steps = 0

    def give_up(self, keyword: str, node: Node, reason: str) -> None:
        """Reports a keyword that cannot be enforced. If this returns, the caller goes on without the keyword."""
        if not self._is_lenient:
            raise UnenforceableError(keyword, node.place, reason)

    def shapes(self, nodes: Sequence[Node], depth: int = 0) -> list[Shape]:
        """Returns the shapes of the values that fit all of `nodes`."""
        shapes = [Shape()]
        for node in nodes:
            for keyword, choices in self._conditions(node, depth):
                combined = [both for shape in shapes for choice in choices if (both := shape.merged(choice))]
                if len(combined) > max(_MAX_SHAPES, len(choices)):
                    self.give_up(keyword, node, "it has too many combinations")
                else:
                    shapes = combined
        return shapes

    def _conditions(self, node: Node, depth: int) -> Iterator[tuple[str, list[Shape]]]:
        """Yields each keyword of a schema that composes it, with the shapes of which a value must fit one."""
        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise UnenforceableError("the schema", node.place, "it is too large")
        if node.schema is False:
            yield "false", []
        if not isinstance(node.schema, dict):
            return
        node = self._checked(node)
        schema = node.schema
        yield "type", self._own_shapes(node)
        if "$ref" in schema:
            target = self._target(node)
            if target.schema is None or depth > _MAX_REFERENCE_DEPTH:
                self.give_up("$ref", node, "it leads to no schema within this one")
            else:
                yield "$ref", self.shapes([target], depth + 1)
        if "allOf" in schema:
            yield "allOf", self.shapes(node.children("allOf"), depth)
        if "anyOf" in schema:
            yield "anyOf", [shape for branch in node.children("anyOf") for shape in self.shapes([branch], depth)]
        if "oneOf" in schema:
            yield "oneOf", self._exclusive_shapes(node.children("oneOf"), depth)
        for keyword, rewritten in self._rewritten_conditions(node):
            yield keyword, self.shapes([Node(rewritten, node.place)], depth)

    def _checked(self, node: Node) -> Node:
        """Returns the node with only the keywords that can forbid a value, in their current spelling."""
        schema = dict(node.schema)
        for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
            # Draft 4 has a flag beside the bound.
            if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
                schema[exclusive] = schema.pop(bound)
        checked: Json = {}
        for keyword, value in schema.items():
            if keyword in ("$dynamicRef", "$recursiveRef"):
                self.give_up(keyword, node, "only $ref is followed")
            elif isinstance(value, _KEYWORD_KINDS.get(keyword, ())):
                checked[keyword] = value
            elif keyword in _KEYWORD_KINDS:
                self.give_up(keyword, node, "its value has the wrong type")
        if "type" in checked and not _named_types(checked["type"]):
            self.give_up("type", node, "it names no JSON type")
            del checked["type"]
        modifiers = {key: schema[key] for key in ("nullable", "minContains", "maxContains") if key in schema}
        return Node(checked | modifiers, node.place)

    def _own_shapes(self, node: Node) -> list[Shape]:
        schema = node.schema
        types = _named_types(schema["type"]) if "type" in schema else ALL_TYPES
        if schema.get("nullable") is True:
            types |= {"null"}
        listed = Shape(values=tuple(schema["enum"]) if "enum" in schema else None)
        shape = Shape((node,), types, (schema["const"],) if "const" in schema else None).merged(listed)
        return [shape] if shape else []

    def _target(self, node: Node) -> Node:
        return Node(resolve_reference(node.schema["$ref"], self._root), node.schema["$ref"])

    def _rewritten_conditions(self, node: Node) -> Iterator[tuple[str, Any]]:
        """Yields each of `not`, `if` and the `dependent` keywords as a schema that does without it."""
        schema = node.schema
        if "not" in schema:
            opposite = self._opposite(schema["not"])
            if opposite is None:
                self.give_up("not", node, "its opposite cannot be written")
            else:
                yield "not", opposite
        if "if" in schema and schema.keys() & {"then", "else"}:
            opposite = self._opposite(schema["if"])
            if opposite is None:
                self.give_up("if", node, "its opposite cannot be written")
            else:
                holds = {"allOf": [schema["if"], schema.get("then", True)]}
                fails = {"allOf": [opposite, schema.get("else", True)]}
                yield "if", {"anyOf": [holds, fails]}
        for keyword in ("dependentRequired", "dependentSchemas", "dependencies"):
            for key, demand in schema.get(keyword, {}).items():
                given = {"required": [key], "allOf": [{"required": demand} if isinstance(demand, list) else demand]}
                yield keyword, {"anyOf": [{"properties": {key: False}}, given]}

    def _exclusive_shapes(self, branches: list[Node], depth: int) -> list[Shape]:
        """Returns the shapes of a `oneOf`, each without the values that another branch allows too.

        An overlap that cannot be subtracted is left in, because schemas often say `oneOf` and mean `anyOf`.
        """
        by_branch = [self.shapes([branch], depth) for branch in branches]
        exclusive = []
        for index, shapes in enumerate(by_branch):
            for other_index, other in enumerate(branches):
                pairs = itertools.product(shapes, by_branch[other_index])
                if other_index == index or not any(self._may_overlap(*pair, depth) for pair in pairs):
                    continue
                opposite = self._opposite(other.schema)
                outside = self.shapes([Node(opposite, other.place)], depth)
                narrowed = [both for shape in shapes for choice in outside if (both := shape.merged(choice))]
                if 0 < len(narrowed) * len(branches) <= _MAX_SHAPES:
                    shapes = narrowed
            exclusive += shapes
        return exclusive

    def _may_overlap(self, first: Shape, second: Shape, depth: int) -> bool:
        """Returns False if the shapes differ in type, in their values, or in a key that tells them apart."""
        both = first.merged(second)
        if both is None or both.types != {"object"}:
            return both is not None
        for key in both.required_keys:
            is_refused = any(
                False in shape.all_of("additionalProperties")
                and not shape.having("patternProperties")
                and not shape.declarations_of(key)
                for shape in (first, second)
            )
            tags = [node for node in both.declarations_of(key) if self._is_listed(node)]
            if is_refused or not self.shapes(tags, depth):
                return False
        return True

    def _is_listed(self, node: Node) -> bool:
        schema = node.schema
        if isinstance(schema, dict) and "$ref" in schema:
            schema = self._target(node).schema
        return isinstance(schema, dict) and bool(schema.keys() & {"const", "enum"})

    def _opposite(self, schema: Any, depth: int = 0) -> Any:
        """Returns a schema whose values all break `schema`, or None if it knows of no such value.

        A value breaks a schema by breaking one keyword, so a keyword without an opposite only narrows the choice.
        """
        self._steps += 1
        if _forbids_nothing(schema) or schema is False:
            return schema is False
        if not isinstance(schema, dict) or depth > _MAX_REFERENCE_DEPTH or self._steps > _MAX_STEPS:
            return None
        choices = []
        for keyword, value in self._checked(Node(schema)).schema.items():
            choices += self._ways_to_break(keyword, value, depth + 1)
        choices = [choice for choice in choices if choice is not None]
        return {"anyOf": choices} if choices else None

    def _ways_to_break(self, keyword: str, value: Any, depth: int) -> list[Any]:
        match keyword:
            case "type":
                others = ALL_TYPES - _named_types(value)
                return [{"type": sorted(others if "integer" in others else others - {"number"})} if others else False]
            case "const" | "enum":
                return _values_other_than([value] if keyword == "const" else value)
            case "required":
                return [{"type": "object", "properties": {str(key): False}} for key in value]
            case "properties":
                opposites = {key: self._opposite(own, depth + _NESTING_COST) for key, own in value.items()}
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
                return [self._opposite(resolve_reference(value, self._root), depth)]
            case "allOf":
                return [self._opposite(branch, depth) for branch in value]
            case "anyOf" | "oneOf":
                each = [self._opposite(branch, depth) for branch in value]
                return [] if None in each else [{"allOf": each}]
        if keyword in _OPPOSITE_BOUNDS:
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
    numbers = sorted(value for value in values if type(value) in _NUMBER)
    for lower, upper in itertools.pairwise([None, *numbers, None]):
        bounds = {"exclusiveMinimum": lower, "exclusiveMaximum": upper}
        choices.append({"type": "number"} | {name: bound for name, bound in bounds.items() if bound is not None})
    return choices
