"""Token masks on the device, through the actors."""

import numpy as np
import pytest
import trio

import strata
from support import tiny_models
from support.engines import always_drafting, open_engine

SEEDED = {"seed": 3, "temperature": 1, "top_k": 0, "top_p": 1, "max_tokens": 14, "logit_bias": {41: 50, 99: 60}}


class Cycle:
    """Allows only `allowed(n)` as token n of the reply, and breaks at `fails_at`."""

    def __init__(self, fails_at=None):
        self.fails_at, self.refused = fails_at, 0

    @staticmethod
    def allowed(n):
        return [[41, 7], [260, 261], [33]][n % 3]

    def masks(self, reply, drafts):
        if len(reply) == self.fails_at:
            raise strata.RequestError("The grammar is too complex.")
        assert all(token in self.allowed(n) for n, token in enumerate(reply))
        masks = []
        for n, draft in enumerate([*drafts, None], len(reply)):
            masks.append(np.packbits(np.isin(np.arange(288), self.allowed(n)), bitorder="little").view(np.uint32))
            if draft not in self.allowed(n):
                self.refused += draft is not None
                break
        return masks


def open_constrained(model, constraint, **options):
    """Opens an engine in which `constraint` binds the requests whose prompt begins with the token 1."""

    def constrain(prepared, own_constraint, tokenizer):
        return constraint if prepared.tokens[0] == 1 else None

    return open_engine(model, constrain=constrain, new_depth_tuner=always_drafting(3), **options)


async def test_a_mask_beats_any_bias_with_drafts_or_without(tmp_path, device):
    tiny_models.write_draft(tmp_path / "mtp-m.gguf")
    (path,) = tiny_models.write(tmp_path / "m.gguf", "qwen4exp")
    cycle = Cycle()
    async with open_constrained(path, cycle, device=device, spec=0) as engine:
        plain = [token.id for token in (await engine.complete([1, 2], **SEEDED)).tokens]
    assert len(plain) == 14 and all(token in Cycle.allowed(n) for n, token in enumerate(plain))

    def one_in_five_is_forbidden(tokens, count):
        return [99 if n % 5 == 0 else token for n, token in enumerate(plain)][len(tokens) - 2 :][:3]

    async with open_constrained(path, cycle, device=device, spec_min_p=0, drafter=one_in_five_is_forbidden) as engine:
        drafted = await engine.complete([1, 2], **SEEDED)
    assert [token.id for token in drafted.tokens] == plain and drafted.finish.drafts_accepted > 5 and cycle.refused


async def test_a_constraint_binds_and_fails_only_its_own_request(models):
    cycle = Cycle(fails_at=5)

    async def fails():
        with pytest.raises(strata.RequestError, match="too complex"):
            await engine.complete([1, 2], **SEEDED)

    async with (
        open_constrained(models["qwen4exp"], cycle, device="cpu", spec=0) as engine,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(fails)
        assert [token.id for token in (await engine.complete([2, 2], **SEEDED)).tokens] == [99] * 14
