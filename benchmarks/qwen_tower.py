"""Describes the generated vision tower. Both published models have this one, but for the width of its rows."""

import math

import numpy as np

from strata.benchmarks.random_tensors import RandomTensor, Spread, with_spreads
from strata.files.gguf_header import Entry
from strata.kernels import abi
from strata.kernels.formats import FORMATS
from strata.program.tower import PATCH_VALUES, TOKEN_PATCHES

BLOCKS = 27
_WIDTH = 1152
_FF = 4304
_HEADS = 16
_TABLE_SIDE = 48
_F32 = FORMATS["F32"]


def metadata(row_width: int, blocks: int = BLOCKS) -> dict[str, object]:
    """Returns the keys of an mmproj file."""
    vision = {
        "block_count": blocks,
        "embedding_length": _WIDTH,
        "feed_forward_length": _FF,
        "attention.head_count": _HEADS,
        "attention.layer_norm_epsilon": 1e-6,
        "patch_size": abi.PATCH_SIDE,
        "spatial_merge_size": abi.MERGE_SIDE,
        "image_size": _TABLE_SIDE * abi.PATCH_SIDE,
        "image_mean": np.full(abi.COLOURS, 0.5, np.float32),
        "image_std": np.full(abi.COLOURS, 0.5, np.float32),
        "projection_dim": row_width,
    }
    return {
        "general.architecture": "clip",
        "general.type": "mmproj",
        "clip.projector_type": "qwen3vl_merger",
        "clip.has_vision_encoder": True,
        "clip.use_gelu": True,
        **{f"clip.vision.{key}": value for key, value in vision.items()},
    }


def _linear(name: str, columns: int, rows: int) -> list[RandomTensor]:
    entries: list[Entry] = [(f"{name}.weight", (columns, rows), FORMATS["BF16"]), (f"{name}.bias", (rows,), _F32)]
    return with_spreads(entries, gains={})


def _norm(name: str) -> list[RandomTensor]:
    return [
        RandomTensor(f"{name}.weight", (_WIDTH,), _F32, Spread(0.9, 1.1)),
        RandomTensor(f"{name}.bias", (_WIDTH,), _F32, Spread(-0.1, 0.1)),
    ]


def tensors(row_width: int, blocks: int = BLOCKS) -> list[RandomTensor]:
    """Returns the tensors of a BF16 mmproj file."""
    frame_shape = (abi.PATCH_SIDE, abi.PATCH_SIDE, abi.COLOURS, _WIDTH)
    frame_spread = Spread(-1 / math.sqrt(PATCH_VALUES), 1 / math.sqrt(PATCH_VALUES))
    found = [
        RandomTensor("v.patch_embd.weight", frame_shape, _F32, frame_spread),
        RandomTensor("v.patch_embd.weight.1", frame_shape, _F32, frame_spread),
        RandomTensor("v.patch_embd.bias", (_WIDTH,), _F32, Spread(-0.1, 0.1)),
        RandomTensor("v.position_embd.weight", (_WIDTH, _TABLE_SIDE**2), _F32, Spread(-0.5, 0.5)),
    ]
    for block in range(blocks):
        prefix = f"v.blk.{block}."
        found += [*_norm(prefix + "ln1"), *_norm(prefix + "ln2")]
        found += _linear(prefix + "attn_qkv", _WIDTH, 3 * _WIDTH)
        found += _linear(prefix + "attn_out", _WIDTH, _WIDTH)
        found += _linear(prefix + "ffn_up", _WIDTH, _FF)
        found += _linear(prefix + "ffn_down", _FF, _WIDTH)
    merged_width = TOKEN_PATCHES * _WIDTH
    found += _norm("v.post_ln")
    found += _linear("mm.0", merged_width, merged_width)
    found += _linear("mm.2", merged_width, row_width)
    return found
