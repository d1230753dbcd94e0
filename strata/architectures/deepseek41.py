"""DeepSeek-V4.1-Flash: Sinkhorn hyper-connections around latent attention and clamped experts, and Engram layers."""

import math
from typing import Any

import attrs

from strata.kernels import abi
from strata.program.forward import record_program
from strata.program.model import Model
from strata.program.ops.base import Operation
from strata.program.ops.compression import CompressedRows, CompressorWeights, RowChoice, RowIndexer
from strata.program.ops.embed import EmbedOp
from strata.program.ops.engram import EngramOp, EngramTable
from strata.program.ops.head import HeadOp
from strata.program.ops.latent_attention import Compression, LatentAttentionOp, LatentWeights
from strata.program.ops.moe import MoeOp, RouterBias, SharedExpert
from strata.program.ops.ngrams import NgramHash
from strata.program.ops.rope import Rope, read_yarn
from strata.program.ops.sinkhorn import MixerWeights, SinkhornChain, SinkhornInput
from strata.program.program import Limits, Program
from strata.program.weights import MAX_EXPERT_FF, Weights

_SQRT_SOFTPLUS = 4  # as expert_gating_func
_MAX_ROUNDS = 1000
_MAX_RECORDS = 2048  # of a sliding window, and of a choice. Their addresses must fit in shared memory.
_INDEXER = "attention.indexer."


def forward(weights: Weights, limits: Limits) -> Program:
    shape = weights.shape(streams=weights.count("hyper_connection.count"))
    # All heads share one key, which is the value too. That is small enough in 16 bits, whatever --kv says.
    limits = attrs.evolve(limits, kv="fp16", has_tails=True)
    model = Model(weights, shape, limits, eps=weights.number("attention.layer_norm_rms_epsilon"))
    mixers = SinkhornChain(
        model,
        rounds=weights.count("hyper_connection.sinkhorn_iterations", most=_MAX_ROUNDS),
        eps=weights.number("hyper_connection.epsilon"),
    )
    engram_layers = weights.counts("ple.layers", default=[])
    _require_layers(model, "ple.layers", engram_layers)
    table = _engram_table(model, len(engram_layers)) if engram_layers else None
    attention = _AttentionLayers(model)

    operations: list[Operation[Any]] = [EmbedOp(model, weights.embedding(shape))]
    for layer in range(shape.layers):
        prefix = f"blk.{layer}."
        if table and layer in engram_layers:
            operations.append(_engram(model, prefix, table, engram_layers.index(layer)))
        operations.append(attention.next_layer(layer, _mixed_input(model, mixers, prefix, "attn")))
        operations.append(_moe(model, layer, _mixed_input(model, mixers, prefix, "ffn")))
    head_input = mixers.next_input(weights.floats("output_norm", shape.width), mixer=None)
    operations.append(HeadOp(model, head_input, weights.output(shape)))
    return record_program(model, operations)


def _require_layers(model: Model, key: str, layers: list[int]) -> None:
    in_order = [layer for layer in range(model.shape.layers) if layer in layers]
    model.weights.require(layers == in_order, f"{key} to list layers of the model, in order")


def _mixed_input(model: Model, mixers: SinkhornChain, prefix: str, branch: str) -> SinkhornInput:
    weights = model.weights
    shape = model.shape
    mixer = MixerWeights(
        weights=weights.floats(f"{prefix}hc_{branch}_fn", shape.streams * shape.width, abi.SINKHORN_LOGITS),
        base=weights.floats(f"{prefix}hc_{branch}_base", abi.SINKHORN_LOGITS),
        scale=weights.floats(f"{prefix}hc_{branch}_scale", 3),
    )
    return mixers.next_input(weights.floats(f"{prefix}{branch}_norm", shape.width), mixer)


def _engram_table(model: Model, layers: int) -> EngramTable:
    weights = model.weights
    order = weights.count("ple.ngram_size", least=2)
    heads = layers * (order - 1) * weights.count("ple.heads_per_ngram")  # for the n-grams of each length from 2 on
    hash = NgramHash(
        multipliers=weights.counts("ple.layer_multipliers"),
        sizes=weights.counts("ple.head_vocab_sizes"),
        offsets=weights.counts("ple.head_offsets"),
        reset_token=weights.count("engram.pad_token_id", least=0),
    )
    weights.require(
        len(hash.multipliers) == layers * order and len(hash.sizes) == len(hash.offsets) == heads,
        "whole n-gram hash constants",
    )
    table = weights.table("per_layer_token_embd", weights.count("embedding_length_per_layer_input"))
    return EngramTable(model, table, hash, weights.counts("engram.token_map"), layers)


