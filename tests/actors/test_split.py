"""A model that is split over cards: it matches its fixture, and on equal cards it gives the same bits as on one."""

import collections

import attrs
import numpy as np
import pytest
import trio
from test_prompts import check
from test_wddm import slow_drive as slow_drive

import strata
from strata.actors.prefill import StagePrefiller
from strata.api.cli.main import main
from strata.api.embedded.start import Hooks
from strata.kernels import abi
from strata.kernels.devices.base import DeviceError
from strata.planning import passes
from strata.program import prefill
from strata.runtime.backend import Backend
from strata.scheduling import batch
from support import conversations, tiny_models, vision
from support.devices import available, gpus_of, opener_of
from support.direct import errors, open_direct
from support.emulator import CARD
from support.emulator.machine import CardOfMachine, Machine
from support.engines import always_drafting, open_engine
from support.expected import DATA, DEEPSEEK, SEEDED, SIXTEEN_BIT, each_architecture

NEWER_CARD = attrs.evolve(CARD, name="a newer one", architecture=90, shared_bytes=99 << 10, has_dependent_launch=True)
TOKENS = np.load(DATA / "qwen4exp.npz")["tokens"].tolist()
SCORED = {**SEEDED, "logprobs": 3}
SMALL = {"max_context": 256, "kv": "fp16", "spec": 0, "expert_cache": 20}


def cards(cuda, count=2, seed=0, **options):
    """Returns the settings for so many equal cards: emulated ones, or the real one several times."""
    if cuda == "gpu":
        return {"device": "gpu", "gpu": [0] * count}
    return {"device": Machine([CARD] * count, seed, **options), "gpu": list(range(count))}


def direct_settings(settings):
    return settings | {"gpu": ",".join(map(str, settings["gpu"]))}


@pytest.fixture
def short_passes(monkeypatch):
    """Has passes read even the shortest prompts, in micro-batches, and hand the residual over in several pieces."""
    monkeypatch.setattr(batch, "_MOST_WINDOWED_TOKENS", 1)
    monkeypatch.setattr(passes, "_LEAST_ROWS", 16)
    monkeypatch.setattr(prefill, "_HAND_OVER_BYTES", 8192)


@each_architecture
@pytest.mark.parametrize("generations", ["equal", "different"])
@pytest.mark.slow_on_emulator
async def test_every_architecture_matches_its_fixture(
    models, architecture, cuda, generations, last_logits, short_passes
):
    settings = cards(cuda, seed=len(architecture))
    if generations == "different":
        if cuda == "gpu":
            pytest.skip("it needs two real cards")
        settings["device"] = Machine([CARD, NEWER_CARD])
    oracle = np.load(DATA / f"{architecture}.npz")
    with open_direct(models[architecture], kv="fp16", expert_cache=12, **direct_settings(settings)) as model:
        ((logits, _),) = model.run([oracle["tokens"][:18]])
    assert np.less(errors(logits, oracle["logits"][:18]), SIXTEEN_BIT).all()

    settings |= {"kv": "fp16", "expert_cache": 12, "prefill": "20"}
    (summary,) = await check(models[architecture], oracle, SIXTEEN_BIT, last_logits, [60], **settings)
    assert summary.startswith("59 rows in 3 chunks")


