"""Tiny models with seeded weights and odd shapes. oracles/tiny_logits.py runs the same weights in transformers."""

import math
import re

import gguf
import numpy as np

from strata.benchmarks.flash_next import CHATML
from strata.benchmarks.gguf_layout import lay_out
from strata.kernels.formats import FORMATS
from strata.text.tokenizer import BYTE_SPELLINGS

MERGES = ["t h", "th e", "Ġ the", "i n", "e r", "1 2"]
SPECIAL = {"<|endoftext|>": 3, "<|im_start|>": 3, "<|im_end|>": 3, "<think>": 4, "</think>": 4}
TOKENS = [*BYTE_SPELLINGS.values(), *(merge.replace(" ", "") for merge in MERGES), *SPECIAL]
VOCABULARY, END_OF_TEXT, END_OF_TURN = len(TOKENS), TOKENS.index("<|endoftext|>"), TOKENS.index("<|im_end|>")

GRANITE = {
    "block_count": 2,
    "embedding_length": 96,
    "feed_forward_length": 96,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
    "rope.freq_base": 5000.0,
    "expert_count": 12,
    "expert_used_count": 3,
    "attention.scale": 0.25,
    "embedding_scale": 6.0,
    "residual_scale": 0.5,
    "logit_scale": 0.5,
}
QWEN = {
    "block_count": 3,
    "full_attention_interval": 3,
    "embedding_length": 96,
    "hyper_connection.count": 3,
    "hyper_connection.low_rank": 12,
    "attention.head_count": 6,
    "attention.head_count_kv": 2,
    "attention.key_length": 48,
    "attention.indexer.head_count": 6,
    "attention.indexer.key_length": 24,
    "attention.indexer.top_k": 39,
    "attention.compress_ratios": np.array([0, 0, 3], np.int32),
    "rope.dimension_count": 12,
    "rope.freq_base": 10000.0,
    "expert_count": 12,
    "expert_used_count": 3,
    "expert_feed_forward_length": 40,
    "expert_shared_feed_forward_length": 64,
    "ssm.conv_kernel": 3,
    "ssm.state_size": 16,
    "ssm.group_count": 2,
    "ssm.time_step_rank": 6,
    "ssm.inner_size": 6 * 24,
    "embedding_length_per_layer_input": 16,
    "ple.layers": np.array([1], np.int32),
    "ple.ngram_size": 4,
    "ple.heads_per_ngram": 2,
    "ple.conv_kernel": 3,
    "ple.eos_token_id": END_OF_TEXT,
    "ple.layer_multipliers": np.array([23703573157769, 20109073645365, 8052911324071, 912345678901], np.uint64),
    "ple.head_vocab_sizes": np.array([11, 13, 17, 19, 23, 29], np.uint64),
    "ple.head_offsets": np.array([0, 11, 24, 41, 60, 83], np.uint64),
}
# These two borrow their shapes, so that the emulator has fewer kernels to build.
QWEN3 = {key: value for key, value in GRANITE.items() if "scale" not in key}
QWEN3 |= {"attention.key_length": 24, "expert_feed_forward_length": 96}
QWEN35 = {key: value for key, value in QWEN.items() if not re.search("hyper|indexer|compress|ple|per_layer", key)}


