"""Drafts by prompt lookup: if a sequence's last tokens have occurred before, it may go on as it did then."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from strata.scheduling.depth_tuner import Source
from strata.scheduling.prompt import TokenIds

MATCH_LENGTHS = {Source.LONG_MATCH: 24, Source.MATCH: 8, Source.SHORT_MATCH: 3}  # the tokens that agree, at least
_ENTRIES_PER_TOKEN = 4  # of the hash table, which keeps collisions rare
_PADDING = (0, 0)  # the tokens that count as coming before the first


def _trigram_hash(first: Any, second: Any, third: Any) -> Any:
    """Hashes three integers, or three arrays of them, by multiplying with large odd numbers."""
    return (first * 0x9E3779B1 + second * 0x85EBCA6B + third * 0xC2B2AE35) >> 9


class PromptLookup:
    """One sequence's tokens, with an index of its trigrams. The verifier's Drafting owns it."""

    def __init__(self, context: int) -> None:
        self.tokens: list[int] = []
        # By a trigram's hash, the position after the latest trigram with that hash, or 0 if there has been none.
        self._position_after = np.zeros(_ENTRIES_PER_TOKEN * context + 1, np.int32)
        self._match: int | None = None  # what that table had for the last trigram, before the last trigram came

    def extend(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            self.tokens.append(token)
            trigram = [*_PADDING, *self.tokens[-3:]][-3:]
            entry = _trigram_hash(*trigram) % len(self._position_after)
            self._match = int(self._position_after[entry]) or None
            self._position_after[entry] = len(self.tokens)

    def extend_by_many(self, tokens: TokenIds) -> None:
        """Does what `extend` does, but for all tokens at once, which is far quicker for a prompt."""
        two_before = [*_PADDING, *self.tokens[-2:]][-2:]
        ids = np.concatenate([two_before, tokens[:-1]], dtype=np.int64)
        entries = _trigram_hash(ids[:-2], ids[1:-1], ids[2:]) % len(self._position_after)
        self._position_after[entries] = len(self.tokens) + np.arange(1, len(tokens))
        self.tokens += tokens[:-1].tolist()
        self.extend(tokens[-1:].tolist())

    def find(self, count: int) -> tuple[Source, tuple[int, ...]]:
        """Returns how good the match is, and the tokens that followed it. Those repeat if they reach the present."""
        tokens = self.tokens
        if self._match is None:
            return Source.NONE, ()
        period = len(tokens) - self._match
        drafts = tuple(tokens[self._match + index % period] for index in range(count))
        for source, length in MATCH_LENGTHS.items():
            if tokens[max(self._match - length, 0) : self._match] == tokens[-length:]:
                return source, drafts
        return Source.NONE, drafts  # Two trigrams had the same hash.
