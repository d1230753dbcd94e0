"""Who may use the server: its key, and the checks that keep other sites' pages away from a local port."""

import ipaddress
import secrets
from collections.abc import Iterable

import attrs
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException

from strata.errors import SetupError


def _host_name(host: str) -> str:
    """Without its port."""
    host = host.strip().lower()
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0].removesuffix(".")


def _host_names(hosts: Iterable[str]) -> frozenset[str]:
    return frozenset(map(_host_name, hosts))


def _origins(origins: Iterable[str]) -> frozenset[str]:
    return frozenset(origin.lower().rstrip("/") for origin in origins)


def _is_address(name: str) -> bool:
    try:
        return bool(ipaddress.ip_address(name))
    except ValueError:
        return False


@attrs.frozen
class Access:
    api_key: str | None = attrs.field(default=None, repr=False)
    hosts: frozenset[str] = attrs.field(default=(), converter=_host_names)
    origins: frozenset[str] = attrs.field(default=(), converter=_origins)

    def __attrs_post_init__(self) -> None:
        if self.api_key is not None and (not self.api_key or self.api_key != self.api_key.strip()):
            raise SetupError("The API key is empty, or has whitespace at an end. Give another, or none.")

    def check_site(self, headers: Headers) -> None:
        """A page can rebind its own name to this machine, but never localhost or an address."""
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
        name = _host_name(host)
        if not (name == "localhost" or self.hosts & {name, "*"} or _is_address(name)):
            raise HTTPException(403, f"The host {name[:100]!r} is not allowed. Start the server with --allow-host.")
        if origin is not None and origin.lower().partition("://")[2] != host and not self.origins & {origin, "*"}:
            raise HTTPException(
                403, f"The origin {origin[:100]!r} is not allowed. Start the server with --allow-origin."
            )

    def check_key(self, headers: Headers, path: str) -> None:
        if self.api_key is None or path in ("/", "/health") or path.startswith("/page/"):
            return
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        given = (bearer.strip() * (scheme.lower() == "bearer"), headers.get("x-api-key", ""))
        if not any(secrets.compare_digest(key.encode("latin-1"), self.api_key.encode()) for key in given):
            message = "The API key is missing or wrong. Send it as a Bearer token or in x-api-key."
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