class Draw(dict):
    """Tensors in NumPy's axis order, exact in both F16 and BF16."""

    def __init__(self, seed):
        self.random = np.random.RandomState(seed)  # its streams are frozen, unlike Generator's

    def matrix(self, name, *shape, gain=1.0):
        unit = 2.0 ** round(math.log2(gain / math.sqrt(shape[-1]) / 32))
        self[f"{name}.weight"] = (np.round(self.random.standard_normal(shape) * 32) * unit).astype(np.float32)

    def vector(self, name, size, low=0.7, high=1.3):
        self[name] = self.random.uniform(low, high, size).astype(np.float32)

    def experts(self, b, ff):
        self.matrix(b + "ffn_gate_inp", 12, 96, gain=3)
        self.matrix(b + "ffn_gate_exps", 12, ff, 96, gain=2)
        self.matrix(b + "ffn_up_exps", 12, ff, 96)
        self.matrix(b + "ffn_down_exps", 12, 96, ff)

    def mixer(self, p, injects=True):
        self.vector(p + "norm.weight", 288)
        self.matrix(p + "down", 12, 288, gain=4)
        self.matrix(p + "up", 288, 12)
        if injects:
            self.matrix(p + "inject", 3, 288, gain=2)

    def qwen_layer(self, b):
        self.mixer(b + "hc_attn_")
        self.mixer(b + "hc_ffn_")
        self.shared_experts(b)

    def shared_experts(self, b):
        self.experts(b, 40)
        for name, rows in {"ffn_gate_shexp": 64, "ffn_up_shexp": 64, "ffn_gate_inp_shexp": 1}.items():
            self.matrix(b + name, rows, 96, gain=2)
        self.matrix(b + "ffn_down_shexp", 96, 64)

    def delta_net(self, b):
        for name, rows in {"attn_qkv": 208, "attn_gate": 144, "ssm_alpha": 6, "ssm_beta": 6}.items():
            self.matrix(b + name, rows, 96, gain=2)
        self.matrix(b + "ssm_out", 96, 144)
        self.matrix(b + "ssm_conv1d", 208, 3)
        self.vector(b + "ssm_a", 6, -1, -0.02)
        self.vector(b + "ssm_dt.bias", 6, -3, 0)
        self.vector(b + "ssm_norm.weight", 24)

    def sparse_attention(self, b):
        for name, rows in {
            "attn_q": 576,
            "attn_k": 96,
            "attn_v": 96,
            "indexer.q_proj": 144,
            "indexer.k_proj": 24,
        }.items():
            self.matrix(b + name, rows, 96, gain=2)
        self.matrix(b + "attn_output", 96, 288, gain=4)
        for name, size in {"attn_q_norm": 48, "attn_k_norm": 48, "indexer.q_norm": 24, "indexer.k_norm": 24}.items():
            self.vector(f"{b}{name}.weight", size)


def granite_tensors():
    draw = Draw(1)
    draw.matrix("token_embd", VOCABULARY, 96)
    draw.vector("output_norm.weight", 96)
    for b in ("blk.0.", "blk.1."):
        for name, rows in {"attn_q": 96, "attn_k": 48, "attn_v": 48, "attn_output": 96}.items():
            draw.matrix(b + name, rows, 96, gain=1.5)
        draw.vector(b + "attn_norm.weight", 96)
        draw.vector(b + "ffn_norm.weight", 96)
        draw.experts(b, 96)
    return draw


def qwen_tensors():
    draw = Draw(2)
    draw.matrix("token_embd", VOCABULARY, 96, gain=10)
    draw.matrix("output", VOCABULARY, 96, gain=4)
    draw.mixer("output_hc_", injects=False)
    for b in ("blk.0.", "blk.1.", "blk.2."):
        draw.qwen_layer(b)
    for b in ("blk.0.", "blk.1."):
        draw.delta_net(b)
    draw.sparse_attention("blk.2.")
    for name, shape in {"ple_key": (288, 96), "ple_value": (96, 96), "ple_conv1d": (288, 3)}.items():
        draw.matrix("blk.1." + name, *shape)
    for name in ("key", "query", "conv"):
        draw.vector(f"blk.1.ple_norm_{name}.weight", 288)
    draw.matrix("per_layer_token_embd", 128, 16, gain=4)
    return draw


def qwen3_tensors():
    draw = granite_tensors()
    draw.matrix("token_embd", VOCABULARY, 96, gain=10)
    draw.matrix("output", VOCABULARY, 96, gain=4)
    for name in ("blk.0.attn_q", "blk.0.attn_k", "blk.1.attn_q", "blk.1.attn_k"):
        draw.vector(f"{name}_norm.weight", 24, 0.5, 1.3)
    return draw


def qwen35_tensors():
    draw = Draw(4)
    draw.matrix("token_embd", VOCABULARY, 96, gain=10)
    draw.matrix("output", VOCABULARY, 96, gain=4)
    draw.vector("output_norm.weight", 96)
    for b in ("blk.0.", "blk.1.", "blk.2."):
        draw.sparse_attention(b) if b == "blk.2." else draw.delta_net(b)
        draw.vector(b + "attn_norm.weight", 96)
        draw.vector(b + "post_attention_norm.weight", 96)
        draw.shared_experts(b)
    return {name: values for name, values in draw.items() if "indexer" not in name}


