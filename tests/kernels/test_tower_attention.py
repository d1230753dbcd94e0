"""The vision tower's attention on the tensor cores, against the CPU library's."""

import numpy as np

from strata.kernels.ops.tower import TILE_PATCHES, TowerAttention, pair_bytes, query_bytes
from support.single_steps import Arrays
from support.weights import relative_error

HEADS = 2
HEAD_SIZE = 72  # as in the published towers. It ends inside a tile's depth, and on AMD's cards inside its columns too.
ACROSS = 10
PATCHES = 8 * ACROSS  # a tile and a part of another


def attend(where):
    random = np.random.default_rng(0)
    arrays = Arrays(PATCHES)
    padded_heads = HEADS * 2 * TILE_PATCHES
    step = TowerAttention(
        qkv=arrays.add(random.standard_normal((PATCHES, 3, HEADS, HEAD_SIZE)).astype(np.float16)),
        bias=arrays.add(random.standard_normal((3, HEADS, HEAD_SIZE), np.float32)),
        queries=arrays.blank(padded_heads, query_bytes(HEAD_SIZE) // 4),
        pairs=arrays.blank(padded_heads, pair_bytes(HEAD_SIZE) // 4),
        out=arrays.add(np.full((PATCHES, HEADS, HEAD_SIZE), np.nan, np.float16)),
        across=ACROSS,
        heads=HEADS,
        head_size=HEAD_SIZE,
    )
    arrays.run(where, step)
    return arrays[step.out].astype(np.float32)


def test_it_agrees_with_the_cpu_library(tile_device):
    assert relative_error(attend(tile_device), attend("portable")) < 2e-3
