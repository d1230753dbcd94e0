"""`strata run`, `strata check` and `strata calibrate`."""

import json
import sys
from typing import Any

import httpx
import trio
from rich.console import Console

from strata.api.embedded.engine import Engine
from strata.api.embedded.portal import Portal
from strata.api.embedded.start import start_engine
from strata.errors import RequestError, StrataError
from strata.events import Finish, Reasoning, Text
from strata.files import hub
from strata.kernels.sizes import GIB
from strata.planning import memory as memory_plan
from strata.planning.blueprint import draw_up
from strata.planning.calibration import calibrated
from strata.planning.summary import describe_choices
from strata.settings.configuration import Configuration, describe

_ASIDE = Console(stderr=True, style="dim", highlight=False)


async def _say(engine: Engine, messages: list[dict[str, str]], options: dict[str, Any]) -> dict[str, str]:
    """Returns the assistant's turn. Only its answer goes to standard output."""
    answer = reasoning = ""
    async with engine.stream(messages, **options) as events:
        async for event in events:
            if isinstance(event, Reasoning):
                _ASIDE.out(event.text, end="")
                reasoning += event.text
            elif isinstance(event, Text) and event.text:
                if reasoning and not answer:
                    _ASIDE.out("\n")
                print(event.text, end="", flush=True)
                answer += event.text
            elif isinstance(event, Finish):
                print(flush=True)
                speed = f", {1000 * (event.reply_tokens - 1) / event.reply_ms:.1f} tok/s" if event.reply_ms else ""
                print(
                    f"[{event.reply_tokens} tokens{speed}{', cut off' * (event.reason == 'length')}]", file=sys.stderr
                )
    return {"role": "assistant", "content": answer, "reasoning_content": reasoning}


async def run(configuration: Configuration, prompt: str | None, options: dict[str, Any]) -> None:
    """One reply, or without a prompt a chat that takes a turn from each line of standard input."""
    async with start_engine(configuration, None, Portal(), warm=False) as engine:
        if prompt is not None:
            await _say(engine, [{"role": "user", "content": prompt}], options)
            return
        messages: list[dict[str, str]] = []
        while True:
            print("> " * sys.stdin.isatty(), end="", flush=True)
            line = await trio.to_thread.run_sync(sys.stdin.readline, abandon_on_cancel=True)
            if not line:
                return
            if line.strip():
                turn = {"role": "user", "content": line.strip()}
                try:
                    messages += [turn, await _say(engine, [*messages, turn], options)]
                except RequestError as error:
                    print(f"strata: {error}", file=sys.stderr)


def _print_rows(rows: list[tuple[str, str, int]]) -> None:
    for place in dict.fromkeys(where for where, _, _ in rows):
        own = [(what, size) for where, what, size in rows if where == place]
        print(f"\n{place:<50}{sum(size for _, size in own) / GIB:8.2f} GiB")
        for what, size in own:
            print(f"  {what:<48}{size / GIB:8.2f}")


def check(configuration: Configuration) -> None:
    with draw_up(hub.locate(configuration.service.model), configuration.settings) as blueprint:
        blueprint, configuration = calibrated(blueprint, configuration)
        print(*describe_choices(blueprint), sep="\n")
        print("\nSettings", *(describe(name, given) for name, given in configuration.values.items()), sep="\n  ")
        _print_rows(memory_plan.describe(blueprint.program, blueprint.plan, blueprint.ram_bytes))
        if blueprint.budget_preview:
            print(f"\nOn a GPU, --vram {blueprint.settings.vram:g} would be used like this:")
            _print_rows(blueprint.budget_preview)
        print("\nIt will load.")


def calibrate(url: str, key: str | None, rounds: str) -> None:
    """The server does the work (calibrator.py)."""
    try:
        with httpx.stream(
            "POST",
            url.rstrip("/").removesuffix("/v1") + "/calibrate",
            params={"rounds": rounds},
            headers={b"x-api-key": key.encode()} if key else {},
            timeout=httpx.Timeout(None, connect=5),
            trust_env=False,
        ) as response:
            for line in map(json.loads, response.iter_lines()):
                if "say" in line:
                    print(line["say"], flush=True)
                elif "done" in line:
                    return
                else:
                    raise StrataError(line["error"]["message"])
        raise StrataError(f"{url} ended the calibration early. See its log.")
    except httpx.LocalProtocolError:  # its message would quote the key
        raise StrataError("The API key cannot be sent in a header. Check --api-key.") from None
    except (httpx.HTTPError, httpx.InvalidURL, LookupError, TypeError, ValueError) as error:
        raise StrataError(f"{url} did not answer as `strata serve` would ({error}). Is it running there?") from None
