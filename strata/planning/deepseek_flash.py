"""Describes the header of a DeepSeek-V4.1-Flash file without the file: its keys, and its tensors' shapes and formats.

`strata models` plans with such headers before anything is downloaded, and the benchmarks generate models from them.
Shapes are in GGUF's order, with the contiguous axis first, so a matrix is (inputs, outputs).
"""

from collections.abc import Iterator, Sequence
from typing import Self

import attrs
import numpy as np

from strata.files.engram import ARCHITECTURE
from strata.files.gguf_header import Entry
from strata.kernels.formats import FORMATS
from strata.planning.headers import mix, weight_entry

LAYERS = 40
LEAST_LAYERS = 6  # A shorter model cannot have every kind of layer.
WIDTH = 5120
VOCABULARY = 129_280
CONTEXT = 1 << 20
EXPERTS = 384  # in each layer
EXPERTS_USED = 6  # by one token in one layer
EXPERT_WIDTH = 2304

# The residual is several streams. A mixer gives each a weight to read it, one to write it, and one for each stream.
_STREAMS = 4
_MIXER_OUTPUTS = _STREAMS * (2 + _STREAMS)
_MIXER_SCALES = 3

# All heads of attention share one latent row for each token, which is both key and value.
_HEADS = 64
_HEAD_SIZE = 512
_QUERY_RANK = 1280
_OUTPUT_GROUPS = 8
_OUTPUT_RANK = 1024
_INDEXER_HEADS = 32
_INDEXER_HEAD_SIZE = 128

_WINDOW_ONLY_LAYERS = 2
_DRAFTER_LAYERS = 3  # The drafter is a file of its own, but has its entries in compress_ratios.
_LOWER_SOURCE_INTERVAL = 6
_UPPER_SOURCE_INTERVAL = 4

# Two Engram layers add the embeddings of n-grams, from one table of 110 GB or more.
_ENGRAM_LAYERS = 2
_NGRAM_SIZE = 4
_HEADS_PER_NGRAM = 8
_HEADS_PER_ENGRAM = (_NGRAM_SIZE - 1) * _HEADS_PER_NGRAM
NGRAM_HEADS = _ENGRAM_LAYERS * _HEADS_PER_ENGRAM
TABLE_ROWS = 768_022_850
_TABLE_ROW_WIDTH = 256
_MAPPED_TOKENS = 99_092  # Tokens that differ only in case, accents or spaces share their n-grams.
_FIRST_MULTIPLIER = 76_632_096_046_245


@attrs.frozen(kw_only=True)
class Quant:
    """The weight formats of one published file. The layers take those of their experts in turn."""

    up: Sequence[str]  # of the experts' gate and up matrices
    down: Sequence[str]
    dense: str = "Q5_K"
    router: str = "BF16"
    table: str = "IQ4_NL"
    experts: int = EXPERTS


# ISTA's IQ2_XXS. The formats of its experts are fitted to their published size.
IQ2_XXS = Quant(up=mix(IQ2_XXS=20, IQ1_M=10, IQ1_S=10), down=mix(IQ2_XXS=32, IQ2_XS=8))


@attrs.frozen(kw_only=True)
class _Layers:
    """What each layer does beside attending to its window. A source's results serve the layers that follow it."""

    ratios: list[int]  # how many tokens make one compressed row, or 0 for a layer that reads none
    kv_sources: list[int]
    index_sources: list[int]
    engrams: list[int]

    @classmethod
    def of(cls, count: int) -> Self:
        """Returns the real model's layers for a count of 40, and the same pattern for any other."""
        middle = count // 2
        lower_sources = list(range(_WINDOW_ONLY_LAYERS, middle, _LOWER_SOURCE_INTERVAL))
        upper_interval = min(_UPPER_SOURCE_INTERVAL, count - middle - 1)
        return cls(
            ratios=[0] * _WINDOW_ONLY_LAYERS + [2] * (middle - _WINDOW_ONLY_LAYERS) + [1] * (count - middle),
            kv_sources=[*lower_sources, middle],
            index_sources=[*lower_sources, *range(middle, count, upper_interval)],
            engrams=[1, lower_sources[-1]],
        )


