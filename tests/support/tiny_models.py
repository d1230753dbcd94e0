"""Tiny models with seeded weights and odd shapes. oracles/tiny_logits.py runs the same weights in transformers."""

import math
import re

import gguf
import numpy as np

from strata.benchmarks.gguf_layout import lay_out
from strata.benchmarks.qwen_tokenizer import CHATML
from strata.kernels.formats import FORMATS
from strata.text.tokenizer import BYTE_SPELLINGS

MERGES = ["t h", "th e", "Ġ the", "i n", "e r", "1 2"]
SPECIAL = {"<|endoftext|>": 3, "<|im_start|>": 3, "<|im_end|>": 3, "<think>": 4, "</think>": 4}  # GGUF token types
TOKENS = [*BYTE_SPELLINGS.values(), *(merge.replace(" ", "") for merge in MERGES), *SPECIAL]
VOCABULARY = len(TOKENS)
END_OF_TEXT = TOKENS.index("<|endoftext|>")
END_OF_TURN = TOKENS.index("<|im_end|>")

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
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 16.0, "rope.scaling.original_context_length": 128}

# The sizes that follow from those keys.
WIDTH = 96
EXPERTS = 12
STREAMS = QWEN["hyper_connection.count"]
RESIDUAL_WIDTH = STREAMS * WIDTH
QWEN_BLOCKS = ("blk.0.", "blk.1.", "blk.2.")  # The last has attention, and the others DeltaNet.


