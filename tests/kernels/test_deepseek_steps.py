"""DeepSeek's own steps at its real shapes and far positions, which the tiny model cannot reach."""

from typing import NamedTuple

import attrs
import numpy as np
import pytest

from strata.kernels import abi
from strata.kernels.formats import FORMATS
from strata.kernels.ops.latent import SCORES_UNIT, IndexChoose, LatentAttend, PromptLatent, partial_words, score_words
from strata.kernels.ops.project import Project, ProjectGroups
from strata.kernels.ops.sinkhorn import PromptSinkhorn, Sinkhorn
from strata.kernels.sizes import round_up
from strata.program.ops.rope import Rope, Yarn
from support.devices import CARDS, available
from support.emulator import AMD_CARDS
from support.single_steps import Arrays
from support.weights import as_the_kernels_see, relative_error
from support.weights import weights as draw_weights

HEADS = 64
SIZE = 512
ROTATED = 64
WINDOW = 128
BUDGET = 512
ROPE = Rope(rotated=ROTATED, base=160_000, yarn=Yarn(factor=16, original_context=65536))
RADIANS = 160_000.0 ** (-np.arange(0, ROTATED, 2) / ROTATED) * (1 - np.clip((np.arange(32) - 15) / 10, 0, 1) * 15 / 16)

each_way = pytest.mark.parametrize(
    "where, in_pass",
    [
        pytest.param("cpu", False, id="cpu"),
        *(pytest.param(where, False, id=f"{where}-window") for where in ("emulator", "gpu")),
        *(pytest.param(where, True, id=f"{where}-pass") for where in ("emulator", "gpu")),
        *(pytest.param(target, True, id=f"{target}-pass", marks=pytest.mark.slow) for target in AMD_CARDS),
    ],
)


def rotated(vectors, position):
    pairs = np.ascontiguousarray(vectors[..., -ROTATED:], np.float64).view(np.complex128)
    return np.concatenate([vectors[..., :-ROTATED], (pairs * np.exp(1j * position * RADIANS)).view(np.float64)], -1)


def run(arrays, where, step, position, *, in_pass, card=None):
    """Runs a step for consecutive rows of slot 0."""
    for row in range(arrays.rows):
        arrays.window.row[row] = abi.Row(position=position + row, earlier=row)
    if in_pass:
        step = PromptLatent(step=step, span=abi.Span(position=position, count=arrays.rows))
    arrays.run(available(where), step, card=card)


