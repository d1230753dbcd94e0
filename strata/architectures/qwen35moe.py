"""Qwen3.5 MoE: Gated DeltaNet or gated attention, and routed experts beside a shared one."""

from strata.architectures.qwen_layers import QwenLayers
from strata.program.blocks import Blocks
from strata.program.program import Limits, Program
from strata.program.weights import Weights


def forward(w: Weights, limits: Limits) -> Program:
    shape = w.shape()
    ops = Blocks(w, shape, limits, w.number("attention.layer_norm_rms_epsilon"))
    qwen = QwenLayers(w, shape, ops)

    ops.embed(w.embedding(shape))
    for layer, is_recurrent in enumerate(qwen.recurrent()):
        b = f"blk.{layer}."
        if is_recurrent:
            qwen.delta_net(b, qwen.norm(b + "attn_norm"), silu_gate=True)
        else:
            qwen.attention(b, qwen.norm(b + "attn_norm"), gated=True)
        qwen.moe(b, qwen.norm(b + "post_attention_norm"), shared=True)
    ops.head(qwen.norm("output_norm"), w.output(shape))
    return ops.program()