def _engram(model: Model, prefix: str, table: EngramTable, number: int) -> EngramOp:
    shape = model.shape
    keys_and_value = model.weights.matrix(prefix + "engram_kv", table.layer_width, (shape.streams + 1) * shape.width)
    gate = model.weights.floats(prefix + "engram_gate", shape.width, shape.streams)
    return EngramOp(model, table, number, keys_and_value=keys_and_value, gate=gate)


def _moe(model: Model, layer: int, source: SinkhornInput) -> MoeOp:
    weights = model.weights
    shape = model.shape
    prefix = f"blk.{layer}."
    weights.require(
        weights.count("expert_gating_func") == _SQRT_SOFTPLUS and weights.flag("expert_weights_norm", default=True),
        "a router of normalised sqrt-softplus scores",
    )
    weights.require(not weights.count("hash_layer_count", default=0, least=0), "a hash_layer_count of 0")
    ff = weights.count("expert_feed_forward_length", most=MAX_EXPERT_FF)
    shared_ff = ff * weights.count("expert_shared_count", default=1)
    limits = weights.numbers_by_layer("swiglu_clamp_exp", shape.layers, default=[0.0] * shape.layers)
    shared_limits = weights.numbers_by_layer("swiglu_clamp_shexp", shape.layers, default=limits)
    shared = SharedExpert(
        gate=weights.matrix(prefix + "ffn_gate_shexp", shape.width, shared_ff),
        up=weights.matrix(prefix + "ffn_up_shexp", shape.width, shared_ff),
        down=weights.matrix(prefix + "ffn_down_shexp", shared_ff, shape.width),
        weight=None,
        limit=shared_limits[layer] or math.inf,
    )
    bias = RouterBias(
        values=weights.floats(prefix + "exp_probs_b.bias", shape.experts),
        picks_scale=weights.number("expert_weights_scale", default=1.0) or 1.0,
    )
    weights.ignore(prefix + "exp_probs_b_vl.bias")  # It routes the rows of pictures.
    return MoeOp(
        model,
        source,
        router=weights.matrix(prefix + "ffn_gate_inp", shape.width, shape.experts),
        experts=weights.experts(prefix, shape.width, ff, shape.experts),
        shared=shared,
        bias=bias,
        limit=limits[layer] or math.inf,
    )


