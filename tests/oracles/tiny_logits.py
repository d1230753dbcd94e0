"""Writes tests/data/ARCHITECTURE.npz: what transformers makes of a model in tiny_models.py, in float32.

Needs torch and transformers 5.27. Run `python -m oracles.tiny_logits ARCHITECTURE` in tests/. With `yarn` after
the architecture, it writes ARCHITECTURE-yarn.npz for the same model under tiny_models.YARN.
"""

import re
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers.modeling_layers import MtpLayer, MtpLayerHC

from support import tiny_models as tiny

PROMPT_TOKENS = 80
GREEDY_TOKENS = 8
BYTE_TOKENS = 256  # The prompt is made of these, and of one END_OF_TEXT.
END_OF_TEXT_AT = 20
DRAFTED_AFTER = [10, 63]
DRAFTS = 3

# A token is clear if its logits stay this close in each of several trials with relative noise in all weights.
WEIGHT_NOISE = 0.004
CLEAR_ERROR = 0.025
NOISE_TRIALS = 8

UNSCALED = {"rope_type": "default"}
YARN = {
    "rope_type": "yarn",
    "factor": tiny.YARN["rope.scaling.factor"],
    "original_max_position_embeddings": tiny.YARN["rope.scaling.original_context_length"],
}

# Patterns that turn GGUF's tensor names into those of transformers, in order. "@" marks a mixer's parts on the way.
GRANITE_NAMES = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    "attn_([qkv])": r"self_attn.\1_proj",
    "ffn_gate_inp": "block_sparse_moe.router",
    "ffn_(gate_up|down)_exps.weight": r"block_sparse_moe.experts.\1_proj",
}
QWEN_NAMES = {
    "per_layer_token_embd": "layers.1.ple.ple_embedding.ngram_embedding",
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    r"\battn_norm": "input_layernorm",
    r"\b(ffn|post_attention)_norm": "post_attention_layernorm",
    "output_hc_": "hyper_connection_mixer.@",
    "hc_attn_": "attn_hyper_connection.@",
    "hc_ffn_": "mlp_hyper_connection.@",
    "@norm": "hc_norm",
    "@(down|up)": r"input_mix_weight_\1",
    "@inject": "block_inject_weight",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_(a|b)(lpha|eta)": r"linear_attn.in_proj_\1",
    "ssm_out": "linear_attn.out_proj",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_(conv1d|norm)": r"linear_attn.\1",
    "attn_output": "self_attn.o_proj",
    "attn_([qk]_norm)": r"self_attn.\1",
    r"attn_([qkv])\.": r"self_attn.\1_proj.",
    "indexer.([qk])_norm": r"self_attn.indexer.\1_layernorm",
    "indexer.qk_proj": "self_attn.indexer.index_qk_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_inp": "mlp.gate",
    "ffn_(gate|up|down)_shexp": r"mlp.shared_expert.\1_proj",
    "ffn_(gate_up|down)_exps.weight": r"mlp.experts.\1_proj",
    "ple_(key|value)": r"ple.\1_proj",
    "ple_(conv1d|norm_)": r"ple.\1",
}


def join(tensors, first, second, both):
    """Stacks each tensor with `first` in its name on its partner with `second`, under the name with `both`."""
    for name in [name for name in tensors if first in name]:
        pair = [tensors.pop(name), tensors.pop(name.replace(first, second))]
        tensors[name.replace(first, both)] = np.concatenate(pair, axis=-2)


def load(module, tensors, names):
    """Fills every parameter of a module from the tensors, of which none may be left over."""
    join(tensors, "ffn_gate_exps", "ffn_up_exps", "ffn_gate_up_exps")
    parameters = dict(module.named_parameters())
    for name, values in tensors.items():
        for pattern, replacement in {"blk": "layers", **names}.items():
            name = re.sub(pattern, replacement, name)
        parameter = parameters.pop(name)
        parameter.copy_(torch.tensor(values).reshape(parameter.shape))
    assert not parameters, parameters.keys()


def load_model(model, tensors, names, head):
    model.lm_head.weight.copy_(torch.tensor(head))
    load(model.model, tensors, names)
    return model.eval()


def granite(scaling):
    config = transformers.GraniteMoeConfig(
        vocab_size=tiny.VOCABULARY,
        hidden_size=96,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_local_experts=12,
        num_experts_per_tok=3,
        rms_norm_eps=1e-6,
        logits_scaling=0.5,
        attention_multiplier=0.25,
        embedding_multiplier=6.0,
        residual_multiplier=0.5,
        rope_parameters={**scaling, "rope_theta": 5000.0},
    )
    tensors = tiny.granite_tensors()
    for name, values in tensors.items():
        if re.search("attn_[qk]", name):  # from adjacent pairs back to the halves of a head
            tensors[name] = values.reshape(-1, 12, 2, 96).swapaxes(1, 2).reshape(-1, 96)
    return load_model(transformers.GraniteMoeForCausalLM(config), tensors, GRANITE_NAMES, tensors["token_embd.weight"])


