"""The syntaxes in which models write tool calls: how each is read, spelled in a prompt, and bound by a grammar.

Expressions are in the Lark syntax of lark.py, in which `<[n]>` is token n.
"""

import abc
import json
from collections.abc import Sequence

import attrs

from strata.text.call_parser import CallParser, XmlAndJsonParser
from strata.text.dsml_grammar import DsmlGrammar
from strata.text.dsml_parser import DsmlParser
from strata.text.json_grammar import JsonGrammar
from strata.text.lark import ANY_TEXT, Grammar, either, literal
from strata.text.markup import CALL, CALL_END, CALL_TAGS, DSML, DSML_OPEN, FUNCTION, GRANITE_CALL
from strata.text.messages import Json
from strata.text.shapes import Shape
from strata.text.tokenizer import Tokenizer
from strata.text.tool_schemas import ParameterTypes
from strata.text.xml_grammar import XmlGrammar

_NEWLINE = literal("\n")


@attrs.frozen(kw_only=True)
class CallWriter:
    """What the rules of one tool's calls are written with."""

    grammar: Grammar
    tokenizer: Tokenizer
    values: JsonGrammar
    types: ParameterTypes


def _tag(tokenizer: Tokenizer, text: str) -> str:
    """Returns the expression of a tag, which is its token if the vocabulary has one."""
    return f"<[{tokenizer.special[text]}]>" if text in tokenizer.special else literal(text)


class CallSyntax(abc.ABC):
    """One syntax of calls. It holds no state, and belongs to a `Dialect`.

    In the grammar's methods, `call` is the rule that chooses between the expressions that `call_rule` returned.
    """

    tags: tuple[str, ...] = CALL_TAGS  # The tags that open a call. Models mix these two up, so both count.
    marker: str | None = None  # The token that the parser gets as MARKER.
    parser: type[CallParser] = XmlAndJsonParser
    is_xml = False

    def tokens_to_ban(self, tokenizer: Tokenizer) -> set[int]:
        """Returns the special tokens with which the model would open a call."""
        return {tokenizer.special[text] for text in (*self.tags, self.marker) if text in tokenizer.special}

    def with_calls(self, content: str, functions: Sequence[Json]) -> str:
        """Returns an assistant's text with its calls, for a template that would leave the calls out."""
        calls = [f"{CALL}\n{json.dumps(function, ensure_ascii=False)}\n{CALL_END}" for function in functions]
        return "\n".join([content, *calls] if content else calls)

    def shown_arguments(self, arguments: Json) -> Json:
        """Returns a past call's arguments in the form in which a template prints them as the model wrote them."""
        return arguments

    @abc.abstractmethod
    def call_rule(self, writer: CallWriter, name: str, shapes: Sequence[Shape]) -> str | None:
        """Returns the expression of a call whose arguments fit one of `shapes`, or None if no call can."""

    @abc.abstractmethod
    def calls_alone(self, grammar: Grammar, tokenizer: Tokenizer, call: str) -> str:
        """Returns the expression of an answer that is one or more calls, as the model's template writes them."""

    @abc.abstractmethod
    def text_and_calls(self, grammar: Grammar, tokenizer: Tokenizer, call: str) -> str:
        """Returns the expression of any text up to the first opening of a call, and of the calls that follow it."""

    @abc.abstractmethod
    def opening_tokens(self, tokenizer: Tokenizer) -> set[int]:
        """Returns the special tokens that `text_and_calls` takes as the start of a call."""


