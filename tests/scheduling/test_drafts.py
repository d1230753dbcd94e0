"""Speculative decoding: the draft layer against transformers, and the rule that drafts never change a reply."""

import numpy as np
import pytest
import trio

from strata.api.cli.main import main
from strata.benchmarks import gpu_kernels
from strata.program.ops import draft
from strata.scheduling.depth_tuner import DepthTuner, Source
from strata.scheduling.drafting import Drafting
from strata.scheduling.runs import Run
from support import tiny_models
from support.devices import opener_of
from support.direct import errors, open_direct
from support.engines import always_drafting, open_engine
from support.expected import DATA

ORACLE = np.load(DATA / "qwen4exp.npz")
SEEDED = {"seed": 3, "temperature": 1.2, "ignore_eos": True, "frequency_penalty": 0.4, "repeat_penalty": 1.1}
ALWAYS_DRAFT = {"new_depth_tuner": always_drafting(3)}

each_drafting_architecture = pytest.mark.parametrize("architecture", ["qwen4exp", "qwen35moe"])


@pytest.fixture(scope="module")
def with_draft(tmp_path_factory):
    """The path of a model that has a draft layer's file beside it."""
    return tiny_models.write_with_draft_layer(tmp_path_factory.mktemp("drafted"), "qwen4exp")


class GreedySequence:
    """Feeds one greedy sequence to a back end, a window at a time."""

    def __init__(self, model):
        self.model = model
        self.position = 0
        self.replay = 0
        greedy = model.blueprint.sampling.with_options({"temperature": 0})
        self.sampling = greedy.for_device(prompt_tokens=1, vocabulary=model.blueprint.tokenizer.size, end_tokens=())

    def window(self, tokens, **fields):
        """Runs a window with these fields of a Run. Returns its outcome, and the logits that were computed last."""
        run = Run(
            slot=0,
            position=self.position,
            tokens=tuple(map(int, tokens)),
            pages=(2, 0, 3),
            end=192,
            replay=self.replay,
            sampling=self.sampling,
            **fields,
        )
        logits = self.model.window([run], outputs=1)
        (outcome,) = self.model.last_window.outcomes()
        self.position += outcome.kept
        self.replay = outcome.kept
        return outcome, logits[0]

    @property
    def proposal(self):
        return list(self.model.last_window.proposals()[0].tokens)

    def read(self, tokens, end):
        """Reads `tokens` up to the position `end`, as a prompt."""
        while self.position < end:
            after = min(self.position + 16, end)
            self.window(tokens[self.position : after], next_token=int(tokens[after]))


def overall_error(logits, expected):
    overall, _ = errors(logits[None], expected[None])
    return overall


@each_drafting_architecture
@pytest.mark.parametrize("rejects", [False, True], ids=["after a prompt", "after a rejection"])
def test_three_chained_drafts_are_transformers(tmp_path, architecture, device, rejects):
    path = tiny_models.write_with_draft_layer(tmp_path, architecture)
    oracle = np.load(DATA / f"{architecture}.npz")
    tokens = oracle["tokens"]
    depths = (1, 2, 3) if device == "cpu" else (3,)
    with open_direct(path, device=device, kv="fp16", mtp="auto", spec_min_p=0) as model:
        for length, chain in zip(oracle["drafted_after"], oracle["draft_chains"], strict=True):
            wrong_token = (oracle["logits"][length - 1].argmax() + 1) % 256
            wrong = [wrong_token, 5, 6] if rejects else []
            for depth in depths:
                sequence = GreedySequence(model)
                sequence.read(tokens, length - 1)
                outcome, logits = sequence.window([tokens[length - 1], *wrong], guessed=len(wrong), drafts=depth)
                assert outcome.kept == 1
                assert sequence.proposal == chain[:depth].argmax(axis=1).tolist()
                assert overall_error(logits, chain[depth - 1]) < 0.01


def first_draft_logits(path, tokens):
    with open_direct(path, kv="fp16", mtp="auto") as model:
        _, logits = GreedySequence(model).window(tokens, drafts=1)
        assert model.blueprint.program.draft_chain
        return logits