class _AttentionLayers:
    """Makes each layer's attention in turn. A layer uses the rows of the latest layer that has made any."""

    def __init__(self, model: Model) -> None:
        weights = model.weights
        self._model = model
        self._weights = weights
        self._head_size = weights.count("attention.key_length")
        self._query_rank = weights.count("attention.q_lora_rank")
        self._ratios = weights.counts("attention.compress_ratios")
        self._row_sources = weights.counts("attention.kv_source_layers")
        self._index_sources = weights.counts(_INDEXER + "source_layers")
        has_candidates = weights.has_key(_INDEXER + "candidate_source_layer")
        self._candidate_source = weights.count(_INDEXER + "candidate_source_layer", least=0) if has_candidates else None
        _require_layers(model, "attention.kv_source_layers", self._row_sources)
        _require_layers(model, _INDEXER + "source_layers", self._index_sources)
        weights.require(len(self._ratios) >= model.shape.layers, "a compression ratio for each layer")
        weights.require(
            bool(self._row_sources) and set(self._row_sources) <= set(self._index_sources),
            "layers that compress, each with an indexer",
        )
        weights.require(
            self._candidate_source is None
            or (self._candidate_source in self._index_sources and self._candidate_source >= self._row_sources[-1]),
            "candidates from an indexer of the last compressed rows",
        )
        self._choice = RowChoice(
            model,
            heads=weights.count(_INDEXER + "head_count"),
            head_size=weights.count(_INDEXER + "key_length"),
            budget=weights.count(_INDEXER + "top_k", most=_MAX_RECORDS),
            candidate_size=weights.count(_INDEXER + "candidate_block_size") if has_candidates else 0,
            candidate_budget=weights.count(_INDEXER + "candidate_top_k_blocks") if has_candidates else 0,
        )
        self._rows: CompressedRows | None = None

    def next_layer(self, layer: int, source: SinkhornInput) -> LatentAttentionOp:
        weights = self._weights
        prefix = f"blk.{layer}."
        width = self._model.shape.width
        size = self._head_size
        heads = weights.count("attention.head_count")
        groups = weights.count("attention.output_group_count")
        output_rank = weights.count("attention.output_lora_rank")
        weights.require(heads % groups == 0, "attention heads in whole groups")
        latent = LatentWeights(
            query_down=weights.matrix(prefix + "attn_q_a", width, self._query_rank),
            query_norm=weights.floats(prefix + "attn_q_a_norm", self._query_rank),
            query_up=weights.matrix(prefix + "attn_q_b", self._query_rank, heads * size),
            key=weights.matrix(prefix + "attn_kv", width, size),
            key_norm=weights.floats(prefix + "attn_kv_a_norm", size),
            sinks=weights.floats(prefix + "attn_sinks", heads),
            output_down=weights.grouped_matrix(prefix + "attn_output_a", heads // groups * size, output_rank, groups),
            output_up=weights.matrix(prefix + "attn_output_b", groups * output_rank, width),
            rope=self._rope(layer),
            sliding_window=weights.count("attention.sliding_window", least=2, most=_MAX_RECORDS),
        )
        layers_above = self._model.shape.layers - 1 - layer
        local_layers_above = layers_above if layer >= self._row_sources[-1] else None
        compression = self._compression(layer)
        return LatentAttentionOp(self._model, source, latent, compression, local_layers_above=local_layers_above)

    def _rope(self, layer: int) -> Rope:
        """Only the layers that see beyond their sliding window are stretched."""
        weights = self._weights
        rope = Rope(rotated=weights.count("rope.dimension_count"), base=weights.number("rope.freq_base"))
        if not self._ratios[layer]:
            return rope
        return attrs.evolve(rope, base=weights.number("attention.compress_rope_freq_base"), yarn=read_yarn(weights))

    def _compression(self, layer: int) -> Compression | None:
        ratio = self._ratios[layer]
        makes_rows = layer in self._row_sources
        has_indexer = layer in self._index_sources
        if not ratio and not has_indexer:
            return None
        if makes_rows:
            self._rows = CompressedRows(self._model, self._compressor(f"blk.{layer}.", ratio))
        rows = self._rows
        self._weights.require(
            rows is not None and rows.ratio == ratio, f"layer {layer} to have the ratio of its KV source, 1 or 2"
        )
        assert rows
        indexer = self._indexer(layer) if has_indexer else None
        return Compression(rows=rows, makes_rows=makes_rows, choice=self._choice, indexer=indexer)

    def _compressor(self, prefix: str, ratio: int) -> CompressorWeights:
        weights = self._weights
        width = self._model.shape.width
        size = self._head_size
        return CompressorWeights(
            value=weights.matrix(prefix + "attn_compressor_kv", width, size),
            gate=weights.matrix(prefix + "attn_compressor_gate", width, size) if ratio == 2 else None,
            norm=weights.floats(prefix + "attn_compressor_norm", size),
            index_key=weights.matrix(prefix + "indexer.attn_k", size, self._choice.head_size),
            index_key_norm=weights.floats(prefix + "indexer.k_norm", self._choice.head_size),
        )

    def _indexer(self, layer: int) -> RowIndexer:
        choice = self._choice
        prefix = f"blk.{layer}.indexer."
        role = abi.CANDIDATES_IGNORED
        if self._candidate_source is not None and layer >= self._candidate_source:
            role = abi.CANDIDATES_MADE if layer == self._candidate_source else abi.CANDIDATES_USED
        return RowIndexer(
            model=self._model,
            choice=choice,
            queries=self._weights.matrix(prefix + "attn_q_b", self._query_rank, choice.heads * choice.head_size),
            weights=self._weights.matrix(prefix + "proj", self._model.shape.width, choice.heads),
            candidate_role=role,
        )
