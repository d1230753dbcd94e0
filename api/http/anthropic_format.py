"""Writes the replies of Anthropic's Messages API, whole or as chunks."""

import json
from collections.abc import Sequence

from strata.api.http.anthropic_request import read_messages
from strata.api.http.exchange import Exchange, new_id, skipped_tools_field, status_of, timings
from strata.errors import StrataError
from strata.events import Event, Finish, Reasoning, Text, ToolCall, ToolCallArguments, ToolCallStart
from strata.text.messages import Json
from strata.text.preparer import Preparer

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_SIGNATURE = "unsigned"  # some clients drop a thinking block that has none


def anthropic_error(status: int, error: Exception) -> Json:
    """Returns an error's body in Anthropic's shape."""
    general_type = "api_error" if status >= 500 else "invalid_request_error"
    return {"type": "error", "error": {"type": _ERROR_TYPES.get(status, general_type), "message": str(error)}}


def count_tokens(preparer: Preparer, body: Json) -> str:
    """Answers /v1/messages/count_tokens in the worker, with the reply's JSON text."""
    return json.dumps({"input_tokens": preparer.count(read_messages(body).request)})


def _usage(*, prompt_tokens: int, cached_tokens: int, reply_tokens: int) -> Json:
    """Returns a message's usage. Clients add the three counts of input together, so each token is in only one."""
    return {
        "input_tokens": prompt_tokens - cached_tokens,
        "cache_read_input_tokens": cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": reply_tokens,
    }


def _stop_fields(finish: Finish) -> Json:
    """Returns the fields that say why a message has ended."""
    reason = "stop_sequence" if finish.stop_text and finish.reason == "stop" else _STOP_REASONS[finish.reason]
    return {"stop_reason": reason, "stop_sequence": finish.stop_text}


def _figures(finish: Finish) -> Json:
    """Returns the fields with a finished message's counts and times."""
    usage = _usage(
        prompt_tokens=finish.prompt_tokens, cached_tokens=finish.cached_tokens, reply_tokens=finish.reply_tokens
    )
    return {"usage": usage, "timings": timings(finish, finish.decoded_tokens)}


class Messages(Exchange):
    """An exchange on /v1/messages.

    A message is a list of content blocks. In a stream, each block is started, added to by deltas and stopped, and only
    the last one is ever open.
    """

    def __init__(self, preparer: Preparer, body: Json) -> None:
        super().__init__(preparer, body)
        read = read_messages(body)
        self.prepared = preparer.chat(read.request)
        self._blocks: list[Json] = []
        self._open_type: str | None = None  # of the last block, until it is stopped
        self._head = {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": self._model_name,
            **skipped_tools_field(read.skipped_tools),
        }

    def response(self, *replies: Sequence[Event]) -> Json:
        """Returns the whole message. A call that is not complete is left out, since its input must be an object."""
        (events,) = replies
        for event in events:
            self.chunks(event)  # this collects the blocks
        inputs = {event.id: json.loads(event.arguments) for event in events if isinstance(event, ToolCall)}
        content = []
        for block in self._blocks:
            if block["type"] == "text":
                content.append(block)
            elif block["type"] == "thinking":
                content.append(block | {"signature": _SIGNATURE})
            elif block["id"] in inputs:
                content.append(block | {"input": inputs[block["id"]]})
        finish = events[-1]
        assert isinstance(finish, Finish)
        return {**self._head, "content": content, **_stop_fields(finish), **_figures(finish)}

    def opening(self) -> list[Json]:
        # How much is cached is not known yet. The closing message_delta corrects the counts.
        usage = _usage(prompt_tokens=len(self.prepared.tokens), cached_tokens=0, reply_tokens=0)
        message: Json = {**self._head, "content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return [{"type": "message_start", "message": message}]

    def chunks(self, event: Event, index: int = 0) -> list[Json]:
        match event:
            case Reasoning(text):
                return self._add_text({"type": "thinking", "thinking": "", "signature": ""}, text)
            case Text(text) if text:
                return self._add_text({"type": "text", "text": ""}, text)
            case ToolCallStart(call_id, name):
                return self._start_block({"type": "tool_use", "id": call_id, "name": name, "input": {}})
            case ToolCallArguments(text):
                return [self._delta("input_json_delta", partial_json=text)]
            case ToolCall():
                return self._stop_block()
            case Finish():
                message_delta = {"type": "message_delta", "delta": _stop_fields(event), **_figures(event)}
                return [*self._stop_block(), message_delta, {"type": "message_stop"}]
        return []

    def keep_alive(self) -> str:
        return self.frame({"type": "ping"})

    def failure(self, error: StrataError) -> Json:
        return anthropic_error(status_of(error), error)

    @property
    def _last_index(self) -> int:
        return len(self._blocks) - 1

    def _delta(self, delta_type: str, **fields: str) -> Json:
        """Returns the chunk that adds `fields` to the open block."""
        return {"type": "content_block_delta", "index": self._last_index, "delta": {"type": delta_type, **fields}}

    def _start_block(self, block: Json) -> list[Json]:
        """Stops the open block, if there is one, and starts `block`. Returns the chunks for both."""
        chunks = self._stop_block()
        self._blocks.append(dict(block))  # a copy, as text is added to it before the chunk is written
        self._open_type = block["type"]
        return [*chunks, {"type": "content_block_start", "index": self._last_index, "content_block": block}]

    def _stop_block(self) -> list[Json]:
        """Stops the open block, if there is one, and returns the chunks for that."""
        chunks = []
        if self._open_type == "thinking":
            chunks.append(self._delta("signature_delta", signature=_SIGNATURE))
        if self._open_type is not None:
            chunks.append({"type": "content_block_stop", "index": self._last_index})
        self._open_type = None
        return chunks

    def _add_text(self, empty_block: Json, text: str) -> list[Json]:
        """Adds text to a block of `empty_block`'s type, which it first starts unless such a block is open."""
        block_type = empty_block["type"]  # also the name of the field that holds the text
        chunks = [] if self._open_type == block_type else self._start_block(empty_block)
        self._blocks[-1][block_type] += text
        return [*chunks, self._delta(f"{block_type}_delta", **{block_type: text})]
