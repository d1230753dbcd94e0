"""Translates a JSON schema's `pattern`, which is an ECMAScript expression, for llguidance.

llguidance reads Rust's syntax, which is stricter about character classes and has no lookahead. A lookahead is still
regular: it intersects what follows it with its own language, and a Lark terminal can say that.
"""

import re
from collections.abc import Sequence

import attrs

from strata.text.lark import ANY_BYTES, EMPTY, Grammar, both, either, expression_error, other_than

_ESCAPE = r"\\(?:[pPux]\{[^}]*\}|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|c[A-Za-z]|.)"
_TOKEN = re.compile(rf"{_ESCAPE}|\[(?:\\.|[^\]\\])*\]|\(\?(?:[=!]|<[=!]|P?<\w+>|[a-z]*[:)])|.", re.DOTALL)
_CLASS_ITEM = re.compile(rf"({_ESCAPE}|.)(?:-({_ESCAPE}|.))?", re.DOTALL)
_QUANTIFIER = re.compile(r"(?:([*+?]|\{\d+(?:,\d*)?\})\??)?")
_FLAGS = re.compile(r"\(\?([is]+)\)")
_ASCII_CLASSES = {r"\d": "[0-9]", r"\D": "[^0-9]", r"\w": "[0-9A-Za-z_]", r"\W": "[^0-9A-Za-z_]"}
_STARTS = ("^", r"\A")
_ENDS = ("$", r"\Z", r"\z")
_LOOKAHEAD = "(?="
_NEGATIVE_LOOKAHEAD = "(?!"
_LETTERS_IN_ALPHABET = 32  # `\cJ` is the control character whose code is J's, modulo this.


class PatternError(Exception):
    """The pattern is malformed, or uses something that a grammar cannot express."""


@attrs.frozen(eq=False)
class _Item:
    """One character, class, anchor or group of a pattern, with its quantifier."""

    text: str  # In Rust's syntax. For a group this is its opening.
    quantifier: str = ""
    branches: Sequence[Sequence["_Item"]] = ()

    @property
    def is_plain(self) -> bool:
        """Whether it matches the same texts wherever it stands."""
        is_assertion = self.text in ("^", "$", _LOOKAHEAD, _NEGATIVE_LOOKAHEAD)
        return not is_assertion and all(item.is_plain for branch in self.branches for item in branch)

    @property
    def spelling(self) -> str:
        if not self.branches:
            return self.text + self.quantifier
        inside = "|".join("".join(item.spelling for item in branch) for branch in self.branches)
        return f"{self.text}{inside}){self.quantifier}"


class _Parser:
    """Reads one pattern into items."""

    def __init__(self, pattern: str) -> None:
        flags = _FLAGS.match(pattern)
        self._pattern = pattern
        self._position = flags.end() if flags else 0
        self._flags = flags[1] if flags else ""

    def parse(self) -> _Item:
        branches = self._branches()
        if self._position < len(self._pattern):
            raise PatternError("its parentheses do not match")
        return _Item("(?:", branches=branches)

    def _branches(self) -> list[list[_Item]]:
        branches: list[list[_Item]] = [[]]
        while (token := _TOKEN.match(self._pattern, self._position)) and token[0] != ")":
            self._position = token.end()
            if token[0] == "|":
                branches.append([])
            else:
                branches[-1].append(self._item(token[0]))
        return branches

    def _item(self, token: str) -> _Item:
        branches: list[list[_Item]] = []
        if token in ("(?<=", "(?<!"):
            raise PatternError("it looks behind")
        if token.startswith("("):
            text = "(?:" if token == "(" or token.endswith(">") else token
            branches = self._branches()
            if token.endswith(")") or not self._pattern.startswith(")", self._position):
                raise PatternError("a group is malformed")
            self._position += 1
        elif token in _STARTS:
            text = "^"
        elif token in _ENDS:
            text = "$"
        else:
            text = f"(?{self._flags}:{_atom(token)})" if self._flags else _atom(token)
        quantifier = _QUANTIFIER.match(self._pattern, self._position)
        assert quantifier
        self._position = quantifier.end()
        return _Item(text, quantifier[1] or "", branches)


