"""A sequence: one request's tokens, and how far the model has come through them."""

import enum
from collections.abc import Sequence as Series

import attrs
import numpy as np

from strata.kernels import abi
from strata.scheduling.kv_pages import Page
from strata.scheduling.pictures import Rows, ShownPicture
from strata.scheduling.prefix_cache import Conversation
from strata.scheduling.prompt import Prompt
from strata.scheduling.runs import Outcome, SlotContents
from strata.text.pictures import Picture

CHECKPOINT_INTERVAL = 16384  # the most tokens between two checkpoints
# In a model with tails, only a pass that has a checkpoint needs the upper layers' experts. So there are fewer of those.
CHECKPOINT_INTERVAL_WITH_TAILS = 65536

# Nothing shorter is stored or resumed. So a short prompt's reply cannot depend on how a pass rounded another's rows.
LEAST_STORED_TOKENS = abi.PAGE_TOKENS


class Fate(enum.Enum):
    """What is to become of a sequence that has a slot."""

    RUNS = enum.auto()
    ENDS = enum.auto()
    IS_PREEMPTED = enum.auto()  # It gives up its slot and pages, and waits again.


@attrs.define(eq=False)
class Sequence:
    """The scheduler's record of one request. The other actors see only the runs and jobs that are made from it."""

    request_id: int  # These grow in order of arrival.
    _prompt: Prompt
    sampling: abi.Sampling
    end: int = attrs.field(kw_only=True)  # the most tokens that the model will read: all but the longest reply's last
    scored: int = attrs.field(kw_only=True)  # The tokens before this one have been scored, or need no score.
    is_constrained: bool = attrs.field(kw_only=True, default=False)
    is_stored: bool = attrs.field(kw_only=True, default=True)  # whether the prefix cache may keep it
    awaits_disk: bool = attrs.field(kw_only=True, default=False)  # until the conversation folder has been searched
    pictures: tuple[ShownPicture, ...] = attrs.field(kw_only=True, default=())  # in order

    tokens: list[int] = attrs.field(init=False)  # the prompt, and then the reply so far
    read: int = attrs.field(init=False, default=0)  # the tokens that the model has seen
    replay: int = attrs.field(init=False, default=0)  # those of them that the last window read
    pages: tuple[int, ...] = attrs.field(init=False, default=())  # the places of its KV pages
    shared_pages: list[Page] = attrs.field(init=False, factory=list)  # the first ones, which the prefix cache knows
    conversation: Conversation = attrs.field(init=False)
    checkpoints_due: list[int] = attrs.field(init=False, factory=list)  # positions, in ascending order
    fate: Fate = attrs.field(init=False, default=Fate.RUNS)
    is_sound: bool = attrs.field(init=False, default=True)  # whether its slot has the state after `read` tokens
    # Whether its passes have so far skipped the upper layers. It can then be saved only where a checkpoint is due.
    lacks_tail: bool = attrs.field(init=False, default=False)
    parted_at: int | None = attrs.field(init=False, default=None)  # where it first differs from a stored conversation
    awaited_transfers: frozenset[int] = attrs.field(init=False, default=frozenset())  # It stands still for these.
    overtaken_by: int = attrs.field(init=False, default=0)  # the rows of younger sequences' passes that it waited for

    def __attrs_post_init__(self) -> None:
        self.tokens = self._prompt.ids.tolist()
        self.conversation = Conversation(length=len(self.tokens), settled=len(self.tokens))

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.read

    def prefix(self, length: int) -> Prompt:
        """Returns the first of `tokens` as a Prompt."""
        if len(self._prompt) < length:
            self._prompt = self._prompt.extended(self.tokens[len(self._prompt) :])
        return self._prompt.prefix(length)

    def contents(self, slot: int, length: int) -> SlotContents:
        """Returns what a slot has to be told of this sequence, with the first of its tokens."""
        return SlotContents(slot, self.prefix(length).ids, self.pages, self.sampling, self.pictures)

    @property
    def has_unread_picture(self) -> bool:
        return bool(self.pictures) and self.read < self.pictures[-1].picture.end

    @property
    def missing_pictures(self) -> list[Picture]:
        """Returns the pictures that are still to be read, and have no rows yet."""
        if not self.has_unread_picture:
            return []
        return [picture for picture, rows in self.pictures if rows is None and self.read < picture.end]

    def take_rows(self, digest: bytes, rows: Rows) -> None:
        """Gives the tower's rows to each of the pictures that has this digest."""
        self.pictures = tuple(
            shown._replace(rows=rows) if shown.picture.digest == digest else shown for shown in self.pictures
        )

    def plan_checkpoints(self, turn_starts: Series[int], interval: int = CHECKPOINT_INTERVAL) -> None:
        """Chooses the positions that later prompts are likely to go on from. The tokens `turn_starts` open turns.

        Those are the system prompt's end, the last message's start, the reply's header or else the prompt's end, and
        every `interval` tokens.
        """
        turns = np.flatnonzero(np.isin(self._prompt.ids, turn_starts)).tolist()
        last = len(self.tokens) - 1
        ends_with_header = turns and turns[-1] >= last - abi.PAGE_TOKENS
        if not ends_with_header:
            turns.append(last)
        self.conversation.settled = turns[-1]
        if self.is_stored:
            positions = {*turns[1:2], *turns[-2:], *range(interval, self.end, interval)}
            self.checkpoints_due = sorted(position for position in positions if position >= LEAST_STORED_TOKENS)

    def skip_checkpoints_up_to(self, position: int) -> None:
        self.checkpoints_due = [due for due in self.checkpoints_due if due > position]

    def commit(self, outcome: Outcome) -> None:
        """Takes a window's result. The kept rows reach the recurrent state when the sequence's next window starts."""
        self.read = outcome.run.position + outcome.kept
        self.replay = outcome.kept
        self.scored = max(self.scored, self.read + 1)
        self.tokens += outcome.chosen
