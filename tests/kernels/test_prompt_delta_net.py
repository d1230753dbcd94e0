"""The chunked DeltaNet of a prefill pass, against the recurrence taken row by row in float64."""

from ctypes import sizeof
from typing import NamedTuple

import numpy as np
import pytest

from strata.kernels import abi
from strata.kernels.ops.delta_net import KEY_GROUP_CHANNELS, DeltaNet, PromptDeltaNet
from strata.kernels.sizes import WORD_BYTES, ceil_div
from support.single_steps import Arrays

TAPS = 4
EARLIER_ROWS = TAPS - 1  # that the convolution reads before a span
RING_ROWS = 7
PENDING_ROWS = 4
EPS = 1e-6
TOLERANCE = 0.005


class Heads(NamedTuple):
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def random_inputs(heads, rows, spread=1.0, beta=0.0, rate=0.05):
    """Returns a step's arrays by name. The first EARLIER_ROWS of qkv come before the span.

    q and k lie about `spread` from their mean. `beta` is a logit, and `rate` scales the decay's logarithm.
    """
    normal = np.random.default_rng(rows).normal
    qk_channels = 2 * heads.key_heads * heads.key_size
    v_channels = heads.value_heads * heads.value_size
    channels = qk_channels + v_channels
    spreads = np.repeat([spread, 1], [qk_channels, v_channels])
    qkv = normal(normal(size=channels), spreads, (EARLIER_ROWS + rows, channels))
    decay_at = heads.key_size + heads.value_size  # A pending update is a key, a delta and a padded decay.
    pending = normal(size=(heads.value_heads, PENDING_ROWS, decay_at + 4)) * 0.3
    pending[..., decay_at] = 0.8
    floats = {
        "beta": normal(beta, size=(rows, heads.value_heads)),
        "alpha": normal(size=(rows, heads.value_heads)) * 3,
        "conv": normal(size=(channels, TAPS)) / 2,
        "a": -rate * np.exp(normal(size=heads.value_heads)),
        "dt_bias": normal(size=heads.value_heads),
        "norm": normal(1, 0.2, heads.value_size),
        "state": normal(size=(heads.value_heads, heads.key_size, heads.value_size)) * 0.2,
        "pending": pending,
    }
    halves = {"qkv": qkv.astype(np.float16), "z": normal(size=(rows, v_channels)).astype(np.float16)}
    return halves | {name: values.astype(np.float32) for name, values in floats.items()}


def row_by_row(heads, inputs, position, replay):
    """Returns the output and the last state, as the definition gives them."""
    x = {name: values.astype(np.float64) for name, values in inputs.items()}
    rows = len(x["z"])
    x["qkv"][: max(EARLIER_ROWS - position, 0)] = 0  # Nothing comes before position 0.
    convolved = sum(x["conv"][:, tap] * x["qkv"][tap : tap + rows] for tap in range(TAPS))
    qk, v = np.split(convolved * sigmoid(convolved), [2 * heads.key_heads * heads.key_size], axis=1)
    key_head_of = np.arange(heads.value_heads) % heads.key_heads
    qk = qk.reshape(rows, 2, heads.key_heads, heads.key_size)[:, :, key_head_of]
    qk = qk / np.sqrt((qk**2).sum(-1, keepdims=True) + 1e-6)
    v = v.reshape(rows, heads.value_heads, heads.value_size)

    state = x["state"] if position else np.zeros_like(x["state"])
    for update in x["pending"].swapaxes(0, 1)[:replay]:
        k, delta, decay = np.split(update[:, :-3], [heads.key_size, heads.key_size + heads.value_size], axis=1)
        state = decay[..., None] * state + k[..., None] * delta[:, None]
    out = np.empty_like(v)
    for row, (q, k) in enumerate(qk):
        decay = np.exp(x["a"] * np.logaddexp(0, x["alpha"][row] + x["dt_bias"]))
        state = state * decay[:, None, None]
        delta = sigmoid(x["beta"][row])[:, None] * (v[row] - np.einsum("hk,hkv->hv", k, state))
        state = state + k[..., None] * delta[:, None]
        out[row] = np.einsum("hk,hkv->hv", q, state) / np.sqrt(heads.key_size)
    normed = out / np.sqrt((out**2).mean(-1, keepdims=True) + EPS) * x["norm"]
    return normed.reshape(rows, -1) * sigmoid(x["z"]), state