def tensors(quant: Quant, layers: int = LAYERS, table_rows: int = TABLE_ROWS) -> Iterator[Entry]:
    """Yields the model's tensors. The Engram table comes last, so that it can be a shard of its own."""
    kinds = _Layers.of(layers)
    yield weight_entry("output", quant.dense, WIDTH, VOCABULARY)
    yield weight_entry("output_norm", "F32", WIDTH)
    yield weight_entry("token_embd", quant.dense, WIDTH, VOCABULARY)
    for layer in range(layers):
        prefix = f"blk.{layer}."
        if layer in kinds.engrams:
            yield from _engram(prefix, quant)
        yield from _mixer(prefix + "hc_attn_")
        yield from _attention(prefix, quant)
        if layer in kinds.kv_sources:
            yield from _compressor(prefix, kinds.ratios[layer])
        if layer in kinds.index_sources:
            yield weight_entry(prefix + "indexer.attn_q_b", "BF16", _QUERY_RANK, _INDEXER_HEADS * _INDEXER_HEAD_SIZE)
            yield weight_entry(prefix + "indexer.proj", "BF16", WIDTH, _INDEXER_HEADS)
        yield from _mixer(prefix + "hc_ffn_")
        yield from _moe(prefix, quant, layer)
    yield weight_entry("per_layer_token_embd", quant.table, _TABLE_ROW_WIDTH, table_rows)


def _engram(prefix: str, quant: Quant) -> Iterator[Entry]:
    keys_and_value = (_STREAMS + 1) * WIDTH
    yield weight_entry(prefix + "engram_kv", quant.dense, _HEADS_PER_ENGRAM * _TABLE_ROW_WIDTH, keys_and_value)
    yield weight_entry(prefix + "engram_gate", "F32", WIDTH, _STREAMS)


def _mixer(prefix: str) -> Iterator[Entry]:
    yield weight_entry(prefix + "fn", "F32", _STREAMS * WIDTH, _MIXER_OUTPUTS)
    yield weight_entry(prefix + "base", "F32", _MIXER_OUTPUTS)
    yield weight_entry(prefix + "scale", "F32", _MIXER_SCALES)


