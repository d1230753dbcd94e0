"""`strata bench`: measures a server through HTTP. docs/bench.md is its manual."""

import argparse
import contextlib
import importlib.metadata
import os
import re
import shlex
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from strata.benchmarks.bench import plot, report
from strata.benchmarks.bench.arguments import make_output_folder, positive_count
from strata.benchmarks.bench.client import PROTOCOL_ERRORS, Client, Json, ServerError, connect
from strata.benchmarks.bench.hardware import describe_machine
from strata.benchmarks.bench.results import Results, Row, load_results
from strata.benchmarks.bench.server import RunningServer, exit_on_sigterm, run_server
from strata.benchmarks.bench.workloads import SIZES, WORKLOADS, Plan, Skipped, default_workloads
from strata.errors import StrataError
from strata.settings.fields import spelled

_KEY_VARIABLE = "STRATA_API_KEY"
_NOT_STATED = "not stated"
# These have no part in the speed, and reports get published.
_UNRECORDED_SETTINGS = ("host", "port", "api_key", "allow_host", "allow_origin", "log", "cache")


def _workload_names(text: str) -> list[str]:
    """Reads the value of --only. A name that is given twice runs once."""
    names = list(dict.fromkeys(text.split(",")))
    unknown = [name for name in names if name not in WORKLOADS]
    if unknown:
        raise argparse.ArgumentTypeError(f"{min(unknown)!r} is no workload. Use {', '.join(WORKLOADS)}")
    return names


def _prompt_sizes(text: str) -> set[int]:
    """Reads the value of --sizes."""
    return {positive_count(size) for size in text.split(",")}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "strata bench",
        description="Measures an OpenAI-compatible server.",
        epilog="With -m, all other options go to `strata serve`.",
        allow_abbrev=False,
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--url", default="http://127.0.0.1:8080", help="of a running server (default: %(default)s)")
    source.add_argument("-m", "--model", help="start a server for this model, and stop it afterwards")
    source.add_argument("--results", type=Path, metavar="NEW", help="measure nothing, and report these saved results")
    parser.add_argument("--api-key", metavar="KEY")
    parser.add_argument("--served-model", metavar="NAME", help="which of the server's models (default: its first)")
    parser.add_argument(
        "--context", type=positive_count, metavar="N", help="most tokens of a request (default: what the server states)"
    )
    parser.add_argument(
        "--only", type=_workload_names, metavar="NAME[,NAME]", help=f"these workloads, in order: {', '.join(WORKLOADS)}"
    )
    parser.add_argument(
        "--long", action="store_true", help="add the 32K prompts, and lengthen alternating and interference"
    )
    parser.add_argument(
        "--runs", type=positive_count, default=3, metavar="N", help="of each workload (default: %(default)s)"
    )
    parser.add_argument(
        "--clients", type=positive_count, default=4, metavar="N", help="that run at once (default: %(default)s)"
    )
    parser.add_argument("--sizes", type=_prompt_sizes, metavar="N[,N]", help="for the workload sizes")
    parser.add_argument("--compare", type=Path, metavar="OLD", help="an earlier results.json, or its folder")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="for results.json, report.md and plot.svg (default: in the cache)"
    )
    return parser


def _server_settings(properties: Json) -> str:
    """Returns the settings of a Strata server that are not at their defaults, but for those about its address."""
    try:
        settings = [
            f"{name} = {spelled(name, given['value'])}"
            for name, given in properties["settings"].items()
            if given["source"] != "default" and name not in _UNRECORDED_SETTINGS
        ]
    except PROTOCOL_ERRORS:
        return _NOT_STATED
    return ", ".join(settings) or "the defaults"


def _describe_setup(client: Client, engine_options: list[str]) -> dict[str, str]:
    properties = client.properties()
    return {
        "Model": client.model,
        "Server": str(properties.get("build_info", _NOT_STATED)),
        "Server's device": str(properties.get("device", _NOT_STATED)),
        "Server's settings": _server_settings(properties),
        "Date": time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime()),
        "Client": f"strata {importlib.metadata.version('strata-moe')} on {describe_machine()}",
        "Engine options": shlex.join(engine_options) or "none passed",
        "Context": f"{client.context:,} tokens" if client.context else "not stated, so every size is tried",
        "Random prompts": f"sent as {client.style.value}",
        "Speeds": "from the server's timings" if client.has_timings else "from usage and the client's clock",
    }