@pytest.mark.parametrize(
    "count, generations", [pytest.param(2, "different", marks=pytest.mark.exhaustive), (3, "equal")]
)
@pytest.mark.slow_on_emulator
async def test_deepseek_matches_its_fixture(cuda, count, generations, last_logits, short_passes, monkeypatch):
    """Its rows carry values from card to card, and its upper layers run only a tail, which begins in an early chunk."""
    monkeypatch.setattr(passes, "MOST_CHUNK_ROWS", 16)
    oracle = np.load(DATA / "deepseek41/deepseek41.npz")
    hardware = cards(cuda, count)
    if cuda == "emulator" and generations == "different":
        hardware["device"] = Machine([NEWER_CARD, CARD])

    routed = []  # for each engine, the spans that have gone through each layer's experts
    run_experts = StagePrefiller._run_experts

    async def note_and_run_experts(stage, current, experts, staging, span, **options):
        routed[-1].add((experts.layer, span.position, span.count))
        await run_experts(stage, current, experts, staging, span, **options)

    monkeypatch.setattr(StagePrefiller, "_run_experts", note_and_run_experts)

    async def logits_on(hardware):
        """Returns those after a pass, and after some more windows."""
        routed.append(set())
        async with open_engine(DEEPSEEK, **hardware, **SMALL, prompt_cache=0) as engine:
            logits = []
            for length, more in [(60, 1), (3, 3)]:
                await engine.complete(oracle["tokens"][:length].tolist(), max_tokens=more, **SEEDED)
                logits.append(last_logits())
        return np.array(logits)

    logits = await logits_on(hardware)
    assert np.less(errors(logits[:1], oracle["logits"][59:60]), SIXTEEN_BIT).all()
    if generations == "equal":
        assert logits.tobytes() == (await logits_on(cards(cuda, 1))).tobytes()
        assert routed[0] == routed[1]


@pytest.mark.parametrize("slow_card", [0, 1])
async def test_a_card_waits_for_a_slower_one(models, slow_card, short_passes):
    """The later stage needs the earlier one's rows, and the next window's first stage needs the sampled token."""

    class Eager(CardOfMachine):
        def _advance(self, asked, other):
            asked.advance(len(asked.queue))

    class Slow(CardOfMachine):
        questions = 0

        def _advance(self, asked, other):
            self.questions += 1
            if self.questions % 5 == 0:
                asked.advance(len(asked.queue))

    replies = []
    for hardware in (cards("emulator", 1), cards("emulator", kinds={slow_card: Slow, 1 - slow_card: Eager})):
        async with open_engine(models["granitemoe"], **hardware, **SMALL | {"expert_cache": 12}) as engine:
            replies.append(await engine.complete(TOKENS[:40], max_tokens=6, **SCORED))
    assert replies[1].tokens == replies[0].tokens


@pytest.mark.parametrize("count, layer_split", [(2, "1"), (2, "2"), (3, "auto")])
@pytest.mark.slow_on_emulator
def test_windows_give_the_bits_of_one_card(models, cuda, count, layer_split):
    """Hits, fetches and the pool's experts are mixed, and each card prefetches for its own layers."""
    prefetching_card = attrs.evolve(CARD, multiprocessors=16)

    def run(count, **settings):
        settings |= direct_settings(cards(cuda, count))
        if cuda == "emulator":
            settings["device"] = Machine([prefetching_card] * count, seed=count)
        with open_direct(models["qwen4exp"], kv="fp16", expert_cache=12, pcie_frac=0.6, **settings) as model:
            results = model.run([TOKENS[:9], TOKENS[20:23]], 4, temperature=1, seed=5)
            picks = np.concatenate(model.traces)
        return [(logits.tobytes(), tokens) for logits, tokens in results], picks

    expected, expected_picks = run(1)
    results, picks = run(count, layer_split=layer_split)
    assert results == expected
    assert np.array_equal(picks["expert"], expected_picks["expert"])
    assert {abi.BY_HIT, abi.BY_FETCH, abi.BY_CPU} <= set(picks["route"][:, -1].flat)


@pytest.mark.parametrize("count", [2, pytest.param(3, marks=pytest.mark.slow)])
async def test_a_reply_with_drafts_after_micro_batches_has_the_bits_of_one_card(
    tmp_path, cuda, count, short_passes, monkeypatch
):
    path = tiny_models.write_with_draft_layer(tmp_path, "qwen4exp")
    settings = SMALL | {"spec": 4, "spec_min_p": 0, "prefill": "16", "new_depth_tuner": always_drafting(3)}
    running = set()
    most_at_once = []
    run_layer = StagePrefiller.run_layer

    async def note_and_run_layer(stage, micro_batch):
        running.add(stage)
        most_at_once.append(len(running))
        await run_layer(stage, micro_batch)
        running.remove(stage)

    monkeypatch.setattr(StagePrefiller, "run_layer", note_and_run_layer)
    replies = []
    for hardware in (cards(cuda, 1), cards(cuda, count, seed=1)):
        async with open_engine(path, **hardware, **settings) as engine:
            replies.append(await engine.complete(TOKENS[:49], max_tokens=5, **SCORED))
            drafts = (await engine.statistics()).totals.drafts
    assert replies[1].tokens == replies[0].tokens
    assert drafts > 0
    assert max(most_at_once) > 1, "the cards work at the same time"


