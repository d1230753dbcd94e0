"""DeepSeek-V4.1 against llama.cpp's logits, by every way that a token can be read.

The fixture is sensitive to each part of the model. A missing clamp, a stale Engram history or an indexer that scores
only one chunk moves its logits by several times the tolerance.
"""

import shutil

import attrs
import gguf
import numpy as np
import pytest
import trio

from strata.actors import prefill
from strata.experts.costs import PoolSpeed
from strata.experts.staging import Staging
from strata.kernels import abi
from strata.kernels.sizes import GIB
from strata.planning import memory, passes
from strata.program.ops import compression
from strata.runtime.prefill import PassLauncher
from strata.scheduling import batch
from strata.scheduling.prompt_lookup import MATCH_LENGTHS, PromptLookup
from strata.scheduling.runs import Run
from support.direct import errors, open_direct
from support.engines import always_drafting, open_engine
from support.expected import DATA, DEEPSEEK, EIGHT_BIT, SIXTEEN_BIT

ORACLE = np.load(DATA / "deepseek41/deepseek41.npz")
PROMPT = ORACLE["tokens"].tolist()
GREEDY = ORACLE["greedy"].tolist()
TOKENS = PROMPT + GREEDY
LOGITS = np.concatenate([ORACLE["logits"], ORACLE["greedy_logits"]])
SETTINGS = {"max_context": 256, "spec": 0, "expert_cache": 20}
SLIDING_WINDOW = 16


def assert_agrees(logits, positions, tolerance=SIXTEEN_BIT):
    overall, worst = errors(np.array(logits), LOGITS[list(positions)])
    overall_tolerance, worst_tolerance = tolerance
    assert overall < overall_tolerance
    assert worst < worst_tolerance


def ids_of(reply):
    return [token.id for token in reply.tokens]


# Windows


@pytest.mark.slow_on_emulator
def test_windows_agree_with_llama_cpp(device):
    with open_direct(DEEPSEEK, device=device, **SETTINGS) as model:
        ((logits, greedy),) = model.run([PROMPT], len(GREEDY))
    assert_agrees(logits, range(len(TOKENS) - 1))
    assert greedy == GREEDY


def test_the_portable_library_agrees():
    with open_direct(DEEPSEEK, instruction_set="portable", **SETTINGS) as model:
        ((logits, _),) = model.run([PROMPT[:48]])
    assert_agrees(logits, range(48))


@pytest.mark.slow
def test_experts_are_clamped_wherever_they_are_and_placement_changes_no_bit(cuda):
    answers = set()
    for expert_cache, pcie_frac, route in [(None, 0.5, abi.BY_HIT), (0, 0.0, abi.BY_CPU), (0, 1.0, abi.BY_FETCH)]:
        with open_direct(
            DEEPSEEK, device=cuda, **SETTINGS | {"expert_cache": expert_cache, "pcie_frac": pcie_frac}
        ) as model:
            ((logits, _),) = model.run([PROMPT[:16]])
            assert model.routes() == {route}
        assert_agrees(logits, range(16))
        answers.add(logits.tobytes())
    assert len(answers) == 1


@pytest.mark.slow_on_emulator
def test_rejected_drafts_of_two_sequences_leave_nothing(device):
    """Each window is filled up with wrong drafts. They overwrite the rings, and complete pairs with wrong halves."""
    with open_direct(DEEPSEEK, device=device, parallel=2, **SETTINGS) as model:
        ((undisturbed, _),) = model.run([PROMPT[:44]])
        sampling = model.blueprint.sampling.for_device(0, model.blueprint.tokenizer.size, ())
        rows = model.blueprint.program.limits.rows // 2
        positions = [0, 0]
        kept_counts = [(7, 4), (8, 7), (1, 6), (6, 8), (5, 1), (8, 7), (7, 8)]
        for counts in kept_counts:
            runs = []
            for slot, (position, kept) in enumerate(zip(positions, counts, strict=True)):
                wrong = [(token + 1) % 256 for token in TOKENS[position + kept : position + rows]]
                tokens = (*TOKENS[position : position + kept], *wrong)
                pages = (2 * slot, 2 * slot + 1)
                runs.append(Run(slot, position, tokens, pages, end=128, replay=0, sampling=sampling, guessed=rows - 1))
            logits = model.window(runs).reshape(2, rows, -1)
            for slot, kept in enumerate(counts):
                read = range(positions[slot], positions[slot] + kept)
                assert_agrees(logits[slot, :kept], read)
                assert np.array_equal(logits[slot, :kept], undisturbed[read])
                positions[slot] += kept