class _Report:
    """Owns a run's results. It prints and saves each row as it comes, so that an interrupted run loses nothing."""

    def __init__(self, about: dict[str, str], old: Results | None, folder: Path) -> None:
        self._results = Results(about)
        self._old = old
        self._folder = folder
        print("\n".join(f"{name}: {text}" for name, text in report.facts(self._results, old).items()))
        print("\n" + report.heading_line(old), flush=True)

    def add(self, row: Row) -> None:
        """Adds a row, unless it has no values because the server does not report what it needs."""
        if not row.values:
            return
        self._results.rows[row.name] = row
        print(report.row_line(row, self._old), flush=True)
        self._results.save(self._folder)

    def leave_out(self, workload: str, reason: str) -> None:
        self._results.left_out[workload] = reason
        print(f"{workload} {reason}", flush=True)

    def close(self) -> None:
        """Writes the three files."""
        self._results.save(self._folder)
        (self._folder / "report.md").write_text(report.markdown(self._results, self._old), "utf-8")
        (self._folder / "plot.svg").write_text(plot.svg(self._results, self._old), "utf-8")
        print(f"\nresults.json, report.md and plot.svg are in {self._folder}")


def _make_progress() -> Progress:
    """Returns progress bars for stderr, which show only on a terminal and vanish at the end."""
    console = Console(stderr=True)
    return Progress(
        "{task.description:14}",
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=console,
        disable=not console.is_terminal,
        transient=True,
        refresh_per_second=2,
        redirect_stdout=sys.stdout.isatty(),
    )


def _run_workloads(options: argparse.Namespace, client: Client, output: _Report, progress: Progress) -> None:
    """Runs the chosen workloads. One that fails does not stop the others, and is raised as an error at the end."""
    names = options.only or default_workloads(long=options.long, with_sizes=bool(options.sizes))
    overall_bar = progress.add_task("workloads", total=len(names))
    workload_bar = progress.add_task("")

    def track(items: Sequence[Any]) -> Iterator[Any]:
        progress.reset(workload_bar, total=len(items))
        for item in items:
            yield item
            progress.advance(workload_bar)

    sizes = options.sizes or SIZES
    plan = Plan(client, runs=options.runs, clients=options.clients, long=options.long, sizes=sizes, track=track)
    failed = []
    for name in names:
        progress.update(workload_bar, description=name)
        try:
            for row in WORKLOADS[name](plan):
                output.add(row)
        except Skipped as reason:
            output.leave_out(name, f"skipped: {reason}")
        except ServerError as error:
            output.leave_out(name, f"failed: {error}")
            failed.append(name)
        except PROTOCOL_ERRORS as error:
            output.leave_out(name, f"failed: {error!r}")
            failed.append(name)
        progress.advance(overall_bar)
    if failed:
        raise StrataError(f"These workloads failed: {', '.join(failed)}.")


def _own_server(
    model: str, engine_options: list[str], api_key: str | None, folder: Path
) -> contextlib.AbstractContextManager[RunningServer]:
    """Runs `strata serve` for the length of a `with` block."""
    command = [sys.executable, "-m", "strata", "serve", "-m", model, *engine_options]
    environment = dict(os.environ)
    if api_key:
        environment[_KEY_VARIABLE] = api_key  # On the command line, other users could read it.
    return run_server(command, environment, folder / "server.log")


def _measure(options: argparse.Namespace, engine_options: list[str], old: Results | None, folder: Path) -> None:
    with contextlib.ExitStack() as stack:
        progress = stack.enter_context(_make_progress())
        start_bar = progress.add_task("starting", total=None)
        url = options.url
        api_key = options.api_key
        server = None
        if options.model:
            api_key = api_key or os.environ.get(_KEY_VARIABLE)
            exit_on_sigterm()
            server = stack.enter_context(_own_server(options.model, engine_options, api_key, folder))
            url = server.url

        progress.update(start_bar, description="warming up")
        client = stack.enter_context(connect(url, api_key=api_key, model=options.served_model, context=options.context))
        progress.remove_task(start_bar)

        output = _Report(_describe_setup(client, engine_options), old, folder)
        stack.callback(output.close)
        if server:
            output.add(Row("ready", "s", [server.ready_s]))
        _run_workloads(options, client, output, progress)


def _report_saved(saved: Results, old: Results | None, folder: Path) -> None:
    with contextlib.closing(_Report(saved.about, old, folder)) as output:
        for row in saved.rows.values():
            output.add(row)
        for workload, reason in saved.left_out.items():
            output.leave_out(workload, reason)


def main(argv: list[str]) -> None:
    """Runs the command with the arguments that follow `strata bench`. Raises StrataError if anything fails."""
    parser = _parser()
    options, engine_options = parser.parse_known_args(argv)
    if engine_options and not options.model:
        parser.error(f"{engine_options[0]} is no option of bench, and options of the engine need -m")
    if options.api_key and not re.fullmatch("[!-~]+", options.api_key):
        parser.error("--api-key must be printable ASCII without spaces")
    old = load_results(options.compare) if options.compare else None
    saved = load_results(options.results) if options.results else None
    folder = make_output_folder(options.out, "bench")
    if saved:
        _report_saved(saved, old, folder)
    else:
        _measure(options, engine_options, old, folder)
