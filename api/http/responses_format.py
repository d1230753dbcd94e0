"""Writes the replies of OpenAI's Responses API, whole or as chunks. Nothing is stored between requests."""

import copy
import json
from collections.abc import Sequence

import attrs

from strata.api.http.exchange import Exchange, new_id, skipped_tools_field, timings
from strata.api.http.responses_request import read_responses
from strata.api.http.responses_tools import CUSTOM_CALL, FUNCTION_CALL
from strata.errors import RequestError, StrataError
from strata.events import Event, Finish, Reasoning, Text, ToolCall, ToolCallArguments, ToolCallStart
from strata.text.messages import Json
from strata.text.preparer import Preparer


@attrs.frozen(kw_only=True)
class _TextKind:
    """How one kind of text is held in an output item, as that item's only part, and how it is streamed."""

    id_prefix: str
    empty_item: Json
    parts_field: str  # the item's field that lists its parts
    empty_part: Json
    part_event: str  # the stem of the chunk types that add and end the part
    text_event: str  # the stem of the chunk types that add and end its text
    index_field: str  # the chunks' field that numbers the part
    text_event_fields: Json = attrs.Factory(dict)  # what the SDKs further require of the text's chunks


_ANSWER = _TextKind(
    id_prefix="msg_",
    empty_item={"type": "message", "role": "assistant", "content": []},
    parts_field="content",
    empty_part={"type": "output_text", "text": "", "annotations": [], "logprobs": []},
    part_event="content_part",
    text_event="output_text",
    index_field="content_index",
    text_event_fields={"logprobs": []},
)
_RAW_REASONING = _TextKind(
    id_prefix="rs_",
    empty_item={"type": "reasoning", "summary": [], "content": []},
    parts_field="content",
    empty_part={"type": "reasoning_text", "text": ""},
    part_event="content_part",
    text_event="reasoning_text",
    index_field="content_index",
)
# A client that asks for a summary shows only that, so it gets the whole reasoning as one.
_REASONING_AS_SUMMARY = attrs.evolve(
    _RAW_REASONING,
    parts_field="summary",
    empty_part={"type": "summary_text", "text": ""},
    part_event="reasoning_summary_part",
    text_event="reasoning_summary_text",
    index_field="summary_index",
)


def _reasoning_kind(body: Json) -> _TextKind:
    """Returns the form in which this request wants the model's reasoning."""
    reasoning = body.get("reasoning")
    summary = reasoning.get("summary") if isinstance(reasoning, dict) else None
    return _RAW_REASONING if summary in (None, "none") else _REASONING_AS_SUMMARY


