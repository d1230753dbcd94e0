"""The choice of cards and of their layers, and what the commands say of it."""

import json

import attrs
import numpy as np
import pytest

from strata.api.cli.catalog import show
from strata.api.cli.main import main
from strata.api.embedded.start import Hooks
from strata.benchmarks.flash_next import metadata
from strata.errors import SetupError
from strata.files.shards import open_model
from strata.kernels.devices.base import Vendor
from strata.kernels.sizes import GIB
from strata.kernels.steps import Kind
from strata.planning import flash_next, memory, published
from strata.planning.card import ANY_CARD, Gpus
from strata.planning.fitting import Fitter
from strata.planning.passes import PassPlanner, Room, plan_micro_batches
from strata.planning.split import possible_first_layers
from strata.settings.fields import Settings
from support.devices import plan
from support.emulator import CARD, EmulatedDevice
from support.emulator.machine import Machine
from support.expected import DEEPSEEK
from support.tiny_models import write_sparse

FLASH_NEXT = published.header("IQ3_XXS", published.IQ3_XXS)
CONTEXT = 65536


def card(number, gib, gb_per_s):
    return attrs.evolve(ANY_CARD, number=number, free_bytes=gib * GIB, vram_bytes_per_s=gb_per_s * 1e9)


def fitter_for(*cards, **settings):
    return Fitter(FLASH_NEXT, Settings(**settings), cards, ram_bytes=64 * GIB)


@pytest.fixture(scope="module")
def planner():
    return fitter_for(ANY_CARD).split_planner(CONTEXT, draft=None)


def test_a_larger_or_faster_card_gets_more_layers(planner):
    (even,) = planner.choose([card(0, 16, 900), card(1, 16, 900)])
    (larger_first,) = planner.choose([card(0, 24, 900), card(1, 12, 900)])
    (faster_last,) = planner.choose([card(0, 16, 300), card(1, 16, 900)])
    assert faster_last < even < larger_first
    assert 24 <= even < 30, "the last card also has the head"
    assert len(planner.choose([card(number, 8, 400) for number in range(4)])) == 3


def test_a_card_is_advised_only_if_it_helps(planner):
    slow = card(1, 16, 288)
    assert "GPU 1 (a card) is unused" in planner.advice(card(0, 8, 960), [slow])
    assert planner.advice(card(0, 96, 1800), [slow]) is None
    assert planner.advice(card(0, 8, 960), [card(1, 1, 288)]) is None

    def verdict(*cards):
        return planner.verdict(cards, planner.choose(cards))

    assert verdict(card(0, 8, 960), slow) is None
    assert "GPU 0 (a card) alone" in verdict(card(0, 96, 1800), slow)


def test_two_halves_keep_their_caps_and_cut_a_prompt_as_the_whole_does():
    whole = fitter_for(ANY_CARD, vram=24).fit(CONTEXT, draft=None)
    halves = fitter_for(ANY_CARD, ANY_CARD, vram="12,12").fit(CONTEXT, draft=None)
    for stage, stage_plan in zip(halves.program.stages, halves.plan.stages, strict=True):
        assert 11.99 * GIB < memory.stage_vram_bytes(stage, stage_plan) <= 12 * GIB
    dense_bytes = sum(memory.bytes_of(stage, Kind.WEIGHTS) for stage in halves.program.stages)
    assert dense_bytes == memory.bytes_of(whole.program, Kind.WEIGHTS)
    assert halves.plan.expert_cache.slots > 0.95 * whole.plan.expert_cache.slots
    table = np.zeros(whole.program.shape.all_experts, np.uint32)

    def micro_batches(fit, unread, rows):
        """Returns the chunks of each micro-batch of a whole prompt."""
        parts = zip(fit.program.stages, fit.prefills, fit.plan.stages, strict=True)
        rooms = [Room(PassPlanner(stage, prefill, rows), own.arena_bytes) for stage, prefill, own in parts]
        batches = []
        while left := unread - sum(map(sum, batches)):
            batches += [batch.chunks for batch in plan_micro_batches(rooms, left, table, CONTEXT)[-1]]
        return batches

    for rows in (2048, 10000, 32768):
        for unread in (4095, 16000, 32767, 60001):
            assert sum(micro_batches(halves, unread, rows), ()) == sum(micro_batches(whole, unread, rows), ())
    assert list(map(len, micro_batches(whole, 32767, 32768))) == [4]
    assert list(map(len, micro_batches(halves, 32767, 32768))) == [2, 2]
    assert list(map(len, micro_batches(halves, 16000, 32768))) == [1, 1]


