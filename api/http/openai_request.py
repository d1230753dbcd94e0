"""Reads the body of a request to OpenAI's Chat Completions API, whose shapes are very nearly Strata's own."""

import attrs

from strata.api.http.request_fields import (
    custom_tool_function,
    reasoning_options,
    refuse_unsupported,
    sampling_options,
    schema_of,
)
from strata.text.messages import ChatRequest, Json, field, objects


@attrs.frozen
class ChatCompletionsBody:
    """A request's body in Strata's terms."""

    request: ChatRequest
    # The names of the custom tools. The model sees them as functions, and their calls must be turned back.
    custom_tools: frozenset[str]


def read_chat_completions(body: Json) -> ChatCompletionsBody:
    """Translates a request's body, or raises RequestError."""
    continues = field(body, "continue_final_message", bool, False)
    # `add_generation_prompt` may be false only beside `continue_final_message`, as Open WebUI sends them.
    refuse_unsupported(body, functions=[[]], modalities=[["text"]], add_generation_prompt=[True, not continues])

    tools = []
    custom_tools = set()
    for tool in objects(body.get("tools"), "tools"):
        if tool.get("type") == "custom":
            custom = field(tool, "custom", dict)
            name = field(custom, "name", str)
            custom_tools.add(name)
            tools.append(custom_tool_function(name, custom))
        else:
            tools.append(tool)

    logprobs = field(body, "top_logprobs", int, 0) if field(body, "logprobs", bool, False) else None
    reasoning = reasoning_options(body)
    request = ChatRequest(
        messages=field(body, "messages", list),
        tools=tools,
        tool_choice=_tool_choice(body.get("tool_choice")),
        parallel_tool_calls=body.get("parallel_tool_calls"),
        json_schema=body.get("json_schema") or schema_of(field(body, "response_format", dict, {})),
        enable_thinking=reasoning.is_enabled,
        reasoning_effort=reasoning.effort,
        reasoning_budget=reasoning.budget,
        continue_final_message=continues,
        chat_template_kwargs=body.get("chat_template_kwargs"),
        sampling=sampling_options(body, logprobs=logprobs),
    )
    return ChatCompletionsBody(request, frozenset(custom_tools))


def _tool_choice(choice: str | Json | None) -> str | Json | None:
    """Names custom tools as the functions that stand for them, and leaves the rest of a choice as it is."""
    if not isinstance(choice, dict):
        return choice
    if choice.get("type") != "allowed_tools":
        return _function_reference(choice)
    allowed = field(choice, "allowed_tools", dict)
    references = [_function_reference(tool) for tool in objects(allowed.get("tools"), "allowed_tools.tools")]
    return choice | {"allowed_tools": allowed | {"tools": references}}


def _function_reference(reference: Json) -> Json:
    if reference.get("type") == "custom":
        return {"type": "function", "function": field(reference, "custom", dict)}
    return reference
