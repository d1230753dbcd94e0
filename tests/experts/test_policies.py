"""The router's arithmetic."""

import attrs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from strata.benchmarks.studies import SimulatedCache
from strata.experts.cache import ExpertCache
from strata.experts.costs import SwapCost
from strata.experts.placement import PICK, Trace
from strata.experts.slots import PLACEMENTS, CacheLayout, SlotClass
from strata.kernels import abi
from strata.program.program import Shape

SHAPE = Shape(layers=3, width=32, streams=1, vocabulary=9, experts=24, used=3)


def simulate(slots, seed, drafting, lending=0):
    """A device that lands fetches, with late swaps and a router that sometimes lags. `drafting` says which windows
    draft, and `lending` is how often the loan changes. Returns each window's hit rates: the model's, and the draft
    layer's.

    Every hit must find its own expert in its slot, and no copy may be writing there.
    """
    random, shape = np.random.default_rng(seed), attrs.evolve(SHAPE, draft_experts=30)
    end, units = 1024 * slots, [1, 2, 1, 3]  # of a slot, by layer
    shared_range = range(end - 768 * (slots // 2), end)
    classes = (
        SlotClass(256, (0, 2), tuple(at for at in range(0, end, 256) if at % 1024 < 512)),
        SlotClass(512, (1,), tuple(range(512, end, 1024))),
        SlotClass(768, (3,), tuple(shared_range[::768])),
    )
    cache = ExpertCache(shape, CacheLayout(classes, shared_range), [abi.AT_LOCKED] * 4)
    popularity = [np.exp(2 * random.standard_normal(len(shape.numbers(layer)))) for layer in range(4)]
    contents, copying, traces, hits = {}, cache.first_fill(), [], []

    def bytes_of(place, expert):
        return [(place + i, (expert, i)) for i in range(units[shape.layer_of(expert)])]

    placements, current = [cache.publish(1) for _ in range(PLACEMENTS)], None
    wanted = ()
    for drafts in drafting:
        if random.random() < lending:
            cache.lend(wanted := (range(random.integers(shared_range.start + 1)),))
        fresh = placements.pop(0) if placements else None
        current, offers = fresh or current, [list(offer) for offer in fresh.offers] if fresh else [[], [], []]
        while traces and random.random() < 0.8:
            trace, used = traces.pop(0)
            copying += cache.observe(trace, used, swap_cost=1)
            placements += [cache.publish(1)] if used else []
        written = [unit for swap in copying for unit, _ in bytes_of(swap.place, swap.expert)]
        contents |= dict.fromkeys(written)
        picks, table, hit = np.zeros((4, 3), PICK), current.words[shape.table_at :], np.zeros(4)
        picks["route"] = abi.BY_CPU
        for layer, odds in enumerate(popularity[: 3 + drafts]):
            picks["expert"][layer] = random.choice(len(odds), 3, replace=False, p=odds / odds.sum())
            for pick in picks[layer]:
                expert, offer = 24 * layer + pick["expert"], offers[[0, 1, 0, 2][layer]]
                if table[expert] >= abi.AT_VRAM:
                    assert all(contents[unit] == held for unit, held in bytes_of(table[expert], expert))
                    hit[layer] += 1 / 3
                elif offer and random.random() < 0.5:
                    pick["landed"] = place = offer.pop()
                    contents |= bytes_of(place, expert)
                    written += [unit for unit, _ in bytes_of(place, expert)]
        listed = [unit for n in np.flatnonzero(table >= abi.AT_VRAM) for unit, _ in bytes_of(table[n], n)]
        assert len({*written, *listed}) == len(written) + len(listed)
        if wanted and current.vacated and current.vacated[0] is wanted[0]:
            assert not any(256 * (unit - abi.AT_VRAM) in wanted[0] for unit in (*written, *listed))
        hits.append((hit[:3].mean(), hit[3]))
        traces.append((Trace(picks[None, :3], picks[3 : 3 + drafts]), fresh))
        if random.random() < 0.4:
            contents |= [entry for swap in copying for entry in bytes_of(swap.place, swap.expert)]
            cache.swapped(copying)
            copying = []
    return np.array(hits)


@given(st.integers(0, 24), st.integers(0, 1000), st.lists(st.integers(1, 90), min_size=1, max_size=4))
@settings(deadline=None, max_examples=40)
def test_a_window_never_sees_a_slot_that_is_being_reused(slots, seed, spells):
    hits = simulate(slots, seed, [n % 2 for n, length in enumerate(spells) for _ in range(length)], lending=0.05)
    assert slots or not hits.any()


def test_the_cache_learns_the_popular_experts_and_holds_the_draft_layer_s_while_it_drafts():
    idle, drafting, idle_again = simulate(12, 0, [0] * 400 + [1] * 400 + [0] * 400).reshape(3, 2, 200, 2)[:, 1].mean(1)
    assert min(idle[0], idle_again[0]) > max(0.75, drafting[0]) and drafting[1] > 0.4


@pytest.mark.parametrize("swap_us, least, most", [(0, 0.25, 0.5), (300, 8, 12)])
def test_swaps_back_off_where_they_slow_the_window(swap_us, least, most):
    cost, random = SwapCost(), np.random.default_rng(0)
    for misses, swaps in zip(random.poisson(40, 1000), random.integers(0, 4, 1000), strict=True):
        cost.add(1, misses, 0, swaps, 1e-6 * (3500 + 30 * misses + swap_us * swaps + random.normal(0, 100)))
    assert least <= cost.in_misses <= most


def test_the_last_layer_adapts_too_when_every_miss_is_fetched():
    shape = attrs.evolve(SHAPE, layers=8, experts=64)
    cache, picks, random = SimulatedCache(shape, 0.25), np.zeros((1, 8, 3), PICK), np.random.default_rng(0)
    for _ in range(200):  # the last layer always wants the same three, and the others anything
        picks["expert"] = [*(random.choice(64, 3, replace=False) for _ in range(7)), [61, 62, 63]]
        cache.end_window(picks)
    assert (cache.placement.words[shape.table_at + 8 * 64 - 3 :][:3] >= abi.AT_VRAM).all()
