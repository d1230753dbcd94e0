"""The page at `/`, and what the server tells of its state: /slots, /metrics and /stats."""

import importlib.metadata
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from prometheus_client import generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route

from strata.api.http.generation import engine_of
from strata.kernels.abi import C
from strata.planning import memory as memory_plan

_VERSION = importlib.metadata.version("strata-moe")
_PAGE = Path(__file__).with_name("page")
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_LIVE = {"Cache-Control": "no-store"}
_PICKS = {"hit": C.BY_HIT, "fetch": C.BY_FETCH, "cpu": C.BY_CPU, "skip": C.BY_SKIP}
_PLACES = {"drive": C.AT_DRIVE, "ram": C.AT_RAM, "locked": C.AT_LOCKED, "vram": C.AT_VRAM}


def _file(url: str, path: Path) -> Route:
    content = path.read_text("utf-8").replace("%VERSION%", _VERSION)

    async def route(_: Request) -> Response:
        return Response(content, headers=_PAGE_HEADERS, media_type=_MEDIA_TYPES[path.suffix])

    return Route(url, route)


async def _state(request: Request) -> dict[str, Any]:
    """The body of /stats. This runs on the loop that feeds the GPU, so it must stay well under a window's time."""
    engine = engine_of(request)
    (scheduler, router), blueprint = await engine._statistics(), engine._blueprint
    program, running = blueprint.program, {one.slot: one for one in scheduler.running}
    if not hasattr(request.app.state, "planned_bytes"):
        request.app.state.planned_bytes = memory_plan.describe(program, blueprint.plan, blueprint.ram_bytes)
    slot: dict[str, Any] = {"n_ctx": engine.max_context, "speculative": program.limits.drafts > 0}
    cache = None
    if router.table is not None:
        places = np.minimum(router.table, C.AT_VRAM).astype(np.uint8)
        in_vram = np.add.reduceat(places == C.AT_VRAM, range(0, len(places), program.shape.experts), dtype=np.int64)
        cache = {
            "places": (places + ord("0")).tobytes().decode(),
            "counts": {name: int(np.count_nonzero(places == place)) for name, place in _PLACES.items()},
            "vram_bytes": sum(int(n) * layer.slot_bytes for n, layer in zip(in_vram, program.layers, strict=False)),
            "picks": {name: router.picks[route] for name, route in _PICKS.items()},
            "pcie_share": router.pcie_share,
        }
    return {
        "version": _VERSION,
        "model": engine.name,
        "gpu": blueprint.device.card.name if blueprint.device else None,
        "layers": program.shape.layers,
        "experts": program.shape.experts,
        "slots": [
            {"id": n, **slot, "is_processing": n in running}
            | ({"n_tokens": running[n].tokens, "n_read": running[n].read} if n in running else {})
            for n in range(program.limits.slots)
        ],
        "waiting": scheduler.waiting,
        "generated": scheduler.generated,
        "totals": attrs.asdict(engine._totals),
        "planned": [{"tier": tier, "use": use, "bytes": size} for tier, use, size in request.app.state.planned_bytes],
        "kv_bytes": scheduler.kv_bytes,
        "stored_bytes": scheduler.stored_bytes,
        "conversations": scheduler.conversations,
        "cache": cache,
    }


def _metric(name: str, help: str, value: float | Mapping[str, float], label: str = "") -> Metric:
    """A name that ends in _total is a counter's."""
    metric = Metric(name.removesuffix("_total"), help, "counter" if name.endswith("_total") else "gauge")
    for key, one in value.items() if isinstance(value, Mapping) else [("", value)]:
        metric.add_sample(name, {label: key} if label else {}, one)
    return metric


@attrs.frozen
class _Metrics(Collector):
    state: dict[str, Any]

    def collect(self) -> Iterator[Metric]:
        """Those that llama-server has too go by its names, so that its dashboards work."""
        state, totals, cache = self.state, self.state["totals"], self.state["cache"]
        fresh, prompt_s = totals["prompt_tokens"] - totals["cached_tokens"], totals["prompt_ms"] / 1000
        reply, reply_s = totals["reply_tokens"], totals["reply_ms"] / 1000
        ends = {name: totals[name] for name in ("failed", "cancelled", "refused")}
        ends["finished"] = totals["requests"] - totals["failed"] - totals["cancelled"]
        planned = dict.fromkeys(("vram", "ram", "drive"), 0)
        for row in state["planned"]:
            planned[row["tier"].lower()] += row["bytes"]
        yield _metric("llamacpp:prompt_tokens_total", "Prompt tokens that were read, not cached.", fresh)
        yield _metric("llamacpp:prompt_seconds_total", "Time spent reading them.", prompt_s)
        yield _metric("llamacpp:prompt_tokens_seconds", "Their mean speed, in tok/s.", prompt_s and fresh / prompt_s)
        yield _metric("llamacpp:tokens_predicted_total", "Tokens of replies.", reply)
        yield _metric("llamacpp:tokens_predicted_seconds_total", "Time spent decoding them.", reply_s)
        yield _metric("llamacpp:predicted_tokens_seconds", "Their mean speed, in tok/s.", reply_s and reply / reply_s)
        running = sum(slot["is_processing"] for slot in state["slots"])
        yield _metric("llamacpp:requests_processing", "Requests that run.", running)
        yield _metric("llamacpp:requests_deferred", "Requests that wait.", state["waiting"])
        yield _metric("strata_info", "Always 1.", {state["version"]: 1}, "version")
        yield _metric("strata_requests_total", "Requests, by how they ended.", ends, "end")
        yield _metric("strata_cached_tokens_total", "Prompt tokens that needed no reading.", totals["cached_tokens"])
        yield _metric("strata_drafts_total", "Drafts that were checked.", totals["drafts"])
        yield _metric("strata_drafts_accepted_total", "Drafts that were kept.", totals["drafts_accepted"])
        yield _metric("strata_planned_bytes", "The memory plan.", planned, "tier")
        yield _metric("strata_kv_bytes", "KV pages in use.", state["kv_bytes"])
        yield _metric("strata_stored_bytes", "RAM that stored conversations take.", state["stored_bytes"])
        yield _metric("strata_stored_conversations", "Conversations that can resume.", state["conversations"])
        if cache:
            yield _metric("strata_expert_picks_total", "Experts that windows chose.", cache["picks"], "route")
            yield _metric("strata_experts", "Experts, by the fastest place that has them.", cache["counts"], "place")
            yield _metric("strata_expert_cache_bytes", "VRAM that experts take.", cache["vram_bytes"])
            yield _metric("strata_pcie_share", "Share of the missed experts that the GPU fetches.", cache["pcie_share"])


async def _stats(request: Request) -> Response:
    return JSONResponse(await _state(request), headers=_LIVE)


async def _slots(request: Request) -> Response:
    slots = (await _state(request))["slots"]
    if "fail_on_no_slot" in request.query_params and all(slot["is_processing"] for slot in slots):
        raise HTTPException(503, "No slot is free.", {"Retry-After": "1"})
    return JSONResponse(slots, headers=_LIVE)


async def _metrics(request: Request) -> Response:
    text = generate_latest(_Metrics(await _state(request)))
    return Response(text, headers=_LIVE, media_type="text/plain; version=0.0.4")


ROUTES: list[BaseRoute] = [
    _file("/", _PAGE / "index.html"),
    *(_file(f"/page/{path.name}", path) for path in _PAGE.iterdir() if path.suffix in (".css", ".js", ".svg")),
    Route("/slots", _slots),
    Route("/metrics", _metrics),
    Route("/stats", _stats),
]
