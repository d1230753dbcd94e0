"""Matrices of every weight type, with ggml's own decoding of them (data/blocks.npz)."""

import gguf
import numpy as np
import pytest

from strata.kernels.formats import FORMATS
from support.expected import DATA

BLOCKS = np.load(DATA / "blocks.npz")
USUAL_FORMATS = ("F16", "Q2_0", "Q8_0", "Q4_K", "IQ2_XS", "IQ3_S", "IQ4_NL")  # Each needs its own builds.
each_format = pytest.mark.parametrize(
    "format",
    [
        pytest.param(format, id=name, marks=() if name in USUAL_FORMATS else pytest.mark.slow_on_emulator)
        for name, format in FORMATS.items()
    ],
)


def weights(format, rows, columns, seed=0):
    """Returns a matrix's raw blocks and its values. It has every one of ggml's blocks, in random order."""
    if format.is_float:
        kind = gguf.GGMLQuantizationType(format.id)
        raw = gguf.quantize(BLOCKS["source"], kind).view(np.uint8)
        values = gguf.dequantize(raw, kind)
    else:
        name = "Q2_0_allcodes" if format.name == "Q2_0" else format.name
        raw = BLOCKS[f"{name}_raw"]
        values = BLOCKS[f"{name}_f32"]
    raw = raw.reshape(-1, format.block_bytes)
    values = values.reshape(-1, format.block_weights)
    order = np.random.default_rng(seed).permutation(rows * columns // format.block_weights) % len(raw)
    return raw[order], values[order].reshape(rows, columns)


def awkward_columns(format):
    """Returns a width that is a multiple neither of 256 nor of the lanes, as far as the format allows."""
    return {1: 332, 32: 352, 64: 320, 256: 768}[format.block_weights]


def as_the_kernels_see(x, format):
    """Returns the inputs as a product sees them. Quantised weights get 8-bit inputs, in groups of 32."""
    if format.is_float:
        return x.astype(np.float64)
    groups = x.reshape(-1, 32).astype(np.float64)
    step = np.abs(groups).max(axis=1, keepdims=True) / 127
    return (np.round(groups / step) * step).reshape(x.shape)


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)
