"""--adapt-swaps and --adapt-overlap change when experts move, and never the reply."""

import numpy as np
import pytest

from strata.kernels import abi
from support.emulator import EmulatedDevice
from support.engines import open_engine

pytestmark = pytest.mark.slow


class SlowCopies(EmulatedDevice):
    """Says that copies are complete only when it is asked often, and counts the windows that begin beside swaps."""

    def __init__(self):
        super().__init__()
        self.swaps_in_flight = {}  # how often it was asked about each batch
        self.swaps = 0
        self.windows_beside_swaps = 0

    def queue_copy_batch(self, copies):
        event = super().queue_copy_batch(copies)
        self.swaps_in_flight[event] = 0
        self.swaps += 1
        return event

    def has_copied(self, event):
        if event in self.swaps_in_flight:
            self.swaps_in_flight[event] += 1
            if self.swaps_in_flight[event] < 10 or not super().has_copied(event):
                return False
            del self.swaps_in_flight[event]
            return True
        return super().has_copied(event)

    def launch_graph(self, graph):
        self.windows_beside_swaps += bool(self.swaps_in_flight)
        super().launch_graph(graph)


async def decode(models, **settings):
    """Returns a reply's tokens, the device, and whether the cache has changed in the second half of the reply."""
    device = SlowCopies()
    small = {"expert_cache": 8, "expert_profile": "off", "spec": 0, "prefill": 0, "max_context": 128, "parallel": 1}
    async with open_engine(models["granitemoe"], "emulator", open_gpu=lambda: device, **small, **settings) as engine:
        await engine.complete([1], max_tokens=4)
        before = (await engine.statistics()).router.table >= abi.AT_VRAM
        device.swaps = 0
        reply = await engine.complete([7], max_tokens=24, logit_bias={7: 100}, logprobs=0, seed=1)
        after = (await engine.statistics()).router.table >= abi.AT_VRAM
    return reply.tokens, device, not np.array_equal(before, after)


@pytest.mark.parametrize("pcie_frac", [0, 1], ids=["by swaps", "by landings"])
async def test_the_cache_keeps_its_experts_without_swaps(models, pcie_frac):
    expected, _, has_changed = await decode(models, pcie_frac=pcie_frac)
    assert has_changed
    tokens, device, has_changed = await decode(models, pcie_frac=pcie_frac, adapt_swaps=0)
    assert (has_changed, device.swaps) == (False, 0)
    assert tokens == expected


async def test_no_window_runs_beside_a_swap_without_overlap(models):
    expected, device, _ = await decode(models, pcie_frac=0)
    assert device.windows_beside_swaps > 0
    tokens, device, has_changed = await decode(models, pcie_frac=0, adapt_overlap=False)
    assert has_changed
    assert device.swaps > 0
    assert device.windows_beside_swaps == 0
    assert tokens == expected
