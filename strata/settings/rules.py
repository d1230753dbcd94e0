"""The kinds of value that a setting can hold, and how a value is parsed and checked.

fields.py declares each setting with one of the functions here. Each returns an attrs field that carries a Rule.
"""

import difflib
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import attrs

from strata.errors import SetupError

Field: TypeAlias = "attrs.Attribute[Any]"

# Control characters and lone surrogates are refused, except for the surrogates that stand for a file name's bytes.
_JSON_ESCAPE = re.compile(r"[\b\f\n\r\t]")  # what a path such as "C:\temp\new" becomes
_ONE_LINE = re.compile(r"[^\0-\x1f\ud800-\udc7f\udd00-\udfff]+")
_SWITCH_WORDS = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}
_ZERO_FRACTION = re.compile(r"(?<=\d)\.0+\Z")  # programs that have only floats write 8 as 8.0
_MAX_QUOTED_CHARACTERS = 80
_MAX_COMPARED_CHARACTERS = 100  # difflib's time is quadratic


@attrs.frozen(kw_only=True)
class Rule:
    """What one setting may hold, and how that is put to the user."""

    kind: type  # int, float, bool or str
    is_valid: Callable[[Any], bool]  # it is given only values of that kind
    wanted: str  # completes "--flag must be ..."
    help: str
    choices: Sequence[str] = ()  # to suggest in place of a mistyped value
    most_items: int = 1  # If it is more, a text with commas may hold several values.

    def accepts(self, value: object) -> bool:
        """Tells whether `value` is allowed. An int may stand for a float, but a bool never stands for a number."""
        if isinstance(value, bool) and self.kind is not bool:
            return False
        if isinstance(value, str) and 1 < len(items := value.split(",")) <= self.most_items:
            return all(self.accepts(_parsed(self.kind, item)) for item in items)
        kinds = (int, float) if self.kind is float else self.kind
        return isinstance(value, kinds) and self.is_valid(value)


def rule_of(field: Field) -> Rule:
    """Returns the rule that a setting was declared with."""
    rule: Rule = field.metadata["rule"]
    return rule


def flag(name: str) -> str:
    """Returns the command-line flag of the setting `name`."""
    return "--" + name.replace("_", "-")


def parse(field: Field, text: str) -> Any:
    """Returns the value that a text stands for. A text that stands for none is returned as it is, for `check`."""
    if text == "auto" and field.default is None and field.name != "api_key":
        return None
    return _parsed(rule_of(field).kind, text)


def _parsed(kind: type, text: str) -> Any:
    if kind is bool:
        return _SWITCH_WORDS.get(text.lower(), text)
    try:
        return kind(_ZERO_FRACTION.sub("", text) if kind is int else text)
    except ValueError:
        return text


def check(field: Field, value: object, label: str) -> None:
    """Raises SetupError unless the setting may hold `value`. `label` is what the user called the setting."""
    rule = rule_of(field)
    if value is field.default or rule.accepts(value):
        return
    hint = suggestion(value, rule.choices) if isinstance(value, str) else ""
    if isinstance(value, str) and _JSON_ESCAPE.search(value):
        hint += " It has a control character: in JSON, write each backslash of a path twice."
    raise SetupError(f"{label} must be {rule.wanted}, not {repr(value)[:_MAX_QUOTED_CHARACTERS]}.{hint}")


def suggestion(word: str, names: Iterable[str], *, likeness: float = 0.5) -> str:
    """Returns " Did you mean NAME?" for the name that is most like `word`, or "" if none reaches `likeness`."""
    by_lower_case = {name.lower(): name for name in names}
    found = difflib.get_close_matches(word.lower()[:_MAX_COMPARED_CHARACTERS], by_lower_case, n=1, cutoff=likeness)
    return f" Did you mean {by_lower_case[found[0]]}?" if found else ""


def setting(default: object, rule: Rule) -> Any:
    """Declares a setting by its rule. A default of None is allowed whatever the rule says."""
    return attrs.field(
        default=default,
        validator=lambda _, field, value: check(field, value, flag(field.name)),
        metadata={"rule": rule},
    )


def integer(default: int | None, *, least: int = 0, most: int, help: str) -> Any:
    """Declares a whole number. Both bounds are inclusive."""
    wanted = f"a whole number from {least} to {most}"
    return setting(default, Rule(kind=int, is_valid=lambda value: least <= value <= most, wanted=wanted, help=help))


def number(default: float | None, *, most: float, help: str, wanted: str | None = None) -> Any:
    """Declares a number from 0 to `most`."""
    wanted = wanted or f"a number from 0 to {most}"
    return setting(default, Rule(kind=float, is_valid=lambda value: 0 <= value <= most, wanted=wanted, help=help))


def gibibytes(*, help: str, most_items: int = 1) -> Any:
    """Declares a cap on memory, or one for each of several cards. It is off by default."""
    wanted = "a number of GiB above 0" + (", or one for each card, as in 24,12" if most_items > 1 else "")
    rule = Rule(
        kind=float,
        is_valid=lambda gib: 0 < gib < math.inf,
        wanted=wanted,
        help=f"{help}, in GiB",
        most_items=most_items,
    )
    return setting(None, rule)


def switch(*, default: bool, help: str) -> Any:
    """Declares a setting that is on or off."""
    return setting(default, Rule(kind=bool, is_valid=lambda _: True, wanted="1 or 0", help=f"{help}: 1 or 0"))


def text(default: str | None, *, wanted: str, help: str, pattern: re.Pattern[str] = _ONE_LINE) -> Any:
    """Declares a text that matches `pattern` as a whole. By default that is any one line but the empty one."""
    rule = Rule(kind=str, is_valid=lambda value: pattern.fullmatch(value) is not None, wanted=wanted, help=help)
    return setting(default, rule)


def optional_path(*, help: str) -> Any:
    """Declares a path that may also be "off", or "auto", which is the default."""
    return text("auto", wanted="a path, auto or off", help=help)


def choice(*choices: str, help: str, never_suggested: Sequence[str] = ()) -> Any:
    """Declares a setting that is one of several words. The first is the default.

    A mistyped word is never corrected to one of `never_suggested`, which are those that nobody should get by accident.
    """
    rule = Rule(
        kind=str,
        is_valid=lambda value: value in choices,
        wanted=" or ".join(choices),
        help=f"{help}: {', '.join(choices)}",
        choices=[word for word in choices if word not in never_suggested],
    )
    return setting(choices[0], rule)
