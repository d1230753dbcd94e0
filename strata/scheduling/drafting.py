"""Chooses each window's drafts: from the model's draft layer or by prompt lookup, and as many as pay.

A draft is kept only if it is the token that the model itself draws, so drafts change the speed and never the reply.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata.errors import RequestError
from strata.program.program import Limits
from strata.scheduling.runs import Outcome, Proposal, Reading, Run

# Takes a sequence's tokens so far and the number of drafts that the engine has, and returns the drafts to use instead.
Drafter = Callable[[Sequence[int], int], Sequence[int]]

_LAYER, _NONE = "draft layer", "none"
_MATCHES = {24: "long match", 8: "match", 3: "short match"}  # by the tokens that agree; each has its own record
_PROBE_EVERY = (4, 32)  # windows between single drafts while the draft layer does not pay: at first, and then
_EXPLORE_EVERY, _NEARLY = 48, 0.85  # windows between tries of the next best depth, if it seems nearly as good
_CHECK_EVERY, _SAMPLES = 8, 6
_ROW_COST, _STEP_COST = 0.2, 0.07  # until they are timed, a row's and a draft step's share of a plain window


class DepthTuner:
    """Learns how often each source is right, and what rows and draft steps cost.

    The speed drifts with the cache and the context. So costs are kept relative to a unit that follows every window,
    and are learned only where a window differs from the one before it.
    """

    def __init__(self, most: int) -> None:
        self.most, self.windows = most, 0
        self._record: dict[str, tuple[float, float]] = {}  # decayed counts of right drafts, and of all
        self._row_costs: dict[tuple[int, int], tuple[float, int]] = {}  # by sequences and rows: cost, and samples
        self._step_cost, self._step_samples = _STEP_COST, 0
        self._unit_s, self._last = 0.0, (0, 0, 0)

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

    def _rows(self, sequences: int, rows: int) -> tuple[float, int]:
        return self._row_costs.get((sequences, rows), (1 + _ROW_COST * (rows - 1), 0))

    def time(self, sequences: int, rows: int, steps: int, seconds: float) -> None:
        (cost, samples), (last_sequences, last_rows, last_steps) = self._rows(sequences, rows), self._last
        expected = cost + self._step_cost * steps
        self.windows, self._last = self.windows + 1, (sequences, rows, steps)
        if sequences != last_sequences:
            self._unit_s = seconds / expected
            return
        error = min(max(seconds / self._unit_s / expected - 1, -0.3), 0.3)  # a stall says little
        if rows != last_rows:
            self._row_costs[sequences, rows] = cost * (1 + error / min(samples + 2, 12)), samples + 1
        elif steps != last_steps:
            self._step_samples += 1
            self._step_cost += expected * error / (steps - last_steps) / min(self._step_samples + 1, 12)
        self._unit_s *= 1 + error * (0.3 if (rows, steps) == (last_rows, last_steps) else 0.1)

    def depth(self, source: str, sequences: int, steps: int | None = None) -> int:
        """The drafts that give the most tokens a second. The window has `steps` draft steps, or one for each draft."""
        chance = self.chance(source)
        rates = [
            sum(chance**n for n in range(depth + 1))
            / (
                self._rows(sequences, sequences * (1 + depth))[0]
                + self._step_cost * (depth if steps is None else steps)
            )
            for depth in range(self.most + 1)
        ]
        best, *others = sorted(range(len(rates)), key=lambda depth: -rates[depth])
        samples = [self._rows(sequences, sequences * (1 + depth))[1] for depth in range(best + 1)]
        # A try takes two windows: one to make the drafts, and one to carry them. Drafts that seem to pay are checked
        # against fewer until each cost is known.
        if best and min(samples) < _SAMPLES and self.windows % _CHECK_EVERY < 2:
            return min(range(best), key=samples.__getitem__)
        explores = self.windows % _EXPLORE_EVERY < 2 and others and rates[others[0]] > _NEARLY * rates[best]
        return others[0] if explores else best


def _trigram_hash(first: Any, second: Any, third: Any) -> Any:
    """Of integers, or of arrays of them."""
    return (first * 0x9E3779B1 + second * 0x85EBCA6B + third * 0xC2B2AE35) >> 9


class _Sequence:
    def __init__(self, context: int) -> None:
        self.tokens: list[int] = []
        self.match: int | None = None  # the position after an earlier trigram that hashes as the last one does
        self.source, self.proposal = _NONE, Proposal([])
        self._follows = np.zeros(4 * context + 1, np.int32)  # that of the latest with each hash, or 0

    def extend_by_many(self, tokens: NDArray[np.int32]) -> None:
        own, follows = self.tokens, self._follows
        ids = np.concatenate([[0, 0, *own[-2:]][-2:], tokens[:-1]], dtype=np.int64)
        follows[_trigram_hash(ids[:-2], ids[1:-1], ids[2:]) % len(follows)] = len(own) + np.arange(1, len(tokens))
        own += tokens[:-1].tolist()
        self.extend(tokens[-1:].tolist())

    def extend(self, tokens: Sequence[int]) -> None:
        own, follows = self.tokens, self._follows
        for token in tokens:
            own.append(token)
            at = _trigram_hash(*[0, 0, *own[-3:]][-3:]) % len(follows)
            self.match, follows[at] = int(follows[at]) or None, len(own)

    def lookup(self, count: int) -> tuple[str, list[int]]:
        tokens, at = self.tokens, self.match
        if at is None:
            return _NONE, []
        source = next((name for n, name in _MATCHES.items() if tokens[max(at - n, 0) : at] == tokens[-n:]), _NONE)
        return source, [tokens[at + i % (len(tokens) - at)] for i in range(count)]


def _masked(run: Run, earlier: list[int], guesses: list[int]) -> Run:
    assert run.constraint
    start = run.sampling.reply_start
    reply = earlier[start : run.position] + run.tokens[max(start - run.position, 0) :]
    try:
        return run._replace(masks=tuple(run.constraint.masks(reply, guesses)))
    except RequestError as error:
        return run._replace(failure=str(error))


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
                self._sequences[run.slot] = _Sequence(self._limits.context)
            sequence, room = self._sequences[run.slot], run.end - run.position - len(run.tokens)
            (tokens, awaited), depth = sequence.proposal, self._depths.get(sequence.source, 0)
            guesses = [*tokens, *[0] * bool(awaited)][: min(depth, room, spare // (len(runs) - i))]
            drafts, spare = min(self._steps, room - len(guesses)) if run.next_token is None else 0, spare - len(guesses)
            awaited = awaited if len(guesses) > len(tokens) else run.awaited
            if run.constraint and run.sampled:
                run = _masked(run, sequence.tokens, guesses)
                guesses = guesses[: max(len(run.masks) - 1, 0)]
            drafted.append(
                run._replace(tokens=run.tokens + guesses, guessed=len(guesses), drafts=drafts, awaited=awaited)
            )
        return drafted

    def is_idle(self, runs: list[Run]) -> bool:
        """Whether neither this window nor the next is likely to carry drafts, so that the next need not wait for it."""
        sequences = (self._sequences[run.slot] for run in runs)
        pays = self._depths[_LAYER] or any(
            sequence.proposal.tokens and self._depths[sequence.source] for sequence in sequences
        )
        return not pays and not any(run.guessed for run in runs)

    def passed(self, reading: Reading, rows: int, is_new: bool) -> None:
        """Takes the tokens up to that many past the reading's position."""
        if is_new:
            self._sequences[reading.slot] = _Sequence(self._limits.context)
        sequence = self._sequences[reading.slot]
        sequence.extend_by_many(reading.tokens[len(sequence.tokens) : reading.position + rows])

    def observe(self, outcomes: list[Outcome]) -> None:
        for run, _, chosen in outcomes:
            sequence, first_guess = self._sequences[run.slot], len(run.tokens) - run.guessed
            sequence.extend([*run.tokens[len(sequence.tokens) - run.position : first_guess], *chosen])
            self.tuner.score(sequence.source, run.tokens[first_guess:] or sequence.proposal.tokens[:1], chosen)

    def propose(self, runs: list[Run], by_layer: list[Proposal]) -> None:
        """Chooses the next drafts of the runs that were observed."""
        for run, own in zip(runs, by_layer, strict=True):
            if not run.sampled:
                continue
            sequence = self._sequences[run.slot]
            source, found = sequence.lookup(self._limits.drafts)
            prefers_layer = own.tokens and (not found or self.tuner.chance(_LAYER) >= self.tuner.chance(source))
            sequence.source, sequence.proposal = (_LAYER, own) if prefers_layer else (source, Proposal(found))
            if self._drafter:
                drafts = self._drafter(sequence.tokens, len(sequence.proposal.tokens) + bool(sequence.proposal.awaited))
                sequence.proposal = Proposal([token for token in drafts if 0 <= token < self._vocabulary])

    def time(self, runs: list[Run], seconds: float) -> None:
        if all(len(run.tokens) == 1 + run.guessed for run in runs):
            self.tuner.time(len(runs), sum(len(run.tokens) for run in runs), max(run.drafts for run in runs), seconds)

    def retune(self, sequences: int) -> None:
        """The slow part, for while a window runs."""
        steps = self.tuner.depth(_LAYER, sequences) if self._has_layer else 0
        self._depths = {source: self.tuner.depth(source, sequences, steps) for source in (_NONE, *_MATCHES.values())}
        self._depths[_LAYER] = steps
        every = _PROBE_EVERY[self.tuner.trials(_LAYER) >= 8]
        self._steps = steps or int(self._has_layer and self.tuner.most > 0 and self.tuner.windows % every == every - 1)
