"""Who may use the server: its key, and the checks that keep other sites' pages away from a local port."""

import ipaddress
import secrets
from collections.abc import Iterable

import attrs
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException

from strata.errors import SetupError

_ANY = "*"
_QUOTED_LENGTH = 100  # of a refused header, in the error


def _host_name(host: str) -> str:
    """Returns the name or address in a Host header, in lower case and without its port."""
    host = host.strip().lower()
    if host.startswith("["):  # an IPv6 address
        return host[1:].partition("]")[0]
    return host.partition(":")[0].removesuffix(".")


def _host_names(hosts: Iterable[str]) -> frozenset[str]:
    return frozenset(map(_host_name, hosts))


def _origins(origins: Iterable[str]) -> frozenset[str]:
    return frozenset(origin.lower().rstrip("/") for origin in origins)


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _needs_no_key(path: str) -> bool:
    """Returns whether anybody may ask for this path: a probe of health has no key, and the page asks for it later."""
    return path in ("/", "/health") or path.startswith("/page/")


def _offered_keys(headers: Headers) -> list[str]:
    """Returns the keys that a request carries, in Anthropic's way or in OpenAI's."""
    keys = [headers.get("x-api-key", "")]
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        keys.append(credentials.strip())
    return keys


@attrs.frozen
class Access:
    """The rules by which an app admits requests. Its checks raise the HTTPException that refuses one."""

    api_key: str | None = attrs.field(default=None, repr=False)
    hosts: frozenset[str] = attrs.field(default=(), converter=_host_names)  # beside localhost and addresses
    origins: frozenset[str] = attrs.field(default=(), converter=_origins)  # beside the server's own

    def __attrs_post_init__(self) -> None:
        if self.api_key is not None and (not self.api_key or self.api_key != self.api_key.strip()):
            raise SetupError("The API key is empty, or has whitespace at an end. Give another, or none.")

    def check_site(self, headers: Headers) -> None:
        """Refuses what a page of another site may have sent through the user's browser.

        Such a page either calls from its own origin, or rebinds its own host name to this machine. It can never go by
        localhost or by an address.
        """
        host = headers.get("host", "localhost").lower()
        name = _host_name(host)
        if not (name == "localhost" or _is_address(name) or self.hosts & {name, _ANY}):
            message = f"The host {name[:_QUOTED_LENGTH]!r} is not allowed. Start the server with --allow-host."
            raise HTTPException(403, message)

        origin = headers.get("origin")
        if origin is None:
            return
        _, _, origin_host = origin.lower().partition("://")
        if not (origin_host == host or self.origins & {origin, _ANY}):
            message = f"The origin {origin[:_QUOTED_LENGTH]!r} is not allowed. Start the server with --allow-origin."
            raise HTTPException(403, message)

    def check_key(self, headers: Headers, path: str) -> None:
        """Refuses a request that needs the key and does not carry it."""
        if self.api_key is None or _needs_no_key(path):
            return
        # Starlette decodes headers as Latin-1, so this compares the bytes that were sent.
        expected = self.api_key.encode()
        if not any(secrets.compare_digest(key.encode("latin-1"), expected) for key in _offered_keys(headers)):
            message = "The API key is missing or wrong. Send it as a Bearer token or in x-api-key."
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
