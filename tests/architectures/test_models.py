"""Whole models against transformers' logits, and the rule that placement and company never change an answer."""

import numpy as np
import pytest

from strata.kernels import abi
from support import tiny_models
from support.direct import errors, open_direct
from support.expected import DATA, EIGHT_BIT, SIXTEEN_BIT, each_architecture, oracle_of


def check(path, oracle, tolerance, **settings):
    """Compares a model's logits and greedy tokens with an oracle's. The tolerance is for all rows and for the worst."""
    overall_tolerance, worst_tolerance = tolerance
    with open_direct(path, **settings) as model:
        ((logits, greedy),) = model.run([oracle["tokens"]], len(oracle["greedy"]))
        overall, worst = errors(logits, oracle["logits"])
        assert overall < overall_tolerance
        assert worst < worst_tolerance
        assert greedy == oracle["greedy"].tolist()
        if "text" in oracle:
            assert model.blueprint.tokenizer.encode(str(oracle["text"])) == oracle["text_tokens"].tolist()


@each_architecture
@pytest.mark.parametrize("kv, tolerance", [("fp16", SIXTEEN_BIT), ("int8", EIGHT_BIT)], ids=["fp16", "int8"])
def test_logits_agree_with_transformers(models, architecture, device, kv, tolerance):
    check(models[architecture], np.load(DATA / f"{architecture}.npz"), tolerance, device=device, kv=kv, expert_cache=12)


@each_architecture
def test_merged_tensors_in_shards(tmp_path, architecture, device):
    shards = tiny_models.write(tmp_path / "m.gguf", architecture, shards=3, change=tiny_models.merged)
    check(shards[1], np.load(DATA / f"{architecture}.npz"), SIXTEEN_BIT, device=device, kv="fp16", expert_cache=12)


@each_architecture
@pytest.mark.parametrize("kind", ["F32", "BF16"])
def test_the_portable_library(tmp_path, architecture, kind):
    (path,) = tiny_models.write(tmp_path / "m.gguf", architecture, kind=kind)
    check(path, np.load(DATA / f"{architecture}.npz"), EIGHT_BIT, device="cpu", instruction_set="portable")


@pytest.mark.parametrize("kv, tolerance", [("fp16", SIXTEEN_BIT), ("int8", EIGHT_BIT)], ids=["fp16", "int8"])
def test_further_fixtures(further, device, kv, tolerance):
    check(further, np.load(oracle_of(further)), tolerance, device=device, kv=kv, expert_cache=8)


@pytest.fixture(scope="module")
def quantised(tmp_path_factory):
    return tiny_models.write(tmp_path_factory.mktemp("q8") / "m.gguf", "qwen4exp", kind="Q8_0")[0]


def test_placement_changes_no_bit(quantised, cuda):
    prompt = np.load(DATA / "qwen4exp.npz")["tokens"][:18]
    placements = [
        ({"expert_cache": None, "pcie_frac": 0.5}, {abi.BY_HIT}),
        ({"expert_cache": 0, "pcie_frac": 0.0}, {abi.BY_CPU}),
        ({"expert_cache": 0, "pcie_frac": 1.0}, {abi.BY_FETCH}),
        ({"expert_cache": 24, "pcie_frac": 0.6}, {abi.BY_HIT, abi.BY_FETCH, abi.BY_CPU}),
    ]
    answers = set()
    landed_fetches = 0
    for settings, routes in placements:
        with open_direct(quantised, device=cuda, **settings) as model:
            ((logits, tokens),) = model.run([prompt], 6, temperature=1, seed=5)
            answers.add((logits.tobytes(), tuple(tokens)))
            assert model.routes() == routes
            landed_fetches += sum(np.count_nonzero(trace["landed"] >= abi.AT_VRAM) for trace in model.traces)
    assert landed_fetches > 0
    assert len(answers) == 1


def test_other_rows_change_no_bit(quantised, device):
    tokens = np.load(DATA / "qwen4exp.npz")["tokens"]
    with open_direct(quantised, device=device, expert_cache=24) as model:
        ((alone, reply),) = model.run([tokens[:45]], 4, temperature=1, seed=5)
        prompts = [tokens[50:57], tokens[:45], tokens[60:62]]
        _, (in_company, reply_in_company), _ = model.run(prompts, 4, temperature=1, seed=5)
        ((as_prompt, _),) = model.run([[*tokens[:45], *reply[:3]]])
    assert reply_in_company == reply
    assert in_company.tobytes() == alone.tobytes() == as_prompt.tobytes()


def test_quantised_weights_stay_close(quantised, device):
    oracle = np.load(DATA / "qwen4exp.npz")
    with open_direct(quantised, device=device) as model:
        ((logits, _),) = model.run([oracle["tokens"][:32]])
    overall, _ = errors(logits, oracle["logits"][:32])
    overall_tolerance, _ = EIGHT_BIT
    assert overall < overall_tolerance


def test_room_for_drafts_leaves_a_windows_trace_whole(models):
    traces = []
    for spec in (0, 4):
        with open_direct(models["qwen4exp"], spec=spec) as model:
            model.run([[5, 6, 7]])
            traces.append(model.traces[0]["expert"].tolist())
    assert traces[0] == traces[1]
