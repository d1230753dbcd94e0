"""Learns how many drafts pay, from how often each source is right and from what rows and draft steps cost."""

import enum
from collections.abc import Sequence
from typing import NamedTuple


class Source(enum.Enum):
    """Where drafts come from. Each source has its own record, since a longer match is right more often."""

    NONE = enum.auto()
    DRAFT_LAYER = enum.auto()
    SHORT_MATCH = enum.auto()
    MATCH = enum.auto()
    LONG_MATCH = enum.auto()


_RECORD_DECAY = 0.99  # for each draft

# Until they are timed, a further row and a draft step cost these shares of a plain window.
_FIRST_ROW_COST = 0.2
_FIRST_STEP_COST = 0.07

_LARGEST_ERROR = 0.3  # A window that is further off than this has met a stall, which says little.
_COST_MEMORY = 12  # A cost is the mean of about this many samples.
_UNIT_GAIN = 0.3  # how quickly the unit of time follows a window that is like the one before it
_UNIT_GAIN_AFTER_CHANGE = 0.1

_TRY_WINDOWS = 2  # A try of another depth takes one window to make the drafts, and one to carry them.
_CHECK_EVERY = 8  # windows between tries of fewer drafts, until some lesser depths have enough samples
_ENOUGH_SAMPLES = 6
_EXPLORE_EVERY = 48  # windows between tries of the second best depth, if that seems nearly as good
_NEARLY_AS_GOOD = 0.85


class _Record(NamedTuple):
    """Decayed counts of a source's drafts."""

    right: float = 0
    tried: float = 0


class _Cost(NamedTuple):
    """A time, relative to the tuner's unit, and the number of samples behind it."""

    relative: float
    samples: int = 0


class _WindowShape(NamedTuple):
    sequences: int
    rows: int
    draft_steps: int


class DepthTuner:
    """Chooses the number of drafts that gives the most tokens a second. The verifier's Drafting owns it.

    The speed drifts with the expert cache and the context. So costs are kept relative to a unit of time that follows
    every window, and they are learned only where a window differs from the one before it.
    """

    def __init__(self, most: int) -> None:
        self.most = most  # drafts of one sequence in a window
        self.windows = 0
        self._records: dict[Source, _Record] = {}
        self._row_costs: dict[tuple[int, int], _Cost] = {}  # by the window's sequences and rows
        self._step_cost = _Cost(_FIRST_STEP_COST)
        self._unit_s = 0.0
        self._last_shape = _WindowShape(sequences=0, rows=0, draft_steps=0)

    def chance(self, source: Source) -> float:
        """Returns the probability that a source's draft is right, if the drafts before it were."""
        record = self._records.get(source, _Record())
        return (record.right + 1) / (record.tried + 2)

    def trials(self, source: Source) -> float:
        return self._records.get(source, _Record()).tried

    def score(self, source: Source, drafts: Sequence[int], chosen: Sequence[int]) -> None:
        """Compares drafts with the tokens that the model chose, up to the first that differs."""
        right, tried = self._records.get(source, _Record())
        for draft, token in zip(drafts, chosen, strict=False):
            right *= _RECORD_DECAY
            tried = _RECORD_DECAY * tried + 1
            if draft != token:
                break
            right += 1
        self._records[source] = _Record(right, tried)

    def _row_cost(self, sequences: int, rows: int) -> _Cost:
        """A cost that was never timed is extrapolated from the timed ones with fewer rows."""
        if known := self._row_costs.get((sequences, rows)):
            return known
        timed = sorted(timed_rows for of, timed_rows in self._row_costs if of == sequences and timed_rows < rows)
        if len(timed) < 2:
            return _Cost(1 + _FIRST_ROW_COST * (rows - 1))
        first = self._row_costs[sequences, timed[0]].relative
        last = self._row_costs[sequences, timed[-1]].relative
        slope = max(last - first, 0) / (timed[-1] - timed[0])
        return _Cost(last + slope * (rows - timed[-1]))

    def time(self, sequences: int, rows: int, draft_steps: int, seconds: float) -> None:
        """Takes the time of a window that only decoded."""
        shape = _WindowShape(sequences, rows, draft_steps)
        last = self._last_shape
        self._last_shape = shape
        self.windows += 1
        row_cost = self._row_cost(sequences, rows)
        expected = row_cost.relative + self._step_cost.relative * draft_steps
        if sequences != last.sequences:
            self._unit_s = seconds / expected
            return

        error = seconds / self._unit_s / expected - 1
        error = min(max(error, -_LARGEST_ERROR), _LARGEST_ERROR)
        if rows != last.rows:
            relative = row_cost.relative * (1 + error / min(row_cost.samples + 2, _COST_MEMORY))
            self._row_costs[sequences, rows] = _Cost(relative, row_cost.samples + 1)
        elif draft_steps != last.draft_steps:
            error_per_step = expected * error / (draft_steps - last.draft_steps)
            relative = self._step_cost.relative + error_per_step / min(self._step_cost.samples + 2, _COST_MEMORY)
            self._step_cost = _Cost(relative, self._step_cost.samples + 1)
        self._unit_s *= 1 + error * (_UNIT_GAIN if shape == last else _UNIT_GAIN_AFTER_CHANGE)

    def depth(self, source: Source, sequences: int, room: int, draft_steps: int | None = None) -> int:
        """Returns how many of a source's drafts each sequence should carry. Now and then it tries another number.

        The window has `room` for so many drafts of each. It has `draft_steps` in any case, or else one for each draft.
        """
        chance = self.chance(source)
        rates = []
        samples = []
        expected_tokens = 0.0
        for depth in range(min(self.most, room) + 1):
            expected_tokens += chance**depth
            row_cost = self._row_cost(sequences, sequences * (1 + depth))
            steps = depth if draft_steps is None else draft_steps
            rates.append(expected_tokens / (row_cost.relative + self._step_cost.relative * steps))
            samples.append(row_cost.samples)
        best, *others = sorted(range(len(rates)), key=lambda depth: -rates[depth])

        lesser = sorted({0, best // 2, best - 1})
        is_unproven = best > 0 and min(samples[depth] for depth in (*lesser, best)) < _ENOUGH_SAMPLES
        if is_unproven and self.windows % _CHECK_EVERY < _TRY_WINDOWS:
            return min(lesser, key=lambda depth: samples[depth])
        has_rival = others and rates[others[0]] > _NEARLY_AS_GOOD * rates[best]
        if has_rival and self.windows % _EXPLORE_EVERY < _TRY_WINDOWS:
            return others[0]
        return best
