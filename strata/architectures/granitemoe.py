"""Granite MoE: a pre-norm transformer with routed experts and four fixed scales."""

from strata.program.blocks import Blocks, Rope
from strata.program.program import Limits, Program
from strata.program.weights import Weights


def forward(w: Weights, limits: Limits) -> Program:
    shape = w.shape()
    width, heads = shape.width, w.count("attention.head_count")
    kv_heads, size = w.count("attention.head_count_kv", heads), w.count("attention.key_length", width // heads)
    rope = Rope(w.count("rope.dimension_count", size), w.number("rope.freq_base", 1e4), adjacent_pairs=True)
    if not w.flag("rope.scaling.finetuned", True):  # in a Granite, this key turns RoPE off
        raise w.unapplied("sets granitemoe.rope.scaling.finetuned to False")
    ops = Blocks(w, shape, limits, w.number("attention.layer_norm_rms_epsilon"), _scale(w, "residual_scale"))

    ops.embed(w.embedding(shape), _scale(w, "embedding_scale"))
    for layer in range(shape.layers):
        b = f"blk.{layer}."
        q, k, v = w.stacked(b, "attn_qkv", width, attn_q=heads * size, attn_k=kv_heads * size, attn_v=kv_heads * size)
        ops.attention(
            ops.norm(w.floats(b + "attn_norm", width)),
            q=q,
            k=k,
            v=v,
            out=w.matrix(b + "attn_output", heads * size, width),
            head_size=size,
            rope=rope,
            scale=w.number("attention.scale", 0.0),
        )
        ops.moe(
            ops.norm(w.floats(b + "ffn_norm", width)),
            w.matrix(b + "ffn_gate_inp", width, shape.experts),
            w.experts(b, width, w.count("feed_forward_length", most=1 << 14), shape.experts),
        )
    ops.head(ops.norm(w.floats("output_norm", width)), w.output(shape), 1 / _scale(w, "logit_scale"))
    return ops.program()


def _scale(w: Weights, key: str) -> float:
    """Returns one of the fixed scales. As in llama.cpp, 0 means that there is none."""
    return w.number(key, 1.0) or 1.0
