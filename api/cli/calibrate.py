"""`strata calibrate`: asks a running server to tune itself, and prints its progress. The server does all the work."""

import argparse
import json
import os
from collections.abc import Iterable
from http import HTTPStatus
from urllib.parse import quote

import httpx

from strata.errors import StrataError

_CONNECT_TIMEOUT_S = 5
_QUOTED_CHARACTERS = 200


def main(arguments: argparse.Namespace, _hooks: object) -> None:
    api_key = arguments.api_key or os.getenv("STRATA_API_KEY")
    calibrate(arguments.url, api_key, arguments.rounds, arguments.served_model)


def calibrate(url: str, api_key: str | None, rounds: str, served_model: str | None = None) -> None:
    """Blocks until the server at `url` has finished. Raises StrataError if it refuses, fails or is not there.

    llama-swap does not pass /calibrate on, but has all routes of each of its models under /upstream/MODEL.
    """
    try:
        with httpx.Client(
            base_url=url.rstrip("/").removesuffix("/v1"),
            headers={b"x-api-key": api_key.encode()} if api_key else {},
            timeout=httpx.Timeout(None, connect=_CONNECT_TIMEOUT_S),
            trust_env=False,  # the server is local, and a proxy would get its key
        ) as http:
            if _calibrate_at(http, "/calibrate", rounds):
                return
            model = served_model or _model_of_llama_swap(http)
            if model is None:
                raise StrataError(f"{url} has no route /calibrate. Is it `strata serve` that runs there?")
            print(f"calibrating llama-swap's model {model}", flush=True)
            if not _calibrate_at(http, f"/upstream/{quote(model)}/calibrate", rounds):
                raise StrataError(f"{url} has no model {model} that `strata serve` runs. Check --served-model.")
    except httpx.LocalProtocolError:  # its message would quote the key
        raise StrataError("The API key cannot be sent in a header. Check --api-key.") from None
    except (httpx.HTTPError, httpx.InvalidURL, LookupError, TypeError, ValueError) as error:
        raise StrataError(f"{url} did not answer as `strata serve` would ({error}). Is it running there?") from None


def _calibrate_at(http: httpx.Client, route: str, rounds: str) -> bool:
    """Returns False if there is no such route."""
    with http.stream("POST", route, params={"rounds": rounds}) as response:
        if response.status_code in (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED):
            return False
        _raise_if_refused(response)
        _print_progress(response.iter_lines())
    return True


def _raise_if_refused(response: httpx.Response) -> None:
    if response.is_success:
        return
    response.read()
    try:
        message = response.json()["error"]["message"]
    except (LookupError, TypeError, ValueError):  # A proxy has errors of its own shape.
        message = f"{response.url.path} answered {response.status_code}: {response.text[:_QUOTED_CHARACTERS].strip()}"
    raise StrataError(message)


def _model_of_llama_swap(http: httpx.Client) -> str | None:
    """Returns the one model that is running, or else the only one. Returns None if the server is not llama-swap."""
    running = http.get("/running")
    if running.status_code == HTTPStatus.NOT_FOUND:
        return None
    _raise_if_refused(running)
    names: list[str] = [entry["model"] for entry in running.json()["running"]]
    names = names or [entry["id"] for entry in http.get("/v1/models").json()["data"]]
    if len(names) != 1:
        raise StrataError(f"Name one of llama-swap's models with --served-model: {', '.join(names)}.")
    return names[0]


def _print_progress(lines: Iterable[str]) -> None:
    """Reads the server's reply, in which each line is a JSON object: a text to show, the end, or an error."""
    for line in lines:
        message = json.loads(line)
        if "done" in message:
            return
        if "say" not in message:
            raise StrataError(message["error"]["message"])
        print(message["say"], flush=True)
    raise StrataError("The server ended the calibration early. See its log.")
