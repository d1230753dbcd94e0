"""Writes a GGUF with the shape and weight types of Qwen3.8-Flash-Next, and seeded random weights.

The same arguments give the same bytes. Routers are skewed so that the cache's hit rates are near those published for
the real model. There is no topic drift.
"""

import argparse
import itertools
import math
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from strata.benchmarks import flash_next
from strata.benchmarks.flash_next import Random
from strata.benchmarks.gguf_layout import Layout, lay_out
from strata.files.gguf_header import Tensor
from strata.kernels.formats import Format
from strata.kernels.sizes import round_up
from strata.planning.flash_next import EXPERTS_USED, WIDTH

_JOB_BYTES = 16 << 20  # a pool of random blocks is twice this
_MASK_BLOCKS = 64  # that one random mask covers
# The RMS of a random block whose scale is 1.
_UNIT_RMS = {
    "Q4_K": 258.6, "Q5_K": 526.3, "Q6_K": 1366, "IQ2_XXS": 53.3, "IQ2_XS": 56.0, "IQ2_S": 56.3, "IQ3_XXS": 142.0,
    "IQ3_S": 140.2, "IQ4_NL": 67.4, "IQ4_XS": 1244.5, "Q2_0": 1.225, "Q8_0": 73.9,
}  # fmt: skip
_Bytes = NDArray[np.uint8]


def _bf16(values: NDArray[np.float32]) -> NDArray[np.uint16]:
    return (values.view(np.uint32) >> 16).astype(np.uint16)


