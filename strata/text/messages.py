"""The one form that a chat request has inside Strata, and its messages and tools as templates expect them."""

import gc
import json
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


@attrs.frozen(kw_only=True)
class ChatRequest:
    """What the embedded API and the three HTTP APIs all become. docs/api.md describes the options."""

    messages: Sequence[Message]
    tools: Sequence[Message] | None = None
    tool_choice: str | Message | None = None
    parallel_tool_calls: bool | None = None
    json_schema: Message | None = None
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None
    reasoning_budget: int | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: Message | None = None
    sampling: Message = attrs.Factory(dict)
    tools_in_messages: frozenset[str] = frozenset()  # the names of those that the template is not to show again

    def __attrs_post_init__(self) -> None:
        kinds = {
            "parallel_tool_calls": bool,
            "enable_thinking": bool,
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


def quoted(value: object) -> str:
    """Returns a value from a request, cut to a length that suits an error message."""
    return repr(str(value)[:40])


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


def strict_tool_names(tools: object) -> frozenset[str]:
    """Returns the names of a request's tools that are marked `strict`, inside their function or beside it."""
    names = set()
    for tool in objects(tools, "tools"):
        function = field(tool, "function", dict, tool)
        if field(function, "strict", bool, False) or field(tool, "strict", bool, False):
            names.add(field(function, "name", str))
    return frozenset(names)
