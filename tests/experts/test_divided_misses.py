"""A miss that PCIe and the CPU pool share, so that both end together."""

import numpy as np
import pytest

from strata.kernels import abi
from support import tiny_models
from support.direct import open_direct
from support.expected import DATA

PROMPT = np.load(DATA / "qwen4exp.npz")["tokens"][:5]


def answer_and_pools_share(model, device, pcie_frac):
    """Returns the bits of a reply, and the share that the pool has read of the experts in which it had a part."""
    with open_direct(model, device=device, expert_cache=0, pcie_frac=pcie_frac) as direct:
        ((logits, tokens),) = direct.run([PROMPT], 3, temperature=1, seed=5)
        experts_on_pool = 0
        for trace in direct.traces:
            for picks in trace.swapaxes(0, 1):
                experts_on_pool += len(np.unique(picks["expert"][picks["route"] == abi.BY_CPU]))
        matrices = direct.blueprint.program.layers[0].matrices
        expert_bytes = sum(matrix.first.size_bytes for matrix in matrices)
        share = direct.runner.pool.totals().expert_bytes / (experts_on_pool * expert_bytes)
        return (logits.tobytes(), tuple(tokens)), share


@pytest.mark.parametrize("kind", ["Q8_0", pytest.param("F16", marks=pytest.mark.slow)])
def test_dividing_an_expert_changes_no_bit(tmp_path, cuda, kind):
    (model,) = tiny_models.write(tmp_path / "m.gguf", "granitemoe", kind=kind)
    expected, share = answer_and_pools_share(model, cuda, pcie_frac=0.0)
    assert share == 1
    answer, share = answer_and_pools_share(model, cuda, pcie_frac=0.5)
    assert share < 1
    assert answer == expected
