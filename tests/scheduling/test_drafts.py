"""Speculative decoding: the draft layer against transformers, and the rule that drafts never change a reply."""

import numpy as np
import pytest
import trio

from strata.api.cli.main import main
from strata.benchmarks import gpu_kernels
from strata.kernels.ops.mix import Mix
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


@pytest.fixture(scope="module")
def with_draft(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drafted")
    tiny_models.write_draft(folder / "mtp-m.gguf")
    return tiny_models.write(folder / "m.gguf", "qwen4exp")[0]


class Reader:
    """Feeds one greedy sequence to a back end, a window at a time."""

    def __init__(self, model):
        self.model, self.position, self.replay = model, 0, 0
        self.sampling = model.blueprint.sampling.with_options({"temperature": 0}).for_device(
            1, model.blueprint.tokenizer.size, ()
        )

    def window(self, tokens, **fields):
        run = Run(0, self.position, tuple(map(int, tokens)), (2, 0, 3), 192, self.replay, self.sampling, **fields)
        logits = self.model.window([run], outputs=1)
        (outcome,) = self.model.last_window.outcomes()
        self.position, self.replay = self.position + outcome.kept, outcome.kept
        return outcome, logits[0]

    @property
    def proposal(self):
        return list(self.model.last_window.proposals()[0].tokens)

    def read(self, tokens, end):
        while self.position < end:
            after = min(self.position + 16, end)
            self.window(tokens[self.position : after], next_token=int(tokens[after]))


@pytest.mark.parametrize("rejects", [False, True], ids=["after a prompt", "after a rejection"])
def test_three_chained_drafts_are_transformers(with_draft, device, rejects):
    tokens = ORACLE["tokens"]
    with open_direct(with_draft, device=device, kv="fp16", mtp="auto", spec_min_p=0) as model:
        for length, chain in zip(ORACLE["drafted_after"], ORACLE["draft_chains"], strict=True):
            wrong = [(ORACLE["logits"][length - 1].argmax() + 1) % 256, 5, 6] * rejects
            for depth in (1, 2, 3) if device == "cpu" else (3,):
                reader = Reader(model)
                reader.read(tokens, length - 1)
                outcome, logits = reader.window([tokens[length - 1], *wrong], guessed=len(wrong), drafts=depth)
                assert (outcome.kept, reader.proposal) == (1, chain[:depth].argmax(axis=1).tolist())
                assert errors(logits[None], chain[depth - 1 : depth])[0] < 0.01


def test_drafts_are_common_tokens_or_ones_that_were_seen(with_draft, device, monkeypatch):
    monkeypatch.setattr(draft, "_COMMON_TOKENS", 3)
    tokens, drafted = ORACLE["tokens"], []
    with open_direct(with_draft, device=device, kv="fp16", mtp="auto", spec_min_p=0) as model:
        for length, (expected, *_) in zip(ORACLE["drafted_after"], ORACLE["draft_chains"], strict=True):
            reader = Reader(model)
            reader.read(tokens, length - 1)
            outcome, logits = reader.window(tokens[length - 1 : length], drafts=1)
            drafted += outcome.chosen
            allowed = np.unique([0, 1, 2, *tokens[1:length], *drafted])
            assert errors(logits[None, allowed], expected[None, allowed])[0] < 0.01
            assert reader.proposal == [allowed[expected[allowed].argmax()]]


def test_the_kernel_benchmark_checks_before_it_times(with_draft, cuda, monkeypatch, capsys):
    monkeypatch.setattr(gpu_kernels, "_WINDOWS", 3)
    gpu_kernels.main([str(with_draft), "--rows", "3", "--context", "32"], opener_of(cuda))
    assert "draft logits projection" in capsys.readouterr().out

    def half_a_mixer(step, *rest, real=Mix.launches):
        return real(step, *rest)[:1]

    monkeypatch.setattr(Mix, "launches", half_a_mixer)
    with pytest.raises(SystemExit, match=r"mix is .* off the CPU's result"):
        gpu_kernels.main([str(with_draft), "--rows", "1"], opener_of(cuda))


def test_an_unlikely_draft_ends_the_chain(with_draft):
    chances = np.exp(ORACLE["draft_chains"][0]).max(axis=1) / np.exp(ORACLE["draft_chains"][0]).sum(axis=1)
    with open_direct(with_draft, device="cpu", kv="fp16", mtp="auto", spec_min_p=float(1.05 * chances.min())) as model:
        (reader := Reader(model)).window(ORACLE["tokens"][:10], drafts=3)
        assert len(reader.proposal) == chances.argmin()


def test_the_further_draft_fixture(request, device):
    folder = request.config.getoption("--fixtures-from")
    if not folder or not (folder / "qwen4exp-mtp.npz").exists():
        pytest.skip("needs --fixtures-from with qwen4exp-mtp")
    tokens, expected = np.load(folder / "qwen4exp.npz")["tokens"], np.load(folder / "qwen4exp-mtp.npz")["draft_logits"]
    with open_direct(
        folder / "qwen4exp.gguf", device=device, kv="fp16", mtp=str(folder / "qwen4exp-mtp.gguf")
    ) as model:
        reader = Reader(model)
        logits = [
            reader.window(tokens[p : p + 1], next_token=int(tokens[p + 1]), drafts=1)[1] for p in range(len(expected))
        ]
    overall, worst = errors(np.array(logits), expected)
    assert overall < 0.01 and worst < 0.02


ALWAYS_DRAFT = {"new_depth_tuner": always_drafting(3)}


async def test_drafts_change_no_reply(with_draft, device):
    prompts, count = [list(range(9, 60)), [7, 8]], 24
    async with open_engine(with_draft, device=device, spec=0) as engine:
        plain = [await engine.complete(prompt, max_tokens=count, logprobs=2, **SEEDED) for prompt in prompts]
    known = {
        prompt[0]: prompt + [token.id for token in reply.tokens] for prompt, reply in zip(prompts, plain, strict=True)
    }
    proposals, drafted = [], {}

    def mostly_right(tokens, count):
        proposals.append(count)
        return [token + (at % 5 == 0) for at, token in enumerate(known[tokens[0]])][len(tokens) :][:3]

    async def ask(n):
        drafted[n] = await engine.complete(prompts[n], max_tokens=count, logprobs=2, **SEEDED)

    async with (
        open_engine(
            with_draft, device=device, spec_min_p=0, drafter=mostly_right, expert_cache=20, **ALWAYS_DRAFT
        ) as engine,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(ask, 0)
        nursery.start_soon(ask, 1)
    assert [drafted[n].tokens for n in (0, 1)] == [reply.tokens for reply in plain]
    assert all(0 < reply.finish.drafts_accepted < reply.finish.drafts for reply in drafted.values())
    assert sum(reply.finish.drafts_accepted for reply in drafted.values()) > count // 2
    assert 3 in proposals


async def test_the_last_draft_reaches_a_window_that_was_queued_without_it(with_draft, device, monkeypatch):
    seen, real = [], Drafting.observe
    monkeypatch.setattr(
        Drafting, "observe", lambda drafting, outcomes: (seen.extend(outcomes), real(drafting, outcomes))
    )
    biased = {"logit_bias": {70: 30, 71: 27}, "max_tokens": 40, "seed": 1, "temperature": 1, "logprobs": 1}
    async with open_engine(with_draft, device=device, spec=0) as engine:
        plain = await engine.complete([1, 2], **biased)
    async with open_engine(with_draft, device=device, spec_min_p=0, **ALWAYS_DRAFT) as engine:
        drafted = await engine.complete([1, 2], **biased)
    assert drafted.tokens == plain.tokens
    assert any(run.awaited is not None and len(chosen) == 4 for run, _, chosen in seen), "no awaited draft was kept"


async def test_prompt_lookup_continues_a_repeat_and_a_stop_cuts_accepted_drafts(models):
    looping = {"logit_bias": {tiny_models.TOKENS.index("th"): 100}, "max_tokens": 40}
    async with open_engine(models["granitemoe"], **ALWAYS_DRAFT) as engine:
        reply = await engine.complete("a", **looping)
        assert (reply.text, reply.finish.drafts_accepted) == (
            "th" * 40,
            reply.finish.drafts,
        ) and reply.finish.drafts > 24
        stopped = await engine.complete("a", **looping, stop="h" + "th" * 9)
        assert (stopped.text, stopped.finish.reply_tokens) == ("t", 10)


@pytest.mark.parametrize(
    "right, row_cost, step_cost",
    [(0.9, 0.1, 0.05), (0.75, 0.22, 0.07), (0.6, 0.35, 0.05), (0.6, 1.0, 0.1), (0.5, 0.1, 0.6), (0.02, 0.1, 0.05)],
)
def test_the_tuner_comes_within_3_percent_of_the_best_depth(right, row_cost, step_cost):
    tuner, random, made, tokens, spent = DepthTuner(3), np.random.default_rng(0), 1, [], []
    for window in range(3000):
        steps = tuner.depth(Source.DRAFT_LAYER, 1)
        carried, plain_s = min(made, steps), (0.004 + 0.02 * 0.98**window) * random.normal(1, 0.08)  # a cache warms up
        tuner.score(
            Source.DRAFT_LAYER, [1] * max(made, window % 32 == 0), (random.random(1 + carried) < right).tolist()
        )
        tokens.append(sum(right**n for n in range(1 + carried)))
        spent.append(1 + row_cost * carried + step_cost * steps)
        tuner.time(1, 1 + carried, steps, plain_s * spent[-1])
        made = steps
    best = max(sum(right**n for n in range(1 + d)) / (1 + (row_cost + step_cost) * d) for d in range(4))
    assert sum(tokens[500:]) / sum(spent[500:]) > 0.97 * best


def test_which_draft_layer_is_used_and_why(tmp_path, models, capsys):
    def check(model, *options):
        status = main(["check", "-m", str(model), "--device", "cpu", *options])
        return status, "".join(capsys.readouterr())

    (qwen,) = tiny_models.write(tmp_path / "q.gguf", "qwen4exp")
    (granite,) = tiny_models.write(tmp_path / "g.gguf", "granitemoe")
    assert "no MTP file beside the model" in check(qwen)[1]
    draft = tiny_models.write_draft(tmp_path / "mtp-q.gguf", shared=False)
    assert "up to 3, from mtp-q.gguf" in check(qwen)[1] and "only (--mtp off)" in check(qwen, "--mtp", "off")[1]
    assert check(granite)[0] == 0 and "mtp-q.gguf is left out" in check(granite)[1]
    assert check(granite, "--mtp", str(draft))[0] == 1
    assert "holds only a draft (MTP) layer" in check(draft)[1]


@pytest.mark.parametrize("drafts", [False, True])
async def test_arrivals_stops_and_cancellations_change_no_other_reply(with_draft, drafts):
    """Windows are queued ahead or carry drafts, so a sequence may leave while rows of it are still in flight."""
    random, settings = np.random.default_rng(0), {"device": "cpu", "max_context": 160, "parallel": 3, "spec_min_p": 0}
    likely = dict.fromkeys((70, 71, 72, tiny_models.END_OF_TURN), 4) | {70: 9, 71: 8}
    requests = [
        {"prompt": random.integers(0, 256, random.integers(1, 100)).tolist(), "max_tokens": int(random.integers(1, 70))}
        | {"seed": n, "logit_bias": likely, "stop": "hhgh", "temperature": 1}
        for n in range(40)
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
        open_engine(with_draft, new_depth_tuner=always_drafting(3 if drafts else 0), **settings) as engine,
        trio.open_nursery() as nursery,
    ):
        for request, reply in zip(requests, expected, strict=True):
            nursery.start_soon(ask, request, reply, random.choice([0, 3, 99, 99]))
