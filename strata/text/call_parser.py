"""Reads tool calls and turns them into events as they are written. `markup` lists their forms.

Models do not always keep to the form that their template shows, so one parser reads all forms but DSML.
"""

import abc
import json
import re
import secrets
from collections.abc import Callable, Mapping

import attrs

from strata.events import ToolCall, ToolCallArguments, ToolCallStart
from strata.text.json_scanner import read_members, read_string, read_value
from strata.text.markup import CALL, CALL_END, FUNCTION, FUNCTION_END, GRANITE_CALL, PARAMETER, PARAMETER_END
from strata.text.scanner import END, Emit, Scanner, Steps
from strata.text.tool_schemas import STRING, ParameterTypes, cast

CallEvent = ToolCallStart | ToolCallArguments | ToolCall

_CALL_ID_BYTES = 12
_NAME = re.compile(r"[^<>\n]{0,256}")
_NEWLINE = re.compile(r"\n?")

# A value may hold markup, so a tag ends it only if the right words follow the tag.
_TAGS_IN_VALUE = (PARAMETER_END, PARAMETER, FUNCTION_END, FUNCTION, CALL_END)
_Phrases = list[tuple[str, ...]]
_AFTER_CALL: _Phrases = [(END,), (CALL,), (FUNCTION,)]
_AFTER_UNCLOSED_VALUE: dict[str, _Phrases] = {
    FUNCTION_END: [(CALL_END, *words) for words in _AFTER_CALL],
    CALL_END: [(END,), (CALL, FUNCTION)],
}
_AFTER_CLOSED_VALUE = [
    (PARAMETER,),
    (CALL_END,),
    (CALL, FUNCTION),
    (FUNCTION_END, CALL_END),
    *[(FUNCTION_END, *words) for words in _AFTER_CALL],
]
# Where a value shows a call, that call's own closing tags come first, and more is asked of what follows.
_AFTER_VALUE_THAT_SHOWS_A_CALL = [(FUNCTION_END, END), *[(FUNCTION_END, CALL_END, *words) for words in _AFTER_CALL]]


@attrs.frozen(kw_only=True)
class CallRules:
    """Which calls a parser takes. A call that it does not take is left as text."""

    tools: Mapping[str, ParameterTypes]
    takes_undeclared: bool
    takes_xml: bool
    takes_json: bool
    values_may_show_calls: bool

    def takes(self, name: str) -> bool:
        return bool(name) and (self.takes_undeclared or name in self.tools)


class CallParser(abc.ABC):
    """Reads calls from a scanner that it shares with the reply's parser, which owns both."""

    UNTAGGED_STARTS: tuple[str, ...] = ()  # How a call begins without its tag.

    def __init__(self, scanner: Scanner, rules: CallRules, emit: Callable[[CallEvent], object]) -> None:
        self._scanner = scanner
        self._rules = rules
        self._emit = emit
        self._call = ToolCallStart("", "")  # The call that started last.
        self._arguments: list[str] = []
        self.started = 0
        self.completed = 0
        self.has_ended_reply = False  # What it has read leaves nothing more that a client should get.

    @abc.abstractmethod
    def read_tagged(self) -> Steps[bool]:
        """Reads an opening tag and its calls. Returns whether a call started, and takes nothing if none did."""

    def read_untagged(self) -> Steps[bool]:
        """Reads the calls that would follow an opening tag. The result is as for `read_tagged`."""
        yield from ()
        return False

    def is_call_ahead(self) -> Steps[bool]:
        """Returns whether what comes next is surely a call, even in the reasoning. It takes nothing."""
        yield from ()
        return False

    def _start_call(self, name: str) -> None:
        self._call = ToolCallStart("call_" + secrets.token_hex(_CALL_ID_BYTES), name)
        self._arguments = []
        self.started += 1
        self._emit(self._call)
        self._add_arguments("{")

    def _add_arguments(self, text: str) -> None:
        if text:
            self._arguments.append(text)
            self._emit(ToolCallArguments(text))

    def _add_string_piece(self, text: str) -> None:
        self._add_arguments(json.dumps(text, ensure_ascii=False)[1:-1])

    def _complete_call(self) -> ToolCall:
        """Closes the arguments' object. Nothing else does, so the arguments of an unfinished call never parse."""
        self._add_arguments("}")
        self.completed += 1
        call = ToolCall(self._call.id, self._call.name, "".join(self._arguments))
        self._emit(call)
        return call


