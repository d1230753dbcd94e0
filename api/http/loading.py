"""The routes that load and unload the model, under the C++ Strata's paths and under llama-server's.

Open WebUI calls the latter. Their body names a model, which is not read, since a server has only one.
"""

from collections.abc import Awaitable, Callable

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from strata.api.embedded.engine import Engine
from strata.api.http.asgi import engine_of, json_response, while_connected


def _route(path: str, change: Callable[[Engine], Awaitable[None]]) -> Route:
    """Returns a route that answers once the change is complete. The change goes on if the client leaves."""

    async def route(request: Request) -> Response:
        engine = engine_of(request)
        await while_connected(request.receive, change, engine)
        return json_response({"success": True, "state": engine.state})

    return Route(path, route, methods=["POST"])


ROUTES = [
    _route("/load", Engine.load),
    _route("/unload", Engine.unload),
    _route("/models/load", Engine.load),
    _route("/models/unload", Engine.unload),
]
