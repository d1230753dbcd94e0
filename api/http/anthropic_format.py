"""Anthropic's Messages API."""

import json
from collections.abc import Sequence

from strata.api.http.anthropic_request import read_messages
from strata.api.http.exchange import Exchange, new_id, skipped_tools_field, status_of, timings
from strata.errors import StrataError
from strata.events import Event, Finish, Reasoning, Text, ToolCall, ToolCallArguments, ToolCallStart
from strata.text.messages import Json
from strata.text.preparer import Preparer

_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_SIGNATURE = "unsigned"  # some clients drop a thinking block that has none


def anthropic_error(status: int, error: Exception) -> Json:
    kind = _ERRORS.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


def count_tokens(preparer: Preparer, body: Json) -> str:
    return json.dumps({"input_tokens": preparer.count(read_messages(body).request)})


def _usage(prompt: int, cached: int, reply: int) -> Json:
    """Clients add the three counts of input together."""
    cache = {"cache_read_input_tokens": cached, "cache_creation_input_tokens": 0}
    return {"input_tokens": prompt - cached, **cache, "output_tokens": reply}


class Messages(Exchange):
    def __init__(self, preparer: Preparer, body: Json) -> None:
        super().__init__(preparer, body)
        read = read_messages(body)
        self.prepared = preparer.chat(read.request)
        self._content: list[Json] = []  # a block's text and input are kept only for `response`
        self._open = ""  # the type of the last block, until it is stopped
        self._message = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": self._model}
        self._message |= skipped_tools_field(read.skipped_tools)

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
