"""Chooses each window's drafts: from the model's draft layer or by prompt lookup, and as many as pay.

A draft is kept only if it is the token that the model itself samples, so drafts change the speed and never the reply.
"""

import itertools
import logging
import operator
from collections.abc import Callable, Sequence

import attrs

from strata.errors import EngineError
from strata.program.program import Limits
from strata.scheduling.depth_tuner import DepthTuner, Source
from strata.scheduling.prompt import TokenIds
from strata.scheduling.prompt_lookup import MATCH_LENGTHS, PromptLookup
from strata.scheduling.runs import Outcome, Proposal, Run

log = logging.getLogger(__name__)

# Takes a sequence's tokens so far and the number of drafts that the engine has, and returns the drafts to use instead.
Drafter = Callable[[Sequence[int], int], Sequence[int]]

# While the draft layer does not pay, it makes a single draft every so many windows, to see whether that has changed.
_PROBE_EVERY = 32
_PROBE_EVERY_AT_FIRST = 4
_FIRST_TRIALS = 8


@attrs.define
class _SlotDrafts:
    """What drafting knows of the sequence in one slot."""

    lookup: PromptLookup
    source: Source = Source.NONE
    proposal: Proposal = attrs.Factory(Proposal)
    failure: EngineError | None = None  # of the user's drafter


