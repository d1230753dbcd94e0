"""`strata calibrate`: asks a running server to tune itself, and prints its progress. The server does all the work."""

import argparse
import json
import os
from collections.abc import Iterable

import httpx

from strata.errors import StrataError

_CONNECT_TIMEOUT_S = 5


def main(arguments: argparse.Namespace, _hooks: object) -> None:
    calibrate(arguments.url, arguments.api_key or os.getenv("STRATA_API_KEY"), arguments.rounds)


def calibrate(url: str, api_key: str | None, rounds: str) -> None:
    """Blocks until the server at `url` has finished. Raises StrataError if it refuses, fails or is not there."""
    try:
        with httpx.stream(
            "POST",
            url.rstrip("/").removesuffix("/v1") + "/calibrate",
            params={"rounds": rounds},
            headers={b"x-api-key": api_key.encode()} if api_key else {},
            timeout=httpx.Timeout(None, connect=_CONNECT_TIMEOUT_S),
            trust_env=False,  # the server is local, and a proxy would get its key
        ) as response:
            _print_progress(url, response.iter_lines())
    except httpx.LocalProtocolError:  # its message would quote the key
        raise StrataError("The API key cannot be sent in a header. Check --api-key.") from None
    except (httpx.HTTPError, httpx.InvalidURL, LookupError, TypeError, ValueError) as error:
        raise StrataError(f"{url} did not answer as `strata serve` would ({error}). Is it running there?") from None


def _print_progress(url: str, lines: Iterable[str]) -> None:
    """Reads the server's reply, in which each line is a JSON object: a text to show, the end, or an error."""
    for line in lines:
        message = json.loads(line)
        if "done" in message:
            return
        if "say" not in message:
            raise StrataError(message["error"]["message"])
        print(message["say"], flush=True)
    raise StrataError(f"{url} ended the calibration early. See its log.")