@pytest.mark.parametrize("kv_resident", [0, pytest.param(64, marks=pytest.mark.exhaustive)])
@pytest.mark.slow_on_emulator
async def test_a_stored_conversation_resumes_under_any_split(tmp_path, models, cuda, kv_resident, short_passes):
    """The first turn leaves checkpoints inside a pass and after a window. They pass through the disk."""
    settings = SMALL | {"kv_resident": kv_resident, "prefill": "64"}
    system = conversations.turn(1, 70)
    opening = system + conversations.turn(2, 85) + conversations.HEADER

    async def converse(folder, first_hardware, second_hardware):
        async with conversations.with_folder(models["qwen4exp"], folder, **first_hardware, **settings) as engine:
            follow_up = await conversations.follow_up_to(engine, opening)
        async with conversations.with_folder(models["qwen4exp"], folder, **second_hardware, **settings) as engine:
            prompts = (follow_up, system + conversations.turn(3, 5))
            replies = [await conversations.ask(engine, prompt) for prompt in prompts]
        return [(reply.finish.cached_tokens, reply.tokens) for reply in replies]

    expected = await converse(tmp_path / "one", cards(cuda, 1), cards(cuda, 1))
    assert [cached_tokens for cached_tokens, _ in expected] == [160, 70]
    assert await converse(tmp_path / "split", cards(cuda, 3), cards(cuda, 2) | {"layer_split": 2}) == expected


@pytest.mark.slow_on_emulator
async def test_a_short_prompt_interrupts_and_a_cancelled_pass_leaves_nothing(models, cuda, short_passes):
    settings = SMALL | {"prefill": "40", "prompt_cache": 0}
    replies = []

    async def ask(engine, length):
        replies.append((length, (await engine.complete(TOKENS[:length], max_tokens=2, **SCORED)).tokens))

    async with open_engine(models["qwen4exp"], **cards(cuda, 1), **settings) as engine:
        await ask(engine, 6)
        await ask(engine, 80)
    async with open_engine(models["qwen4exp"], **cards(cuda), **settings) as engine, trio.open_nursery() as nursery:

        async def until_a_layer_has_run():
            for _ in range(3):  # The scheduler answers between two layers.
                await engine.statistics()

        async with engine.stream_completion(TOKENS[::-1]):
            await until_a_layer_has_run()
        nursery.start_soon(ask, engine, 80)
        await trio.sleep(0)
        while not any(running.tokens == 80 for running in (await engine.statistics()).scheduler.running):
            pass
        await ask(engine, 6)
    assert sorted(replies[2:]) == replies[:2]


@pytest.mark.slow_on_emulator
async def test_pictures_and_unloading(tmp_path, cuda):
    path = vision.write_seeing_model(tmp_path)
    messages = [vision.showing(vision.noise(1, 64, 64), "What is it?")]
    settings = {"max_context": 256, "spec": 0, "image_max_tokens": 64, "prompt_cache": 0}
    async with open_engine(path, **cards(cuda, 1), **settings) as engine:
        expected = await engine.chat(messages, max_tokens=2, **SCORED)
    hardware = cards(cuda)
    async with open_engine(path, **hardware, **settings) as engine:
        await engine.unload()
        assert cuda == "gpu" or not hardware["device"].open_devices
        assert (await engine.chat(messages, max_tokens=2, **SCORED)).tokens == expected.tokens


