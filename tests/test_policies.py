"""The scheduler's and the router's arithmetic, and what is read of the machine."""

import os

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from strata import machine
from strata.backend import PICK
from strata.batching import Batch, Outcome, Sequence, commit
from strata.expert_cache import ExpertCache
from strata.kernels.abi import C
from strata.memory_plan import GIB, MemoryPlan, SlotClass
from strata.program import Limits, Shape

SHAPE = Shape(layers=3, width=32, streams=1, vocabulary=9, experts=24, used=3)


@given(st.lists(st.tuples(st.integers(1, 190), st.integers(1, 100)), min_size=1, max_size=8))
@settings(deadline=None, max_examples=40)
def test_every_sequence_ends_and_no_page_or_slot_is_shared(requests):
    batch = Batch(Limits(rows=16, slots=3, context=200, kv="int8", drafts=3))
    ends = {
        Sequence([0] * prompt, None, prompt, min(prompt + reply, 200) - 1): min(prompt + reply, 200)
        for prompt, reply in requests
    }
    for sequence in ends:
        batch.add(sequence)
    while batch:
        window = batch.next_window()
        pages = [page for run in window.values() for page in run.pages]
        assert len(set(pages)) == len(pages) and len({run.slot for run in window.values()}) == len(window)
        assert 0 < sum(len(run.tokens) for run in window.values()) <= 16
        for sequence, run in window.items():
            assert len(run.pages) * C.PAGE_TOKENS >= run.end >= run.position + len(run.tokens)
            commit(sequence, Outcome(run, [], [0] * run.sampled, []))
            if len(sequence.tokens) == ends[sequence]:
                batch.remove(sequence)
    assert all(len(sequence.tokens) == end for sequence, end in ends.items())


def simulate(slots, seed, windows):
    """A device that lands fetches, with late swaps and a router that sometimes lags. Returns the hits by window.

    Every hit must find its own expert in its slot, and no copy may be writing there.
    """
    random = np.random.default_rng(seed)
    classes = (SlotClass(256, (0, 2), 2 * slots, 0), SlotClass(512, (1,), slots, 512 * slots))
    cache = ExpertCache(SHAPE, MemoryPlan(0, classes, 0), [C.AT_LOCKED] * 3)
    popularity = np.exp(2 * random.standard_normal((3, 24)))
    contents, copying, traces, hits = {}, cache.first_fill(), [], []
    placements, current = [cache.publish(1), cache.publish(1)], None
    for _ in range(windows):
        fresh = placements.pop(0) if placements else None
        current, offers = fresh or current, [list(offer) for offer in fresh.offers] if fresh else [[], []]
        while traces and random.random() < 0.8:
            picks, used = traces.pop(0)
            copying += cache.observe(picks, used)
            placements += [cache.publish(1)] if used else []
        contents |= {swap.place: None for swap in copying}
        picks = np.zeros((1, 3, 3), PICK)
        for layer in range(3):
            picks["expert"][0, layer] = random.choice(
                24, 3, replace=False, p=popularity[layer] / popularity[layer].sum()
            )
            for pick in picks[0, layer]:
                expert = 24 * layer + pick["expert"]
                if (place := current.words[SHAPE.table_at + expert]) >= C.AT_VRAM:
                    assert contents[place] == expert
                elif offers[layer % 2] and random.random() < 0.5:
                    pick["landed"] = place = offers[layer % 2].pop()
                    assert place not in current.words[SHAPE.table_at :] and all(swap.place != place for swap in copying)
                    contents[place] = expert
        hits.append((current.words[SHAPE.table_at + picks["expert"][0] + [[0], [24], [48]]] >= C.AT_VRAM).mean())
        traces.append((picks, fresh))
        if random.random() < 0.4:
            contents |= {swap.place: swap.expert for swap in copying}
            cache.swapped(copying)
            copying = []
    return hits


@given(st.integers(0, 24), st.integers(0, 1000))
@settings(deadline=None, max_examples=40)
def test_a_window_never_sees_a_slot_that_is_being_reused(slots, seed):
    hits = simulate(slots, seed, 80)
    assert slots or not any(hits)


def test_the_cache_learns_the_popular_experts():
    assert np.mean(simulate(12, 0, 400)[200:]) > 0.75


def tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def test_ram_is_the_tightest_limit_with_the_file_cache_as_free(tmp_path):
    own = {"memory.max": 32 * GIB, "memory.current": 30 * GIB, "memory.stat": f"anon 1\nfile {28 * GIB}\nfile_dirty 5"}
    files = {
        "proc/meminfo": f"MemAvailable:  {100 << 20} kB",
        "proc/self/cgroup": "0::/a/b",
        "sys/fs/cgroup/a/memory.max": "max",
    }
    assert machine.available_ram_bytes(tree(tmp_path, files)) == 100 * GIB
    assert (
        machine.available_ram_bytes(tree(tmp_path, {f"sys/fs/cgroup/a/b/{k}": v for k, v in own.items()})) == 30 * GIB
    )
    parent = {"sys/fs/cgroup/a/memory.max": 8 * GIB, "sys/fs/cgroup/a/memory.current": GIB}
    assert machine.available_ram_bytes(tree(tmp_path, parent)) == 7 * GIB


def test_the_pool_takes_physical_cores_inside_the_mask_and_the_quota(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(2, 10)))
    tree(
        tmp_path,
        {f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n & ~1}-{n | 1}" for n in range(12)},
    )
    assert machine.pool_cpus(None, False, tmp_path) == [8, 6, 4, 2]
    assert machine.pool_cpus(None, True, tmp_path) == [8, 6, 4]
    assert machine.pool_cpus(None, False, tree(tmp_path, {"sys/fs/cgroup/cpu.max": "150000 100000"})) == [8, 6]
