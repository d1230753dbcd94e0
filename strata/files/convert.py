"""Converts a Granite MoE checkpoint from safetensors to a standard Q8_0 GGUF.

The default model is published as safetensors, so fetch.py converts it once, after its download. The result is an
ordinary GGUF file with llama.cpp's names for keys and tensors.
"""

import contextlib
import json
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from strata.files.download import publish
from strata.kernels.system import remove_file

# The files that a conversion needs beside the safetensors.
SOURCE_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json")
_CONVERSION_VERSION = 1  # written into the file, so that a later converter can recognise this one's output
_INDEX_LENGTH = struct.Struct("<Q")  # a safetensors file starts with the length of its JSON index

_Floats = NDArray[np.float32]
_Json = Mapping[str, Any]


def can_convert(config: _Json) -> bool:
    """Tells from a checkpoint's config.json whether it is a model that `convert` writes in full."""
    if config.get("model_type") != "granitemoe":
        return False
    return not config.get("rope_scaling") and not config.get("attention_bias")


def convert(sources: Mapping[str, Path], target: Path, check_cancelled: Callable[[], None]) -> None:
    """Writes the GGUF file `target`, which gets that name only when it is whole.

    `sources` gives the path of each of SOURCE_FILES and of each safetensors file, by its name in the repo.
    `check_cancelled` is called for each tensor, and stops the conversion by raising.
    """
    config = json.loads(sources["config.json"].read_bytes())
    tokenizer = json.loads(sources["tokenizer.json"].read_bytes())
    tokenizer_config = json.loads(sources["tokenizer_config.json"].read_bytes())
    checkpoint = _Checkpoint(path for name, path in sources.items() if name.endswith(".safetensors"))

    partial = target.with_suffix(".part")
    writer = gguf.GGUFWriter(partial, "granitemoe")
    try:
        writer.add_name(target.stem.removesuffix("-Q8_0"))
        _add_hyperparameters(writer, config)
        _add_tokenizer(writer, config, tokenizer, tokenizer_config)
        for name, values in _gguf_tensors(config, checkpoint):
            check_cancelled()
            _add_tensor(writer, name, values)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        publish(partial, target)
    finally:
        with contextlib.suppress(OSError):  # On a full disk, closing fails too. Windows removes no open file.
            writer.close()
        remove_file(partial)


class _Checkpoint:
    """The tensors of some safetensors files. It reads one tensor at a time, and widens it to F32.

    The safetensors package is not used, because it cannot give BF16 to NumPy. The files are not mapped, because Windows
    would refuse to remove them for as long as anything, such as a traceback, refers to the mapping.
    """

    def __init__(self, paths: Iterable[Path]) -> None:
        # For each tensor, its file, where that file's data starts, and its entry in the file's index.
        self._tensors: dict[str, tuple[Path, int, _Json]] = {}
        for path in paths:
            with path.open("rb") as file:
                (index_bytes,) = _INDEX_LENGTH.unpack(file.read(_INDEX_LENGTH.size))
                index = json.loads(file.read(index_bytes))
            for name, entry in index.items():
                self._tensors[name] = (path, _INDEX_LENGTH.size + index_bytes, entry)

    def weight(self, module: str) -> _Floats:
        """Returns the weight of the PyTorch module of that name."""
        path, data_start, entry = self._tensors[f"{module}.weight"]
        start, end = entry["data_offsets"]
        data = np.fromfile(path, np.uint8, count=end - start, offset=data_start + start)
        values = gguf.dequantize(data, gguf.GGMLQuantizationType[entry["dtype"]])
        return np.array(values).reshape(entry["shape"])


def _interleave_rotary_halves(projection: _Floats, heads: int) -> _Floats:
    """Reorders the rows of a query or key projection, head by head.

    The checkpoint's RoPE pairs each dimension of a head's first half with one of its second half. GGUF's Granite pairs
    neighbouring dimensions.
    """
    halves = projection.reshape(heads, 2, -1, projection.shape[1])
    return halves.swapaxes(1, 2).reshape(projection.shape)


