"""Decides which tokens a reply may go on with: any while it reasons, up to a budget, and then those of a grammar."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from strata.errors import RequestError
from strata.kernels.sizes import ceil_div
from strata.text.lark import first_line
from strata.text.reply_parser import ReplyFormat
from strata.text.tokenizer import Tokenizer

Mask = NDArray[np.uint32]  # One bit for each token of the vocabulary, which is set if the token is allowed.
_BITS_PER_WORD = 32


class _Vocabulary:
    """A tokenizer in the form that llguidance's `TokenizerWrapper` asks for."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = min(tokenizer.end_tokens, default=0)
        self.bos_token_id = None
        self.tokens = [tokenizer.token_bytes(token) for token in range(tokenizer.size)]
        self.special_token_ids = [token for token in range(tokenizer.size) if tokenizer.is_special(token)]

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenizer.encode_plain(text.decode(errors="replace"))


def index_vocabulary(tokenizer: Tokenizer) -> LLTokenizer:
    """Builds llguidance's index of the vocabulary. That is slow for a large one, and all grammars can share it."""
    return LLTokenizer(TokenizerWrapper(_Vocabulary(tokenizer)), eos_token=sorted(tokenizer.end_tokens) or None)


def compile_grammar(index: LLTokenizer, grammar: str) -> LLMatcher:
    """Returns a matcher at the grammar's start. This releases the GIL, and llguidance's own limits bound its work."""
    matcher = LLMatcher(index, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    _raise_if_failed(matcher)
    return matcher


def _raise_if_failed(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise RequestError(f"Strata cannot enforce this schema: {first_line(matcher.get_error())}")


def mask_of(tokens: Sequence[int], vocabulary: int) -> Mask:
    """Returns the mask that allows only these tokens of a vocabulary of this size."""
    mask = np.zeros(ceil_div(vocabulary, _BITS_PER_WORD), np.uint32)
    for token in tokens:
        word, bit = divmod(token, _BITS_PER_WORD)
        mask[word] |= 1 << bit
    return mask


def _allows(mask: Mask | None, token: int) -> bool:
    word, bit = divmod(token, _BITS_PER_WORD)
    return mask is None or bool(int(mask[word]) & (1 << bit))


class _Phase(NamedTuple):
    """Where a reply stands with its reasoning."""

    reasoning_tokens: int | None = None  # The count so far, or None outside the reasoning.
    may_open_reasoning: bool = False


class ReplyConstraint:
    """The grammar and the reasoning budget of one request, which implement `Constraint` in scheduling/runs.py.

    It owns `matcher`, and advances it only by the reply's own tokens. Drafts are tried on a copy.
    """

    def __init__(self, tokenizer: Tokenizer, form: ReplyFormat, matcher: LLMatcher | None, budget: int | None) -> None:
        self._vocabulary = tokenizer.size
        self._matcher = matcher
        self._budget = budget
        self._start_token = tokenizer.special.get(form.dialect.reasoning_start)
        self._end_token = tokenizer.special.get(form.dialect.reasoning_end)
        self._closing_tokens = tokenizer.encode(form.dialect.reasoning_closer)
        # A reply that owes the grammar an answer may not end its turn in the reasoning.
        self._reasoning_mask = ~mask_of(list(tokenizer.end_tokens), tokenizer.size) if matcher else None
        self._phase = _Phase(reasoning_tokens=0 if form.starts_reasoning else None, may_open_reasoning=form.may_reason)
        self._consumed_count = 0

    def masks(self, reply: Sequence[int], drafts: Sequence[int]) -> list[Mask | None]:
        """Returns the mask that follows `reply`, and the mask that follows each draft for as long as those are allowed.

        None allows every token. From call to call, `reply` may only grow.
        """
        for token in reply[self._consumed_count :]:
            self._phase = self._advance(self._phase, self._matcher, token)
        self._consumed_count = len(reply)

        phase = self._phase
        matcher = self._matcher
        masks = [self._mask(phase, matcher)]
        for token in drafts:
            if not _allows(masks[-1], token):
                break
            if matcher and matcher is self._matcher:
                matcher = matcher.deep_copy()
            phase = self._advance(phase, matcher, token)
            masks.append(self._mask(phase, matcher))
        return masks

    def _advance(self, phase: _Phase, matcher: LLMatcher | None, token: int) -> _Phase:
        """Returns the phase after a token. If the token belongs to the answer, the matcher consumes it."""
        if phase.reasoning_tokens is not None:
            return _Phase() if token == self._end_token else _Phase(reasoning_tokens=phase.reasoning_tokens + 1)
        if phase.may_open_reasoning and token == self._start_token:
            return _Phase(reasoning_tokens=0)
        if matcher and not matcher.is_stopped():
            matcher.consume_token(token)
        return _Phase()

    def _mask(self, phase: _Phase, matcher: LLMatcher | None) -> Mask | None:
        if phase.reasoning_tokens is not None:
            if self._budget is None or phase.reasoning_tokens < self._budget:
                return self._reasoning_mask
            return mask_of([self._closing_tokens[phase.reasoning_tokens - self._budget]], self._vocabulary)
        if not matcher:
            return None
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint32)
        _raise_if_failed(matcher)
        if phase.may_open_reasoning and self._start_token is not None:
            opening = mask_of([self._start_token], self._vocabulary)
            return mask[: len(opening)] | opening  # llguidance's mask can be a word longer.
        return mask
