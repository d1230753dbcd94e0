"""RoPE at the end of a context of a million tokens, against angles in double precision."""

import numpy as np
import pytest

from strata.kernels import abi
from strata.kernels.ops.attention import Attention, PromptPrepare
from strata.program.ops.rope import Rope, Yarn
from support.single_steps import Arrays

ROWS = 8
SIZE = 64
FIRST_POSITION = 1_000_000
PAGES = FIRST_POSITION // abi.PAGE_TOKENS + 1
FP16_ROUNDING = 2**-11  # of a value below 2

# DeepSeek-V4.1-Flash's values, for which the ramp runs from pair 15 to pair 25.
ROPE = Rope(rotated=SIZE, base=160_000.0, adjacent_pairs=True, yarn=Yarn(factor=16, original_context=65_536))
RADIANS = 160_000.0 ** (-np.arange(32) / 32) * np.interp(np.arange(32), [15, 25], [1, 1 / 16])


def stored_keys(where, *, in_a_pass):
    """Returns what the KV page holds for keys whose every pair is (1, 0), as complex numbers."""
    arrays = Arrays(ROWS)
    for row in range(ROWS):
        arrays.window.row[row] = abi.Row(position=FIRST_POSITION + row, earlier=row)
    keys = arrays.add(np.tile([1, 0], (ROWS, SIZE // 2)).astype(np.float16 if in_a_pass else np.float32))
    page = arrays.add(np.zeros((abi.PAGE_TOKENS, 2, SIZE), np.float16))
    cache = dict(kv=page, page_table=arrays.add(np.zeros(PAGES, np.int32)), frequencies=arrays.add(ROPE.frequencies()))
    shapes = dict(heads=1, kv_heads=1, head_size=SIZE, pages=PAGES, index_ratio=1, rotated=SIZE, adjacent_pairs=True)
    shapes |= dict(key_type=abi.KV_FP16, value_type=abi.KV_FP16)
    if in_a_pass:
        span = abi.Span(position=FIRST_POSITION, count=ROWS)
        arrays.run(where, PromptPrepare(span=span, step=Attention(**cache), k=keys, v=keys, **shapes))
    else:
        arrays.run(where, Attention(**cache, k=keys, v=keys, splits=1, **shapes))
    first_row = FIRST_POSITION % abi.PAGE_TOKENS
    return arrays[page][first_row : first_row + ROWS, 0].astype(np.float64).view(np.complex128)


def assert_exact(keys):
    positions = FIRST_POSITION + np.arange(ROWS)
    assert np.abs(keys - np.exp(1j * np.outer(positions, RADIANS))).max() < FP16_ROUNDING


@pytest.mark.slow_on_emulator
def test_a_window_rotates_exactly(device):
    assert_exact(stored_keys(device, in_a_pass=False))


@pytest.mark.slow_on_emulator
def test_a_pass_rotates_exactly(cuda):
    assert_exact(stored_keys(cuda, in_a_pass=True))
