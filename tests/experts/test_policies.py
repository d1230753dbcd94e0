"""Tests the expert cache's policies, against a simulated device and without a model."""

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
DRAFT_LAYER = SHAPE.layers
ALL_LAYERS = range(DRAFT_LAYER + 1)
CLASS_OF_LAYER = (0, 1, 0, 2)
UNIT = abi.SLOT_UNIT


def three_classes(groups):
    """Returns a layout of that many groups of four units each.

    A group has two slots of one unit for layers 0 and 2, and one slot of two units for layer 1.
    The draft layer has slots of three units, which lie over the last groups.
    """
    end = groups * 4 * UNIT
    group_starts = range(0, end, 4 * UNIT)
    shared_range = range(end - (groups // 2) * 3 * UNIT, end)
    small_offsets = tuple(start + offset for start in group_starts for offset in (0, UNIT))
    classes = (
        SlotClass(UNIT, layers=(0, 2), offsets=small_offsets),
        SlotClass(2 * UNIT, layers=(1,), offsets=tuple(start + 2 * UNIT for start in group_starts)),
        SlotClass(3 * UNIT, layers=(DRAFT_LAYER,), offsets=tuple(shared_range[:: 3 * UNIT])),
    )
    return CacheLayout(classes, shared_range)


class Simulation:
    """Drives an expert cache as a device and a router would. Fetches land, swaps end late, and the router may lag.

    It follows what each unit of the arena holds, and names a unit as the expert table names a slot that starts there.
    Every hit must find its own expert in its slot, and no copy may be writing there.
    """

    def __init__(self, groups, seed):
        self.random = np.random.default_rng(seed)
        self.shape = attrs.evolve(SHAPE, draft_experts=30)
        self.layout = three_classes(groups)
        self.cache = ExpertCache(self.shape, self.layout, homes=[abi.AT_LOCKED] * self.shape.all_experts)
        self.popularity = [
            np.exp(2 * self.random.standard_normal(len(self.shape.numbers(layer)))) for layer in ALL_LAYERS
        ]
        self.contents = {}  # A unit has an expert and the index of a part of it, or None while a swap writes there.
        self.swaps_in_flight = self.cache.first_fill()
        self.unused_placements = [self.cache.publish(pcie_shares=[1]) for _ in range(PLACEMENTS)]
        self.placement = None  # the latest window's
        self.unobserved = []  # the trace of each window that the router has yet to see, and its placement if fresh
        self.lent = None

    def contents_of(self, place, expert):
        """Returns what the units of a slot hold when the expert is in it."""
        slot_class = self.layout.classes[CLASS_OF_LAYER[self.shape.layer_of(expert)]]
        return {place + part: (expert, part) for part in range(slot_class.slot_bytes // UNIT)}

    def window(self, *, drafts, lending_chance=0):
        """Runs a window, and returns the hit rate of each layer. `lending_chance` is how often the loan changes."""
        if self.random.random() < lending_chance:
            self.lent = range(self.random.integers(self.layout.shared_range.start + 1))
            self.cache.lend(((self.lent,),))

        # If the router has published nothing new, the last placement serves again, but without its offers.
        fresh = self.unused_placements.pop(0) if self.unused_placements else None
        self.placement = fresh or self.placement
        offers = [list(places) for places in fresh.offers] if fresh else [[] for _ in self.layout.classes]
        self.let_the_router_catch_up()

        written = [unit for swap in self.swaps_in_flight for unit in self.contents_of(swap.place, swap.expert)]
        self.contents |= dict.fromkeys(written)
        picks = np.zeros((len(ALL_LAYERS), SHAPE.used), PICK)
        picks["route"] = abi.BY_CPU
        hit_rates = np.zeros(len(ALL_LAYERS))
        for layer in ALL_LAYERS if drafts else range(SHAPE.layers):
            hit_rates[layer] = self.run_layer(layer, picks[layer], offers[CLASS_OF_LAYER[layer]], written)
        self.check_arena(written)

        draft_picks = picks[DRAFT_LAYER:] if drafts else picks[:0]
        self.unobserved.append((Trace(picks[None, :DRAFT_LAYER], draft_picks), fresh))
        if self.random.random() < 0.4:
            self.end_swaps()
        return hit_rates

    def let_the_router_catch_up(self):
        while self.unobserved and self.random.random() < 0.8:
            trace, placement = self.unobserved.pop(0)
            self.swaps_in_flight += self.cache.observe(trace, placement, swap_cost=1)
            if placement:
                self.unused_placements.append(self.cache.publish(pcie_shares=[1]))

    def run_layer(self, layer, picks, offered_places, written):
        """Fills in a layer's picks, and returns its hit rate. Misses that land add their units to `written`."""
        odds = self.popularity[layer]
        picks["expert"] = self.random.choice(len(odds), SHAPE.used, replace=False, p=odds / odds.sum())
        table = self.table_on_device()
        hits = 0
        for pick in picks:
            expert = self.shape.numbers(layer)[pick["expert"]]
            if table[expert] >= abi.AT_VRAM:
                assert self.contents_of(table[expert], expert).items() <= self.contents.items()
                hits += 1
            elif offered_places and self.random.random() < 0.5:
                place = offered_places.pop()
                pick["landed"] = place
                landed = self.contents_of(place, expert)
                self.contents |= landed
                written.extend(landed)
        return hits / len(picks)

    def table_on_device(self):
        return self.placement.words[self.shape.table_at :]

    def check_arena(self, written):
        """Checks that no unit has two uses in this window, and that none is in a range that counts as vacated."""
        table = self.table_on_device()
        used = list(written)
        for expert in np.flatnonzero(table >= abi.AT_VRAM):
            used.extend(self.contents_of(table[expert], expert))
        assert len(set(used)) == len(used)
        vacated = self.placement.vacated
        if vacated and vacated[0][0] is self.lent:
            assert not any((unit - abi.AT_VRAM) * UNIT in self.lent for unit in used)

    def end_swaps(self):
        for swap in self.swaps_in_flight:
            self.contents |= self.contents_of(swap.place, swap.expert)
        self.cache.swapped(self.swaps_in_flight)
        self.swaps_in_flight = []


@given(
    groups=st.integers(0, 24), seed=st.integers(0, 1000), phases=st.lists(st.integers(1, 90), min_size=1, max_size=4)
)
@settings(deadline=None, max_examples=40)
@pytest.mark.slow
def test_a_window_never_sees_a_slot_that_is_being_reused(groups, seed, phases):
    """`phases` are numbers of windows. Every second phase drafts."""
    simulation = Simulation(groups, seed)
    for phase, windows in enumerate(phases):
        for _ in range(windows):
            hit_rates = simulation.window(drafts=phase % 2 == 1, lending_chance=0.05)
            if groups == 0:
                assert not hit_rates.any()


def test_the_cache_learns_the_popular_experts_and_holds_the_draft_layer_s_while_it_drafts():
    simulation = Simulation(groups=12, seed=0)

    def settled_hit_rates(*, drafts):
        """Returns each layer's mean over the second half of 400 windows."""
        hit_rates = [simulation.window(drafts=drafts) for _ in range(400)]
        return np.mean(hit_rates[200:], axis=0)

    before = settled_hit_rates(drafts=False)
    drafting = settled_hit_rates(drafts=True)
    after = settled_hit_rates(drafts=False)
    assert drafting[DRAFT_LAYER] > 0.4
    for not_drafting in (before, after):
        assert not_drafting[:DRAFT_LAYER].mean() > 0.75
        assert not_drafting[:DRAFT_LAYER].mean() > drafting[:DRAFT_LAYER].mean()


@pytest.mark.parametrize("swap_us, least, most", [(0, 0.25, 0.5), (300, 8, 12)])
def test_swaps_back_off_where_they_slow_the_window(swap_us, least, most):
    miss_us = 30
    cost = SwapCost()
    random = np.random.default_rng(0)
    for misses, swaps in zip(random.poisson(40, 1000), random.integers(0, 4, 1000), strict=True):
        window_us = 3500 + miss_us * misses + swap_us * swaps + random.normal(0, 100)
        cost.add(rows=1, fetches=misses, on_cpu=0, swaps=swaps, seconds=1e-6 * window_us)
    assert least <= cost.in_misses <= most


def test_the_last_layer_adapts_too_when_every_miss_is_fetched():
    """The last layer always wants the same three experts, and the other layers want any."""
    shape = attrs.evolve(SHAPE, layers=8, experts=64)
    last_layer = shape.layers - 1
    favourites = [61, 62, 63]
    cache = SimulatedCache(shape, 0.25)
    picks = np.zeros((1, shape.layers, shape.used), PICK)
    random = np.random.default_rng(0)
    for _ in range(200):
        of_other_layers = [random.choice(shape.experts, shape.used, replace=False) for _ in range(last_layer)]
        picks["expert"] = [*of_other_layers, favourites]
        cache.end_window(picks)
    places = cache.placement.words[shape.table_at :][shape.numbers(last_layer)]
    assert (places[favourites] >= abi.AT_VRAM).all()
