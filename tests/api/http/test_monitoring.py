"""/slots, /metrics and /stats."""

import contextlib

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

import strata
from support.engines import open_engine

SHORT = {"max_tokens": 10, "ignore_eos": True}


@contextlib.asynccontextmanager
async def watching(engine):
    app = strata.make_app(engine)
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as http:
        yield http


async def metrics(http):
    families = text_string_to_metric_families((await http.get("/metrics")).text)
    return {" ".join([one.name, *one.labels.values()]): one.value for family in families for one in family.samples}


async def test_only_the_page_loads_before_the_model():
    async with watching(None) as http:
        assert [(await http.get(path)).status_code for path in ("/slots", "/metrics", "/stats")] == [503] * 3
        assert "default-src 'none'" in (await http.get("/")).headers["Content-Security-Policy"]
        assert (await http.get("/page/..%2Fmonitoring.py")).status_code == 404


async def test_requests_are_counted_as_they_run_wait_and_end(models):
    async with open_engine(models["granitemoe"], device="cpu", parallel=1) as engine, watching(engine) as http:
        finish = (await engine.complete([5, 6, 7], **SHORT)).finish
        (slot,) = (await http.get("/slots?fail_on_no_slot=1")).json()
        assert slot == {"id": 0, "n_ctx": engine.max_context, "speculative": True, "is_processing": False}
        async with engine.stream_completion([8] * 4, ignore_eos=True) as events, engine.stream_completion([9]):
            await anext(events)
            (slot,) = (await http.get("/slots")).json()
            busy = await metrics(http)
            assert slot["is_processing"] and slot["n_tokens"] == slot["n_read"] + 1 > 4
            assert busy["llamacpp:requests_processing"] == busy["llamacpp:requests_deferred"] == 1
            assert busy["strata_kv_bytes"] > 0 and (await http.get("/slots?fail_on_no_slot=1")).status_code == 503
        idle = await metrics(http)
    assert (idle["llamacpp:prompt_tokens_total"], idle["llamacpp:tokens_predicted_total"]) == (3, 10)
    assert idle["llamacpp:predicted_tokens_seconds"] == pytest.approx(10_000 / finish.reply_ms)
    assert (idle["strata_requests_total finished"], idle["strata_requests_total cancelled"]) == (1, 2)
    assert idle["llamacpp:requests_processing"] == idle["strata_planned_bytes vram"] == 0
    assert "strata_pcie_share" not in idle


async def test_the_experts_are_counted_by_place_and_route(models, cuda):
    settings = {"device": cuda, "expert_cache": 10, "pcie_frac": 0}
    async with open_engine(models["granitemoe"], **settings) as engine, watching(engine) as http:
        await engine.complete([5, 6, 7], **SHORT)
        cache = (await http.get("/stats")).json()["cache"]
        counted = await metrics(http)
        expert_bytes = engine.info.expert_slot_bytes[0]
    assert len(cache["places"]) == 2 * 12 and 0 < cache["places"].count("3") == cache["counts"]["vram"] <= 10
    assert cache["vram_bytes"] == cache["counts"]["vram"] * expert_bytes
    hits = counted["strata_expert_picks_total hit"]
    on_cpu = counted["strata_expert_picks_total cpu"]
    rows, rest = divmod(hits + on_cpu, 2 * 3)  # layers, and experts used; the last windows are not counted yet
    assert hits and on_cpu and rows >= 8 and not rest and not counted["strata_expert_picks_total fetch"]