@pytest.mark.parametrize("device", ["cpu", "gpu"], indirect=True)
async def test_parallel_clients_with_lookup_drafts_get_the_greedy_reply(device, monkeypatch):
    def one_in_three_is_wrong(lookup, count):
        positions = range(len(lookup.tokens), min(len(lookup.tokens) + count, len(TOKENS)))
        return next(iter(MATCH_LENGTHS)), tuple(TOKENS[position] if position % 3 else 7 for position in positions)

    monkeypatch.setattr(PromptLookup, "find", one_in_three_is_wrong)
    replies = {}

    async def ask(given):
        replies[given] = await engine.complete(PROMPT + GREEDY[:given], temperature=0, max_tokens=len(GREEDY) - given)

    settings = SETTINGS | {"spec": 4, "new_depth_tuner": always_drafting(4)}
    async with open_engine(DEEPSEEK, device, **settings) as engine, trio.open_nursery() as nursery:
        for given in (0, 1, 6):
            nursery.start_soon(ask, given)
    for given, reply in replies.items():
        assert ids_of(reply) == GREEDY[given:]
        assert 0 < reply.finish.drafts_accepted < reply.finish.drafts


# Passes


@pytest.mark.parametrize(
    "chunk_rows, settings, length",
    [
        (256, {}, 96),
        (256, {"prefill": "7"}, 36),
        (17, {}, 70),
        (256, {"prefill": "31", "expert_cache": 0, "prefill_cpu_share": 1}, 32),
    ],
    ids=["one pass", "passes shorter than the ring", "odd chunks", "experts on the CPU"],
)
@pytest.mark.slow_on_emulator
async def test_passes_agree_with_llama_cpp(cuda, last_logits, monkeypatch, chunk_rows, settings, length):
    monkeypatch.setattr(passes, "MOST_CHUNK_ROWS", chunk_rows)
    monkeypatch.setattr(prefill, "_FIRST_SPARE_S_PER_ROW", 0)
    rows_on_pool = []
    after_prefill = PoolSpeed.after_prefill

    def record_rows(speed, rows, expert_bytes, seconds):
        rows_on_pool.extend(rows)
        return after_prefill(speed, rows, expert_bytes, seconds)

    monkeypatch.setattr(PoolSpeed, "after_prefill", record_rows)
    async with open_engine(DEEPSEEK, cuda, prompt_cache=0, **SETTINGS | {"prefill_cpu_share": 0} | settings) as engine:
        reply = await engine.complete(PROMPT[:length], max_tokens=1)
        assert_agrees([last_logits()], [length - 1])
    assert reply.finish.prompt_passes
    assert bool(rows_on_pool) == ("prefill_cpu_share" in settings)


