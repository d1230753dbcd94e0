"""Describes the header of a Qwen3.8-Flash-Next file without the file: its keys, and its tensors' shapes and formats.

`strata models` plans with such headers before anything is downloaded, and the benchmarks generate models from them.
Shapes are in GGUF's order, with the contiguous axis first, so a matrix is (inputs, outputs).
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import attrs
import numpy as np

from strata.files.gguf_header import Entry
from strata.kernels.formats import FORMATS
from strata.planning.headers import weight_entry

ARCHITECTURE = "qwen4exp"
LAYERS = 48
WIDTH = 2560
VOCABULARY = 248_320
CONTEXT = 262_144
EXPERTS = 512  # in each layer
EXPERTS_USED = 10  # by one token in one layer
EXPERT_WIDTH = 640

# The residual is several streams, which a low-rank mixer combines before each branch.
_STREAMS = 4
_RESIDUAL_WIDTH = _STREAMS * WIDTH
_MIXER_RANK = 320

# Every fourth layer has sparse attention, for which an indexer picks the tokens.
_ATTENTION_INTERVAL = 4
_HEADS = 24
_KV_HEADS = 2
_HEAD_SIZE = 256
_INDEXER_HEADS = 4
_INDEXER_HEAD_SIZE = 128
_INDEXER_RATIO = 4

# The other layers have DeltaNet.
_DELTA_KEY_HEADS = 16
_DELTA_VALUE_HEADS = 48
_DELTA_HEAD_SIZE = 128
_DELTA_VALUE_WIDTH = _DELTA_VALUE_HEADS * _DELTA_HEAD_SIZE
_CONVOLUTION_TAPS = 4

# One layer also adds the embeddings of n-grams, from a table of some 29 GB. GGUF calls this PLE.
NGRAM_HEADS = 16
_NGRAM_LAYER = 1
_NGRAM_ROW_WIDTH = 160
_NGRAM_TABLE_ROWS = 320_001_536


@attrs.frozen
class Quant:
    """The weight formats of one published file, by the role of a tensor.

    The tensors of a role take its formats in turn, and start over at the end. The roles are the names that `Tensors`
    passes to `_by_role`, and "up" for the experts' gate and up matrices. A role that is missing uses "dense".
    """

    formats: Mapping[str, Sequence[str]]
    experts: int = EXPERTS


class Tensors:
    """Lists the tensors of one file. Listing uses up the turns of the quant's formats, so an instance serves once."""

    def __init__(self, quant: Quant) -> None:
        self._experts = quant.experts
        self._formats = {role: itertools.cycle(formats) for role, formats in quant.formats.items()}

    def model(self, layers: int = LAYERS, table_rows: int = _NGRAM_TABLE_ROWS) -> Iterator[Entry]:
        """Yields the model's tensors. The n-gram table comes last, so that it can be a shard of its own."""
        yield self._by_role("output", "head", WIDTH, VOCABULARY)
        yield from self._mixer("output_hc_")
        yield self._by_role("token_embd", "embedding", WIDTH, VOCABULARY)
        for layer in range(layers):
            yield from self._layer(f"blk.{layer}.", attends=_attends(layer), has_ngrams=layer == _NGRAM_LAYER)
        yield self._by_role("per_layer_token_embd", "table", _NGRAM_ROW_WIDTH, table_rows)

    def draft_layer(self, index: int) -> Iterator[Entry]:
        """Yields the tensors of the MTP layer, whose `index` is the number of the model's own layers."""
        prefix = f"blk.{index}."
        yield self._by_role(prefix + "nextn.eh_proj", "dense", 2 * WIDTH, WIDTH)
        yield weight_entry(prefix + "nextn.enorm", "F32", WIDTH)
        yield weight_entry(prefix + "nextn.hnorm", "F32", _RESIDUAL_WIDTH)
        yield from self._mixer(prefix + "nextn.hc_head_")
        yield from self._layer(prefix, attends=True, has_ngrams=False)

    def _by_role(self, name: str, role: str, *shape: int) -> Entry:
        formats = self._formats.get(role) or self._formats["dense"]
        return weight_entry(name, next(formats), *shape)

    def _layer(self, prefix: str, *, attends: bool, has_ngrams: bool) -> Iterator[Entry]:
        for mixer in (prefix + "hc_attn_", prefix + "hc_ffn_"):
            yield from self._mixer(mixer)
            yield self._by_role(mixer + "inject", "small", _RESIDUAL_WIDTH, _STREAMS)
        if attends:
            yield from self._attention(prefix)
        else:
            yield from self._delta_net(prefix)
        if has_ngrams:
            yield from self._ngrams(prefix)
        yield from self._moe(prefix)

    def _mixer(self, prefix: str) -> Iterator[Entry]:
        yield weight_entry(prefix + "norm", "F32", _RESIDUAL_WIDTH)
        yield self._by_role(prefix + "down", "small", _RESIDUAL_WIDTH, _MIXER_RANK)
        yield self._by_role(prefix + "up", "small", _MIXER_RANK, _RESIDUAL_WIDTH)

    def _attention(self, prefix: str) -> Iterator[Entry]:
        query_width = _HEADS * _HEAD_SIZE
        yield self._by_role(prefix + "attn_q", "q", WIDTH, 2 * query_width)  # each query has a gate
        yield self._by_role(prefix + "attn_k", "kv", WIDTH, _KV_HEADS * _HEAD_SIZE)
        yield self._by_role(prefix + "attn_v", "kv", WIDTH, _KV_HEADS * _HEAD_SIZE)
        yield self._by_role(prefix + "attn_output", "o", query_width, WIDTH)
        yield weight_entry(prefix + "attn_q_norm", "F32", _HEAD_SIZE)
        yield weight_entry(prefix + "attn_k_norm", "F32", _HEAD_SIZE)
        yield weight_entry(prefix + "indexer.q_proj", "BF16", WIDTH, _INDEXER_HEADS * _INDEXER_HEAD_SIZE)
        yield weight_entry(prefix + "indexer.k_proj", "BF16", WIDTH, _INDEXER_HEAD_SIZE)
        yield weight_entry(prefix + "indexer.q_norm", "F32", _INDEXER_HEAD_SIZE)
        yield weight_entry(prefix + "indexer.k_norm", "F32", _INDEXER_HEAD_SIZE)

    def _delta_net(self, prefix: str) -> Iterator[Entry]:
        qkv_width = 2 * _DELTA_KEY_HEADS * _DELTA_HEAD_SIZE + _DELTA_VALUE_WIDTH
        yield self._by_role(prefix + "attn_qkv", "qkv", WIDTH, qkv_width)
        yield self._by_role(prefix + "attn_gate", "z", WIDTH, _DELTA_VALUE_WIDTH)
        yield self._by_role(prefix + "ssm_alpha", "small", WIDTH, _DELTA_VALUE_HEADS)
        yield self._by_role(prefix + "ssm_beta", "small", WIDTH, _DELTA_VALUE_HEADS)
        for name in ("ssm_a", "ssm_dt.bias"):  # these names do not end in .weight
            yield prefix + name, (_DELTA_VALUE_HEADS,), FORMATS["F32"]
        yield weight_entry(prefix + "ssm_conv1d", "F32", _CONVOLUTION_TAPS, qkv_width)
        yield weight_entry(prefix + "ssm_norm", "F32", _DELTA_HEAD_SIZE)
        yield self._by_role(prefix + "ssm_out", "ssm_out", _DELTA_VALUE_WIDTH, WIDTH)

    def _ngrams(self, prefix: str) -> Iterator[Entry]:
        yield self._by_role(prefix + "ple_key", "ple_key", WIDTH, _RESIDUAL_WIDTH)
        yield self._by_role(prefix + "ple_value", "small", WIDTH, WIDTH)
        yield weight_entry(prefix + "ple_conv1d", "F16", _CONVOLUTION_TAPS, _RESIDUAL_WIDTH)
        for name in ("ple_norm_key", "ple_norm_query", "ple_norm_conv"):
            yield weight_entry(prefix + name, "F32", _RESIDUAL_WIDTH)

    def _moe(self, prefix: str) -> Iterator[Entry]:
        yield self._by_role(prefix + "ffn_gate_inp", "router", WIDTH, self._experts)
        yield self._by_role(prefix + "ffn_gate_inp_shexp", "router", WIDTH)
        yield self._by_role(prefix + "ffn_gate_shexp", "shared", WIDTH, EXPERT_WIDTH)
        yield self._by_role(prefix + "ffn_up_shexp", "shared", WIDTH, EXPERT_WIDTH)
        yield self._by_role(prefix + "ffn_down_shexp", "shared_down", EXPERT_WIDTH, WIDTH)
        yield self._by_role(prefix + "ffn_down_exps", "down", EXPERT_WIDTH, WIDTH, self._experts)
        up_format = next(self._formats["up"])  # a layer's gate and up matrices always share a format
        for name in ("ffn_gate_exps", "ffn_up_exps"):
            yield weight_entry(prefix + name, up_format, WIDTH, EXPERT_WIDTH, self._experts)


