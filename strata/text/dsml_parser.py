"""Reads tool calls in DSML, the markup of DeepSeek's models, and turns them into events as they are written.

Only the marker's own token makes a tag. The same characters in other tokens are text, and a request's texts reach the
model only in such tokens. So a value can quote any markup that a user or a tool has sent.
"""

import collections
import contextlib
import json
import re
from typing import NamedTuple

from strata.text.call_parser import CallParser
from strata.text.markup import DSML_CLOSE, DSML_OPEN, spelled_out
from strata.text.scanner import Emit, Steps
from strata.text.tool_schemas import ALL_TYPES, STRING, ParameterTypes, cast

# The model sometimes writes one call over and over until its tokens run out. A few equal calls may be meant.
_MAX_EQUAL_CALLS = 8

# A tag's kind is its first word, after a slash if it closes something.
_BLOCKS = ("calls", "tool_calls", "function_calls")  # The last two are the names in V4 and V3.2.
_BLOCK_ENDS = tuple(f"/{kind}" for kind in _BLOCKS)
_INVOKE = "invoke"
_INVOKE_END = "/invoke"
_PARAMETER = "parameter"
_PARAMETER_END = "/parameter"

_INSIDE_TAG = re.compile(r"[^<>\n]{0,512}")
_TAG_WORDS = re.compile(r' ?(?P<kind>\w+)(?: +name="(?P<name>.+?)")?(?: +string="(?P<is_string>true|false)")? *')
_UNFINISHED_TAG = f"{DSML_OPEN}{_INSIDE_TAG.pattern}"
_UNFINISHED_OPENING = re.compile(
    rf"\s*(?:{_UNFINISHED_TAG}|{DSML_OPEN} ?(?:{'|'.join(_BLOCKS)})>\s*(?:<|{_UNFINISHED_TAG})?)"
)


class _Tag(NamedTuple):
    kind: str = ""  # empty if there is no well-formed tag
    name: str = ""
    is_string: bool | None = None  # None if the model has not said


class DsmlParser(CallParser):
    """Reads one block of calls. The model ends its turn after that, so nothing that follows is wanted."""

    def is_call_ahead(self) -> Steps[bool]:
        start = self._scanner.position
        tag = yield from self._read_opening()
        self._scanner.position = start
        return self._opens_call(tag) or self._is_cut_off()

    def read_tagged(self) -> Steps[bool]:
        start = self._scanner.position
        tag = yield from self._read_opening()
        if not self._opens_call(tag):
            self._scanner.position = start
            self.has_ended_reply = self._is_cut_off()
            return False

        counts = collections.Counter[tuple[str, str]]()
        while self._opens_call(tag) and (yield from self._read_call(tag.name)):
            call = self._complete_call()
            counts[call.name, call.arguments] += 1
            if counts[call.name, call.arguments] == _MAX_EQUAL_CALLS:
                break
            tag = yield from self._read_tag()
        self.has_ended_reply = True
        return True

    def _opens_call(self, tag: _Tag) -> bool:
        return tag.kind == _INVOKE and self._rules.takes(tag.name)

    def _is_cut_off(self) -> bool:
        """Returns whether the reply ran out of tokens within the tags that come before a call's arguments."""
        scanner = self._scanner
        return scanner.ending == "length" and bool(_UNFINISHED_OPENING.fullmatch(scanner.text, scanner.position))

    def _read_opening(self) -> Steps[_Tag]:
        """Reads the tag of a block's first call. The model may have left out the block's own tag."""
        tag = yield from self._read_tag()
        return (yield from self._read_tag()) if tag.kind in _BLOCKS else tag

    def _read_tag(self) -> Steps[_Tag]:
        """Takes the tag that comes next, after any whitespace. It takes nothing if there is none."""
        scanner = self._scanner
        start = scanner.position
        closes = yield from scanner.take(DSML_CLOSE)
        if closes or (yield from scanner.take(DSML_OPEN)):
            words = _TAG_WORDS.fullmatch((yield from scanner.take_run(_INSIDE_TAG)))
            if words and scanner.text.startswith(">", scanner.position):
                scanner.position += 1
                return _Tag(
                    kind=f"/{words['kind']}" if closes else words["kind"],
                    name=spelled_out(words["name"] or ""),
                    is_string=words["is_string"] == "true" if words["is_string"] else None,
                )
        scanner.position = start
        return _Tag()

    def _read_call(self, name: str) -> Steps[bool]:
        """Starts a call whose opening tag is taken, reads its arguments, and returns whether they are complete."""
        self._start_call(name)
        types = self._rules.tools.get(name, ParameterTypes())
        separator = ""
        while True:
            start = self._scanner.position
            tag = yield from self._read_tag()
            if tag.kind != _PARAMETER or not tag.name:
                break
            self._add_arguments(f"{separator}{json.dumps(tag.name, ensure_ascii=False)}: ")
            if not (yield from self._read_value(tag, types.of(tag.name))):
                return False
            separator = ", "
        if tag.kind in (_INVOKE, *_BLOCK_ENDS):  # The model has forgotten the call's closing tag.
            self._scanner.position = start
            return True
        return tag.kind == _INVOKE_END

    def _read_value(self, tag: _Tag, types: frozenset[str]) -> Steps[bool]:
        """Streams a string, and holds any other value until it ends. `types` serve only if the tag does not say."""
        if tag.is_string:
            self._add_arguments('"')
            if not (yield from self._read_value_text(self._add_string_piece)):
                return False
            self._add_arguments('"')
            return True
        pieces: list[str] = []
        if not (yield from self._read_value_text(pieces.append)):
            return False
        text = "".join(pieces)
        self._add_arguments(cast(text, types) if tag.is_string is None else _as_json(text))
        return True

    def _read_value_text(self, emit: Emit) -> Steps[bool]:
        """Emits a value's text, and returns whether it ended. Of the tags that end it, only its own is taken."""
        scanner = self._scanner

        def emit_spelled_out(text: str) -> None:
            emit(spelled_out(text))

        shows_call = False  # The tags of a call that the value shows are part of the value.
        while opening := (yield from scanner.emit_until((DSML_OPEN, DSML_CLOSE), emit_spelled_out, _without_newline)):
            start = scanner.position
            tag = yield from self._read_tag()
            if tag.kind == _PARAMETER_END and not shows_call:
                emit(scanner.text[start : scanner.text.index(opening, start)])  # the newline, which is the value's
                return True
            scanner.position = start
            if tag.kind in (_PARAMETER, _INVOKE_END) and not shows_call:  # The model has forgotten the closing tag.
                return True
            if tag.kind in (_INVOKE, _INVOKE_END):
                shows_call = tag.kind == _INVOKE
            emit_spelled_out(scanner.take_through(opening))
        return False


def _without_newline(text: str) -> str:
    return text.removesuffix("\n")


def _as_json(text: str) -> str:
    """Returns the value that the model has declared to be JSON. If it is none, that is the text itself."""
    if text.lstrip().startswith('"'):
        with contextlib.suppress(ValueError):
            return cast(json.loads(text, strict=False), STRING)
    return cast(text, ALL_TYPES - STRING)