class RandomTensors(dict):
    """Seeded tensors by name, in NumPy's axis order. Matrices are exact in both F16 and BF16.

    The stored logits depend on the order of the draws, so a change to that order needs new oracles.
    """

    def __init__(self, seed):
        self._random = np.random.RandomState(seed)  # Its streams are frozen, unlike Generator's.

    def matrix(self, name, *shape, gain=1.0):
        """Adds small whole multiples of a power of two, scaled so that a product has about `gain` times its input."""
        steps_per_sigma = 32
        step = 2.0 ** round(math.log2(gain / math.sqrt(shape[-1]) / steps_per_sigma))
        steps = np.round(self._random.standard_normal(shape) * steps_per_sigma)
        self[f"{name}.weight"] = (steps * step).astype(np.float32)

    def vector(self, name, size, low=0.7, high=1.3):
        self[name] = self._random.uniform(low, high, size).astype(np.float32)

    def embedding_and_head(self):
        self.matrix("token_embd", VOCABULARY, WIDTH, gain=10)
        self.matrix("output", VOCABULARY, WIDTH, gain=4)

    def experts(self, prefix, ff):
        self.matrix(prefix + "ffn_gate_inp", EXPERTS, WIDTH, gain=3)
        self.matrix(prefix + "ffn_gate_exps", EXPERTS, ff, WIDTH, gain=2)
        self.matrix(prefix + "ffn_up_exps", EXPERTS, ff, WIDTH)
        self.matrix(prefix + "ffn_down_exps", EXPERTS, WIDTH, ff)

    def routed_and_shared_experts(self, prefix):
        self.experts(prefix, QWEN["expert_feed_forward_length"])
        ff = QWEN["expert_shared_feed_forward_length"]
        for name, rows in {"ffn_gate_shexp": ff, "ffn_up_shexp": ff, "ffn_gate_inp_shexp": 1}.items():
            self.matrix(prefix + name, rows, WIDTH, gain=2)
        self.matrix(prefix + "ffn_down_shexp", WIDTH, ff)

    def mixer(self, prefix, *, injects=True):
        rank = QWEN["hyper_connection.low_rank"]
        self.vector(prefix + "norm.weight", RESIDUAL_WIDTH)
        self.matrix(prefix + "down", rank, RESIDUAL_WIDTH, gain=4)
        self.matrix(prefix + "up", RESIDUAL_WIDTH, rank)
        if injects:
            self.matrix(prefix + "inject", STREAMS, RESIDUAL_WIDTH, gain=2)

    def mixers_and_experts(self, prefix):
        self.mixer(prefix + "hc_attn_")
        self.mixer(prefix + "hc_ffn_")
        self.routed_and_shared_experts(prefix)

    def delta_net(self, prefix):
        heads = QWEN["ssm.time_step_rank"]
        values = QWEN["ssm.inner_size"]
        channels = 2 * QWEN["ssm.group_count"] * QWEN["ssm.state_size"] + values
        for name, rows in {"attn_qkv": channels, "attn_gate": values, "ssm_alpha": heads, "ssm_beta": heads}.items():
            self.matrix(prefix + name, rows, WIDTH, gain=2)
        self.matrix(prefix + "ssm_out", WIDTH, values)
        self.matrix(prefix + "ssm_conv1d", channels, QWEN["ssm.conv_kernel"])
        self.vector(prefix + "ssm_a", heads, low=-1, high=-0.02)
        self.vector(prefix + "ssm_dt.bias", heads, low=-3, high=0)
        self.vector(prefix + "ssm_norm.weight", values // heads)

    def sparse_attention(self, prefix):
        head_size = QWEN["attention.key_length"]
        index_size = QWEN["attention.indexer.key_length"]
        queries = QWEN["attention.head_count"] * head_size
        keys = QWEN["attention.head_count_kv"] * head_size
        projections = {
            "attn_q": 2 * queries,  # with the gates
            "attn_k": keys,
            "attn_v": keys,
            "indexer.q_proj": QWEN["attention.indexer.head_count"] * index_size,
            "indexer.k_proj": index_size,
        }
        for name, rows in projections.items():
            self.matrix(prefix + name, rows, WIDTH, gain=2)
        self.matrix(prefix + "attn_output", WIDTH, queries, gain=4)
        for name in ("attn_q_norm", "attn_k_norm"):
            self.vector(f"{prefix}{name}.weight", head_size)
        for name in ("indexer.q_norm", "indexer.k_norm"):
            self.vector(f"{prefix}{name}.weight", index_size)

    def token_mixer(self, prefix):
        if prefix == QWEN_BLOCKS[-1]:
            self.sparse_attention(prefix)
        else:
            self.delta_net(prefix)

    def ngrams(self, prefix):
        head_size = QWEN["embedding_length_per_layer_input"]
        embedding_width = len(QWEN["ple.head_offsets"]) * head_size
        self.matrix(prefix + "ple_key", RESIDUAL_WIDTH, embedding_width)
        self.matrix(prefix + "ple_value", WIDTH, embedding_width)
        self.matrix(prefix + "ple_conv1d", RESIDUAL_WIDTH, QWEN["ple.conv_kernel"])
        for name in ("key", "query", "conv"):
            self.vector(f"{prefix}ple_norm_{name}.weight", RESIDUAL_WIDTH)
        self.matrix("per_layer_token_embd", 128, head_size, gain=4)


def granite_tensors():
    tensors = RandomTensors(seed=1)
    tensors.matrix("token_embd", VOCABULARY, WIDTH)
    tensors.vector("output_norm.weight", WIDTH)
    for prefix in ("blk.0.", "blk.1."):
        for name, rows in {"attn_q": WIDTH, "attn_k": WIDTH // 2, "attn_v": WIDTH // 2, "attn_output": WIDTH}.items():
            tensors.matrix(prefix + name, rows, WIDTH, gain=1.5)
        tensors.vector(prefix + "attn_norm.weight", WIDTH)
        tensors.vector(prefix + "ffn_norm.weight", WIDTH)
        tensors.experts(prefix, GRANITE["feed_forward_length"])
    return tensors


def qwen_tensors():
    tensors = RandomTensors(seed=2)
    tensors.embedding_and_head()
    tensors.mixer("output_hc_", injects=False)
    for prefix in QWEN_BLOCKS:
        tensors.mixers_and_experts(prefix)
    for prefix in QWEN_BLOCKS:
        tensors.token_mixer(prefix)
    tensors.ngrams("blk.1.")
    return tensors


def qwen3_tensors():
    tensors = granite_tensors()
    tensors.embedding_and_head()
    for name in ("blk.0.attn_q", "blk.0.attn_k", "blk.1.attn_q", "blk.1.attn_k"):
        tensors.vector(f"{name}_norm.weight", QWEN3["attention.key_length"], low=0.5, high=1.3)
    return tensors


def qwen35_tensors():
    tensors = RandomTensors(seed=4)
    tensors.embedding_and_head()
    tensors.vector("output_norm.weight", WIDTH)
    for prefix in QWEN_BLOCKS:
        tensors.token_mixer(prefix)
        tensors.vector(prefix + "attn_norm.weight", WIDTH)
        tensors.vector(prefix + "post_attention_norm.weight", WIDTH)
        tensors.routed_and_shared_experts(prefix)
    return {name: values for name, values in tensors.items() if "indexer" not in name}


def draft_tensors():
    tensors = RandomTensors(seed=3)
    tensors.mixers_and_experts("blk.3.")
    tensors.sparse_attention("blk.3.")
    tensors.mixer("blk.3.nextn.hc_head_", injects=False)
    tensors.matrix("blk.3.nextn.eh_proj", WIDTH, 2 * WIDTH)
    tensors.vector("blk.3.nextn.enorm.weight", WIDTH)
    tensors.vector("blk.3.nextn.hnorm.weight", RESIDUAL_WIDTH)
    return tensors


def qwen35_draft_tensors():
    tensors = RandomTensors(seed=8)
    tensors.sparse_attention("blk.3.")
    tensors.routed_and_shared_experts("blk.3.")
    tensors.matrix("blk.3.nextn.eh_proj", WIDTH, 2 * WIDTH)
    for name in ("attn_norm", "post_attention_norm", "nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm"):
        tensors.vector(f"blk.3.{name}.weight", WIDTH)
    return {name: values for name, values in tensors.items() if "indexer" not in name}


QWEN35_DRAFT = {"qwen35moe.block_count": 4, "qwen35moe.nextn_predict_layers": 1}
DRAFT = {
    "qwen4exp.block_count": 4,
    "qwen4exp.nextn_predict_layers": 1,
    "qwen4exp.attention.compress_ratios": np.array([0, 0, 3, 3], np.int32),
}
# The keys of each architecture, and the function that makes its tensors.
MODELS = {
    "granitemoe": (GRANITE, granite_tensors),
    "qwen3moe": (QWEN3, qwen3_tensors),
    "qwen35moe": (QWEN35, qwen35_tensors),
    "qwen4exp": (QWEN, qwen_tensors),
}


# The tensors that newer converters stack into one.
STACKS = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
    "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
}


def merged(tensors):
    """Returns the tensors in the form that newer converters write."""
    tensors = dict(tensors)
    for prefix in QWEN_BLOCKS:
        for whole, names in STACKS.items():
            parts = [f"{prefix}{name}.weight" for name in names]
            if parts[0] in tensors:
                tensors[f"{prefix}{whole}.weight"] = np.concatenate([tensors.pop(part) for part in parts], axis=-2)
    return tensors


def described(architecture):
    """Returns the metadata of a tiny model's file."""
    own_keys, _ = MODELS[architecture]
    keys = {**own_keys, "context_length": 1024, "attention.layer_norm_rms_epsilon": 1e-6}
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
    """Writes a tiny model and returns its files. `change` takes the tensors, and returns those to write.

    Matrices have the format `kind`, or F16 where a row is no whole number of its blocks.
    """
    _, make_tensors = MODELS[architecture]
    tensors = change(make_tensors())

    def format_of(values):
        if values.ndim == 1:
            return FORMATS["F32"]
        is_whole_blocks = values.shape[-1] % FORMATS[kind].block_weights == 0
        return FORMATS[kind if is_whole_blocks else "F16"]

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
    """Writes a header, and tensors of zeros that take no room on the drive."""
    (layout,) = lay_out(path, metadata, [entries])
    with path.open("wb") as file:
        file.write(layout.header)
        file.truncate(layout.size_bytes)
    return path


def write_draft(path, shared=True):
    """Writes the tiny Flash-Next's MTP file. Unless `shared`, it has its own copy of the embedding and the head."""

    def tensors(model):
        copies = () if shared else ("token_embd.weight", "output.weight")
        return draft_tensors() | {name: model[name] for name in copies}

    return write(path, "qwen4exp", change=tensors, metadata=DRAFT)[0]


def write_qwen35_draft(path):
    """Writes the tiny Qwen3.5's MTP file as llama.cpp's converter does, with copies of the embedding and the head."""

    def tensors(model):
        return qwen35_draft_tensors() | {name: values for name, values in model.items() if not name.startswith("blk.")}

    return write(path, "qwen35moe", change=tensors, metadata=QWEN35_DRAFT)[0]


def write_with_draft_layer(folder, architecture):
    """Writes a Qwen model with its MTP layer where it is published: beside Flash-Next, and inside Qwen3.5."""
    path = folder / "m.gguf"
    if architecture == "qwen4exp":
        write_draft(folder / "mtp-m.gguf")
        return write(path, architecture)[0]
    return write(path, architecture, change=lambda model: model | qwen35_draft_tensors(), metadata=QWEN35_DRAFT)[0]
