"""The metadata and tensors of Qwen3.8-Flash-Next, with the weight types of the published GSQ-RCO IQ3_XXS file."""

import itertools
import math
import string
from collections.abc import Iterator

import attrs
import numpy as np

from strata.kernels.formats import FORMATS, Format
from strata.tokenizer import BYTE_SPELLINGS

WIDTH, STREAMS, RANK, FF, VOCABULARY, MERGES, USED = 2560, 4, 320, 640, 248320, 247587, 10
WIDE = WIDTH * STREAMS

# The routed experts' type in each of the 48 layers.
_GATE_UP = [
    {"a": "IQ2_XXS", "b": "IQ2_XS", "c": "IQ2_S", "d": "IQ3_XXS", "e": "IQ3_S"}[letter]
    for letter in "bababbaaebbacabcacebeceeebcaeceaeeeddecbcdceddcd"
]
_IQ4_NL_DOWN = (0, 2, 4, 28, 29, 30, 31, 32, 34, 35, 37, 38, 39, 42, 43, 44, 46, 47)
# How many dense matrices of each role have which type. Which layer has which is not published, and invented here.
_MIXES = {
    "qkv": {"Q6_K": 14, "IQ4_XS": 11, "Q4_K": 8, "Q5_K": 3},
    "z": {"IQ4_XS": 11, "IQ3_S": 10, "Q4_K": 7, "Q6_K": 5, "Q5_K": 3},
    "ssm_out": {"Q6_K": 19, "IQ4_XS": 6, "Q4_K": 4, "Q5_K": 4, "IQ3_S": 3},
    "q": {"IQ4_XS": 4, "Q6_K": 4, "Q4_K": 3, "IQ3_S": 1},
    "kv": {"Q6_K": 15, "IQ4_XS": 4, "Q4_K": 3, "Q5_K": 1, "IQ3_S": 1},
    "o": {"Q6_K": 10, "Q5_K": 1, "Q4_K": 1},
    "shexp": {"IQ3_S": 40, "IQ4_XS": 31, "Q4_K": 19, "Q6_K": 4, "Q5_K": 2},
    "shexp_down": {"IQ4_NL": 40, "Q2_0": 8},
}
_SPECIAL = {
    248044: "<|endoftext|>",
    248045: "<|im_start|>",
    248046: "<|im_end|>",
    248056: "<|image_pad|>",
    248058: "<tool_call>",
    248059: "</tool_call>",
    248066: "<tool_response>",
    248067: "</tool_response>",
    248068: "<think>",
    248069: "</think>",
}
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


@attrs.frozen
class Random:
    """A tensor to draw: F32 uniformly from `spread`, or any other type with the RMS `spread[1]`."""

    name: str
    shape: tuple[int, ...]
    format: Format
    spread: tuple[float, float]