class XmlCalls(CallSyntax):
    """Qwen's XML. A call's rule starts after `<function=` and includes `</tool_call>`."""

    is_xml = True

    def shown_arguments(self, arguments: Json) -> Json:
        # Some of these templates would print Python's True and None.
        return {
            key: json.dumps(value) if value is None or isinstance(value, bool) else value
            for key, value in arguments.items()
        }

    def call_rule(self, writer: CallWriter, name: str, shapes: Sequence[Shape]) -> str | None:
        xml = XmlGrammar(writer.grammar, writer.values, writer.types, _tag(writer.tokenizer, CALL_END))
        choices = [rule for shape in shapes if (rule := xml.parameters(shape))]
        head = literal(f"{name}>\n")
        return f"{head} {either(choices)}" if choices else None

    def calls_alone(self, grammar: Grammar, tokenizer: Tokenizer, call: str) -> str:
        tagged = f"{_tag(tokenizer, CALL)} {_NEWLINE} {literal(FUNCTION)} {call}"
        return f"{tagged} ({_NEWLINE} {tagged})*"

    def text_and_calls(self, grammar: Grammar, tokenizer: Tokenizer, call: str) -> str:
        # After a backtick the tag is only mentioned, and the parser takes no call there.
        opening = grammar.lazy_rule(f"/((?s:.*)[^`])?/ {literal(FUNCTION)}")
        return f"{opening} {call}"

    def opening_tokens(self, tokenizer: Tokenizer) -> set[int]:
        return set()


class HermesCalls(CallSyntax):
    """One JSON object between each pair of `<tool_call>` tags. A call's rule is that object."""

    def call_rule(self, writer: CallWriter, name: str, shapes: Sequence[Shape]) -> str | None:
        choices = [rule for shape in shapes if (rule := writer.values.object(shape, is_closed=True))]
        head = literal(f'{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": ')
        return f'{head} {either(choices)} "}}"' if choices else None

    def calls_alone(self, grammar: Grammar, tokenizer: Tokenizer, call: str) -> str:
        tagged = f"{_tag(tokenizer, CALL)} {_NEWLINE} {call} {_NEWLINE} {_tag(tokenizer, CALL_END)}"
        return f"{tagged} ({_NEWLINE} {tagged})*"

    def text_and_calls(self, grammar: Grammar, tokenizer: Tokenizer, call: str) -> str:
        openings = [grammar.lazy_rule(f"{ANY_TEXT} {either(map(literal, self.tags))}")]
        openings += [f"{ANY_TEXT} <[{token}]>" for token in sorted(self.opening_tokens(tokenizer))]
        single = f"{call} {_NEWLINE} {_tag(tokenizer, CALL_END)}"
        return rf"{either(openings)} /\s{{1,2}}/? ({single} | {_list_of(call)})"

    def opening_tokens(self, tokenizer: Tokenizer) -> set[int]:
        return self.tokens_to_ban(tokenizer)


class GraniteCalls(HermesCalls):
    """The same objects as Hermes has, in one JSON list after `<|tool_call|>`."""

    def with_calls(self, content: str, functions: Sequence[Json]) -> str:
        return content + GRANITE_CALL + json.dumps(functions, ensure_ascii=False)

    def calls_alone(self, grammar: Grammar, tokenizer: Tokenizer, call: str) -> str:
        return f"{_tag(tokenizer, GRANITE_CALL)} {_list_of(call)}"


class DsmlCalls(CallSyntax):
    """DeepSeek's DSML, in which one block holds all calls. A call's rule includes its own two tags."""

    tags = (DSML_OPEN,)
    marker = DSML
    parser = DsmlParser

    def call_rule(self, writer: CallWriter, name: str, shapes: Sequence[Shape]) -> str | None:
        dsml = DsmlGrammar(writer.grammar, _tag(writer.tokenizer, DSML))
        choices = [rule for shape in shapes if (rule := dsml.parameters(writer.values, shape))]
        return dsml.call(name, either(choices)) if choices else None

    def calls_alone(self, grammar: Grammar, tokenizer: Tokenizer, call: str) -> str:
        return DsmlGrammar(grammar, _tag(tokenizer, DSML)).block(call, follows_text=False)

    def text_and_calls(self, grammar: Grammar, tokenizer: Tokenizer, call: str) -> str:
        return DsmlGrammar(grammar, _tag(tokenizer, DSML)).block(call, follows_text=True)

    def opening_tokens(self, tokenizer: Tokenizer) -> set[int]:
        return self.tokens_to_ban(tokenizer)


def _list_of(call: str) -> str:
    return f'"[" {call} (", " {call})* "]"'