@pytest.mark.slow
async def test_experts_that_come_in_waves_for_each_chunk_change_no_bit(cuda, last_logits, monkeypatch):
    monkeypatch.setattr(passes, "MOST_CHUNK_ROWS", 24)
    plan = passes.PassPlanner.plan_chunks
    waves = []
    clear = Staging.clear
    monkeypatch.setattr(Staging, "clear", lambda staging: waves.append(clear(staging)))

    def with_room_for_three(planner, *arguments):
        planned = plan(planner, *arguments)
        return attrs.evolve(planned, staging=planned.staging[: 3 * engine.blueprint.program.layers[0].slot_bytes])

    logits = []
    settings = SETTINGS | {"expert_cache": 0, "prefill_cpu_share": 0, "prompt_cache": 0}
    async with open_engine(DEEPSEEK, cuda, **settings) as engine:
        for _ in range(2):
            await engine.complete(PROMPT[:48], max_tokens=1)
            logits.append(last_logits())
            monkeypatch.setattr(passes.PassPlanner, "plan_chunks", with_room_for_three)
    assert waves
    assert_agrees(logits[1:], [47])
    assert np.array_equal(*logits)


@pytest.mark.slow
@pytest.mark.exhaustive
async def test_the_room_for_the_indexers_scores_changes_no_bit_of_a_long_chunk(cuda, last_logits, monkeypatch):
    """With little room, the indexer takes the chunk in pieces, and the layer with the largest working buffers for a
    short chunk is not the one for this chunk. Both also hold for the real model.
    """
    prompt = np.random.default_rng(0).integers(256, size=398).tolist()
    logits = []
    for scores_bytes in (compression._SCORES_BYTES, 1):
        monkeypatch.setattr(compression, "_SCORES_BYTES", scores_bytes)
        async with open_engine(DEEPSEEK, cuda, prompt_cache=0, **SETTINGS | {"max_context": 3072}) as engine:
            await engine.complete(prompt, max_tokens=1)
            logits.append(last_logits())
    assert np.array_equal(*logits)


@pytest.mark.slow
async def test_with_little_ram_no_bit_changes(cuda, last_logits, monkeypatch):
    monkeypatch.setattr(memory, "SPARE_RAM_BYTES", GIB)
    logits = []
    for ram, is_little in [(1.002, True), (1.5, False)]:
        async with open_engine(DEEPSEEK, cuda, ram=ram, prompt_cache=0, **SETTINGS) as engine:
            assert engine.blueprint.plan.has_little_ram == is_little
            await engine.complete(PROMPT[:20], max_tokens=1)
            logits.append(last_logits())
    assert_agrees(logits[:1], [19])
    assert np.array_equal(*logits)


@pytest.mark.slow_on_emulator
async def test_the_upper_layers_run_only_the_prompts_tail(cuda, last_logits, monkeypatch):
    """The tail begins in the second of three passes."""
    rows_of = {}  # by the identity of a list of steps
    run = PassLauncher.run

    def count_rows(launcher, steps, span):
        rows_of[id(steps)] = rows_of.get(id(steps), 0) + span.count
        run(launcher, steps, span)

    monkeypatch.setattr(PassLauncher, "run", count_rows)
    async with open_engine(DEEPSEEK, cuda, prompt_cache=0, prefill="20", **SETTINGS) as engine:
        await engine.complete(PROMPT[:60], max_tokens=1)
        assert_agrees([last_logits()], [59])
        layers = [layer for layer in engine.blueprint.stages[0].prefill.layers if not layer.ngrams]
    reach = SLIDING_WINDOW - 1
    assert [rows_of.get(id(layer.mixing), 0) for layer in layers] == [59] * 5 + [2 * reach, reach, 0]
    assert [rows_of.get(id(layer.routing), 0) for layer in layers] == [59] * 5 + [2 * reach, reach, 0]
    assert [rows_of[id(layer.tail.storing)] for layer in layers[5:]] == [59 - 2 * reach, reach, reach]


def test_tails_that_touch_are_joined():
    assert passes.tails([100, 30, 110, 120, 200], rows=10, within=range(25, 115)) == [range(25, 30), range(90, 115)]


