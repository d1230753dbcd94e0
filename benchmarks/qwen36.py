"""Describes a generated Qwen3.6-35B-A3B: its tensors, the size of their random values, and its metadata.

The tensors are those of Unsloth's UD-Q4_K_M file, which is published with and without the MTP layer inside. Shapes
are in GGUF's order, so a matrix is (inputs, outputs). `generate.py` draws the values and writes them.
"""

from collections.abc import Iterator

import numpy as np
from gguf import LlamaFileType

from strata.benchmarks.qwen_tokenizer import CHATML, tokenizer_metadata
from strata.benchmarks.random_tensors import RandomTensor, with_spreads
from strata.files.gguf_header import Entry
from strata.kernels.formats import FORMATS
from strata.planning.flash_next import VOCABULARY
from strata.planning.headers import weight_entry

LAYERS = 40
EXPERTS = 256  # in each layer
EXPERTS_USED = 8  # by one token in one layer
_WIDTH = 2048
_CONTEXT = 262_144
_EXPERT_WIDTH = 512
_LAYERS_WITH_Q6_K_DOWN = (34, 38, 39)  # The other layers' experts have Q5_K there.

# Every fourth layer has attention, and so has the MTP layer.
_ATTENTION_INTERVAL = 4
_HEADS = 16
_KV_HEADS = 2
_HEAD_SIZE = 256

# The other layers have DeltaNet.
_DELTA_KEY_HEADS = 16
_DELTA_VALUE_HEADS = 32
_DELTA_HEAD_SIZE = 128
_DELTA_VALUE_WIDTH = _DELTA_VALUE_HEADS * _DELTA_HEAD_SIZE
_CONVOLUTION_TAPS = 4

# The gains keep each branch's output well under the embedding, so that tokens stay distinct at depth.
_GAINS = {"^output": 2, "down_exps": 0.5, "ssm_out|attn_output|down_shexp": 0.25}


def _attention(prefix: str) -> Iterator[Entry]:
    query_width = _HEADS * _HEAD_SIZE
    yield weight_entry(prefix + "attn_norm", "F32", _WIDTH)
    yield weight_entry(prefix + "attn_q", "Q8_0", _WIDTH, 2 * query_width)  # each query has a gate
    yield weight_entry(prefix + "attn_k", "Q8_0", _WIDTH, _KV_HEADS * _HEAD_SIZE)
    yield weight_entry(prefix + "attn_v", "Q8_0", _WIDTH, _KV_HEADS * _HEAD_SIZE)
    yield weight_entry(prefix + "attn_output", "Q8_0", query_width, _WIDTH)
    yield weight_entry(prefix + "attn_q_norm", "F32", _HEAD_SIZE)
    yield weight_entry(prefix + "attn_k_norm", "F32", _HEAD_SIZE)


def _delta_net(prefix: str) -> Iterator[Entry]:
    qkv_width = 2 * _DELTA_KEY_HEADS * _DELTA_HEAD_SIZE + _DELTA_VALUE_WIDTH
    yield weight_entry(prefix + "attn_norm", "F32", _WIDTH)
    yield weight_entry(prefix + "attn_qkv", "Q8_0", _WIDTH, qkv_width)
    yield weight_entry(prefix + "attn_gate", "Q8_0", _WIDTH, _DELTA_VALUE_WIDTH)
    yield weight_entry(prefix + "ssm_alpha", "F32", _WIDTH, _DELTA_VALUE_HEADS)
    yield weight_entry(prefix + "ssm_beta", "F32", _WIDTH, _DELTA_VALUE_HEADS)
    for name in ("ssm_a", "ssm_dt.bias"):  # these names do not end in .weight
        yield prefix + name, (_DELTA_VALUE_HEADS,), FORMATS["F32"]
    yield weight_entry(prefix + "ssm_conv1d", "F32", _CONVOLUTION_TAPS, qkv_width)
    yield weight_entry(prefix + "ssm_norm", "F32", _DELTA_HEAD_SIZE)
    yield weight_entry(prefix + "ssm_out", "Q8_0", _DELTA_VALUE_WIDTH, _WIDTH)


