"""Writes the grammar of calls in DSML, where a string is bare text and any other value is JSON.

Each tag holds the marker's token, which no regular expression matches. So a value can be any text, and still ends
exactly where `dsml_parser` ends it.
"""

from strata.text.json_grammar import JsonGrammar, Property, counts_of
from strata.text.lark import ANY_TEXT, Grammar, both, either, literal
from strata.text.members import Member, separated_members
from strata.text.shapes import Shape
from strata.text.tool_schemas import STRING

_KEY = r'/[^<>"\n]{1,256}/'
_NEWLINE = literal("\n")


class DsmlGrammar:
    """Adds the rules of calls to a grammar. `marker` is the expression of the marker's token."""

    def __init__(self, grammar: Grammar, marker: str) -> None:
        self._grammar = grammar
        self._marker = marker

    def block(self, call: str, *, follows_text: bool) -> str:
        """Returns the expression of a block of one or more of `call`, with any text before it if `follows_text`."""
        before = self._up_to_marker(ANY_TEXT if follows_text else r"/\n{0,2}/", "<")
        return f'{before} {self._marker} " calls>" {_NEWLINE} ({call} {_NEWLINE})+ "</" {self._marker} " calls>"'

    def call(self, name: str, parameters: str) -> str:
        """Returns the expression of a call of this tool."""
        head = literal(f' invoke name="{name}">')
        return f'"<" {self._marker} {head} {_NEWLINE} {parameters} {_NEWLINE} "</" {self._marker} " invoke>"'

    def parameters(self, values: JsonGrammar, shape: Shape) -> str | None:
        """Returns the expression of a call's parameters, one on each line, or None if no call fits the shape."""
        members = []
        for one in values.properties(shape, is_closed=True):
            if rule := self._parameter(values, one):
                members.append(Member(rule=rule, is_required=one.is_required, may_repeat=one.key is None))
            elif one.is_required:
                return None
        return separated_members(self._grammar, members, _NEWLINE, counts_of(shape, "Properties"), keeps_order=False)

    def _parameter(self, values: JsonGrammar, one: Property) -> str | None:
        key = both([one.key_terminal, _KEY]) if one.key is None else literal(one.key)
        shapes = values.finder.shapes(one.nodes)
        texts = [text for shape in shapes if "string" in shape.types and (text := values.text_terminal(shape))]
        others = [rule for shape in shapes for rule in values.choices(shape, shape.types - STRING)]

        choices = []
        if texts:
            choices.append(f"{self._attributes(key, is_string=True)} {self._up_to_marker(either(texts), '</')}")
        if others:
            choices.append(f'{self._attributes(key, is_string=False)} {either(others)} "</"')
        if not choices:
            return None
        return self._grammar.rule(f'"<" {self._marker} {either(choices)} {self._marker} " parameter>"')

    def _attributes(self, key: str, *, is_string: bool) -> str:
        """Returns the terminal of what follows the marker in a parameter's opening tag."""
        before = literal(' parameter name="')
        after = literal(f'" string="{str(is_string).lower()}">')
        return self._grammar.terminal(f"{before} {key} {after}")

    def _up_to_marker(self, text: str, bracket: str) -> str:
        """Returns one terminal for a text and the next tag's bracket, which a greedy lexer would add to the text."""
        return self._grammar.terminal(f"{text} {literal(bracket)}")