def _usage(finish: Finish) -> Json:
    return {
        "input_tokens": finish.prompt_tokens,
        "input_tokens_details": {"cached_tokens": finish.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": finish.reply_tokens,
        "output_tokens_details": {"reasoning_tokens": finish.reasoning_tokens},
        "total_tokens": finish.prompt_tokens + finish.reply_tokens,
    }


class Responses(Exchange):
    """An exchange on /v1/responses. The worker builds it, and a Generation then owns it.

    A response's output is a list of items, each of which is reasoning, a message or a call. Only the last is ever in
    progress. The methods that change it return the chunks that tell a stream's client of the change.
    """

    def __init__(self, preparer: Preparer, body: Json) -> None:
        super().__init__(preparer, body)
        read = read_responses(body)
        self.prepared = preparer.chat(read.request)
        self._tools = read.tools_by_name
        self._reasoning_kind = _reasoning_kind(body)
        self._items: list[Json] = []
        self._open_text: _TextKind | None = None  # the last item's kind, while text is added to it
        self._call_kind = FUNCTION_CALL  # of the call that started last
        self._sequence_number = 0
        self._head = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": self._created_at,
            "model": self._model_name,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "parallel_tool_calls": read.request.parallel_tool_calls is not False,
            "tool_choice": body.get("tool_choice") or "auto",
            "tools": body.get("tools") or [],
            **skipped_tools_field(read.skipped_tools),
        }

    def response(self, *replies: Sequence[Event]) -> Json:
        (events,) = replies
        *_, last_chunk = (chunk for event in events for chunk in self.chunks(event))
        response: Json = last_chunk["response"]
        return response

    def opening(self) -> list[Json]:
        return [{"type": f"response.{stage}", "response": self._head} for stage in ("created", "in_progress")]

    def chunks(self, event: Event, index: int = 0) -> list[Json]:
        match event:
            case Reasoning(text):
                return self._add_text(self._reasoning_kind, text)
            case Text(text) if text:
                return self._add_text(_ANSWER, text)
            case ToolCallStart():
                return self._start_call(event)
            case ToolCallArguments(text) if self._is_in_function_call:
                self._items[-1]["arguments"] += text
                return [self._item_chunk("function_call_arguments.delta", delta=text)]
            case ToolCall():
                return self._end_call(event)
            case Finish():
                return self._finish(event)
        return []

    def keep_alive(self) -> str:
        """Returns a real event, because Codex's idle timer does not count comments."""
        return self.frame({"type": "response.in_progress", "response": self._head | {"tools": []}})

    def failure(self, error: StrataError) -> Json:
        code = "invalid_prompt" if isinstance(error, RequestError) else "server_error"
        failed = {"status": "failed", "error": {"code": code, "message": str(error)}}
        return {"type": "response.failed", "response": self._head | failed}

    def frame(self, chunk: Json) -> str:
        numbered = chunk | {"sequence_number": self._sequence_number}
        self._sequence_number += 1
        return super().frame(numbered)

    # Items

    def _item_chunk(self, event_name: str, **fields: object) -> Json:
        """Returns a chunk about the last item, and about its part if text is being added to that."""
        place = {"output_index": len(self._items) - 1, "item_id": self._items[-1]["id"]}
        if self._open_text:
            place[self._open_text.index_field] = 0
        return {"type": f"response.{event_name}", **place, **fields}

    def _start_item(self, id_prefix: str, fields: Json) -> list[Json]:
        chunks = self._end_open_item()
        item = {"id": new_id(id_prefix), "status": "in_progress", **fields}
        self._items.append(copy.deepcopy(item))  # a copy, as it is filled before the chunk is written
        return [*chunks, self._item_chunk("output_item.added", item=item)]

    def _end_item(self, status: str, **fields: object) -> Json:
        self._items[-1] |= {"status": status, **fields}
        return self._item_chunk("output_item.done", item=self._items[-1])

    def _end_open_item(self) -> list[Json]:
        """Ends the item in progress, if there is one, because the model has gone on to something else."""
        if self._open_text:
            return self._end_text("completed")
        if self._items and self._items[-1]["status"] == "in_progress":
            # This call is malformed. Its arguments do not parse, which an agent then tells the model.
            return [self._end_item("incomplete")]
        return []

    # Text

    def _add_text(self, kind: _TextKind, text: str) -> list[Json]:
        chunks = []
        if self._open_text != kind:
            chunks = self._start_item(kind.id_prefix, kind.empty_item)
            self._open_text = kind
            self._items[-1][kind.parts_field] = [dict(kind.empty_part)]
            chunks.append(self._item_chunk(f"{kind.part_event}.added", part=kind.empty_part))
        (part,) = self._items[-1][kind.parts_field]
        part["text"] += text
        return [*chunks, self._item_chunk(f"{kind.text_event}.delta", delta=text, **kind.text_event_fields)]

    def _end_text(self, status: str) -> list[Json]:
        kind = self._open_text
        if kind is None:
            return []
        (part,) = self._items[-1][kind.parts_field]
        text_done = self._item_chunk(f"{kind.text_event}.done", text=part["text"], **kind.text_event_fields)
        part_done = self._item_chunk(f"{kind.part_event}.done", part=part)
        self._open_text = None
        return [text_done, part_done, self._end_item(status)]

    # Calls

    @property
    def _is_in_function_call(self) -> bool:
        """Whether the last item is a function's call, which is the only kind whose arguments are streamed."""
        return bool(self._items[-1]["type"] == FUNCTION_CALL.item_type)

    def _start_call(self, start: ToolCallStart) -> list[Json]:
        naming_fields = {"name": start.name}
        kind = FUNCTION_CALL
        if tool := self._tools.get(start.name):
            naming_fields = tool.naming_fields
            kind = tool.kind
        self._call_kind = kind
        fields = {"type": kind.item_type, "call_id": start.id, **naming_fields, **kind.to_fields({})}
        return self._start_item(kind.id_prefix, fields)

    def _end_call(self, call: ToolCall) -> list[Json]:
        if self._is_in_function_call:
            name = self._items[-1]["name"]
            arguments_done = self._item_chunk("function_call_arguments.done", name=name, arguments=call.arguments)
            return [arguments_done, self._end_item("completed")]
        fields = self._call_kind.to_fields(json.loads(call.arguments))
        if self._call_kind != CUSTOM_CALL:
            return [self._end_item("completed", **fields)]
        text = fields["input"]
        return [
            self._item_chunk("custom_tool_call_input.delta", delta=text),
            self._item_chunk("custom_tool_call_input.done", input=text),
            self._end_item("completed", input=text),
        ]

    # The end

    def _finish(self, finish: Finish) -> list[Json]:
        """Ends the response. A call that was cut off is never ended and is left out, since clients would run it."""
        is_cut_off = finish.reason == "length"
        chunks = self._end_text("incomplete") if is_cut_off else self._end_open_item()
        response = self._head | {
            "status": "completed",
            "output": [item for item in self._items if item["status"] != "in_progress"],
            "usage": _usage(finish),
            "timings": timings(finish, finish.decoded_tokens),
        }
        if is_cut_off:
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        last_chunk = {"type": f"response.{response['status']}", "response": response, "timings": response["timings"]}
        return [*chunks, last_chunk]
