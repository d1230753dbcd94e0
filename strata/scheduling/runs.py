"""The work that the scheduler orders, as immutable values: runs for decode windows, and jobs for prefill passes.

The verifier makes the outcomes, the proposals and the runs of renewed windows. All of these are made between two
windows, while the GPU may be waiting, so the small ones are named tuples, which are quick.
"""

import math
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import attrs
import numpy as np
from numpy.typing import NDArray

from strata.errors import StrataError
from strata.kernels import abi
from strata.scheduling.pictures import ShownPicture
from strata.scheduling.prompt import TokenIds

# Token t is allowed if bit t % 32 of word t // 32 is set. None allows every token.
Mask = NDArray[np.uint32] | None

AWAITED_TOKEN = 0  # stands in a run's tokens for one that the window before is still choosing


class Run(NamedTuple):
    """One sequence's rows in a decode window, one for each of `tokens`.

    The rows end in one of two ways. While a prompt is being read, `next_token` follows them and nothing is sampled.
    Otherwise the last token that is no draft, and each draft after it, samples a token.
    """

    slot: int
    position: int  # of the first row
    tokens: tuple[int, ...]
    pages: tuple[int, ...]  # the sequence's KV pages, in order
    end: int  # No row or draft may reach this position.
    replay: int  # the rows that the sequence's last window kept, which now enter its recurrent state
    sampling: abi.Sampling
    scored: int = 0  # Of the rows whose next token is known, this many at the end report its log-probability.
    next_token: int | None = None
    guessed: int = 0  # how many of the last tokens are drafts
    drafts: int = 0  # how many drafts the draft layer is to propose for the next window
    awaited: int | None = None  # If set, the last token is this choice of the window before, which is still running.
    request_id: int = 0
    is_constrained: bool = False  # whether the sampler has to make masks for this run
    masks: tuple[Mask, ...] = ()  # for each row that samples
    failure: StrataError | None = None  # If set, the run's result is void, and its request ends with this error.
    pictures: tuple[ShownPicture, ...] = ()  # all of the sequence's, unless the run lies beyond them

    @property
    def sampled(self) -> int:
        """Returns how many of the last rows sample a token."""
        return 1 + self.guessed if self.next_token is None else 0

    @property
    def first_draft(self) -> int:
        """Returns the index in `tokens` at which the drafts begin."""
        return len(self.tokens) - self.guessed

    def with_masks(self, masks: Sequence[Mask]) -> "Run":
        """Returns this run under these masks. They end at the first forbidden draft, and so do the drafts."""
        guessed = min(self.guessed, len(masks) - 1)
        return self._replace(tokens=self.tokens[: self.first_draft + guessed], guessed=guessed, masks=tuple(masks))


class Proposal(NamedTuple):
    """The drafts for a sequence's next window."""

    tokens: tuple[int, ...] = ()
    awaited: int | None = None  # If set, one more draft follows, which is this choice of the window in flight.

    @property
    def all_tokens(self) -> tuple[int, ...]:
        return self.tokens if self.awaited is None else (*self.tokens, AWAITED_TOKEN)


class Outcome(NamedTuple):
    """What a window made of one run."""

    run: Run
    choices: tuple[abi.Choice, ...]  # one for each scored row, and then for each token of `chosen`
    chosen: tuple[int, ...]  # the drafts that were right, and one token more

    @classmethod
    def of(cls, run: Run, choices: Sequence[abi.Choice]) -> "Outcome":
        """Accepts a run's drafts for as long as each is the token that the row before it sampled."""
        drafts = run.tokens[run.first_draft :]
        chosen: list[int] = []
        for index, choice in enumerate(choices[run.scored :]):
            chosen.append(choice.token)
            if index == len(drafts) or choice.token != drafts[index]:
                break
        return cls(run, tuple(choices[: run.scored + len(chosen)]), tuple(chosen))

    @property
    def kept(self) -> int:
        """Returns how many of the run's rows stand. The others belong to rejected drafts."""
        return len(self.run.tokens) - self.run.sampled + len(self.chosen)

    @property
    def is_finite(self) -> bool:
        """Returns whether the logits of every row that stands were finite. If not, the chosen tokens mean nothing."""
        return not any(math.isnan(choice.logprob) for choice in self.choices)


class Allowance(NamedTuple):
    """How far a decoding sequence may go in the next window without asking the scheduler, and its pages up to there."""

    end: int
    pages: tuple[int, ...]


def _continued(run: Run, allowance: Allowance, token: int, kept: int, awaited: int | None = None) -> Run:
    """Returns the run of one row that follows a decoding run, of which `kept` rows stand."""
    return Run(
        slot=run.slot,
        position=run.position + kept,
        tokens=(token,),
        pages=allowance.pages,
        end=allowance.end,
        replay=kept,
        sampling=run.sampling,
        awaited=awaited,
        request_id=run.request_id,
        is_constrained=run.is_constrained,
    )


def runs_after(
    outcomes: Sequence[Outcome], allowances: Sequence[Allowance], end_tokens: Container[int]
) -> list[Run] | None:
    """Returns the next window of the same decoding sequences, or None if one of them is done."""
    runs = []
    for outcome, allowance in zip(outcomes, allowances, strict=True):
        kept = len(outcome.chosen)
        has_ended = outcome.run.failure or any(token in end_tokens for token in outcome.chosen)
        if has_ended or outcome.run.position + kept >= allowance.end:
            return None
        runs.append(_continued(outcome.run, allowance, outcome.chosen[-1], kept))
    return runs


def runs_ahead_of(in_flight: Sequence[Run], allowances: Sequence[Allowance]) -> list[Run] | None:
    """Returns the next window while these runs of one row each are still in flight, or None if that cannot be done.

    Each new run takes its token on the GPU. If that token ends a reply, the row is wasted.
    """
    runs = []
    for choice, (run, allowance) in enumerate(zip(in_flight, allowances, strict=True)):
        if run.scored or run.is_constrained or run.failure or run.position + 1 >= allowance.end:
            return None
        runs.append(_continued(run, allowance, AWAITED_TOKEN, kept=1, awaited=choice))
    return runs


@attrs.frozen(eq=False)
class SlotContents:
    """What a sequence slot has to be told about a sequence that does not enter it through a window at position 0."""

    slot: int
    tokens: TokenIds
    pages: tuple[int, ...]
    sampling: abi.Sampling
    pictures: tuple[ShownPicture, ...] = ()


@attrs.frozen(eq=False)
class PrefillJob:
    """The tokens that one prefill pass may read: those from `position` on, but for the last.

    The last token is there because the draft layer looks one token ahead. The pass takes as many as VRAM has room for.
    """

    request_id: int
    sequence: SlotContents
    position: int
    replay: int  # as in Run
    # By position, the prefix cache's frames for the state there. The pass is cut even where there was no room for any.
    checkpoint_frames: Mapping[int, tuple[int, ...]]
    interrupts: bool = False  # whether the pass under way is to pause for this one, and to go on afterwards
    # The positions at which every layer's state is needed: the last token's, and those of all checkpoints before it.
    tail_ends: tuple[int, ...] = ()

    @property
    def unread(self) -> int:
        return len(self.sequence.tokens) - 1 - self.position
