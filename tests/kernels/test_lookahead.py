"""What a kernel prefetches for the next one. No result depends on it, so only these tests would see it go wrong."""

import ctypes
import itertools

import attrs
import pytest

from strata.kernels.devices.base import BoundLaunch, Kernel, Launch
from strata.kernels.devices.lookahead import lookahead_for
from support.devices import CARDS
from support.emulator import EmulatedDevice
from support.engines import open_engine

MB = 1_000_000
CARD = attrs.evolve(next(iter(CARDS.values())), multiprocessors=80, vram_bytes_per_s=1e12)


def lookahead(next_weights, blocks=80, card=CARD):
    launch = Launch(Kernel("project.cu", "project", "Project", ()), (blocks, 1, 1), threads=256, shared_bytes=0)
    return lookahead_for(BoundLaunch(launch, ctypes.c_uint64(), next_weights), card)


def test_the_largest_matrices_share_what_vram_carries_between_two_kernels():
    sizes = {100 * MB: MB // 100, 200 * MB: 3 * MB, 300 * MB: 8 * MB, 400 * MB: MB}
    found = lookahead([range(start, start + size) for start, size in sizes.items()])
    assert list(found.start) == [300 * MB, 200 * MB, 400 * MB]
    assert list(found.bytes) == pytest.approx([0.8 * MB, 0.3 * MB, 0.1 * MB], abs=1)


def test_nothing_past_a_matrix_is_prefetched():
    assert list(lookahead([range(MB, MB + 5000)]).bytes) == [5000, 0, 0]


def test_a_lone_block_prefetches_little():
    assert 0 < sum(lookahead([range(8 * MB)], blocks=1).bytes) < MB // 10


@pytest.mark.parametrize("blocks, sharing", [(48, 48), (3000, 160)])
def test_only_blocks_that_end_last_prefetch(blocks, sharing):
    assert lookahead([range(MB)], blocks).blocks == sharing
    assert lookahead([], blocks).blocks == 0


async def test_each_launch_of_a_window_is_told_the_matrices_of_the_next(models, monkeypatch):
    graphs = []
    record_graph = EmulatedDevice.record_graph

    def note_graph(device, launches, **options):
        graphs.append(launches)
        return record_graph(device, launches, **options)

    monkeypatch.setattr(EmulatedDevice, "record_graph", note_graph)
    async with open_engine(models["qwen4exp"], "emulator", max_context=256, spec=0):
        window = max(graphs, key=len)
    before_mixers = [pair for pair in itertools.pairwise(window) if pair[1].launch.kernel.name == "mix"]
    assert before_mixers
    for bound, mixer in before_mixers:
        down = mixer.arguments.down
        assert bound.next_weights == [range(down.data, down.data + down.rows * down.row_bytes)]
    assert not window[-1].next_weights