def _attention(prefix: str, quant: Quant) -> Iterator[Entry]:
    query_width = _HEADS * _HEAD_SIZE
    grouped_width = _OUTPUT_GROUPS * _OUTPUT_RANK
    yield weight_entry(prefix + "attn_norm", "F32", WIDTH)
    yield weight_entry(prefix + "attn_q_a", "Q8_0", WIDTH, _QUERY_RANK)
    yield weight_entry(prefix + "attn_q_a_norm", "F32", _QUERY_RANK)
    yield weight_entry(prefix + "attn_q_b", quant.dense, _QUERY_RANK, query_width)
    yield weight_entry(prefix + "attn_kv", "Q8_0", WIDTH, _HEAD_SIZE)
    yield weight_entry(prefix + "attn_kv_a_norm", "F32", _HEAD_SIZE)
    yield weight_entry(prefix + "attn_sinks", "F32", _HEADS)
    yield weight_entry(prefix + "attn_output_a", quant.dense, query_width // _OUTPUT_GROUPS, grouped_width)
    yield weight_entry(prefix + "attn_output_b", quant.dense, grouped_width, WIDTH)


def _compressor(prefix: str, ratio: int) -> Iterator[Entry]:
    yield weight_entry(prefix + "attn_compressor_kv", "BF16", WIDTH, _HEAD_SIZE)
    if ratio > 1:
        yield weight_entry(prefix + "attn_compressor_gate", "BF16", WIDTH, _HEAD_SIZE)
    yield weight_entry(prefix + "attn_compressor_norm", "F32", _HEAD_SIZE)
    yield weight_entry(prefix + "indexer.attn_k", "BF16", _HEAD_SIZE, _INDEXER_HEAD_SIZE)
    yield weight_entry(prefix + "indexer.k_norm", "F32", _INDEXER_HEAD_SIZE)


def _moe(prefix: str, quant: Quant, layer: int) -> Iterator[Entry]:
    up_format = quant.up[layer % len(quant.up)]
    down_format = quant.down[layer % len(quant.down)]
    yield weight_entry(prefix + "ffn_norm", "F32", WIDTH)
    yield weight_entry(prefix + "ffn_gate_inp", quant.router, WIDTH, quant.experts)
    for name in ("exp_probs_b.bias", "exp_probs_b_vl.bias"):  # The second is for pictures.
        yield prefix + name, (quant.experts,), FORMATS["F32"]
    yield weight_entry(prefix + "ffn_gate_shexp", quant.dense, WIDTH, EXPERT_WIDTH)
    yield weight_entry(prefix + "ffn_up_shexp", quant.dense, WIDTH, EXPERT_WIDTH)
    yield weight_entry(prefix + "ffn_down_shexp", quant.dense, EXPERT_WIDTH, WIDTH)
    yield weight_entry(prefix + "ffn_down_exps", down_format, EXPERT_WIDTH, WIDTH, quant.experts)
    yield weight_entry(prefix + "ffn_gate_exps", up_format, WIDTH, EXPERT_WIDTH, quant.experts)
    yield weight_entry(prefix + "ffn_up_exps", up_format, WIDTH, EXPERT_WIDTH, quant.experts)


def metadata(layers: int, experts: int, head_sizes: Sequence[int]) -> dict[str, object]:
    """Returns the architecture's keys. `head_sizes` gives each n-gram head's number of rows in the table.

    The token map and all but the first multiplier are stand-ins of the real sizes.
    """
    kinds = _Layers.of(layers)
    clamps = np.full(layers, 10, np.float32)
    multipliers = [_FIRST_MULTIPLIER // divisor | 1 for divisor in (1, 3, 7, 11, 2, 5, 13, 17)]
    architecture = {
        "block_count": layers,
        "context_length": CONTEXT,
        "embedding_length": WIDTH,
        "expert_count": experts,
        "expert_used_count": min(EXPERTS_USED, experts),
        "expert_feed_forward_length": EXPERT_WIDTH,
        "expert_shared_count": 1,
        "expert_gating_func": 4,  # the square root of softplus
        "expert_weights_norm": True,
        "expert_weights_scale": 1.5,
        "swiglu_clamp_exp": clamps,
        "swiglu_clamp_shexp": clamps,
        "hash_layer_count": 0,
        "hyper_connection.count": _STREAMS,
        "hyper_connection.sinkhorn_iterations": 20,
        "hyper_connection.epsilon": 1e-6,
        "attention.head_count": _HEADS,
        "attention.head_count_kv": 1,
        "attention.key_length": _HEAD_SIZE,
        "attention.value_length": _HEAD_SIZE,
        "attention.q_lora_rank": _QUERY_RANK,
        "attention.output_group_count": _OUTPUT_GROUPS,
        "attention.output_lora_rank": _OUTPUT_RANK,
        "attention.sliding_window": 128,
        "attention.layer_norm_rms_epsilon": 1e-20,
        "attention.compress_rope_freq_base": 160_000.0,
        "attention.compress_ratios": np.array(kinds.ratios + [0] * _DRAFTER_LAYERS, np.int32),
        "attention.kv_source_layers": np.array(kinds.kv_sources, np.uint32),
        "attention.indexer.head_count": _INDEXER_HEADS,
        "attention.indexer.key_length": _INDEXER_HEAD_SIZE,
        "attention.indexer.top_k": 512,
        "attention.indexer.source_layers": np.array(kinds.index_sources, np.uint32),
        "attention.indexer.candidate_source_layer": kinds.kv_sources[-1],
        "attention.indexer.candidate_block_size": 8,
        "attention.indexer.candidate_top_k_blocks": 2048,
        "rope.dimension_count": 64,
        "rope.freq_base": 10_000.0,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 16.0,
        "rope.scaling.original_context_length": 65_536,
        "rope.scaling.yarn_beta_fast": 32.0,
        "rope.scaling.yarn_beta_slow": 1.0,
        "embedding_length_per_layer_input": _TABLE_ROW_WIDTH,
        "ple.layers": np.array(kinds.engrams, np.uint32),
        "ple.ngram_size": _NGRAM_SIZE,
        "ple.heads_per_ngram": _HEADS_PER_NGRAM,
        "ple.layer_multipliers": np.array(multipliers, np.uint64),
        "ple.head_offsets": np.cumsum([0, *head_sizes[:-1]]).astype(np.uint64),
        "ple.head_vocab_sizes": np.array(head_sizes, np.uint64),
        "engram.token_map": np.arange(VOCABULARY, dtype=np.int32) % _MAPPED_TOKENS,
        "engram.pad_token_id": 2,
    }
    return {f"{ARCHITECTURE}.{key}": value for key, value in architecture.items()}
