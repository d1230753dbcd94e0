"""Tests token masks on the device, through the actors."""

import numpy as np
import pytest
import trio

import strata
from support import tiny_models
from support.engines import always_drafting, open_engine

CONSTRAINED_PROMPT = [1, 2]
FREE_PROMPT = [2, 2]
FORBIDDEN = 99  # The constraint never allows this token, and the bias favours it above all.
REPLY_TOKENS = 14
SEEDED = {
    "seed": 3,
    "temperature": 1,
    "top_k": 0,
    "top_p": 1,
    "max_tokens": REPLY_TOKENS,
    "logit_bias": {41: 50, FORBIDDEN: 60},
}
MASK_BITS = 288  # the vocabulary, rounded up to whole words


def allowed_at(position):
    """Returns the tokens that the constraint allows at a position of the reply."""
    cycle = ([41, 7], [260, 261], [33])
    return cycle[position % len(cycle)]


def obeys_the_cycle(reply):
    return all(token in allowed_at(position) for position, token in enumerate(reply))


def mask_of(tokens):
    is_allowed = np.isin(np.arange(MASK_BITS), tokens)
    return np.packbits(is_allowed, bitorder="little").view(np.uint32)


def ids(reply):
    return [token.id for token in reply.tokens]


class Cycle:
    """A constraint that allows only the tokens of `allowed_at`. It fails when the reply has `fails_at` tokens."""

    def __init__(self, fails_at=None):
        self.fails_at = fails_at
        self.refused_drafts = 0

    def masks(self, reply, drafts):
        """Returns the mask of the next token, and one more for each draft up to the first that is not allowed."""
        if len(reply) == self.fails_at:
            raise strata.RequestError("The grammar is too complex.")
        assert obeys_the_cycle(reply)
        masks = [mask_of(allowed_at(len(reply)))]
        for position, draft in enumerate(drafts, start=len(reply)):
            if draft not in allowed_at(position):
                self.refused_drafts += 1
                break
            masks.append(mask_of(allowed_at(position + 1)))
        return masks


def open_constrained(model, constraint, **options):
    """Opens an engine in which `constraint` binds the requests with CONSTRAINED_PROMPT, and no others."""

    def constrain(prepared, own_constraint, tokenizer):
        return constraint if list(prepared.tokens) == CONSTRAINED_PROMPT else None

    return open_engine(model, constrain=constrain, new_depth_tuner=always_drafting(3), **options)


async def test_a_mask_beats_any_bias_with_drafts_or_without(tmp_path, device):
    tiny_models.write_draft(tmp_path / "mtp-m.gguf")
    (path,) = tiny_models.write(tmp_path / "m.gguf", "qwen4exp")
    cycle = Cycle()
    async with open_constrained(path, cycle, device=device, spec=0) as engine:
        plain = ids(await engine.complete(CONSTRAINED_PROMPT, **SEEDED))
    assert len(plain) == REPLY_TOKENS
    assert obeys_the_cycle(plain)

    def one_in_five_is_forbidden(tokens, count):
        spoilt = [FORBIDDEN if position % 5 == 0 else token for position, token in enumerate(plain)]
        replied = len(tokens) - len(CONSTRAINED_PROMPT)
        return spoilt[replied : replied + 3]

    async with open_constrained(path, cycle, device=device, spec_min_p=0, drafter=one_in_five_is_forbidden) as engine:
        drafted = await engine.complete(CONSTRAINED_PROMPT, **SEEDED)
    assert ids(drafted) == plain
    assert drafted.finish.drafts_accepted > 5
    assert cycle.refused_drafts > 0


async def test_a_constraint_binds_and_fails_only_its_own_request(models):
    cycle = Cycle(fails_at=5)

    async def fails():
        with pytest.raises(strata.RequestError, match="too complex"):
            await engine.complete(CONSTRAINED_PROMPT, **SEEDED)

    async with (
        open_constrained(models["qwen4exp"], cycle, device="cpu", spec=0) as engine,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(fails)
        free = await engine.complete(FREE_PROMPT, **SEEDED)
    assert ids(free) == [FORBIDDEN] * REPLY_TOKENS