def in_chunks(device, heads, inputs, position, replay):
    """Returns the output and the last state, as the kernels give them."""
    rows, v_channels = inputs["z"].shape
    chunks = ceil_div(rows, abi.DELTA_ROWS)
    arrays = Arrays(1)  # A window could not hold the rows, and a pass needs none.
    arrays.rows = rows
    ring = np.full((RING_ROWS, inputs["qkv"].shape[1]), np.nan, np.float32)
    for back in range(1, min(position, EARLIER_ROWS) + 1):
        ring[(position - back) % RING_ROWS] = inputs["qkv"][EARLIER_ROWS - back]

    lasting = {name: arrays.add(inputs[name]) for name in ("conv", "a", "dt_bias", "norm", "state", "pending")}
    key_groups = heads.key_heads * ceil_div(heads.key_size, KEY_GROUP_CHANNELS)
    step = PromptDeltaNet(
        span=abi.Span(position=position, count=rows, replay=replay),
        step=DeltaNet(**lasting, ring=arrays.add(ring), eps=EPS),
        qkv=arrays.add(inputs["qkv"][EARLIER_ROWS:]),
        z=arrays.add(inputs["z"]),
        beta=arrays.add(inputs["beta"]),
        alpha=arrays.add(inputs["alpha"]),
        keys=arrays.blank(chunks, key_groups, sizeof(abi.DeltaKeys) // WORD_BYTES),
        chunks=arrays.blank(chunks, heads.value_heads, sizeof(abi.DeltaChunk) // WORD_BYTES),
        values=arrays.blank(chunks, abi.DELTA_ROWS, v_channels // 2),
        out=arrays.add(np.full_like(inputs["z"], np.nan)),
        **heads._asdict(),
        taps=TAPS,
        pending_rows=PENDING_ROWS,
        ring_rows=RING_ROWS,
    )
    arrays.run(device, step)
    return arrays[step.out], arrays[lasting["state"]]


def check(device, heads, inputs, *, position, replay):
    """Compares each row of the output, and each head of the state."""
    results = in_chunks(device, heads, inputs, position, replay)
    for found, expected in zip(results, row_by_row(heads, inputs, position, replay), strict=True):
        errors = np.linalg.norm((found - expected).reshape(len(found), -1), axis=1)
        sizes = np.linalg.norm(expected.reshape(len(expected), -1), axis=1)
        assert (errors < TOLERANCE * sizes).all()


@pytest.mark.parametrize("rows, position, replay", [(1, 0, 0), (2, 1, 1), (32, 13, 4), (33, 0, 0), (71, 1000, 0)])
def test_a_span_may_start_and_end_anywhere(tile_device, rows, position, replay):
    heads = Heads(key_heads=2, value_heads=9, key_size=40, value_size=24)
    check(tile_device, heads, random_inputs(heads, rows), position=position, replay=replay)


@pytest.mark.parametrize(
    "extreme",
    [{"rate": 40}, {"spread": 0, "beta": 9, "rate": 0}, {"spread": 0.2, "beta": 3, "rate": 0.001}, {"beta": -6}],
    ids=["strong decay", "one key", "correlated keys", "weak updates"],
)
def test_extreme_inputs_at_the_real_head_size(tile_device, extreme):
    heads = Heads(key_heads=1, value_heads=2, key_size=128, value_size=128)
    check(tile_device, heads, random_inputs(heads, rows=100, **extreme), position=50, replay=2)
