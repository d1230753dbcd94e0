"""Collects a grammar in llguidance's Lark syntax.

A terminal is a regular language, and may be built with `&` (both) and `~` (not). A rule is context-free. The lexer is
greedy and never backtracks, except that a lazy rule ends as soon as it matches.
"""

import functools
import json
from collections.abc import Iterable

from llguidance import LLMatcher, LLTokenizer

ANY_TEXT = "/(?s:.*)/"
# This matches invalid UTF-8 too. Under `~` it is the one to use: llguidance sees at once that its complement is empty,
# whereas for that of ANY_TEXT it searches until it runs out of fuel.
ANY_BYTES = "(~/[a&&b]/)"
EMPTY = '""'

_MAX_ERROR_LENGTH = 300
# Together these bound the cache of compiled grammars at 16 million characters.
_CACHED_GRAMMARS = 1024
_MAX_CACHED_LENGTH = 1 << 14


def literal(text: str) -> str:
    """Returns the expression that matches exactly this text."""
    return json.dumps(text, ensure_ascii=False)


def either(expressions: Iterable[str]) -> str:
    return "(" + " | ".join(dict.fromkeys(expressions)) + ")"


def both(expressions: Iterable[str]) -> str:
    """Returns the intersection of terminals, which is any text if there are none."""
    return "(" + (" & ".join(expressions) or ANY_TEXT) + ")"


def other_than(expression: str) -> str:
    """Returns the terminal of all valid UTF-8 that `expression` does not match."""
    return f"({ANY_TEXT} & ~({expression}))"


def compile_error(grammar: str) -> str:
    """Returns why llguidance refuses a grammar, or an empty text if it compiles."""
    return LLMatcher.validate_grammar(grammar)


_remembered_compile_error = functools.lru_cache(maxsize=_CACHED_GRAMMARS)(compile_error)


def cached_compile_error(grammar: str) -> str:
    """Does what `compile_error` does for one tool or a part of it. Agents send the same tools with every request."""
    if len(grammar) > _MAX_CACHED_LENGTH:
        return compile_error(grammar)
    return _remembered_compile_error(grammar)


def expression_error(expression: str) -> str:
    """Does what `compile_error` does for one expression that uses no names."""
    return cached_compile_error(f"start: {expression}")


def first_line(error: str) -> str:
    """Returns the part of an error of llguidance that suits a message. The rest of it quotes the grammar."""
    return error.partition("\n")[0][:_MAX_ERROR_LENGTH]


@functools.cache
def _byte_vocabulary() -> LLTokenizer:
    return LLTokenizer("byte")


class Grammar:
    """The definitions of one grammar while it is written. Equal definitions share a name."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._name_count = 0

    def new_name(self) -> str:
        """Reserves a name for a rule that refers to itself, and so cannot be defined at once."""
        self._name_count += 1
        return f"r{self._name_count}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def rule(self, body: str) -> str:
        return self._named("rule", body)

    def lazy_rule(self, body: str) -> str:
        return self._named("lazy", body)

    def terminal(self, body: str) -> str:
        return self._named("terminal", body)

    def with_parameter(self, expression: str, parameter: str) -> str:
        """Returns `expression` with `parameter` in place of the `_` that it uses.

        llguidance's optimiser loses or trips over a changed parameter if the rule that receives it is recursive or
        can be inlined. So the parameter goes to a new rule, whose condition always holds and prevents the inlining.
        """
        name = self.new_name()
        self.define(f"{name}::_", f"{expression} %if ge(_, 0)")
        return f"{name}::{parameter}"

    def text(self, start: str) -> str:
        """Returns the whole grammar, with `start` as the body of its first rule."""
        return "\n".join([f"start: {start}", *self._lines])

    def matches(self, terminal: str, text: str) -> bool:
        """Returns whether a terminal matches a text. Unlike Python's `re`, this cannot take exponential time."""
        terminals = [line for line in self._lines if line[0].isupper()]
        matcher = LLMatcher(
            _byte_vocabulary(), "\n".join(["start: WHOLE", f"WHOLE: {terminal}", *terminals]), log_level=0
        )
        return matcher.consume_tokens(list(text.encode(errors="replace"))) and matcher.is_accepting()

    def _named(self, kind: str, body: str) -> str:
        if (kind, body) not in self._names:
            name = self.new_name().upper() if kind == "terminal" else self.new_name()
            self._names[kind, body] = name
            self.define(f"{name}[lazy]" if kind == "lazy" else name, body)
        return self._names[kind, body]
