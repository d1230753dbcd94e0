"""Draws seeded random weights directly in their stored formats, since quantising tens of gigabytes would take hours."""

import math
from statistics import NormalDist

import attrs
import numpy as np
from numpy.typing import NDArray

from strata.files.gguf_header import Tensor
from strata.kernels.formats import Format

MAX_DRAW_BYTES = 16 << 20  # The most that can be drawn from a pool at once. A pool is twice this size.
MASK_BLOCKS = 64  # The random mask of a draw repeats after this many blocks, which makes it cheap to draw.

# The RMS of a block of random bits whose scale is 1.
_UNIT_RMS = {
    "Q4_K": 258.6,
    "Q5_K": 526.3,
    "Q6_K": 1366,
    "IQ1_S": 7.2,
    "IQ1_M": 7.2,
    "IQ2_XXS": 53.3,
    "IQ2_XS": 56.0,
    "IQ2_S": 56.3,
    "IQ3_XXS": 142.0,
    "IQ3_S": 140.2,
    "IQ4_NL": 67.4,
    "IQ4_XS": 1244.5,
    "Q2_0": 1.225,
    "Q8_0": 73.9,
}
# The codes of these formats are not centred on zero. A random sign on each block's scale removes the bias.
_OFF_CENTRE_FORMATS = ("Q2_0", "IQ4_NL")
# These formats subtract a minimum, whose scale follows the block's. Making it the mean code centres the weights.
_MEAN_CODES = {"Q4_K": 7.5, "Q5_K": 15.5}
_SIGN_OF_A_HALF = (0x00, 0x80)  # the sign bit of a little-endian 16-bit float

_ROUTER_THRESHOLD = 4  # An expert is likely to be picked if its logit is above this.
_LEAST_CHANCE = 1e-6
_MOST_CHANCE = 0.4  # A logit is as often negative as positive, so no row can reach a chance of one half.
_CLIPPING_ROUNDS = 4  # Clipping changes the sum of the chances, so scaling and clipping take a few turns.


@attrs.frozen(eq=False)
class BlockPool:
    """Valid random blocks of one format and RMS, which all such tensors are drawn from. Threads may share it."""

    blocks: NDArray[np.uint8]  # one block in each row
    free_bits: NDArray[np.uint8]  # the bits of a block that can be flipped without changing its RMS on average

    def draw(self, rng: np.random.Generator, size_bytes: int) -> NDArray[np.uint8]:
        """Returns a random range of the pool under a fresh mask, so that no two rows or experts are equal."""
        block_bytes = len(self.free_bits)
        mask_blocks = math.gcd(MASK_BLOCKS, size_bytes // block_bytes)
        mask = rng.integers(0, 256, (mask_blocks, block_bytes), np.uint8) & self.free_bits
        first_block = rng.integers(len(self.blocks) // 2)
        chosen = self.blocks[first_block:].ravel()[:size_bytes]
        masked: NDArray[np.uint8] = chosen.reshape(-1, mask.size) ^ mask.ravel()
        return masked


def _to_bf16(values: NDArray[np.float32]) -> NDArray[np.uint16]:
    return (values.view(np.uint32) >> 16).astype(np.uint16)


def _pool_of_halves(rng: np.random.Generator, format: Format, rms: float, count: int) -> BlockPool:
    values = rng.standard_normal(count, np.float32) * np.float32(rms)
    halves = _to_bf16(values) if format.name == "BF16" else values.astype(np.float16)
    blocks = halves.view(np.uint8).reshape(count, format.block_bytes)
    return BlockPool(blocks, free_bits=np.array(_SIGN_OF_A_HALF, np.uint8))


def _scatter_scales(scales: NDArray[np.float64], words: NDArray[np.uint16], free_bits: NDArray[np.uint16]) -> None:
    """Stores each block's FP16 scale as IQ1_M does: in the top four bits of its last four words, lowest bits first."""
    bits = scales.astype(np.float16).view(np.uint16)
    for part, word in enumerate(range(-4, 0)):
        free_bits[word] = 0x0FFF
        words[:, word] &= free_bits[word]
        words[:, word] |= (bits >> 4 * part) << 12


def _pool_of_quantised_blocks(rng: np.random.Generator, format: Format, rms: float, count: int) -> BlockPool:
    """Any bits make a valid block, except in its FP16 scales. So a block is treated as a row of 16-bit words."""
    words_per_block = format.block_bytes // 2
    words = rng.integers(0, 1 << 16, (count, words_per_block), np.uint16)
    free_bits = np.full(words_per_block, 0xFFFF, np.uint16)
    scales = rms / _UNIT_RMS[format.name] * rng.uniform(0.75, 1.25, count)
    if format.name in _OFF_CENTRE_FORMATS:
        scales *= rng.choice((-1, 1), count)
    if format.name == "IQ1_M":
        _scatter_scales(scales, words, free_bits)
        return BlockPool(words.view(np.uint8), free_bits.view(np.uint8))

    scale_word = words_per_block - 1 if format.name == "Q6_K" else 0
    words.view(np.float16)[:, scale_word] = scales
    free_bits[scale_word] = 0
    if format.name in _MEAN_CODES:
        minimum_word = scale_word + 1
        words.view(np.float16)[:, minimum_word] = scales * _MEAN_CODES[format.name]
        free_bits[minimum_word] = 0
    return BlockPool(words.view(np.uint8), free_bits.view(np.uint8))


def make_block_pool(rng: np.random.Generator, format: Format, rms: float) -> BlockPool:
    """Makes a pool of any format but F32, whose weights have about that RMS."""
    count = 2 * MAX_DRAW_BYTES // format.block_bytes
    if format.is_float:
        return _pool_of_halves(rng, format, rms, count)
    return _pool_of_quantised_blocks(rng, format, rms, count)


def draw_router(rng: np.random.Generator, router: Tensor, used: int, skew: float) -> bytes:
    """Returns the rows of an F32 or BF16 router whose experts have log-normal popularity, with `skew` as its sigma.

    For a random input, a logit is normal, with the length of its row as the deviation. So each row gets the length at
    which its expert beats a common threshold as often as it is to be picked.
    """
    width, experts = router.shape
    chances = np.exp(skew * rng.standard_normal(experts))
    for _ in range(_CLIPPING_ROUNDS):
        chances = np.clip(chances * min(used, experts) / chances.sum(), _LEAST_CHANCE, _MOST_CHANCE)
    lengths = np.array([_ROUTER_THRESHOLD / NormalDist().inv_cdf(1 - chance) for chance in chances])
    rows = rng.standard_normal((experts, width)) * lengths[:, None] / math.sqrt(width)
    floats = rows.astype(np.float32)
    return floats.tobytes() if router.format.name == "F32" else _to_bf16(floats).tobytes()
