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

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max", "ultra")  # The levels of reasoning, in order.
LEAST_PICTURE_TOKENS = 64  # The models' own processor enlarges a smaller picture to this.
MAX_DEPTH = 64  # Pickling and templates recurse, and this keeps them far from Python's limit.
TOO_DEEP = f"The request is nested more than {MAX_DEPTH} deep."
_MAX_QUOTED_LENGTH = 40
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
    reasoning_effort: str | int | None = None
    reasoning_budget: int | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: Message | None = None
    sampling: Message = attrs.Factory(dict)
    tools_in_messages: frozenset[str] = frozenset()  # These tools are described in a message, and not listed again.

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
    """Returns a field of this kind, or raises RequestError. A missing or null field takes the default, if any."""
    if (value := body.get(name)) is None:
        value = default
    if type(value) is not kind:
        raise RequestError(f"{name} must be {_KINDS[kind]}.")
    return value


def optional(body: Message, name: str, kind: type[T]) -> T | None:
    """Returns a field of this kind, or None if it is missing or null."""
    return None if body.get(name) is None else field(body, name, kind)


def objects(values: Any, name: str) -> list[Json]:
    """Returns `values` as a list of objects, or raises a RequestError that uses `name`. Null is an empty list."""
    if values is None:
        return []
    if type(values) not in (list, tuple) or set(map(type, values)) - {dict}:
        raise RequestError(f"{name} must be a list of objects.")
    return list(values)


def is_deeper(value: object, depth: int) -> bool:
    """Returns whether a JSON value has lists or objects nested more than `depth` deep."""
    level = [value]
    for _ in range(depth + 1):
        level = gc.get_referents(*level)  # This gets all that the lists and objects hold, at the speed of C.
    return bool(level)


def parse_object(text: str | bytes) -> Json:
    """Parses a JSON object. Raises ValueError if the text is none, and RequestError if it is nested too deep."""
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
    return repr(str(value)[:_MAX_QUOTED_LENGTH])


def function_tool(name: str, description: object, parameters: object) -> Json:
    """Returns a tool in the shape of OpenAI's Chat Completions, which is the one that templates expect."""
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def tools_of(tools: object) -> list[Json]:
    """Checks a request's tools, and gives them the same keys in the same order whichever API they came through."""
    checked = []
    for tool in objects(tools, "tools"):
        if tool.get("type", "function") != "function":
            raise RequestError(f"A tool has the type {quoted(tool['type'])}. Strata calls only functions.")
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
