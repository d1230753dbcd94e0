"""The one form that a chat request has inside Strata, and its messages and tools as templates expect them."""

import gc
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import attrs

from strata.errors import RequestError

T = TypeVar("T")
Json = dict[str, Any]
Message = Mapping[str, Any]

MAX_DEPTH = 64
TOO_DEEP = f"The request is nested more than {MAX_DEPTH} deep."
_KINDS = {bool: "true or false", int: "a whole number", str: "a text", list: "a list", dict: "an object"}
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
# Claude Code opens its system prompt with values that change in every request, and would defeat all reuse.
_BILLING = re.compile(r"\A\s*x-anthropic-billing-header:(?:(?: *[\w.-]+=[^;\n]*;?)+|.*) *\n*")
_FOLDED_REASONING = re.compile(r"\s*<think>(.*?)</think>\n*", re.DOTALL)


@attrs.frozen(kw_only=True)
class ChatRequest:
    """What the embedded API and the three HTTP APIs all become. docs/api.md describes the options."""

    messages: Sequence[Message]
    tools: Sequence[Message] | None = None
    tool_choice: str | Message | None = None
    parallel_tool_calls: bool | None = None
    json_schema: Message | None = None
    reasoning_effort: str | None = None
    reasoning_budget: int | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: Message | None = None
    sampling: Message = attrs.Factory(dict)
    tools_in_messages: frozenset[str] = frozenset()  # the names of those that the template is not to show again

    def __attrs_post_init__(self) -> None:
        kinds = {
            "parallel_tool_calls": bool,
            "json_schema": dict,
            "reasoning_budget": int,
            "chat_template_kwargs": dict,
        }
        for name, kind in kinds.items():
            optional({name: getattr(self, name)}, name, kind)


def field(body: Message, name: str, kind: type[T], default: T | None = None) -> T:
    """Required unless there is a default, which null selects too."""
    if (value := body.get(name)) is None:
        value = default
    if type(value) is not kind:
        raise RequestError(f"{name} must be {_KINDS[kind]}.")
    return value


def optional(body: Message, name: str, kind: type[T]) -> T | None:
    return None if body.get(name) is None else field(body, name, kind)


def objects(values: Any, name: str) -> list[Json]:
    """Null is an empty list."""
    if values is None:
        return []
    if type(values) not in (list, tuple) or set(map(type, values)) - {dict}:
        raise RequestError(f"{name} must be a list of objects.")
    return list(values)


def is_deeper(value: object, depth: int) -> bool:
    level = [value]
    for _ in range(depth + 1):
        level = gc.get_referents(*level)  # all that these lists and objects hold, at the speed of C
    return bool(level)


def parse_object(text: str | bytes) -> Json:
    """Raises ValueError if this is no JSON object, and RequestError if it is nested too deep."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise RequestError(TOO_DEEP) from None
    if not isinstance(value, dict):
        raise ValueError("it is no object")
    if is_deeper(value, MAX_DEPTH):
        raise RequestError(TOO_DEEP)
    return value


def text_of(content: object, is_tool_result: bool = False) -> str:
    """What is not text is refused, except in a tool's result: the client would send that again in every later turn."""
    if content is None or isinstance(content, str):
        return content or ""
    texts = []
    for part in objects(content, "A content that is no text"):
        kind = part.get("type")
        if isinstance(text := part.get("refusal" if kind == "refusal" else "text"), str):
            texts.append(text)
        elif is_tool_result:
            texts.append(f"[{str(kind)[:40]} left out: this model reads only text]")
        else:
            raise RequestError(f"A message holds a part of type {str(kind)[:40]!r}. Strata reads only text parts.")
    return ("\n" * is_tool_result).join(texts)


def _call(call: Json) -> Json:
    function = field(call, "function", dict, call)
    arguments = function.get("arguments") or {}
    if not isinstance(arguments, dict):
        try:
            arguments = parse_object(str(arguments))
        except (ValueError, RequestError):  # such as a call that max_tokens cut off
            arguments = {"invalid_json": str(arguments)}
    function = {"name": field(function, "name", str), "arguments": arguments}
    return {"id": field(call, "id", str, ""), "type": "function", "function": function}


def _assistant_turn(message: Json) -> Json:
    content, reasoning = text_of(message.get("content")), message.get("reasoning_content") or message.get("reasoning")
    if not reasoning and (folded := _FOLDED_REASONING.match(content)):
        reasoning, content = folded[1], content[folded.end() :]
    turn: Json = {"role": "assistant", "content": content}
    if reasoning and isinstance(reasoning, str):
        turn["reasoning_content"] = reasoning
    if calls := message.get("tool_calls"):
        turn["tool_calls"] = [_call(call) for call in objects(calls, "tool_calls")]
    return turn


def _turn(message: Json) -> Json:
    role = _ROLES.get(field(message, "role", str, ""))
    if role is None:
        raise RequestError(f"messages must be objects, each with a role of {', '.join(_ROLES)}.")
    if role == "assistant":
        return _assistant_turn(message)
    content = message.get("content")
    if role == "system":
        texts = [text_of([part]) for part in content] if isinstance(content, list) else [text_of(content)]
        return {"role": role, "content": "\n\n".join(filter(None, (_BILLING.sub("", text) for text in texts)))}
    turn = {"role": role, "content": text_of(content, role == "tool")}
    return turn | {"tool_call_id": field(message, "tool_call_id", str, "")} if role == "tool" else turn


def turns_of(messages: object, notes_join_results: bool) -> list[Json]:
    """One system turn at most, and tool results in the order of their calls, which is all that templates go by.

    A later system message stays in place, so that each prompt extends the last. It becomes a user's turn, or with
    `notes_join_results` the end of the tool result before it. Empty turns go: a model would take them as examples.
    """
    if not messages or not isinstance(messages, list | tuple) or not all(isinstance(m, dict) for m in messages):
        raise RequestError("messages must be a list of one or more objects, each with a role.")
    turns: list[Json] = []
    kept = (t for t in map(_turn, messages) if t["content"].strip() or len(t) > 2 or t["role"] == "user")
    for role, group in itertools.groupby(kept, lambda turn: turn["role"]):
        same = list(group)
        if role == "system":
            text = "\n\n".join(turn["content"] for turn in same)
            if turns and turns[-1]["role"] == "tool" and notes_join_results:
                turns[-1]["content"] += "\n\n" + text
            else:
                turns.append({"role": "user" if turns else "system", "content": text})
            continue
        if role == "tool" and turns and len(same) > 1:
            order = {call["id"]: n for n, call in enumerate(turns[-1].get("tool_calls", ()))}
            same.sort(key=lambda turn: order.get(turn["tool_call_id"], len(order)))
        turns += same
    if not turns:
        raise RequestError("All of the messages are empty.")
    return turns


def function_tool(name: str, description: object, parameters: object) -> Json:
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def tools_of(tools: object) -> list[Json]:
    """With the same keys in the same order, whichever API they came through."""
    checked = []
    for tool in objects(tools, "tools"):
        if tool.get("type", "function") != "function":
            raise RequestError(f"A tool has the type {str(tool['type'])[:40]!r}. Strata calls only functions.")
        function = field(tool, "function", dict, tool)
        if not (name := field(function, "name", str, "")):
            raise RequestError("Each tool must have a name.")
        parameters = field(function, "parameters", dict, {"type": "object", "properties": {}})
        checked.append(function_tool(name, field(function, "description", str, ""), parameters))
    return checked
