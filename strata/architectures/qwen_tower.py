"""Qwen3-VL's vision tower without deepstack, as Flash-Next and Qwen3.5 have it, from llama.cpp's `mmproj` file."""

import math

from strata.errors import SetupError
from strata.kernels import abi
from strata.kernels.steps import Pointer
from strata.program.tower import (
    PATCH_VALUES,
    TOKEN_PATCHES,
    LayerNorm,
    Linear,
    TowerBlock,
    TowerProgram,
    TowerWeights,
    record_tower,
)
from strata.program.weights import Weights
from strata.text.pictures import PLACEHOLDER_TOKENS

SEEING_ARCHITECTURES = ("qwen35moe", "qwen4exp")
_PROJECTOR = "qwen3vl_merger"

# These are far above the published towers' sizes, and keep a product within the CPU pool's scratch memory.
_MAX_BLOCKS = 100
_MAX_COLUMNS = 8192
_MAX_HEAD_SIZE = 128


def trace(model: Weights, tower: Weights, most_tokens: int) -> TowerProgram:
    """Returns a tower's program. Raises SetupError if it is no tower for this model, or does more than that program."""
    _check_pairing(model, tower)
    weights = _read(tower)
    if unread := tower.unread_tensors():  # Qwen3-VL's own towers have the same projector, and deepstack besides.
        raise tower.unapplied(f"has the tensor {unread[0]}")
    return record_tower(weights, most_tokens)


def _check_pairing(model: Weights, tower: Weights) -> None:
    """Nothing in a tower's file names its model, so this is all that can be checked."""

    def mismatch(why: str) -> SetupError:
        return SetupError(
            f"{tower.files.path} is no vision tower for {model.files.path}: {why}. "
            "Name that model's mmproj file, or --mmproj off."
        )

    if model.architecture not in SEEING_ARCHITECTURES:
        raise mismatch(f"models of the architecture {model.architecture} take no pictures")
    if tower.files.metadata.get("clip.projector_type") != _PROJECTOR:
        raise mismatch(f"its clip.projector_type is not {_PROJECTOR}")
    row_width = tower.count("vision.projection_dim")
    if row_width != model.count("embedding_length"):
        raise mismatch(f"its rows have {row_width} values, and the model's {model.count('embedding_length')}")
    if missing := set(PLACEHOLDER_TOKENS).difference(model.files.items("tokenizer.ggml.tokens", str)):
        raise mismatch(f"the model has no token {min(missing)}")


def _by_colour(tower: Weights, key: str) -> tuple[float, ...]:
    values = tower.files.items(tower.full_key(key), float)
    tower.require(len(values) == abi.COLOURS and all(map(math.isfinite, values)), f"{key} for {abi.COLOURS} colours")
    return tuple(values)


def _read(tower: Weights) -> TowerWeights:
    width = tower.count("vision.embedding_length", most=_MAX_COLUMNS // TOKEN_PATCHES)
    ff = tower.count("vision.feed_forward_length", most=_MAX_COLUMNS)
    heads = tower.count("vision.attention.head_count")
    patch_side = tower.count("vision.patch_size", least=abi.PATCH_SIDE, most=abi.PATCH_SIDE)
    tower.count("vision.spatial_merge_size", abi.MERGE_SIDE, least=abi.MERGE_SIDE, most=abi.MERGE_SIDE)
    table_side = tower.count("vision.image_size", least=patch_side) // patch_side
    deviation = _by_colour(tower, "vision.image_std")
    tower.require(
        width % (8 * heads) == 0 and width // heads <= _MAX_HEAD_SIZE,
        f"attention heads of a multiple of 8, up to {_MAX_HEAD_SIZE}",
    )
    tower.require(tower.flag("use_gelu", default=True), "a tower that uses GELU")
    tower.require(min(deviation) > 0, "a vision.image_std above 0")

    def floats(name: str, *shape: int) -> Pointer:
        matrix = tower.tower_matrix(name, shape[0], *shape)
        tower.require(matrix.format.name == "F32", f"{name} in F32")
        return matrix.data

    def linear(name: str, columns: int, rows: int) -> Linear:
        return Linear(tower.tower_matrix(name, columns, columns, rows), floats(f"{name}.bias", rows))

    def norm(name: str) -> LayerNorm:
        return LayerNorm(floats(name, width), floats(f"{name}.bias", width))

    def block(prefix: str) -> TowerBlock:
        return TowerBlock(
            attention_norm=norm(prefix + "ln1"),
            qkv=linear(prefix + "attn_qkv", width, 3 * width),
            out=linear(prefix + "attn_out", width, width),
            feed_forward_norm=norm(prefix + "ln2"),
            up=linear(prefix + "ffn_up", width, ff),
            down=linear(prefix + "ffn_down", ff, width),
        )

    frame_shape = (patch_side, patch_side, abi.COLOURS, width)
    merged_width = TOKEN_PATCHES * width
    return TowerWeights(
        mean=_by_colour(tower, "vision.image_mean"),
        deviation=deviation,
        first_frame=tower.tower_matrix("v.patch_embd", PATCH_VALUES, *frame_shape),
        second_frame=Linear(
            tower.tower_matrix("v.patch_embd.weight.1", PATCH_VALUES, *frame_shape), floats("v.patch_embd.bias", width)
        ),
        table=floats("v.position_embd", width, table_side**2),
        table_side=table_side,
        blocks=[block(f"v.blk.{number}.") for number in range(tower.count("vision.block_count", most=_MAX_BLOCKS))],
        heads=heads,
        eps=tower.number("vision.attention.layer_norm_epsilon"),
        merger_norm=norm("v.post_ln"),
        merger_up=linear("mm.0", merged_width, merged_width),
        merger_down=linear("mm.2", merged_width, tower.count("vision.projection_dim")),
    )
