"""Follows an answer's Markdown far enough to tell whether a place in it is quoted."""

import copy
import re

_FENCE = re.compile(r"[ \t>]*(?:[-*+] +|\d+[.)] +)?(?P<marks>`{3,}(?=[^`]*$)|~{3,})(?P<label>.*)")
_BLOCK_QUOTE_OR_INDENTED_CODE = re.compile(r" *>| {4}|\t")
_BACKTICKS = re.compile(r"`+")
_QUOTATION_MARKS = ('"', "'", "\N{LEFT DOUBLE QUOTATION MARK}", "\N{LEFT SINGLE QUOTATION MARK}")


class QuoteTracker:
    """The state of code fences and of the current line in one answer. The reply's parser owns it."""

    def __init__(self) -> None:
        self._line = ""
        self._fence = ""  # The marks that opened the current code fence, if there is one.
        self._is_fence_empty = False

    def add(self, text: str) -> None:
        """Notes more of the answer."""
        first, *others = text.split("\n")
        self._line += first
        for line in others:
            self._end_line()
            self._line = line

    def after(self, gap: str) -> "QuoteTracker":
        """Returns the state that the answer would have after `gap`, which is whitespace that is still held back."""
        later = copy.copy(self)
        later.add(gap)
        return later

    @property
    def is_quoted(self) -> bool:
        """Whether the next text is in a code block, a code span or a block quote, or follows a quotation mark."""
        if self._fence or _BLOCK_QUOTE_OR_INDENTED_CODE.match(self._line) or self._line.endswith(_QUOTATION_MARKS):
            return True
        open_span = ""
        for backticks in _BACKTICKS.findall(self._line):
            if not open_span:
                open_span = backticks
            elif backticks == open_span:
                open_span = ""
        return bool(open_span)

    @property
    def starts_quote(self) -> bool:
        """Whether the next text is the first in its code fence or block quote, which was thus opened to show it."""
        return (bool(self._fence) and self._is_fence_empty) or self._line.strip() == ">"

    @property
    def starts_line(self) -> bool:
        return not self._line.strip()

    @property
    def follows_backtick(self) -> bool:
        return self._line.endswith("`")

    def _end_line(self) -> None:
        fence = _FENCE.fullmatch(self._line)
        if fence and not self._fence:
            self._fence = fence["marks"]
            self._is_fence_empty = True
        elif fence and fence["marks"].startswith(self._fence) and not fence["label"].strip():
            self._fence = ""
        elif self._line.strip():
            self._is_fence_empty = False
