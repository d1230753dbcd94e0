"""Tells a reply's reasoning and tool calls from its answer, as it is written. A call may have any of three forms:

Qwen's XML   <tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>
Hermes       <tool_call>{"name": NAME, "arguments": {...}}</tool_call>
Granite      <|tool_call|>[{"name": NAME, "arguments": {...}}, ...]
"""

import json
import re
import secrets
from collections.abc import Mapping

import attrs

from strata.events import Reasoning, ToolCall, ToolCallArguments, ToolCallStart
from strata.text.scanner import END, Ending, Scanner, Steps, ignore
from strata.text.tool_schemas import TEXT, ParameterTypes, cast

THINK, THINK_END = "<think>", "</think>"
CALL, CALL_END, GRANITE_CALL = "<tool_call>", "</tool_call>", "<|tool_call|>"
CALL_TAGS = (CALL, GRANITE_CALL)
FUNCTION, FUNCTION_END, PARAMETER, PARAMETER_END = "<function=", "</function>", "<parameter=", "</parameter>"

Part = str | Reasoning | ToolCallStart | ToolCallArguments | ToolCall  # a plain text belongs to the answer

_NAME, _NEWLINES, _NEWLINE = re.compile(r"[^<>\n]{0,256}"), re.compile(r"\n*"), re.compile(r"\n?")
_SPACE = re.compile(r"\s*")
# Only one of these makes </parameter> the end of a value, and not a part of it.
_AFTER_VALUE = [(PARAMETER,), (CALL_END,), *((FUNCTION_END, word) for word in (CALL_END, FUNCTION, CALL, END))]


@attrs.frozen(kw_only=True)
class ReplyFormat:
    """By default all of a reply is its answer."""

    starts_reasoning: bool = False  # the prompt has opened the reasoning
    may_reason: bool = False  # the reply may open it
    tools: Mapping[str, ParameterTypes] = attrs.Factory(dict)
    one_call: bool = False  # the first complete call ends the reply
    is_constrained: bool = False  # then only the token </think> ends the reasoning, as it does for the constraint
    is_json: bool = False  # then a tag inside the answer is just text


def _without_newline(text: str) -> str:
    return text.removesuffix("\n")


