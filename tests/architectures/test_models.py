"""Whole models against transformers' logits, and the rule that placement and company never change an answer."""

import numpy as np
import pytest

from strata.kernels import abi
from support import tiny_models
from support.direct import errors, open_direct
from support.expected import DATA, EIGHT_BIT, SIXTEEN_BIT, each_architecture, oracle_of


def check(path, oracle, tolerance, **settings):
    with open_direct(path, **settings) as model:
        ((logits, greedy),) = model.run([oracle["tokens"]], len(oracle["greedy"]))
        overall, worst = errors(logits, oracle["logits"])
        assert overall < tolerance[0] and worst < tolerance[1]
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
    prompt, results, routes, landed = np.load(DATA / "qwen4exp.npz")["tokens"][:18], [], [], 0
    for cache, share in [(None, 0.5), (0, 0.0), (0, 1.0), (24, 0.6)]:
        with open_direct(quantised, device=cuda, expert_cache=cache, pcie_frac=share) as model:
            results.append(model.run([prompt], 6, temperature=1, seed=5)[0])
            routes.append({int(route) for trace in model.traces for route in trace["route"].flat})
            landed += sum((trace["landed"] >= abi.AT_VRAM).sum() for trace in model.traces)
    assert routes == [{abi.BY_HIT}, {abi.BY_CPU}, {abi.BY_FETCH}, {abi.BY_HIT, abi.BY_FETCH, abi.BY_CPU}] and landed
    for logits, tokens in results[1:]:
        assert logits.tobytes() == results[0][0].tobytes() and tokens == results[0][1]


def test_other_rows_change_no_bit(quantised, device):
    tokens = np.load(DATA / "qwen4exp.npz")["tokens"]
    with open_direct(quantised, device=device, expert_cache=24) as model:
        ((alone, reply),) = model.run([tokens[:45]], 4, temperature=1, seed=5)
        together = model.run([tokens[50:57], tokens[:45], tokens[60:62]], 4, temperature=1, seed=5)[1]
        ((as_prompt, _),) = model.run([[*tokens[:45], *reply[:3]]])
    assert together[1] == reply
    assert together[0].tobytes() == alone.tobytes() == as_prompt.tobytes()


def test_quantised_weights_stay_close(quantised, device):
    oracle = np.load(DATA / "qwen4exp.npz")
    with open_direct(quantised, device=device) as model:
        ((logits, _),) = model.run([oracle["tokens"][:32]])
    assert errors(logits, oracle["logits"][:32])[0] < EIGHT_BIT[0]
