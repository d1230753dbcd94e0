"""Converts a Granite MoE checkpoint from safetensors to a standard Q8_0 GGUF."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

SOURCE_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json")
_VERSION = 1
_Floats = NDArray[np.float32]


def can_convert(config: Mapping[str, Any]) -> bool:
    return (
        config.get("model_type") == "granitemoe" and not config.get("rope_scaling") and not config.get("attention_bias")
    )


def publish(partial: Path, target: Path) -> None:
    """Gives a finished file its name, so that the name never holds half of one."""
    with partial.open("rb") as file:
        os.fsync(file.fileno())
    partial.replace(target)


def convert(sources: Mapping[str, Path], target: Path) -> None:
    """`sources` gives the paths of SOURCE_FILES and of the safetensors files."""
    config, tokenizer, tokenizer_config = (json.loads(sources[name].read_bytes()) for name in SOURCE_FILES)
    partial = target.with_suffix(".part")
    writer = gguf.GGUFWriter(partial, "granitemoe")
    try:
        writer.add_name(target.stem.removesuffix("-Q8_0"))
        _describe_model(writer, config)
        _describe_tokenizer(writer, config, tokenizer, tokenizer_config)
        for name, values in _tensors(
            config, _Checkpoint([p for n, p in sources.items() if n.endswith(".safetensors")])
        ):
            if values.ndim == 1 or name.endswith("ffn_gate_inp"):
                writer.add_tensor(f"{name}.weight", values)
            else:
                q8_0 = gguf.GGMLQuantizationType.Q8_0
                writer.add_tensor(f"{name}.weight", gguf.quantize(values, q8_0), raw_dtype=q8_0)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        publish(partial, target)
    finally:
        partial.unlink(missing_ok=True)


class _Checkpoint:
    """Maps the files and widens one tensor at a time. The safetensors package cannot give BF16 to NumPy."""

    def __init__(self, paths: list[Path]) -> None:
        self.entries: dict[str, tuple[NDArray[np.uint8], Any]] = {}
        for path in paths:
            data = np.memmap(path, np.uint8, "r")
            start = 8 + int(data[:8].view("<u8")[0])
            self.entries |= {name: (data[start:], entry) for name, entry in json.loads(bytes(data[8:start])).items()}

    def __getitem__(self, name: str) -> _Floats:
        data, entry = self.entries[f"{name}.weight"]
        raw = np.asarray(data[slice(*entry["data_offsets"])])
        return np.array(gguf.dequantize(raw, gguf.GGMLQuantizationType[entry["dtype"]])).reshape(entry["shape"])


def _adjacent_pairs(weights: _Floats, heads: int) -> _Floats:
    """GGUF's Granite turns neighbouring dimensions, where the checkpoint turns the two halves of a head."""
    return weights.reshape(heads, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)


def _tensors(config: Mapping[str, Any], checkpoint: _Checkpoint) -> Iterator[tuple[str, _Floats]]:
    yield "token_embd", checkpoint["model.embed_tokens"]
    yield "output_norm", checkpoint["model.norm"]
    if not config.get("tie_word_embeddings"):
        yield "output", checkpoint["lm_head"]
    for i in range(config["num_hidden_layers"]):
        source, block = f"model.layers.{i}.", f"blk.{i}."
        yield block + "attn_norm", checkpoint[source + "input_layernorm"]
        yield block + "attn_q", _adjacent_pairs(checkpoint[source + "self_attn.q_proj"], config["num_attention_heads"])
        yield block + "attn_k", _adjacent_pairs(checkpoint[source + "self_attn.k_proj"], config["num_key_value_heads"])
        yield block + "attn_v", checkpoint[source + "self_attn.v_proj"]
        yield block + "attn_output", checkpoint[source + "self_attn.o_proj"]
        yield block + "ffn_norm", checkpoint[source + "post_attention_layernorm"]
        yield block + "ffn_gate_inp", checkpoint[source + "block_sparse_moe.router.layer"]
        gate, up = np.split(checkpoint[source + "block_sparse_moe.input_linear"], 2, axis=1)
        yield block + "ffn_gate_exps", gate
        yield block + "ffn_up_exps", up
        yield block + "ffn_down_exps", checkpoint[source + "block_sparse_moe.output_linear"]


def _describe_model(writer: gguf.GGUFWriter, config: Mapping[str, Any]) -> None:
    writer.add_uint32("strata.conversion.version", _VERSION)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_expert_count(config["num_local_experts"])
    writer.add_expert_used_count(config["num_experts_per_tok"])
    writer.add_attention_scale(config["attention_multiplier"])
    writer.add_embedding_scale(config["embedding_multiplier"])
    writer.add_residual_scale(config["residual_multiplier"])
    writer.add_logit_scale(config["logits_scaling"])


def _describe_tokenizer(
    writer: gguf.GGUFWriter, config: Mapping[str, Any], tokenizer: Mapping[str, Any], settings: Mapping[str, Any]
) -> None:
    tokens = {id: (text, gguf.TokenType.NORMAL) for text, id in tokenizer["model"]["vocab"].items()}
    for added in tokenizer["added_tokens"]:
        tokens[added["id"]] = (
            added["content"],
            gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED,
        )
    listed = [tokens.get(id, (f"[PAD{id}]", gguf.TokenType.UNUSED)) for id in range(config["vocab_size"])]
    splitters = tokenizer["pre_tokenizer"].get("pretokenizers", [])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("refact" if any(splitter["type"] == "Digits" for splitter in splitters) else "gpt-2")
    writer.add_token_list([text for text, _ in listed])
    writer.add_token_types([kind for _, kind in listed])
    writer.add_token_merges(
        [merge if isinstance(merge, str) else " ".join(merge) for merge in tokenizer["model"]["merges"]]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(settings.get("add_bos_token", False))
    if "chat_template" in settings:
        writer.add_chat_template(settings["chat_template"])
