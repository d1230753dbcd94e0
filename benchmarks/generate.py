"""Writes a GGUF with the shape and weight types of a published model, and seeded random weights.

The same arguments give the same bytes. Routers are skewed so that the cache's hit rates are near those published for
the real Flash-Next. Each row picks its experts independently of the rows before it, unless --drift is given.
"""

import argparse
import enum
import itertools
import math
import shutil
import sys
from collections.abc import Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import attrs
import numpy as np

from strata.benchmarks import deepseek_flash, drift, flash_next, qwen36, qwen_tower
from strata.benchmarks.gguf_layout import Layout, lay_out
from strata.benchmarks.random_tensors import RandomTensor
from strata.benchmarks.random_weights import MASK_BLOCKS, MAX_DRAW_BYTES, BlockPool, draw_router, make_block_pool
from strata.files.gguf_header import Entry, Tensor
from strata.files.shards import open_model
from strata.kernels.formats import Format
from strata.kernels.sizes import round_up
from strata.kernels.system import allowed_cpus
from strata.planning import deepseek_flash as real_deepseek
from strata.planning.flash_next import EXPERTS, EXPERTS_USED, LAYERS, NGRAM_HEADS

_FLASH_NEXT = "flash-next"
_QWEN36 = "qwen3.6"
_DEEPSEEK = "deepseek"
_DEFAULT_TABLE_ROWS = 1 << 20
_DEFAULT_SKEW = 1.8
_LEAST_QWEN_LAYERS = 4  # Layer 3 is the first with attention.
_TABLE_ROWS_UNIT = 128  # The published n-gram table is padded to a multiple of this.


class _Counts(NamedTuple):
    """What the command line takes for one model by default, and what it allows."""

    layers: int
    experts: int
    least_layers: int


_COUNTS = {
    _FLASH_NEXT: _Counts(LAYERS, EXPERTS, _LEAST_QWEN_LAYERS),
    _QWEN36: _Counts(qwen36.LAYERS, qwen36.EXPERTS, _LEAST_QWEN_LAYERS),
    _DEEPSEEK: _Counts(real_deepseek.LAYERS, real_deepseek.EXPERTS, real_deepseek.LEAST_LAYERS),
}


class _Purpose(enum.IntEnum):
    """What random numbers are drawn for. The values are part of the seeds, so changing one changes the files."""

    POOL = 0
    JOB = 1
    ROUTER = 2
    DRIFT = 3


def _generator(seed: int, purpose: _Purpose, index: int) -> np.random.Generator:
    """Each piece of work has a generator of its own, so the bytes do not depend on the threads' order or number."""
    return np.random.default_rng([seed, purpose, index])


@attrs.frozen(kw_only=True)
class Recipe:
    """The choices that every generated model has."""

    layers: int
    experts: int  # in each layer
    shards: int = 1
    draft: bool = False  # whether it gets an MTP layer, which costs what a real one does and predicts nothing
    drifts: bool = False  # whether its replies have topics and runs of like tokens
    skew: float = _DEFAULT_SKEW  # the log-normal sigma of the experts' popularity
    seed: int = 0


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
    with ThreadPoolExecutor(len(allowed_cpus())) as threads:
        pools = _make_pools(tensors, seed, threads)
        list(threads.map(lambda job: _run_job(job, pools, seed), jobs))  # Taking the results raises a job's error.


def _write_routers(places: Sequence[Tensor], recipe: Recipe, experts_used: int) -> None:
    """Overwrites the routers, which would pick all experts equally often, with skewed ones."""
    routers = [place for place in places if place.name.endswith("ffn_gate_inp.weight")]
    for index, router in enumerate(routers):
        rows = draw_router(_generator(recipe.seed, _Purpose.ROUTER, index), router, experts_used, recipe.skew)
        _write_at(router.path, router.offset, rows)