class Tensors:
    """Gains keep each branch's output well under the embedding, so that tokens stay distinct at depth."""

    def __init__(self, experts: int) -> None:
        self._experts = experts
        self._types = {
            role: itertools.cycle(
                [name for _, name in sorted((k / n, name) for name, n in mix.items() for k in range(n))]
            )
            for role, mix in _MIXES.items()
        }

    def _matrix(self, name: str, shape: tuple[int, ...], kind: str, gain: float = 1.0) -> Random:
        format = FORMATS[next(self._types[kind]) if kind in self._types else kind]
        return Random(f"{name}.weight", shape, format, (0, gain / math.sqrt(shape[0])))

    def _norm(self, name: str, size: int) -> Random:
        return Random(f"{name}.weight", (size,), FORMATS["F32"], (0.9, 1.1))

    def _mixer(self, p: str) -> Iterator[Random]:
        yield self._norm(p + "norm", WIDE)
        yield self._matrix(p + "down", (WIDE, RANK), "BF16", 4)
        yield self._matrix(p + "up", (RANK, WIDE), "BF16")

    def _attention(self, b: str) -> Iterator[Random]:
        yield self._matrix(b + "attn_q", (WIDTH, 12288), "q")
        yield from (self._matrix(b + name, (WIDTH, 512), "kv") for name in ("attn_k", "attn_v"))
        yield self._matrix(b + "attn_output", (6144, WIDTH), "o")
        yield from (self._norm(b + name, 256) for name in ("attn_q_norm", "attn_k_norm"))
        yield self._matrix(b + "indexer.q_proj", (WIDTH, 512), "BF16")
        yield self._matrix(b + "indexer.k_proj", (WIDTH, 128), "BF16")
        yield from (self._norm(b + name, 128) for name in ("indexer.q_norm", "indexer.k_norm"))

    def _delta_net(self, b: str) -> Iterator[Random]:
        yield self._matrix(b + "attn_qkv", (WIDTH, 10240), "qkv")
        yield self._matrix(b + "attn_gate", (WIDTH, 6144), "z")
        yield from (self._matrix(b + name, (WIDTH, 48), "BF16") for name in ("ssm_alpha", "ssm_beta"))
        yield Random(b + "ssm_a", (48,), FORMATS["F32"], (-2.0, -0.05))
        yield Random(b + "ssm_dt.bias", (48,), FORMATS["F32"], (-3.0, 0.0))
        yield Random(b + "ssm_conv1d.weight", (4, 10240), FORMATS["F32"], (-0.5, 0.5))
        yield self._norm(b + "ssm_norm", 128)
        yield self._matrix(b + "ssm_out", (6144, WIDTH), "ssm_out", 0.25)

    def _ngrams(self, b: str) -> Iterator[Random]:
        yield self._matrix(b + "ple_key", (WIDTH, WIDE), "BF16")
        yield self._matrix(b + "ple_value", (WIDTH, WIDTH), "BF16")
        yield self._matrix(b + "ple_conv1d", (4, WIDE), "F16", 0.2)
        yield from (self._norm(f"{b}ple_norm_{name}", WIDE) for name in ("key", "query", "conv"))

    def _moe(self, b: str, gate_up: str, down: str) -> Iterator[Random]:
        yield self._matrix(b + "ffn_gate_inp", (WIDTH, self._experts), "BF16", 4)
        yield self._matrix(b + "ffn_gate_inp_shexp", (WIDTH,), "BF16")
        yield from (self._matrix(b + name, (WIDTH, FF), "shexp", 2) for name in ("ffn_gate_shexp", "ffn_up_shexp"))
        yield self._matrix(b + "ffn_down_shexp", (FF, WIDTH), "shexp_down", 0.25)
        yield self._matrix(b + "ffn_down_exps", (FF, WIDTH, self._experts), down, 0.5)
        yield from (
            self._matrix(b + name, (WIDTH, FF, self._experts), gate_up, 2) for name in ("ffn_gate_exps", "ffn_up_exps")
        )

    def _mixers(self, b: str) -> Iterator[Random]:
        for p in (b + "hc_attn_", b + "hc_ffn_"):
            yield from self._mixer(p)
            yield self._matrix(p + "inject", (WIDE, STREAMS), "BF16", 2)

    def model(self, layers: int, table_rows: int) -> Iterator[Random]:
        """The n-gram table comes last."""
        yield self._matrix("output", (WIDTH, VOCABULARY), "Q5_K", 4)
        yield from self._mixer("output_hc_")
        yield Random("token_embd.weight", (WIDTH, VOCABULARY), FORMATS["IQ3_S"], (0, 1.0))
        for i in range(layers):
            b = f"blk.{i}."
            yield from self._mixers(b)
            yield from self._attention(b) if i % 4 == 3 else self._delta_net(b)
            yield from self._ngrams(b) if i == 1 else ()
            yield from self._moe(b, _GATE_UP[i % 48], "IQ4_NL" if i % 48 in _IQ4_NL_DOWN else "Q2_0")
        yield Random("per_layer_token_embd.weight", (160, table_rows), FORMATS["IQ4_NL"], (0, 1.0))


