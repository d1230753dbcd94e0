"""Reads a text that is still being written.

Each method is a generator that yields while the text so far cannot decide it. So a parser made of them reads like one
for a whole text, and gives the same result however the text is cut into pieces.
"""

import math
import re
from collections.abc import Callable, Generator, Sequence
from typing import Literal, TypeVar

T = TypeVar("T")
Steps = Generator[None, None, T]
Emit = Callable[[str], object]
Ending = Literal["stop", "length"]

END = ""  # as a word: the model has ended its turn here
_SPACE = re.compile(r"\s*")
_STRING_BODY = re.compile(  # half of a surrogate pair would break the JSON parsers of some clients
    r'(?:[^"\\]+|\\["\\/bfnrt]|\\u(?i:(?!d[89a-f])[0-9a-f]{4}|d[89ab][0-9a-f]{2}(?-i:\\u)d[c-f][0-9a-f]{2}))*'
)
_BARE = re.compile(r"[-+.\w]{0,400}")
_LITERAL = re.compile(r"true|false|null|(-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?)")
_ESCAPES = {code: f"\\u{code:04x}" for code in range(32)} | {9: "\\t", 10: "\\n"}
MAX_VALUE_DEPTH = 32  # so that a request may carry the call back


def ignore(_: str) -> None:
    pass


class Scanner:
    def __init__(self) -> None:
        self.text, self.at = "", 0
        self.ending: Ending | None = None

    def ahead(self, *words: str) -> Steps[int | None]:
        """Where these words end, if they come next. Whitespace may stand before each."""
        at = self.at
        for word in words:
            while True:
                at = self._end_of(_SPACE, at)
                rest = self.text[at : at + (len(word) or 1)]
                if rest == word and (word != END or self.ending == "stop"):
                    break
                if self.ending or not word.startswith(rest):
                    return None
                yield
            at += len(word)
        return at

    def take(self, *words: str) -> Steps[bool]:
        end = yield from self.ahead(*words)
        self.at = self.at if end is None else end
        return end is not None

    def run(self, pattern: re.Pattern[str]) -> Steps[str]:
        """Takes the longest run of the characters that `pattern` repeats."""
        while (end := self._end_of(pattern, self.at)) == len(self.text) and not self.ending:
            yield
        return self._take_to(end)

    def until(self, tags: Sequence[str], emit: Emit, trim: Callable[[str], str], whole: bool = False) -> Steps[str]:
        """Emits the text up to the first of `tags` and returns that, or END. It leaves the tag, and what `trim` cuts.

        Each tag has one "<", at its start. With `whole`, a tag counts only if it arrives in one piece.
        """
        while True:
            text = self.text
            end, tag = min(
                ((at, tag) for tag in tags if (at := text.find(tag, self.at)) >= 0), default=(len(text), END)
            )
            if not (tag or self.ending or whole):
                last = text.rfind("<", self.at)
                end = last if last >= 0 and any(one.startswith(text[last:]) for one in tags) else end
            if piece := trim(text[self.at : end]):
                emit(self._take_to(self.at + len(piece)))
            if tag or self.ending:
                return tag
            yield

    def take_through(self, tag: str) -> str:
        """After `until`: what it left, as ordinary text."""
        return self._take_to(self.text.index(tag, self.at) + len(tag) if tag else len(self.text))

    def json_value(self, emit: Emit, depth: int = 0) -> Steps[bool]:
        """Whether a whole JSON value came. What it emits is always the start of a valid one."""
        if (yield from self.take('"')):
            return (yield from self.json_string(emit))
        for opening, closing in ("{}", "[]"):
            if depth < MAX_VALUE_DEPTH and (yield from self.take(opening)):
                emit(opening)
                if is_whole := (yield from self.json_members(closing, emit, depth + 1)):
                    emit(closing)
                return is_whole
        yield from self.run(_SPACE)
        literal = _LITERAL.fullmatch((yield from self.run(_BARE)))
        if not literal or math.isinf(float(literal[1] or 0)):
            return False
        emit(literal[0])
        return True

    def json_string(self, emit: Emit) -> Steps[bool]:
        """After its opening quote. Line breaks that the model did not escape are escaped."""
        emit('"')
        while True:
            emit(self._take_to(self._end_of(_STRING_BODY, self.at)).translate(_ESCAPES))
            if self.text.startswith('"', self.at):
                emit(self._take_to(self.at + 1))
                return True
            if self.ending or len(self.text) - self.at >= len("\\ud83e\\udd80"):
                return False
            yield

    def json_members(self, closing: str, emit: Emit, depth: int = 1) -> Steps[bool]:
        """After an object's or an array's opening bracket. Takes the closing one, and does not emit it."""
        separator = ""
        while not (yield from self.take(closing)):
            if separator and not (yield from self.take(",")):
                return False
            if (yield from self.take(closing)):  # after a comma too many
                break
            emit(separator)
            if closing == "}":
                if not ((yield from self.take('"')) and (yield from self.json_string(emit))):
                    return False
                if not (yield from self.take(":")):
                    return False
                emit(": ")
            if not (yield from self.json_value(emit, depth)):
                return False
            separator = ", "
        return True

    def _end_of(self, pattern: re.Pattern[str], at: int) -> int:
        found = pattern.match(self.text, at)
        assert found
        return found.end()

    def _take_to(self, end: int) -> str:
        taken, self.at = self.text[self.at : end], end
        return taken
