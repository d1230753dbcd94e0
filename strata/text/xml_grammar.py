"""Writes the grammar of a call's parameters in Qwen's XML, where a string is bare text and any other value is JSON.

The grammar must end each value exactly where `call_parser` does, or the parser would deliver values that the grammar
has not checked. So it too lets a string end at the next parameter's tag, if the model forgets `</parameter>`.
"""

import attrs

from strata.text.json_grammar import JsonGrammar, Property, counts_of
from strata.text.lark import ANY_BYTES, ANY_TEXT, Grammar, both, either, literal, other_than
from strata.text.markup import FUNCTION_END, PARAMETER, PARAMETER_END
from strata.text.members import MEMBER_BITS, Member, MemberOrder
from strata.text.shapes import Shape
from strata.text.tool_schemas import STRING, ParameterTypes

_KEY = r"/[^<>\s]+( [^<>\s]+)*/"
_NEWLINE = literal("\n")
_FUNCTION_END = literal(f"{FUNCTION_END}\n")
_PARAMETER_END = literal(f"{PARAMETER_END}\n")
_VALUE_END = literal(f"\n{PARAMETER_END}\n")
# Forgiving a missing closing tag takes a rule for each kind of string and each parameter that may follow it, and
# llguidance has room for only 65,000 symbols in the grammar of all tools.
_MAX_UNCLOSED_RULES = 48
_FREE_TEXT = both([])
_HOLDS_TAG = f"{ANY_BYTES} {either(map(literal, [PARAMETER_END, PARAMETER, FUNCTION_END]))} {ANY_BYTES}"
# Where a parameter has other types beside string, a text that starts like this is read as that type.
_LINE_END = rf"/[ \t]*/ ({_NEWLINE} {ANY_BYTES})?"
_NUMBER = rf"/\s*-?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?/ {_LINE_END}"
_SPELLINGS = {
    "null": rf"/\s*null/ {_LINE_END}",
    "boolean": rf"/\s*([tT]rue|[fF]alse)/ {_LINE_END}",
    "integer": _NUMBER,
    "number": _NUMBER,
    "array": rf"/\s*\[/ {ANY_BYTES}",
    "object": rf"/\s*\{{/ {ANY_BYTES}",
}


@attrs.frozen(kw_only=True)
class _Parameter:
    """A parameter's opening tag and the values that may follow it."""

    tag: str  # A terminal.
    is_declared: bool
    is_required: bool
    text: str | None  # The terminal of its strings, if it may be a string.
    other_values: tuple[str, ...]  # The expressions of its values that are written as JSON.