def _gguf_tensors(config: _Json, checkpoint: _Checkpoint) -> Iterator[tuple[str, _Floats]]:
    """Yields each tensor under its GGUF name, less the suffix `.weight`."""
    yield "token_embd", checkpoint.weight("model.embed_tokens")
    yield "output_norm", checkpoint.weight("model.norm")
    if not config.get("tie_word_embeddings"):
        yield "output", checkpoint.weight("lm_head")

    for layer in range(config["num_hidden_layers"]):
        source = f"model.layers.{layer}."
        prefix = f"blk.{layer}."
        queries = checkpoint.weight(source + "self_attn.q_proj")
        keys = checkpoint.weight(source + "self_attn.k_proj")
        yield prefix + "attn_norm", checkpoint.weight(source + "input_layernorm")
        yield prefix + "attn_q", _interleave_rotary_halves(queries, config["num_attention_heads"])
        yield prefix + "attn_k", _interleave_rotary_halves(keys, config["num_key_value_heads"])
        yield prefix + "attn_v", checkpoint.weight(source + "self_attn.v_proj")
        yield prefix + "attn_output", checkpoint.weight(source + "self_attn.o_proj")

        gate, up = np.split(checkpoint.weight(source + "block_sparse_moe.input_linear"), 2, axis=1)
        yield prefix + "ffn_norm", checkpoint.weight(source + "post_attention_layernorm")
        yield prefix + "ffn_gate_inp", checkpoint.weight(source + "block_sparse_moe.router.layer")
        yield prefix + "ffn_gate_exps", gate
        yield prefix + "ffn_up_exps", up
        yield prefix + "ffn_down_exps", checkpoint.weight(source + "block_sparse_moe.output_linear")


def _add_tensor(writer: gguf.GGUFWriter, name: str, values: _Floats) -> None:
    """Adds a tensor as Q8_0. Norms and routers stay F32: they are small, and a router's error would change experts."""
    if values.ndim == 1 or name.endswith("ffn_gate_inp"):
        writer.add_tensor(f"{name}.weight", values)
    else:
        q8_0 = gguf.GGMLQuantizationType.Q8_0
        writer.add_tensor(f"{name}.weight", gguf.quantize(values, q8_0), raw_dtype=q8_0)


def _add_hyperparameters(writer: gguf.GGUFWriter, config: _Json) -> None:
    rope = config.get("rope_parameters", config)  # the table is new in transformers 5
    writer.add_uint32("strata.conversion.version", _CONVERSION_VERSION)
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
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_expert_count(config["num_local_experts"])
    writer.add_expert_used_count(config["num_experts_per_tok"])
    writer.add_attention_scale(config["attention_multiplier"])
    writer.add_embedding_scale(config["embedding_multiplier"])
    writer.add_residual_scale(config["residual_multiplier"])
    writer.add_logit_scale(config["logits_scaling"])


class _Token(NamedTuple):
    """One entry of the vocabulary, as GGUF stores it."""

    text: str
    type: gguf.TokenType


def _vocabulary(tokenizer: _Json, size: int) -> list[_Token]:
    """Lists the tokens by id, with padding for the rows of the embedding that have no token."""
    by_id = {id: _Token(text, gguf.TokenType.NORMAL) for text, id in tokenizer["model"]["vocab"].items()}
    for added in tokenizer["added_tokens"]:
        type = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        by_id[added["id"]] = _Token(added["content"], type)
    return [by_id.get(id, _Token(f"[PAD{id}]", gguf.TokenType.UNUSED)) for id in range(size)]


def _add_tokenizer(writer: gguf.GGUFWriter, config: _Json, tokenizer: _Json, tokenizer_config: _Json) -> None:
    vocabulary = _vocabulary(tokenizer, config["vocab_size"])
    pre_tokenizers = tokenizer["pre_tokenizer"].get("pretokenizers", [])
    splits_digits = any(pre_tokenizer["type"] == "Digits" for pre_tokenizer in pre_tokenizers)
    # tokenizer.json has a merge either as "a b" or as ["a", "b"].
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in tokenizer["model"]["merges"]]

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("refact" if splits_digits else "gpt-2")
    writer.add_token_list([token.text for token in vocabulary])
    writer.add_token_types([token.type for token in vocabulary])
    writer.add_token_merges(merges)
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(tokenizer_config.get("add_bos_token", False))
    if "chat_template" in tokenizer_config:
        writer.add_chat_template(tokenizer_config["chat_template"])
