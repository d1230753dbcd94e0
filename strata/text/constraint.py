"""Which tokens a reply may go on with: any while it reasons, up to a budget, and then those of a grammar."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from strata.errors import RequestError
from strata.text.markup import THINK, THINK_END
from strata.text.reply_parser import ReplyFormat
from strata.text.tokenizer import Tokenizer

Mask = NDArray[np.uint32]


class _Vocabulary:
    """What llguidance asks of a tokenizer."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, ids = tokenizer, range(tokenizer.size)
        self.eos_token_id, self.bos_token_id = min(tokenizer.end_tokens, default=0), None
        self.tokens = list(map(tokenizer.token_bytes, ids))
        self.special_token_ids = list(filter(tokenizer.is_special, ids))

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenizer.encode_plain(text.decode(errors="replace"))


def index_vocabulary(tokenizer: Tokenizer) -> LLTokenizer:
    """Slow for a large vocabulary, and needed only once."""
    return LLTokenizer(TokenizerWrapper(_Vocabulary(tokenizer)), eos_token=sorted(tokenizer.end_tokens) or None)


def compile_grammar(index: LLTokenizer, grammar: str) -> LLMatcher:
    """Releases the GIL. llguidance's own limits bound this, and each mask."""
    return _sound(LLMatcher(index, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False)))


def _sound(matcher: LLMatcher) -> LLMatcher:
    if matcher.is_error():
        raise RequestError(f"Strata cannot enforce this schema: {matcher.get_error().splitlines()[0][:300]}")
    return matcher


def mask_of(tokens: Sequence[int], vocabulary: int) -> Mask:
    mask = np.zeros(-(-vocabulary // 32), np.uint32)
    for token in tokens:
        mask[token // 32] |= 1 << token % 32
    return mask


class _Place(NamedTuple):
    thought: int | None  # tokens of reasoning so far, or None outside it
    may_reason: bool


class ReplyConstraint:
    """batching.py's Constraint."""

    def __init__(self, tokenizer: Tokenizer, form: ReplyFormat, matcher: LLMatcher | None, budget: int | None) -> None:
        self._size, self._matcher, self._budget = tokenizer.size, matcher, budget
        self._open, self._close = tokenizer.special.get(THINK), tokenizer.special.get(THINK_END)
        self._closing = tokenizer.encode(f"\n{THINK_END}")
        # The turn may not end in the reasoning if it owes an answer.
        self._while_reasoning = ~mask_of(list(tokenizer.end_tokens), self._size) if matcher else None
        self._place, self._taken = _Place(0 if form.starts_reasoning else None, form.may_reason), 0

    def masks(self, reply: Sequence[int], drafts: Sequence[int]) -> list[Mask | None]:
        for token in reply[self._taken :]:
            self._place = self._after(self._place, token, self._matcher)
        self._taken, place, matcher = len(reply), self._place, self._matcher
        masks = [self._mask(place, matcher)]
        for n, token in enumerate(drafts):
            if (mask := masks[-1]) is not None and not int(mask[token // 32]) >> token % 32 & 1:
                break
            matcher = matcher.deep_copy() if matcher and n == 0 else matcher
            place = self._after(place, token, matcher)
            masks.append(self._mask(place, matcher))
        return masks

    def _after(self, place: _Place, token: int, matcher: LLMatcher | None) -> _Place:
        if place.thought is not None:
            return _Place(None if token == self._close else place.thought + 1, False)
        if place.may_reason and token == self._open:
            return _Place(0, False)
        if matcher and not matcher.is_stopped():
            matcher.consume_token(token)
        return _Place(None, False)

    def _mask(self, place: _Place, matcher: LLMatcher | None) -> Mask | None:
        if place.thought is not None:
            if self._budget is None or place.thought < self._budget:
                return self._while_reasoning
            return mask_of([self._closing[place.thought - self._budget]], self._size)
        if not matcher:
            return None
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint32)
        _sound(matcher)
        if place.may_reason and self._open is not None:
            return mask[: -(-self._size // 32)] | mask_of([self._open], self._size)
        return mask
