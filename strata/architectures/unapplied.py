"""Refuses a model whose file asks for arithmetic that its architecture's `forward` did not record.

Such a model would load and give wrong answers with no error. `Weights` notes every tensor and key that `forward`
reads, and the checks here look at what is left. A tensor that is left over is refused unless it is known to be
harmless. Files carry many keys that only describe them, so a key is refused only if it is known to matter.
"""

from strata.program.weights import Weights

# Ollama keeps the vision tower, its projector and an MTP layer in the model's file. None has a part in a text's logits.
_HARMLESS_PREFIXES = ("v.", "mm.", "mtp.")

# A draft layer uses the model's embedding and head, of which these tensors are copies.
_DRAFT_COPIES = ("nextn.embed_tokens.", "nextn.shared_head_head.")

# Converters write 0 for a scale or a limit that the model does not have.
_NO_SCALE = (0, 1)
_NO_LIMIT = (0,)

# The keys by which llama.cpp or Ollama change a model's arithmetic, each with the values that change nothing.
# "{}" stands for the architecture. A key that holds a value for each layer must be neutral in every layer.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "{}.embedding_scale": _NO_SCALE,
    "{}.residual_scale": _NO_SCALE,
    "{}.logit_scale": _NO_SCALE,
    "{}.final_logit_softcapping": _NO_LIMIT,
    "{}.hidden_activation": ("silu", "swiglu"),
    "{}.swiglu_clamp": _NO_LIMIT,
    "{}.swiglu_clamp_exp": _NO_LIMIT,
    "{}.swiglu_clamp_shexp": _NO_LIMIT,
    "{}.expert_weights_scale": _NO_SCALE,
    "{}.expert_weights_norm": (True,),
    "{}.norm_top_k_prob": (True,),  # Ollama's name for expert_weights_norm
    "{}.expert_gating_func": (0, 1),  # unset, or softmax
    "{}.expert_group_count": (0, 1),
    "{}.router_logit_softcapping": _NO_LIMIT,
    "{}.attn_logit_softcapping": _NO_LIMIT,
    "{}.attention.causal": (True,),
    "{}.attention.clamp_kqv": _NO_LIMIT,
    "{}.attention.max_alibi_bias": _NO_LIMIT,
    "{}.attention.sliding_window": _NO_LIMIT,
    "{}.rope.scaling.attn_factor": (1,),
    "{}.rope.scaling.alpha": _NO_SCALE,
    "{}.rope.scaling.yarn_attn_factor": (),  # replaces YaRN's gain
    "{}.rope.scaling.yarn_ext_factor": (-1, 1),  # unset, or the whole ramp
    "{}.rope.scaling.yarn_log_multiplier": (0,),
    "{}.rope.section_order": ("tyxz",),
    "{}.ssm.v_head_reordered": (True,),  # if False, Ollama pairs DeltaNet's value and key heads in another order
    "prism.hadamard.version": (),  # the weights are rotated, and each product's input would have to be
}

# Either key stretches the context linearly, unless rope.scaling.type says "none". YaRN reads the first.
_ROPE_FACTORS = ("rope.scaling.factor", "rope.scale_linear")


def refuse_unapplied(weights: Weights) -> None:
    """Raises SetupError if the model or its draft layer has a tensor or a key that was not applied and may matter."""
    layers = weights.shape().layers
    draft_layers = range(layers, weights.count("block_count"))
    harmless = (*_HARMLESS_PREFIXES, *(f"blk.{layer}." for layer in draft_layers))
    _refuse_tensors(weights, [name for name in weights.unread_tensors() if not name.startswith(harmless)])
    _refuse_keys(weights)

    if draft := weights.draft:
        # The rest of a draft layer's file is the model itself, or copies of its tensors.
        prefix = f"blk.{draft.shape().layers}."
        unread = [name for name in draft.unread_tensors() if name.startswith(prefix)]
        _refuse_tensors(draft, [name for name in unread if not name.removeprefix(prefix).startswith(_DRAFT_COPIES)])
        _refuse_keys(draft)


def _refuse_tensors(weights: Weights, names: list[str]) -> None:
    if names:
        others = f" and {len(names) - 1:,} more" if len(names) > 1 else ""
        raise weights.unapplied(f"has the tensor {names[0]}{others}")


def _refuse_keys(weights: Weights) -> None:
    metadata = weights.files.metadata
    neutral_values = {key.format(weights.architecture): values for key, values in _NEUTRAL_VALUES.items()}
    if metadata.get(weights.full_key("rope.scaling.type")) != "none":
        neutral_values |= {weights.full_key(key): _NO_SCALE for key in _ROPE_FACTORS}

    for key in weights.unread_keys():
        if key in neutral_values:
            value = metadata[key]
            by_layer = value if isinstance(value, list) else [value]
            if any(item not in neutral_values[key] for item in by_layer):
                raise weights.unapplied(f"sets {key} to {value!r:.60}")