def _attends(layer: int) -> bool:
    return (layer + 1) % _ATTENTION_INTERVAL == 0


def metadata(layers: int, experts: int, head_sizes: list[int], *, draft: bool = False) -> dict[str, object]:
    """Returns the architecture's keys, for a file that holds the model or, with `draft`, its MTP layer.

    `head_sizes` gives each n-gram head's number of rows in the table.
    """
    indexer_ratios = [_INDEXER_RATIO if _attends(layer) else 0 for layer in range(layers)]
    if draft:
        indexer_ratios.append(_INDEXER_RATIO)
    architecture = {
        "block_count": len(indexer_ratios),
        "context_length": CONTEXT,
        "embedding_length": WIDTH,
        "full_attention_interval": _ATTENTION_INTERVAL,
        "attention.head_count": _HEADS,
        "attention.head_count_kv": _KV_HEADS,
        "attention.key_length": _HEAD_SIZE,
        "attention.value_length": _HEAD_SIZE,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.indexer.head_count": _INDEXER_HEADS,
        "attention.indexer.key_length": _INDEXER_HEAD_SIZE,
        "attention.indexer.top_k": 2048,
        "attention.compress_ratios": np.array(indexer_ratios, np.int32),
        "rope.dimension_sections": np.array([11, 11, 10, 0], np.int32),
        "rope.dimension_count": 64,
        "rope.freq_base": 1e7,
        "expert_count": experts,
        "expert_used_count": min(EXPERTS_USED, experts),
        "expert_feed_forward_length": EXPERT_WIDTH,
        "expert_shared_feed_forward_length": EXPERT_WIDTH,
        "ssm.conv_kernel": _CONVOLUTION_TAPS,
        "ssm.state_size": _DELTA_HEAD_SIZE,
        "ssm.group_count": _DELTA_KEY_HEADS,
        "ssm.time_step_rank": _DELTA_VALUE_HEADS,
        "ssm.inner_size": _DELTA_VALUE_WIDTH,
        "hyper_connection.count": _STREAMS,
        "hyper_connection.low_rank": _MIXER_RANK,
        "ple.layers": np.array([_NGRAM_LAYER], np.int32),
        "ple.ngram_size": 3,
        "ple.heads_per_ngram": 8,
        "ple.conv_kernel": _CONVOLUTION_TAPS,
        "ple.eos_token_id": 248044,
        "ple.image_token_id": 248056,
        "embedding_length_per_layer_input": _NGRAM_ROW_WIDTH,
        "ple.layer_multipliers": np.array([23703573157769, 20109073645365, 8052911324071], np.uint64),
        "ple.head_offsets": np.cumsum([0, *head_sizes[:-1]]).astype(np.uint64),
        "ple.head_vocab_sizes": np.array(head_sizes, np.uint64),
    }
    if draft:
        architecture["nextn_predict_layers"] = 1
    return {f"{ARCHITECTURE}.{key}": value for key, value in architecture.items()}
