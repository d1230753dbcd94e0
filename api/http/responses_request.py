"""Reads the body of a request to OpenAI's Responses API.

There, a conversation is a flat list of typed items. Here they become messages in OpenAI's chat shape. An item of a
type that Strata does not know becomes a note, so that its text still reaches the model.
"""

import json

import attrs

from strata.api.http.request_fields import (
    ChatBody,
    effort_at,
    reasoning_options,
    refuse_unsupported,
    sampling_options,
    schema_of,
)
from strata.api.http.responses_tools import CALL_KINDS, ClientTool, ResponsesTools, flat_name
from strata.errors import RequestError
from strata.text.content import join_lines, note_for, readable_fields, text_of
from strata.text.messages import ChatRequest, Json, field, objects, optional

_CALL_KINDS_BY_ITEM_TYPE = {kind.item_type: kind for kind in CALL_KINDS.values()}


@attrs.frozen(kw_only=True)
class ResponsesBody(ChatBody):
    """A request's body in Strata's terms, with what is needed to write the reply's calls as items."""

    tools_by_name: dict[str, ClientTool]


def read_responses(body: Json) -> ResponsesBody:
    """Translates a request's body, or raises RequestError."""
    refuse_unsupported(
        body, n=[1], previous_response_id=[""], conversation=[], prompt=[], background=[False], top_logprobs=[0]
    )
    given = body.get("input")
    items = [{"role": "user", "content": given}] if isinstance(given, str) else objects(given, "input")

    conversation = _Conversation(body)
    for item in items:
        conversation.add(item)

    tools = conversation.tools
    request = ChatRequest(
        messages=conversation.messages,
        tools=tools.functions,
        tools_in_messages=frozenset(tools.shown_in_messages),
        tool_choice=tools.choice(body.get("tool_choice") or "auto"),
        parallel_tool_calls=body.get("parallel_tool_calls"),
        json_schema=schema_of(conversation.answer_format),
        enable_thinking=conversation.reasoning.is_enabled,
        reasoning_effort=conversation.reasoning.effort,
        reasoning_budget=conversation.reasoning.budget,
        chat_template_kwargs=body.get("chat_template_kwargs"),
        sampling=sampling_options(body),
    )
    return ResponsesBody(request, tools.skipped, tools_by_name=tools.by_name)


class _Conversation:
    """The messages and the settings of one request. They start as its body gives them, and each item adds to them."""

    def __init__(self, body: Json) -> None:
        self.messages: list[Json] = [{"role": "system", "content": optional(body, "instructions", str)}]
        self.tools = ResponsesTools(body.get("tools"))
        self.reasoning = reasoning_options(body)
        self.answer_format = field(field(body, "text", dict, {}), "format", dict, {})

    def add(self, item: Json) -> None:
        """Reads the next item of the input."""
        is_reference = item.keys() == {"id"}  # The type is optional for references as well as for messages.
        kind = field(item, "type", str, "item_reference" if is_reference else "message")
        match kind:
            case "message" if item.get("role") == "assistant":
                self._extend_assistant("content", text_of(item.get("content")))
            case "message":
                self.messages.append({"role": item.get("role"), "content": item.get("content")})
            case "agent_message":
                self._add_agent_message(item)
            case "reasoning":
                self._extend_assistant("reasoning_content", text_of(item.get("content") or item.get("summary")))
            case "additional_tools":
                self.tools.declare(item.get("tools"))
            case "configuration_update":
                self._update_configuration(item)
            case "item_reference":
                raise RequestError("Strata stores no items, so it cannot honour an item_reference. Set store to false.")
            case "compaction_trigger":
                raise RequestError("Strata cannot honour a compaction_trigger. Ask the model for a summary instead.")
            case _ if kind in _CALL_KINDS_BY_ITEM_TYPE:
                call_kind = _CALL_KINDS_BY_ITEM_TYPE[kind]
                self._add_call(item, call_kind.function_name or flat_name(item), call_kind.to_arguments(item))
            case _:
                self._add_other(kind, item)

    def _add_other(self, kind: str, item: Json) -> None:
        """Sorts an item by the pattern of its type, which covers the types that OpenAI keeps adding."""
        if kind.endswith("_output"):
            self._add_result(kind, item)
        elif item.get("call_id") is not None:
            # This is a call to a tool that Strata does not offer. Its result follows as an item of its own.
            self._add_call(item, kind.removesuffix("_call"), readable_fields(item))
        elif kind.endswith("_call"):
            # OpenAI's servers ran this call for the assistant, and the item holds the result too.
            self._extend_assistant("content", note_for(item))
        else:
            self.messages.append({"role": "system", "content": note_for(item)})

    def _assistant_message(self) -> Json:
        """Returns the message that gathers the items of the current reply, which is one turn to the model."""
        if self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": []})
        return self.messages[-1]

    def _extend_assistant(self, name: str, text: str) -> None:
        message = self._assistant_message()
        message[name] = join_lines(message[name], text)

    def _add_call(self, item: Json, name: str, arguments: object) -> None:
        self._assistant_message()["tool_calls"].append(
            {"id": item.get("call_id"), "name": name, "arguments": arguments}
        )

    def _add_result(self, kind: str, item: Json) -> None:
        output = item.get("output")
        content: object
        if kind == "tool_search_output":
            content = self.tools.declare_found(item.get("tools"))
        elif kind == "shell_call_output":
            content = join_lines(*map(_command_result, objects(output, "output")))
        elif kind == "apply_patch_call_output":
            content = join_lines(field(item, "status", str, ""), text_of(output))
        elif isinstance(output, str | list) or kind in ("function_call_output", "custom_tool_call_output"):
            content = output
        else:
            content = json.dumps(readable_fields(item), ensure_ascii=False)
        # The result of a local shell names its call in `id`.
        call_id = item.get("call_id") or item.get("id")
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": content})

    def _add_agent_message(self, item: Json) -> None:
        """Makes another agent's message a user's message, since it is what this model must answer."""
        author = field(item, "author", str, "an agent")
        recipient = field(item, "recipient", str, "you")
        content = join_lines(f"[Message from {author} to {recipient}]", text_of(item.get("content")))
        self.messages.append({"role": "user", "content": content})

    def _update_configuration(self, item: Json) -> None:
        if effort := effort_at(field(item, "reasoning", dict, {}), "effort"):
            self.reasoning = attrs.evolve(self.reasoning, effort=effort)
        self.answer_format = field(field(item, "text", dict, {}), "format", dict, self.answer_format)
        self.tools.update(field(item, "tools", dict, {}))


def _command_result(result: Json) -> str:
    """Returns what one command of a shell call printed, and how it ended."""
    outcome = field(result, "outcome", dict, {})
    ending = "The command timed out." if outcome.get("type") == "timeout" else f"Exit code: {outcome.get('exit_code')}"
    errors = field(result, "stderr", str, "")
    return join_lines(field(result, "stdout", str, ""), f"stderr: {errors}" if errors else "", ending)
