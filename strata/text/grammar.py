"""Writes what a reply's answer may be as a grammar for llguidance: JSON of a schema, tool calls, or text with calls."""

from collections.abc import Callable, Sequence

import attrs

from strata.errors import RequestError
from strata.text.call_syntax import CallSyntax, CallWriter
from strata.text.json_grammar import JsonGrammar, llguidance_json
from strata.text.lark import ANY_TEXT, Grammar, cached_compile_error, compile_error, either, first_line
from strata.text.messages import Json, Message, quoted
from strata.text.shapes import Node, UnenforceableError
from strata.text.tokenizer import Tokenizer
from strata.text.tool_schemas import parameter_types

_GAP_AFTER_REASONING = r"/\n{1,2}/?"
_NOT_BLANK = r"/\s*\S(?s:.*)/"


@attrs.frozen(kw_only=True)
class Tool:
    """A tool that the reply may call."""

    name: str
    schema: Json
    is_strict: bool = False  # Every keyword of its schema must be enforced, or the request refused.


class AnswerGrammar:
    """Writes the grammar of one reply's answer. Each public method returns the whole grammar, so call only one.

    They raise RequestError if the answer's schema or a strict tool cannot be enforced.
    """

    def __init__(self, syntax: CallSyntax, tokenizer: Tokenizer, tools: Sequence[Tool]) -> None:
        self._syntax = syntax
        self._tokenizer = tokenizer
        self._tools = tools
        self._grammar = Grammar()

    def json_or_calls(self, schema: Message | None, *, follows_reasoning: bool) -> str:
        """Returns the grammar of an answer that is either only calls, or only JSON of `schema` if there is one."""
        choices = []
        if self._tools:
            choices.append(self._syntax.calls_alone(self._grammar, self._tokenizer, self._any_call()))
        if schema is not None:
            choices.append(self._json_answer(schema))
        gap = _GAP_AFTER_REASONING if follows_reasoning else ""
        return self._grammar.text(f"{gap} {either(choices)}")

    def text_with_calls(self) -> str:
        """Returns the grammar of free text in which whatever opens a call must go on as a valid call."""
        tokenizer = self._tokenizer
        pieces = [self._syntax.text_and_calls(self._grammar, tokenizer, self._any_call())]
        # No regular expression matches a special token, so those that free text may hold are listed. A silent one
        # could hide inside a tag, where the grammar would miss the tag and the parser would not.
        free_tokens = {
            token
            for text, token in tokenizer.special.items()
            if text in self._syntax.tags or not tokenizer.is_silent(token)
        }
        free_tokens -= tokenizer.end_tokens | self._syntax.opening_tokens(tokenizer)
        if free_tokens:
            pieces.append(f"{ANY_TEXT} <[{','.join(map(str, sorted(free_tokens)))}]>")
        # The answer may not be blank, so that a model that wrote its call in the reasoning has to write it again.
        return self._grammar.text(f"{either(pieces)}+ {ANY_TEXT} | {_NOT_BLANK}")

    def _json_answer(self, schema: Message) -> str:
        """Returns the rule of an answer in JSON. Its required keys keep the schema's order, as OpenAI's API promises.

        llguidance's own compiler comes first, since its grammars are the smallest. It also comes last, with `oneOf`
        read as `anyOf`, for a schema that is too large for `JsonGrammar`.
        """
        compiled = llguidance_json(schema)
        if not compile_error(f"start: {compiled}"):
            return self._grammar.rule(compiled)

        def write(grammar: Grammar) -> str | None:
            return JsonGrammar(grammar, schema, is_lenient=False, keeps_order=True).value([Node(schema)])

        problem = _problem_with(write)
        if not problem and (rule := write(self._grammar)):
            return rule
        compiled = llguidance_json(schema, coerce_one_of=True)
        if not compile_error(f"start: {compiled}"):
            return self._grammar.rule(compiled)
        raise RequestError(f"Strata cannot enforce this JSON schema: {problem}.")

    def _any_call(self) -> str:
        calls = [self._call(self._grammar, self._enforceable(tool)) for tool in self._tools]
        return self._grammar.rule(either(call for call in calls if call))

    def _enforceable(self, tool: Tool) -> Tool:
        """Returns the tool, with an empty schema if its own has no grammar. Only a strict tool is refused for that."""
        problem = _problem_with(lambda grammar: self._call(grammar, tool))
        if problem and tool.is_strict:
            raise RequestError(f"Strata cannot enforce the schema of the strict tool {quoted(tool.name)}: {problem}.")
        return attrs.evolve(tool, schema={}) if problem else tool

    def _call(self, grammar: Grammar, tool: Tool) -> str | None:
        values = JsonGrammar(grammar, tool.schema, is_lenient=not tool.is_strict, keeps_order=False)
        shapes = values.finder.shapes([Node({"type": "object"}), Node(tool.schema)])
        writer = CallWriter(
            grammar=grammar, tokenizer=self._tokenizer, values=values, types=parameter_types(tool.schema)
        )
        return self._syntax.call_rule(writer, tool.name, shapes)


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
    return first_line(cached_compile_error(grammar.text(start)))