@pytest.mark.slow_on_emulator
async def test_a_window_that_times_out_on_either_card_is_run_again(models, cuda, slow_drive, monkeypatch):
    """Each card has recurrent state, which must take a window's replayed rows exactly once."""
    repeated = collections.Counter()
    start_again = Backend.start_again

    def count_and_start_again(backend, window, has_ended):
        repeated["windows"] += 1
        return start_again(backend, window, has_ended=has_ended)

    def open_with_watchdog():
        device = opener_of(cuda)()
        device.card = attrs.evolve(device.card, has_watchdog=True)
        return device

    monkeypatch.setattr(Backend, "start_again", count_and_start_again)
    settings = SMALL | {"expert_cache": 0, "pcie_frac": 0, "prompt_cache": 0}
    async with open_engine(models["qwen4exp"], cuda, **settings) as engine:
        expected = await engine.complete([1, 2, 3], max_tokens=8, **SCORED)
    hardware = cards(cuda, 3, has_watchdog=True) | ({"device": open_with_watchdog} if cuda == "gpu" else {})
    async with open_engine(models["qwen4exp"], **hardware, **settings) as engine:
        slow_drive.every = 5
        reply = await engine.complete([1, 2, 3], max_tokens=8, **SCORED)
    assert reply.tokens == expected.tokens
    assert repeated["windows"] >= 3


@pytest.mark.parametrize("failing", [0, 1])
@pytest.mark.parametrize("prompt", [[1], TOKENS[:20]], ids=["in a window", "in a pass"])
async def test_a_fault_on_either_card_ends_the_engine_with_one_error(models, failing, prompt, short_passes):
    class Failing(CardOfMachine):
        """Runs nothing once it has work, so the other card waits in vain."""

        def _advance(self, asked, other):
            if self._compute.queue:
                raise DeviceError("CUDA_ERROR_LAUNCH_FAILED")
            super()._advance(asked, other)

    available("emulator")
    machine = Machine(kinds={failing: Failing})
    with pytest.raises(strata.EngineError, match="LAUNCH_FAILED"):
        async with open_engine(models["granitemoe"], machine, gpu="0,1", **SMALL) as engine:
            with trio.fail_after(60):
                await engine.complete(prompt, max_tokens=2)
    assert not machine.open_devices


@pytest.mark.slow
async def test_the_self_test_proves_each_card_and_names_a_wrong_one(tmp_path, cuda, caplog):
    class LosingRows(CardOfMachine):
        def launch_kernel(self, launch, grid, arguments, clock=None):
            if launch.kernel.name != "copy_rows":
                super().launch_kernel(launch, grid, arguments, clock)

    path = tiny_models.write_with_draft_layer(tmp_path, "qwen4exp")
    settings = SMALL | {"self_test": True, "spec": 4, "layer_split": 1}
    caplog.set_level("INFO")
    async with open_engine(path, **cards(cuda), **settings):
        assert caplog.text.count(" passed in ") == 2
    if cuda == "emulator":
        with pytest.raises(strata.SetupError, match=r"GPU 1 \(the emulator\) failed the self-test.*copy_rows"):
            async with open_engine(path, **cards(cuda, kinds={1: LosingRows}), **settings):
                pass


@pytest.mark.slow
def test_the_report_of_the_self_test_has_each_card(cuda, capsys):
    """DeepSeek's later stage is tested on what its rows carry from the earlier one."""
    hardware = cards(cuda)
    flags = ["--gpu", direct_settings(hardware)["gpu"], "--max-context=256", "--spec=0", "--expert-cache=20"]
    gpus = gpus_of(hardware["device"])
    hooks = Hooks(open_gpu=gpus.open_default, list_cards=gpus.list_cards)
    assert main(["check", "--self-test", "-m", str(DEEPSEEK), *flags], hooks) == 0
    subjects = collections.Counter(line[:10].strip() for line in capsys.readouterr().out.splitlines())
    assert subjects["Card"] == subjects["PCIe"] == subjects["Self-test"] == 2