def _atom(token: str) -> str:
    if token in ("*", "+", "?", "[", "\\"):
        raise PatternError(f"a {token} is out of place")
    if token in (r"\b", r"\B"):
        raise PatternError("it tests for a word boundary")
    if re.fullmatch(r"\\[1-9k]", token):
        raise PatternError("it refers back to a group")
    if token == "[^]":
        return "(?s:.)"
    if token.startswith("["):
        opening = "[^" if token.startswith("[^") else "["
        return opening + _CLASS_ITEM.sub(_class_item, token[len(opening) : -1]) + "]"
    return token if token == "." else _character(token)


def _class_item(found: re.Match[str]) -> str:
    first, last = found.groups()
    if last is None:
        return _character(first)
    # Beside a class such as \w, a hyphen stands for itself.
    is_range = not any(re.match(r"\\[dDwWsSpP]", end) for end in (first, last))
    return _character(first) + ("-" if is_range else r"\-") + _character(last)


def _character(token: str) -> str:
    """Returns one character or escape in a spelling that means the same inside and outside a class."""
    if token in _ASCII_CLASSES:
        return _ASCII_CLASSES[token]
    if re.match(r"\\[sSpPuxnrtfv]", token):
        return token
    if re.fullmatch(r"\\c.", token):
        code = ord(token[-1]) % _LETTERS_IN_ALPHABET
    else:
        code = ord({r"\0": "\0", r"\b": "\b"}.get(token, token[-1]))
    return chr(code) if chr(code).isalnum() else rf"\x{{{code:x}}}"


def rust_pattern(pattern: str) -> str:
    """Returns the pattern in Rust's syntax. It keeps any lookahead, which llguidance will then refuse."""
    return _Parser(pattern).parse().spelling.removeprefix("(?:").removesuffix(")")


def pattern_terminal(grammar: Grammar, pattern: str) -> str:
    """Returns the terminal of all bytes in which the pattern finds a match, or raises PatternError."""
    whole = [_Parser(pattern).parse()]
    choices = []
    if from_start := _sequence(grammar, whole, ANY_BYTES, at_start=True):
        choices.append(from_start)
    if from_anywhere := _sequence(grammar, whole, ANY_BYTES, at_start=False):
        choices.append(f"{ANY_BYTES} {from_anywhere}")
    if not choices:
        raise PatternError("it matches nothing")
    return grammar.terminal(either(choices))


def _sequence(grammar: Grammar, items: Sequence[_Item], rest: str, *, at_start: bool) -> str | None:
    """Returns the terminal of `items` followed by the terminal `rest`, or None if they cannot match here."""
    plain_count = next((index for index, item in enumerate(items) if not item.is_plain), len(items))
    if plain_count == len(items):
        after: str | None = rest
    else:
        item, *later = items[plain_count:]
        is_first = at_start and plain_count == 0
        # An assertion takes no text, so what follows it is still at the start.
        is_assertion = item.text in ("^", "$", _LOOKAHEAD, _NEGATIVE_LOOKAHEAD)
        after = _sequence(grammar, later, rest, at_start=is_first and is_assertion)
        after = after and _placed_item(grammar, item, after, at_start=is_first)
    if after is None or plain_count == 0:
        return after
    plain = "/" + "".join(item.spelling for item in items[:plain_count]) + "/"
    if expression_error(plain):
        raise PatternError("it does not compile")
    return grammar.terminal(f"{plain} {after}")


def _placed_item(grammar: Grammar, item: _Item, rest: str, *, at_start: bool) -> str | None:
    """Does what `_sequence` does, for one item that is or holds an anchor or a lookahead."""
    if item.text == "^":
        return rest if at_start else None
    if item.text == "$":
        return EMPTY if rest in (ANY_BYTES, EMPTY) else grammar.terminal(both([EMPTY, rest]))
    if item.quantifier not in ("", "?") or item.text not in ("(?:", _LOOKAHEAD, _NEGATIVE_LOOKAHEAD):
        raise PatternError("it has an anchor or a lookahead inside a repetition or under flags")
    after_branch = rest if item.text == "(?:" else ANY_BYTES
    branches = [_sequence(grammar, branch, after_branch, at_start=at_start) for branch in item.branches]
    possible = [branch for branch in branches if branch]
    if item.text == _NEGATIVE_LOOKAHEAD:
        return grammar.terminal(both([rest, other_than(either(possible))])) if possible else rest
    if item.quantifier:
        possible.append(rest)
    if not possible:
        return None
    return grammar.terminal(both([rest, either(possible)]) if item.text == _LOOKAHEAD else either(possible))
