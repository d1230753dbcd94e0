"""Attention over each KV format, by windows and by a prompt pass, against numpy."""

import numpy as np
import pytest
from single_steps import Arrays

from strata.kernels.abi import C
from strata.kernels.steps import Step

ROWS, HEADS = 16, 3


def as_stored(x, kind):
    """Four-bit values follow ggml's Q4_0, after a Hadamard transform of runs of 32 or fewer."""
    size = x.shape[-1]
    if kind == C.KV_FP16:
        return x
    mixing = np.ones((1, 1))
    while kind == C.KV_Q4 and len(mixing) < 32 and size % (2 * len(mixing)) == 0:
        mixing = np.kron([[1, 1], [1, -1]], mixing) / np.sqrt(2)
    mixing = np.kron(np.eye(size // len(mixing)), mixing)
    groups = np.pad(x @ mixing, [(0, 0), (0, -size % 32)]).reshape(-1, 32)
    extreme = np.take_along_axis(groups, np.abs(groups).argmax(axis=1)[:, None], axis=1)
    step, most = (np.abs(extreme) / 127, 127) if kind == C.KV_INT8 else (extreme / -8, 7)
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
        for name in ("prepare", "attend"):
            arrays.run(where, name, C.PromptAttention, step=Step("", C.Attention, state), **inputs, **shapes)
    else:
        partial = arrays.blank(ROWS, HEADS, size + 4)
        arrays.run(where, "attention", C.Attention, **state, **inputs, **shapes, splits=1, partial=partial)
    keys, values = (as_stored(x[:, 0].astype(np.float64), kind) for x, kind in zip((k, v), types, strict=True))
    shares = np.exp(q @ keys.T * size**-0.5) * np.tri(ROWS)[:, None]
    expected = shares / shares.sum(axis=2, keepdims=True) @ values
    return np.linalg.norm(arrays[inputs["out"]] - expected) / np.linalg.norm(expected)


each_format = pytest.mark.parametrize(
    "size, types", [(48, (C.KV_INT8, C.KV_Q4)), (128, (C.KV_Q4, C.KV_Q4))], ids=["k8v4", "q4_0"]
)


@each_format
def test_windows(device, size, types):
    assert attend(device, size, types, by_pass=False) < 2e-3


@each_format
def test_a_pass(cuda, size, types):
    assert attend(cuda, size, types, by_pass=True) < 2e-3
