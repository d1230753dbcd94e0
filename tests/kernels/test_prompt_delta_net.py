"""The chunked DeltaNet of a prompt pass, against the recurrence taken row by row in float64."""

from ctypes import sizeof

import numpy as np
import pytest

from strata.kernels import abi
from strata.kernels.ops.delta_net import DeltaNet, PromptDeltaNet
from strata.kernels.sizes import ceil_div
from support.single_steps import Arrays

TAPS, RING_ROWS, PENDING_ROWS, EPS = 4, 7, 4, 1e-6


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def draw(shape, rows, spread=1.0, beta=0.0, rate=0.05):
    """q and k lie about `spread` from their mean. `beta` is a logit, and `rate` scales the decay's logarithm."""
    key_heads, heads, key_size, value_size = shape
    keys, values, normal = 2 * key_heads * key_size, heads * value_size, np.random.default_rng(rows).normal
    spreads = np.repeat([spread, 1], [keys, values])
    qkv = normal(normal(size=keys + values), spreads, (TAPS - 1 + rows, keys + values))
    pending = normal(size=(heads, PENDING_ROWS, key_size + value_size + 4)) * 0.3
    pending[..., key_size + value_size] = 0.8
    floats = {
        "beta": normal(beta, size=(rows, heads)),
        "alpha": normal(size=(rows, heads)) * 3,
        "conv": normal(size=(keys + values, TAPS)) / 2,
        "a": -rate * np.exp(normal(size=heads)),
        "dt_bias": normal(size=heads),
        "norm": normal(1, 0.2, value_size),
        "state": normal(size=(heads, key_size, value_size)) * 0.2,
        "pending": pending,
    }
    halves = {"qkv": qkv.astype(np.float16), "z": normal(size=(rows, values)).astype(np.float16)}
    return halves | {name: x.astype(np.float32) for name, x in floats.items()}


def row_by_row(shape, given, position, replay):
    """The output and the last state. The first rows of qkv come before the span."""
    key_heads, heads, key_size, value_size = shape
    x, rows = {name: x.astype(np.float64) for name, x in given.items()}, len(given["z"])
    x["qkv"][: max(TAPS - 1 - position, 0)] = 0
    mixed = sum(x["conv"][:, tap] * x["qkv"][tap : tap + rows] for tap in range(TAPS))
    qk, v = np.split(mixed * sigmoid(mixed), [2 * key_heads * key_size], axis=1)
    qk = qk.reshape(rows, 2, key_heads, key_size)[:, :, np.arange(heads) % key_heads]
    qk, v = qk / np.sqrt((qk**2).sum(-1, keepdims=True) + 1e-6), v.reshape(rows, heads, value_size)
    state, o = x["state"] * bool(position), np.empty_like(v)
    for update in x["pending"].swapaxes(0, 1)[:replay]:
        k, delta, decay = np.split(update[:, :-3], [key_size, key_size + value_size], axis=1)
        state = decay[..., None] * state + k[..., None] * delta[:, None]
    for row, (q, k) in enumerate(qk):
        state = state * np.exp(x["a"] * np.logaddexp(0, x["alpha"][row] + x["dt_bias"]))[:, None, None]
        delta = sigmoid(x["beta"][row])[:, None] * (v[row] - np.einsum("hk,hkv->hv", k, state))
        state = state + k[..., None] * delta[:, None]
        o[row] = np.einsum("hk,hkv->hv", q, state) / np.sqrt(key_size)
    normed = o / np.sqrt((o**2).mean(-1, keepdims=True) + EPS) * x["norm"]
    return normed.reshape(rows, -1) * sigmoid(x["z"]), state


def in_chunks(device, shape, given, position, replay):
    key_heads, heads, key_size, _ = shape
    arrays = Arrays(1)  # a window could not hold the rows
    arrays.rows, chunks = len(given["z"]), ceil_div(len(given["z"]), abi.DELTA_ROWS)
    ring = np.full((RING_ROWS, given["qkv"].shape[1]), np.nan, np.float32)
    for back in range(1, min(position + 1, TAPS)):
        ring[(position - back) % RING_ROWS] = given["qkv"][TAPS - 1 - back]
    own = {name: arrays.add(x) for name, x in (given | {"qkv": given["qkv"][TAPS - 1 :], "ring": ring}).items()}
    inputs, out = {name: own.pop(name) for name in ("qkv", "z", "beta", "alpha")}, arrays.add(given["z"] * np.nan)
    step = PromptDeltaNet(
        span=abi.Span(position=position, count=arrays.rows, replay=replay),
        step=DeltaNet(**own, eps=EPS),
        **inputs,
        out=out,
        keys=arrays.blank(chunks, key_heads, ceil_div(key_size, 32), sizeof(abi.DeltaKeys) // 4),
        chunks=arrays.blank(chunks, heads, sizeof(abi.DeltaChunk) // 4),
        values=arrays.blank(chunks, abi.DELTA_ROWS, given["z"].shape[1] // 2),
        **dict(zip(("key_heads", "value_heads", "key_size", "value_size"), shape, strict=True)),
        taps=TAPS,
        pending_rows=PENDING_ROWS,
        ring_rows=RING_ROWS,
    )
    arrays.run(device, step)
    return arrays[out], arrays[own["state"]]


def check(device, shape, given, position, replay):
    for got, wanted in zip(
        in_chunks(device, shape, given, position, replay), row_by_row(shape, given, position, replay), strict=True
    ):
        got, wanted = (x.reshape(len(x), -1) for x in (got, wanted))  # by row, and by head
        assert (np.linalg.norm(got - wanted, axis=1) < 0.005 * np.linalg.norm(wanted, axis=1)).all()


@pytest.mark.parametrize("rows, position, replay", [(1, 0, 0), (2, 1, 1), (32, 13, 4), (33, 0, 0), (71, 1000, 0)])
def test_a_span_may_start_and_end_anywhere(cuda, rows, position, replay):
    shape = (2, 9, 40, 24)
    check(cuda, shape, draw(shape, rows), position, replay)


@pytest.mark.parametrize(
    "kind",
    [{"rate": 40}, {"spread": 0, "beta": 9, "rate": 0}, {"spread": 0.2, "beta": 3, "rate": 0.001}, {"beta": -6}],
    ids=["strong decay", "one key", "correlated keys", "weak updates"],
)
def test_extreme_inputs_at_the_real_head_size(cuda, kind):
    shape = (1, 2, 128, 128)
    check(cuda, shape, draw(shape, 100, **kind), 50, 2)
