"""Makes the constraint of a request: the object that says which tokens its reply may go on with."""

import functools
from collections.abc import Callable

import trio
from llguidance import LLMatcher, LLTokenizer

from strata.actors.messages import Constraint
from strata.text.constraint import ReplyConstraint, compile_grammar, index_vocabulary
from strata.text.preparer import Prepared
from strata.text.tokenizer import Tokenizer

# Gets a request, its own constraint and the model's tokenizer, and returns the constraint to use instead.
ConstraintHook = Callable[[Prepared, Constraint | None, Tokenizer], Constraint | None]


class ConstraintMaker:
    """Compiles the grammars of one model's requests. The engine owns it, and uses it on the engine's loop only."""

    def __init__(self, tokenizer: Tokenizer, hook: ConstraintHook | None) -> None:
        self._tokenizer = tokenizer
        self._hook = hook
        self._cached_index = functools.cache(functools.partial(index_vocabulary, tokenizer))
        self._indexing = trio.CapacityLimiter(1)  # so that requests which come together index only once

    async def index(self) -> LLTokenizer:
        """Returns the vocabulary as grammars need it. The first call is slow for a large one."""
        return await trio.to_thread.run_sync(self._cached_index, abandon_on_cancel=True, limiter=self._indexing)

    async def make(self, prepared: Prepared) -> Constraint | None:
        """Returns the request's constraint, if it needs one. Raises RequestError for a grammar that is unusable."""
        constraint: Constraint | None = None
        if prepared.reply_format.is_constrained:
            matcher = await self._compile(prepared.grammar) if prepared.grammar else None
            constraint = ReplyConstraint(self._tokenizer, prepared.reply_format, matcher, prepared.reasoning_budget)
        if self._hook:
            return self._hook(prepared, constraint, self._tokenizer)
        return constraint

    async def _compile(self, grammar: str) -> LLMatcher:
        """Compiles a grammar in a thread. The worker has done so before, within its time limit."""
        return await trio.to_thread.run_sync(compile_grammar, await self.index(), grammar, abandon_on_cancel=True)
