"""The entry point of the `strata` command: it runs a subcommand, and turns the outcome into an exit status.

Only the module of the chosen subcommand is imported, and not until the arguments are parsed. All of them together take
over a second to import.
"""

import gc
import importlib
import io
import logging
import os
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING

from strata.errors import StrataError

if TYPE_CHECKING:
    from strata.api.embedded.start import Hooks

# Each of these modules has a function `main(arguments, hooks)`.
_MODULES = {
    "run": "run",
    "serve": "serve",
    "check": "serve",
    "models": "catalog",
    "pull": "pull",
    "list": "stored",
    "rm": "stored",
    "calibrate": "calibrate",
}

_EXIT_ERROR = 1
# A shell reports 128 plus the signal's number for a process that a signal has ended.
_EXIT_INTERRUPTED = 130
_EXIT_BROKEN_PIPE = 141


def main(argv: Sequence[str] | None = None, hooks: "Hooks | None" = None) -> int:
    """Runs the command with `argv`, or else with the process's arguments, and returns its exit status."""
    argv = list(sys.argv[1:] if argv is None else argv)
    command = argv[0] if argv else ""
    logging.basicConfig(format=f"strata {command}: %(message)s")
    logging.getLogger("strata").setLevel(logging.INFO)
    try:
        if command == "--version":
            print(f"strata {_import('importlib.metadata').version('strata-moe')}")
        elif command == "bench":
            _prepare_terminal()
            _import("strata.benchmarks.bench.main").main(argv[1:])
        else:
            arguments = _import("strata.api.cli.arguments").parse_arguments(argv)
            _prepare_terminal()
            _import(f"strata.api.cli.{_MODULES[arguments.command]}").main(arguments, hooks)
    except StrataError as error:
        print(f"strata: {error}", file=sys.stderr)
        return _EXIT_ERROR
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
    except OSError as error:
        from strata.kernels import system

        if not system.is_broken_pipe(error):
            raise
        # The reader has left, as in `strata check | head`. Python's last flush would fail again, and say so.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _EXIT_BROKEN_PIPE
    return 0


def _prepare_terminal() -> None:
    from strata.kernels import system  # here, so that --help and --version do not wait for it

    system.prepare_terminal()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale's encoding may lack a character of a reply


def _import(name: str) -> ModuleType:
    """Imports a module that the command needs. Importing makes no garbage, so the collector need not search it."""
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()
