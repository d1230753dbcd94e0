"""The ASGI app: its routes, its checks of access and the shape of its errors, over an engine that may still load."""

import logging
from collections.abc import Callable, Sequence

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
from strata.api.http import anthropic_format, loading, monitoring, openai_format, saved_slots, tokenizer_format
from strata.api.http.access import Access
from strata.api.http.asgi import engine_of, json_response
from strata.api.http.bodies import BodyReader
from strata.api.http.exchange import Exchange, openai_error, reason_for_log, status_of
from strata.api.http.generation import Generation
from strata.api.http.responses_format import Responses
from strata.errors import StrataError
from strata.settings.fields import items
from strata.text.messages import Json
from strata.text.preparer import Preparer

log = logging.getLogger(__name__)
_RETRY_STATUSES = (429, 503)  # the same request may succeed a moment later
_LOGGED_PATH_LENGTH = 100


def _own_path(scope: Scope) -> str:
    """Returns the request's path without the prefix at which the app is mounted."""
    return str(scope["path"]).removeprefix(scope.get("root_path", ""))


def _error_response(request: Request, error: Exception) -> Response:
    """Returns the reply for an error, in the shape of the API that the request's path belongs to."""
    headers = {}
    if isinstance(error, HTTPException):
        status = error.status_code
        headers = dict(error.headers or {})
        reason = error.detail  # It may quote a header, but nothing of the body.
        error = StrataError(error.detail)
    elif isinstance(error, StrataError):
        status = status_of(error)
        reason = reason_for_log(error)
    else:
        return Response(status_code=400)  # the client has left, so nobody reads this
    if status in _RETRY_STATUSES:
        headers["Retry-After"] = "1"

    path = _own_path(request.scope)
    is_poll = status == 503 and request.method != "POST"  # Proxies and the page ask every second while the model loads.
    if not is_poll:
        log.info("%d for %.16s %a: %s", status, request.method, path[:_LOGGED_PATH_LENGTH], reason)
    shape = anthropic_format.anthropic_error if path.startswith("/v1/messages") else openai_error
    return json_response(shape(status, error), status, headers)


def _checking(app: ASGIApp, check: Callable[[Headers, str], None]) -> ASGIApp:
    """Returns a middleware that gives each request's headers and path to `check`, which raises to refuse it."""

    async def checked_app(scope: Scope, receive: Receive, send: Send) -> None:
        responder = app
        if scope["type"] == "http":
            try:
                check(Headers(scope=scope), _own_path(scope))
            except HTTPException as error:
                responder = _error_response(Request(scope), error)
        await responder(scope, receive, send)

    return checked_app


def _answering_route(path: str, reader: Callable[[Preparer, Json], str], bodies: BodyReader) -> Route:
    """Returns a route that the worker answers by itself: `reader` makes the reply's JSON from the body."""

    async def route(request: Request) -> Response:
        return Response(await bodies.read(request, reader), media_type="application/json")

    return Route(path, route, methods=["POST"])


def _log_once(ignored_fields: Sequence[str], logged: set[str]) -> None:
    if new := [name for name in ignored_fields if name not in logged]:
        log.warning("a request has sampling fields that are not supported, and are ignored: %s", ", ".join(new))
        logged.update(new)


def _generating_route(path: str, api: type[Exchange], bodies: BodyReader) -> Route:
    """Returns a route that generates: `api` reads the body in the worker, and later writes the reply."""

    async def route(request: Request) -> Response:
        exchange = await bodies.read(request, api)
        _log_once(exchange.ignored_fields, request.app.state.ignored_fields)
        return Generation(engine_of(request), exchange)

    return Route(path, route, methods=["POST"])


async def _health(request: Request) -> Response:
    """An unloaded model is healthy, or a proxy would never send the request that loads it."""
    return json_response({"status": "ok", "state": engine_of(request).state})


