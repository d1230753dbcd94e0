"""Attention over each KV format, in windows and in a prefill pass, against NumPy."""

import itertools

import attrs
import numpy as np
import pytest

from strata.kernels import abi
from strata.kernels.devices.pool import instruction_sets
from strata.kernels.ops.attention import Attention, PromptAttend, PromptPrepare
from support.single_steps import Arrays

ROWS = 16
HEADS = 3
GROUP = 32  # the values that share a scale
TOLERANCE = 2e-3


def hadamard_mixing(size):
    """Returns the matrix that mixes runs of 32 values, or of the largest power of two that divides `size`."""
    run = np.ones((1, 1))
    while len(run) < GROUP and size % (2 * len(run)) == 0:
        run = np.kron([[1, 1], [1, -1]], run) / np.sqrt(2)
    return np.kron(np.eye(size // len(run)), run)


def as_stored(x, kv_type):
    """Returns what a KV page makes of keys or values. Four bits follow ggml's Q4_0, after a Hadamard transform."""
    x = x.astype(np.float64)
    if kv_type == abi.KV_FP16:
        return x
    size = x.shape[-1]
    mixing = hadamard_mixing(size) if kv_type == abi.KV_Q4 else np.eye(size)
    groups = np.pad(x @ mixing, [(0, 0), (0, -size % GROUP)]).reshape(-1, GROUP)
    extreme = np.take_along_axis(groups, np.abs(groups).argmax(axis=1)[:, None], axis=1)
    if kv_type == abi.KV_INT8:
        step = np.abs(extreme) / 127
        codes = np.minimum(np.round(groups / step), 127)
    else:
        step = extreme / -8
        codes = np.minimum(np.round(groups / step), 7)
    return (codes * step).reshape(len(x), -1)[:, :size] @ mixing


def reference(q, keys, values, attended):
    """Returns one head's results. `attended` says for each position which others it sees."""
    shares = np.exp(q @ keys.T * q.shape[-1] ** -0.5) * attended
    return shares / shares.sum(axis=1, keepdims=True) @ values


def error_of_first_rows(where, size, key_type, value_type, *, in_a_pass):
    """Returns the relative error of a sequence's first ROWS rows."""
    random = np.random.default_rng(size)
    q, k, v = (random.standard_normal((ROWS, heads, size)).astype(np.float16) for heads in (HEADS, 1, 1))
    arrays = Arrays(ROWS)
    for row in range(ROWS):
        arrays.window.row[row] = abi.Row(position=row, earlier=row)

    dtype = np.float16 if in_a_pass else np.float32
    activations = {name: arrays.add(x.astype(dtype)) for name, x in {"q": q, "k": k, "v": v}.items()}
    activations["out"] = arrays.add(np.zeros(q.shape, dtype))
    shapes = dict(
        heads=HEADS, kv_heads=1, head_size=size, key_type=key_type, value_type=value_type, pages=1, index_ratio=1
    )
    cache = dict(kv=arrays.blank(abi.PAGE_TOKENS, size), page_table=arrays.add(np.int32([0])), scale=size**-0.5)
    if in_a_pass:
        for step in (PromptPrepare, PromptAttend):
            arrays.run(where, step(step=Attention(**cache), **activations, **shapes))
    else:
        partial = arrays.blank(ROWS, HEADS, size + 4)
        arrays.run(where, Attention(**cache, **activations, **shapes, splits=1, partial=partial))

    keys = as_stored(k[:, 0], key_type)
    values = as_stored(v[:, 0], value_type)
    expected = np.stack([reference(q[:, head], keys, values, np.tri(ROWS)) for head in range(HEADS)], axis=1)
    return np.linalg.norm(arrays[activations["out"]] - expected) / np.linalg.norm(expected)


each_four_bit_format = pytest.mark.parametrize(
    "size, key_type, value_type", [(48, abi.KV_INT8, abi.KV_Q4), (128, abi.KV_Q4, abi.KV_Q4)], ids=["k8v4", "q4_0"]
)


@each_four_bit_format
def test_windows(device, size, key_type, value_type):
    assert error_of_first_rows(device, size, key_type, value_type, in_a_pass=False) < TOLERANCE


@each_four_bit_format
def test_a_pass(tile_device, size, key_type, value_type):
    assert error_of_first_rows(tile_device, size, key_type, value_type, in_a_pass=True) < TOLERANCE


PAGES = [2, 0, 1]  # out of order, so that the page table matters
KV_HEADS = 2
INDEX_SIZE = 8
INDEX_RATIO = 4


def in_windows(where, inputs, key_type, value_type, budget, *, ends):
    """Runs one sequence in windows that end at the given positions. With a budget of 0, there is no indexer.

    Returns the results, and for each position which others it attended to: all before it, or those in its selected
    blocks and in the unfinished one.
    """
    length, heads, size = inputs["q"].shape
    arrays = Arrays(0)
    page_floats = KV_HEADS * abi.PAGE_TOKENS * size  # enough for any format
    ring_rows = 2 * abi.MAX_ROWS
    step = Attention(
        page_table=arrays.add(np.int32(PAGES)),
        kv=arrays.blank(len(PAGES), page_floats),
        page_bytes=4 * page_floats,
        index_keys=arrays.blank(len(PAGES), page_floats),
        index_bytes=4 * page_floats,
        index_ring=arrays.blank(ring_rows, INDEX_SIZE),
        ring_rows=ring_rows,
        scores=arrays.blank(abi.MAX_ROWS, len(PAGES) * abi.PAGE_TOKENS // INDEX_RATIO),
        selected=arrays.add(np.zeros((abi.MAX_ROWS, budget), np.int32)),
        out=arrays.blank(abi.MAX_ROWS, heads, size),
        scale=size**-0.5,
        heads=heads,
        kv_heads=KV_HEADS,
        head_size=size,
        key_type=key_type,
        value_type=value_type,
        pages=len(PAGES),
        index_heads=1 if budget else 0,
        index_size=INDEX_SIZE,
        index_ratio=INDEX_RATIO,
        index_budget=budget,
    )
    results = []
    attended = np.tri(length, dtype=bool)
    for first, end in itertools.pairwise([0, *ends]):
        positions = range(first, end)
        arrays.window.rows = len(positions)
        for row, position in enumerate(positions):
            arrays.window.row[row] = abi.Row(position=position, page=PAGES[position // abi.PAGE_TOKENS], earlier=row)
        own_inputs = {name: arrays.add(values[first:end]) for name, values in inputs.items()}
        arrays.run(where, attrs.evolve(step, **own_inputs))

        results.append(arrays[step.out][: len(positions)].copy())
        for row, position in enumerate(positions):
            blocks = (position + 1) // INDEX_RATIO
            if 0 < budget < blocks:
                tokens = np.arange(blocks * INDEX_RATIO)
                attended[position, tokens] = np.isin(tokens // INDEX_RATIO, arrays[step.selected][row])
    return np.concatenate(results), attended


@pytest.mark.parametrize("where", instruction_sets())
@pytest.mark.parametrize("budget", [0, 19], ids=["dense", "sparse"])
@pytest.mark.parametrize(
    "size, heads, key_type, value_type",
    [
        (72, 2, abi.KV_FP16, abi.KV_FP16),
        (64, 4, abi.KV_INT8, abi.KV_INT8),
        (40, 6, abi.KV_INT8, abi.KV_Q4),
        (136, 14, abi.KV_Q4, abi.KV_Q4),
    ],
    ids=["fp16", "int8", "k8v4", "q4_0"],
)
def test_the_cpus_tiles_give_a_row_the_same_bits_in_any_window(where, budget, size, heads, key_type, value_type):
    random = np.random.default_rng(size)
    shapes = dict(q=(heads, size), k=(KV_HEADS, size), v=(KV_HEADS, size), index_q=(INDEX_SIZE,), index_k=(INDEX_SIZE,))
    inputs = {name: random.standard_normal((150, *shape), np.float32) for name, shape in shapes.items()}
    found, attended = in_windows(where, inputs, key_type, value_type, budget, ends=[64, 128, 150])
    cut_otherwise, _ = in_windows(where, inputs, key_type, value_type, budget, ends=[1, 38, 102, 105, 149, 150])
    np.testing.assert_array_equal(found, cut_otherwise)

    for head in range(heads):
        kv_head = head // (heads // KV_HEADS)
        keys = as_stored(inputs["k"][:, kv_head], key_type)
        values = as_stored(inputs["v"][:, kv_head], value_type)
        expected = reference(inputs["q"][:, head], keys, values, attended)
        assert (np.linalg.norm(found[:, head] - expected, axis=1) < TOLERANCE * np.linalg.norm(expected, axis=1)).all()
