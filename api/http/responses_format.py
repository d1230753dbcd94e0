"""OpenAI's Responses API. Nothing is stored, so each request carries its whole input."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from strata.api.http.exchange import Exchange, new_id, skipped_tools_field, timings
from strata.api.http.responses_request import read_responses
from strata.api.http.responses_tools import CUSTOM_CALL, FUNCTION_CALL
from strata.errors import RequestError, StrataError
from strata.events import Event, Finish, Reasoning, Text, ToolCall, ToolCallArguments, ToolCallStart
from strata.text.messages import Json
from strata.text.preparer import Preparer


class _Prose(NamedTuple):
    """How one kind of text is held in an item, and streamed."""

    parts: str  # the item's field
    part_type: str
    part_event: str
    text_event: str
    index_field: str


_ANSWER = _Prose("content", "output_text", "content_part", "output_text", "content_index")
_THOUGHT = _Prose("content", "reasoning_text", "content_part", "reasoning_text", "content_index")
_SUMMARY = _Prose("summary", "summary_text", "reasoning_summary_part", "reasoning_summary_text", "summary_index")


class Responses(Exchange):
    def __init__(self, preparer: Preparer, body: Json) -> None:
        super().__init__(preparer, body)
        read = read_responses(body)
        request, reasoning, choice = read.request, body.get("reasoning"), body.get("tool_choice") or "auto"
        self.prepared, self._tools, self._call_kind = preparer.chat(request), read.tools_by_name, FUNCTION_CALL
        summary = reasoning.get("summary") if isinstance(reasoning, dict) else None
        self._thought = _THOUGHT if summary in (None, "none") else _SUMMARY
        self._output: list[Json] = []
        self._prose: _Prose | None = None  # of the last item, while text is added to it
        self._frames = 0
        self._head = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": self._created,
            "model": self._model,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "parallel_tool_calls": request.parallel_tool_calls is not False,
            "tool_choice": choice,
            "tools": body.get("tools") or [],
            **skipped_tools_field(read.skipped_tools),
        }

    def opening(self) -> list[Json]:
        return [{"type": f"response.{kind}", "response": self._head} for kind in ("created", "in_progress")]

    def _event(self, kind: str, **fields: object) -> Json:
        """Of the last item."""
        place = {"output_index": len(self._output) - 1, "item_id": self._output[-1]["id"]}
        return {"type": f"response.{kind}", **place, **({self._prose.index_field: 0} if self._prose else {}), **fields}

    def _start(self, prefix: str, item: Json) -> list[Json]:
        ended = self._end_last()
        self._output.append({"id": new_id(prefix), "status": "in_progress", **item})
        return [*ended, self._event("output_item.added", item=dict(self._output[-1]))]

    def _end(self, status: str, **fields: object) -> Json:
        self._output[-1] |= {"status": status, **fields}
        return self._event("output_item.done", item=self._output[-1])

    def _write(self, prose: _Prose, text: str) -> list[Json]:
        chunks, extra = [], {"logprobs": list[Json]()} if prose == _ANSWER else {}
        if self._prose != prose:
            if prose == _ANSWER:
                chunks = self._start("msg_", {"type": "message", "role": "assistant", "content": []})
            else:
                chunks = self._start("rs_", {"type": "reasoning", "summary": [], "content": []})
            part = {"type": prose.part_type, "text": ""} | ({"annotations": [], **extra} if extra else {})
            self._prose, self._output[-1][prose.parts] = prose, [dict(part)]
            chunks.append(self._event(f"{prose.part_event}.added", part=part))
        self._output[-1][prose.parts][0]["text"] += text
        return [*chunks, self._event(f"{prose.text_event}.delta", delta=text, **extra)]

    def _end_prose(self, status: str) -> list[Json]:
        if not (prose := self._prose):
            return []
        (part,) = self._output[-1][prose.parts]
        text = {name: part[name] for name in ("text", "logprobs") if name in part}
        chunks = [self._event(f"{prose.text_event}.done", **text), self._event(f"{prose.part_event}.done", part=part)]
        self._prose = None
        return [*chunks, self._end(status)]

    def _end_last(self) -> list[Json]:
        """A call that is still open is malformed. Its arguments do not parse, which an agent tells the model."""
        is_in_call = not self._prose and self._output and self._output[-1]["status"] == "in_progress"
        return [self._end("incomplete")] if is_in_call else self._end_prose("completed")

    def _end_call(self, call: ToolCall) -> list[Json]:
        if self._output[-1]["type"] == "function_call":
            done = self._event("function_call_arguments.done", name=self._output[-1]["name"], arguments=call.arguments)
            return [done, self._end("completed")]
        fields = self._call_kind.to_fields(json.loads(call.arguments))
        if self._call_kind != CUSTOM_CALL:
            return [self._end("completed", **fields)]
        text = fields["input"]
        delta = self._event("custom_tool_call_input.delta", delta=text)
        return [delta, self._event("custom_tool_call_input.done", input=text), self._end("completed", input=text)]

    def _finished(self, finish: Finish) -> Json:
        """A call that was cut off is left out, and gets no output_item.done: clients run what they find there."""
        usage = {
            "input_tokens": finish.prompt_tokens,
            "input_tokens_details": {"cached_tokens": finish.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": finish.reply_tokens,
            "output_tokens_details": {"reasoning_tokens": finish.reasoning_tokens},
            "total_tokens": finish.prompt_tokens + finish.reply_tokens,
        }
        output = [item for item in self._output if item["status"] != "in_progress"]
        response = self._head | {"status": "completed", "output": output, "usage": usage, "timings": timings(finish)}
        cut = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return response | cut if finish.reason == "length" else response

    def chunks(self, event: Event) -> list[Json]:
        match event:
            case Reasoning(text):
                return self._write(self._thought, text)
            case Text(text) if text:
                return self._write(_ANSWER, text)
            case ToolCallStart(id, name):
                tool = self._tools.get(name)
                self._call_kind = kind = tool.kind if tool else FUNCTION_CALL
                item = {"type": kind.item_type, "call_id": id, **(tool.naming_fields if tool else {"name": name})}
                return self._start(kind.id_prefix, item | kind.to_fields({}))
            case ToolCallArguments(text) if self._output[-1]["type"] == "function_call":
                self._output[-1]["arguments"] += text
                return [self._event("function_call_arguments.delta", delta=text)]
            case ToolCall():
                return self._end_call(event)
            case Finish():
                ended = self._end_prose("incomplete") if event.reason == "length" else self._end_last()
                response = self._finished(event)
                last = {"type": f"response.{response['status']}", "response": response, "timings": response["timings"]}
                return [*ended, last]
        return []

    def response(self, events: Sequence[Event]) -> Json:
        response: Json = [chunk for event in events for chunk in self.chunks(event)][-1]["response"]
        return response

    def keep_alive(self) -> str:
        """Codex's idle timer counts events, and not comments."""
        return self.frame({"type": "response.in_progress", "response": self._head | {"tools": []}})

    def failure(self, error: StrataError) -> Json:
        code = "invalid_prompt" if isinstance(error, RequestError) else "server_error"
        failed = {"status": "failed", "error": {"code": code, "message": str(error)}}
        return {"type": "response.failed", "response": self._head | failed}

    def frame(self, chunk: Json) -> str:
        self._frames += 1
        return super().frame(chunk | {"sequence_number": self._frames - 1})