@pytest.fixture(scope="module")
def quantised(tmp_path_factory):
    """Is the model with its F16 matrices in Q8_0."""
    folder = shutil.copytree(DEEPSEEK.parent, tmp_path_factory.mktemp("deepseek") / "q8")
    name = "deepseek41-00002-of-00003.gguf"
    reader = gguf.GGUFReader(DEEPSEEK.with_name(name))
    writer = gguf.GGUFWriter(folder / name, "deepseek41")
    for key, field in reader.fields.items():
        if key.startswith("split."):
            writer.add_key_value(key, field.contents(), field.types[0])
    for tensor in reader.tensors:
        kind = gguf.GGMLQuantizationType.Q8_0 if tensor.tensor_type.name == "F16" else tensor.tensor_type
        data = tensor.data if kind == tensor.tensor_type else gguf.quantize(tensor.data, kind)
        writer.add_tensor(tensor.name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder / DEEPSEEK.name


@pytest.mark.slow
async def test_quantised_weights_in_a_geforces_arithmetic(quantised, device, last_logits, monkeypatch):
    monkeypatch.setattr("strata.program.prefill.multiplies_in_int8", lambda card: True)
    lengths = [33, 64]
    logits = []
    async with open_engine(quantised, device, prompt_cache=0, **SETTINGS) as engine:
        for length in lengths:
            await engine.complete(PROMPT[:length], max_tokens=1)
            logits.append(last_logits())
    assert_agrees(logits, [length - 1 for length in lengths], EIGHT_BIT)


# Stored conversations


async def leave_a_checkpoint(engine, length):
    """One lies before a prompt's last token. If the reply went on as PROMPT does, a later one would serve too."""
    await engine.complete(PROMPT[: length + 1], max_tokens=1, logit_bias={PROMPT[length + 1]: -100})


@pytest.mark.parametrize("length", [67, 70], ids=["odd", "even"])
@pytest.mark.slow_on_emulator
async def test_a_conversation_resumes_after_a_side_request(device, last_logits, length):
    async with open_engine(DEEPSEEK, device, parallel=1, conversation_cache_slots=2, **SETTINGS) as engine:
        await leave_a_checkpoint(engine, length)
        await engine.complete(PROMPT[:-20:-1], max_tokens=1)  # This overwrites the state and the first page.
        reply = await engine.complete(PROMPT[: length + 3], max_tokens=1)
        assert_agrees([last_logits()], [length + 2])
    assert reply.finish.cached_tokens == length


@pytest.mark.parametrize("length", [67, 70], ids=["odd", "even"])
@pytest.mark.parametrize("device", ["cpu", "gpu"], indirect=True)
async def test_a_conversation_resumes_from_the_disk(device, tmp_path, length):
    settings = SETTINGS | {"conversation_dir": str(tmp_path)}
    async with open_engine(DEEPSEEK, device, **settings) as engine:
        await leave_a_checkpoint(engine, length)
    async with open_engine(DEEPSEEK, device, **settings) as engine:
        reply = await engine.complete(PROMPT, temperature=0, max_tokens=len(GREEDY))
    assert reply.finish.cached_tokens == length
    assert ids_of(reply) == GREEDY


@pytest.mark.slow
async def test_a_checkpoint_inside_a_pass_has_its_own_tail(cuda, last_logits, monkeypatch):
    """That begins in the pass before. The later pages are in RAM."""
    checkpoint = 65
    plan_checkpoints = batch.Sequence.plan_checkpoints

    def add_a_checkpoint(sequence, *arguments):
        plan_checkpoints(sequence, *arguments)
        sequence.checkpoints_due = sorted({checkpoint, *sequence.checkpoints_due})

    monkeypatch.setattr(batch.Sequence, "plan_checkpoints", add_a_checkpoint)
    async with open_engine(DEEPSEEK, cuda, kv_resident=64, prefill="60", **SETTINGS) as engine:
        await engine.complete(TOKENS, max_tokens=1)
        assert_agrees([last_logits()], [len(TOKENS) - 1])
        reply = await engine.complete(TOKENS[: checkpoint + 1], max_tokens=1)
        assert_agrees([last_logits()], [checkpoint])
    assert reply.finish.cached_tokens == checkpoint
