"""Tests expert profiles, the cache's layout, and the lossy routing options."""

import struct

import attrs
import numpy as np
import pytest

import strata
from strata.experts.cache import ExpertCache
from strata.experts.placement import PICK
from strata.experts.profile import read_profile, write_profile
from strata.kernels import abi
from strata.kernels.formats import FORMATS
from strata.kernels.ops.moe import Route
from strata.program.program import Shape
from support.devices import plan
from support.direct import open_direct
from support.engines import open_engine
from support.single_steps import Arrays

SHAPE = Shape(layers=2, width=96, streams=1, vocabulary=9, experts=12, used=3)
RANKING = [17, 11]  # layer 1's expert 5, and then layer 0's expert 11

# This is that ranking in format version 1, byte for byte.
HEADER = b"STRP" + struct.pack("<5I", 1, 2, 12, 7, 2)  # the version, layers, experts, slots and entries
ENTRIES = struct.pack("<4H", 1, 5, 0, 11)
RANKS = struct.pack("<24i", *(RANKING.index(expert) if expert in RANKING else -1 for expert in range(24)))
VERSION_1 = HEADER + ENTRIES + RANKS


def test_the_profile_format(tmp_path):
    (tmp_path / "old.bin").write_bytes(VERSION_1)
    ranking = read_profile(tmp_path / "old.bin", SHAPE)
    write_profile(tmp_path / "new.bin", SHAPE, ranking, slots=7)
    assert ranking.tolist() == RANKING
    assert (tmp_path / "new.bin").read_bytes() == VERSION_1


@pytest.mark.parametrize(
    "data, shape, says",
    [
        (b"<html>", SHAPE, "does not start with STRP"),
        (HEADER + ENTRIES[:6], SHAPE, "cut short"),
        (VERSION_1, attrs.evolve(SHAPE, experts=256), "2 layers of 12 experts, not 2 of 256"),
        (HEADER + struct.pack("<4H", 9, 5, 0, 11) + RANKS, SHAPE, "does not exist"),
    ],
    ids=["another file", "cut short", "another model", "a layer too high"],
)
def test_a_wrong_profile(tmp_path, data, shape, says):
    (tmp_path / "p.bin").write_bytes(data)
    with pytest.raises(strata.SetupError, match=says):
        read_profile(tmp_path / "p.bin", shape)


async def test_what_is_learned_fills_the_cache_at_the_next_start(models, tmp_path, monkeypatch):
    monkeypatch.setenv("STRATA_CACHE", str(tmp_path))
    settings = {"expert_cache": 8, "expert_profile_save": "auto", "spec": 0}
    async with open_engine(models["granitemoe"], device="emulator", **settings) as engine:
        await engine.complete([7], max_tokens=80, logit_bias={7: 100})
    with open_direct(models["granitemoe"], device="emulator", expert_cache=13) as model:
        model.run([[7] * 16])
        assert (model.traces[0]["route"] == abi.BY_HIT).all()


@pytest.mark.parametrize("per_layer, expected", [(False, [8, 0]), (True, [5, 5])], ids=["shared", "per layer"])
def test_per_layer_shares_hold_against_a_lopsided_profile(models, tmp_path, per_layer, expected):
    profile = tmp_path / "p.bin"
    only_the_first_layer = np.arange(SHAPE.experts)
    write_profile(profile, SHAPE, only_the_first_layer, slots=12)
    settings = {"expert_cache": 12, "expert_profile": str(profile), "expert_cache_per_layer": per_layer}
    blueprint = plan(models["granitemoe"], "emulator", **settings)
    cache = ExpertCache(SHAPE, blueprint.plan.expert_cache, [abi.AT_LOCKED] * SHAPE.all_experts, blueprint.profile)
    layers_filled = [SHAPE.layer_of(swap.expert) for swap in cache.first_fill()]
    assert np.bincount(layers_filled, minlength=SHAPE.layers).tolist() == expected


def route(device, logits, cached, **lossy_options):
    """Runs the step Route, in which each row of logits picks four experts, and returns the picks."""
    rows, experts = np.shape(logits)
    places = [abi.AT_VRAM if expert in cached else abi.AT_RAM for expert in range(experts)]
    arrays = Arrays(rows)
    jobs = np.zeros(40, np.dtype(abi.Job))
    picks = arrays.add(np.zeros((rows, 4), PICK))
    unused = arrays.matrix(FORMATS["F32"], np.zeros(32, np.float32), rows=1, columns=32)
    step = Route(
        gate=unused,
        up=unused,
        down=unused,
        logits=arrays.add(np.float32(logits)),
        picks=picks,
        mailbox=arrays.mailbox,
        table=arrays.add(np.uint32(places)),
        pcie_share=arrays.add(np.float32([0])),
        jobs=arrays.add(jobs),
        host_jobs=arrays.add(jobs),
        x=arrays.add(np.ones((rows, 32), np.float32)),
        host_x=arrays.blank(rows, 32),
        packed_x=arrays.blank(rows, 32),
        plan=arrays.add(bytes(abi.Plan())),
        experts=experts,
        used=4,
        width=32,
        layers=1,
        **lossy_options,
    )
    arrays.run(device, step)
    return arrays[picks]


def test_tail_skip_drops_only_uncached_experts_that_no_row_ranks_high(device):
    picks = route(device, [[9, 8, 7, 6, 0, 0], [9, 0, 8, 0, 7, 6]], cached={4}, skip_from=2)
    assert picks["expert"].tolist() == [[0, 1, 2, 3], [0, 2, 4, 5]]
    assert (picks["route"] == abi.BY_SKIP).tolist() == [[False, False, False, True]] * 2
    assert picks["weight"].sum(axis=1) == pytest.approx(1)  # A skipped pick keeps its weight.


def test_a_late_pick_gives_way_to_a_cached_expert_within_the_margin(device):
    logits = np.array([5, 4, 3, 2.9, 2.8, 2.7, 2.2])
    (picks,) = route(device, [logits], cached={5, 6}, substitute_from=2, margin=0.5)
    expected = [0, 1, 5, 3]
    odds = np.exp(logits[expected])
    assert picks["expert"].tolist() == expected
    assert picks["weight"] == pytest.approx(odds / odds.sum(), rel=1e-5)

    (with_nothing_cached,) = route(device, [logits], cached=set(), substitute_from=2, margin=9.0)
    assert with_nothing_cached["expert"].tolist() == [0, 1, 2, 3]
