"""Takes the composition out of a JSON schema.

`$ref`, `allOf`, `anyOf`, `oneOf`, `not`, `if` and the `dependent` keywords are multiplied out into a list of shapes.
A value fits the schema if it fits one of the shapes, and a shape holds only keywords about the value itself.
"""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from strata.text.keywords import EXCLUDED_STRINGS, KEYWORD_KINDS, named_types
from strata.text.messages import Json
from strata.text.negation import Negation
from strata.text.tool_schemas import ALL_TYPES, resolve_reference, type_of

_MAX_SHAPES = 256  # The parser follows every shape at once, so more would slow each token.
_MAX_EXCLUSIVE_SHAPES = 64  # Each pair of the shapes in a `oneOf` is compared, so a longer one is read as `anyOf`.
_MAX_STEPS = 50_000  # This bounds the work for a schema whose references multiply.
_MAX_REFERENCE_DEPTH = 48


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
    values: tuple[Any, ...] | None = None  # The only values allowed, if the schemas list them. They are scalars.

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
            values = tuple(value for value in lists[0] if _identity(value) in allowed and shape._may_hold(value))
            shape = Shape(shape.nodes, frozenset(map(type_of, values)), values)
        return shape if shape.types else None

    def _may_hold(self, scalar: object) -> bool:
        """Checks a value's type and, for a string, its length."""
        if type_of(scalar) not in self.types:
            return False
        if not isinstance(scalar, str):
            return True
        is_long_enough = all(len(scalar) >= least for least in self.all_of("minLength"))
        return is_long_enough and all(len(scalar) <= most for most in self.all_of("maxLength"))


def _all_merged(shapes: Sequence[Shape], choices: Sequence[Shape]) -> list[Shape]:
    """Returns the shapes of the values that fit one of `shapes` and one of `choices`."""
    return [merged for shape in shapes for choice in choices if (merged := shape.merged(choice))]


def _listed_shapes(values: Sequence[Any], place: str) -> list[Shape]:
    """Returns the shapes of exactly these values. An array or object is described by its parts, as any other is."""
    shapes = [Shape(values=tuple(value for value in values if not isinstance(value, list | dict)))]
    for value in values:
        if isinstance(value, list):
            parts: Json = {"prefixItems": [{"const": item} for item in value], "minItems": len(value), "items": False}
        elif isinstance(value, dict):
            properties = {key: {"const": item} for key, item in value.items()}
            parts = {"properties": properties, "required": list(value), "additionalProperties": False}
        else:
            continue
        shapes.append(Shape((Node(parts, place),), frozenset({type_of(value)})))
    return shapes


def _identity(value: object) -> str:
    """Returns a text that is equal for values that JSON calls equal. Python's `==` would take 1 for true."""
    return json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value, sort_keys=True)


class ShapeFinder:
    """Finds the shapes of the parts of one schema. The writer of that schema's grammar owns it.

    If it is lenient, it passes over what it cannot enforce. Otherwise it raises UnenforceableError.
    """

    def __init__(self, root: Any, *, is_lenient: bool) -> None:
        self._root = root
        self._is_lenient = is_lenient
        self._negation = Negation(root)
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
                self._spend(len(shapes) * len(choices), node)
                combined = _all_merged(shapes, choices)
                if len(combined) > max(_MAX_SHAPES, len(choices)):
                    self.give_up(keyword, node, "it has too many combinations")
                else:
                    shapes = combined
        return shapes

    def _spend(self, steps: int, node: Node) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise UnenforceableError("the schema", node.place, "it is too large")

    def _conditions(self, node: Node, depth: int) -> Iterator[tuple[str, list[Shape]]]:
        """Yields each keyword of a schema that composes it, with the shapes of which a value must fit one."""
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
            elif isinstance(value, KEYWORD_KINDS.get(keyword, ())):
                checked[keyword] = value
            elif keyword in KEYWORD_KINDS:
                self.give_up(keyword, node, "its value has the wrong type")
        if "type" in checked and not named_types(checked["type"]):
            self.give_up("type", node, "it names no JSON type")
            del checked["type"]
        modifiers = {key: schema[key] for key in ("nullable", "minContains", "maxContains") if key in schema}
        return Node(checked | modifiers, node.place)

    def _own_shapes(self, node: Node) -> list[Shape]:
        schema = node.schema
        types = named_types(schema["type"]) if "type" in schema else ALL_TYPES
        if schema.get("nullable") is True:
            types |= {"null"}
        shapes = [Shape((node,), types)]
        if "enum" in schema:
            shapes = _all_merged(shapes, _listed_shapes(schema["enum"], node.place))
        if "const" in schema:
            shapes = _all_merged(shapes, _listed_shapes([schema["const"]], node.place))
        return shapes

    def _target(self, node: Node) -> Node:
        return Node(resolve_reference(node.schema["$ref"], self._root), node.schema["$ref"])

    def _rewritten_conditions(self, node: Node) -> Iterator[tuple[str, Any]]:
        """Yields each of `not`, `if` and the `dependent` keywords as a schema that does without it."""
        schema = node.schema
        if "not" in schema:
            opposite = self._negation.opposite(schema["not"])
            if opposite is None:
                self.give_up("not", node, "its opposite cannot be written")
            else:
                yield "not", opposite
        if "if" in schema and schema.keys() & {"then", "else"}:
            opposite = self._negation.opposite(schema["if"])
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
        if sum(map(len, by_branch)) > _MAX_EXCLUSIVE_SHAPES:
            return [shape for shapes in by_branch for shape in shapes]
        exclusive = []
        for index, shapes in enumerate(by_branch):
            for other_index, other in enumerate(branches):
                pairs = itertools.product(shapes, by_branch[other_index])
                if other_index == index or not any(self._may_overlap(*pair, depth) for pair in pairs):
                    continue
                opposite = self._negation.opposite(other.schema)
                outside = self.shapes([Node(opposite, other.place)], depth)
                narrowed = _all_merged(shapes, outside)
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