def draft_tensors():
    draw = Draw(3)
    draw.qwen_layer("blk.3.")
    draw.sparse_attention("blk.3.")
    draw.mixer("blk.3.nextn.hc_head_", injects=False)
    draw.matrix("blk.3.nextn.eh_proj", 96, 192)
    draw.vector("blk.3.nextn.enorm.weight", 96)
    draw.vector("blk.3.nextn.hnorm.weight", 288)
    return draw


DRAFT = {
    "qwen4exp.block_count": 4,
    "qwen4exp.nextn_predict_layers": 1,
    "qwen4exp.attention.compress_ratios": np.array([0, 0, 3, 3], np.int32),
}
MODELS = {
    "granitemoe": (GRANITE, granite_tensors),
    "qwen3moe": (QWEN3, qwen3_tensors),
    "qwen35moe": (QWEN35, qwen35_tensors),
    "qwen4exp": (QWEN, qwen_tensors),
}


def merged(tensors):
    """The form that newer converters write."""
    stacks = [("attn_qkv", "attn_gate", "attn_qkv_gate"), ("ssm_beta", "ssm_alpha", "ssm_beta_alpha")]
    stacks += [(f"hc_{x}_down", f"hc_{x}_inject", f"hc_{x}_down_inject") for x in ("attn", "ffn")]
    stacks += [("ffn_gate_exps", "ffn_up_exps", "ffn_gate_up_exps"), ("attn_q", "attn_k", "attn_v", "attn_qkv")]
    tensors = dict(tensors)
    for layer in range(3):
        for names in stacks:
            *parts, whole = (f"blk.{layer}.{name}.weight" for name in names)
            if parts[0] in tensors:
                tensors[whole] = np.concatenate([tensors.pop(part) for part in parts], axis=-2)
    return tensors


def described(architecture):
    keys = {**MODELS[architecture][0], "context_length": 1024, "attention.layer_norm_rms_epsilon": 1e-6}
    return {
        "general.architecture": architecture,
        **{f"{architecture}.{key}": value for key, value in keys.items()},
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen35",
        "tokenizer.ggml.tokens": TOKENS,
        "tokenizer.ggml.token_type": np.array([SPECIAL.get(token, 1) for token in TOKENS], np.int32),
        "tokenizer.ggml.merges": MERGES,
        "tokenizer.ggml.eos_token_id": END_OF_TURN,
        "tokenizer.chat_template": CHATML,
    }


def write(path, architecture, *, kind="F16", shards=1, change=dict, metadata=()):
    """Returns the files. Matrices are of type `kind`, or F16 where a row is no whole number of its blocks."""
    tensors = change(MODELS[architecture][1]())

    def format_of(values):
        fits = values.shape[-1] % FORMATS[kind].block_weights == 0
        return FORMATS["F32" if values.ndim == 1 else kind if fits else "F16"]

    entries = [(name, values.shape[::-1], format_of(values)) for name, values in tensors.items()]
    layouts = lay_out(path, described(architecture) | dict(metadata), [entries[n::shards] for n in range(shards)])
    for layout in layouts:
        with layout.path.open("wb") as file:
            file.write(layout.header)
            for tensor in layout.tensors:
                file.seek(tensor.offset)
                file.write(gguf.quantize(tensors[tensor.name], gguf.GGMLQuantizationType(tensor.format.id)).tobytes())
    return [layout.path for layout in layouts]


def write_sparse(path, metadata, entries):
    """A header, and tensors of zeros that take no room."""
    (layout,) = lay_out(path, metadata, [entries])
    with path.open("wb") as file:
        file.write(layout.header)
        file.truncate(layout.size_bytes)
    return path


def write_draft(path, shared=True):
    """The tiny Qwen's MTP file, with or without its own copy of the embedding and the head."""

    def tensors(model):
        return draft_tensors() | {name: model[name] for name in ("token_embd.weight", "output.weight") if not shared}

    return write(path, "qwen4exp", change=tensors, metadata=DRAFT)[0]