@pytest.mark.slow
def test_strata_models_plans_for_two_cards_without_any(capsys):
    shares = []
    for vram in (24, "24,12"):
        show(
            Settings(device="cpu", vram=vram, ram=64, max_context=CONTEXT), Gpus(EmulatedDevice), [published.RANKED[0]]
        )
        printed = capsys.readouterr().out
        shares += [int(word[:-1]) for word in printed.split() if word.endswith("%")]
    assert "on 2 GPUs within --vram 24,12" in printed
    assert "24.0+12.0" in printed
    assert shares[1] > shares[0] + 15


@pytest.fixture
def check(models, capsys):
    """Runs `strata check` on a machine with two cards, and returns its status and all that it said."""

    def run(*arguments, cards=(CARD, CARD)):
        machine = Machine(cards)
        hooks = Hooks(open_gpu=machine, list_cards=machine.list_cards)
        status = main(["check", "-m", str(models["qwen4exp"]), "--max-context=256", *arguments], hooks)
        assert not machine.open_devices
        return status, "".join(capsys.readouterr())

    return run


def test_check_shows_each_card(check):
    status, said = check("--gpu", "1,GPU-000", "--vram", "2,1", "--layer-split", "2")
    assert status == 0
    assert "cards: layers 0 to 1 on GPU 1, layer 2 on GPU 0" in said
    assert "the split only slows things down" in said, "one card holds all of this model"
    assert "VRAM of GPU 1, with layers 0 to 1" in said
    assert "VRAM of GPU 0, with layer 2" in said
    assert "On 2 GPUs, --vram 2,1 would be used" in check("--device", "cpu", "--vram", "2,1")[1]


def test_the_spellings_of_the_cpp_strata_work(check, tmp_path):
    config = tmp_path / "strata.json"
    config.write_text(json.dumps({"gpu": [0, 1], "layer_split": 1}))
    assert "cards: layer 0 on GPU 0, layers 1 to 2 on GPU 1" in check("--config", str(config))[1]
    assert "on GPU 1, layer" in check("--gpus", "1,0", "--layer-split", "auto")[1]
    assert "--layer-split has no effect" in check("--layer-split", "1")[1]


def test_the_variable_alone_starts_no_split(check, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    status, said = check()
    assert status == 0
    assert "on the emulator\n" in said
    assert "CUDA_VISIBLE_DEVICES may hide others" in check("--gpu", "2")[1]


@pytest.mark.parametrize(
    "arguments, says",
    [
        ("--gpu 0,5", "--gpu names 5, which is not one of the cards: GPU 0 (the emulator), GPU 1"),
        ("--gpu 0;1", "--gpu must be up to 8 numbers or UUIDs"),
        ("--vram 2,1", "--gpu must name 2 cards"),
        ("--gpu 0,1 --vram 2,0", "--vram must be a number of GiB above 0, or one for each card"),
        ("--gpu 0,1 --vram 2,0.1", "of VRAM on GPU 1, for layer 2, before any expert, but --vram is 0.1"),
        ("--gpu 0,1 --layer-split 3", "1 of 1, 2, in rising order"),
        ("--gpu 0,1,1 --layer-split 2,1", "2 of 1, 2, in rising order"),
        ("--gpu 0,0,1,1", "at most 3 cards"),
    ],
)
def test_bad_choices_are_refused(check, arguments, says):
    status, said = check(*arguments.split())
    assert status != 0
    assert says in said


def test_deepseek_is_split_only_where_no_layer_reads_an_earlier_ones_kv():
    files = open_model(DEEPSEEK)
    sources = files.metadata["deepseek41.attention.kv_source_layers"]
    program = plan(DEEPSEEK, max_context=256).program
    assert possible_first_layers(program) == sorted({*range(1, sources[0]), *sources})
    with pytest.raises(SetupError, match="--layer-split is"):
        plan(DEEPSEEK, Machine(), max_context=256, gpu="0,1", layer_split=str(sources[-1] + 1))


def test_two_vendors_are_refused(check):
    assert "two vendors" in check("--gpu", "0,1", cards=[CARD, attrs.evolve(CARD, vendor=Vendor.AMD)])[1]


@pytest.mark.slow
def test_a_start_names_an_unused_card_that_would_help(tmp_path):
    entries = list(flash_next.Tensors(published.IQ3_XXS).model())
    path = write_sparse(tmp_path / "m.gguf", metadata(48, 512, [7] * 16), entries)
    machine = Machine([card(0, 8, 900), card(1, 8, 900)])
    (remark,) = plan(path, machine, max_context=4096).reasons.cards
    assert remark.endswith("Try --gpu 0,1")
    assert plan(path, machine, max_context=4096, gpu="0").reasons.cards == ()


def test_two_stages_on_one_card_divide_its_free_vram(models):
    stages = plan(models["qwen4exp"], Machine(), max_context=256, gpu="1,1", vram="3,1").stages
    assert [stage.card.free_bytes for stage in stages] == [6 * GIB, 2 * GIB]
