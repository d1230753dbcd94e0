"""Chooses each window's drafts: from the model's draft layer or by prompt lookup, and as many as pay.

A draft is kept only if it is the token that the model itself draws, so drafts change the speed and never the reply.
"""

from collections.abc import Callable, Sequence

import attrs

from strata.batching import Outcome, Run
from strata.program import Limits

# Takes a sequence's tokens so far and the engine's own proposal, and returns the drafts to use instead.
Drafter = Callable[[Sequence[int], list[int]], Sequence[int]]

_LAYER, _NONE = "draft layer", "none"
_MATCHES = {24: "long match", 8: "match", 3: "short match"}  # by the tokens that agree; each has its own record
_PROBE_EVERY = (4, 32)  # windows between single drafts while the draft layer does not pay: at first, and then
_FORGET_AFTER = 512  # windows after which a kind of window is timed again: the cache and the context drift
_SAMPLES = 3  # before a time is believed
_ROW_COST, _STEP_COST = 0.12, 0.05  # until it is timed, a row's and a draft step's share of a plain window


class DepthTuner:
    """Learns how often each source is right and how long each kind of window takes."""

    def __init__(self, most: int) -> None:
        self._most, self.windows = most, 0
        self._record: dict[str, tuple[float, float]] = {}  # decayed counts of right drafts, and of all
        self._timed: dict[tuple[int, int], tuple[float, int, int]] = {}  # by rows and steps: seconds, samples, and when

    def chance(self, source: str) -> float:
        """That a draft is right if those before it were."""
        right, tried = self._record.get(source, (0, 0))
        return (right + 1) / (tried + 2)

    def trials(self, source: str) -> float:
        return self._record.get(source, (0, 0))[1]

    def score(self, source: str, proposal: Sequence[int], chosen: Sequence[int]) -> None:
        """A proposal that the window did not carry still shows whether its first token was right."""
        right, tried = self._record.get(source, (0, 0))
        for draft, token in zip(proposal, chosen, strict=False):
            right, tried = 0.99 * right + (draft == token), 0.99 * tried + 1
            if draft != token:
                break
        self._record[source] = right, tried

    def _fresh(self, rows: int, steps: int) -> tuple[float, int]:
        seconds, samples, when = self._timed.get((rows, steps), (0, 0, 0))
        return (seconds, samples) if self.windows - when < _FORGET_AFTER else (0, 0)

    def time(self, rows: int, steps: int, seconds: float) -> None:
        before, samples = self._fresh(rows, steps)
        self.windows += 1
        self._timed[rows, steps] = before + (seconds - before) / min(samples + 1, 10), samples + 1, self.windows

    def _seconds(self, rows: int, steps: int) -> float | None:
        seconds, samples = self._fresh(rows, steps)
        return seconds if samples >= _SAMPLES else None

    def depth(self, source: str, sequences: int, steps: int | None = None) -> int:
        """The drafts that give the most tokens a second. The window has `steps` draft steps, or one for each draft."""
        plain, chance = self._seconds(sequences, 0), self.chance(source)
        if plain is None:
            return 0

        def rate(depth: int) -> float:
            own_steps = depth if steps is None else steps
            guess = plain * (1 + _ROW_COST * depth + _STEP_COST * own_steps)
            return sum(chance**n for n in range(depth + 1)) / (
                self._seconds(sequences * (1 + depth), own_steps) or guess
            )

        return max(range(self._most + 1), key=rate)


@attrs.define
class _Sequence:
    tokens: list[int] = attrs.Factory(list)
    follows: dict[int, int] = attrs.Factory(dict)  # the position after a trigram's latest occurrence, by its hash
    match: int | None = None  # the same for the trigram at the end, before that
    source: str = _NONE
    proposal: Sequence[int] = ()

    def extend(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            self.tokens.append(token)
            trigram = hash(tuple(self.tokens[-3:]))
            self.match, self.follows[trigram] = self.follows.get(trigram), len(self.tokens)

    def lookup(self, count: int) -> tuple[str, list[int]]:
        tokens, at = self.tokens, self.match
        if at is None:
            return _NONE, []
        source = next((name for n, name in _MATCHES.items() if tokens[max(at - n, 0) : at] == tokens[-n:]), _NONE)
        return source, [tokens[at + i % (len(tokens) - at)] for i in range(count)]


class Drafting:
    def __init__(self, limits: Limits, has_layer: bool, vocabulary: int, drafter: Drafter | None) -> None:
        self._limits, self._has_layer, self._vocabulary, self._drafter = limits, has_layer, vocabulary, drafter
        self.tuner = DepthTuner(limits.drafts)
        self._sequences: dict[int, _Sequence] = {}  # by slot
        self._depths: dict[str, int] = {}
        self._steps = 0

    def add_drafts(self, runs: list[Run]) -> list[Run]:
        """Adds the proposals that pay to the decoding runs, and says how many the draft layer is to make next."""
        drafted, spare = [], self._limits.rows - sum(len(run.tokens) for run in runs)
        for i, run in enumerate(runs):
            if run.position == 0:
                self._sequences[run.slot] = _Sequence()
            sequence, room = self._sequences[run.slot], run.end - run.position - len(run.tokens)
            guesses = sequence.proposal[: min(self._depths.get(sequence.source, 0), room, spare // (len(runs) - i))]
            spare -= len(guesses)
            drafted.append(
                run.with_drafts(guesses, min(self._steps, room - len(guesses)) if run.next_token is None else 0)
            )
        return drafted

    def is_idle(self, runs: list[Run]) -> bool:
        """Whether neither this window nor the next is likely to carry drafts, so that the next need not wait for it."""
        sequences = (self._sequences[run.slot] for run in runs)
        pays = self._depths[_LAYER] or any(
            sequence.proposal and self._depths[sequence.source] for sequence in sequences
        )
        return not pays and not any(run.guessed for run in runs)

    def observe(self, outcomes: list[Outcome], seconds: float) -> None:
        """Takes a window's results, and makes the next proposals."""
        for outcome in outcomes:
            run, sequence = outcome.run, self._sequences[outcome.run.slot]
            sequence.extend(
                [*run.tokens[len(sequence.tokens) - run.position : len(run.tokens) - run.guessed], *outcome.chosen]
            )
            if not outcome.chosen:
                continue
            self.tuner.score(sequence.source, sequence.proposal, outcome.chosen)
            source, proposal = sequence.lookup(self._limits.drafts)
            if outcome.proposal and (not proposal or self.tuner.chance(_LAYER) >= self.tuner.chance(source)):
                source, proposal = _LAYER, outcome.proposal
            if self._drafter:
                proposal = [
                    token for token in self._drafter(sequence.tokens, proposal) if 0 <= token < self._vocabulary
                ]
            sequence.source, sequence.proposal = source, proposal
        runs = [outcome.run for outcome in outcomes]
        if all(len(run.tokens) == 1 + run.guessed for run in runs):
            self.tuner.time(sum(len(run.tokens) for run in runs), max(run.drafts for run in runs), seconds)

    def retune(self, sequences: int) -> None:
        """The slow part, for while a window runs."""
        steps = self.tuner.depth(_LAYER, sequences) if self._has_layer else 0
        self._depths = {source: self.tuner.depth(source, sequences, steps) for source in (_NONE, *_MATCHES.values())}
        self._depths[_LAYER] = steps
        every = _PROBE_EVERY[self.tuner.trials(_LAYER) >= 8]
        self._steps = steps or int(self._has_layer and self.tuner.windows % every == every - 1)
