"""The indexer's choice of blocks, at full length."""

import numpy as np
import pytest

from strata.kernels.ops.attention import Attention
from support.single_steps import Arrays

RATIO = 4
BUDGET = 512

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
    arrays = Arrays(len(blocks))
    scores = SCORES[kind](np.random.default_rng(0).standard_normal((4, 1 << 18), np.float32))
    for row, count in enumerate(blocks):
        arrays.window.row[row].position = RATIO * count
    selected = arrays.add(np.zeros((4, BUDGET), np.int32))
    step = Attention(
        q=selected,  # Any pointer will do: without queries, the step would not select.
        scores=arrays.add(scores),
        selected=selected,
        pages=1 << 14,
        heads=1,
        kv_heads=1,
        head_size=8,
        splits=1,
        index_heads=1,
        index_size=8,
        index_ratio=RATIO,
        index_budget=BUDGET,
    )
    arrays.run(cuda, step, only="index_select")
    for row, count in enumerate(blocks):
        assert arrays[selected][row].tolist() == sorted(np.argsort(-scores[row, :count], kind="stable")[:BUDGET])
