"""Attention over each KV format, by windows and by a prompt pass, against numpy."""

import itertools

import numpy as np
import pytest

from strata.kernels import abi
from strata.kernels.devices import pool as native
from strata.kernels.ops.attention import Attention, PromptAttend, PromptPrepare
from support.single_steps import Arrays

ROWS, HEADS = 16, 3


def as_stored(x, kind):
    """Four-bit values follow ggml's Q4_0, after a Hadamard transform of runs of 32 or fewer."""
    size = x.shape[-1]
    if kind == abi.KV_FP16:
        return x
    mixing = np.ones((1, 1))
    while kind == abi.KV_Q4 and len(mixing) < 32 and size % (2 * len(mixing)) == 0:
        mixing = np.kron([[1, 1], [1, -1]], mixing) / np.sqrt(2)
    mixing = np.kron(np.eye(size // len(mixing)), mixing)
    groups = np.pad(x @ mixing, [(0, 0), (0, -size % 32)]).reshape(-1, 32)
    extreme = np.take_along_axis(groups, np.abs(groups).argmax(axis=1)[:, None], axis=1)
    step, most = (np.abs(extreme) / 127, 127) if kind == abi.KV_INT8 else (extreme / -8, 7)
    return (np.minimum(np.round(groups / step), most) * step).reshape(len(x), -1)[:, :size] @ mixing


def attend(where, size, types, by_pass):
    random, arrays = np.random.default_rng(size), Arrays(ROWS)
    q, k, v = (random.standard_normal((ROWS, n, size)).astype(np.float16) for n in (HEADS, 1, 1))
    for row in range(ROWS):
        arrays.window.row[row].position = arrays.window.row[row].earlier = row
    kind = np.float16 if by_pass else np.float32
    inputs = {name: arrays.add(x.astype(kind)) for name, x in zip("qkv", (q, k, v), strict=True)}
    inputs["out"] = arrays.add(np.zeros(q.shape, kind))
    shapes = dict(
        heads=HEADS, kv_heads=1, head_size=size, key_type=types[0], value_type=types[1], pages=1, index_ratio=1
    )
    state = dict(kv=arrays.blank(64, size), page_table=arrays.add(np.int32([0])), scale=size**-0.5)
    if by_pass:
        for step in (PromptPrepare, PromptAttend):
            arrays.run(where, step(step=Attention(**state), **inputs, **shapes))
    else:
        partial = arrays.blank(ROWS, HEADS, size + 4)
        arrays.run(where, Attention(**state, **inputs, **shapes, splits=1, partial=partial))
    keys, values = (as_stored(x[:, 0].astype(np.float64), kind) for x, kind in zip((k, v), types, strict=True))
    shares = np.exp(q @ keys.T * size**-0.5) * np.tri(ROWS)[:, None]
    expected = shares / shares.sum(axis=2, keepdims=True) @ values
    return np.linalg.norm(arrays[inputs["out"]] - expected) / np.linalg.norm(expected)


each_format = pytest.mark.parametrize(
    "size, types", [(48, (abi.KV_INT8, abi.KV_Q4)), (128, (abi.KV_Q4, abi.KV_Q4))], ids=["k8v4", "q4_0"]
)


@each_format
def test_windows(device, size, types):
    assert attend(device, size, types, by_pass=False) < 2e-3


@each_format
def test_a_pass(cuda, size, types):
    assert attend(cuda, size, types, by_pass=True) < 2e-3


def in_windows(where, inputs, types, budget, cuts):
    """One sequence on pages out of order, in windows that end at `cuts`. Returns the results, and for each position
    which others it attended to: all before it, or its selected blocks of 4 and the unfinished one.
    """
    (length, heads, size), arrays = inputs["q"].shape, Arrays(0)
    state = dict(
        kv=arrays.blank(3, 2 * 64, size), page_bytes=2 * 64 * size * 4, page_table=arrays.add(np.int32([2, 0, 1])),
        index_keys=arrays.blank(3, 2 * 64, size), index_ring=arrays.blank(128, 8), scores=arrays.blank(64, 48),
        selected=arrays.add(np.zeros((64, budget), np.int32)), out=arrays.blank(64, heads, size), scale=size**-0.5,
        heads=heads, kv_heads=2, head_size=size, key_type=types[0], value_type=types[1], pages=3,
        index_heads=min(budget, 1), index_size=8, index_ratio=4, index_budget=budget, ring_rows=128,
        index_bytes=2 * 64 * size * 4,
    )  # fmt: skip
    results, attended = [], np.tri(length, dtype=bool)
    for first, end in itertools.pairwise([0, *cuts]):
        arrays.window.rows = end - first
        for row in range(end - first):
            arrays.window.row[row] = abi.Row(position=first + row, page=[2, 0, 1][(first + row) // 64], earlier=row)
        own = {name: arrays.add(values[first:end]) for name, values in inputs.items()}
        arrays.run(where, Attention(**state, **own))
        results.append(arrays[state["out"]][: end - first].copy())
        for position, selected in zip(range(first, end), arrays[state["selected"]], strict=False):
            if 0 < budget < (blocks := (position + 1) // 4):
                attended[position, : 4 * blocks] = np.isin(np.arange(4 * blocks) // 4, selected)
    return np.concatenate(results), attended


@pytest.mark.parametrize("where", native.instruction_sets())
@pytest.mark.parametrize("budget", [0, 19], ids=["dense", "sparse"])
@pytest.mark.parametrize(
    "size, heads, types",
    [
        (72, 2, (abi.KV_FP16, abi.KV_FP16)),
        (64, 4, (abi.KV_INT8, abi.KV_INT8)),
        (40, 6, (abi.KV_INT8, abi.KV_Q4)),
        (136, 14, (abi.KV_Q4, abi.KV_Q4)),
    ],
    ids=["fp16", "int8", "k8v4", "q4_0"],
)
def test_the_cpus_tiles_give_a_row_the_same_bits_in_any_window(where, budget, size, heads, types):
    random = np.random.default_rng(size)
    shapes = dict(q=(heads, size), k=(2, size), v=(2, size), index_q=(8,), index_k=(8,))
    inputs = {name: random.standard_normal((150, *shape), np.float32) for name, shape in shapes.items()}
    found, attended = in_windows(where, inputs, types, budget, [64, 128, 150])
    np.testing.assert_array_equal(found, in_windows(where, inputs, types, budget, [1, 38, 102, 105, 149, 150])[0])
    for head in range(heads):
        keys, values = (
            as_stored(inputs[name][:, 2 * head // heads].astype(np.float64), kind)
            for name, kind in zip("kv", types, strict=True)
        )
        shares = np.exp(inputs["q"][:, head] @ keys.T * size**-0.5) * attended
        expected = shares / shares.sum(axis=1, keepdims=True) @ values
        assert (np.linalg.norm(found[:, head] - expected, axis=1) < 2e-3 * np.linalg.norm(expected, axis=1)).all()
