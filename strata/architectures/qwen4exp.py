"""Qwen3.8-Flash-Next: hyper-connections around Gated DeltaNet or sparse attention, experts, and an n-gram table."""

from strata.architectures.qwen_layers import QwenLayers
from strata.kernels.steps import Matrix
from strata.program.blocks import Blocks, Branch, Indexer, NgramHash
from strata.program.program import Limits, Program
from strata.program.weights import Weights


def forward(w: Weights, limits: Limits) -> Program:
    shape = w.shape(streams=w.count("hyper_connection.count", most=16))
    ops = Blocks(w, shape, limits, w.number("attention.layer_norm_rms_epsilon"))
    model = _Model(w, shape, ops)
    ratios, ngram_layers = w.counts("attention.compress_ratios", [0] * shape.layers), w.counts("ple.layers", [])
    w.require(len(ratios) >= shape.layers, "a compression ratio for each layer")
    w.require(len(ngram_layers) <= 1, "at most one n-gram layer")

    embedding = w.embedding(shape)
    ops.embed(embedding)
    for layer, is_recurrent in enumerate(model.recurrent()):
        b = f"blk.{layer}."
        if layer in ngram_layers:
            model.ngrams(b)
        if is_recurrent:
            model.delta_net(b, model.mix(b + "hc_attn_"), silu_gate=False)
        else:
            w.require(
                ratios[layer] > 0 or not w.has(b + "indexer.k_proj"),
                f"attention.compress_ratios above 0 for layer {layer}, which has an indexer",
            )
            model.sparse_attention(b, model.mix(b + "hc_attn_"), ratios[layer])
        model.moe(b, model.mix(b + "hc_ffn_"), shared=True)
    output = w.output(shape)
    ops.head(model.mix("output_hc_", injects=False), output)
    if w.draft:
        _Model(w.draft, w.draft.shape(shape.streams), ops).draft(embedding, output, max(ratios[: shape.layers]))
    return ops.program()


class _Model(QwenLayers):
    def draft(self, embedding: Matrix, output: Matrix, trunk_ratio: int) -> None:
        """The MTP layer. It shares the model's embedding and head, so the copies that some files carry go unused."""
        w, layer, width = self.w, self.shape.layers, self.shape.width
        b, ratios = f"blk.{layer}.", w.counts("attention.compress_ratios", [])
        self.ops.draft_input(
            embedding,
            w.floats(b + "nextn.enorm", width),
            w.floats(b + "nextn.hnorm", self.shape.streams * width),
            w.matrix(b + "nextn.eh_proj", 2 * width, width),
        )
        ratio = ratios[layer] if layer < len(ratios) else 0
        if not ratio and w.has(b + "indexer.k_proj"):  # Unsloth's files give no ratio for this layer
            ratio = trunk_ratio
        self.sparse_attention(b, self.mix(b + "hc_attn_"), ratio)
        self.moe(b, self.mix(b + "hc_ffn_"), shared=True)
        self.ops.head(self.mix(b + "nextn.hc_head_", injects=False), output)

    def mix(self, p: str, injects: bool = True) -> Branch:
        w, streams = self.w, self.shape.streams
        wide, rank = streams * self.shape.width, w.count("hyper_connection.low_rank")
        if not injects:
            return self.ops.mix(
                w.floats(p + "norm", wide), w.matrix(p + "down", wide, rank), None, w.matrix(p + "up", rank, wide)
            )
        down, inject = w.stacked(p, "down_inject", wide, down=rank, inject=streams)
        return self.ops.mix(w.floats(p + "norm", wide), down, inject, w.matrix(p + "up", rank, wide))

    def sparse_attention(self, b: str, branch: Branch, ratio: int) -> None:
        self.attention(b, branch, gated=True, indexer=self.indexer(b + "indexer.", ratio) if ratio > 0 else None)

    def indexer(self, p: str, ratio: int) -> Indexer:
        w, width, size = self.w, self.shape.width, self.w.count("attention.indexer.key_length")
        return Indexer(
            q=w.matrix(p + "q_proj", width, w.count("attention.indexer.head_count") * size),
            k=w.matrix(p + "k_proj", width, size),
            q_norm=w.floats(p + "q_norm", size),
            k_norm=w.floats(p + "k_norm", size),
            ratio=ratio,
            budget=w.count("attention.indexer.top_k", least=ratio) // ratio,
        )

    def ngrams(self, b: str) -> None:
        w, width, wide = self.w, self.shape.width, self.shape.streams * self.shape.width
        order, taps = w.count("ple.ngram_size", least=2), w.count("ple.conv_kernel")
        heads, head_size = (order - 1) * w.count("ple.heads_per_ngram"), w.count("embedding_length_per_layer_input")
        hash = NgramHash(
            multipliers=w.counts("ple.layer_multipliers"),
            sizes=w.counts("ple.head_vocab_sizes"),
            offsets=w.counts("ple.head_offsets"),
            reset_token=w.count("ple.eos_token_id", least=0),
        )
        w.require(
            len(hash.multipliers) == order and len(hash.sizes) == len(hash.offsets) == heads,
            "whole n-gram hash constants",
        )
        self.ops.ngrams(
            w.table("per_layer_token_embd", head_size),
            hash,
            key=w.matrix(b + "ple_key", heads * head_size, wide),
            value=w.matrix(b + "ple_value", heads * head_size, width),
            key_norm=w.floats(b + "ple_norm_key", wide),
            query_norm=w.floats(b + "ple_norm_query", wide),
            conv_norm=w.floats(b + "ple_norm_conv", wide),
            conv=w.floats(b + "ple_conv1d", taps, wide),
            taps=taps,
        )
