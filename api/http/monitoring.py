"""The routes that show the server's state: the page at `/`, /stats, /slots and /metrics."""

import importlib.metadata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route

from strata.api.embedded.engine import Engine
from strata.api.embedded.loaded_model import ModelInfo
from strata.api.http.asgi import engine_of
from strata.api.http.metrics import prometheus_text
from strata.kernels import abi, system
from strata.scheduling.statistics import RouterStatistics, SchedulerStatistics

VERSION = importlib.metadata.version("strata-moe")
_PAGE_FOLDER = Path(__file__).with_name("page")
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".mjs": "text/javascript",
    ".svg": "image/svg+xml",
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # or a browser looks up the hosts of the links in a reply
    "Cache-Control": "no-cache",
}
_UNCACHED = {"Cache-Control": "no-store"}
_ROUTES_OF_PICKS = {
    "hit": [abi.BY_HIT],
    "fetch": [abi.BY_PREFETCH, abi.BY_FETCH],
    "cpu": [abi.BY_CPU],
    "skip": [abi.BY_SKIP],
}
_PLACES = {"drive": abi.AT_DRIVE, "ram": abi.AT_RAM, "locked": abi.AT_LOCKED, "vram": abi.AT_VRAM}


def _file_route(url: str, path: Path) -> Route:
    """Returns a route that serves one of the page's files, which is read once."""
    content = path.read_text("utf-8").replace("%VERSION%", VERSION)

    async def route(_: Request) -> Response:
        return Response(content, headers=_PAGE_HEADERS, media_type=_MEDIA_TYPES.get(path.suffix, "text/plain"))

    return Route(url, route)


def _sequence_slots(info: ModelInfo, scheduler: SchedulerStatistics) -> list[dict[str, Any]]:
    """Describes each sequence slot, under llama-server's names."""
    slots: list[dict[str, Any]] = [
        {"id": number, "n_ctx": info.max_context, "speculative": info.has_drafts, "is_processing": False}
        for number in range(info.sequence_slots)
    ]
    for sequence in scheduler.running:
        slots[sequence.slot] |= {"is_processing": True, "n_tokens": sequence.tokens, "n_read": sequence.read}
    return slots


def _named_picks(picks: Sequence[int]) -> dict[str, int]:
    return {name: sum(picks[route] for route in routes) for name, routes in _ROUTES_OF_PICKS.items()}


def _cards(info: ModelInfo, router: RouterStatistics | None) -> list[dict[str, Any]]:
    """Describes each card, and its part of the expert cache if the model is loaded."""
    cards: list[dict[str, Any]] = []
    for stage, card in enumerate(info.cards):
        cache = None
        if router is not None and router.table is not None:
            places = router.table[card.experts.start : card.experts.stop]
            cache = {
                "experts": int(np.count_nonzero(places >= abi.AT_VRAM)),
                "picks": _named_picks(router.stages[stage].picks),
                "pcie_share": router.stages[stage].pcie_share,
            }
        cards.append(
            {
                "gpu": card.number,
                "name": card.name,
                "first_layer": card.layers.start,
                "layers": len(card.layers),
                "experts": len(card.experts),
                "planned_bytes": sum(row.bytes for row in info.memory_plan if row.stage == stage),
                "cache": cache,
            }
        )
    return cards


def _expert_cache(info: ModelInfo, router: RouterStatistics | None) -> dict[str, Any] | None:
    """Describes where the experts are and how they were reached, or returns None if no GPU has the model."""
    if router is None or router.table is None:
        return None
    # From AT_VRAM on, the table's value also tells the expert slot, which is of no interest here.
    places = np.minimum(router.table, abi.AT_VRAM).astype(np.uint8)
    layer_starts = range(0, len(places), info.experts_per_layer)
    in_vram_by_layer = np.add.reduceat(places == abi.AT_VRAM, layer_starts, dtype=np.int64).tolist()
    return {
        "places": (places + ord("0")).tobytes().decode(),  # one digit for each expert
        "counts": {name: int(np.count_nonzero(places == place)) for name, place in _PLACES.items()},
        "vram_bytes": sum(count * size for count, size in zip(in_vram_by_layer, info.expert_slot_bytes, strict=False)),
        "picks": _named_picks(router.picks),
        "pcie_share": router.pcie_share,
    }


async def _state(engine: Engine) -> dict[str, Any]:
    """Returns the body of /stats. This runs on the loop that feeds the GPU, so it must take far less than a window."""
    info = engine.info
    statistics = await engine.statistics()
    scheduler = statistics.scheduler
    return {
        "version": VERSION,
        "model": engine.name,
        "state": statistics.state,
        "loads": statistics.loads,
        "gpu": " and ".join(card.name for card in info.cards) or None,
        "cards": _cards(info, statistics.router),
        "layers": info.layers,
        "experts": info.experts_per_layer,
        "slots": _sequence_slots(info, scheduler),
        "waiting": statistics.waiting,
        "generated": scheduler.generated,
        "totals": attrs.asdict(statistics.totals),
        "planned": [attrs.asdict(row) for row in info.memory_plan],
        "process_bytes": system.process_ram_bytes(),
        "kv_bytes": scheduler.kv_bytes,
        "stored_bytes": scheduler.stored_bytes,
        "conversations": scheduler.conversations,
        "cache": _expert_cache(info, statistics.router),
    }


async def _stats(request: Request) -> Response:
    return JSONResponse(await _state(engine_of(request)), headers=_UNCACHED)


async def _slots(request: Request) -> Response:
    """Lists the sequence slots. As in llama-server, `?fail_on_no_slot` makes it a 503 if all are busy."""
    engine = engine_of(request)
    slots = _sequence_slots(engine.info, (await engine.statistics()).scheduler)
    if "fail_on_no_slot" in request.query_params and all(slot["is_processing"] for slot in slots):
        raise HTTPException(503, "No slot is free.")
    return JSONResponse(slots, headers=_UNCACHED)


async def _metrics(request: Request) -> Response:
    text = prometheus_text(await _state(engine_of(request)))
    return Response(text, headers=_UNCACHED, media_type="text/plain; version=0.0.4")


_PAGE_ASSETS = [
    *(path for path in _PAGE_FOLDER.iterdir() if path.suffix in (".css", ".js", ".svg")),
    *_PAGE_FOLDER.glob("vendor/*/*"),  # the libraries, with their licences
]
ROUTES: list[BaseRoute] = [
    _file_route("/", _PAGE_FOLDER / "index.html"),
    *(_file_route(f"/page/{path.relative_to(_PAGE_FOLDER).as_posix()}", path) for path in _PAGE_ASSETS),
    Route("/slots", _slots),
    Route("/metrics", _metrics),
    Route("/stats", _stats),
]
