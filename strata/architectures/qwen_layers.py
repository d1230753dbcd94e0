"""The operations that the Qwen architectures share, by the names of their tensors.

The converter has already added 1 to the norms that need it, stored -exp(A_log) as ssm_a, and ordered the value heads
so that head h uses key head h % key_heads.
"""

import attrs

from strata.program.model import Model
from strata.program.ops.attention import AttentionOp, AttentionWeights, Indexer
from strata.program.ops.base import BranchInput
from strata.program.ops.delta_net import DeltaNetOp, DeltaNetWeights
from strata.program.ops.moe import MoeOp, SharedExpert
from strata.program.ops.norm import NormInput
from strata.program.ops.rope import Rope, read_yarn
from strata.program.program import Shape
from strata.program.weights import MAX_EXPERT_FF, Weights

_KV_HEADS = "attention.head_count_kv"


@attrs.frozen
class QwenLayers:
    """Builds a model's operations from one file: its own, or its draft layer's. A `prefix` is like "blk.7."."""

    model: Model
    weights: Weights
    shape: Shape  # as that file gives it

    def recurrent_layers(self) -> list[bool]:
        """Returns for each layer whether it has DeltaNet in place of attention."""
        weights = self.weights
        layers = self.shape.layers
        interval = weights.count("full_attention_interval", default=4)
        implied = [int((layer + 1) % interval != 0) for layer in range(layers)]
        if weights.is_per_layer(_KV_HEADS) and 0 in weights.counts(_KV_HEADS):
            implied = [int(heads == 0) for heads in weights.counts(_KV_HEADS)]
        recurrent = weights.counts("attention.recurrent_layers", default=implied)
        weights.require(len(recurrent) >= layers, "a kind for each layer")
        return [bool(flag) for flag in recurrent[:layers]]

    def norm(self, name: str) -> NormInput:
        return NormInput(self.model, self.weights.floats(name, self.shape.width))

    def delta_net(self, prefix: str, source: BranchInput, *, silu_gate: bool) -> DeltaNetOp:
        weights = self.weights
        width = self.shape.width
        key_heads = weights.count("ssm.group_count")
        heads = weights.count("ssm.time_step_rank")
        values = weights.count("ssm.inner_size")
        channels = 2 * key_heads * weights.count("ssm.state_size") + values
        taps = weights.count("ssm.conv_kernel")
        qkv, z = weights.stacked(prefix, "attn_qkv_gate", width, attn_qkv=channels, attn_gate=values)
        beta, alpha = weights.stacked(prefix, "ssm_beta_alpha", width, ssm_beta=heads, ssm_alpha=heads)
        dt_bias = "ssm_dt" if prefix + "ssm_dt" in weights.files.tensors else "ssm_dt.bias"  # The first is Ollama's.
        delta_net = DeltaNetWeights(
            qkv=qkv,
            z=z,
            beta=beta,
            alpha=alpha,
            out=weights.matrix(prefix + "ssm_out", values, width),
            conv=weights.floats(prefix + "ssm_conv1d", taps, channels),
            a=weights.floats(prefix + "ssm_a", heads),
            dt_bias=weights.floats(prefix + dt_bias, heads),
            norm=weights.floats(prefix + "ssm_norm", values // heads),
            key_heads=key_heads,
            taps=taps,
            silu_gate=silu_gate,
        )
        return DeltaNetOp(self.model, source, delta_net)

    def attention(
        self, prefix: str, source: BranchInput, *, gated: bool, indexer: Indexer | None = None
    ) -> AttentionOp:
        weights = self.weights
        width = self.shape.width
        head_size = weights.count("attention.key_length")
        queries = head_size * weights.count("attention.head_count")
        keys = head_size * self._kv_heads()
        q_rows = 2 * queries if gated else queries
        q, k, v = weights.stacked(prefix, "attn_qkv", width, attn_q=q_rows, attn_k=keys, attn_v=keys)
        attention = AttentionWeights(
            q=q,
            k=k,
            v=v,
            out=weights.matrix(prefix + "attn_output", queries, width),
            q_norm=weights.floats(prefix + "attn_q_norm", head_size),
            k_norm=weights.floats(prefix + "attn_k_norm", head_size),
            head_size=head_size,
            rope=self._rope(head_size),
            scale=weights.number("attention.scale", default=0.0),
            indexer=indexer,
        )
        return AttentionOp(self.model, source, attention)

    def _kv_heads(self) -> int:
        """Returns the KV heads of an attention layer. Ollama lists them by layer, with 0 for DeltaNet's layers."""
        if not self.weights.is_per_layer(_KV_HEADS):
            return self.weights.count(_KV_HEADS)
        counts = set(self.weights.counts(_KV_HEADS)) - {0}
        self.weights.require(
            len(counts) == 1 and min(counts) > 0, "the same number of KV heads in every attention layer"
        )
        return counts.pop()

    def _rope(self, head_size: int) -> Rope:
        """M-RoPE's first three axes differ only in pictures, which the Model sees to. A fourth is refused."""
        weights = self.weights
        sections = weights.counts("rope.dimension_sections", default=[])
        if any(sections[3:]):
            raise weights.unapplied(f"sets {weights.full_key('rope.dimension_sections')} to {sections[:4]}")
        return Rope(
            rotated=weights.count("rope.dimension_count", default=head_size),
            base=weights.number("rope.freq_base"),
            yarn=read_yarn(weights),
        )

    def moe(self, prefix: str, source: BranchInput, *, has_shared_expert: bool) -> MoeOp:
        weights = self.weights
        shape = self.shape
        ff = weights.count("expert_feed_forward_length", most=MAX_EXPERT_FF)
        return MoeOp(
            self.model,
            source,
            router=weights.matrix(prefix + "ffn_gate_inp", shape.width, shape.experts),
            experts=weights.experts(prefix, shape.width, ff, shape.experts),
            shared=self._shared_expert(prefix) if has_shared_expert else None,
        )

    def _shared_expert(self, prefix: str) -> SharedExpert:
        weights = self.weights
        width = self.shape.width
        ff = weights.count("expert_shared_feed_forward_length")
        return SharedExpert(
            gate=weights.matrix(prefix + "ffn_gate_shexp", width, ff),
            up=weights.matrix(prefix + "ffn_up_shexp", width, ff),
            down=weights.matrix(prefix + "ffn_down_shexp", ff, width),
            weight=weights.matrix(prefix + "ffn_gate_inp_shexp", width, 1),
        )
