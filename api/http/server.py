"""`strata serve`: the HTTP app beside the engine, on one trio loop."""

import faulthandler
import importlib.metadata
import ipaddress
import logging
import socket
import time
from typing import TYPE_CHECKING

import trio

from strata.api.embedded.engine import Engine
from strata.api.embedded.start import NO_HOOKS, Hooks, start_engine
from strata.api.http.access import Access
from strata.api.http.config_watch import follow_config
from strata.errors import EngineError, SetupError, ungrouped
from strata.kernels import system
from strata.settings.configuration import Configuration

if TYPE_CHECKING:
    from starlette.applications import Starlette

log = logging.getLogger(__name__)
_BACKLOG = 256  # connections that the system accepts while the loop is busy
_FAREWELL_S = 0.5  # after a fault or a signal, for the errors to reach the waiting clients
_EXIT_TIMEOUT_S = 10  # after a fault, until the process is ended by force


def _listen(host: str, port: int) -> socket.socket:
    """Returns a listening socket. Raises SetupError if there can be none at this address."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError) as error:  # the latter for a name that cannot be encoded
        raise SetupError(f"Cannot listen on {host} port {port}: {error}. Pick another --host or --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # connections inherit it
    return listener


def _announce(address: str, port: int, access: Access, took_s: float) -> None:
    """Logs that the server is ready, in a line that scripts wait for."""
    if not access.api_key and not ipaddress.ip_address(address).is_loopback:
        log.warning("anyone who can reach %s can use this server. Pass --api-key.", address)
    host = f"[{address}]" if ":" in address else address
    log.info(
        "version %s, ready in %.1f s at http://%s:%d", importlib.metadata.version("strata-moe"), took_s, host, port
    )


async def _serve_http(access: Access, listener: socket.socket, apps: "trio.MemorySendChannel[Starlette]") -> None:
    """Answers the listener's connections with a new app, which it sends on `apps` once it has begun.

    The HTTP libraries and the routes are slow to import, so a thread imports them while the driver starts and the model
    loads. Connections wait in the listener's backlog meanwhile.
    """
    for name in ("app", "calibrator", "connections"):
        await trio.to_thread.run_sync(importlib.import_module, f"strata.api.http.{name}")
    from strata.api.http.app import build_app
    from strata.api.http.calibrator import calibration_route
    from strata.api.http.connections import serve_connections

    app = build_app(access)
    app.router.routes.append(calibration_route())
    async with trio.open_nursery() as nursery:
        await nursery.start(serve_connections, app, listener)
        apps.send_nowait(app)


async def serve(configuration: Configuration, access: Access, hooks: Hooks = NO_HOOKS) -> None:
    """Listens at once, and answers 503 while the model loads. Returns after Ctrl-C or a like signal."""
    began_at = time.monotonic()
    app_sender, apps = trio.open_memory_channel["Starlette"](1)
    listener = _listen(configuration.service.host, configuration.service.port)
    address, port = listener.getsockname()[:2]

    engine_scope = trio.CancelScope()
    has_stopped = trio.Event()
    engines: list[Engine] = []  # It holds the engine once that is ready.

    async def run_engine() -> None:
        try:
            with engine_scope:
                async with start_engine(configuration, hooks, owns_process=True) as engine:
                    app = await apps.receive()
                    app.state.engine = engine
                    engines.append(engine)
                    _announce(address, port, access, took_s=time.monotonic() - began_at)
                    await follow_config(engine)
        except EngineError:
            faulthandler.dump_traceback_later(_EXIT_TIMEOUT_S, exit=True)  # a stalled driver can hold up the exit
            await trio.sleep(_FAREWELL_S)
            raise
        has_stopped.set()

    with listener, ungrouped(), system.stop_signals() as stopping, trio.open_signal_receiver(*stopping) as signals:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(run_engine)
            nursery.start_soon(_serve_http, access, listener, app_sender)
            await anext(signals)
            # The engine stops first, so that each open request still has a connection for its error.
            has_clients = any(engine.open_requests for engine in engines)
            engine_scope.cancel()
            if has_clients:
                await has_stopped.wait()
                await trio.sleep(_FAREWELL_S)
            nursery.cancel_scope.cancel()
