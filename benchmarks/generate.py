"""Writes a GGUF with the shape and weight types of Qwen3.8-Flash-Next, and seeded random weights.

The same arguments give the same bytes. Routers are skewed so that the cache's hit rates are near those published for
the real model. There is no topic drift.
"""

import argparse
import enum
import itertools
import math
import os
import shutil
import sys
from collections.abc import Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path

import attrs
import numpy as np

from strata.benchmarks import flash_next
from strata.benchmarks.flash_next import RandomTensor
from strata.benchmarks.gguf_layout import Layout, lay_out
from strata.benchmarks.random_weights import MASK_BLOCKS, MAX_DRAW_BYTES, BlockPool, draw_router, make_block_pool
from strata.files.gguf_header import Entry, Tensor
from strata.kernels.formats import Format
from strata.kernels.sizes import round_up
from strata.planning.flash_next import EXPERTS, LAYERS, NGRAM_HEADS

_LEAST_LAYERS = 4  # Layer 3 is the first with attention.
_TABLE_ROWS_UNIT = 128  # The published n-gram table is padded to a multiple of this.


class _Purpose(enum.IntEnum):
    """What random numbers are drawn for. The values are part of the seeds, so changing one changes the files."""

    POOL = 0
    JOB = 1
    ROUTER = 2


def _generator(seed: int, purpose: _Purpose, index: int) -> np.random.Generator:
    """Each piece of work has a generator of its own, so the bytes do not depend on the threads' order or number."""
    return np.random.default_rng([seed, purpose, index])


@attrs.frozen
class _PoolKey:
    """Tensors that agree in these fields are drawn from the same pool of blocks."""

    format: Format
    rms: float

    @classmethod
    def of(cls, tensor: RandomTensor) -> "_PoolKey":
        return cls(tensor.format, rms=tensor.spread.high)


@attrs.frozen
class _Job:
    """A range of one tensor's bytes, which one thread draws and writes."""

    index: int
    tensor: RandomTensor
    path: Path
    offset: int  # in the file
    size_bytes: int


def _write_at(path: Path, offset: int, data: bytes | memoryview) -> None:
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def _cut_into_jobs(tensors: Sequence[RandomTensor], places: Sequence[Tensor]) -> list[_Job]:
    jobs: list[_Job] = []
    for tensor, place in zip(tensors, places, strict=True):
        mask_bytes = MASK_BLOCKS * tensor.format.block_bytes
        job_bytes = MAX_DRAW_BYTES // mask_bytes * mask_bytes
        for start in range(0, place.size_bytes, job_bytes):
            size_bytes = min(job_bytes, place.size_bytes - start)
            jobs.append(_Job(len(jobs), tensor, place.path, place.offset + start, size_bytes))
    return jobs


def _make_pools(tensors: Sequence[RandomTensor], seed: int, threads: Executor) -> dict[_PoolKey, BlockPool]:
    needed = {_PoolKey.of(tensor) for tensor in tensors if tensor.format.name != "F32"}
    keys = sorted(needed, key=lambda key: (key.format.name, key.rms))

    def make_pool(index: int, key: _PoolKey) -> BlockPool:
        return make_block_pool(_generator(seed, _Purpose.POOL, index), key.format, key.rms)

    return dict(zip(keys, threads.map(make_pool, range(len(keys)), keys), strict=True))


