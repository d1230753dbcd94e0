"""Granite MoE: a pre-norm transformer with routed experts and four fixed scales."""

from typing import Any

from strata.program.forward import record_program
from strata.program.model import Model
from strata.program.ops.attention import AttentionOp, AttentionWeights
from strata.program.ops.base import Operation
from strata.program.ops.embed import EmbedOp
from strata.program.ops.head import HeadOp
from strata.program.ops.moe import MoeOp
from strata.program.ops.norm import NormInput
from strata.program.ops.rope import Rope, read_yarn
from strata.program.program import Limits, Program
from strata.program.weights import MAX_EXPERT_FF, Weights

_DEFAULT_ROPE_BASE = 10_000.0


def forward(weights: Weights, limits: Limits) -> Program:
    shape = weights.shape()
    if not weights.flag("rope.scaling.finetuned", default=True):  # In a Granite, this key turns RoPE off.
        raise weights.unapplied("sets granitemoe.rope.scaling.finetuned to False")
    eps = weights.number("attention.layer_norm_rms_epsilon")
    model = Model(weights, shape, limits, eps=eps, residual_scale=_scale(weights, "residual_scale"))

    operations: list[Operation[Any]] = [EmbedOp(model, weights.embedding(shape), _scale(weights, "embedding_scale"))]
    for layer in range(shape.layers):
        prefix = f"blk.{layer}."
        operations.append(_attention(model, prefix))
        operations.append(_moe(model, prefix))
    logit_scale = 1 / _scale(weights, "logit_scale")
    operations.append(HeadOp(model, _norm(model, "output_norm"), weights.output(shape), logit_scale))
    return record_program(model, operations)


def _scale(weights: Weights, key: str) -> float:
    """Returns one of the fixed scales. As in llama.cpp, 0 means that there is none."""
    return weights.number(key, default=1.0) or 1.0


def _norm(model: Model, name: str) -> NormInput:
    return NormInput(model, model.weights.floats(name, model.shape.width))


def _attention(model: Model, prefix: str) -> AttentionOp:
    weights = model.weights
    width = model.shape.width
    heads = weights.count("attention.head_count")
    head_size = weights.count("attention.key_length", default=width // heads)
    queries = head_size * heads
    keys = head_size * weights.count("attention.head_count_kv", default=heads)
    rope = Rope(
        rotated=weights.count("rope.dimension_count", default=head_size),
        base=weights.number("rope.freq_base", default=_DEFAULT_ROPE_BASE),
        adjacent_pairs=True,
        yarn=read_yarn(weights),
    )
    q, k, v = weights.stacked(prefix, "attn_qkv", width, attn_q=queries, attn_k=keys, attn_v=keys)
    attention = AttentionWeights(
        q=q,
        k=k,
        v=v,
        out=weights.matrix(prefix + "attn_output", queries, width),
        head_size=head_size,
        rope=rope,
        scale=weights.number("attention.scale", default=0.0),
    )
    return AttentionOp(model, _norm(model, prefix + "attn_norm"), attention)


def _moe(model: Model, prefix: str) -> MoeOp:
    weights = model.weights
    shape = model.shape
    ff = weights.count("feed_forward_length", most=MAX_EXPERT_FF)
    return MoeOp(
        model,
        _norm(model, prefix + "ffn_norm"),
        router=weights.matrix(prefix + "ffn_gate_inp", shape.width, shape.experts),
        experts=weights.experts(prefix, shape.width, ff, shape.experts),
    )
