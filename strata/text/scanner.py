"""Reads a text that is still being written.

Each reading method is a generator that yields while the text so far cannot decide its result. A parser made of them
therefore reads like a parser of a whole text, and gives the same result however the text is cut into pieces.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import Literal, TypeVar

T = TypeVar("T")
Steps = Generator[None, None, T]  # A computation that yields whenever it needs more text, and returns a T.
Emit = Callable[[str], object]
Ending = Literal["stop", "length"]

END = ""  # As a word or a tag, this stands for the end of the text.
SPACE = re.compile(r"\s*")


@functools.cache
def _tag_finder(tags: tuple[str, ...]) -> re.Pattern[str]:
    """Returns a pattern that finds a whole tag (group 1), the beginning of a tag at the text's end, or that end."""
    whole = "|".join(map(re.escape, tags)) or "(?!)"
    beginnings = "|".join(re.escape(tag[:length]) for tag in tags for length in range(1, len(tag)))
    return re.compile(rf"({whole})|(?:{beginnings})?\Z")


class Scanner:
    """A growing text and a position in it. Its owner appends to `text`, and sets `ending` with the last piece."""

    def __init__(self) -> None:
        self.text = ""
        self.position = 0
        self.ending: Ending | None = None

    def is_ahead(self, *words: str) -> Steps[bool]:
        """Returns whether these words come next, with any whitespace before each of them.

        END matches only where the model ended its turn, and not where the reply was cut off.
        """
        return (yield from self._end_of_words(words)) is not None

    def take(self, *words: str) -> Steps[bool]:
        """Moves past these words if they come next, and returns whether they did."""
        end = yield from self._end_of_words(words)
        if end is None:
            return False
        self.position = end
        return True

    def take_run(self, pattern: re.Pattern[str]) -> Steps[str]:
        """Takes the longest run of the characters that `pattern` repeats."""
        while self._end_of_match(pattern, self.position) == len(self.text) and not self.ending:
            yield
        return self.take_match(pattern)

    def take_match(self, pattern: re.Pattern[str]) -> str:
        """Takes what `pattern` matches in the text so far. The pattern must be able to match nothing."""
        return self.take_to(self._end_of_match(pattern, self.position))

    def take_to(self, end: int) -> str:
        taken = self.text[self.position : end]
        self.position = end
        return taken

    def emit_until(self, tags: tuple[str, ...], emit: Emit, trim: Callable[[str], str]) -> Steps[str]:
        """Emits the text up to the first of `tags`, and returns that tag or END.

        The tag is left untaken, and so is whatever `trim` cuts from the end of the text before it.
        """
        finder = _tag_finder(tags)
        while True:
            found = finder.search(self.text, self.position)
            assert found
            tag = found[1] or END
            end = len(self.text) if self.ending and not tag else found.start()
            if piece := trim(self.text[self.position : end]):
                emit(self.take_to(self.position + len(piece)))
            if tag or self.ending:
                return tag
            yield

    def start_of(self, tag: str) -> int:
        """Returns the position of the tag that `emit_until` has just returned."""
        return self.text.index(tag, self.position) if tag else len(self.text)

    def take_through(self, tag: str) -> str:
        """Takes the tag that `emit_until` has just returned, with the text that was left before it."""
        return self.take_to(self.start_of(tag) + len(tag))

    def _end_of_words(self, words: tuple[str, ...]) -> Steps[int | None]:
        position = self.position
        for word in words:
            while True:
                position = self._end_of_match(SPACE, position)
                rest = self.text[position : position + max(len(word), 1)]
                if rest == word and (word != END or self.ending == "stop"):
                    break
                if self.ending or not word.startswith(rest):
                    return None
                yield
            position += len(word)
        return position

    def _end_of_match(self, pattern: re.Pattern[str], position: int) -> int:
        found = pattern.match(self.text, position)
        assert found
        return found.end()