@pytest.mark.parametrize("keys", [{}, tiny_models.QWEN35_DRAFT], ids=["a plain model", "one that declares the layer"])
def test_qwen35_drafts_from_a_file_beside_it(tmp_path, keys):
    oracle = np.load(DATA / "qwen35moe.npz")
    (path,) = tiny_models.write(tmp_path / "m.gguf", "qwen35moe", metadata=keys)
    tiny_models.write_qwen35_draft(tmp_path / "mtp-m.gguf")
    logits = first_draft_logits(path, oracle["tokens"][: oracle["drafted_after"][0]])
    assert overall_error(logits, oracle["draft_chains"][0, 0]) < 0.01


def test_qwen35_s_draft_head_takes_the_model_s_norm_if_it_has_none(tmp_path):
    own_norm = "blk.3.nextn.shared_head_norm.weight"
    with_copy = tiny_models.qwen35_tensors() | tiny_models.qwen35_draft_tensors()
    with_copy[own_norm] = with_copy["output_norm.weight"]
    without = {name: values for name, values in with_copy.items() if name != own_norm}

    def logits_of(name, tensors):
        (path,) = tiny_models.write(
            tmp_path / name, "qwen35moe", change=lambda _: tensors, metadata=tiny_models.QWEN35_DRAFT
        )
        return first_draft_logits(path, [5, 6, 7])

    assert np.array_equal(logits_of("a.gguf", without), logits_of("b.gguf", with_copy))


def test_drafts_are_common_tokens_or_ones_that_were_seen(with_draft, device, monkeypatch):
    monkeypatch.setattr(draft, "_COMMON_TOKENS", 3)
    tokens = ORACLE["tokens"]
    chosen = []
    with open_direct(with_draft, device=device, kv="fp16", mtp="auto", spec_min_p=0) as model:
        for length, chain in zip(ORACLE["drafted_after"], ORACLE["draft_chains"], strict=True):
            sequence = GreedySequence(model)
            sequence.read(tokens, length - 1)
            outcome, logits = sequence.window(tokens[length - 1 : length], drafts=1)
            chosen += outcome.chosen
            allowed = np.unique([0, 1, 2, *tokens[1:length], *chosen])
            expected = chain[0][allowed]
            assert overall_error(logits[allowed], expected) < 0.01
            assert sequence.proposal == [allowed[expected.argmax()]]


def test_the_kernel_benchmark_prints_each_stage(with_draft, cuda, capsys):
    gpu_kernels.main([str(with_draft), "--rows", "3", "--context", "32"], opener_of(cuda), windows=3)
    assert "draft logits projection" in capsys.readouterr().out


def test_the_kernel_benchmark_checks_before_it_times(with_draft, cuda):
    def open_faulty():
        """Opens a device that leaves a mixer out, when the check runs one alone."""
        device = opener_of(cuda)()
        record_graph = device.record_graph

        def record_faultily(launches, **options):
            is_one_mixer = [bound.launch.kernel.name for bound in launches] == ["mix"]
            return record_graph([] if is_one_mixer else launches, **options)

        device.record_graph = record_faultily
        return device

    with pytest.raises(SystemExit, match=r"mix is .* off the CPU's result"):
        gpu_kernels.main([str(with_draft), "--rows", "1"], open_faulty, windows=3)


def test_an_unlikely_draft_ends_the_chain(with_draft):
    odds = np.exp(ORACLE["draft_chains"][0])
    chances = odds.max(axis=1) / odds.sum(axis=1)
    with open_direct(with_draft, device="cpu", kv="fp16", mtp="auto", spec_min_p=float(1.05 * chances.min())) as model:
        sequence = GreedySequence(model)
        sequence.window(ORACLE["tokens"][:10], drafts=3)
        assert len(sequence.proposal) == chances.argmin()


def test_the_further_draft_fixture(request, device):
    folder = request.config.getoption("--fixtures-from")
    if not folder or not (folder / "qwen4exp-mtp.npz").exists():
        pytest.skip("needs --fixtures-from with qwen4exp-mtp")
    tokens = np.load(folder / "qwen4exp.npz")["tokens"]
    expected = np.load(folder / "qwen4exp-mtp.npz")["draft_logits"]
    draft_path = str(folder / "qwen4exp-mtp.gguf")
    rows = []
    with open_direct(folder / "qwen4exp.gguf", device=device, kv="fp16", mtp=draft_path) as model:
        sequence = GreedySequence(model)
        for position in range(len(expected)):
            _, logits = sequence.window([tokens[position]], next_token=int(tokens[position + 1]), drafts=1)
            rows.append(logits)
    overall, worst = errors(np.array(rows), expected)
    assert overall < 0.01
    assert worst < 0.02