class XmlGrammar:
    """Adds the rules of one tool's parameters to a grammar.

    `call_end` is the expression of the tag that follows `</function>`.
    """

    def __init__(self, grammar: Grammar, values: JsonGrammar, types: ParameterTypes, call_end: str) -> None:
        self._grammar = grammar
        self._values = values
        self._types = types
        self._call_end = call_end

    def parameters(self, shape: Shape) -> str | None:
        """Returns the rule from a call's first parameter to its last tag, or None if no call fits the shape."""
        parameters = []
        for one in self._values.properties(shape, is_closed=True):
            parameter = self._parameter(one)
            if parameter.text or parameter.other_values:
                parameters.append(parameter)
            elif parameter.is_required:
                return None
        parameters.sort(key=lambda parameter: not parameter.is_required)
        counts = counts_of(shape, "Properties")

        # Required parameters for which no bit is left come first, in the schema's order.
        surplus = max(len([one for one in parameters if one.is_required]) - MEMBER_BITS, 0)
        fixed = [f"{one.tag} {_NEWLINE} {self._closed_value(one)}" for one in parameters[:surplus]]
        parameters = parameters[surplus:]
        members = [
            Member(rule=one.tag, is_required=one.is_required, may_repeat=not one.is_declared) for one in parameters
        ]
        order = MemberOrder(self._grammar, members, counts.minus(surplus), keeps_order=False)
        if not order.is_possible:
            return None
        free = self._grammar.with_parameter(f"{self._in_any_order(parameters, order)}::_", "0x0")
        return self._grammar.rule(" ".join([*fixed, free]))

    def _in_any_order(self, parameters: list[_Parameter], order: MemberOrder) -> str:
        """Defines the parametric rule that stands between parameters, and returns its name."""
        grammar = self._grammar
        between = grammar.new_name()
        # Parameters with the same values share the rule that follows their tags.
        examples = {self._closed_value(parameter): parameter for parameter in parameters}
        names = {value: grammar.new_name() for value in examples}
        after_tags = [names[self._closed_value(parameter)] for parameter in parameters]

        steps = [order.step(index, one.tag, after_tags[index]) for index, one in enumerate(parameters)]
        steps.append(f"{_FUNCTION_END} {self._call_end} %if {order.may_end}")
        grammar.define(f"{between}::_", "\n | ".join(steps))

        may_forgive_all = len(examples) * len(parameters) <= _MAX_UNCLOSED_RULES
        for value, example in examples.items():
            choices = [f"{_NEWLINE} {value} {between}::_"]
            # A string with conditions cannot hold a tag, so without these choices the mask forces its closing tag.
            if example.text == _FREE_TEXT or (example.text and may_forgive_all):
                for index, following in enumerate(parameters):
                    if following.is_declared:
                        unclosed = grammar.lazy_rule(f"{_before_tag(example.text)} {following.tag}")
                        choices.append(order.step(index, f"{_NEWLINE} {unclosed}", after_tags[index]))
                # Free text may hold `</function>`, so there only the tag that follows it ends the value.
                define = grammar.terminal if example.text == _FREE_TEXT else grammar.lazy_rule
                last = define(f"{example.text} {_NEWLINE} {_FUNCTION_END}")
                choices.append(f"{_NEWLINE} {last} {self._call_end} %if {order.may_end}")
            grammar.define(f"{names[value]}::_", "\n | ".join(choices))
        return between

    def _closed_value(self, parameter: _Parameter) -> str:
        """Returns the rule of a value with its closing tag."""
        choices = [f"{value} {_VALUE_END}" for value in parameter.other_values]
        if parameter.text == _FREE_TEXT:
            choices.append(self._grammar.lazy_rule(f"{ANY_TEXT} {_PARAMETER_END}"))
        elif parameter.text:
            choices.append(self._grammar.lazy_rule(f"{parameter.text} {_VALUE_END}"))
        return self._grammar.rule(either(choices))

    def _parameter(self, one: Property) -> _Parameter:
        key = both([one.key_terminal, _KEY]) if one.key is None else literal(one.key)
        # The parser casts a value by these types, so a value of another type would not arrive as it was checked.
        read_as = self._types.others if one.key is None else self._types.of(one.key)
        if "number" in read_as:
            read_as |= {"integer"}
        shapes = self._values.finder.shapes(one.nodes)
        texts = [self._values.text_terminal(shape) for shape in shapes if "string" in shape.types]
        other_values = [
            rule for shape in shapes for rule in self._values.choices(shape, shape.types & read_as - STRING)
        ]

        text = None
        other_types = read_as - STRING
        if _FREE_TEXT in texts and all(self._takes_any(shapes, kind) for kind in other_types):
            text = _FREE_TEXT
            other_values = []
        elif any(texts):
            excluded = [_HOLDS_TAG, *(_SPELLINGS[kind] for kind in sorted(other_types))]
            text = self._grammar.terminal(both([either(filter(None, texts)), other_than(either(excluded))]))
        return _Parameter(
            tag=self._grammar.terminal(f'{literal(PARAMETER)} {key} ">"'),
            is_declared=one.key is not None,
            is_required=one.is_required,
            text=text,
            other_values=tuple(other_values),
        )

    def _takes_any(self, shapes: list[Shape], kind: str) -> bool:
        """Returns whether one of the shapes allows every value of a type."""
        free = self._values.choices(Shape(), frozenset({kind}))
        return any(kind in shape.types and self._values.choices(shape, frozenset({kind})) == free for shape in shapes)


def _before_tag(text: str) -> str:
    """Returns the terminal of a string and of what parts it from the next parameter's tag, short of a proper end."""
    if text == _FREE_TEXT:
        return r"/((?s:.*)(\n|<\/parameter>[ \t]*))?/"
    return f"{text} {_NEWLINE}"
