"""The `strata` command."""

import argparse
import importlib
import importlib.metadata
import logging
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import trio

from strata.api.cli import catalog, terminal
from strata.api.http import server
from strata.api.http.access import Access
from strata.errors import SetupError, StrataError
from strata.planning.calibration import DEFAULT_ROUNDS
from strata.settings import upstream
from strata.settings.configuration import Configuration, spelled
from strata.settings.fields import FIELDS, LISTS, flag, items
from strata.settings.sources import ALONE, FLAGS, read_flags, unknown_flag

_OF_SERVER = "host", "port", "api_key", "model_name", *LISTS
_OF_RUN = "max_tokens", "temperature", "seed"


class _Noted(argparse.Action):
    """Keeps a flag as it was spelled, for setting_sources.py."""

    def __call__(self, _: object, namespace: argparse.Namespace, text: Any, spelling: str | None = None) -> None:
        namespace.flags = [*namespace.flags, (spelling, text)]


def _add_settings(parser: argparse.ArgumentParser, left_out: Iterable[str] = ()) -> argparse.ArgumentParser:
    parser.add_argument("--config", metavar="FILE", help="a JSON file of settings, such as the C++ Strata's run config")
    parser.set_defaults(flags=[])
    for name in (name for name in FIELDS if name not in left_out):
        field, spellings = FIELDS[name], ["-m"] * (name == "model") + [flag(name)]
        more = "; repeat it, or use commas" if name in LISTS else ""
        more += "" if field.default is None else f" (default: {spelled(name, field.default)})"
        alone: dict[str, Any] = {"nargs": "?", "const": ALONE[flag(name)]} if flag(name) in ALONE else {}
        parser.add_argument(*spellings, action=_Noted, **alone, help=field.metadata["help"] + more)
    for theirs in FLAGS.keys() & {*upstream.RENAMED, *upstream.UNUSED}:
        parser.add_argument(
            theirs, action=_Noted, nargs=0 if theirs in upstream.SWITCHES else None, help=argparse.SUPPRESS
        )
    return parser


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "strata", description="Runs mixture-of-experts models that are far larger than the GPU."
    )
    parser.add_argument("--version", action="version", version=f"strata {importlib.metadata.version('strata-moe')}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, help: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=help, description=help, allow_abbrev=False)

    run = _add_settings(command("run", "one reply, or a chat in the terminal"), _OF_SERVER)
    run.add_argument("prompt", nargs="?")
    run.add_argument("--max-tokens", type=int, help="of each reply")
    run.add_argument("--temperature", type=float, help="default: the model's")
    run.add_argument("--seed", type=int)
    serve = _add_settings(command("serve", "a server for OpenAI's and Anthropic's APIs"))
    serve.add_argument("--check-model", action="store_true", help=argparse.SUPPRESS)  # Straydog's `check`
    _add_settings(command("check", "whether the model will load, and where each byte goes"))
    _add_settings(command("models", "the published Flash-Next files, and how each fits this machine"), _OF_SERVER)
    calibrate = command("calibrate", "tune a running server")
    calibrate.add_argument("--url", default="http://127.0.0.1:8080", help="default: %(default)s")
    calibrate.add_argument("--api-key", help="default: STRATA_API_KEY")
    calibrate.add_argument("--rounds", default=DEFAULT_ROUNDS, help="more find smaller gains (default: %(default)s)")
    command("bench", "measure a server")  # it reads its own options
    return parser


def _parse(argv: list[str]) -> argparse.Namespace:
    """argparse's own message would quote every word that is left over, and one may be a key."""
    arguments, rest = _parser().parse_known_args(argv)
    if rest and rest[0].startswith("-"):
        raise unknown_flag(
            rest[0], arguments.command, map(flag, vars(arguments).keys() - {"flags", "command", "prompt"})
        )
    if rest:
        raise SetupError(f"There is a value without a flag. See strata {arguments.command} --help.")
    return arguments


def _configure(arguments: argparse.Namespace) -> Configuration:
    path = None if arguments.config is None else Path(os.path.expanduser(arguments.config)).absolute()  # noqa: PTH111
    configuration = Configuration.load(read_flags(arguments.flags), path)
    service = configuration.service
    for variable, value in {"CUDA_VISIBLE_DEVICES": service.gpu, "STRATA_CACHE": service.cache}.items():
        if value is not None:
            os.environ[variable] = value
    return configuration


def _dispatch(arguments: argparse.Namespace) -> None:
    if arguments.command == "calibrate":
        return terminal.calibrate(arguments.url, arguments.api_key or os.getenv("STRATA_API_KEY"), arguments.rounds)
    configuration = _configure(arguments)
    if arguments.command == "models":
        return catalog.show(configuration.settings)
    if arguments.command == "run":
        options = {name: getattr(arguments, name) for name in _OF_RUN}
        return trio.run(terminal.run, configuration, arguments.prompt, options)
    service = configuration.service
    access = Access(service.api_key, [service.host, *items(service.allow_host)], items(service.allow_origin))
    if arguments.command == "check" or arguments.check_model:
        return terminal.check(configuration)
    return trio.run(server.serve, configuration, access)


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    logging.basicConfig(format=f"strata {''.join(argv[:1])}: %(message)s")
    logging.getLogger("strata").setLevel(logging.INFO)
    try:
        if argv[:1] == ["bench"]:
            importlib.import_module("strata.benchmarks.bench.main").main(argv[1:])
        else:
            _dispatch(_parse(argv))
    except StrataError as error:
        print(f"strata: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `strata check | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0
