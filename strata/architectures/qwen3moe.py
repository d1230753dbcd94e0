"""Qwen3 MoE: a pre-norm transformer with normalised queries and keys, and routed experts."""

from typing import Any

from strata.architectures.qwen_layers import QwenLayers
from strata.program.forward import record_program
from strata.program.model import Model
from strata.program.ops.base import Operation
from strata.program.ops.embed import EmbedOp
from strata.program.ops.head import HeadOp
from strata.program.program import Limits, Program
from strata.program.weights import Weights


def forward(weights: Weights, limits: Limits) -> Program:
    shape = weights.shape()
    model = Model(weights, shape, limits, eps=weights.number("attention.layer_norm_rms_epsilon"))
    qwen = QwenLayers(model, weights, shape)

    operations: list[Operation[Any]] = [EmbedOp(model, weights.embedding(shape))]
    for layer in range(shape.layers):
        prefix = f"blk.{layer}."
        operations.append(qwen.attention(prefix, qwen.norm(prefix + "attn_norm"), gated=False))
        operations.append(qwen.moe(prefix, qwen.norm(prefix + "ffn_norm"), has_shared_expert=False))
    operations.append(HeadOp(model, qwen.norm("output_norm"), weights.output(shape)))
    return record_program(model, operations)
