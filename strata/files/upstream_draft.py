"""Reads Flash-Next's draft layer from the folder that the C++ Strata's `--mtp` names.

That folder has three files:

- dense.bin holds every tensor but the routed experts, in formats that GGUF has too. Its norms include their +1.
- dense.txt has a line for each of those: its name in the checkpoint, its format, rows, columns, offset and size.
- experts.bin holds the experts in Q2_0, one after the other. Each has four planes: the codes of its gate and up rows,
  which alternate, the codes of its down rows, and then the scales of both in the same order.

The kernels read a block's scale beside its codes, so the bytes are rearranged once into a GGUF file in the cache. No
value changes.
"""

import hashlib
import logging
import os
from pathlib import Path
from typing import Any, NamedTuple, cast

import attrs
import gguf
import numpy as np
from numpy.typing import NDArray

from strata.errors import SetupError
from strata.files.gguf_header import read_header
from strata.files.shards import ModelFiles
from strata.kernels.formats import FORMATS, Format
from strata.kernels.sizes import HALF_BYTES
from strata.kernels.system import folder_locked, remove_file, replace_file
from strata.machine.folders import cache_folder

log = logging.getLogger(__name__)
_ARCHITECTURE = "qwen4exp"
_FILES = ("dense.txt", "dense.bin", "experts.bin")
_SOURCE_KEY = "strata.conversion.source"  # says which state of the folder a converted file was made from
_CONVERSION_VERSION = 1
_KEY_DIGITS = 12
_EXPERT_FORMAT = FORMATS["Q2_0"]
_MATRICES_PER_EXPERT = 3

# The names in GGUF of the tensors that are taken over as they are, by their names in dense.txt.
_MIXERS = {
    "attn_hyper_connection": "hc_attn",
    "mlp_hyper_connection": "hc_ffn",
    "hyper_connection_mixer": "nextn.hc_head",
}
_MIXER_PARTS = {"hc_norm": "norm", "input_mix_weight_down": "down", "input_mix_weight_up": "up"}
_NAMES = {
    **{f"{mixer}.{part}": f"{_MIXERS[mixer]}_{_MIXER_PARTS[part]}" for mixer in _MIXERS for part in _MIXER_PARTS},
    "attn_hyper_connection.block_inject_weight": "hc_attn_inject",
    "mlp_hyper_connection.block_inject_weight": "hc_ffn_inject",
    "pre_fc_norm_embedding": "nextn.enorm",
    "pre_fc_norm_hidden": "nextn.hnorm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.indexer.q_layernorm": "indexer.q_norm",
    "self_attn.indexer.k_layernorm": "indexer.k_norm",
    "mlp.gate": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
    "mlp.shared_expert.up_proj": "ffn_up_shexp",
    "mlp.shared_expert.down_proj": "ffn_down_shexp",
}


class _Rows(NamedTuple):
    """A tensor as bytes, whose last axis is one row."""

    data: NDArray[np.uint8]
    format: Format

    @property
    def columns(self) -> int:
        return int(self.data.shape[-1]) // self.format.block_bytes * self.format.block_weights


def is_upstream_folder(path: Path) -> bool:
    """Tells whether `path` is a folder with a draft layer in the C++ Strata's own format, or with a part of one."""
    return any(os.path.exists(path / name) for name in _FILES)  # noqa: PTH110 (Path's own raises for odd names)


def open_upstream_draft(folder: Path, model: ModelFiles) -> ModelFiles:
    """Returns the folder's draft layer as an MTP file of `model` would have it. Raises SetupError."""
    if model.metadata.get("general.architecture") != _ARCHITECTURE:
        raise SetupError("it is a draft layer for Flash-Next.")
    try:
        converted = read_header(_converted_file(folder))
    except OSError as error:
        raise SetupError(f"{error.filename or 'its conversion'}: {error.strerror or error}.") from None

    blocks = model.value(f"{_ARCHITECTURE}.block_count", int)
    layers = blocks - model.value(f"{_ARCHITECTURE}.nextn_predict_layers", int, 0)
    by_name = {tensor.name: tensor for tensor in converted.tensors}
    _, expert_ff, experts = by_name["ffn_up_exps"].shape
    keys = {
        "block_count": layers + 1,
        "nextn_predict_layers": 1,
        "expert_count": experts,
        "expert_feed_forward_length": expert_ff,
    }
    tensors = [attrs.evolve(tensor, name=f"blk.{layers}.{name}.weight") for name, tensor in by_name.items()]
    return ModelFiles(
        path=folder,
        metadata=model.metadata | {f"{_ARCHITECTURE}.{key}": value for key, value in keys.items()},
        tensors={tensor.name: tensor for tensor in tensors},
    )


