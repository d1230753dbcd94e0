"""Files as other converters write them: what changes the arithmetic is applied or refused, and the rest is let be."""

import re

import numpy as np
import pytest

from strata import architectures
from strata.errors import SetupError
from strata.files.shards import open_model
from strata.program.program import Limits
from support import tiny_models
from support.direct import errors, open_direct
from support.expected import DATA, SIXTEEN_BIT

LIMITS = Limits(rows=16, slots=2, context=256, kv="fp16", drafts=1)
ONES = np.ones(12, np.float32)


def trace(path, draft=None):
    weights = architectures.read_weights(open_model(path))
    if draft:
        weights.add_draft(open_model(draft))
    return architectures.trace(weights, LIMITS)


def write(folder, architecture, keys=None, change=dict, name="m.gguf"):
    """Writes a tiny model. `keys` are given without the architecture's prefix."""
    metadata = {f"{architecture}.{key}": value for key, value in (keys or {}).items()}
    (path,) = tiny_models.write(folder / name, architecture, change=change, metadata=metadata)
    return path


def logits_of(path, architecture):
    tokens = np.load(DATA / f"{architecture}.npz")["tokens"]
    with open_direct(path, device="cpu", kv="fp16") as model:
        ((logits, _),) = model.run([tokens])
    return logits


def assert_agrees_with_transformers(path, architecture):
    overall, worst = errors(logits_of(path, architecture), np.load(DATA / f"{architecture}.npz")["logits"])
    assert overall < SIXTEEN_BIT[0]
    assert worst < SIXTEEN_BIT[1]


@pytest.mark.parametrize(
    "architecture, tensor",
    [
        ("granitemoe", "rope_freqs.weight"),
        ("granitemoe", "blk.1.attn_output.bias"),
        ("granitemoe", "blk.1.ffn_up_shexp.weight"),
        ("qwen3moe", "blk.0.attn_q.bias"),
        ("qwen3moe", "blk.1.ffn_down_exps.scale"),
        ("qwen3moe", "blk.2.attn_norm.weight"),
        ("qwen35moe", "output.scale"),
        ("qwen35moe", "blk.0.exp_probs_b.bias"),
        ("qwen4exp", "per_layer_token_embd.scale"),
        ("qwen4exp", "blk.2.attn_sinks.weight"),
    ],
)
def test_a_tensor_that_is_not_applied_is_refused(tmp_path, architecture, tensor):
    path = write(tmp_path, architecture, change=lambda tensors: tensors | {tensor: ONES})
    with pytest.raises(SetupError, match=f"tensor {re.escape(tensor)}, which Strata does not apply"):
        trace(path)


@pytest.mark.parametrize(
    "architecture, key, value",
    [
        *((architecture, "expert_weights_scale", 2.5) for architecture in tiny_models.MODELS),
        ("granitemoe", "rope.scaling.finetuned", False),
        ("granitemoe", "rope.scale_linear", 4.0),
        ("qwen3moe", "rope.scaling.factor", 4.0),
        ("qwen3moe", "rope.scaling.attn_factor", 1.2),
        ("qwen3moe", "expert_group_count", 4),
        ("qwen3moe", "expert_gating_func", 2),
        ("qwen3moe", "attention.causal", False),
        ("qwen3moe", "logit_scale", 6.0),
        ("qwen35moe", "norm_top_k_prob", False),
        ("qwen35moe", "ssm.v_head_reordered", False),
        ("qwen35moe", "rope.dimension_sections", np.array([2, 2, 1, 1], np.int32)),
        ("qwen4exp", "swiglu_clamp_exp", np.array([0, 7, 0], np.float32)),
    ],
)
def test_a_key_that_is_not_applied_is_refused(tmp_path, architecture, key, value):
    with pytest.raises(SetupError, match=f"{architecture}.{key} to .*, which Strata does not apply"):
        trace(write(tmp_path, architecture, {key: value}))


def test_rotated_weights_are_refused(tmp_path):
    (path,) = tiny_models.write(tmp_path / "m.gguf", "qwen35moe", metadata={"prism.hadamard.version": 1})
    with pytest.raises(SetupError, match=r"prism\.hadamard\.version"):
        trace(path)