def _model_entries(engine: Engine) -> dict[str, Json]:
    """Describes the model under each of its names, with the fields of OpenAI, Anthropic and llama-server."""
    openai_fields = {"object": "model", "created": 0, "owned_by": "strata"}
    anthropic_fields = {"type": "model", "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active"}
    llama_server_fields = {
        "meta": {"n_ctx": engine.max_context, "n_vocab": engine.vocabulary_size},
        "status": {"value": engine.state},  # Open WebUI offers to eject a model that is "loaded".
    }
    return {
        name: {"id": name, "display_name": name, **openai_fields, **anthropic_fields, **llama_server_fields}
        for name in (engine.name, *items(engine.configuration.service.aliases))
    }


async def _models(request: Request) -> Response:
    listed = list(_model_entries(engine_of(request)).values())
    # Codex wants `models`, its catalogue, even if that is empty.
    return json_response({"object": "list", "data": listed, "has_more": False, "models": []})


async def _model(request: Request) -> Response:
    entries = _model_entries(engine_of(request))
    if request.path_params["name"] not in entries:
        raise HTTPException(404, f"There is no such model. This server has {', '.join(entries)}; --aliases adds names.")
    return json_response(entries[request.path_params["name"]])


async def _props(request: Request) -> Response:
    """Describes the server under llama-server's names, and adds each setting with its source."""
    engine = engine_of(request)
    return json_response(
        {
            "default_generation_settings": {
                "n_ctx": engine.max_context,
                "params": attrs.asdict(engine.default_sampling),
            },
            "build_info": f"strata {monitoring.VERSION}",
            "device": engine.blueprint.reasons.hardware,
            "total_slots": engine.info.sequence_slots,
            "model_alias": engine.name,
            "model_path": engine.info.file_name,
            "chat_template": engine.info.chat_template,
            "modalities": {"vision": engine.sees_pictures, "audio": False},
            **engine.configuration.report(),
        }
    )


def make_app(
    engine: Engine, *, api_key: str | None = None, allow_hosts: Sequence[str] = (), allow_origins: Sequence[str] = ()
) -> ASGIApp:
    """Returns the routes of `strata serve` as an app, to serve or mount on the event loop that opened the engine."""
    app = build_app(Access(api_key=api_key, hosts=allow_hosts, origins=allow_origins))
    app.state.engine = engine
    return app


def build_app(access: Access, bodies: BodyReader | None = None) -> Starlette:
    """Returns an app without an engine. Every route that needs one answers 503 until `app.state.engine` is set."""
    bodies = bodies or BodyReader()
    app = Starlette(
        routes=[
            Route("/health", _health),
            Route("/v1/models", _models),
            Route("/models", _models),
            Route("/v1/models/{name:path}", _model),
            Route("/props", _props),
            _answering_route("/tokenize", tokenizer_format.tokenize, bodies),
            _answering_route("/detokenize", tokenizer_format.detokenize, bodies),
            _answering_route("/apply-template", openai_format.apply_template, bodies),
            _generating_route("/v1/chat/completions", openai_format.Chat, bodies),
            _generating_route("/v1/completions", openai_format.Completion, bodies),
            _generating_route("/v1/responses", Responses, bodies),
            _generating_route("/v1/messages", anthropic_format.Messages, bodies),
            _answering_route("/v1/messages/count_tokens", anthropic_format.count_tokens, bodies),
            *loading.ROUTES,
            saved_slots.ROUTE,
            *monitoring.ROUTES,
        ],
        middleware=[  # the key is checked last, because a browser's preflight carries none
            Middleware(_checking, lambda headers, _: access.check_site(headers)),
            Middleware(CORSMiddleware, sorted(access.origins), allow_methods=["*"], allow_headers=["*"]),
            Middleware(_checking, access.check_key),
        ],
        exception_handlers=dict.fromkeys((HTTPException, StrataError, ClientDisconnect), _error_response),
    )
    app.state.engine = None
    app.state.ignored_fields = set()  # those that have been logged
    return app
