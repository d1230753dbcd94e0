"""Decides how a chat's reply is to be parsed, and which grammar binds it."""

import attrs

from strata.errors import RequestError
from strata.text.dialect import Dialect
from strata.text.grammar import AnswerGrammar, Tool
from strata.text.messages import ChatRequest, Json, field, objects, quoted, strict_tool_names
from strata.text.reply_parser import ReplyFormat
from strata.text.template import Rendered
from strata.text.tokenizer import Tokenizer
from strata.text.tool_schemas import parameter_types


@attrs.frozen(kw_only=True)
class _ToolChoice:
    """What a request's `tool_choice` asks for."""

    names: frozenset[str]  # The tools that the reply may call.
    is_forced: bool = False  # The reply must be calls.
    is_single: bool = False  # The reply must be one call.


def _tool_choice(choice: object, declared: frozenset[str]) -> _ToolChoice:
    if choice == "none":
        return _ToolChoice(names=frozenset())
    if choice in (None, "auto"):
        return _ToolChoice(names=declared)
    if choice == "required" and declared:
        return _ToolChoice(names=declared, is_forced=True)
    if not isinstance(choice, dict):
        raise RequestError("tool_choice must be auto or none, or with tools also required or one of those tools.")
    if choice.get("type") != "allowed_tools":
        return _ToolChoice(names=frozenset([_declared_name(choice, declared)]), is_forced=True, is_single=True)

    # Chat Completions nests the list one level deeper than Responses does.
    allowed = field(choice, "allowed_tools", dict, choice)
    names = frozenset(_declared_name(tool, declared) for tool in objects(allowed.get("tools"), "allowed_tools"))
    mode = field(allowed, "mode", str, "auto")
    if mode != "auto" and not (mode == "required" and names):
        raise RequestError("The mode of allowed_tools in tool_choice must be auto, or with tools also required.")
    return _ToolChoice(names=names, is_forced=mode == "required")


def _declared_name(reference: Json, declared: frozenset[str]) -> str:
    name = field(reference, "function", dict, reference).get("name")
    if not isinstance(name, str) or name not in declared:
        raise RequestError(f"tool_choice names {quoted(name)}, which is not one of the tools.")
    return name


def reply_rules(
    request: ChatRequest,
    tools: list[Json],
    rendered: Rendered,
    dialect: Dialect,
    tokenizer: Tokenizer,
    budget: int | None,
) -> tuple[ReplyFormat, str | None]:
    """Returns the reply's format and its grammar, if it has one. `budget` is the most tokens of reasoning."""
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
    choice = _tool_choice(request.tool_choice, frozenset(schemas))
    strict_names = strict_tool_names(request.tools)
    callable_tools = [
        Tool(name=name, schema=schema, is_strict=name in strict_names)
        for name, schema in schemas.items()
        if name in choice.names
    ]

    binds_answer = choice.is_forced or request.json_schema is not None
    if binds_answer and request.continue_final_message:
        raise RequestError("A message cannot be continued under a JSON schema or a forced tool_choice.")
    binds_calls = bool(choice.names & strict_names) or 0 < len(choice.names) < len(schemas)
    writer = AnswerGrammar(dialect.calls, tokenizer, callable_tools)
    grammar = None
    if binds_answer:
        answer_schema = None if choice.is_forced else request.json_schema
        grammar = writer.json_or_calls(answer_schema, follows_reasoning=rendered.can_reason)
    elif binds_calls:
        grammar = writer.text_with_calls()
    form = ReplyFormat(
        dialect=dialect,
        starts_reasoning=rendered.starts_reasoning,
        may_reason=rendered.may_reason,
        tools={tool.name: parameter_types(tool.schema) for tool in callable_tools},
        one_call=request.parallel_tool_calls is False or choice.is_single,
        is_constrained=grammar is not None or budget is not None,
        is_json=request.json_schema is not None,
        are_calls_checked=grammar is not None,
    )
    return form, grammar
