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

from strata.benchmarks.bench import plot as bench_plot
from strata.benchmarks.bench import report as bench_report
from strata.benchmarks.bench.arguments import make_output_folder, positive_count
from strata.benchmarks.bench.client import PROTOCOL_ERRORS, Client, ServerError, connect
from strata.benchmarks.bench.hardware import describe_machine
from strata.benchmarks.bench.report import Results, Row
from strata.benchmarks.bench.server import exit_on_sigterm, run_server
from strata.benchmarks.bench.workloads import SIZES, WORKLOADS, Plan, Skipped, by_default
from strata.errors import StrataError


def _workloads(text: str) -> list[str]:
    if unknown := set(text.split(",")) - WORKLOADS.keys():
        raise argparse.ArgumentTypeError(f"{min(unknown)!r} is no workload. Use {', '.join(WORKLOADS)}")
    return list(dict.fromkeys(text.split(",")))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "strata bench",
        description="Measures an OpenAI-compatible server.",
        epilog="With -m, all other options go to `strata serve`.",
        allow_abbrev=False,
    )
    source, add = parser.add_mutually_exclusive_group().add_argument, parser.add_argument
    source("--url", default="http://127.0.0.1:8080", help="of a running server (default: %(default)s)")
    source("-m", "--model", help="start a server for this model, and stop it afterwards")
    source("--results", type=Path, metavar="NEW", help="measure nothing, and report these saved results")
    add("--api-key", metavar="KEY")
    add("--served-model", metavar="NAME", help="which of the server's models (default: its first)")
    add(
        "--context", type=positive_count, metavar="N", help="most tokens of a request (default: what the server states)"
    )
    add("--only", type=_workloads, metavar="NAME[,NAME]", help=f"these workloads, in order: {', '.join(WORKLOADS)}")
    add("--long", action="store_true", help="add the 32K prompts, and lengthen alternating and interference")
    add("--runs", type=positive_count, default=3, metavar="N", help="of each workload (default: %(default)s)")
    add("--clients", type=positive_count, default=4, metavar="N", help="that run at once (default: %(default)s)")
    add(
        "--sizes",
        type=lambda text: {*map(positive_count, text.split(","))},
        metavar="N[,N]",
        help="for the workload sizes",
    )
    add("--compare", type=Path, metavar="OLD", help="an earlier results.json, or its folder")
    add("--out", type=Path, metavar="DIR", help="for results.json, report.md and plot.svg (default: in the cache)")
    return parser


def _about(client: Client, engine_options: list[str]) -> dict[str, str]:
    return {
        "Model": client.model,
        "Date": time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime()),
        "Client": f"strata {importlib.metadata.version('strata-moe')} on {describe_machine()}",
        "Engine options": shlex.join(engine_options) or "none passed",
        "Context": f"{client.context:,} tokens" if client.context else "not stated, so every size is tried",
        "Random prompts": f"sent as {client.style}",
        "Speeds": "from the server's timings" if client.has_timings else "from usage and the client's clock",
    }


class _Report:
    """Prints and saves each row as it comes, so that an interrupted run loses nothing."""

    def __init__(self, about: dict[str, str], old: Results | None, folder: Path) -> None:
        self._results, self._old, self._folder = Results(about), old, folder
        print(*(f"{name}: {text}" for name, text in bench_report.facts(self._results, old).items()), sep="\n")
        print("\n" + bench_report.line(bench_report.headings(old)), flush=True)

    def add(self, row: Row) -> None:
        if row.values:
            self._results.rows[row.name] = row
            print(bench_report.line(bench_report.cells(row, self._old)), flush=True)
            (self._folder / "results.json").write_text(self._results.to_json())

    def leave_out(self, workload: str, reason: str) -> None:
        self._results.left_out[workload] = reason
        print(f"{workload} {reason}", flush=True)

    def close(self) -> None:
        (self._folder / "results.json").write_text(self._results.to_json())
        (self._folder / "report.md").write_text(bench_report.markdown(self._results, self._old))
        (self._folder / "plot.svg").write_text(bench_plot.svg(self._results, self._old))
        print(f"\nresults.json, report.md and plot.svg are in {self._folder}")


def _run_workloads(a: argparse.Namespace, client: Client, report: _Report, progress: Progress) -> None:
    """One that fails does not stop the others."""

    def track(items: Sequence[Any]) -> Iterator[Any]:
        progress.reset(steps, total=len(items))
        for item in items:
            yield item
            progress.advance(steps)

    names, failed = a.only or by_default(a.long) + ["sizes"] * bool(a.sizes), []
    whole, steps = progress.add_task("workloads", total=len(names)), progress.add_task("")
    plan = Plan(client, a.runs, a.clients, a.long, a.sizes or SIZES, track)
    for name in names:
        progress.update(steps, description=name)
        try:
            for row in WORKLOADS[name](plan):
                report.add(row)
        except Skipped as reason:
            report.leave_out(name, f"skipped: {reason}")
        except (ServerError, *PROTOCOL_ERRORS) as error:
            report.leave_out(name, f"failed: {error if isinstance(error, ServerError) else repr(error)}")
            failed.append(name)
        progress.advance(whole)
    if failed:
        raise StrataError(f"These workloads failed: {', '.join(failed)}.")


def _measure(a: argparse.Namespace, engine_options: list[str], old: Results | None, folder: Path) -> None:
    with contextlib.ExitStack() as stack:
        console = Console(stderr=True)
        progress = Progress(
            *("{task.description:14}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()),
            console=console,
            disable=not console.is_terminal,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=sys.stdout.isatty(),
        )
        starting = stack.enter_context(progress).add_task("starting", total=None)
        url, key, ready_s = a.url, a.api_key, []
        if a.model:
            key = key or os.environ.get("STRATA_API_KEY")
            command = [sys.executable, "-m", "strata", "serve", "-m", a.model, *engine_options]
            environment = os.environ | ({"STRATA_API_KEY": key} if key else {})
            exit_on_sigterm()
            server = stack.enter_context(run_server(command, environment, folder / "server.log"))
            url, ready_s = server.url, [server.ready_s]
        ready = Row("ready", "s", ready_s)
        progress.update(starting, description="warming up")
        client = stack.enter_context(connect(url, api_key=key, model=a.served_model, context=a.context))
        progress.remove_task(starting)
        report = stack.enter_context(contextlib.closing(_Report(_about(client, engine_options), old, folder)))
        report.add(ready)
        _run_workloads(a, client, report, progress)


def main(argv: list[str]) -> None:
    parser = _parser()
    a, engine_options = parser.parse_known_args(argv)
    if engine_options and not a.model:
        parser.error(f"{engine_options[0]} is no option of bench, and options of the engine need -m")
    if a.api_key and not re.fullmatch("[!-~]+", a.api_key):
        parser.error("--api-key must be printable ASCII without spaces")
    old, saved = (bench_report.load(path) if path else None for path in (a.compare, a.results))
    folder = make_output_folder(a.out, "bench")
    if not saved:
        return _measure(a, engine_options, old, folder)
    with contextlib.closing(_Report(saved.about, old, folder)) as report:
        for row in saved.rows.values():
            report.add(row)
        for workload, reason in saved.left_out.items():
            report.leave_out(workload, reason)
    return None