def _moe(prefix: str, experts: int, *, router_format: str, down_format: str) -> Iterator[Entry]:
    yield weight_entry(prefix + "post_attention_norm", "F32", _WIDTH)
    yield weight_entry(prefix + "ffn_gate_inp", router_format, _WIDTH, experts)
    yield weight_entry(prefix + "ffn_gate_inp_shexp", router_format, _WIDTH)
    yield weight_entry(prefix + "ffn_gate_shexp", "Q8_0", _WIDTH, _EXPERT_WIDTH)
    yield weight_entry(prefix + "ffn_up_shexp", "Q8_0", _WIDTH, _EXPERT_WIDTH)
    yield weight_entry(prefix + "ffn_down_shexp", "Q8_0", _EXPERT_WIDTH, _WIDTH)
    yield weight_entry(prefix + "ffn_down_exps", down_format, _EXPERT_WIDTH, _WIDTH, experts)
    yield weight_entry(prefix + "ffn_gate_exps", "Q4_K", _WIDTH, _EXPERT_WIDTH, experts)
    yield weight_entry(prefix + "ffn_up_exps", "Q4_K", _WIDTH, _EXPERT_WIDTH, experts)


def _model(layers: int, experts: int) -> Iterator[Entry]:
    yield weight_entry("output", "Q6_K", _WIDTH, VOCABULARY)
    yield weight_entry("output_norm", "F32", _WIDTH)
    yield weight_entry("token_embd", "Q8_0", _WIDTH, VOCABULARY)
    for layer in range(layers):
        prefix = f"blk.{layer}."
        if (layer + 1) % _ATTENTION_INTERVAL == 0:
            yield from _attention(prefix)
        else:
            yield from _delta_net(prefix)
        down_format = "Q6_K" if layer in _LAYERS_WITH_Q6_K_DOWN else "Q5_K"
        yield from _moe(prefix, experts, router_format="F32", down_format=down_format)


def _draft_layer(prefix: str, experts: int) -> Iterator[Entry]:
    yield weight_entry(prefix + "nextn.eh_proj", "Q8_0", 2 * _WIDTH, _WIDTH)
    for name in ("enorm", "hnorm", "shared_head_norm"):
        yield weight_entry(f"{prefix}nextn.{name}", "F32", _WIDTH)
    yield from _attention(prefix)
    yield from _moe(prefix, experts, router_format="BF16", down_format="Q5_K")


def tensors(layers: int, experts: int, *, draft: bool) -> list[RandomTensor]:
    """Returns the tensors of a model. With `draft`, those of its MTP layer follow."""
    entries = list(_model(layers, experts))
    if draft:
        entries += _draft_layer(f"blk.{layers}.", experts)
    return with_spreads(entries, _GAINS)


def metadata(layers: int, experts: int, *, draft: bool) -> dict[str, object]:
    """Returns the metadata of a model's file. With `draft`, the file also holds the MTP layer."""
    architecture = {
        "block_count": layers + 1 if draft else layers,
        "context_length": _CONTEXT,
        "embedding_length": _WIDTH,
        "full_attention_interval": _ATTENTION_INTERVAL,
        "attention.head_count": _HEADS,
        "attention.head_count_kv": _KV_HEADS,
        "attention.key_length": _HEAD_SIZE,
        "attention.value_length": _HEAD_SIZE,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.dimension_sections": np.array([11, 11, 10, 0], np.int32),
        "rope.dimension_count": 64,
        "rope.freq_base": 1e7,
        "expert_count": experts,
        "expert_used_count": min(EXPERTS_USED, experts),
        "expert_feed_forward_length": _EXPERT_WIDTH,
        "expert_shared_feed_forward_length": _EXPERT_WIDTH,
        "ssm.conv_kernel": _CONVOLUTION_TAPS,
        "ssm.state_size": _DELTA_HEAD_SIZE,
        "ssm.group_count": _DELTA_KEY_HEADS,
        "ssm.time_step_rank": _DELTA_VALUE_HEADS,
        "ssm.inner_size": _DELTA_VALUE_WIDTH,
    }
    if draft:
        architecture["nextn_predict_layers"] = 1
    return {
        "general.architecture": "qwen35moe",
        "general.type": "model",
        "general.name": "random weights",
        "general.file_type": int(LlamaFileType.MOSTLY_Q4_K_M),
        "general.quantization_version": 2,
        "tokenizer.chat_template": CHATML,
        **{f"qwen35moe.{key}": value for key, value in architecture.items()},
        **tokenizer_metadata(),
    }