class XmlAndJsonParser(CallParser):
    """Reads Qwen's XML, Hermes' objects and Granite's lists."""

    UNTAGGED_STARTS = (FUNCTION, '[{"name"', '{"name"')

    def read_tagged(self) -> Steps[bool]:
        scanner = self._scanner
        start = scanner.position
        if not ((yield from scanner.take(CALL)) or (yield from scanner.take(GRANITE_CALL))):
            return False
        if (yield from self.read_untagged()):
            return True
        scanner.position = start
        return False

    def read_untagged(self) -> Steps[bool]:
        scanner = self._scanner
        start = scanner.position
        started_before = self.started
        if (yield from scanner.take("[")):
            while (yield from self._read_json_call()) and (yield from scanner.take(",")):
                pass
            yield from scanner.take("]")
        elif (yield from scanner.is_ahead("{")):
            yield from self._read_json_call()
        else:
            while (yield from scanner.take(FUNCTION)) and (yield from self._read_xml_call()):
                pass
        if self.started == started_before:
            scanner.position = start
            return False
        yield from scanner.take(CALL_END)
        return True

    def _read_name(self) -> Steps[str]:
        """Reads the rest of a `<function=` or `<parameter=` tag. Returns an empty name if the tag is malformed."""
        name = yield from self._scanner.take_run(_NAME)
        return name.strip() if (yield from self._scanner.take(">")) else ""

    def _is_any_ahead(self, phrases: _Phrases) -> Steps[bool]:
        for words in phrases:
            if (yield from self._scanner.is_ahead(*words)):
                return True
        return False

    def _read_xml_call(self) -> Steps[bool]:
        """Reads a call whose `<function=` is taken, and returns whether it is complete."""
        scanner = self._scanner
        name = yield from self._read_name()
        if not (self._rules.takes_xml and self._rules.takes(name)):
            return False
        self._start_call(name)
        types = self._rules.tools.get(name, ParameterTypes())
        missing_keys = set(types.declared)
        separator = ""
        while (yield from scanner.take(PARAMETER)):
            key = yield from self._read_name()
            if not key:
                return False
            missing_keys.discard(key)
            self._add_arguments(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
            if not (yield from self._read_xml_value(types.of(key), missing_keys)):
                return False
            separator = ", "
        is_closed = yield from scanner.take(FUNCTION_END)
        if not is_closed and not (yield from self._is_any_ahead([(CALL_END,), (CALL, FUNCTION)])):
            return False
        self._complete_call()
        return True

    def _read_xml_value(self, types: frozenset[str], missing_keys: set[str]) -> Steps[bool]:
        """Streams a value that can only be a string. Any other value is held until it ends, and then cast."""
        yield from self._scanner.take_run(_NEWLINE)
        is_string = types == STRING
        if types == STRING | {"null"}:
            is_string = not (yield from self._scanner.is_ahead("null"))
        if is_string:
            self._add_arguments('"')
            if not (yield from self._read_value_text(self._add_string_piece, missing_keys)):
                return False
            self._add_arguments('"')
            return True
        pieces: list[str] = []
        if not (yield from self._read_value_text(pieces.append, missing_keys)):
            return False
        self._add_arguments(cast("".join(pieces), types))
        return True

    def _read_value_text(self, emit: Emit, missing_keys: set[str]) -> Steps[bool]:
        """Emits a value's text, and returns whether it ended. Of the tags that end it, only its own is taken."""
        scanner = self._scanner
        shows_call = False
        while tag := (yield from scanner.emit_until(_TAGS_IN_VALUE, emit, _without_last_newline)):
            start = scanner.position
            if tag == PARAMETER:
                starts_line = scanner.text[scanner.start_of(tag) - 1] == "\n"
                if starts_line and (yield from self._is_parameter_ahead(missing_keys)):
                    return True
            text = scanner.take_through(tag)
            if tag == PARAMETER_END:
                followers = _AFTER_VALUE_THAT_SHOWS_A_CALL if shows_call else _AFTER_CLOSED_VALUE
                if (yield from self._is_any_ahead(followers)) or (yield from self._is_parameter_ahead(missing_keys)):
                    return True
            elif (yield from self._is_any_ahead(_AFTER_UNCLOSED_VALUE.get(tag, []))):
                scanner.position = start
                return True
            elif tag == FUNCTION:
                shows_call = self._rules.values_may_show_calls and (yield from self._is_call_body_ahead())
            elif tag == FUNCTION_END:
                shows_call = False
            emit(text)
        return False

    def _is_parameter_ahead(self, keys: set[str]) -> Steps[bool]:
        start = self._scanner.position
        is_ahead = (yield from self._scanner.take(PARAMETER)) and (yield from self._read_name()) in keys
        self._scanner.position = start
        return is_ahead

    def _is_call_body_ahead(self) -> Steps[bool]:
        """Returns whether a name and a parameter follow the `<function=` that was just taken."""
        start = self._scanner.position
        is_ahead = bool((yield from self._read_name())) and (yield from self._scanner.is_ahead(PARAMETER))
        self._scanner.position = start
        return is_ahead

    def _read_json_call(self) -> Steps[bool]:
        """Reads one call's object, and returns whether it is complete. It is streamed if its name comes first."""
        scanner = self._scanner
        if not self._rules.takes_json:
            return False
        start = scanner.position
        name = yield from self._read_json_head()
        if not self._rules.takes(name):
            scanner.position = start
            return not name and (yield from self._read_whole_json_call())
        self._start_call(name)
        if not (yield from read_members(scanner, "}", self._add_arguments)):
            return False
        yield from scanner.take(",")
        if not ((yield from scanner.is_ahead(CALL_END)) or (yield from read_members(scanner, "}", _discard))):
            return False
        self._complete_call()
        return True

    def _read_json_head(self) -> Steps[str]:
        """Reads `{"name": NAME, "arguments": {` and returns the name, which is empty if something else comes."""
        scanner = self._scanner
        pieces: list[str] = []
        if (
            (yield from scanner.take("{", '"name"', ":", '"'))
            and (yield from read_string(scanner, pieces.append))
            and (yield from scanner.take(",", '"arguments"', ":", "{"))
        ):
            return str(json.loads("".join(pieces)))
        return ""

    def _read_whole_json_call(self) -> Steps[bool]:
        start = self._scanner.position
        pieces: list[str] = []
        is_whole = yield from read_value(self._scanner, pieces.append)
        call = json.loads("".join(pieces)) if is_whole else None
        if isinstance(call, dict) and isinstance(name := call.get("name"), str):
            given = call.get("arguments", call.get("parameters")) or {}
            arguments = cast(given if isinstance(given, str) else json.dumps(given), frozenset({"object"}))
            if arguments.startswith("{") and self._rules.takes(name):
                self._start_call(name)
                self._add_arguments(arguments[1:-1])
                self._complete_call()
                return True
        self._scanner.position = start
        return False


def _without_last_newline(text: str) -> str:
    return text.removesuffix("\n")


def _discard(_: str) -> None:
    pass