class Drafting:
    """Follows the tokens of each running sequence, and proposes what comes next. The verifier owns it.

    For each window, call `add_drafts` before it starts, `retune` while it runs, then `observe`, `propose` and `time`.
    """

    def __init__(
        self, limits: Limits, vocabulary: int, tuner: DepthTuner, drafter: Drafter | None, *, has_draft_layer: bool
    ) -> None:
        self.tuner = tuner
        self._limits = limits
        self._vocabulary = vocabulary
        self._drafter = drafter
        self._has_draft_layer = has_draft_layer
        self._slots: dict[int, _SlotDrafts] = {}
        self._depths = dict.fromkeys(Source, 0)  # how many of each source's drafts a run carries
        self._draft_steps = 0  # how many the draft layer makes

    def begin(self, slot: int) -> None:
        """Notes that another sequence has this slot now."""
        self._slots[slot] = _SlotDrafts(PromptLookup(self._limits.context))

    def catch_up(self, slot: int, tokens: TokenIds) -> None:
        """Takes a sequence's tokens from its start, when a pass or the prefix cache has added some without a window."""
        lookup = self._slots[slot].lookup
        lookup.extend_by_many(tokens[len(lookup.tokens) :])

    def reply_before_drafts(self, run: Run) -> tuple[int, ...]:
        """Returns a sequence's reply so far, up to this run's last token that is no draft."""
        start = run.sampling.reply_start
        earlier = self._slots[run.slot].lookup.tokens[start : run.position]
        return (*earlier, *run.tokens[max(start - run.position, 0) : run.first_draft])

    def add_drafts(self, runs: Sequence[Run]) -> list[Run]:
        """Returns the runs with the proposals that pay, and with how many drafts the draft layer is to make."""
        spare_rows = self._limits.rows - sum(len(run.tokens) for run in runs)
        drafted = []
        for index, run in enumerate(runs):
            if run.position == 0:
                self.begin(run.slot)
            fair_share = spare_rows // (len(runs) - index)
            drafted.append(self._with_drafts(run, fair_share))
            spare_rows -= drafted[-1].guessed
        return drafted

    def _with_drafts(self, run: Run, spare_rows: int) -> Run:
        slot = self._slots[run.slot]
        positions_left = run.end - run.position - len(run.tokens)
        guesses = slot.proposal.all_tokens[: min(self._depths[slot.source], positions_left, spare_rows)]
        carries_awaited_draft = len(guesses) > len(slot.proposal.tokens)
        return run._replace(
            tokens=run.tokens + guesses,
            guessed=len(guesses),
            drafts=min(self._draft_steps, positions_left - len(guesses)) if run.sampled else 0,
            awaited=slot.proposal.awaited if carries_awaited_draft else run.awaited,
            failure=slot.failure,
        )

    def retune(self, sequences: int) -> None:
        """Chooses the depths for the next window. This is the slow part, so it is done while a window runs."""
        tuner = self.tuner
        room = self._limits.rows // sequences - 1
        layer_depth = tuner.depth(Source.DRAFT_LAYER, sequences, room) if self._has_draft_layer else 0
        self._depths[Source.DRAFT_LAYER] = layer_depth
        for source in (Source.NONE, *MATCH_LENGTHS):
            self._depths[source] = tuner.depth(source, sequences, room, draft_steps=layer_depth)
        self._draft_steps = 1 if not layer_depth and self._is_probe_due() else layer_depth

    def _is_probe_due(self) -> bool:
        if not self._has_draft_layer or not self.tuner.most:
            return False
        every = _PROBE_EVERY_AT_FIRST if self.tuner.trials(Source.DRAFT_LAYER) < _FIRST_TRIALS else _PROBE_EVERY
        return self.tuner.windows % every == every - 1

    def is_idle(self, runs: Sequence[Run]) -> bool:
        """Returns whether this window and the next are unlikely to carry drafts, so that the next need not wait."""
        if self._depths[Source.DRAFT_LAYER] or any(run.guessed for run in runs):
            return False
        slots = (self._slots[run.slot] for run in runs)
        return not any(slot.proposal.tokens and self._depths[slot.source] for slot in slots)

    def observe(self, outcomes: Sequence[Outcome]) -> None:
        """Takes a window's tokens, and scores the proposals. One that was not carried still shows its first token."""
        for outcome in outcomes:
            run = outcome.run
            slot = self._slots[run.slot]
            known = len(slot.lookup.tokens) - run.position
            slot.lookup.extend((*run.tokens[known : run.first_draft], *outcome.chosen))
            drafts = run.tokens[run.first_draft :] or slot.proposal.tokens[:1]
            self.tuner.score(slot.source, drafts, outcome.chosen)

    def propose(self, runs: Sequence[Run], by_draft_layer: Sequence[Proposal]) -> None:
        """Chooses the next drafts of the runs that were observed, from whichever source has been right more often."""
        for run, from_layer in zip(runs, by_draft_layer, strict=True):
            if not run.sampled:
                continue
            slot = self._slots[run.slot]
            source, found = slot.lookup.find(self._limits.drafts)
            is_lookup_better = found and self.tuner.chance(source) > self.tuner.chance(Source.DRAFT_LAYER)
            if from_layer.tokens and not is_lookup_better:
                slot.source = Source.DRAFT_LAYER
                slot.proposal = from_layer
            else:
                slot.source = source
                slot.proposal = Proposal(found)
            if self._drafter and not slot.failure:
                self._ask_drafter(self._drafter, slot)

    def _ask_drafter(self, drafter: Drafter, slot: _SlotDrafts) -> None:
        """Lets the user's drafter replace a proposal. Whatever it does wrong fails only this sequence's request."""
        try:
            returned = drafter(list(slot.lookup.tokens), len(slot.proposal.all_tokens))
            drafts = [operator.index(token) for token in itertools.islice(returned, self._limits.drafts)]
        except Exception as error:
            log.exception("the drafter failed")
            slot.failure = EngineError(f"The request failed: the drafter raised, or returned no token ids: {error!r}.")
            drafts = []
        slot.proposal = Proposal(tuple(token for token in drafts if 0 <= token < self._vocabulary))

    def time(self, runs: Sequence[Run], seconds: float) -> None:
        """Takes a window's time. One that read any prompt says nothing about drafts."""
        if all(run.first_draft == 1 for run in runs):
            rows = sum(len(run.tokens) for run in runs)
            self.tuner.time(len(runs), rows, max(run.drafts for run in runs), seconds)