def qwen3(scaling):
    config = transformers.Qwen3MoeConfig(
        vocab_size=tiny.VOCABULARY,
        hidden_size=96,
        moe_intermediate_size=96,
        num_hidden_layers=2,
        head_dim=24,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_experts=12,
        num_experts_per_tok=3,
        norm_topk_prob=True,
        rope_parameters={**scaling, "rope_theta": 5000.0},
    )
    tensors = tiny.qwen3_tensors()
    return load_model(transformers.Qwen3MoeForCausalLM(config), tensors, QWEN_NAMES, tensors.pop("output.weight"))


def grouped_heads(values, axis):
    """Reorders the value heads on an axis. GGUF's head h uses key head h % 2, and transformers' uses h // 3."""
    moved = np.moveaxis(values, axis, 0)
    return np.moveaxis(moved.reshape(3, 2, -1).swapaxes(0, 1).reshape(moved.shape), 0, axis)


def hybrid_shapes(scaling):
    """Returns the part of the config that Qwen3.5 and Flash-Next have in common."""
    return dict(
        vocab_size=tiny.VOCABULARY,
        hidden_size=96,
        num_hidden_layers=3,
        full_attention_interval=3,
        num_attention_heads=6,
        num_key_value_heads=2,
        head_dim=48,
        num_experts=12,
        num_experts_per_tok=3,
        moe_intermediate_size=40,
        shared_expert_intermediate_size=64,
        linear_conv_kernel_dim=3,
        linear_key_head_dim=16,
        linear_value_head_dim=24,
        linear_num_key_heads=2,
        linear_num_value_heads=6,
        eos_token_id=tiny.END_OF_TEXT,
        rope_parameters={
            **scaling,
            "rope_theta": 1e4,
            "partial_rotary_factor": 0.25,
            "mrope_section": [2, 2, 2],
        },
    )


def qwen35(scaling):
    model = transformers.Qwen3_5MoeForCausalLM(transformers.Qwen3_5MoeTextConfig(**hybrid_shapes(scaling)))
    tensors = as_published(tiny.qwen35_tensors())
    return load_model(model, tensors, QWEN_NAMES, tensors.pop("output.weight"))


def qwen(scaling):
    config = transformers.Qwen4ExpTextConfig(
        **hybrid_shapes(scaling),
        hc_count=3,
        hc_lowrank=12,
        indexer_n_heads=6,
        indexer_kv_heads=1,
        indexer_head_dim=24,
        indexer_budget=39,
        indexer_compress_ratio=3,
        output_gate_type="sigmoid",
        ple_layer_ids=[2],
        ple_embed_dim=96,
        ple_conv_kernel_size=3,
        ngram_size=4,
        heads_per_ngram=2,
        ngram_vocab_size_base=10,
    )
    model = transformers.Qwen4ExpForCausalLM(config)
    tensors = tiny.qwen_tensors()
    ngrams = model.model.layers[1].ple.ple_embedding
    assert ngrams.ngram_heads_vocab_sizes.tolist() == tiny.QWEN["ple.head_vocab_sizes"].tolist()
    ngrams.layer_multipliers.copy_(torch.tensor(tiny.QWEN["ple.layer_multipliers"].astype(np.int64)))
    return load_model(model, as_published(tensors), QWEN_NAMES, tensors.pop("output.weight"))


def as_published(tensors):
    """Undoes what the converter does to a Qwen checkpoint."""
    qk_channels = 2 * tiny.QWEN["ssm.group_count"] * tiny.QWEN["ssm.state_size"]
    for name, values in tensors.items():
        if "norm" in name and "ssm_norm" not in name:
            values = values - 1
        if re.search("attn_qkv|ssm_conv1d", name):
            values = np.concatenate([values[:qk_channels], grouped_heads(values[qk_channels:], axis=0)])
        if re.search(r"attn_gate|ssm_(a|beta|dt|out)", name):
            values = grouped_heads(values, axis=1 if "ssm_out" in name else 0)
        tensors[name] = np.log(-values) if name.endswith("ssm_a") else values
    join(tensors, "indexer.q_proj", "indexer.k_proj", "indexer.qk_proj")
    return tensors


def flash_next_draft_layer(model, seen):
    """Returns transformers' MTP layer for the tiny Flash-Next, which reads the residuals before the heads' mixers."""
    attention = model.model.layers[2]
    mixer = model.model.hyper_connection_mixer
    layer = MtpLayerHC(model.config, type(attention), type(mixer.hc_norm), type(mixer), layer_idx=2).eval()
    tensors = as_published(tiny.draft_tensors())
    tensors["e_proj.weight"], tensors["h_proj.weight"] = np.split(tensors.pop("blk.3.nextn.eh_proj.weight"), 2, axis=1)
    names = {"layers.3.nextn.hc_head_": "output_hc_", "layers.3.nextn.": "", "layers.3": "mtp_block", **QWEN_NAMES}
    load(layer, tensors, names)
    mixer.register_forward_pre_hook(lambda _, args: seen.update(trunk=args[0]))
    layer.hyper_connection_mixer.register_forward_pre_hook(lambda _, args: seen.update(draft=args[0]))
    return layer


