"""Writes the grammar of the JSON values that fit a schema.

llguidance has a compiler for schemas, which is used here for numbers and strings. Objects and arrays are written here,
because that compiler fixes the order of keys and lacks keywords that zod and pydantic use.
"""

import itertools
import json
from collections.abc import Sequence
from typing import Any

import attrs

from strata.text.keywords import EXCLUDED_PATTERN, EXCLUDED_STRINGS, NUMBER_KEYWORDS
from strata.text.lark import ANY_TEXT, EMPTY, Grammar, both, either, expression_error, literal, other_than
from strata.text.members import MEMBER_BITS, Counts, Member, repeated, separated_members
from strata.text.messages import Json, Message
from strata.text.patterns import PatternError, pattern_terminal, rust_pattern
from strata.text.shapes import Node, Shape, ShapeFinder
from strata.text.string_formats import FORMAT_PATTERNS, LLGUIDANCE_FORMATS

# Unbounded whitespace would let a model that dislikes the schema pad its reply until max_tokens.
_WHITESPACE = r"[ \n\t]{1,40}"
_COMMA = f"/({_WHITESPACE})?,({_WHITESPACE})?/"
_COLON = f"/({_WHITESPACE})?:({_WHITESPACE})?/"
_UNESCAPED_TEXT = r'/[^"\\\x00-\x1f\x7f]*/'
_QUOTE = literal('"')
_MAX_KEY_PATTERNS = 4  # Each combination of patterns needs a rule of its own.
_OBJECT_KEYWORDS = (
    "properties",
    "required",
    "patternProperties",
    "additionalProperties",
    "unevaluatedProperties",
    "propertyNames",
    "minProperties",
    "maxProperties",
)
_ARRAY_KEYWORDS = ("items", "prefixItems", "unevaluatedItems", "minItems", "maxItems", "uniqueItems", "contains")


def llguidance_json(schema: Message, *, coerce_one_of: bool = False) -> str:
    """Returns the expression that has llguidance compile a schema itself."""
    options = {"whitespace_pattern": _WHITESPACE, "coerce_one_of": coerce_one_of}
    return "%json " + json.dumps({**schema, "x-guidance": options})


def counts_of(shape: Shape, counted: str) -> Counts:
    """Returns the tightest of a shape's bounds on its `Length`, `Items` or `Properties`."""
    return Counts(least=max([0, *shape.all_of(f"min{counted}")]), most=min(shape.all_of(f"max{counted}"), default=None))


@attrs.frozen(kw_only=True)
class Property:
    """A key that an object may have, or a family of keys, with the schemas that its value must fit."""

    key: str | None = None
    key_terminal: str = ""  # The family, if there is no single key.
    nodes: Sequence[Node]
    is_required: bool = False


