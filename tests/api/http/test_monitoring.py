"""Tests the routes that show a server's state: /slots, /metrics and /stats."""

import contextlib

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

import strata
from strata.kernels import abi
from support.emulator.machine import Machine
from support.engines import open_engine

SHORT = {"max_tokens": 10, "ignore_eos": True}


@contextlib.asynccontextmanager
async def watching(engine):
    """Yields a client of the engine's app, in this process. Without an engine, the model counts as loading."""
    app = strata.make_app(engine)
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as http:
        yield http


async def metrics(http):
    """Returns the values of /metrics. A key is a name, followed by the values of its labels."""
    response = await http.get("/metrics")
    values = {}
    for family in text_string_to_metric_families(response.text):
        for sample in family.samples:
            values[" ".join([sample.name, *sample.labels.values()])] = sample.value
    return values


async def test_only_the_page_loads_before_the_model():
    async with watching(None) as http:
        for path in ("/slots", "/metrics", "/stats"):
            assert (await http.get(path)).status_code == 503
        assert "default-src 'none'" in (await http.get("/")).headers["Content-Security-Policy"]
        assert (await http.get("/page/..%2Fmonitoring.py")).status_code == 404


async def test_requests_are_counted_as_they_run_wait_and_end(models):
    async with open_engine(models["granitemoe"], device="cpu", parallel=1) as engine, watching(engine) as http:
        finished = await engine.complete([5, 6, 7], **SHORT)
        (slot,) = (await http.get("/slots?fail_on_no_slot=1")).json()
        assert slot == {"id": 0, "n_ctx": engine.max_context, "speculative": True, "is_processing": False}

        # The first of these takes the only sequence slot, and the second waits. Leaving cancels both.
        async with engine.stream_completion([8] * 4, ignore_eos=True) as events, engine.stream_completion([9]):
            await anext(events)
            (slot,) = (await http.get("/slots")).json()
            assert slot["is_processing"]
            assert slot["n_tokens"] == slot["n_read"] + 1 > 4
            busy = await metrics(http)
            assert busy["llamacpp:requests_processing"] == 1
            assert busy["llamacpp:requests_deferred"] == 1
            assert busy["strata_kv_bytes"] > 0
            assert (await http.get("/slots?fail_on_no_slot=1")).status_code == 503
        idle = await metrics(http)

    assert idle["llamacpp:prompt_tokens_total"] == 3
    assert idle["llamacpp:tokens_predicted_total"] == 10
    assert idle["llamacpp:predicted_tokens_seconds"] == pytest.approx(9 * 1000 / finished.finish.reply_ms)
    assert idle["llamacpp:requests_processing"] == 0
    assert idle["strata_requests_total finished"] == 1
    assert idle["strata_requests_total cancelled"] == 2
    assert idle["strata_planned_bytes vram"] == 0
    assert "strata_pcie_share" not in idle


async def test_the_experts_are_counted_by_place_and_route(models, cuda):
    layers = 2
    experts_per_layer = 12
    picks_per_row = layers * 3
    settings = {"device": cuda, "expert_cache": 10, "pcie_frac": 0}
    async with open_engine(models["granitemoe"], **settings) as engine, watching(engine) as http:
        await engine.complete([5, 6, 7], **SHORT)
        cache = (await http.get("/stats")).json()["cache"]
        counted = await metrics(http)
        expert_bytes = engine.info.expert_slot_bytes[0]

    in_vram = cache["counts"]["vram"]
    assert 0 < in_vram <= 10
    assert len(cache["places"]) == layers * experts_per_layer
    assert cache["places"].count(str(abi.AT_VRAM)) == in_vram
    assert cache["vram_bytes"] == in_vram * expert_bytes

    hits = counted["strata_expert_picks_total hit"]
    on_cpu = counted["strata_expert_picks_total cpu"]
    assert hits > 0
    assert on_cpu > 0
    assert counted["strata_expert_picks_total fetch"] == 0
    assert (hits + on_cpu) % picks_per_row == 0
    assert (hits + on_cpu) // picks_per_row >= 8  # The last windows may not have been counted yet.


async def test_each_card_is_shown(models):
    settings = {"gpu": "1,0", "max_context": 256, "kv": "fp16", "spec": 0, "expert_cache": 12}
    async with open_engine(models["granitemoe"], Machine(), **settings) as engine, watching(engine) as http:
        await engine.complete([5, 6, 7], **SHORT)
        stats = (await http.get("/stats")).json()
        values = await metrics(http)
    first, second = stats["cards"]
    assert [(card["gpu"], card["first_layer"], card["layers"]) for card in (first, second)] == [(1, 0, 1), (0, 1, 1)]
    assert 0 < first["cache"]["experts"] < stats["cache"]["counts"]["vram"]
    assert sum(first["cache"]["picks"].values()) == sum(second["cache"]["picks"].values()) > 0
    assert first["planned_bytes"] + second["planned_bytes"] == values["strata_planned_bytes vram"]
    assert values["strata_card_layers 0 the emulator 1"] == 1
    assert values["strata_card_expert_picks_total 1 the emulator hit 0"] > 0
