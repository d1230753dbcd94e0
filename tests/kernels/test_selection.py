"""The indexer's choice of blocks, at full length."""

import numpy as np
import pytest

from strata.kernels import abi
from strata.kernels.ops.attention import Attention
from support.single_steps import Arrays

RATIO = 4
BUDGET = 512
INDEX_SIZE = 8

# Each turns four rows of normal values into scores.
SCORES = {
    "distinct": np.abs,
    "many equal": lambda x: np.maximum(x, 0).round(1),
    "mostly zero": lambda x: np.maximum(x - 3.5, 0),
    "in rising runs": lambda x: np.sort(np.abs(x).reshape(4, 64, -1)).reshape(4, -1),
}


@pytest.mark.parametrize("kind", SCORES)
def test_the_indexer_keeps_the_best_blocks_and_the_earliest_of_equals(cuda, kind):
    blocks = [200_000, 62_500, 9000, 513]  # that each row can choose from
    pages = 1 << 14
    arrays = Arrays(len(blocks))
    wanted = SCORES[kind](np.random.default_rng(0).standard_normal((4, 1 << 18), np.float32))
    # A key has its score in two parts, which a query of ones adds up.
    keys = np.zeros((*wanted.shape, INDEX_SIZE), np.float16)
    keys[..., 0] = wanted
    keys[..., 1] = wanted - keys[..., 0]
    scores = keys.sum(axis=-1, dtype=np.float32)
    for row, count in enumerate(blocks):
        arrays.window.row[row] = abi.Row(position=RATIO * count, slot=row)
    selected = arrays.add(np.zeros((4, BUDGET), np.int32))
    step = Attention(
        q=selected,  # Any pointer will do: without queries, the step would not select.
        index_q=arrays.add(np.ones((4, INDEX_SIZE), np.float32)),
        index_keys=arrays.add(keys),
        index_bytes=keys[0].nbytes // pages,
        page_table=arrays.add(np.arange(4 * pages, dtype=np.int32)),
        scores=arrays.blank(*scores.shape),
        selected=selected,
        pages=pages,
        heads=1,
        kv_heads=1,
        head_size=8,
        splits=1,
        index_heads=1,
        index_size=INDEX_SIZE,
        index_ratio=RATIO,
        index_budget=BUDGET,
    )
    arrays.run(cuda, step, only="indexer")
    for row, count in enumerate(blocks):
        assert arrays[selected][row].tolist() == sorted(np.argsort(-scores[row, :count], kind="stable")[:BUDGET])