class JsonGrammar:
    """Adds the rules of one schema to a grammar. A method returns None where no value can fit.

    An object that declares its keys gets no others unless the schema speaks of others. Declared keys are what the
    schema's author wants, and a model that may invent keys misspells them.
    """

    def __init__(self, grammar: Grammar, root: Any, *, is_lenient: bool, keeps_order: bool) -> None:
        self._grammar = grammar
        self._keeps_order = keeps_order
        self._rules: dict[str, str | None] = {}
        self.finder = ShapeFinder(root, is_lenient=is_lenient)

    def value(self, nodes: Sequence[Node]) -> str | None:
        """Returns the rule of the values that fit all of `nodes`."""
        identity = json.dumps(sorted({json.dumps(node.schema) for node in nodes}))
        if identity not in self._rules:
            name = self._grammar.new_name()
            self._rules[identity] = name  # A recursive schema finds the name before its rule is defined.
            choices = [rule for shape in self.finder.shapes(nodes) for rule in self.choices(shape, shape.types)]
            if choices:
                self._grammar.define(name, either(choices))
            else:
                self._rules[identity] = None
        return self._rules[identity]

    def choices(self, shape: Shape, types: frozenset[str]) -> list[str]:
        """Returns expressions that together allow the values of a shape that have one of `types`."""
        choices = []
        if "object" in types:
            is_free = not any(map(shape.having, _OBJECT_KEYWORDS))
            choices.append(self._compiled(shape, "object", []) if is_free else self.object(shape))
        if "array" in types:
            is_free = not any(map(shape.having, _ARRAY_KEYWORDS))
            choices.append(self._compiled(shape, "array", []) if is_free else self._array(shape))
        if "string" in types:
            choices.append(self._string(shape))
        if types & {"number", "integer"}:
            choices.append(self._compiled(shape, "number" if "number" in types else "integer", NUMBER_KEYWORDS))
        choices += [self._compiled(shape, kind, []) for kind in ("boolean", "null") if kind in types]
        return [choice for choice in choices if choice]

    def _compiled(self, shape: Shape, kind: str, keywords: Sequence[str]) -> str | None:
        """Has llguidance compile the values of one type under these keywords of a shape."""
        parts = _type_and_values(shape, kind)
        for keyword in keywords:
            for node in shape.having(keyword):
                parts.append({keyword: node.schema[keyword]})
                error = expression_error(llguidance_json({"allOf": parts}))
                if "unsatisfiable" in error.lower():
                    return None
                if error:
                    self.finder.give_up(keyword, node, "its value is out of range")
                    parts.pop()
        return self._grammar.rule(llguidance_json({"allOf": parts}))

    def _string(self, shape: Shape) -> str | None:
        if not (shape.having(EXCLUDED_PATTERN) or (shape.having(EXCLUDED_STRINGS) and shape.values is None)):
            try:
                expression = llguidance_json({"allOf": _string_parts(shape)})
            except PatternError:
                pass  # `text_terminal` reports it with its place.
            else:
                error = expression_error(expression)
                if not error:
                    return self._grammar.rule(expression)
                if "unsatisfiable" in error.lower():
                    return None
        text = self.text_terminal(shape)
        return text and self._quoted(text)

    def _quoted(self, text: str) -> str:
        """Returns the terminal of the JSON strings that hold a text of the terminal `text` and need no escape."""
        return self._grammar.terminal(f"{_QUOTE} {both([text, _UNESCAPED_TEXT])} {_QUOTE}")

    def text_terminal(self, shape: Shape) -> str | None:
        """Returns the terminal of a shape's strings as bare text, without quotes or escapes."""
        lengths = counts_of(shape, "Length")
        if not lengths.is_possible:
            return None
        parts = []
        if excluded := [text for texts in shape.all_of(EXCLUDED_STRINGS) for text in texts if isinstance(text, str)]:
            parts.append(other_than(either(map(literal, excluded))))
        if lengths != Counts() and shape.values is None:  # A shape lists only values of an allowed length.
            parts.append(f"/(?s:.){lengths.quantifier}/")
        parts += [f"/{FORMAT_PATTERNS[name]}/" for name in shape.all_of("format") if name in FORMAT_PATTERNS]
        for keyword in ("pattern", EXCLUDED_PATTERN):
            for node in shape.having(keyword):
                if terminal := self._pattern(node.schema[keyword], "pattern", node):
                    parts.append(both([ANY_TEXT, terminal]) if keyword == "pattern" else other_than(terminal))
        if shape.values is None:
            return both(parts)
        texts = [value for value in shape.values if isinstance(value, str)]
        if parts:
            texts = [text for text in texts if self._grammar.matches(both(parts), text)]
        return either(map(literal, texts)) if texts else None

    def _pattern(self, pattern: str, keyword: str, node: Node) -> str | None:
        try:
            return pattern_terminal(self._grammar, pattern)
        except PatternError as error:
            self.finder.give_up(keyword, node, str(error))
            return None

    def object(self, shape: Shape, *, is_closed: bool = False) -> str | None:
        """Returns the expression of a shape's objects. `is_closed` is as for `properties`."""
        members = []
        for one in self.properties(shape, is_closed=is_closed):
            value = self.value(one.nodes)
            if value is None and one.is_required:
                return None
            if value is not None:
                key = self._quoted(one.key_terminal) if one.key is None else literal(literal(one.key))
                members.append(
                    Member(rule=f"{key} {_COLON} {value}", is_required=one.is_required, may_repeat=one.key is None)
                )
        counts = counts_of(shape, "Properties")
        inside = separated_members(self._grammar, members, _COMMA, counts, keeps_order=self._keeps_order)
        return inside and rf"/\{{({_WHITESPACE})?/ {inside} /({_WHITESPACE})?\}}/"

    def properties(self, shape: Shape, *, is_closed: bool = False) -> list[Property]:
        """Returns what an object may hold. With `is_closed`, even an empty `properties` declares all of its keys."""
        required = shape.required_keys
        declared = [key for keys in shape.all_of("properties") for key in keys]
        name_shapes = self.finder.shapes([node.child("propertyNames") for node in shape.having("propertyNames")])
        name_shapes = [name_shape for name_shape in name_shapes if "string" in name_shape.types]
        lists_names = all(name_shape.values is not None for name_shape in name_shapes)
        listed = [name for one in name_shapes if lists_names for name in one.values or () if isinstance(name, str)]
        names = [text for name_shape in name_shapes if (text := self.text_terminal(name_shape))]
        patterns = self._key_patterns(shape)

        properties = []
        keys = list(dict.fromkeys([*declared, *required, *listed]))
        for key in keys:
            matched = [pattern for pattern, terminal in patterns.items() if self._grammar.matches(terminal, key)]
            nodes = _value_nodes(shape, key, matched)
            if shape.having("propertyNames") and not (names and self._grammar.matches(either(names), key)):
                nodes = [Node(False)]
            properties.append(Property(key=key, nodes=nodes, is_required=key in required))
        if lists_names or not names:
            return properties

        speaks_of_others = any(map(shape.having, ("additionalProperties", "unevaluatedProperties", "propertyNames")))
        declares_keys = any(own is not False for keys in shape.all_of("properties") for own in keys.values())
        declares_keys = declares_keys or (is_closed and bool(shape.having("properties")))
        takes_others = speaks_of_others or not (declares_keys or patterns)
        takes_others = takes_others or counts_of(shape, "Properties").least > len(keys)
        undeclared = [either(names), other_than(either(map(literal, keys)))] if keys else [either(names)]
        for count in range(0 if takes_others else 1, len(patterns) + 1):
            for chosen in itertools.combinations(patterns, count):
                parts = [terminal if one in chosen else other_than(terminal) for one, terminal in patterns.items()]
                properties.append(
                    Property(key_terminal=both(undeclared + parts), nodes=_value_nodes(shape, None, chosen))
                )
        return properties

    def _key_patterns(self, shape: Shape) -> dict[str, str]:
        """Returns the terminal of each pattern in a shape's `patternProperties`."""
        terminals: dict[str, str] = {}
        for node in shape.having("patternProperties"):
            for pattern in node.schema["patternProperties"]:
                if len(terminals) == _MAX_KEY_PATTERNS:
                    self.finder.give_up("patternProperties", node, f"it has more than {_MAX_KEY_PATTERNS} patterns")
                elif terminal := self._pattern(pattern, "patternProperties", node):
                    terminals[pattern] = terminal
        return terminals

    def _array(self, shape: Shape) -> str | None:
        counts = counts_of(shape, "Items")
        prefix_length = max([0, *(len(_prefix_items(node)) for node in shape.nodes)])
        items = [_item_nodes(shape, index) for index in range(prefix_length + 1)]
        for node in shape.having("contains"):
            if node.schema.get("minContains", 1) != 0 or "maxContains" in node.schema:
                self.finder.give_up("contains", node, "a grammar cannot count the items that fit")
        if not counts.is_possible:
            return None
        inside = self._sequence([self.value(nodes) for nodes in items], counts)
        unique = [node for node in shape.having("uniqueItems") if node.schema["uniqueItems"]]
        if unique and counts.most not in (0, 1):
            members = None if prefix_length else self._listed_items(items[0])
            if members is None:
                self.finder.give_up("uniqueItems", unique[0], "a grammar can tell apart only a short list of values")
            else:
                inside = separated_members(self._grammar, members, _COMMA, counts, keeps_order=False)
        return inside and rf"/\[({_WHITESPACE})?/ {inside} /({_WHITESPACE})?\]/"

    def _sequence(self, rules: list[str | None], counts: Counts) -> str | None:
        """Returns what stands between an array's brackets. The last of `rules` is that of all further items."""
        first, *later = rules
        if first is None or counts.most == 0:
            return None if counts.least else EMPTY
        if not later:
            return repeated(first, _COMMA, counts)
        choices = [first] if counts.least <= 1 else []
        later_counts = attrs.evolve(counts.minus(1), least=max(counts.least - 1, 1))
        if later_counts.is_possible and (rest := self._sequence(later, later_counts)):
            choices.append(f"{first} {_COMMA} {self._grammar.rule(rest)}")
        if not choices:
            return None
        return either(choices) if counts.least else f"{either(choices)}?"

    def _listed_items(self, nodes: Sequence[Node]) -> list[Member] | None:
        """Returns a member for each value that fits `nodes`, or None unless they list few enough."""
        shapes = self.finder.shapes(nodes)
        if any(shape.values is None for shape in shapes):
            return None
        values = {json.dumps(value): value for shape in shapes for value in shape.values or ()}
        if len(values) > MEMBER_BITS:
            return None
        rules = [self.value([*nodes, Node({"const": value})]) for value in values.values()]
        return [Member(rule=rule) for rule in rules if rule]


