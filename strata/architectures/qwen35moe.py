"""Qwen3.5 MoE: Gated DeltaNet or gated attention, and routed experts beside a shared one."""

from typing import Any

import attrs

from strata.architectures.qwen_layers import QwenLayers
from strata.kernels.steps import Matrix
from strata.program.forward import record_program
from strata.program.model import Model
from strata.program.ops.base import Operation
from strata.program.ops.draft import DraftInputOp, HeadNorms
from strata.program.ops.embed import EmbedOp
from strata.program.ops.head import HeadOp
from strata.program.ops.norm import NormInput
from strata.program.program import Limits, Program
from strata.program.weights import Weights


def forward(weights: Weights, limits: Limits) -> Program:
    shape = weights.shape()
    model = Model(weights, shape, limits, eps=weights.number("attention.layer_norm_rms_epsilon"))
    qwen = QwenLayers(model, weights, shape)

    embedding = weights.embedding(shape)
    operations: list[Operation[Any]] = [EmbedOp(model, embedding)]
    for layer, is_recurrent in enumerate(qwen.recurrent_layers()):
        prefix = f"blk.{layer}."
        source = qwen.norm(prefix + "attn_norm")
        if is_recurrent:
            operations.append(qwen.delta_net(prefix, source, silu_gate=True))
        else:
            operations.append(qwen.attention(prefix, source, gated=True))
        operations.append(qwen.moe(prefix, qwen.norm(prefix + "post_attention_norm"), has_shared_expert=True))
    head_norm = attrs.evolve(qwen.norm("output_norm"), buffer_name="head input")
    output = weights.output(shape)
    operations.append(HeadOp(model, head_norm, output))

    if not weights.draft:
        return record_program(model, operations)
    draft = QwenLayers(model, weights.draft, weights.draft.shape())
    return record_program(model, operations, _draft_layer(draft, embedding, head_norm, output))


def _draft_layer(
    qwen: QwenLayers, embedding: Matrix, model_head_norm: NormInput, output: Matrix
) -> list[Operation[Any]]:
    """Returns the MTP layer. It shares the model's embedding and head, so any copies in its file go unused."""
    weights = qwen.weights
    width = qwen.shape.width
    prefix = f"blk.{qwen.shape.layers}."
    own_norm = prefix + "nextn.shared_head_norm"
    head_norm = qwen.norm(own_norm) if weights.has(own_norm) else model_head_norm
    head_norm = attrs.evolve(head_norm, buffer_name="draft head input")

    draft_input = DraftInputOp(
        qwen.model,
        table=embedding,
        embedding_norm=weights.floats(prefix + "nextn.enorm", width),
        residual_norm=weights.floats(prefix + "nextn.hnorm", width),
        projection=weights.matrix(prefix + "nextn.eh_proj", 2 * width, width),
        head_norms=HeadNorms(model=model_head_norm, draft=head_norm),
    )
    return [
        draft_input,
        qwen.attention(prefix, qwen.norm(prefix + "attn_norm"), gated=True),
        qwen.moe(prefix, qwen.norm(prefix + "post_attention_norm"), has_shared_expert=True),
        HeadOp(qwen.model, head_norm, output, vocabulary=draft_input.vocabulary),
    ]
