"""Qwen3.8-Flash-Next: hyper-connections around Gated DeltaNet or sparse attention, experts, and an n-gram table.

The converter has already added 1 to the norms that need it, stored -exp(A_log) as ssm_a, and ordered the value heads
so that head h uses key head h % key_heads.
"""

import attrs

from strata.blocks import Blocks, Branch, Indexer, NgramHash, Rope, SharedExpert
from strata.kernels.steps import Matrix
from strata.program import Limits, Program, Shape
from strata.weights import Weights


def forward(w: Weights, limits: Limits) -> Program:
    shape = w.shape(streams=w.count("hyper_connection.count", most=16))
    ops = Blocks(w, shape, limits, w.number("attention.layer_norm_rms_epsilon"))
    model = _Model(w, shape, ops)
    interval = w.count("full_attention_interval", 4)
    recurrent = w.counts("attention.recurrent_layers", [(i + 1) % interval for i in range(shape.layers)])
    ratios = w.counts("attention.compress_ratios", [0] * shape.layers)
    ngram_layers = w.counts("ple.layers", [])
    w.require(min(len(recurrent), len(ratios)) >= shape.layers, "a kind and a compression ratio for each layer")
    w.require(len(ngram_layers) <= 1, "at most one n-gram layer")

    embedding = w.embedding(shape.width, shape.vocabulary)
    ops.embed(embedding)
    for layer in range(shape.layers):
        b = f"blk.{layer}."
        if layer in ngram_layers:
            model.ngrams(b)
        if recurrent[layer]:
            model.delta_net(b, model.mix(b + "hc_attn_"))
        else:
            model.attention(b, model.mix(b + "hc_attn_"), ratios[layer])
        model.moe(b, model.mix(b + "hc_ffn_"))
    output = w.matrix("output" if w.has("output") else "token_embd", shape.width, shape.vocabulary)
    ops.head(model.mix("output_hc_", injects=False), output)
    if w.draft:
        _Model(w.draft, w.draft.shape(shape.streams), ops).draft(embedding, output)
    return ops.program()


@attrs.frozen
class _Model:
    w: Weights
    shape: Shape
    ops: Blocks

    def draft(self, embedding: Matrix, output: Matrix) -> None:
        """The MTP layer. It shares the model's embedding and head, so the copies that some files carry go unused."""
        w, layer, width = self.w, self.shape.layers, self.shape.width
        b, ratios = f"blk.{layer}.", w.counts("attention.compress_ratios", [])
        self.ops.draft_input(
            embedding,
            w.floats(b + "nextn.enorm", width),
            w.floats(b + "nextn.hnorm", self.shape.streams * width),
            w.matrix(b + "nextn.eh_proj", 2 * width, width),
        )
        self.attention(b, self.mix(b + "hc_attn_"), ratios[layer] if layer < len(ratios) else 0)
        self.moe(b, self.mix(b + "hc_ffn_"))
        self.ops.head(self.mix(b + "nextn.hc_head_", injects=False), output)

    def mix(self, p: str, injects: bool = True) -> Branch:
        w, streams = self.w, self.shape.streams
        wide, rank = streams * self.shape.width, w.count("hyper_connection.low_rank")
        if not injects:
            return self.ops.mix(
                w.floats(p + "norm", wide), w.matrix(p + "down", wide, rank), None, w.matrix(p + "up", rank, wide)
            )
        down, inject = w.pair(p + "down_inject", wide, (p + "down", rank), (p + "inject", streams))
        return self.ops.mix(w.floats(p + "norm", wide), down, inject, w.matrix(p + "up", rank, wide))

    def delta_net(self, b: str, branch: Branch) -> None:
        w, width = self.w, self.shape.width
        key_heads, heads, values = w.count("ssm.group_count"), w.count("ssm.time_step_rank"), w.count("ssm.inner_size")
        channels, taps = 2 * key_heads * w.count("ssm.state_size") + values, w.count("ssm.conv_kernel")
        qkv, z = w.pair(b + "attn_qkv_gate", width, (b + "attn_qkv", channels), (b + "attn_gate", values))
        beta, alpha = w.pair(b + "ssm_beta_alpha", width, (b + "ssm_beta", heads), (b + "ssm_alpha", heads))
        self.ops.delta_net(
            branch,
            qkv=qkv,
            z=z,
            beta=beta,
            alpha=alpha,
            out=w.matrix(b + "ssm_out", values, width),
            conv=w.floats(b + "ssm_conv1d", taps, channels),
            a=w.floats(b + "ssm_a", heads),
            dt_bias=w.floats(b + "ssm_dt.bias", heads),
            norm=w.floats(b + "ssm_norm", values // heads),
            key_heads=key_heads,
            taps=taps,
        )

    def attention(self, b: str, branch: Branch, ratio: int) -> None:
        w, width = self.w, self.shape.width
        heads, kv_heads = w.count("attention.head_count"), w.count("attention.head_count_kv")
        size = w.count("attention.key_length")
        self.ops.attention(
            branch,
            q=w.matrix(b + "attn_q", width, 2 * heads * size),
            k=w.matrix(b + "attn_k", width, kv_heads * size),
            v=w.matrix(b + "attn_v", width, kv_heads * size),
            out=w.matrix(b + "attn_output", heads * size, width),
            q_norm=w.floats(b + "attn_q_norm", size),
            k_norm=w.floats(b + "attn_k_norm", size),
            head_size=size,
            rope=Rope(w.count("rope.dimension_count"), w.number("rope.freq_base")),
            indexer=self.indexer(b + "indexer.", ratio) if ratio > 0 else None,
        )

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

    def moe(self, b: str, branch: Branch) -> None:
        w, width, experts = self.w, self.shape.width, self.shape.experts
        shared_ff = w.count("expert_shared_feed_forward_length")
        self.ops.moe(
            branch,
            w.matrix(b + "ffn_gate_inp", width, experts),
            w.experts(b, width, w.count("expert_feed_forward_length", most=1 << 14), experts),
            SharedExpert(
                gate=w.matrix(b + "ffn_gate_shexp", width, shared_ff),
                up=w.matrix(b + "ffn_up_shexp", width, shared_ff),
                down=w.matrix(b + "ffn_down_shexp", shared_ff, width),
                weight=w.matrix(b + "ffn_gate_inp_shexp", width, 1),
            ),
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