def _type_and_values(shape: Shape, kind: str) -> list[Json]:
    parts: list[Json] = [{"type": kind}]
    if shape.values is not None:
        parts.append({"enum": list(shape.values)})
    return parts


def _string_parts(shape: Shape) -> list[Json]:
    """Returns what a shape says about strings, as schemas for llguidance."""
    parts = _type_and_values(shape, "string")
    parts += [{keyword: bound} for keyword in ("minLength", "maxLength") for bound in shape.all_of(keyword)]
    parts += [{"pattern": rust_pattern(pattern)} for pattern in shape.all_of("pattern")]
    for name in shape.all_of("format"):
        if name in LLGUIDANCE_FORMATS:
            parts.append({"format": name})
        elif name in FORMAT_PATTERNS:
            parts.append({"pattern": f"^(?:{FORMAT_PATTERNS[name]})$"})
    return parts


def _value_nodes(shape: Shape, key: str | None, matched_patterns: Sequence[str]) -> list[Node]:
    """Returns the schemas for the value of a key that matches these patterns. None is a key that nothing declares."""
    nodes = []
    for node in shape.nodes:
        own = [node.child("properties", key)] if key is not None and key in node.schema.get("properties", {}) else []
        patterns = node.schema.get("patternProperties", {})
        own += [node.child("patternProperties", pattern) for pattern in matched_patterns if pattern in patterns]
        if not own and "additionalProperties" in node.schema:
            own.append(node.child("additionalProperties"))
        nodes += own
    return nodes or [node.child("unevaluatedProperties") for node in shape.having("unevaluatedProperties")]


def _prefix_items(node: Node) -> list[Node]:
    """Returns the schemas of a tuple's items, which drafts before 2020-12 list under `items`."""
    if isinstance(node.schema.get("items"), list):
        return node.children("items")
    return node.children("prefixItems") if "prefixItems" in node.schema else []


def _item_nodes(shape: Shape, index: int) -> list[Node]:
    nodes = []
    for node in shape.nodes:
        prefix = _prefix_items(node)
        rest_keyword = "additionalItems" if isinstance(node.schema.get("items"), list) else "items"
        if index < len(prefix):
            nodes.append(prefix[index])
        elif rest_keyword in node.schema:
            nodes.append(node.child(rest_keyword))
    return nodes or [node.child("unevaluatedItems") for node in shape.having("unevaluatedItems")]