def _converted_file(folder: Path) -> Path:
    """Returns the cache's GGUF of the folder, which is made anew if it is damaged or the folder has changed."""
    key = hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:_KEY_DIGITS]
    target = cache_folder() / "drafts" / f"{key}.gguf"
    statuses = [(folder / name).stat() for name in _FILES]
    source = repr([_CONVERSION_VERSION, *((status.st_size, status.st_mtime_ns) for status in statuses)])
    if _is_made_from(target, source):
        return target

    target.parent.mkdir(parents=True, exist_ok=True)
    with folder_locked(target.parent):
        if not _is_made_from(target, source):  # Another process may have made it meanwhile.
            log.info("rearranging the draft layer in %s into %s, once", folder, target)
            _write(_read_tensors(folder), source, target)
    return target


def _is_made_from(target: Path, source: str) -> bool:
    try:
        return read_header(target).metadata.get(_SOURCE_KEY) == source
    except SetupError:
        return False


def _read_tensors(folder: Path) -> dict[str, _Rows]:
    """Returns the folder's tensors by their names in GGUF, without the layer's prefix."""
    try:
        dense = _read_dense(folder)
        tensors = {ours: dense[theirs] for theirs, ours in _NAMES.items()}

        of_embedding = dense["fc_embedding"]
        of_residual = dense["fc_hidden"]
        if of_embedding.format != of_residual.format:
            raise ValueError("fc_embedding and fc_hidden differ in format")
        tensors["nextn.eh_proj"] = _Rows(np.hstack([of_embedding.data, of_residual.data]), of_embedding.format)

        both = dense["self_attn.indexer.index_qk_proj"]
        key_rows = tensors["indexer.k_norm"].columns
        tensors["indexer.q_proj"] = _Rows(both.data[:-key_rows], both.format)
        tensors["indexer.k_proj"] = _Rows(both.data[-key_rows:], both.format)

        router = tensors["ffn_gate_inp"]
        return tensors | _read_experts(folder / "experts.bin", experts=len(router.data), width=router.columns)
    except KeyError as error:
        raise SetupError(f"its dense.txt lacks {error}, or has it in an unknown format.") from None
    except (ValueError, ZeroDivisionError) as error:
        raise SetupError(f"its files are cut short or do not belong together ({error}).") from None


def _read_dense(folder: Path) -> dict[str, _Rows]:
    data = np.fromfile(folder / "dense.bin", np.uint8)
    tensors = {}
    for line in (folder / "dense.txt").read_text(encoding="utf-8-sig").strip().splitlines():
        name, kind, *numbers = line.split()
        rows, columns, offset, size_bytes = map(int, numbers)
        if format := FORMATS.get(kind.upper()):
            tensor_bytes = data[offset : offset + size_bytes].reshape(rows, format.bytes_for(columns))
            tensors[name.removesuffix(".weight")] = _Rows(tensor_bytes, format)
    return tensors


def _read_experts(path: Path, *, experts: int, width: int) -> dict[str, _Rows]:
    blobs = np.fromfile(path, np.uint8).reshape(experts, -1)
    block_bytes = _EXPERT_FORMAT.block_bytes
    code_bytes = block_bytes - HALF_BYTES
    block_count = blobs.shape[1] // block_bytes
    codes, scales = np.split(blobs, [block_count * code_bytes], axis=1)
    blocks = np.concatenate(
        [scales.reshape(experts, block_count, HALF_BYTES), codes.reshape(experts, block_count, code_bytes)], axis=2
    )

    gate_and_up, down = np.split(blocks, [block_count * 2 // _MATRICES_PER_EXPERT], axis=1)
    alternating = gate_and_up.reshape(experts, -1, 2, _EXPERT_FORMAT.bytes_for(width))
    expert_ff = alternating.shape[1]
    return {
        "ffn_gate_exps": _Rows(alternating[:, :, 0], _EXPERT_FORMAT),
        "ffn_up_exps": _Rows(alternating[:, :, 1], _EXPERT_FORMAT),
        "ffn_down_exps": _Rows(down.reshape(experts, width, _EXPERT_FORMAT.bytes_for(expert_ff)), _EXPERT_FORMAT),
    }


def _write(tensors: dict[str, _Rows], source: str, target: Path) -> None:
    partial = target.with_suffix(".part")
    writer = gguf.GGUFWriter(partial, _ARCHITECTURE)
    writer.add_string(_SOURCE_KEY, source)
    for name, rows in tensors.items():
        # The gguf package lacks Q2_0. Given signed bytes, it takes a shape and a type's number as they are.
        data = np.ascontiguousarray(rows.data).view(np.int8)
        writer.add_tensor(name, data, (*data.shape[:-1], rows.columns), cast(Any, rows.format.id))
    try:
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        replace_file(partial, target)
    finally:
        remove_file(partial)
