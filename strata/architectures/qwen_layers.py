"""The blocks that the Qwen architectures share, by their tensors' names. `b` is a layer's prefix.

The converter has already added 1 to the norms that need it, stored -exp(A_log) as ssm_a, and ordered the value heads
so that head h uses key head h % key_heads.
"""

import attrs

from strata.program.blocks import Blocks, Branch, Indexer, Rope, SharedExpert
from strata.program.program import Shape
from strata.program.weights import Weights

_KV_HEADS = "attention.head_count_kv"


@attrs.frozen
class QwenLayers:
    w: Weights
    shape: Shape
    ops: Blocks

    def recurrent(self) -> list[int]:
        """Whether each layer has DeltaNet in place of attention."""
        layers, interval = self.shape.layers, self.w.count("full_attention_interval", 4)
        implied = [(i + 1) % interval for i in range(layers)]
        if self.w.is_per_layer(_KV_HEADS) and 0 in self.w.counts(_KV_HEADS):
            implied = [heads == 0 for heads in self.w.counts(_KV_HEADS)]
        recurrent = self.w.counts("attention.recurrent_layers", implied)
        self.w.require(len(recurrent) >= layers, "a kind for each layer")
        return recurrent[:layers]

    def _kv_heads(self) -> int:
        """Returns the KV heads of an attention layer. Ollama lists them by layer, with 0 for DeltaNet's layers."""
        if not self.w.is_per_layer(_KV_HEADS):
            return self.w.count(_KV_HEADS)
        counts = set(self.w.counts(_KV_HEADS)) - {0}
        self.w.require(len(counts) == 1 and min(counts) > 0, "the same number of KV heads in every attention layer")
        return counts.pop()

    def _rope(self, head_size: int) -> Rope:
        """Text has the same position on M-RoPE's first three axes, so without a fourth that is plain RoPE."""
        sections = self.w.counts("rope.dimension_sections", [])
        if any(sections[3:]):
            raise self.w.unapplied(f"sets {self.w.full_key('rope.dimension_sections')} to {sections[:4]}")
        return Rope(self.w.count("rope.dimension_count", head_size), self.w.number("rope.freq_base"))

    def norm(self, name: str) -> Branch:
        return self.ops.norm(self.w.floats(name, self.shape.width))

    def delta_net(self, b: str, branch: Branch, silu_gate: bool) -> None:
        w, width = self.w, self.shape.width
        key_heads, heads, values = w.count("ssm.group_count"), w.count("ssm.time_step_rank"), w.count("ssm.inner_size")
        channels, taps = 2 * key_heads * w.count("ssm.state_size") + values, w.count("ssm.conv_kernel")
        qkv, z = w.stacked(b, "attn_qkv_gate", width, attn_qkv=channels, attn_gate=values)
        beta, alpha = w.stacked(b, "ssm_beta_alpha", width, ssm_beta=heads, ssm_alpha=heads)
        dt_bias = "ssm_dt" if b + "ssm_dt" in w.files.tensors else "ssm_dt.bias"  # the first is Ollama's name
        self.ops.delta_net(
            branch,
            qkv=qkv,
            z=z,
            beta=beta,
            alpha=alpha,
            out=w.matrix(b + "ssm_out", values, width),
            conv=w.floats(b + "ssm_conv1d", taps, channels),
            a=w.floats(b + "ssm_a", heads),
            dt_bias=w.floats(b + dt_bias, heads),
            norm=w.floats(b + "ssm_norm", values // heads),
            key_heads=key_heads,
            taps=taps,
            silu_gate=silu_gate,
        )

    def attention(self, b: str, branch: Branch, gated: bool, indexer: Indexer | None = None) -> None:
        w, width, size = self.w, self.shape.width, self.w.count("attention.key_length")
        queries, keys = size * w.count("attention.head_count"), size * self._kv_heads()
        q, k, v = w.stacked(b, "attn_qkv", width, attn_q=(1 + gated) * queries, attn_k=keys, attn_v=keys)
        self.ops.attention(
            branch,
            q=q,
            k=k,
            v=v,
            out=w.matrix(b + "attn_output", queries, width),
            q_norm=w.floats(b + "attn_q_norm", size),
            k_norm=w.floats(b + "attn_k_norm", size),
            head_size=size,
            rope=self._rope(size),
            scale=w.number("attention.scale", 0.0),
            indexer=indexer,
        )

    def moe(self, b: str, branch: Branch, shared: bool) -> None:
        w, width, experts = self.w, self.shape.width, self.shape.experts
        self.ops.moe(
            branch,
            w.matrix(b + "ffn_gate_inp", width, experts),
            w.experts(b, width, w.count("expert_feed_forward_length", most=1 << 14), experts),
            self._shared_expert(b) if shared else None,
        )

    def _shared_expert(self, b: str) -> SharedExpert:
        w, width, ff = self.w, self.shape.width, self.w.count("expert_shared_feed_forward_length")
        return SharedExpert(
            gate=w.matrix(b + "ffn_gate_shexp", width, ff),
            up=w.matrix(b + "ffn_up_shexp", width, ff),
            down=w.matrix(b + "ffn_down_shexp", ff, width),
            weight=w.matrix(b + "ffn_gate_inp_shexp", width, 1),
        )
