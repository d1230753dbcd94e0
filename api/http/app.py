"""The ASGI app: routes over an engine that may still be loading."""

import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

import attrs
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from strata.api.embedded.engine import Engine
from strata.api.http import anthropic_format, monitoring, openai_format
from strata.api.http.access import Access
from strata.api.http.exchange import MAX_BODY_BYTES, BodyTooLargeError, Exchange, openai_error, read_body, status_of
from strata.api.http.generation import Generation, engine_of, json_response
from strata.api.http.responses_format import Responses
from strata.errors import StrataError
from strata.settings.fields import items
from strata.text.messages import Json
from strata.text.preparer import Preparer

T = TypeVar("T")
log = logging.getLogger(__name__)


def _own_path(scope: Scope) -> str:
    """Without the prefix that the app is mounted at."""
    return str(scope["path"]).removeprefix(scope.get("root_path", ""))


def _failure(request: Request, error: Exception) -> Response:
    path, headers = _own_path(request.scope), {}
    if isinstance(error, HTTPException):
        status, headers, error = error.status_code, dict(error.headers or {}), StrataError(error.detail)
    elif isinstance(error, StrataError):
        status = status_of(error)
    else:
        return Response(status_code=400)  # the client left while it sent the body
    if request.method == "POST":  # without the message, which may quote the prompt
        log.info("%d for POST %a", status, path[:100])
    shape = anthropic_format.anthropic_error if path.startswith("/v1/messages") else openai_error
    return json_response(shape(status, error), status, headers | ({"Retry-After": "1"} if status in (429, 503) else {}))


def _checking(app: ASGIApp, check: Callable[[Headers, str], None]) -> ASGIApp:
    async def checked(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["type"] == "http":
                check(Headers(scope=scope), _own_path(scope))
        except HTTPException as error:
            return await _failure(Request(scope), error)(scope, receive, send)
        return await app(scope, receive, send)

    return checked


async def _read(request: Request, reader: Callable[[Preparer, Json], T]) -> T:
    """Even the JSON is parsed in the worker: that of a long conversation takes longer than a window."""
    engine, encoding = engine_of(request), request.headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "gzip", "deflate"):
        raise HTTPException(415, f"Strata cannot read the content encoding {encoding[:40]!r}. Use gzip, or none.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise BodyTooLargeError
    chunks, size_bytes = [], 0
    async for chunk in request.stream():
        chunks.append(chunk)
        if (size_bytes := size_bytes + len(chunk)) > MAX_BODY_BYTES:
            raise BodyTooLargeError
    return await engine._prepare(read_body, reader, b"".join(chunks), encoding != "identity")


def _answering(path: str, reader: Callable[[Preparer, Json], str]) -> Route:
    async def route(request: Request) -> Response:
        return Response(await _read(request, reader), media_type="application/json")

    return Route(path, route, methods=["POST"])


def _generating(path: str, kind: type[Exchange]) -> Route:
    async def route(request: Request) -> Response:
        return Generation(engine_of(request), await _read(request, kind))

    return Route(path, route, methods=["POST"])


async def _health(request: Request) -> Response:
    engine_of(request)
    return json_response({"status": "ok"})


async def _models(request: Request) -> Response:
    """One list that suits OpenAI's and Anthropic's clients. Codex also wants `models`, its catalogue."""
    engine = engine_of(request)
    model = {"object": "model", "created": 0, "owned_by": "strata"}
    model |= {"type": "model", "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active"}
    model |= {"meta": {"n_ctx": engine.max_context, "n_vocab": engine.vocabulary_size}}
    names = dict.fromkeys([engine.name, *items(engine._configuration.service.aliases)])
    listed = [{"id": name, "display_name": name} | model for name in names]
    return json_response({"object": "list", "data": listed, "has_more": False, "models": []})


async def _props(request: Request) -> Response:
    engine = engine_of(request)
    blueprint = engine._blueprint
    return json_response(
        {
            "default_generation_settings": {"n_ctx": engine.max_context, "params": attrs.asdict(engine._sampling)},
            "total_slots": blueprint.program.limits.slots,
            "model_alias": engine.name,
            "model_path": blueprint.files.path.name,
            "chat_template": blueprint.chat.source,
            "modalities": {"vision": False, "audio": False},
            **engine._configuration.report(),
        }
    )


def make_app(
    engine: Engine, *, api_key: str | None = None, allow_hosts: Sequence[str] = (), allow_origins: Sequence[str] = ()
) -> ASGIApp:
    """The routes of `strata serve`, for a server or another app on the event loop that opened the engine."""
    app = build_app(Access(api_key, allow_hosts, allow_origins))
    app.state.engine = engine
    return app


def build_app(access: Access) -> Starlette:
    """Every route that needs the model answers 503 until `app.state.engine` is set."""
    app = Starlette(
        routes=[
            Route("/health", _health),
            Route("/v1/models", _models),
            Route("/props", _props),
            _answering("/tokenize", openai_format.tokenize),
            _answering("/detokenize", openai_format.detokenize),
            _generating("/v1/chat/completions", openai_format.Chat),
            _generating("/v1/completions", openai_format.Completion),
            _generating("/v1/responses", Responses),
            _generating("/v1/messages", anthropic_format.Messages),
            _answering("/v1/messages/count_tokens", anthropic_format.count_tokens),
            *monitoring.ROUTES,
        ],
        middleware=[  # a browser's preflight carries no key
            Middleware(_checking, lambda headers, _: access.check_site(headers)),
            Middleware(CORSMiddleware, sorted(access.origins), allow_methods=["*"], allow_headers=["*"]),
            Middleware(_checking, access.check_key),
        ],
        exception_handlers=dict.fromkeys((HTTPException, StrataError, ClientDisconnect), _failure),
    )
    app.state.engine = None
    return app