class DraftTensors(Tensors):
    """The published MTP file that shares the model's embedding and head: Q8_0, but for the routers and the indexer."""

    def _matrix(self, name: str, shape: tuple[int, ...], kind: str, gain: float = 1.0) -> Random:
        return super()._matrix(name, shape, "BF16" if "indexer" in name or "gate_inp" in name else "Q8_0", gain)

    def layer(self, index: int) -> Iterator[Random]:
        b = f"blk.{index}."
        yield self._matrix(b + "nextn.eh_proj", (2 * WIDTH, WIDTH), "Q8_0")
        yield from (self._norm(b + "nextn.enorm", WIDTH), self._norm(b + "nextn.hnorm", WIDE))
        yield from self._mixer(b + "nextn.hc_head_")
        yield from (*self._mixers(b), *self._attention(b), *self._moe(b, "Q8_0", "Q8_0"))


def _tokenizer() -> dict[str, object]:
    """A working byte-level BPE with the real counts, and the real ids of the chat tokens."""
    letters = string.ascii_lowercase
    every = (
        first + "".join(rest)
        for n in (1, 2, 3)
        for rest in itertools.product(letters, repeat=n)
        for first in "Ġ" + letters
    )
    words = list(itertools.islice(every, MERGES))
    tokens = [*BYTE_SPELLINGS.values(), *words]
    tokens += [f"_{i}" for i in range(len(tokens), min(_SPECIAL))]
    kinds = [1] * len(tokens) + [5] * (VOCABULARY - len(tokens))
    tokens += [f"[PAD{i}]" for i in range(len(tokens), VOCABULARY)]
    for id, text in _SPECIAL.items():
        tokens[id], kinds[id] = text, 3 if "|" in text else 4
    return {
        "model": "gpt2",
        "pre": "qwen35",
        "tokens": tokens,
        "token_type": np.array(kinds, np.int32),
        "merges": [f"{word[:-1]} {word[-1]}" for word in words],
        "eos_token_id": 248046,
        "bos_token_id": 248044,
        "padding_token_id": 248044,
        "add_bos_token": False,
    }


def metadata(layers: int, experts: int, head_sizes: list[int], draft: bool = False) -> dict[str, object]:
    architecture = {
        "block_count": layers,
        "context_length": 262144,
        "embedding_length": WIDTH,
        "full_attention_interval": 4,
        "attention.head_count": 24,
        "attention.head_count_kv": 2,
        "attention.key_length": 256,
        "attention.value_length": 256,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.indexer.head_count": 4,
        "attention.indexer.key_length": 128,
        "attention.indexer.top_k": 2048,
        "attention.compress_ratios": np.array([4 * (i % 4 == 3) for i in range(layers)], np.int32),
        "rope.dimension_sections": np.array([11, 11, 10, 0], np.int32),
        "rope.dimension_count": 64,
        "rope.freq_base": 1e7,
        "expert_count": experts,
        "expert_used_count": min(USED, experts),
        "expert_feed_forward_length": FF,
        "expert_shared_feed_forward_length": FF,
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": 16,
        "ssm.time_step_rank": 48,
        "ssm.inner_size": 6144,
        "hyper_connection.count": STREAMS,
        "hyper_connection.low_rank": RANK,
        "ple.layers": np.array([1], np.int32),
        "ple.ngram_size": 3,
        "ple.heads_per_ngram": 8,
        "ple.conv_kernel": 4,
        "ple.eos_token_id": 248044,
        "ple.image_token_id": 248056,
        "embedding_length_per_layer_input": 160,
        "ple.layer_multipliers": np.array([23703573157769, 20109073645365, 8052911324071], np.uint64),
        "ple.head_offsets": np.cumsum([0, *head_sizes[:-1]]).astype(np.uint64),
        "ple.head_vocab_sizes": np.array(head_sizes, np.uint64),
    }
    if draft:
        ratios = np.array([*(4 * (i % 4 == 3) for i in range(layers)), 4], np.int32)
        architecture |= {"block_count": layers + 1, "nextn_predict_layers": 1, "attention.compress_ratios": ratios}
    return {
        "general.architecture": "qwen4exp",
        "general.type": "model",
        "general.name": "random weights",
        "general.file_type": 23,
        "general.quantization_version": 2,
        "tokenizer.chat_template": CHATML,
        **{f"qwen4exp.{key}": value for key, value in architecture.items()},
        **{f"tokenizer.ggml.{key}": value for key, value in _tokenizer().items()},
    }
