"""The command line of the comparison, and its loop over groups of rows and turns. docs/bench.md is the manual.

Hosts differ, and one host drifts from minute to minute, by more than most changes gain. So a change is judged by its
ratio to another version that took turns with it on the same machine.
"""

import argparse
import contextlib
import shlex
import signal
import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import attrs

from strata.benchmarks import desktop
from strata.benchmarks.bench.arguments import make_output_folder, positive_count
from strata.benchmarks.bench.hardware import describe_machine
from strata.benchmarks.bench.method import DRAFT_RUNS, MAX_CONTEXT
from strata.benchmarks.bench.report import format_number
from strata.benchmarks.bench.server import exit_on_sigterm
from strata.benchmarks.compare.results import Comparison
from strata.benchmarks.compare.rows import DEFAULT_DESKTOP_ROWS, DEFAULT_ROWS, Group, RowSpec, group_rows, parse_rows
from strata.benchmarks.compare.turns import Method, start_server, take_turn, turn_order
from strata.benchmarks.compare.versions import Version, parse_version, split_name
from strata.benchmarks.drift import has_drift
from strata.benchmarks.pcie_load import PcieLoad, run_pcie_load
from strata.errors import StrataError
from strata.kernels import system

_LONGEST_TURN_S = 600  # It sets the deadline of the PCIe load. A turn on a GPU takes about a minute.


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m strata.benchmarks.compare",
        description="Measures installed versions of Strata in turns, and gives each one's ratio to the first.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("model", help="with an MTP layer inside or beside it, for the rows of drafts")
    add(
        "versions",
        nargs="+",
        type=parse_version,
        metavar="NAME=COMMAND",
        help="two or more, such as old=/opt/old/bin/python or 'new=PYTHONPATH=/opt/new python'",
    )
    add(
        "--rows",
        type=parse_rows,
        metavar="ROW[,ROW]",
        help=f"each at 24 GiB of VRAM, or at the GiB after its @ (default: {DEFAULT_ROWS}; "
        f"with --desktop: {DEFAULT_DESKTOP_ROWS})",
    )
    add("--desktop", action="store_true", help="cut the machine down to a gaming PC's cores, shared memory and PCIe")
    add(
        "--startup",
        type=split_name,
        action="append",
        default=[],
        metavar="NAME=SCRIPT",
        help="run that version's modules as `python SCRIPT MODULE ...`, in place of its strata.benchmarks.desktop",
    )
    add("--rounds", type=positive_count, default=2, metavar="N", help="turns of each version (default: %(default)s)")
    add("--runs", type=positive_count, default=3, metavar="N", help="of a row in a turn (default: %(default)s)")
    add(
        "--draft-runs",
        type=positive_count,
        default=DRAFT_RUNS,
        metavar="N",
        help="the same for a row of drafts (default: %(default)s)",
    )
    add("--max-context", type=positive_count, default=MAX_CONTEXT, metavar="N", help="default: %(default)s")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="default: %(default)s")
    add("--out", type=Path, metavar="DIR", help="for compare.json and the logs (default: in the cache)")
    return parser


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _parser()
    options = parser.parse_intermixed_args(argv)
    names = [version.name for version in options.versions]
    if len(names) < 2 or len(set(names)) < len(names):
        parser.error("give two or more versions, each with a name of its own")
    for name, _ in options.startup:
        if name not in names:
            parser.error(f"--startup names {name}, which is none of the versions")
    return options


def _configured(version: Version, options: argparse.Namespace) -> Version:
    """Returns the version with the settings and the launcher that the options ask for."""
    variables = {"STRATA_DEVICE": options.device}
    launcher = version.launcher
    if options.desktop:
        variables |= desktop.VARIABLES
        launcher = ("-m", desktop.__name__)
    if script := dict(options.startup).get(version.name):
        launcher = (script,)
    return attrs.evolve(version, variables={**variables, **version.variables}, launcher=launcher)


def _on_cpus(version: Version, cpus: Sequence[int]) -> Version:
    return attrs.evolve(version, python=["taskset", "--cpu-list", ",".join(map(str, cpus)), *version.python])


