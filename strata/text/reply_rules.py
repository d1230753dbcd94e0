"""Decides how a chat's reply is to be parsed, and which grammar binds it."""

from strata.errors import RequestError
from strata.text.grammar import answer_grammar
from strata.text.messages import ChatRequest, Json, field
from strata.text.reply_parser import ReplyFormat
from strata.text.template import CallForm, Rendered
from strata.text.tokenizer import Tokenizer
from strata.text.tool_schemas import parameter_types


def _callable(tools: list[Json], choice: object) -> list[Json]:
    if choice == "none":
        return []
    if choice in (None, "auto") or (choice == "required" and tools):
        return tools
    name = field(choice, "function", dict, choice).get("name") if isinstance(choice, dict) else None
    if not (named := [tool for tool in tools if tool["function"]["name"] == name]):
        raise RequestError("tool_choice must be auto or none, or with tools also required or one of those tools.")
    return named


def reply_rules(
    request: ChatRequest,
    tools: list[Json],
    rendered: Rendered,
    call_form: CallForm,
    tokenizer: Tokenizer,
    budget: int | None,
) -> tuple[ReplyFormat, str | None]:
    """Returns the reply's format and its grammar, if it has one. `budget` is the most tokens of reasoning."""
    schema = request.json_schema
    callable = _callable(tools, request.tool_choice)
    is_forced = request.tool_choice not in (None, "auto", "none")
    grammar = None
    if is_forced or schema is not None:
        if request.continue_final_message:
            raise RequestError("A message cannot be continued under a JSON schema or a forced tool_choice.")
        reasons = rendered.starts_reasoning or rendered.may_reason
        grammar = answer_grammar(None if is_forced else schema, callable, call_form, tokenizer, reasons)
    form = ReplyFormat(
        starts_reasoning=rendered.starts_reasoning,
        may_reason=rendered.may_reason,
        tools={tool["function"]["name"]: parameter_types(tool["function"]["parameters"]) for tool in callable},
        one_call=request.parallel_tool_calls is False or isinstance(request.tool_choice, dict),
        is_constrained=grammar is not None or budget is not None,
        is_json=schema is not None,
    )
    return form, grammar