def _write_files(layouts: Sequence[Layout], tensors: Sequence[RandomTensor], recipe: Recipe, experts_used: int) -> None:
    needed_bytes = sum(layout.size_bytes for layout in layouts)
    free_bytes = shutil.disk_usage(layouts[0].path.parent).free
    if needed_bytes > free_bytes:
        raise OSError(f"it needs {needed_bytes / 1e9:.1f} GB, and {free_bytes / 1e9:.1f} GB are free")
    for layout in layouts:
        with layout.path.open("wb") as file:
            file.truncate(layout.size_bytes)
    places = [place for layout in layouts for place in layout.tensors]
    _write_weights(tensors, places, recipe.seed)
    _write_routers(places, recipe, experts_used)
    if recipe.drifts:
        drift.write_drift(_generator(recipe.seed, _Purpose.DRIFT, 0), tensors, places)
    # The headers come last, so that an interrupted run leaves nothing that loads.
    for layout in layouts:
        _write_at(layout.path, 0, layout.header)


def _is_prime(number: int) -> bool:
    return number > 1 and all(number % divisor for divisor in range(2, math.isqrt(number) + 1))


def _ngram_head_sizes(table_rows: int, heads: int) -> list[int]:
    """Returns the rows of each head of the n-gram table. They are consecutive primes, so no two heads hash alike."""
    primes = filter(_is_prime, itertools.count(table_rows // heads))
    return list(itertools.islice(primes, heads))


def _split_evenly(entries: list[Entry], shards: int) -> list[list[Entry]]:
    cuts = [index * len(entries) // shards for index in range(shards + 1)]
    return [entries[start:end] for start, end in itertools.pairwise(cuts)]


def _generate_with_table(
    path: Path, tensors: list[RandomTensor], metadata: dict[str, object], recipe: Recipe, experts_used: int
) -> list[Layout]:
    """Writes a model that ends with an n-gram table. As published, the last of several shards holds that alone."""
    if recipe.drifts:
        tensors, metadata = drift.adapt_header(tensors, metadata)
    entries = [tensor.entry for tensor in tensors]
    shards = [entries]
    if recipe.shards > 1:
        *others, table = entries
        shards = [*_split_evenly(others, recipe.shards - 1), [table]]
    layouts = lay_out(path, metadata, shards)
    _write_files(layouts, tensors, recipe, experts_used)
    return layouts


def generate_deepseek(path: Path, recipe: Recipe, table_rows: int) -> list[Layout]:
    """Writes a DeepSeek-V4.1-Flash whose table has a little more than `table_rows` rows, and returns its files."""
    head_sizes = _ngram_head_sizes(table_rows, real_deepseek.NGRAM_HEADS)
    tensors = deepseek_flash.tensors(recipe.layers, recipe.experts, sum(head_sizes))
    metadata = deepseek_flash.metadata(recipe.layers, recipe.experts, head_sizes)
    return _generate_with_table(path, tensors, metadata, recipe, real_deepseek.EXPERTS_USED)


def generate_flash_next(path: Path, recipe: Recipe, table_rows: int) -> list[Layout]:
    """Writes a Flash-Next whose n-gram table has a little more than `table_rows` rows, and returns its files.

    As published, the MTP layer is a further file.
    """
    head_sizes = _ngram_head_sizes(table_rows, NGRAM_HEADS)
    tensors = flash_next.model_tensors(recipe.layers, recipe.experts, round_up(sum(head_sizes), _TABLE_ROWS_UNIT))
    metadata = flash_next.metadata(recipe.layers, recipe.experts, head_sizes)
    layouts = _generate_with_table(path, tensors, metadata, recipe, EXPERTS_USED)
    if recipe.draft:
        layouts += _generate_flash_next_draft(path.with_name(f"mtp-{path.name}"), recipe)
    return layouts


def _generate_flash_next_draft(path: Path, recipe: Recipe) -> list[Layout]:
    tensors = flash_next.draft_tensors(recipe.layers, recipe.experts)
    metadata = flash_next.metadata(recipe.layers, recipe.experts, head_sizes=[1] * NGRAM_HEADS, draft=True)
    layouts = lay_out(path, metadata, [[tensor.entry for tensor in tensors]])
    # With the model's own seed, the layer would repeat the model's weights. Drift is in the head, which it shares.
    _write_files(layouts, tensors, attrs.evolve(recipe, seed=recipe.seed + 1, drifts=False), EXPERTS_USED)
    return layouts


def generate_qwen36(path: Path, recipe: Recipe) -> list[Layout]:
    """Writes a Qwen3.6-35B-A3B, and returns its files. As in the published file, the MTP layer is inside the model."""
    tensors = qwen36.tensors(recipe.layers, recipe.experts, draft=recipe.draft)
    metadata = qwen36.metadata(recipe.layers, recipe.experts, draft=recipe.draft)
    if recipe.drifts:
        tensors, metadata = drift.adapt_header(tensors, metadata)
    layouts = lay_out(path, metadata, _split_evenly([tensor.entry for tensor in tensors], recipe.shards))
    _write_files(layouts, tensors, recipe, qwen36.EXPERTS_USED)
    return layouts


def generate_tower(path: Path, model: Path, seed: int = 0) -> list[Layout]:
    """Writes a vision tower of the published size for this model, and returns its file."""
    files = open_model(model)
    row_width = files.value(f"{files.value('general.architecture', str)}.embedding_length", int)
    tensors = qwen_tower.tensors(row_width)
    layouts = lay_out(path, qwen_tower.metadata(row_width), [[tensor.entry for tensor in tensors]])
    _write_files(layouts, tensors, Recipe(layers=qwen_tower.BLOCKS, experts=0, seed=seed), experts_used=0)
    return layouts


def _parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("out", type=Path)
    add(
        "--model",
        choices=_COUNTS,
        default=_FLASH_NEXT,
        help="Qwen3.8-Flash-Next as IQ3_XXS (the default), Qwen3.6-35B-A3B as UD-Q4_K_M, "
        "or DeepSeek-V4.1-Flash as IQ2_XXS",
    )
    add("--layers", type=int, help="4 or more, and 6 or more for DeepSeek, so that it has every kind of layer")
    add("--experts", type=int)
    add("--ple-rows", type=int, help="of the n-gram table; Flash-Next's has 320000000, and DeepSeek's 768000000")
    add("--shards", type=int, default=1, help="the last holds only the n-gram table, if there is one")
    add("--mtp", action="store_true", help="add a draft layer: inside Qwen3.6, or as mtp-NAME beside Flash-Next")
    add("--mmproj", action="store_true", help="add a vision tower of the real size, as mmproj-NAME")
    add("--drift", action="store_true", help="give replies topics and runs of like tokens, which share experts")
    add("--skew", type=float, default=_DEFAULT_SKEW, help="log-normal sigma of the experts' popularity")
    add("--seed", type=int, default=0)

    given = parser.parse_args(argv)
    if given.model == _QWEN36 and given.ple_rows is not None:
        parser.error(f"{given.model} has no n-gram table, so leave out --ple-rows")
    if given.model == _DEEPSEEK and (given.mtp or given.mmproj):
        parser.error(f"Strata has no draft layer or vision tower for {given.model}, so leave out --mtp and --mmproj")
    counts = _COUNTS[given.model]
    parser.set_defaults(layers=counts.layers, experts=counts.experts, ple_rows=_DEFAULT_TABLE_ROWS)

    options = parser.parse_args(argv)
    least_count = min(options.experts, options.ple_rows, options.shards)
    if options.layers < counts.least_layers or least_count < 1 or options.seed < 0:
        parser.error(f"--layers must be {counts.least_layers} or more, and the other counts positive")
    return options


def main(argv: Sequence[str]) -> None:
    """Writes the files that the command line asks for, and prints the size of each."""
    options = _parse_arguments(argv)
    recipe = Recipe(
        layers=options.layers,
        experts=options.experts,
        shards=options.shards,
        draft=options.mtp,
        drifts=options.drift,
        skew=options.skew,
        seed=options.seed,
    )
    try:
        if options.model == _FLASH_NEXT:
            layouts = generate_flash_next(options.out, recipe, options.ple_rows)
        elif options.model == _DEEPSEEK:
            layouts = generate_deepseek(options.out, recipe, options.ple_rows)
        else:
            layouts = generate_qwen36(options.out, recipe)
        if options.mmproj:
            tower = options.out.with_name(f"mmproj-{options.out.name}")
            layouts += generate_tower(tower, layouts[0].path, options.seed)
    except OSError as error:
        sys.exit(f"{options.out} cannot be written: {error}")
    for layout in layouts:
        print(f"{layout.path}: {len(layout.tensors)} tensors, {layout.size_bytes / 1e9:.2f} GB")


if __name__ == "__main__":
    main(sys.argv[1:])
