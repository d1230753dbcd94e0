"""Qwen3.8-Flash-Next: hyper-connections around Gated DeltaNet or sparse attention, experts, and an n-gram table."""

from typing import Any

from strata.architectures.qwen_layers import QwenLayers
from strata.kernels.steps import Matrix
from strata.program.forward import record_program
from strata.program.model import Model
from strata.program.ops.attention import AttentionOp, Indexer
from strata.program.ops.base import Operation
from strata.program.ops.draft import DraftInputOp
from strata.program.ops.embed import EmbedOp
from strata.program.ops.head import HeadOp
from strata.program.ops.mix import MixInput
from strata.program.ops.ngrams import NgramHash, NgramOp, NgramWeights
from strata.program.program import Limits, Program
from strata.program.weights import Weights

_MAX_STREAMS = 16


def forward(weights: Weights, limits: Limits) -> Program:
    shape = weights.shape(streams=weights.count("hyper_connection.count", most=_MAX_STREAMS))
    model = Model(weights, shape, limits, eps=weights.number("attention.layer_norm_rms_epsilon"))
    qwen = _FlashNextLayers(model, weights, shape)
    ratios = weights.counts("attention.compress_ratios", default=[0] * shape.layers)
    ngram_layers = weights.counts("ple.layers", default=[])
    weights.require(len(ratios) >= shape.layers, "a compression ratio for each layer")
    weights.require(len(ngram_layers) <= 1, "at most one n-gram layer")

    embedding = weights.embedding(shape)
    operations: list[Operation[Any]] = [EmbedOp(model, embedding)]
    for layer, is_recurrent in enumerate(qwen.recurrent_layers()):
        prefix = f"blk.{layer}."
        if layer in ngram_layers:
            operations.append(qwen.ngrams(prefix))
        if is_recurrent:
            operations.append(qwen.delta_net(prefix, qwen.mix(prefix + "hc_attn_"), silu_gate=False))
        else:
            weights.require(
                ratios[layer] > 0 or not weights.has(prefix + "indexer.k_proj"),
                f"attention.compress_ratios above 0 for layer {layer}, which has an indexer",
            )
            operations.append(qwen.sparse_attention(prefix, ratios[layer]))
        operations.append(qwen.moe(prefix, qwen.mix(prefix + "hc_ffn_"), has_shared_expert=True))
    output = weights.output(shape)
    operations.append(HeadOp(model, qwen.head_mix("output_hc_"), output))

    if not weights.draft:
        return record_program(model, operations)
    draft = _FlashNextLayers(model, weights.draft, weights.draft.shape(shape.streams))
    return record_program(model, operations, draft.draft_layer(embedding, output, max(ratios[: shape.layers])))


class _FlashNextLayers(QwenLayers):
    """Adds the operations that only Flash-Next has."""

    @property
    def _residual_width(self) -> int:
        return self.shape.streams * self.shape.width

    def draft_layer(self, embedding: Matrix, output: Matrix, model_ratio: int) -> list[Operation[Any]]:
        """Returns the MTP layer. It shares the model's embedding and head, so any copies in its file go unused."""
        weights = self.weights
        width = self.shape.width
        layer = self.shape.layers
        prefix = f"blk.{layer}."
        ratios = weights.counts("attention.compress_ratios", default=[])
        ratio = ratios[layer] if layer < len(ratios) else 0
        if not ratio and weights.has(prefix + "indexer.k_proj"):  # Unsloth's files give no ratio for this layer.
            ratio = model_ratio

        draft_input = DraftInputOp(
            self.model,
            table=embedding,
            embedding_norm=weights.floats(prefix + "nextn.enorm", width),
            residual_norm=weights.floats(prefix + "nextn.hnorm", self._residual_width),
            projection=weights.matrix(prefix + "nextn.eh_proj", 2 * width, width),
        )
        return [
            draft_input,
            self.sparse_attention(prefix, ratio),
            self.moe(prefix, self.mix(prefix + "hc_ffn_"), has_shared_expert=True),
            HeadOp(self.model, self.head_mix(prefix + "nextn.hc_head_"), output, vocabulary=draft_input.vocabulary),
        ]

    def mix(self, prefix: str) -> MixInput:
        rank = self.weights.count("hyper_connection.low_rank")
        down, inject = self.weights.stacked(
            prefix, "down_inject", self._residual_width, down=rank, inject=self.shape.streams
        )
        return self._mix_input(prefix, down, inject)

    def head_mix(self, prefix: str) -> MixInput:
        """Returns the mixer before a head, which has no gates to compute."""
        rank = self.weights.count("hyper_connection.low_rank")
        return self._mix_input(prefix, self.weights.matrix(prefix + "down", self._residual_width, rank), inject=None)

    def _mix_input(self, prefix: str, down: Matrix, inject: Matrix | None) -> MixInput:
        return MixInput(
            model=self.model,
            norm=self.weights.floats(prefix + "norm", self._residual_width),
            down=down,
            inject=inject,
            up=self.weights.matrix(prefix + "up", down.rows, self._residual_width),
        )

    def sparse_attention(self, prefix: str, ratio: int) -> AttentionOp:
        """Returns attention whose indexer has blocks of `ratio` tokens. With a ratio of 0, it is dense."""
        source = self.mix(prefix + "hc_attn_")
        indexer = self._indexer(prefix + "indexer.", ratio) if ratio > 0 else None
        return self.attention(prefix, source, gated=True, indexer=indexer)

    def _indexer(self, prefix: str, ratio: int) -> Indexer:
        weights = self.weights
        width = self.shape.width
        heads = weights.count("attention.indexer.head_count")
        head_size = weights.count("attention.indexer.key_length")
        return Indexer(
            q=weights.matrix(prefix + "q_proj", width, heads * head_size),
            k=weights.matrix(prefix + "k_proj", width, head_size),
            q_norm=weights.floats(prefix + "q_norm", head_size),
            k_norm=weights.floats(prefix + "k_norm", head_size),
            ratio=ratio,
            budget=weights.count("attention.indexer.top_k", least=ratio) // ratio,
        )

    def ngrams(self, prefix: str) -> NgramOp:
        weights = self.weights
        residual_width = self._residual_width
        order = weights.count("ple.ngram_size", least=2)
        taps = weights.count("ple.conv_kernel")
        heads = (order - 1) * weights.count("ple.heads_per_ngram")  # for the n-grams of each length from 2 on
        head_size = weights.count("embedding_length_per_layer_input")
        hash = NgramHash(
            multipliers=weights.counts("ple.layer_multipliers"),
            sizes=weights.counts("ple.head_vocab_sizes"),
            offsets=weights.counts("ple.head_offsets"),
            reset_token=weights.count("ple.eos_token_id", least=0),
        )
        weights.require(
            len(hash.multipliers) == order and len(hash.sizes) == len(hash.offsets) == heads,
            "whole n-gram hash constants",
        )
        ngrams = NgramWeights(
            table=weights.table("per_layer_token_embd", head_size),
            hash=hash,
            key=weights.matrix(prefix + "ple_key", heads * head_size, residual_width),
            value=weights.matrix(prefix + "ple_value", heads * head_size, self.shape.width),
            key_norm=weights.floats(prefix + "ple_norm_key", residual_width),
            query_norm=weights.floats(prefix + "ple_norm_query", residual_width),
            conv_norm=weights.floats(prefix + "ple_norm_conv", residual_width),
            conv=weights.floats(prefix + "ple_conv1d", taps, residual_width),
            taps=taps,
        )
        return NgramOp(self.model, ngrams)
