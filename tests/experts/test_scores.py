"""Tests the experts' scores and the search for the lowest, which avoid going through all experts for each window."""

import math

import numpy as np
import pytest

from strata.benchmarks.studies import SimulatedCache
from strata.experts.cache import ExpertCache
from strata.experts.placement import PICK, Trace
from strata.experts.slots import CacheLayout, SlotClass
from strata.experts.usage import HORIZON_ROWS, Usage
from strata.experts.victims import Victims
from strata.kernels import abi
from strata.program.program import Shape

SHAPE = Shape(layers=4, width=32, streams=1, vocabulary=9, experts=512, used=10)


def skewed_picks(rows):
    """Returns the picks of so many rows, from experts whose popularity is as in a generated model."""
    random = np.random.default_rng(0)
    popularity = 1.8 * random.standard_normal((SHAPE.layers, SHAPE.experts))
    draws = popularity + random.gumbel(size=(rows, *popularity.shape))
    picks = np.zeros((rows, SHAPE.layers, SHAPE.used), PICK)
    picks["expert"] = np.argpartition(-draws, SHAPE.used)[:, :, : SHAPE.used]
    return picks


@pytest.mark.parametrize("experts", [1, 20, 600])
def test_the_victim_is_always_the_resident_with_the_lowest_score(experts):
    """The class has every second expert. Whole scores make many ties."""
    random = np.random.default_rng(0)
    members = np.arange(0, 2 * experts, 2)
    table = random.choice([abi.AT_LOCKED, abi.AT_VRAM], 2 * experts).astype(np.uint32)
    scores = random.integers(0, 200, 2 * experts).astype(np.float32)
    victims = Victims(members, table, scores)
    for event in random.choice(["pick", "admit", "evict", "lend", "age"], 5000, p=[0.4, 0.3, 0.25, 0.048, 0.002]):
        residents = members[table[members] >= abi.AT_VRAM]
        lowest = min(scores[residents], default=math.inf)
        assert victims.lowest_score() == lowest

        expert = int(random.choice(members))
        if event == "pick":
            scores[random.choice(members, 5)] += 1
        elif event == "admit" and expert not in residents:
            table[expert] = abi.AT_VRAM
            victims.add(expert)
        elif event == "evict" and len(residents):
            worst = victims.take_worst()
            assert worst in residents
            assert scores[worst] == lowest
            table[worst] = abi.AT_LOCKED
        elif event == "lend":
            table[expert] = abi.AT_LOCKED
        elif event == "age":
            scores[:] = random.integers(0, 200, len(scores))
            victims.forget()


@pytest.mark.parametrize("rows", [1, 3, 32])
def test_a_pick_counts_at_once_and_scores_fall_only_when_they_age(rows):
    """Expert 0 is picked by every row, and expert 1 by those of the first window alone."""
    usage = Usage(SHAPE, profile=None)
    usage.count(np.array([0, 1] * rows), rows)
    for _ in range(300 // rows):
        before = usage.scores.copy()
        has_aged = usage.count(np.array([0] * rows), rows)
        if has_aged:
            assert usage.scores[0] == pytest.approx(HORIZON_ROWS, rel=1e-4)
            assert usage.scores[1] < before[1]
        else:
            assert usage.scores[0] == pytest.approx(before[0] + rows * usage.one_pick)
            assert usage.scores[1] == before[1]
        assert usage.expected()[:2] == pytest.approx((usage.scores[:2] + 1) / HORIZON_ROWS)
    assert usage.scores[1] < 0.01 * rows * HORIZON_ROWS


def test_the_cache_evicts_its_worst_residents_and_seldom_searches_for_them(monkeypatch):
    """With a search for each window, Python takes longer than a fast GPU does."""
    cache = SimulatedCache(SHAPE, 0.5)
    warm_up, watched = np.split(skewed_picks(1600), 2)
    for row in warm_up:
        cache.end_window(row[None])

    searches = []
    better_than_the_worst = []
    search = Victims._search
    take_worst = Victims.take_worst

    def take_and_compare(victims):
        expert = take_worst(victims)
        better_than_the_worst.append(victims._scores[expert] > victims._scores[victims._table >= abi.AT_VRAM].min())
        return expert

    monkeypatch.setattr(Victims, "_search", lambda victims: searches.append(search(victims)))
    monkeypatch.setattr(Victims, "take_worst", take_and_compare)
    for row in watched:
        cache.end_window(row[None])
    assert len(better_than_the_worst) > len(watched)
    assert not any(better_than_the_worst)
    assert len(searches) < len(watched) / 10


def test_a_pass_plans_by_the_picks_up_to_its_loan():
    homes = [abi.AT_RAM] * SHAPE.all_experts
    cache = ExpertCache(SHAPE, CacheLayout((SlotClass(abi.SLOT_UNIT, (0, 1, 2, 3), ()),)), homes)
    picks = skewed_picks(1)
    picks["route"] = abi.BY_CPU
    cache.observe(Trace(picks, picks[:0, 0]), placement=None, swap_cost=1)
    cache.lend(((range(abi.SLOT_UNIT),),))
    of_first_layer = cache.publish(pcie_shares=[1]).expected[: SHAPE.experts]
    assert set(np.flatnonzero(of_first_layer > 0.5)) == set(picks["expert"][0, 0])
