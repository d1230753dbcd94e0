"""Turns a request's messages into the turns that chat templates expect.

Messages have the shape of OpenAI's chat API, and clients take many liberties with it. A turn has a role of system,
user, assistant or tool, and a string as its content. An assistant's turn may add `reasoning_content` and `tool_calls`,
and a tool's turn has a `tool_call_id`. The rules here keep each prompt of a conversation an extension of the prompt
before, so that the prefix cache applies.
"""

import itertools
import re
from collections.abc import Sequence

from strata.errors import RequestError
from strata.text.content import join_lines, text_of
from strata.text.messages import Json, field, objects, parse_object
from strata.text.picture_parts import RequestPictures

# The one parameter of the function that stands for a custom tool, whose input is free text.
CUSTOM_INPUT = "input"

_TURN_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
# Claude Code opens its system prompt with values that change in every request, which would defeat the prefix cache.
_BILLING_LINE = re.compile(r"\A\s*x-anthropic-billing-header:(?:(?: *[\w.-]+=[^;\n]*;?)+|.*) *\n*")
# Some clients put past reasoning back at the start of the answer.
_FOLDED_REASONING = re.compile(r"\s*<think>(.*?)</think>\n*", re.DOTALL)
# An empty message would make the model answer that the user has said nothing.
_STAND_IN_QUERY = "Go on with the task."


def turns_of(messages: object, pictures: RequestPictures | None, *, system_joins_results: bool) -> list[Json]:
    """Returns the turns of a conversation. Only the first can be a system turn.

    A later system message stays in place as a user's turn. With `system_joins_results`, a system message that follows
    a tool result is appended to that result instead. Empty turns are dropped, as a model would take them as examples.
    """
    if not messages or not isinstance(messages, list | tuple) or not all(isinstance(m, dict) for m in messages):
        raise RequestError("messages must be a list of one or more objects, each with a role.")
    newest = _newest_user_message(messages)
    all_turns = (_turn(message, pictures, is_newest=index == newest) for index, message in enumerate(messages))
    kept = (turn for turn in all_turns if not _is_empty(turn))

    turns: list[Json] = []
    for role, group in itertools.groupby(kept, key=lambda turn: turn["role"]):
        if role == "system":
            text = "\n\n".join(turn["content"] for turn in group)
            _add_system_text(turns, text, system_joins_results)
        elif role == "tool" and turns:
            turns += _in_call_order(list(group), turns[-1].get("tool_calls", ()))
        else:
            turns += group
    if not turns:
        raise RequestError("All of the messages are empty.")
    return turns


def with_user_query(turns: list[Json]) -> list[Json]:
    """Adds a user's turn to a history that has none before its first tool result, as compaction can leave it.

    The added turn stays when the user speaks again, so that the later prompts begin in the same way.
    """
    for turn in turns:
        if turn["role"] == "user":
            return turns
        if turn["role"] not in ("system", "assistant"):
            break
    start = 1 if turns and turns[0]["role"] == "system" else 0
    return [*turns[:start], {"role": "user", "content": _STAND_IN_QUERY}, *turns[start:]]


def _newest_user_message(messages: Sequence[Json]) -> int | None:
    """Returns the index of the user's message that the reply answers, or None if the reply follows a tool result."""
    for index in reversed(range(len(messages))):
        role = messages[index].get("role")
        if role == "user":
            return index
        if role in ("tool", "function"):
            break
    return None


def _is_empty(turn: Json) -> bool:
    if turn["role"] in ("user", "tool") or "reasoning_content" in turn or "tool_calls" in turn:
        return False
    return not turn["content"].strip()


def _add_system_text(turns: list[Json], text: str, joins_results: bool) -> None:
    if not turns:
        turns.append({"role": "system", "content": text})
    elif joins_results and turns[-1]["role"] == "tool":
        turns[-1]["content"] += "\n\n" + text
    else:
        turns.append({"role": "user", "content": text})


def _in_call_order(results: list[Json], calls: Sequence[Json]) -> list[Json]:
    """Sorts tool results as their calls are sorted, because templates match the two by order alone."""
    positions = {call["id"]: position for position, call in enumerate(calls)}
    return sorted(results, key=lambda result: positions.get(result["tool_call_id"], len(calls)))


def _turn(message: Json, pictures: RequestPictures | None, *, is_newest: bool) -> Json:
    role = _TURN_ROLES.get(field(message, "role", str, ""))
    content = message.get("content")
    match role:
        case "system":
            return {"role": role, "content": _system_text(content, pictures)}
        case "user":
            # An answer that ignored a picture which the user has just sent would mislead them.
            return {"role": role, "content": text_of(content, pictures, refuse_unreadable=is_newest)}
        case "assistant":
            return _assistant_turn(message, pictures)
        case "tool":
            call_id = field(message, "tool_call_id", str, "")
            return {"role": role, "content": text_of(content, pictures), "tool_call_id": call_id}
    raise RequestError(f"messages must be objects, each with a role of {', '.join(_TURN_ROLES)}.")


def _system_text(content: object, pictures: RequestPictures | None) -> str:
    """Makes each part a paragraph, so that a list of parts renders as the same texts in separate messages do."""
    texts = [text_of([part], pictures) for part in content] if isinstance(content, list) else [text_of(content)]
    paragraphs = (_BILLING_LINE.sub("", text) for text in texts)
    return "\n\n".join(paragraph for paragraph in paragraphs if paragraph)


def _assistant_turn(message: Json, pictures: RequestPictures | None) -> Json:
    content = join_lines(text_of(message.get("content"), pictures), field(message, "refusal", str, ""))
    if message.get("audio"):
        content = join_lines(content, text_of([{"type": "audio"}], pictures))

    reasoning = message.get("reasoning_content") or message.get("reasoning")
    if not reasoning and (folded := _FOLDED_REASONING.match(content)):
        reasoning = folded[1]
        content = content[folded.end() :]

    calls = objects(message.get("tool_calls") or None, "tool_calls")
    if message.get("function_call"):  # This is how OpenAI's API spelled a call before it had tools.
        calls.append(field(message, "function_call", dict))

    turn: Json = {"role": "assistant", "content": content}
    if reasoning and isinstance(reasoning, str):
        turn["reasoning_content"] = reasoning
    if calls:
        turn["tool_calls"] = [_tool_call(call) for call in calls]
    return turn


def _tool_call(call: Json) -> Json:
    if call.get("type") == "custom":
        called = field(call, "custom", dict)
        arguments = {CUSTOM_INPUT: called.get("input")}
    else:
        called = field(call, "function", dict, call)
        arguments = _arguments_object(called.get("arguments") or {})
    function = {"name": field(called, "name", str), "arguments": arguments}
    return {"id": field(call, "id", str, ""), "type": "function", "function": function}


def _arguments_object(arguments: object) -> Json:
    """Accepts even arguments that do not parse, as those of a call that `max_tokens` cut off."""
    if isinstance(arguments, dict):
        return arguments
    try:
        return parse_object(str(arguments))
    except (ValueError, RequestError):
        return {"invalid_json": str(arguments)}
