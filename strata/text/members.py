"""Writes the rules that let an object's members come in any order, each at most once.

They are parametric rules of llguidance, whose parameter is a 64-bit number. Each member has a bit that says whether it
was written, and the highest bits count the optional members so far.
"""

import functools
from collections.abc import Sequence

import attrs

from strata.text.lark import EMPTY, Grammar

MEMBER_BITS = 52
_COUNT = f"[{MEMBER_BITS}:64]"
MAX_COUNT = (1 << 64 - MEMBER_BITS) - 1


@attrs.frozen(kw_only=True)
class Member:
    """One key of an object with its value, or one item of a set."""

    rule: str
    is_required: bool = False
    may_repeat: bool = False  # It stands for many keys, as `additionalProperties` does.


@attrs.frozen(kw_only=True)
class Counts:
    """The fewest and the most that there may be of something."""

    least: int = 0
    most: int | None = None

    @property
    def is_possible(self) -> bool:
        return self.most is None or self.least <= self.most

    def minus(self, count: int) -> "Counts":
        return Counts(least=max(self.least - count, 0), most=None if self.most is None else self.most - count)

    @property
    def quantifier(self) -> str:
        return f"{{{self.least},{'' if self.most is None else self.most}}}"


def _all(conditions: Sequence[str]) -> str:
    return functools.reduce(lambda first, second: f"and({first}, {second})", conditions) if conditions else "true"


class MemberOrder:
    """The conditions under which each member of one object may come next. Required members must come first in the list.

    With `keeps_order`, the required members follow the list's order, and only the optional ones may come anywhere.
    """

    def __init__(self, grammar: Grammar, members: Sequence[Member], counts: Counts, *, keeps_order: bool) -> None:
        self._grammar = grammar
        self._members = members
        self._keeps_order = keeps_order
        self._required_count = sum(member.is_required for member in members)
        self._optional_counts = counts.minus(self._required_count)
        self._is_unbounded = any(member.may_repeat for member in members)
        self._has_required = [f"is_ones([0:{self._required_count}])"] if self._required_count else []
        self._has_room = []
        if self._optional_counts.most is not None:
            self._has_room.append(f"lt({_COUNT}, {min(max(self._optional_counts.most, 0), MAX_COUNT)})")

    @property
    def is_possible(self) -> bool:
        """Whether any choice of members has an allowed count."""
        has_enough = self._is_unbounded or self._optional_counts.least <= len(self._members) - self._required_count
        return has_enough and self._optional_counts.is_possible

    @property
    def may_end(self) -> str:
        """The condition under which the object may be closed."""
        least = min(self._optional_counts.least, MAX_COUNT)
        return _all([*self._has_required, f"ge({_COUNT}, {least})"])

    @property
    def may_go_on(self) -> str:
        """The condition under which some member may still come."""
        conditions = list(self._has_room)
        if not self._is_unbounded and len(self._members) <= MEMBER_BITS:
            conditions.append(f"not(is_ones([0:{len(self._members)}]))")
        return f"or(not({_all(self._has_required)}), {_all(conditions)})"

    def step(self, index: int, head: str, then: str) -> str:
        """Returns the alternative that reads `head`, notes the member as written and goes on with the rule `then`."""
        member = self._members[index]
        conditions = []
        following = f"{then}::_"
        if not member.is_required and self._optional_counts != Counts():
            conditions += self._has_room
            following = self._grammar.with_parameter(following, f"incr({_COUNT})")
        if member.is_required and self._keeps_order and index > 0:
            conditions.append(f"bit_set({index - 1})")
        # An optional member for which no bit is left can be repeated, which leaves the object valid.
        if not member.may_repeat and index < MEMBER_BITS:
            conditions.append(f"bit_clear({index})")
            following = self._grammar.with_parameter(following, f"set_bit({index})")
        return f"{head} {following} %if {_all(conditions)}"


def separated_members(
    grammar: Grammar, members: Sequence[Member], separator: str, counts: Counts, *, keeps_order: bool
) -> str | None:
    """Returns the expression of what stands between an object's brackets, or None if no count of members is allowed."""
    required = [member for member in members if member.is_required]
    optional = [member for member in members if not member.is_required]
    if len(required) > MEMBER_BITS:  # The last bit then stands for all the rest, in the schema's order.
        rest = f" {separator} ".join(member.rule for member in required[MEMBER_BITS - 1 :])
        counts = counts.minus(len(required) - MEMBER_BITS)
        required[MEMBER_BITS - 1 :] = [Member(rule=rest, is_required=True)]
    members = required + optional
    order = MemberOrder(grammar, members, counts, keeps_order=keeps_order)
    if not order.is_possible:
        return None
    if not members or counts.most == 0:
        return EMPTY
    if len(members) == 1 and members[0].may_repeat:  # A plain repetition stays fast however long it gets.
        return repeated(members[0].rule, separator, counts)
    next_member = grammar.new_name()
    after_member = grammar.new_name()
    steps = [order.step(index, member.rule, after_member) for index, member in enumerate(members)]
    grammar.define(f"{next_member}::_", "\n | ".join(steps))
    grammar.define(
        f"{after_member}::_", f"{separator} {next_member}::_ %if {order.may_go_on}\n | {EMPTY} %if {order.may_end}"
    )
    some = grammar.rule(grammar.with_parameter(f"{next_member}::_", "0x0"))
    return some if required or counts.least else f"{some}?"


def repeated(item: str, separator: str, counts: Counts) -> str:
    """Returns the expression of a list of at least one item, or of none if `counts` allows that."""
    later_counts = counts.minus(1)
    some = item if later_counts.most == 0 else f"{item} ({separator} {item}){later_counts.quantifier}"
    return some if counts.least else f"({some})?"