def _run_job(job: _Job, pools: dict[_PoolKey, BlockPool], seed: int) -> None:
    rng = _generator(seed, _Purpose.JOB, job.index)
    tensor = job.tensor
    if tensor.format.name == "F32":
        values = rng.uniform(tensor.spread.low, tensor.spread.high, job.size_bytes // tensor.format.block_bytes)
        data = values.astype(np.float32).view(np.uint8)
    else:
        data = pools[_PoolKey.of(tensor)].draw(rng, job.size_bytes)
    _write_at(job.path, job.offset, data.data)


def _write_weights(tensors: Sequence[RandomTensor], places: Sequence[Tensor], seed: int) -> None:
    # Writes to one file take turns. In this order, neighbouring jobs go to different shards where there are several.
    jobs = sorted(_cut_into_jobs(tensors, places), key=lambda job: job.offset)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        pools = _make_pools(tensors, seed, threads)
        list(threads.map(lambda job: _run_job(job, pools, seed), jobs))  # Taking the results raises a job's error.


def _write_routers(places: Sequence[Tensor], seed: int, skew: float) -> None:
    """Overwrites the routers, which would pick all experts equally often, with skewed ones."""
    routers = [place for place in places if place.name.endswith("ffn_gate_inp.weight")]
    for index, router in enumerate(routers):
        rows = draw_router(_generator(seed, _Purpose.ROUTER, index), experts=router.shape[1], skew=skew)
        _write_at(router.path, router.offset, rows.data)


def _write_files(layouts: Sequence[Layout], tensors: Sequence[RandomTensor], seed: int, skew: float) -> None:
    needed_bytes = sum(layout.size_bytes for layout in layouts)
    free_bytes = shutil.disk_usage(layouts[0].path.parent).free
    if needed_bytes > free_bytes:
        raise OSError(f"it needs {needed_bytes / 1e9:.1f} GB, and {free_bytes / 1e9:.1f} GB are free")
    for layout in layouts:
        with layout.path.open("wb") as file:
            file.truncate(layout.size_bytes)
    places = [place for layout in layouts for place in layout.tensors]
    _write_weights(tensors, places, seed)
    _write_routers(places, seed, skew)
    # The headers come last, so that an interrupted run leaves nothing that loads.
    for layout in layouts:
        _write_at(layout.path, 0, layout.header)


def _is_prime(number: int) -> bool:
    return number > 1 and all(number % divisor for divisor in range(2, math.isqrt(number) + 1))


def _ngram_head_sizes(table_rows: int) -> list[int]:
    """Returns the rows of each head of the n-gram table. They are consecutive primes, so no two heads hash alike."""
    primes = filter(_is_prime, itertools.count(table_rows // NGRAM_HEADS))
    return list(itertools.islice(primes, NGRAM_HEADS))


def _split_into_shards(entries: list[Entry], shards: int) -> list[list[Entry]]:
    """With several shards, the last holds the n-gram table alone, as in the published files."""
    if shards == 1:
        return [entries]
    *others, table = entries
    cuts = [index * len(others) // (shards - 1) for index in range(shards)]
    return [*(others[start:end] for start, end in itertools.pairwise(cuts)), [table]]


def generate(
    path: Path, *, layers: int, experts: int, table_rows: int, shards: int, skew: float, seed: int
) -> list[Layout]:
    """Writes a model whose n-gram table has a little more than `table_rows` rows, and returns its files."""
    head_sizes = _ngram_head_sizes(table_rows)
    tensors = flash_next.model_tensors(layers, experts, round_up(sum(head_sizes), _TABLE_ROWS_UNIT))
    metadata = flash_next.metadata(layers, experts, head_sizes)
    layouts = lay_out(path, metadata, _split_into_shards([tensor.entry for tensor in tensors], shards))
    _write_files(layouts, tensors, seed, skew)
    return layouts


def generate_draft(path: Path, *, layers: int, experts: int, skew: float, seed: int) -> list[Layout]:
    """Writes an MTP file for the model of that many layers. It costs what a real one does, and predicts nothing."""
    tensors = flash_next.draft_tensors(layers, experts)
    metadata = flash_next.metadata(layers, experts, head_sizes=[1] * NGRAM_HEADS, draft=True)
    layouts = lay_out(path, metadata, [[tensor.entry for tensor in tensors]])
    _write_files(layouts, tensors, seed + 1, skew)  # With the model's own seed, it would repeat the model's weights.
    return layouts


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument(
        "--layers", type=int, default=LAYERS, help="4 or more, since layer 3 is the first with attention"
    )
    parser.add_argument("--experts", type=int, default=EXPERTS)
    parser.add_argument("--ple-rows", type=int, default=1 << 20, help="of the n-gram table; the real one has 320000000")
    parser.add_argument("--shards", type=int, default=1, help="the last of several holds only the n-gram table")
    parser.add_argument("--mtp", action="store_true", help="also write a draft layer, as mtp-NAME beside the model")
    parser.add_argument("--skew", type=float, default=1.8, help="log-normal sigma of the experts' popularity")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.layers < _LEAST_LAYERS or min(options.experts, options.ple_rows, options.shards) < 1 or options.seed < 0:
        parser.error(f"--layers must be {_LEAST_LAYERS} or more, and the other counts positive")
    return options


def main() -> None:
    """Writes the files that the command line asks for, and prints the size of each."""
    options = _parse_arguments()
    shared = {"layers": options.layers, "experts": options.experts, "skew": options.skew, "seed": options.seed}
    try:
        layouts = generate(options.out, table_rows=options.ple_rows, shards=options.shards, **shared)
        if options.mtp:
            layouts += generate_draft(options.out.with_name(f"mtp-{options.out.name}"), **shared)
    except OSError as error:
        sys.exit(f"{options.out} cannot be written: {error}")
    for layout in layouts:
        print(f"{layout.path}: {len(layout.tensors)} tensors, {layout.size_bytes / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