def block_pool(rng: np.random.Generator, format: Format, rms: float) -> tuple[_Bytes, _Bytes]:
    """Valid random blocks, and the bits of a block that may be flipped without harm."""
    count, name = 2 * _JOB_BYTES // format.block_bytes, format.name
    if format.is_float:
        values = rng.standard_normal(count, np.float32) * np.float32(rms)
        halves = _bf16(values) if name == "BF16" else values.astype(np.float16)
        return halves.view(np.uint8).reshape(count, 2), np.array([0, 0x80], np.uint8)
    pool = rng.integers(0, 1 << 16, (count, format.block_bytes // 2), np.uint16)
    free = np.full(format.block_bytes // 2, 0xFFFF, np.uint16)
    scale, at = rms / _UNIT_RMS[name] * rng.uniform(0.75, 1.25, count), -1 if name == "Q6_K" else 0
    if name in ("Q2_0", "IQ4_NL"):  # their codes are not centred on zero, and a random sign removes the bias
        scale *= rng.choice((-1, 1), count)
    pool.view(np.float16)[:, at], free[at] = scale, 0
    if name in ("Q4_K", "Q5_K"):
        pool.view(np.float16)[:, 1], free[1] = scale * (7.5 if name == "Q4_K" else 15.5), 0
    return pool.view(np.uint8), free.view(np.uint8)


def _router(rng: np.random.Generator, experts: int, skew: float) -> NDArray[np.uint16]:
    """BF16 rows whose lengths give each expert its log-normal chance of beating a common threshold."""
    chance = np.exp(skew * rng.standard_normal(experts))
    for _ in range(4):
        chance = np.clip(chance * min(EXPERTS_USED, experts) / chance.sum(), 1e-6, 0.4)
    length = np.array([4 / NormalDist().inv_cdf(1 - c) for c in chance])
    return _bf16((rng.standard_normal((experts, WIDTH)) * length[:, None] / math.sqrt(WIDTH)).astype(np.float32))


def _write(path: Path, offset: int, data: bytes | memoryview) -> None:
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def _fill(layouts: list[Layout], randoms: list[Random], seed: int, skew: float) -> None:
    placed = list(zip(randoms, (tensor for layout in layouts for tensor in layout.tensors), strict=True))
    jobs: list[tuple[Random, Tensor, int, int]] = []
    for random, tensor in placed:
        step = _JOB_BYTES // random.format.block_bytes // _MASK_BLOCKS * _MASK_BLOCKS * random.format.block_bytes
        jobs += [(random, tensor, at, min(step, tensor.size_bytes - at)) for at in range(0, tensor.size_bytes, step)]
    kinds = sorted(
        {(r.format, r.spread[1]) for r in randoms if r.format.name != "F32"}, key=lambda kind: (kind[0].name, kind[1])
    )

    def fill(index: int) -> None:
        (random, tensor, at, size_bytes), rng = jobs[index], np.random.default_rng([seed, 1, index])
        if random.format.name == "F32":
            data = rng.uniform(*random.spread, size_bytes // 4).astype(np.float32).view(np.uint8)
        else:  # a random stretch of the pool under a fresh mask, so that no two rows or experts are equal
            pool, free = pools[random.format, random.spread[1]]
            mask = (
                rng.integers(0, 256, (math.gcd(_MASK_BLOCKS, size_bytes // len(free)), len(free)), np.uint8) & free
            ).ravel()
            data = pool[rng.integers(len(pool) // 2) :].ravel()[:size_bytes].reshape(-1, len(mask)) ^ mask
        _write(tensor.path, tensor.offset + at, data.data)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        made = threads.map(lambda i: block_pool(np.random.default_rng([seed, 0, i]), *kinds[i]), range(len(kinds)))
        pools = dict(zip(kinds, made, strict=True))
        # Writes to one file take turns, so neighbouring jobs go to different shards where there are several.
        list(threads.map(fill, sorted(range(len(jobs)), key=lambda index: jobs[index][1].offset + jobs[index][2])))
    for i, router in enumerate(tensor for _, tensor in placed if tensor.name.endswith("ffn_gate_inp.weight")):
        _write(router.path, router.offset, _router(np.random.default_rng([seed, 2, i]), router.shape[1], skew).data)


def generate(
    path: Path, layers: int, experts: int, table_rows: int, shards: int, skew: float, seed: int
) -> list[Layout]:
    """With several shards, the last holds the n-gram table alone, as in the published files."""
    primes = (n for n in itertools.count(max(2, table_rows // 16)) if all(n % k for k in range(2, math.isqrt(n) + 1)))
    head_sizes = list(itertools.islice(primes, 16))
    randoms = flash_next.model(layers, experts, round_up(sum(head_sizes), 128))
    entries = [(random.name, random.shape, random.format) for random in randoms]
    cuts = [n * (len(entries) - 1) // (shards - 1) for n in range(shards)] if shards > 1 else [0]
    parts = [entries[first:end] for first, end in itertools.pairwise([*cuts, len(entries)])]
    return _write_all(lay_out(path, flash_next.metadata(layers, experts, head_sizes), parts), randoms, seed, skew)


def generate_draft(path: Path, layers: int, experts: int, skew: float, seed: int) -> list[Layout]:
    """An MTP file for the model of that many layers. It costs what a real one does, and predicts nothing."""
    randoms = flash_next.draft_layer(layers, experts)
    entries = [(random.name, random.shape, random.format) for random in randoms]
    return _write_all(
        lay_out(path, flash_next.metadata(layers, experts, [1] * 16, draft=True), [entries]), randoms, seed + 1, skew
    )


def _write_all(layouts: list[Layout], randoms: list[Random], seed: int, skew: float) -> list[Layout]:
    needed, free = sum(layout.size_bytes for layout in layouts), shutil.disk_usage(layouts[0].path.parent).free
    if needed > free:
        raise OSError(f"it needs {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free")
    for layout in layouts:
        with layout.path.open("wb") as file:
            file.truncate(layout.size_bytes)
    _fill(layouts, randoms, seed, skew)
    for layout in layouts:  # last, so that an interrupted run leaves nothing that loads
        _write(layout.path, 0, layout.header)
    return layouts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--layers", type=int, default=48, help="4 or more, since layer 3 is the first with attention")
    parser.add_argument("--experts", type=int, default=512)
    parser.add_argument("--ple-rows", type=int, default=1 << 20, help="of the n-gram table; the real one has 320000000")
    parser.add_argument("--shards", type=int, default=1, help="the last of several holds only the n-gram table")
    parser.add_argument("--mtp", action="store_true", help="also write a draft layer, as mtp-NAME beside the model")
    parser.add_argument("--skew", type=float, default=1.8, help="log-normal sigma of the experts' popularity")
    parser.add_argument("--seed", type=int, default=0)
    a = parser.parse_args()
    if a.layers < 4 or min(a.experts, a.ple_rows, a.shards) < 1 or a.seed < 0:
        parser.error("--layers must be 4 or more, and the other counts positive")
    try:
        layouts = generate(a.out, a.layers, a.experts, a.ple_rows, a.shards, a.skew, a.seed)
        if a.mtp:
            layouts += generate_draft(a.out.with_name(f"mtp-{a.out.name}"), a.layers, a.experts, a.skew, a.seed)
        for layout in layouts:
            print(f"{layout.path}: {len(layout.tensors)} tensors, {layout.size_bytes / 1e9:.2f} GB")
    except OSError as error:
        sys.exit(f"{a.out} cannot be written: {error}")


if __name__ == "__main__":
    main()
