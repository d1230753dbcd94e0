"""The products of a prefill pass, in fp16 and in int8, against ggml's decoding of the weights."""

import attrs
import numpy as np
import pytest

from strata.kernels import abi
from strata.kernels.devices.base import Vendor
from strata.kernels.formats import FORMATS
from strata.kernels.ops.product import Product, QuantiseRows, expert_tile_rows, has_int8_product, quantised_row_bytes
from support.devices import CARDS
from support.emulator import AMD_CARDS
from support.single_steps import Arrays
from support.weights import as_the_kernels_see, awkward_columns, each_format, relative_error, weights

ONE_OF_EACH_KIND = ("F16", "IQ4_NL", "Q4_K", "Q6_K")  # floats, short blocks, minima, and two scales in a group
each_arithmetic = pytest.mark.parametrize("in_int8", [False, True], ids=["fp16", "int8"])


def inputs(rows, columns):
    return np.random.default_rng(1).standard_normal((rows, columns)).astype(np.float16)


def run_product(arrays, device, product, in_int8, card=None, **tiling):
    if in_int8:
        rows, width = arrays[product.x].shape
        out = arrays.blank(rows, quantised_row_bytes(width) // 4)
        arrays.run(device, QuantiseRows(x=product.x, out=out, width=width, **tiling), card=card)
        product = attrs.evolve(product, x=out, in_int8=True)
    arrays.run(device, product, card=card)


@each_format
@each_arithmetic
def test_dense_products(format, in_int8, tile_device):
    """In int8, the only error beside that of a window's quantised inputs is the rounding of floats."""
    if in_int8 and not has_int8_product(format):
        pytest.skip("these weights always take fp16")
    if tile_device in AMD_CARDS and format.name not in ONE_OF_EACH_KIND:
        pytest.skip("a tile treats these weights as it does others")
    columns = awkward_columns(format)
    arrays = Arrays(37)
    raw, values = weights(format, 46, columns)
    x = inputs(37, columns)
    out = arrays.blank(37, 45)
    matrix = arrays.matrix(format, raw, 46, columns).slice(1, 45)  # In most formats, this starts out of line.
    run_product(
        arrays, tile_device, Product(matrix=matrix, x=arrays.add(x), out=out, float_out=True, repeats=1), in_int8
    )
    seen = as_the_kernels_see(x, format) if in_int8 else x.astype(np.float64)
    assert relative_error(arrays[out], seen @ values[1:].T) < (1e-3 if in_int8 else 2e-3)


@each_arithmetic
@pytest.mark.slow_on_emulator
def test_a_block_diagonal_matrix(in_int8, cuda):
    format = FORMATS["Q5_K"]
    groups, group_rows, columns = 3, 40, 512
    arrays = Arrays(5)
    raw, values = weights(format, groups * group_rows, columns)
    x = inputs(5, groups * columns)
    out = arrays.blank(5, groups, group_rows)
    matrix = arrays.matrix(format, raw, group_rows, groups * columns)
    product = Product(
        matrix=matrix, x=arrays.add(x), out=out, float_out=True, splits=groups, repeats=1, is_grouped=True
    )
    run_product(arrays, cuda, product, in_int8)
    seen = as_the_kernels_see(x, format) if in_int8 else x.astype(np.float64)
    expected = np.einsum("rgc,gic->rgi", seen.reshape(5, groups, -1), values.reshape(groups, group_rows, -1))
    assert relative_error(arrays[out], expected) < 2e-3


@each_arithmetic
@pytest.mark.parametrize("architecture", [75, 86])
def test_experts_in_full_and_partial_tiles(architecture, in_int8, tile_device):
    """Of three experts, the second is not in VRAM. Gate and up differ in type, and `down` ends inside a slab."""
    card = attrs.evolve(CARDS[architecture], vendor=Vendor.AMD if tile_device in AMD_CARDS else Vendor.NVIDIA)
    rows, width, ff = 190, 256, 96
    arrays = Arrays(rows)
    shapes = {"IQ2_XS": (ff, width), "Q4_K": (ff, width), "IQ4_NL": (width, ff)}
    drawn = {name: weights(FORMATS[name], *shape) for name, shape in shapes.items()}
    gate, up, down = (arrays.matrix(FORMATS[name], drawn[name][0], *shape) for name, shape in shapes.items())
    gate_values, up_values, down_values = (values for _, values in drawn.values())

    tile_rows = expert_tile_rows(card)
    picks_by_expert = [range(150), range(150, 170), range(170, rows)]
    tiles = [
        abi.Tile(expert=expert, first=first, count=min(tile_rows, picks.stop - first))
        for expert, picks in enumerate(picks_by_expert)
        for first in picks[::tile_rows]
    ]
    tiling = {
        "tiles": arrays.add(b"".join(map(bytes, [abi.Tile(count=len(tiles)), *tiles]))),
        "places": arrays.add(np.array([abi.AT_VRAM, abi.AT_LOCKED, abi.AT_VRAM], np.uint32)),
        "used": 1,
        "experts": 3,
    }
    order = np.random.default_rng(2).permutation(rows).astype(np.int32)
    x = inputs(rows, width) / 64
    hidden = arrays.add(np.full((rows, ff), np.nan, np.float16))
    out = arrays.add(np.full((rows, width), np.nan, np.float16))
    arena = arrays.add(b"".join(raw.tobytes() for raw, _ in drawn.values()))
    first = Product(matrix=gate, up=up, x=arrays.add(x), out=hidden, order=arrays.add(order), arena=arena, **tiling)
    second = attrs.evolve(first, matrix=down, up=None, x=hidden, out=out, slot_offset=gate.size_bytes + up.size_bytes)
    run_product(arrays, tile_device, first, in_int8, card)
    run_product(arrays, tile_device, second, in_int8, card, **tiling)

    def seen(values):
        return as_the_kernels_see(values, gate.format) if in_int8 else values.astype(np.float64)

    computed = [*picks_by_expert[0], *picks_by_expert[2]]
    picked_x = seen(x[order[computed]])
    gates = picked_x @ gate_values.T
    expected_hidden = gates * (1 + np.tanh(gates / 2)) / 2 * (picked_x @ up_values.T)
    assert relative_error(arrays[hidden][computed], expected_hidden) < 2e-3
    assert relative_error(arrays[out][order[computed]], seen(arrays[hidden][computed]) @ down_values.T) < 2e-3
    assert np.isnan(arrays[out][order[picks_by_expert[1]]]).all()