class _Session:
    """One run of the command. It prints and saves each figure as it comes, so that a run that is cut off loses none."""

    def __init__(self, method: Method, versions: Sequence[Version], rows: Sequence[RowSpec], folder: Path) -> None:
        self._method = method
        self._folder = folder
        self._started_at = time.monotonic()
        self._logs = 0
        self.comparison = Comparison(about={}, versions=[version.name for version in versions], rows=rows)

    def note(self, subject: str, text: str) -> None:
        """Records a fact about what is measured, or how."""
        self.comparison.about[subject] = text
        print(f"{subject}: {text}", flush=True)

    def warm_up(self, version: Version, vram_gib: float | None) -> None:
        """Starts the version's server once, unmeasured, which compiles its kernels and caches the model's files."""
        with start_server(version, self._method, vram_gib, self._next_log(version)) as server:
            self._say(version, f"first start, which does not count: {server.ready_s:.1f} s")

    def measure(self, version: Version, group: Group, load: PcieLoad | None) -> None:
        """Takes one turn. A failure is recorded, and leaves the later turns to go on."""
        try:
            with contextlib.closing(take_turn(version, self._method, group, self._next_log(version))) as figures:
                for figure in figures:
                    if load:
                        load.require_running()
                    self._add(version, figure.row, figure.values)
        except StrataError as error:
            self.comparison.failures.append(f"{version.name}: {error}")
            self._say(version, f"failed: {error}")

    def finish(self) -> None:
        self._save()
        print(f"\n{self.comparison.to_markdown()}\n\ncompare.json and the logs are in {self._folder}", flush=True)

    def _add(self, version: Version, row: RowSpec, values: Sequence[float]) -> None:
        if not values:
            raise StrataError(f"{row.name} gave no figure.")
        self.comparison.add_turn(row, version.name, values)
        self._save()
        each = " ".join(format_number(value) for value in values)
        self._say(version, f"{row.name:<20} {format_number(statistics.median(values)):>7} {row.unit}  ({each})")

    def _save(self) -> None:
        (self._folder / "compare.json").write_text(self.comparison.to_json())

    def _next_log(self, version: Version) -> Path:
        self._logs += 1
        return self._folder / f"{self._logs:02}-{version.name}.log"

    def _say(self, version: Version, text: str) -> None:
        name_width = max(len(name) for name in self.comparison.versions)
        print(f"{time.monotonic() - self._started_at:4.0f} s  {version.name:<{name_width}}  {text}", flush=True)


def _compare(options: argparse.Namespace) -> None:
    versions = [_configured(version, options) for version in options.versions]
    rows = options.rows or parse_rows(DEFAULT_DESKTOP_ROWS if options.desktop else DEFAULT_ROWS)
    if has_drift(Path(options.model).expanduser()):
        rows = [attrs.evolve(row, has_drift=True) for row in rows]
    groups = group_rows(rows)
    method = Method(options.model, options.max_context, runs=options.runs, draft_runs=options.draft_runs)
    session = _Session(method, versions, rows, make_output_folder(options.out, "compare"))

    session.note("Model", options.model)
    session.note("Date", time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime()))
    session.note("Machine", describe_machine())
    for version in versions:
        session.note(f"Version {version.name}", f"{version.locate()}, run as {shlex.join(version.command('MODULE'))}")
    # This comes before the desktop set-up takes cores away, since compiling uses all of them.
    for version in versions:
        session.warm_up(version, groups[0].vram_gib)

    with contextlib.ExitStack() as stack:
        load = None
        if options.desktop:
            cpus = desktop.choose_cpus()
            versions = [_on_cpus(version, cpus) for version in versions]
            session.note("Desktop", f"CPUs {', '.join(map(str, cpus))}")
            # The client and the PCIe load keep off the versions' cores, if there are others.
            allowed = system.allowed_cpus()
            stack.enter_context(system.thread_pinned_to(allowed - set(cpus) or allowed))
        if options.desktop and options.device == "cuda":
            turns = len(groups) * len(versions) * options.rounds
            load = stack.enter_context(run_pcie_load(deadline_s=turns * _LONGEST_TURN_S))
            session.note("PCIe load", load.description)
        stack.callback(session.finish)
        for group in groups:
            for version in turn_order(versions, options.rounds):
                session.measure(version, group, load)

    if session.comparison.failures:
        raise StrataError("\n".join(["These turns failed:", *session.comparison.failures]))


def main(argv: Sequence[str]) -> int:
    """Runs the command, and returns its exit status."""
    options = _parse(argv)
    exit_on_sigterm()
    try:
        _compare(options)
    except StrataError as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0
