"""Anthropic's Messages API."""

import json
from collections.abc import Callable, Iterator, Sequence

from strata.api.http.exchange import Exchange, new_id, refuse, sampling_options, status_of, timings
from strata.api.http.openai_format import schema_of
from strata.errors import RequestError, StrataError
from strata.events import Event, Finish, Reasoning, Text, ToolCall, ToolCallArguments, ToolCallStart
from strata.text.messages import ChatRequest, Json, field, function_tool, objects, optional
from strata.text.preparer import Preparer

_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_SIGNATURE = "unsigned"  # some clients drop a thinking block that has none


def anthropic_error(status: int, error: Exception) -> Json:
    kind = _ERRORS.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


def _blocks(content: object) -> list[Json]:
    """A document that is plain text becomes a text."""
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else objects(content, "content")
    for n, block in enumerate(blocks):
        if block.get("type") == "document" and field(block, "source", dict, {}).get("type") == "text":
            blocks[n] = {"type": "text", "text": field(block["source"], "data", str)}
    return blocks


def _messages(message: Json, define: Callable[[Json], Json]) -> Iterator[Json]:
    parts, thoughts, calls, has_results = [], [], [], False
    for block in _blocks(message.get("content")):
        match block.get("type"):
            case "thinking":
                thoughts.append(field(block, "thinking", str, ""))
            case "redacted_thinking":
                pass
            case "tool_use":
                calls.append({"id": block.get("id"), "name": block.get("name"), "arguments": block.get("input")})
            case "tool_result":
                has_results, content = True, [{"text": "Error:"}] * (block.get("is_error") is True)
                content += map(define, _blocks(block.get("content")))
                yield {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": content}
            case _:
                parts.append(define(block))
    if parts or not has_results:
        reasoning = "\n\n".join(thoughts)
        yield {"role": message.get("role"), "content": parts, "reasoning_content": reasoning, "tool_calls": calls}


def _request(body: Json) -> ChatRequest:
    refuse(body, mcp_servers=[[]])
    given, declared = objects(field(body, "messages", list), "messages"), objects(body.get("tools"), "tools")
    tools = {  # those of other types are run by Anthropic's servers, or have schemas that only those know
        field(tool, "name", str): function_tool(tool["name"], tool.get("description"), tool.get("input_schema"))
        for tool in declared
        if "input_schema" in tool or tool.get("type") in (None, "custom")
    }
    deferred, defined = [tool.get("name") for tool in declared if tool.get("defer_loading")], set[str]()

    def define(block: Json) -> Json:
        """A tool that a search has found is shown where it was found. Among the others, it would change the prefix."""
        if block.get("type") != "tool_reference":
            return block
        name = field(block, "tool_name", str)
        defined.update([name] * (name in deferred))
        return {"text": json.dumps(tools.get(name, name), ensure_ascii=False)}

    messages = [{"role": "system", "content": [block]} for block in _blocks(body.get("system"))]
    messages += [one for message in given for one in _messages(message, define)]
    thinking, output, choice = (field(body, name, dict, {}) for name in ("thinking", "output_config", "tool_choice"))
    if (kind := field(choice, "type", str, "auto")) not in (*_CHOICES, "tool"):
        raise RequestError("The type of tool_choice must be auto, any, tool or none.")
    return ChatRequest(
        messages=messages if given else [],
        tools=list(tools.values()),
        tools_in_messages=frozenset(defined),
        tool_choice=_CHOICES.get(kind) or {"name": choice.get("name")},
        parallel_tool_calls=not field(choice, "disable_parallel_tool_use", bool, False),
        json_schema=schema_of(field(output, "format", dict, field(body, "output_format", dict, {}))),
        reasoning_effort="none" if thinking.get("type") == "disabled" else output.get("effort"),
        reasoning_budget=optional(thinking, "budget_tokens", int),
        continue_final_message=bool(given) and given[-1].get("role") == "assistant",
        chat_template_kwargs=body.get("chat_template_kwargs"),
        sampling=sampling_options(body),
    )


def count_tokens(preparer: Preparer, body: Json) -> str:
    return json.dumps({"input_tokens": preparer.count(_request(body))})


def _usage(prompt: int, cached: int, reply: int) -> Json:
    """Clients add the three counts of input together."""
    cache = {"cache_read_input_tokens": cached, "cache_creation_input_tokens": 0}
    return {"input_tokens": prompt - cached, **cache, "output_tokens": reply}


class Messages(Exchange):
    def __init__(self, preparer: Preparer, body: Json) -> None:
        super().__init__(preparer, body)
        self.prepared = preparer.chat(_request(body))
        self._content: list[Json] = []  # a block's text and input are kept only for `response`
        self._open = ""  # the type of the last block, until it is stopped
        self._message = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": self._model}

    def opening(self) -> list[Json]:
        usage = _usage(len(self.prepared.tokens), 0, 0)  # message_delta corrects it
        message: Json = self._message | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return [{"type": "message_start", "message": message}]

    def _delta(self, kind: str, **fields: str) -> Json:
        return {"type": "content_block_delta", "index": len(self._content) - 1, "delta": {"type": kind, **fields}}

    def _stop(self) -> list[Json]:
        kind, self._open = self._open, ""
        signature = [self._delta("signature_delta", signature=_SIGNATURE)] * (kind == "thinking")
        return [*signature, {"type": "content_block_stop", "index": len(self._content) - 1}] if kind else []

    def _start(self, block: Json) -> list[Json]:
        stop, self._open = self._stop(), block["type"]
        self._content.append(dict(block))
        return [*stop, {"type": "content_block_start", "index": len(self._content) - 1, "content_block": block}]

    def _write(self, kind: str, text: str, **more: str) -> list[Json]:
        start = self._start({"type": kind, kind: "", **more}) if self._open != kind else []
        self._content[-1][kind] += text
        return [*start, self._delta(f"{kind}_delta", **{kind: text})]

    def _end(self, finish: Finish) -> tuple[Json, Json]:
        reason = "stop_sequence" if finish.stop_text and finish.reason == "stop" else _REASONS[finish.reason]
        usage = _usage(finish.prompt_tokens, finish.cached_tokens, finish.reply_tokens)
        return {"stop_reason": reason, "stop_sequence": finish.stop_text}, {"usage": usage, "timings": timings(finish)}

    def chunks(self, event: Event) -> list[Json]:
        match event:
            case Reasoning(text):
                return self._write("thinking", text, signature="")
            case Text(text) if text:
                return self._write("text", text)
            case ToolCallStart(id, name):
                return self._start({"type": "tool_use", "id": id, "name": name, "input": {}})
            case ToolCallArguments(text):
                return [self._delta("input_json_delta", partial_json=text)]
            case ToolCall():
                return self._stop()
            case Finish():
                delta, figures = self._end(event)
                return [*self._stop(), {"type": "message_delta", "delta": delta, **figures}, {"type": "message_stop"}]
        return []

    def response(self, events: Sequence[Event]) -> Json:
        """Leaves out a call that is not complete, since its input would have to be an object."""
        for event in events:
            self.chunks(event)
        inputs = {event.id: json.loads(event.arguments) for event in events if isinstance(event, ToolCall)}
        content = []
        for block in self._content:
            if block["type"] != "tool_use":
                content.append(block | {"signature": _SIGNATURE} if "signature" in block else block)
            elif block["id"] in inputs:
                content.append(block | {"input": inputs[block["id"]]})
        assert isinstance(events[-1], Finish)
        delta, figures = self._end(events[-1])
        return self._message | {"content": content} | delta | figures

    def keep_alive(self) -> str:
        return self.frame({"type": "ping"})

    def failure(self, error: StrataError) -> Json:
        return anthropic_error(status_of(error), error)