def test_keys_that_change_nothing_are_accepted(tmp_path):
    keys = {
        "expert_weights_scale": 1.0,
        "expert_weights_norm": True,
        "rope.scaling.type": "none",
        "rope.scaling.factor": 4.0,
        "rope.scaling.finetuned": False,
        "swiglu_clamp_exp": np.zeros(2, np.float32),
        "some_future_label": 7,
    }
    assert_agrees_with_transformers(write(tmp_path, "qwen3moe", keys), "qwen3moe")


def test_the_attention_scale_of_a_qwen_is_applied(tmp_path):
    """Queries of twice the size under half the usual scale give the same scores."""

    def double_the_queries(tensors):
        return {name: 2 * values if "attn_q_norm" in name else values for name, values in tensors.items()}

    path = write(tmp_path, "qwen3moe", {"attention.scale": 0.5 / 24**0.5}, double_the_queries)
    assert_agrees_with_transformers(path, "qwen3moe")


def test_a_granite_scale_of_zero_means_no_scale(tmp_path):
    scales = ["embedding_scale", "residual_scale", "logit_scale"]
    zeros = write(tmp_path, "granitemoe", dict.fromkeys(scales, 0.0), name="zeros.gguf")
    ones = write(tmp_path, "granitemoe", dict.fromkeys(scales, 1.0), name="ones.gguf")
    assert np.array_equal(logits_of(zeros, "granitemoe"), logits_of(ones, "granitemoe"))


def test_an_indexer_without_a_ratio_is_refused(tmp_path):
    path = write(tmp_path, "qwen4exp", {"attention.compress_ratios": np.zeros(3, np.int32)})
    with pytest.raises(SetupError, match="compress_ratios above 0 for layer 2"):
        trace(path)


def test_qwen35_as_ollama_writes_it(tmp_path):
    def as_ollama(tensors):
        renamed = {name.replace("ssm_dt.bias", "ssm_dt"): values for name, values in tensors.items()}
        extras = ["v.blk.0.attn_q.weight", "v.merger.norm.bias", "mtp.fc.weight", "mtp.layers.0.attn_norm.weight"]
        return renamed | dict.fromkeys(extras, ONES)

    keys = {
        "attention.head_count_kv": np.array([0, 0, 2], np.uint32),
        "full_attention_interval": 4,  # the default, so only the KV heads tell which layers attend
        "feed_forward_length": 0,
        "norm_top_k_prob": True,
        "ssm.v_head_reordered": True,
        "rope.dimension_sections": np.array([2, 2, 2], np.int32),
        "rope.mrope_interleaved": True,
        "vision.block_count": 1,
    }
    assert_agrees_with_transformers(write(tmp_path, "qwen35moe", keys, as_ollama), "qwen35moe")


def write_draft(folder, ratio, change=dict):
    ratios = {"qwen4exp.attention.compress_ratios": np.array([0, 0, 3, ratio], np.int32)}
    tensors = change(tiny_models.draft_tensors())
    (path,) = tiny_models.write(
        folder / "mtp.gguf", "qwen4exp", change=lambda _: tensors, metadata=tiny_models.DRAFT | ratios
    )
    return path


def draft_attention(program):
    (step,) = (step for step in program.draft_chain[0] if step.name == "attention")
    return step


def test_a_draft_layer_s_indexer_takes_the_ratio_of_the_trunk(models, tmp_path):
    attention = draft_attention(trace(models["qwen4exp"], write_draft(tmp_path, ratio=0)))
    assert (attention.index_heads, attention.index_ratio, attention.index_budget) == (6, 3, 13)


def test_a_draft_layer_without_an_indexer_attends_densely(models, tmp_path):
    def without_indexer(tensors):
        return {name: values for name, values in tensors.items() if "indexer" not in name}

    assert draft_attention(trace(models["qwen4exp"], write_draft(tmp_path, 0, without_indexer))).index_heads == 0


def test_a_draft_layer_s_tensor_that_is_not_applied_is_refused(models, tmp_path):
    draft = write_draft(tmp_path, 3, lambda tensors: tensors | {"blk.3.nextn.eh_proj.scale": ONES})
    with pytest.raises(SetupError, match=r"mtp\.gguf has the tensor blk\.3\.nextn\.eh_proj\.scale"):
        trace(models["qwen4exp"], draft)
