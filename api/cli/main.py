"""The entry point of the `strata` command: it runs a subcommand, and turns the outcome into an exit status."""

import argparse
import importlib
import io
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import trio

from strata.api.cli import catalog
from strata.api.cli.arguments import parse_arguments
from strata.api.cli.calibrate import calibrate
from strata.api.cli.check import check
from strata.api.cli.run import run
from strata.api.embedded.start import NO_HOOKS, Hooks
from strata.api.http import server
from strata.api.http.access import Access
from strata.errors import StrataError
from strata.settings.configuration import Configuration
from strata.settings.fields import items
from strata.settings.sources import read_flags

_EXIT_ERROR = 1
# A shell reports 128 plus the signal's number for a process that a signal has ended.
_EXIT_INTERRUPTED = 130
_EXIT_BROKEN_PIPE = 141


def main(argv: Sequence[str] | None = None, hooks: Hooks = NO_HOOKS) -> int:
    """Runs the command with `argv`, or else with the process's arguments, and returns its exit status."""
    argv = list(sys.argv[1:] if argv is None else argv)
    command = argv[0] if argv else ""
    logging.basicConfig(format=f"strata {command}: %(message)s")
    logging.getLogger("strata").setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale's encoding may lack a character of a reply
    try:
        if command == "bench":
            # The import is by name, because the layering forbids api/ to import benchmarks/.
            importlib.import_module("strata.benchmarks.bench.main").main(argv[1:])
        else:
            _dispatch(parse_arguments(argv), hooks)
    except StrataError as error:
        print(f"strata: {error}", file=sys.stderr)
        return _EXIT_ERROR
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
    except BrokenPipeError:
        # The reader has left, as in `strata check | head`. Python's last flush would fail again, and say so.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _EXIT_BROKEN_PIPE
    return 0


def _dispatch(arguments: argparse.Namespace, hooks: Hooks) -> None:
    if arguments.command == "calibrate":
        calibrate(arguments.url, arguments.api_key or os.getenv("STRATA_API_KEY"), arguments.rounds)
        return

    configuration = _configure(arguments)
    if arguments.command == "models":
        catalog.show(configuration.settings, hooks.open_gpu)
        return
    if arguments.command == "run":
        sampling = {"max_tokens": arguments.max_tokens, "temperature": arguments.temperature, "seed": arguments.seed}
        trio.run(run, configuration, arguments.prompt, sampling, hooks)
        return

    # `check` makes this too, so that it refuses whatever `serve` would.
    service = configuration.service
    access = Access(service.api_key, [service.host, *items(service.allow_host)], items(service.allow_origin))
    if arguments.command == "check" or arguments.check_model:
        check(configuration, hooks.open_gpu)
    else:
        trio.run(server.serve, configuration, access, hooks)


def _configure(arguments: argparse.Namespace) -> Configuration:
    """Loads the settings, and exports the two that the driver and child processes read from the environment."""
    config_path = None
    if arguments.config is not None:
        config_path = Path(os.path.expanduser(arguments.config)).absolute()  # noqa: PTH111 (Path's own can raise)
    configuration = Configuration.load(read_flags(arguments.flags), config_path)

    service = configuration.service
    if service.gpu is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = service.gpu
    if service.cache is not None:
        os.environ["STRATA_CACHE"] = service.cache
    return configuration
