"""Reads the body of a request to Anthropic's Messages API.

There, calls, results and reasoning are content blocks of the user's and the assistant's messages. Here they become
the fields and the tool messages of OpenAI's chat shape.
"""

import attrs

from strata.api.http.anthropic_tools import MessagesTools
from strata.api.http.request_fields import (
    ChatBody,
    ReasoningOptions,
    effort_at,
    reasoning_options,
    refuse_unsupported,
    sampling_options,
    schema_of,
)
from strata.errors import RequestError
from strata.text.content import join_lines, note_for, text_of
from strata.text.messages import ChatRequest, Json, field, objects

_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
# Besides the blocks of tool use, these record what Anthropic's servers did. They become notes in any message.
_SERVER_RECORDS = ("mcp_tool_listing", "fallback")


def read_messages(body: Json) -> ChatBody:
    """Translates a request's body, or raises RequestError."""
    refuse_unsupported(body, n=[1], mcp_servers=[[]])
    given = objects(field(body, "messages", list), "messages")
    tools = MessagesTools(body.get("tools"))

    messages: list[Json] = []
    if given:
        messages.append({"role": "system", "content": _blocks(body.get("system"))})
    for message in _without_cleared(given):
        messages += _chat_messages(message, tools)

    choice = field(body, "tool_choice", dict, {})
    output_config = field(body, "output_config", dict, {})
    answer_format = field(output_config, "format", dict, field(body, "output_format", dict, {}))
    reasoning = _reasoning(body, given)
    request = ChatRequest(
        messages=messages,
        tools=tools.functions,
        tools_in_messages=frozenset(tools.shown_in_messages),
        tool_choice=_tool_choice(choice),
        parallel_tool_calls=not field(choice, "disable_parallel_tool_use", bool, False),
        json_schema=schema_of(answer_format),
        enable_thinking=reasoning.is_enabled,
        reasoning_effort=reasoning.effort,
        reasoning_budget=reasoning.budget,
        continue_final_message=bool(given) and given[-1].get("role") == "assistant",
        chat_template_kwargs=body.get("chat_template_kwargs"),
        sampling=sampling_options(body),
    )
    return ChatBody(request, tools.skipped)


def _reasoning(body: Json, messages: list[Json]) -> ReasoningOptions:
    """In this API a request that does not ask for reasoning gets none. Clients size `max_tokens` by that rule."""
    options = reasoning_options(body)
    for message in messages:
        if effort := effort_at(field(message, "output_config", dict, {}), "effort"):
            options = attrs.evolve(options, effort=effort)
    template_variables = field(body, "chat_template_kwargs", dict, {})
    if options == ReasoningOptions() and template_variables.keys().isdisjoint({"enable_thinking", "reasoning_effort"}):
        return ReasoningOptions(is_enabled=False)
    return options


def _tool_choice(choice: Json) -> str | Json:
    kind = field(choice, "type", str, "auto")
    if kind == "tool":
        return {"name": choice.get("name")}
    if kind not in _TOOL_CHOICES:
        raise RequestError("The type of tool_choice must be auto, any, tool or none.")
    return _TOOL_CHOICES[kind]


def _without_cleared(messages: list[Json]) -> list[Json]:
    """Drops the system messages that were meant to last only until a user's message which has since come."""
    last_user = max((index for index, message in enumerate(messages) if message.get("role") == "user"), default=0)
    earlier = [message for message in messages[:last_user] if message.get("clear_at") != "next_user_message"]
    return earlier + messages[last_user:]


def _blocks(content: object) -> list[Json]:
    if isinstance(content, str):
        return [_text_part(content)]
    return objects(content, "content")


def _text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def _chat_messages(message: Json, tools: MessagesTools) -> list[Json]:
    """Returns a message for each tool result in `message`, and then one for the rest of its blocks."""
    role = message.get("role")
    results = []
    parts = []
    thoughts = []
    calls = []
    for block in _blocks(message.get("content")):
        match block.get("type"):
            case "thinking" if role == "assistant":
                thoughts.append(field(block, "thinking", str, ""))
            case "redacted_thinking":
                pass  # Only Anthropic's servers can read it, and a note would teach the model to write such notes.
            case "tool_use" if role == "assistant":
                calls.append({"id": block.get("id"), "name": block.get("name"), "arguments": block.get("input")})
            case "tool_result":
                results.append(_tool_message(block, tools))
            case _:
                parts.append(_content_part(block, tools))
    if results and not (parts or thoughts or calls):
        return results
    rest = {"role": role, "content": parts, "reasoning_content": "\n\n".join(thoughts), "tool_calls": calls}
    return [*results, rest]


def _tool_message(result: Json, tools: MessagesTools) -> Json:
    parts = [_content_part(block, tools) for block in _blocks(result.get("content"))]
    if result.get("is_error") is True or result.get("status") == "failed":
        parts.insert(0, _text_part("Error:"))
    elif result.get("status") == "running":
        parts.insert(0, _text_part("Still running:"))
    return {"role": "tool", "tool_call_id": result.get("tool_use_id"), "content": parts}


def _content_part(block: Json, tools: MessagesTools) -> Json:
    """Turns the blocks that only this API has into text. `text_of` reads all others."""
    kind = field(block, "type", str, "text")
    if kind == "tool_reference":
        return _text_part(tools.reveal(field(block, "tool_name", str)))
    if kind in ("tool_addition", "tool_removal"):
        return _text_part(tools.apply(block))
    if kind == "compaction":
        changes = [tools.apply(change) for change in objects(block.get("tool_changes"), "tool_changes")]
        return _text_part(join_lines(text_of(block.get("content")), *changes))
    if kind.endswith(("_tool_use", "_tool_result")) or kind in _SERVER_RECORDS:
        return _text_part(note_for(block))
    return block
