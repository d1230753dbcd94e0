"""Decides whether a failed request to the hub is tried again, and waits until then.

huggingface_hub's own backoff cannot resume in the middle of a body, and its waits cannot be cancelled.
"""

import logging
import math
import re
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import Any, TypeVar

import httpx
import huggingface_hub.utils
from huggingface_hub.errors import HfHubHTTPError

log = logging.getLogger(__name__)
T = TypeVar("T")

# The library whose errors huggingface_hub raises. Version 2 uses a fork of httpx, and exports the fork under this name.
http: Any = getattr(huggingface_hub.utils, "httpx", httpx)

_UNREACHABLE = (http.ConnectError, http.ConnectTimeout, http.ProxyError)
_BROKEN_OFF = (http.NetworkError, http.TimeoutException, http.RemoteProtocolError)
_PASSING_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS, *range(500, 600))

_FIRST_WAIT_S = 1
_LONGEST_WAIT_S = 30
_LONGEST_ASKED_WAIT_S = 600  # twice the five minutes over which the hub counts requests
POLL_S = 0.125  # between two looks for a cancellation during a wait

# The hub's RateLimit header gives the seconds until the limit is lifted, as in `"resolvers";r=0;t=55`.
_RATE_LIMIT_RESET = re.compile(r"\br=0\s*;\s*t=(\d+)")


class Retries:
    """The tries that are left for one request, with waits that double. The thread that makes the request owns it.

    `action` names the request in the log. `check_cancelled` is called during each wait, and ends it by raising.
    """

    def __init__(
        self, action: str, limit: int, check_cancelled: Callable[[], None], *, waits_for_network: bool = True
    ) -> None:
        self._action = action
        self._limit = limit
        self._check_cancelled = check_cancelled
        self._waits_for_network = waits_for_network
        self._used = 0

    def call(self, request: Callable[[], T]) -> T:
        """Repeats `request` until it returns. Raises its last error if that is lasting, or if no try is left."""
        while True:
            try:
                return request()
            except http.HTTPError as error:
                self.wait_or_raise(error)

    def reset(self) -> None:
        """Starts the count anew, because the request has made progress."""
        self._used = 0

    def wait_or_raise(self, error: Exception) -> None:
        """Returns when it is time for the next try. Raises `error` if there is to be none."""
        if self._used == self._limit or not self._may_pass(error):
            raise error
        doubled_s = min(_FIRST_WAIT_S * 2**self._used, _LONGEST_WAIT_S)
        wait_s = max(doubled_s, min(_asked_wait_s(error), _LONGEST_ASKED_WAIT_S))
        self._used += 1
        log.warning("%s failed (%s); trying again in %d s", self._action, first_line(error), wait_s)
        for _ in range(math.ceil(wait_s / POLL_S)):
            self._check_cancelled()
            time.sleep(POLL_S)

    def _may_pass(self, error: Exception) -> bool:
        if isinstance(error, HfHubHTTPError):
            return error.response.status_code in _PASSING_STATUSES
        if isinstance(error, _UNREACHABLE):
            return self._waits_for_network
        return isinstance(error, _BROKEN_OFF)


def first_line(error: BaseException) -> str:
    """Returns an error's cause in one line without a full stop. The hub's errors go on with pages of advice."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def _asked_wait_s(error: Exception) -> int:
    """Returns for how long the server has asked to be left alone, or 0 if it has not said."""
    if not isinstance(error, HfHubHTTPError):
        return 0
    headers = error.response.headers
    reset = _RATE_LIMIT_RESET.search(headers.get("RateLimit", ""))
    if reset:
        return int(reset[1])
    retry_after = headers.get("Retry-After", "")
    return int(retry_after) if retry_after.isdecimal() else 0
