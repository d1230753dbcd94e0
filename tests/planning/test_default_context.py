"""The default context is the longest that leaves room for whole prefill passes and for the draft layer."""

import pytest

from strata.kernels.sizes import GIB
from strata.planning import published
from strata.planning.card import ANY_CARD
from strata.planning.fitting import Fitter
from strata.planning.memory import vram_bytes
from strata.settings.fields import Settings
from support import tiny_models
from support.devices import plan
from support.engines import open_engine

FLASH_NEXT = published.header("IQ3_XXS", published.IQ3_XXS)


def fits(card=ANY_CARD, ram_gib=64, **settings):
    """Returns the real model's fitter, its fit with 32,768 tokens, and its default fit."""
    fitter = Fitter(FLASH_NEXT, Settings(**settings), (card,) if card else (), ram_gib * GIB)
    shortest = fitter.fit(32768, draft=None)
    return fitter, shortest, fitter.with_longest_context(shortest, 262144, draft=None)


def room_for_a_pass(fit):
    return fit.plan.arena_bytes - fit.program.sequences_bytes


@pytest.mark.parametrize("vram, context", [(24, 262144), (16, 262144), (7, 32768)])
def test_a_large_card_gets_the_whole_context_and_a_small_one_the_shortest(vram, context):
    _, shortest, default = fits(vram=vram)
    assert default.program.limits.context == context
    assert default.plan.expert_cache.slots > 0.97 * shortest.plan.expert_cache.slots, "unused KV holds experts"


def test_a_card_in_between_gets_the_longest_that_leaves_room_for_a_whole_pass():
    fitter, _, default = fits(vram=10)
    context = default.program.limits.context
    assert 32768 < context < 262144
    assert room_for_a_pass(default) >= default.full_pass_bytes[0]
    longer = fitter.fit(context + 16384, draft=None)
    assert room_for_a_pass(longer) < longer.full_pass_bytes[0]


def test_kv_in_ram_does_not_push_experts_to_the_drive():
    _, shortest, default = fits(vram=12, ram_gib=45, kv_resident=8192, conversation_cache_mib=0)
    assert not shortest.plan.has_little_ram
    assert not default.plan.has_little_ram
    assert 32768 < default.program.limits.context < 262144


@pytest.mark.parametrize("ram_gib, context", [(32, 32768), (96, 262144)])
def test_without_a_gpu_it_goes_by_the_ram_that_the_weights_leave(ram_gib, context):
    _, _, default = fits(card=None, ram_gib=ram_gib)
    assert default.program.limits.context == context


def test_the_draft_layer_keeps_its_slots(tmp_path):
    tiny_models.write_draft(tmp_path / "mtp-m.gguf")
    (path,) = tiny_models.write(tmp_path / "m.gguf", "qwen4exp", metadata={"qwen4exp.context_length": 262144})
    roomy = plan(path, "emulator", prefill="0", max_context=65536)
    without_experts_bytes = vram_bytes(roomy.program, roomy.plan) - room_for_a_pass(roomy)
    one_draft_slot_bytes = roomy.plan.expert_cache.classes[-1].slot_bytes
    settings = {"prefill": "0", "vram": (without_experts_bytes + one_draft_slot_bytes) / GIB}
    default = plan(path, "emulator", **settings)
    shortest = plan(path, "emulator", max_context=32768, **settings)
    assert default.program.limits.context == 49152, "65,536 tokens would fit, but leave the draft layer one slot"
    assert len(default.plan.expert_cache.classes[-1].offsets) == len(shortest.plan.expert_cache.classes[-1].offsets) > 0


@pytest.mark.parametrize("trained, context", [(1000, 1000), (100_000, 100_000), (1 << 20, 262144)])
async def test_an_engine_starts_with_it(tmp_path, trained, context):
    (path,) = tiny_models.write(tmp_path / "m.gguf", "granitemoe", metadata={"granitemoe.context_length": trained})
    async with open_engine(path) as engine:
        assert engine.max_context == context