@each_way
@pytest.mark.parametrize("is_roomy", [False, True], ids=["64 KiB", "99 KiB"])
@pytest.mark.slow_on_emulator
def test_attention_at_position_one_million(where, in_pass, is_roomy):
    if is_roomy and where not in ("emulator", "gpu"):
        pytest.skip("only NVIDIA's cards have that much shared memory")
    card = AMD_CARDS.get(where) or CARDS[86 if is_roomy else 75]
    position = 1_000_001
    random = np.random.default_rng(0)
    arrays = Arrays(rows=1)
    page_table = random.integers(20, size=position // abi.PAGE_TOKENS + 1, dtype=np.int32)
    pages = random.normal(size=(20, abi.PAGE_TOKENS // 2, SIZE)).astype(np.float16)
    recent = random.normal(size=(WINDOW, SIZE)).astype(np.float16)  # the oldest first
    recent[:, :-ROTATED] /= 4  # The rotated channels then decide the scores.
    chosen = np.sort(random.choice(position // 2, BUDGET, replace=False)).astype(np.int32)
    q = (3 * random.normal(size=(HEADS, SIZE))).astype(np.float16 if in_pass else np.float32)
    sinks = random.uniform(0, 12, HEADS).astype(np.float32)
    ring = np.zeros((WINDOW + 16, SIZE), np.float16)
    ring[np.arange(position - WINDOW + 1, position + 1) % len(ring)] = recent
    step = LatentAttend(
        page_table=arrays.add(page_table),
        frequencies=arrays.add(ROPE.frequencies()),
        recent_keys=arrays.add(ring),
        span_keys=arrays.add(recent),
        compressed=arrays.add(pages),
        chosen=arrays.add(chosen),
        q=arrays.add(q),
        sinks=arrays.add(sinks),
        partial=arrays.blank(partial_words(HEADS, SIZE, WINDOW + BUDGET)),
        out=arrays.add(np.full_like(q, np.nan)),
        page_bytes=pages[0].nbytes,
        heads=HEADS,
        head_size=SIZE,
        rotated=ROTATED,
        sliding_window=WINDOW,
        ring_rows=len(ring),
        ratio=2,
        pages=len(page_table),
        index_budget=BUDGET,
    )
    run(arrays, where, step, position, in_pass=in_pass, card=card)

    records = np.concatenate([recent, pages[page_table[chosen // 32], chosen % 32]]).astype(np.float64)
    weights = np.exp(rotated(q, position) @ records.T / np.sqrt(SIZE))
    expected = rotated(weights @ records / (np.exp(sinks) + weights.sum(axis=1))[:, None], -position)
    error = np.linalg.norm(arrays[step.out] - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert error.max() < 0.003


def best(scores, count):
    return np.sort(np.argsort(-scores, kind="stable")[:count])


class IndexerShape(NamedTuple):
    position: int
    rows: int
    heads: int = 32
    size: int = 128
    budget: int = BUDGET
    blocks: int = 2048  # the candidates


@each_way
@pytest.mark.parametrize(
    "shape",
    [
        IndexerShape(position=17_006, rows=2),  # The second row completes a block.
        IndexerShape(position=4_025, rows=9, heads=4, size=32, budget=16, blocks=24),
        IndexerShape(position=1_000_030, rows=3),
    ],
    ids=["every score is compared", "groups are chosen first", "at one million"],
)
@pytest.mark.slow_on_emulator
def test_the_indexer_chooses_rows_then_candidates_then_rows_among_those(where, in_pass, shape):
    """All values are small integers, so the scores are exact, and there are ties."""
    position, rows, heads, size, budget, blocks = shape
    if position > 100_000 and available(where) != "gpu":
        pytest.skip("only a GPU is fast enough")
    block = 8
    random = np.random.default_rng(0)
    arrays = Arrays(rows)
    page_table = random.permutation((position + rows) // abi.PAGE_TOKENS + 1).astype(np.int32)
    pages = random.integers(-1, 2, (len(page_table), abi.PAGE_TOKENS, size), np.int8).astype(np.float16)
    pages[page_table[position // abi.PAGE_TOKENS], : position % abi.PAGE_TOKENS][-12:] *= 4  # Late keys then win too.
    queries = random.integers(-1, 2, (2, rows, heads, size)).astype(np.float16)  # [layer][row]
    weights = random.integers(-2, 3, (2, rows, heads)).astype(np.float32)
    carried = arrays.add(np.full((rows, budget + blocks), -1, np.int32))
    most_scores = round_up(len(page_table) * abi.PAGE_TOKENS, SCORES_UNIT)
    row_scores = score_words(most_scores, budget, block)
    step = IndexChoose(
        page_table=arrays.add(page_table),
        compressed_keys=arrays.add(pages),
        scores=arrays.blank(rows, row_scores),
        chosen=carried,
        candidates=carried + 4 * budget,
        index_bytes=pages[0].nbytes,
        carried_bytes=4 * (budget + blocks),
        rotated=ROTATED,
        ratio=1,
        pages=len(page_table),
        index_heads=heads,
        index_size=size,
        index_budget=budget,
        candidate_size=block,
        candidate_budget=blocks,
        most_scores=most_scores,
        row_scores=row_scores,
    )
    keys = pages[page_table].reshape(-1, size).astype(np.float32)
    for layer, role in enumerate([abi.CANDIDATES_MADE, abi.CANDIDATES_USED]):
        own = {"index_queries": arrays.add(queries[layer]), "index_weights": arrays.add(weights[layer])}
        run(arrays, where, attrs.evolve(step, candidate_role=role, **own), position, in_pass=in_pass)
        for row, (chosen, candidates) in enumerate(np.split(values, [budget]) for values in arrays[carried]):
            visible = position + row + 1
            scores = weights[layer, row] @ np.maximum(queries[layer, row].astype(np.float32) @ keys[:visible].T, 0)
            if role == abi.CANDIDATES_MADE:
                newest = (visible - 1) // block
                block_scores = scores[: newest * block].reshape(-1, block).max(axis=1)
                assert candidates.tolist() == [*best(block_scores, blocks - 1), newest]
            else:
                unlimited = best(scores, budget)
                scores[~np.isin(np.arange(visible) // block, candidates)] = -np.inf
                assert not np.array_equal(best(scores, budget), unlimited)
            assert chosen.tolist() == best(scores, budget).tolist()


@each_way
@pytest.mark.slow_on_emulator
def test_mixing_a_residual_that_is_too_small_for_16_bits(where, in_pass):
    """Its squares are near the norms' epsilon of 1e-20, which is therefore kept as a float."""
    width = 5120
    rows = 37 if in_pass else 5  # so that the last block of rows is partly empty
    random = np.random.default_rng(0)
    arrays = Arrays(rows)
    residual = (1e-10 * random.normal(size=(rows, 4, width))).astype(np.float32)
    weights = (random.normal(size=(24, 4 * width)) / 100).astype(np.float32)
    base = random.normal(size=24).astype(np.float32)
    scale = np.array([0.5, 1, 2], np.float32)
    pre = random.uniform(size=(rows, 4)).astype(np.float32)
    step = Sinkhorn(
        residual=arrays.add(residual),
        weights=arrays.add(weights),
        base=arrays.add(base),
        scale=arrays.add(scale),
        norm=arrays.add(np.ones(width, np.float32)),
        pre=arrays.add(pre),
        partial=arrays.blank(rows, width // abi.SINKHORN_SLICE, abi.SINKHORN_SUMS),
        raw_x=arrays.blank(rows, width),
        x=arrays.add(np.full((rows, width), np.nan, np.float16 if in_pass else np.float32)),
        gates=arrays.blank(rows, 4),
        mixing=arrays.blank(rows, 4, 4),
        carried_bytes=pre[0].nbytes,
        eps=1e-20,
        mix_eps=1e-6,
        width=width,
        rounds=20,
    )
    arrays.run(available(where), PromptSinkhorn(step=step) if in_pass else step)

    def rms(x):
        return x / np.sqrt(np.mean(np.square(x, dtype=np.float64), axis=-1, keepdims=True) + 1e-20)

    logits = rms(residual.reshape(rows, -1)) @ weights.T * np.repeat(scale, [4, 4, 16]) + base
    square = np.exp(logits[:, 8:].reshape(rows, 4, 4))
    square = square / square.sum(axis=2, keepdims=True) + 1e-6
    for axis in [1] + [2, 1] * 19:
        square /= square.sum(axis=axis, keepdims=True) + 1e-6
    sigmoids = 1 / (1 + np.exp(-logits))
    rounding = 2**-11 if in_pass else 0
    np.testing.assert_allclose(arrays[step.x], rms(np.einsum("rs,rsi->ri", pre, residual)), rounding, atol=1e-4)
    assert arrays[step.pre] == pytest.approx(sigmoids[:, :4] + 1e-6, abs=1e-4)
    assert arrays[step.gates] == pytest.approx(2 * sigmoids[:, 4:8], abs=1e-4)
    if in_pass:
        assert arrays[step.mixing] == pytest.approx(square, abs=1e-5)
    else:
        np.testing.assert_allclose(arrays[step.residual], np.einsum("rsd,rsi->rdi", square, residual), 0, atol=1e-14)


@pytest.mark.slow_on_emulator
def test_long_rows_of_floats_beside_quantised_ones(device):
    """The floats then go through the GPU by slices."""
    arrays = Arrays(rows=4)
    x = np.random.default_rng(0).normal(size=(4, 5120)).astype(np.float32)
    formats = [FORMATS["BF16"], FORMATS["Q5_K"]]
    drawn = [draw_weights(format, 13, 5120) for format in formats]
    matrices = tuple(arrays.matrix(format, raw, 13, 5120) for format, (raw, _) in zip(formats, drawn, strict=True))
    step = Project(x=arrays.add(x), matrix=matrices, out=(arrays.blank(4, 13), arrays.blank(4, 13)))
    arrays.run(device, step)
    for format, (_, values), out in zip(formats, drawn, step.out, strict=True):
        assert relative_error(arrays[out], as_the_kernels_see(x, format) @ values.T) < 1e-4


@pytest.mark.slow_on_emulator
def test_each_group_of_quantised_rows_takes_its_own_columns(device):
    format = FORMATS["Q5_K"]
    arrays = Arrays(rows=2)
    x = np.random.default_rng(0).normal(size=(2, 4, 512)).astype(np.float32)  # The last quarter is for no group.
    raw, values = draw_weights(format, 3 * 21, 512)
    matrix = arrays.matrix(format, raw, 3 * 21, 512)
    step = ProjectGroups(x=arrays.add(x), matrix=matrix, out=arrays.blank(2, 3, 21), x_pitch=x[0].size, group_count=3)
    arrays.run(device, step)
    seen = as_the_kernels_see(x.reshape(2, -1), format).reshape(x.shape)[:, :3]
    assert relative_error(arrays[step.out], np.einsum("rgc,gic->rgi", seen, values.reshape(3, 21, -1))) < 1e-4
