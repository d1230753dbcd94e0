"""Reads JSON from a `Scanner` as it is written, and passes it on in one spelling.

Each function returns whether a whole value came. What it has emitted is always the beginning of valid JSON.
"""

import math
import re

from strata.text.scanner import SPACE, Emit, Scanner, Steps

MAX_VALUE_DEPTH = 32  # This is half of a request's limit, so that the next request can carry the call back.

# Half of a surrogate pair is not matched, as it would break the JSON parsers of some clients.
_STRING_BODY = re.compile(
    r'(?:[^"\\]+|\\["\\/bfnrt]|\\u(?i:(?!d[89a-f])[0-9a-f]{4}|d[89ab][0-9a-f]{2}(?-i:\\u)d[c-f][0-9a-f]{2}))*'
)
_LONGEST_ESCAPE = len("\\ud83e\\udd80")
_CONTROL_ESCAPES = {code: f"\\u{code:04x}" for code in range(ord(" "))} | {ord("\t"): "\\t", ord("\n"): "\\n"}
_BARE_WORD = re.compile(r"[-+.\w]{0,400}")
_LITERAL = re.compile(r"true|false|null|(?P<number>-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?)")


def read_value(scanner: Scanner, emit: Emit, depth: int = 0) -> Steps[bool]:
    """Reads a value of any type."""
    if (yield from scanner.take('"')):
        return (yield from read_string(scanner, emit))
    for opening, closing in (("{", "}"), ("[", "]")):
        if depth < MAX_VALUE_DEPTH and (yield from scanner.take(opening)):
            emit(opening)
            if not (yield from read_members(scanner, closing, emit, depth + 1)):
                return False
            emit(closing)
            return True
    yield from scanner.take_run(SPACE)
    literal = _LITERAL.fullmatch((yield from scanner.take_run(_BARE_WORD)))
    if not literal or math.isinf(float(literal["number"] or 0)):
        return False
    emit(literal[0])
    return True


def read_string(scanner: Scanner, emit: Emit) -> Steps[bool]:
    """Reads a string whose opening quote is taken. Line breaks that the model did not escape are escaped."""
    emit('"')
    while True:
        emit(scanner.take_match(_STRING_BODY).translate(_CONTROL_ESCAPES))
        if scanner.text.startswith('"', scanner.position):
            emit(scanner.take_to(scanner.position + 1))
            return True
        if scanner.ending or len(scanner.text) - scanner.position >= _LONGEST_ESCAPE:
            return False
        yield


def read_members(scanner: Scanner, closing: str, emit: Emit, depth: int = 1) -> Steps[bool]:
    """Reads an object or array whose opening bracket is taken. The closing bracket is taken but not emitted."""
    separator = ""
    while not (yield from scanner.take(closing)):
        if separator and not (yield from scanner.take(",")):
            return False
        if (yield from scanner.take(closing)):  # A trailing comma is forgiven.
            break
        emit(separator)
        if closing == "}" and not (yield from _read_key(scanner, emit)):
            return False
        if not (yield from read_value(scanner, emit, depth)):
            return False
        separator = ", "
    return True


def _read_key(scanner: Scanner, emit: Emit) -> Steps[bool]:
    if not ((yield from scanner.take('"')) and (yield from read_string(scanner, emit))):
        return False
    if not (yield from scanner.take(":")):
        return False
    emit(": ")
    return True