@each_drafting_architecture
async def test_drafts_change_no_reply(tmp_path, architecture, device):
    path = tiny_models.write_with_draft_layer(tmp_path, architecture)
    prompts = [list(range(9, 60)), [7, 8]]
    options = {"max_tokens": 24, "logprobs": 2, **SEEDED}
    async with open_engine(path, device=device, spec=0) as engine:
        plain = [await engine.complete(prompt, **options) for prompt in prompts]
    known_by_first_token = {
        prompt[0]: prompt + [token.id for token in reply.tokens] for prompt, reply in zip(prompts, plain, strict=True)
    }
    counts_asked_for = []
    drafted = {}

    def one_in_five_is_wrong(tokens, count):
        counts_asked_for.append(count)
        known = known_by_first_token[tokens[0]]
        spoilt = [token + 1 if position % 5 == 0 else token for position, token in enumerate(known)]
        return spoilt[len(tokens) :][:3]

    async def ask(index):
        drafted[index] = await engine.complete(prompts[index], **options)

    settings = {"spec_min_p": 0, "expert_cache": 20, "drafter": one_in_five_is_wrong, **ALWAYS_DRAFT}
    async with open_engine(path, device=device, **settings) as engine, trio.open_nursery() as nursery:
        nursery.start_soon(ask, 0)
        nursery.start_soon(ask, 1)
    for index, reply in enumerate(plain):
        assert drafted[index].tokens == reply.tokens
        assert 0 < drafted[index].finish.drafts_accepted < drafted[index].finish.drafts
    assert sum(reply.finish.drafts_accepted for reply in drafted.values()) > options["max_tokens"] // 2
    assert 3 in counts_asked_for


async def test_the_last_draft_reaches_a_window_that_was_queued_without_it(with_draft, device, monkeypatch):
    seen = []
    observe = Drafting.observe

    def record_outcomes(drafting, outcomes):
        seen.extend(outcomes)
        observe(drafting, outcomes)

    monkeypatch.setattr(Drafting, "observe", record_outcomes)
    biased = {"logit_bias": {70: 30, 71: 27}, "max_tokens": 40, "seed": 1, "temperature": 1, "logprobs": 1}
    async with open_engine(with_draft, device=device, spec=0) as engine:
        plain = await engine.complete([1, 2], **biased)
    async with open_engine(with_draft, device=device, spec_min_p=0, **ALWAYS_DRAFT) as engine:
        drafted = await engine.complete([1, 2], **biased)
    assert drafted.tokens == plain.tokens
    awaiting = [outcome for outcome in seen if outcome.run.awaited is not None]
    assert any(len(outcome.chosen) == 4 for outcome in awaiting), "no awaited draft was kept"


async def test_prompt_lookup_continues_a_repeat_and_a_stop_cuts_accepted_drafts(models):
    looping = {"logit_bias": {tiny_models.TOKENS.index("th"): 100}, "max_tokens": 40}
    async with open_engine(models["granitemoe"], **ALWAYS_DRAFT) as engine:
        reply = await engine.complete("a", **looping)
        stopped = await engine.complete("a", **looping, stop="h" + "th" * 9)
    assert reply.text == "th" * 40
    assert reply.finish.drafts > 24
    assert reply.finish.drafts_accepted == reply.finish.drafts
    assert stopped.text == "t"
    assert stopped.finish.reply_tokens == 10


def expected_tokens(chance, drafts):
    """Returns the mean tokens of a window, if each draft is right with that chance."""
    return sum(chance**kept for kept in range(1 + drafts))


