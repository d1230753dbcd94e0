"""What a window, a prompt pass and a move of the conversation store are made of."""

import ctypes
import math
from collections.abc import Container, Sequence
from typing import Any, NamedTuple, Protocol

import attrs
import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.uint32] | None  # token t is allowed if bit t % 32 of word t // 32 is set; None allows all


class Constraint(Protocol):
    def masks(self, reply: Sequence[int], drafts: Sequence[int]) -> list[Mask]:
        """What may follow the reply so far, and then each draft for as long as those are allowed.

        It runs between windows, and the reply only grows. RequestError fails this request alone.
        """


class Run(NamedTuple):
    """One sequence's rows of a window. These are made between windows, where a tuple's speed counts."""

    slot: int
    position: int
    tokens: list[int]
    pages: list[int]
    end: int  # no row or draft may reach this position
    replay: int
    sampling: ctypes.Structure
    scored: int = 0  # how many of the last rows whose next token is known have it scored
    next_token: int | None = None  # None if the last row is to choose it
    guessed: int = 0  # how many of the last tokens are drafts
    drafts: int = 0  # how many the draft layer is to propose
    awaited: int = 0  # if not 0, the last token is not known yet: it is choice awaited - 1 of the window before
    constraint: Constraint | None = None
    masks: tuple[Mask, ...] = ()  # with a constraint, of each row that chooses
    failure: str = ""  # why the constraint gave none

    @property
    def sampled(self) -> int:
        """How many of the last rows choose a token."""
        return 1 + self.guessed if self.next_token is None else 0


@attrs.frozen(eq=False)
class Reading:
    """What a prompt pass may read: a sequence's tokens from `position` on, but for the last."""

    slot: int
    position: int
    tokens: NDArray[np.int32]
    pages: list[int]
    replay: int
    sampling: ctypes.Structure
    marks: dict[int, list[int]] = attrs.Factory(dict)  # the store's blocks for the state at some positions


class Move(NamedTuple):
    """Copies between a slot and the page pool on one side, and the store's blocks on the other."""

    is_save: bool
    slot: int
    state: list[int]  # the blocks, if the state is copied
    pages: list[Any]  # pairs of place and block
    resumed: Reading | None = None  # the sequence that a load is for, with its tokens before `position`


class Proposal(NamedTuple):
    tokens: list[int]
    awaited: int = 0  # as in Run, for one more token


class Outcome(NamedTuple):
    run: Run
    choices: list[Any]  # window.h's Choice for each scored row, then for each token in `chosen`
    chosen: list[int]  # the drafts that were right, and one token more

    @property
    def kept(self) -> int:
        """The rows that stand."""
        return len(self.run.tokens) - self.run.sampled + len(self.chosen)

    @property
    def is_finite(self) -> bool:
        """Whether the logits of every row that stands were finite. Otherwise the chosen tokens mean nothing."""
        return not any(math.isnan(choice.logprob) for choice in self.choices)


def outcome(run: Run, choices: list[Any]) -> Outcome:
    """Keeps a run's drafts for as long as each is the token that the row before it chose."""
    chosen = []
    for choice in choices[run.scored :]:
        chosen.append(choice.token)
        if len(chosen) > run.guessed or choice.token != run.tokens[len(chosen) - 1 - run.guessed]:
            break
    return Outcome(run, choices[: run.scored + len(chosen)], chosen)


def following(outcomes: list[Outcome], ends: list[int], end_tokens: Container[int]) -> list[Run] | None:
    """The next window of the same decoding sequences, which may now reach `ends`. None if one of them is done."""
    runs = []
    for (run, _, chosen), end in zip(outcomes, ends, strict=True):
        position = run.position + len(chosen)
        if position >= end or run.failure or any(token in end_tokens for token in chosen):
            return None
        runs.append(
            Run(run.slot, position, chosen[-1:], run.pages, end, len(chosen), run.sampling, constraint=run.constraint)
        )
    return runs


def ahead_of(runs: list[Run], ends: list[int]) -> list[Run] | None:
    """As `following`, while these runs of one row are still in flight. If one then ends its reply, a row is wasted."""
    if any(run.position + 1 >= end or run.scored or run.constraint for run, end in zip(runs, ends, strict=True)):
        return None
    return [
        Run(run.slot, run.position + 1, [0], run.pages, ends[i], 1, run.sampling, awaited=i + 1)
        for i, run in enumerate(runs)
    ]