def qwen35_draft_layer(model, seen):
    """Returns transformers' MTP layer for the tiny Qwen3.5. As in llama.cpp and vLLM, it reads the heads' inputs."""
    norm = model.model.norm
    layer = MtpLayer(model.config, type(model.model.layers[2]), type(norm), layer_idx=2).eval()
    names = {"layers.3.nextn.shared_head_norm": "post_norm", "layers.3.nextn.": "", "layers.3": "mtp_block"}
    load(layer, as_published(tiny.qwen35_draft_tensors()), names | QWEN_NAMES)
    norm.register_forward_hook(lambda _, args, result: seen.update(trunk=result))
    layer.post_norm.register_forward_hook(lambda _, args, result: seen.update(draft=result))
    return layer


DRAFT_LAYERS = {"qwen35moe": qwen35_draft_layer, "qwen4exp": flash_next_draft_layer}


def draft_chains(model, make_layer, tokens):
    """Returns, for each of DRAFTED_AFTER, the logits of DRAFTS greedy steps of the MTP layer after that many tokens."""
    trunk = model.model
    seen = {}  # Hooks leave here the attention layer's last arguments, and what a next draft would read.
    layer = make_layer(model, seen)
    trunk.layers[2].register_forward_pre_hook(lambda _, args, kwargs: seen.update(kwargs), with_kwargs=True)

    chains = []
    for length in DRAFTED_AFTER:
        next_token = int(model(torch.tensor([tokens[:length]]), use_cache=False).logits[0, -1].argmax())
        following = [*tokens[1:length], next_token]
        residuals = seen["trunk"]
        for _ in range(DRAFTS):
            model(torch.tensor([following]), use_cache=False)  # only for the mask and the RoPE tables of this length
            embedded = trunk.embed_tokens(torch.tensor([following]))
            hidden = layer(embedded, residuals, seen["position_embeddings"], seen["attention_mask"], None, None)
            logits = model.lm_head(hidden)[0, -1]
            chains.append(logits)
            following.append(int(logits.argmax()))
            residuals = torch.cat([residuals, seen["draft"][:, -1:]], dim=1)
    return {
        "drafted_after": DRAFTED_AFTER,
        "draft_chains": torch.stack(chains).reshape(len(DRAFTED_AFTER), DRAFTS, -1).numpy(),
    }


def expected(model, least_lead):
    """Returns a prompt, its logits and its greedy continuation.

    The prompt has only tokens whose experts and blocks win clearly, so that rounding cannot change those choices. Each
    greedy token leads by `least_lead` standard deviations of the logits.
    """
    random = np.random.RandomState(0)
    clean = {name: parameter.clone() for name, parameter in model.named_parameters()}

    def logits(tokens, noise=0.0):
        for name, parameter in model.named_parameters():
            parameter.copy_(clean[name] * (1 + noise * torch.randn_like(parameter)))
        return model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()

    def is_clear(tokens):
        exact = logits(tokens)[-1]
        errors = (np.linalg.norm(logits(tokens, WEIGHT_NOISE)[-1] - exact) for _ in range(NOISE_TRIALS))
        return all(error < CLEAR_ERROR * np.linalg.norm(exact) for error in errors)

    tokens = []
    while len(tokens) < PROMPT_TOKENS:
        wants_end = len(tokens) >= END_OF_TEXT_AT and tiny.END_OF_TEXT not in tokens
        token = tiny.END_OF_TEXT if wants_end else random.randint(BYTE_TOKENS)
        if is_clear([*tokens, token]):
            tokens.append(token)
        elif wants_end:  # It may be clear one position later.
            tokens.append(random.randint(BYTE_TOKENS))

    greedy = []
    while len(greedy) < GREEDY_TOKENS:
        last = logits(tokens + greedy)[-1]
        second, best = np.sort(last)[-2:]
        if best - second >= least_lead * last.std():
            greedy.append(int(last.argmax()))
        else:  # Begin again, with another last token of the prompt.
            candidates = random.permutation(BYTE_TOKENS).tolist()
            tokens[-1] = next(token for token in candidates if is_clear([*tokens[:-1], token]))
            greedy = []
    return {"tokens": tokens, "logits": logits(tokens), "greedy": greedy}


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    name = sys.argv[1]
    with_yarn = sys.argv[2:] == ["yarn"]
    make_model = {"granitemoe": granite, "qwen3moe": qwen3, "qwen35moe": qwen35, "qwen4exp": qwen}[name]
    model = make_model(YARN if with_yarn else UNSCALED)
    arrays = expected(model, least_lead=0.03 if name.startswith("qwen3") else 0)
    if with_yarn:
        name += "-yarn"
    elif name in DRAFT_LAYERS:
        arrays |= draft_chains(model, DRAFT_LAYERS[name], arrays["tokens"])
    np.savez_compressed(Path(__file__).parents[1] / f"data/{name}.npz", **arrays)
