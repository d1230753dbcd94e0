"""Qwen3 MoE: a pre-norm transformer with normalised queries and keys, and routed experts."""

from strata.architectures.qwen_layers import QwenLayers
from strata.program.blocks import Blocks
from strata.program.program import Limits, Program
from strata.program.weights import Weights


def forward(w: Weights, limits: Limits) -> Program:
    shape = w.shape()
    ops = Blocks(w, shape, limits, w.number("attention.layer_norm_rms_epsilon"))
    qwen = QwenLayers(w, shape, ops)

    ops.embed(w.embedding(shape))
    for layer in range(shape.layers):
        b = f"blk.{layer}."
        qwen.attention(b, qwen.norm(b + "attn_norm"), gated=False)
        qwen.moe(b, qwen.norm(b + "ffn_norm"), shared=False)
    ops.head(qwen.norm("output_norm"), w.output(shape))
    return ops.program()
