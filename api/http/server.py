"""`strata serve`: the app on Hypercorn, beside the engine."""

import faulthandler
import gc
import importlib.metadata
import ipaddress
import logging
import signal
import socket
import time
from typing import Any, cast

import hypercorn.trio.run
import hypercorn.trio.tcp_server
import trio

from strata.api.embedded.portal import Portal
from strata.api.embedded.start import start_engine
from strata.api.http.access import Access
from strata.api.http.app import build_app
from strata.api.http.calibrator import calibration_route
from strata.api.http.config_watch import follow_config
from strata.errors import EngineError, SetupError, ungrouped
from strata.settings.configuration import Configuration

log = logging.getLogger(__name__)
_FAREWELL_S = 0.5  # for the errors to reach the waiting clients
_EXIT_S = 10


class _Connection(hypercorn.trio.tcp_server.TCPServer):
    """Hypercorn 0.18 keeps a socket that its client has closed until the keep-alive runs out."""

    async def _read_data(self) -> None:
        await super()._read_data()
        await self.idle_task.stop()


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=256
        )
    except (OSError, TypeError) as error:  # the latter for a name that cannot be encoded
        raise SetupError(f"Cannot listen on {host} port {port}: {error}. Pick another --host or --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


async def serve(configuration: Configuration, access: Access) -> None:
    """Listens at once, and answers 503 while the model loads. Returns after SIGTERM or SIGINT."""
    began, app, service = time.monotonic(), build_app(access), configuration.service
    app.router.routes.append(calibration_route())
    listener = _listen(service.host, service.port)
    address, port = listener.getsockname()[:2]
    config = hypercorn.Config()
    config.bind = [f"fd://{listener.detach()}"]
    config.keep_alive_timeout = 120  # proxies keep idle connections for 90 s
    config.errorlog = logging.getLogger("hypercorn")
    vars(hypercorn.trio.run)["TCPServer"] = _Connection

    async def run_engine() -> None:
        async with start_engine(configuration, None, Portal(), warm=True) as app.state.engine:
            gc.freeze()  # or each full collection would stall a window
            if not access.api_key and not ipaddress.ip_address(address).is_loopback:
                log.warning("anyone who can reach %s can use this server. Pass --api-key.", address)
            log.info(
                "version %s, ready in %.1f s at http://%s:%d",
                importlib.metadata.version("strata-moe"),
                time.monotonic() - began,
                f"[{address}]" if ":" in address else address,
                port,
            )
            await follow_config(app.state.engine)

    async def run_or_fail() -> None:
        try:
            await run_engine()
        except EngineError:
            faulthandler.dump_traceback_later(_EXIT_S, exit=True)  # a stalled driver can hold up the exit
            await trio.sleep(_FAREWELL_S)
            raise

    with ungrouped(), trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with trio.open_nursery() as nursery:
            await nursery.start(hypercorn.trio.serve, cast(Any, app), config)
            nursery.start_soon(run_or_fail)
            await anext(signals)
            nursery.cancel_scope.cancel()