@pytest.mark.parametrize(
    "chance, row_cost, step_cost",
    [
        (0.98, 0.22, 0.07),
        (0.9, 0.1, 0.05),
        (0.75, 0.22, 0.07),
        (0.6, 0.35, 0.05),
        (0.6, 1.0, 0.1),
        (0.5, 0.1, 0.6),
        (0.02, 0.1, 0.05),
    ],
)
def test_the_tuner_comes_within_3_percent_of_the_best_depth(chance, row_cost, step_cost):
    """Costs are in plain windows: `row_cost` for each draft that is carried, and `step_cost` for each that is made."""
    tuner = DepthTuner(7)
    random = np.random.default_rng(0)
    proposed = 1
    tokens = []
    costs = []
    for window in range(3000):
        steps = tuner.depth(Source.DRAFT_LAYER, sequences=1, room=15)
        carried = min(proposed, steps)
        plain_s = (0.004 + 0.02 * 0.98**window) * random.normal(1, 0.08)  # The expert cache warms up.
        # Every draft is the token 1. Every 32nd window has one to score, even while none are carried.
        drafts = [1] * (max(proposed, 1) if window % 32 == 0 else proposed)
        chosen = np.where(random.random(1 + carried) < chance, 1, 0).tolist()
        tuner.score(Source.DRAFT_LAYER, drafts, chosen)
        tokens.append(expected_tokens(chance, carried))
        costs.append(1 + row_cost * carried + step_cost * steps)
        tuner.time(sequences=1, rows=1 + carried, draft_steps=steps, seconds=plain_s * costs[-1])
        proposed = steps
    best = max(expected_tokens(chance, depth) / (1 + (row_cost + step_cost) * depth) for depth in range(8))
    assert sum(tokens[500:]) / sum(costs[500:]) > 0.97 * best


def test_the_tuner_asks_for_no_more_drafts_than_a_window_has_rows_for():
    tuner = DepthTuner(7)
    for _ in range(50):
        tuner.score(Source.DRAFT_LAYER, drafts=[1] * 7, chosen=[1] * 8)
    tuner.windows = 5  # No other depth is being tried.
    assert tuner.depth(Source.DRAFT_LAYER, sequences=4, room=15) > 3
    assert tuner.depth(Source.DRAFT_LAYER, sequences=4, room=3) == 3


def test_which_draft_layer_is_used_and_why(tmp_path, capsys):
    def check(model, *options):
        return main(["check", "-m", str(model), "--device", "cpu", *options])

    def output_of_check(model, *options):
        capsys.readouterr()
        check(model, *options)
        return "".join(capsys.readouterr())

    (qwen,) = tiny_models.write(tmp_path / "q.gguf", "qwen4exp")
    (granite,) = tiny_models.write(tmp_path / "g.gguf", "granitemoe")
    assert "no MTP file beside the model" in output_of_check(qwen)

    draft_path = tiny_models.write_draft(tmp_path / "mtp-q.gguf", shared=False)
    assert "up to 7, from mtp-q.gguf" in output_of_check(qwen)
    assert "only (--mtp off)" in output_of_check(qwen, "--mtp", "off")
    assert check(granite) == 0
    assert "mtp-q.gguf is left out" in output_of_check(granite)
    assert check(granite, "--mtp", str(draft_path)) == 1
    assert "holds only a draft (MTP) layer" in output_of_check(draft_path)


@pytest.mark.parametrize("depth", [0, 3])
async def test_arrivals_stops_and_cancellations_change_no_other_reply(with_draft, depth):
    """Windows are queued ahead or carry drafts, so a sequence may leave while rows of it are still in flight."""
    random = np.random.default_rng(0)
    settings = {"device": "cpu", "max_context": 160, "parallel": 3, "spec_min_p": 0}
    requests = [
        {
            "prompt": random.integers(0, 256, random.integers(1, 100)).tolist(),
            "max_tokens": int(random.integers(1, 70)),
            "seed": seed,
            "logit_bias": {70: 9, 71: 8, 72: 4, tiny_models.END_OF_TURN: 4},
            "stop": "hhgh",
            "temperature": 1,
        }
        for seed in range(40)
    ]
    async with open_engine(with_draft, spec=0, **settings) as engine:
        expected = [await engine.complete(**request) for request in requests]
    assert {reply.finish.reason for reply in expected} == {"stop", "length"}

    async def ask(request, reply, leave_after):
        await trio.sleep(random.random() / 4)
        async with engine.stream_completion(**request) as events:
            for token in reply.tokens[:leave_after]:
                assert (await anext(events)).token == token
            if leave_after >= len(reply.tokens):
                assert (await anext(events)).reason == reply.finish.reason

    async with (
        open_engine(with_draft, new_depth_tuner=always_drafting(depth), **settings) as engine,
        trio.open_nursery() as nursery,
    ):
        for request, reply in zip(requests, expected, strict=True):
            nursery.start_soon(ask, request, reply, random.choice([0, 3, 99, 99]))
