"""Writes what a reply's answer may be as a grammar for llguidance: JSON of a schema, tool calls, or text with calls."""

import json
from collections.abc import Callable, Sequence

import attrs

from strata.errors import RequestError
from strata.text.json_grammar import JsonGrammar, llguidance_json
from strata.text.lark import ANY_TEXT, Grammar, compile_error, either, literal
from strata.text.markup import CALL, CALL_END, CALL_TAGS, FUNCTION, GRANITE_CALL
from strata.text.messages import Json, Message, quoted
from strata.text.shapes import Node, UnenforceableError
from strata.text.template import CallForm
from strata.text.tokenizer import Tokenizer
from strata.text.tool_schemas import parameter_types
from strata.text.xml_grammar import XmlGrammar

_NEWLINE = literal("\n")
_MAX_ERROR_LENGTH = 300


@attrs.frozen(kw_only=True)
class Tool:
    """A tool that the reply may call."""

    name: str
    schema: Json
    is_strict: bool = False  # Every keyword of its schema must be enforced, or the request refused.


def answer_grammar(
    schema: Message | None,
    tools: Sequence[Tool],
    form: CallForm,
    tokenizer: Tokenizer,
    *,
    allows_text: bool,
    follows_reasoning: bool,
) -> str:
    """Returns the grammar of an answer that is JSON of `schema` or calls to `tools`, or with `allows_text` both text
    and calls. Raises RequestError if `schema` or a strict tool cannot be enforced.
    """
    grammar = Grammar()
    calls = _Calls(grammar, form, tokenizer)
    if allows_text:
        return grammar.text(calls.among_text(tools))
    choices = [calls.alone(tools)] if tools else []
    if schema is not None:
        choices.append(_json_answer(grammar, schema))
    return grammar.text(rf"/\n{{1,2}}/? {either(choices)}" if follows_reasoning else either(choices))


def _json_answer(grammar: Grammar, schema: Message) -> str:
    """Returns the rule of an answer in JSON. Its required keys keep the schema's order, as OpenAI's API promises."""
    compiled = llguidance_json(schema)
    if not compile_error(f"start: {compiled}"):
        return grammar.rule(compiled)

    def write(target: Grammar) -> str | None:
        return JsonGrammar(target, schema, is_lenient=False, keeps_order=True).value([Node(schema)])

    if not (problem := _problem_with(write)):
        return write(grammar) or ""
    compiled = llguidance_json(schema, coerce_one_of=True)
    if not compile_error(f"start: {compiled}"):
        return grammar.rule(compiled)
    raise RequestError(f"Strata cannot enforce this JSON schema: {problem}.")


def _problem_with(write: Callable[[Grammar], str | None]) -> str:
    """Tries `write` on a grammar of its own. Returns why its rules are of no use, or an empty text if they compile."""
    grammar = Grammar()
    try:
        start = write(grammar)
    except UnenforceableError as error:
        return str(error)
    except RecursionError:
        return "it is nested too deep"
    if start is None:
        return "no value fits it"
    return compile_error(grammar.text(start)).partition("\n")[0][:_MAX_ERROR_LENGTH]


class _Calls:
    """Adds the rules of tool calls in one form to a grammar."""

    def __init__(self, grammar: Grammar, form: CallForm, tokenizer: Tokenizer) -> None:
        self._grammar = grammar
        self._form = form
        self._tokenizer = tokenizer

    def alone(self, tools: Sequence[Tool]) -> str:
        """Returns the expression of one or more calls, as the model's template writes them."""
        call = self._any_call(tools)
        if self._form == "granite":
            return f'{self._tag(GRANITE_CALL)} "[" {call} (", " {call})* "]"'
        if self._form == "xml":
            tagged = f"{self._tag(CALL)} {_NEWLINE} {literal(FUNCTION)} {call}"
        else:
            tagged = f"{self._tag(CALL)} {_NEWLINE} {call} {_NEWLINE} {self._tag(CALL_END)}"
        return f"{tagged} ({_NEWLINE} {tagged})*"

    def among_text(self, tools: Sequence[Tool]) -> str:
        """Returns the expression of free text in which whatever opens a call must go on as a call to one of `tools`."""
        grammar = self._grammar
        call = self._any_call(tools)
        tokenizer = self._tokenizer
        # A silent token could hide inside a tag, where the grammar would miss the tag and the parser would not.
        free_tokens = {
            token for text, token in tokenizer.special.items() if text in CALL_TAGS or not tokenizer.is_silent(token)
        }
        free_tokens -= tokenizer.end_tokens
        if self._form == "xml":
            # After a backtick the tag is only mentioned, and the parser takes no call there.
            opening = grammar.lazy_rule(f"/((?s:.*)[^`])?/ {literal(FUNCTION)}")
            calls = f"{opening} {call}"
        else:
            tag_tokens = {tokenizer.special[tag] for tag in CALL_TAGS if tag in tokenizer.special}
            free_tokens -= tag_tokens
            openings = [grammar.lazy_rule(f"{ANY_TEXT} {either(map(literal, CALL_TAGS))}")]
            openings += [f"{ANY_TEXT} <[{token}]>" for token in sorted(tag_tokens)]
            listed = f'"[" {call} (", " {call})* "]"'
            calls = rf"{either(openings)} /\s{{1,2}}/? ({call} {_NEWLINE} {self._tag(CALL_END)} | {listed})"
        pieces = [calls]
        if free_tokens:
            pieces.append(f"{ANY_TEXT} <[{','.join(map(str, sorted(free_tokens)))}]>")
        # The answer may not be blank, so that a model that wrote its call in the reasoning has to write it again.
        return rf"{either(pieces)}+ {ANY_TEXT} | /\s*\S(?s:.*)/"

    def _tag(self, text: str) -> str:
        special = self._tokenizer.special
        return f"<[{special[text]}]>" if text in special else literal(text)

    def _any_call(self, tools: Sequence[Tool]) -> str:
        return self._grammar.rule(either(map(self._call, tools)))

    def _call(self, tool: Tool) -> str:
        """Returns the expression of one call. In XML it starts after `<function=`, and includes `</tool_call>`."""
        problem = _problem_with(lambda trial: self._arguments(trial, tool))
        if problem and tool.is_strict:
            raise RequestError(f"Strata cannot enforce the schema of the strict tool {quoted(tool.name)}: {problem}.")
        if problem:  # Every other tool must be callable, whatever its schema.
            tool = attrs.evolve(tool, schema={})
        arguments = self._arguments(self._grammar, tool)
        if self._form == "xml":
            head = literal(f"{tool.name}>\n")
            return f"{head} {arguments}"
        head = literal(f'{{"name": {json.dumps(tool.name, ensure_ascii=False)}, "arguments": ')
        return f'{head} {arguments} "}}"'

    def _arguments(self, grammar: Grammar, tool: Tool) -> str | None:
        values = JsonGrammar(grammar, tool.schema, is_lenient=not tool.is_strict, keeps_order=False)
        shapes = values.finder.shapes([Node({"type": "object"}), Node(tool.schema)])
        if self._form == "xml":
            xml = XmlGrammar(grammar, values, parameter_types(tool.schema), self._tag(CALL_END))
            choices = [xml.parameters(shape) for shape in shapes]
        else:
            choices = [values.object(shape, is_closed=True) for shape in shapes]
        return grammar.rule(either(filter(None, choices))) if any(choices) else None