class ReplyParser:
    def __init__(self, form: ReplyFormat) -> None:
        self._form, self._scanner = form, Scanner()
        self._call_tags = CALL_TAGS if form.tools else ()
        self._parts: list[Part] = []
        self._call, self._arguments = ToolCallStart("", ""), list[str]()  # the latest
        self._calls_started = 0
        self._steps = self._reply()
        self.is_reasoning = form.starts_reasoning

    def feed(self, text: str, ending: Ending | None = None) -> list[Part]:
        """What this text decides. The last piece comes with the reason why it is the last."""
        self._scanner.text += text
        self._scanner.ending = ending
        next(self._steps, None)
        parts, self._parts = self._parts, []
        return parts

    def _say(self, text: str) -> None:
        self._parts += [text] * bool(text)

    def _think(self, text: str) -> None:
        self._parts.append(Reasoning(text))

    def _reply(self) -> Steps[None]:
        if self._form.starts_reasoning or (self._form.may_reason and (yield from self._scanner.take(THINK))):
            self.is_reasoning = True
            yield from self._reasoning()
            self.is_reasoning = False
            yield from self._scanner.run(_NEWLINES)
        yield from self._answer()

    def _reasoning(self) -> Steps[None]:
        scanner, tags = self._scanner, (THINK_END, *self._call_tags)
        yield from scanner.run(_SPACE)
        while (
            tag := (yield from scanner.until(tags, self._think, str.rstrip, self._form.is_constrained))
        ) in CALL_TAGS:
            start, calls = scanner.at, list[Part]()
            while more := (yield from self._sound_calls()):
                calls += more
            if not calls:
                self._think(scanner.take_through(tag))
            elif (yield from scanner.take(END)) or (yield from scanner.take(THINK_END, END)):
                self._parts += calls
            else:  # calls inside the reasoning count only as the last thing said
                self._think(scanner.text[start : scanner.at])
        scanner.take_through(tag)

    def _sound_calls(self) -> Steps[list[Part]]:
        """Takes the calls of one tag, if they are complete, to declared tools, and within the reasoning."""
        scanner, start = self._scanner, self._scanner.at
        trial = ReplyParser(self._form)
        trial._scanner = scanner
        for _ in trial._tagged_calls():
            if scanner.text.find(THINK_END, start) >= 0:
                break
            yield
        complete = sum(isinstance(part, ToolCall) and part.name in self._form.tools for part in trial._parts)
        if complete == trial._calls_started and THINK_END not in scanner.text[start : scanner.at]:
            return trial._parts
        scanner.at = start
        return []

    def _answer(self) -> Steps[None]:
        scanner = self._scanner
        yield from self._run_of_calls()
        tags = () if self._form.is_json else self._call_tags
        while tag := (yield from scanner.until(tags, self._say, str.rstrip if tags else str)):
            if not (yield from self._run_of_calls()):
                self._say(scanner.take_through(tag))
        if not self._calls_started:
            self._say(scanner.take_through(END))

    def _run_of_calls(self) -> Steps[bool]:
        """Whether any call started. A tag that starts none is left untaken."""
        first = self._calls_started
        while self._call_tags and (yield from self._tagged_calls()):
            pass
        return self._calls_started > first

    def _tagged_calls(self) -> Steps[bool]:
        scanner, start, before = self._scanner, self._scanner.at, self._calls_started
        if not ((yield from scanner.take(CALL)) or (yield from scanner.take(GRANITE_CALL))):
            return False
        if (yield from scanner.take("[")):
            while (yield from self._json_call()) and (yield from scanner.take(",")):
                pass
            yield from scanner.take("]")
        elif (yield from scanner.ahead("{")):
            yield from self._json_call()
        else:
            while (yield from scanner.take(FUNCTION)) and (yield from self._xml_call()):
                pass
        if self._calls_started == before:
            scanner.at = start
            return False
        yield from scanner.take(CALL_END)
        return True

    def _start_call(self, name: str) -> None:
        self._call, self._arguments = ToolCallStart("call_" + secrets.token_hex(12), name), []
        self._calls_started += 1
        self._parts.append(self._call)
        self._argue("{")

    def _argue(self, text: str) -> None:
        if text:
            self._arguments.append(text)
            self._parts.append(ToolCallArguments(text))

    def _end_call(self) -> None:
        """Only this closes the object, so that the arguments of an unfinished call never parse."""
        self._argue("}")
        self._parts.append(ToolCall(self._call.id, self._call.name, "".join(self._arguments)))

    def _name(self) -> Steps[str]:
        name = yield from self._scanner.run(_NAME)
        return name.strip() if (yield from self._scanner.take(">")) else ""

    def _xml_call(self) -> Steps[bool]:
        scanner, separator = self._scanner, ""
        if not (name := (yield from self._name())):
            return False
        self._start_call(name)
        types = self._form.tools.get(name, ParameterTypes())
        while (yield from scanner.take(PARAMETER)):
            if not (key := (yield from self._name())):
                return False
            self._argue(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
            if not (yield from self._xml_value(types.of(key))):
                return False
            separator = ", "
        if not ((yield from scanner.take(FUNCTION_END)) or (yield from scanner.ahead(CALL_END))):
            return False
        self._end_call()
        return True

    def _xml_value(self, types: frozenset[str]) -> Steps[bool]:
        """A value that can only be a string is passed on as it comes. Any other is held, and then cast."""
        scanner, held = self._scanner, list[str]()
        yield from scanner.run(_NEWLINE)
        is_text = types == TEXT or (types == TEXT | {"null"} and not (yield from scanner.ahead("null")))

        def emit(text: str) -> None:
            if is_text:
                self._argue(json.dumps(text, ensure_ascii=False)[1:-1])
            else:
                held.append(text)

        self._argue('"' * is_text)
        while (yield from scanner.until([PARAMETER_END], emit, _without_newline)):
            tag = scanner.take_through(PARAMETER_END)
            for words in _AFTER_VALUE:
                if (yield from scanner.ahead(*words)):
                    self._argue('"' if is_text else cast("".join(held), types))
                    return True
            emit(tag)
        return False

    def _json_call(self) -> Steps[bool]:
        """Streams a call whose name comes first. One in another order is read whole."""
        scanner, start, read = self._scanner, self._scanner.at, list[str]()
        if (
            (yield from scanner.take("{", '"name"', ":", '"'))
            and (yield from scanner.json_string(read.append))
            and (yield from scanner.take(",", '"arguments"', ":", "{"))
            and (name := json.loads("".join(read)))
        ):
            self._start_call(name)
            if not (yield from scanner.json_members("}", self._argue)):
                return False
            yield from scanner.take(",")
            if not ((yield from scanner.ahead(CALL_END)) or (yield from scanner.json_members("}", ignore))):
                return False
        else:
            scanner.at, read = start, []
            if not ((yield from scanner.json_value(read.append)) and (call := _as_call(json.loads("".join(read))))):
                scanner.at = start
                return False
            self._start_call(call[0])
            self._argue(call[1][1:-1])
        self._end_call()
        return True


def _as_call(value: object) -> tuple[str, str] | None:
    if not isinstance(value, dict) or not isinstance(name := value.get("name"), str) or not name:
        return None
    given = value.get("arguments", value.get("parameters")) or {}
    arguments = cast(given if isinstance(given, str) else json.dumps(given), frozenset({"object"}))
    return (name, arguments) if arguments.startswith("{") else None
