"""The header of a Qwen3.8-Flash-Next file, without the file: the model's shapes, in the weight types of a Quant."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import attrs
import numpy as np

from strata.files.gguf_header import Entry
from strata.kernels.formats import FORMATS

WIDTH, STREAMS, RANK, FF, VOCABULARY, USED, LAYERS, CONTEXT = 2560, 4, 320, 640, 248320, 10, 48, 262144
WIDE = WIDTH * STREAMS


def mix(**counts: int) -> list[str]:
    """That many of each type, spread evenly."""
    return [name for _, name in sorted((k / n, name) for name, n in counts.items() for k in range(n))]


@attrs.frozen
class Quant:
    """The tensors of each role take its types in turn. A role that has none takes those of "dense"."""

    types: Mapping[str, Sequence[str]]
    experts: int = 512


class Tensors:
    def __init__(self, quant: Quant) -> None:
        self._experts = quant.experts
        self._types = {role: itertools.cycle(types) for role, types in quant.types.items()}

    def _matrices(self, b: str, names: str, role: str, *shape: int) -> Iterator[Entry]:
        """A role may also be a type."""
        for name in names.split():
            kind = role if role in FORMATS else next(self._types.get(role) or self._types["dense"])
            yield f"{b}{name}.weight", shape, FORMATS[kind]

    def _norms(self, b: str, names: str, size: int) -> Iterator[Entry]:
        return self._matrices(b, names, "F32", size)

    def _mixer(self, p: str, injects: bool = True) -> Iterator[Entry]:
        yield from self._norms(p, "norm", WIDE)
        yield from self._matrices(p, "down", "small", WIDE, RANK)
        yield from self._matrices(p, "up", "small", RANK, WIDE)
        yield from self._matrices(p, "inject" * injects, "small", WIDE, STREAMS)

    def _attention(self, b: str) -> Iterator[Entry]:
        yield from self._matrices(b, "attn_q", "q", WIDTH, 12288)
        yield from self._matrices(b, "attn_k attn_v", "kv", WIDTH, 512)
        yield from self._matrices(b, "attn_output", "o", 6144, WIDTH)
        yield from self._norms(b, "attn_q_norm attn_k_norm", 256)
        yield from self._matrices(b, "indexer.q_proj", "BF16", WIDTH, 512)
        yield from self._matrices(b, "indexer.k_proj", "BF16", WIDTH, 128)
        yield from self._norms(b, "indexer.q_norm indexer.k_norm", 128)

    def _delta_net(self, b: str) -> Iterator[Entry]:
        yield from self._matrices(b, "attn_qkv", "qkv", WIDTH, 10240)
        yield from self._matrices(b, "attn_gate", "z", WIDTH, 6144)
        yield from self._matrices(b, "ssm_alpha ssm_beta", "small", WIDTH, 48)
        yield from ((b + name, (48,), FORMATS["F32"]) for name in ("ssm_a", "ssm_dt.bias"))
        yield from self._matrices(b, "ssm_conv1d", "F32", 4, 10240)
        yield from self._norms(b, "ssm_norm", 128)
        yield from self._matrices(b, "ssm_out", "ssm_out", 6144, WIDTH)

    def _ngrams(self, b: str) -> Iterator[Entry]:
        yield from self._matrices(b, "ple_key", "ple_key", WIDTH, WIDE)
        yield from self._matrices(b, "ple_value", "small", WIDTH, WIDTH)
        yield from self._matrices(b, "ple_conv1d", "F16", 4, WIDE)
        yield from self._norms(b, "ple_norm_key ple_norm_query ple_norm_conv", WIDE)

    def _layer(self, b: str, attends: bool, has_ngrams: bool = False) -> Iterator[Entry]:
        yield from (*self._mixer(b + "hc_attn_"), *self._mixer(b + "hc_ffn_"))
        yield from self._attention(b) if attends else self._delta_net(b)
        yield from self._ngrams(b) if has_ngrams else ()
        yield from self._matrices(b, "ffn_gate_inp", "router", WIDTH, self._experts)
        yield from self._matrices(b, "ffn_gate_inp_shexp", "router", WIDTH)
        yield from self._matrices(b, "ffn_gate_shexp ffn_up_shexp", "shared", WIDTH, FF)
        yield from self._matrices(b, "ffn_down_shexp", "shared_down", FF, WIDTH)
        yield from self._matrices(b, "ffn_down_exps", "down", FF, WIDTH, self._experts)
        yield from self._matrices(b, "ffn_gate_exps ffn_up_exps", next(self._types["up"]), WIDTH, FF, self._experts)

    def model(self, layers: int = LAYERS, table_rows: int = 320_001_536) -> Iterator[Entry]:
        """The n-gram table comes last."""
        yield from self._matrices("", "output", "head", WIDTH, VOCABULARY)
        yield from self._mixer("output_hc_", injects=False)
        yield from self._matrices("", "token_embd", "embedding", WIDTH, VOCABULARY)
        for i in range(layers):
            yield from self._layer(f"blk.{i}.", attends=i % 4 == 3, has_ngrams=i == 1)
        yield from self._matrices("", "per_layer_token_embd", "table", 160, table_rows)

    def draft_layer(self, index: int) -> Iterator[Entry]:
        b = f"blk.{index}."
        yield from self._matrices(b, "nextn.eh_proj", "dense", 2 * WIDTH, WIDTH)
        yield from (*self._norms(b, "nextn.enorm", WIDTH), *self._norms(b, "nextn.hnorm", WIDE))
        yield from (*self._mixer(b + "nextn.hc_head_", injects=False), *self._layer(b, attends=True))


def metadata(layers: int, experts: int, head_sizes: list[int], draft: bool = False) -> dict[str, object]:
    """The architecture's keys. `head_sizes` are the n-gram heads' rows in the table."""
    architecture = {
        "block_count": layers,
        "context_length": CONTEXT,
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
    return {f"qwen4exp.{key}": value for key, value in architecture.items()}
