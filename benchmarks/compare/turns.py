"""One turn of a comparison: a process of one version starts, gives the figures of a group of rows, and ends."""

import re
import subprocess
from collections.abc import Generator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import attrs

from strata.benchmarks.bench.client import PROTOCOL_ERRORS, connect
from strata.benchmarks.bench.server import RunningServer, last_line, run_server, stop
from strata.benchmarks.bench.workloads import WORKLOADS, Plan, Skipped
from strata.benchmarks.compare.rows import READY, SERVER_WORKLOADS, Group, RowSpec
from strata.benchmarks.compare.versions import Version
from strata.errors import StrataError

_CLIENTS = 4  # The row `together` fills the server's default number of slots.
# No drafts and no expert profile, as in docs/performance.md. Random tokens must not reach the user's saved profile.
_SERVER_OPTIONS = ("--spec", "0", "--expert-profile", "off", "--expert-profile-save", "off")
_DRAFTS_LINE = re.compile(rb"simulated acceptance (?P<percent>\d+)%: (?P<speed>[\d.]+) tok/s")


@attrs.frozen
class Method:
    """What is the same in every turn."""

    model: str
    max_context: int
    runs: int  # The requests for each row of a server.
    draft_runs: int  # The replies for each row of drafts.

    def engine_options(self, vram_gib: float | None) -> list[str]:
        """Returns the options that `strata serve` and the benchmark of drafts both take."""
        options = ["--max-context", str(self.max_context)]
        if vram_gib is not None:
            options += ["--vram", str(vram_gib)]
        return options


@attrs.frozen
class Figure:
    """What one turn measured for one row."""

    row: RowSpec
    values: Sequence[float]


def turn_order(versions: Sequence[Version], rounds: int) -> list[Version]:
    """Returns A B B A A B ..., so that a machine that slowly gets faster or slower favours no version."""
    order: list[Version] = []
    for round_index in range(rounds):
        order += versions if round_index % 2 == 0 else reversed(versions)
    return order


def start_server(
    version: Version, method: Method, vram_gib: float | None, log: Path
) -> AbstractContextManager[RunningServer]:
    """Runs the version's server for the length of a `with` block."""
    command = version.command("strata", "serve", "-m", method.model, *method.engine_options(vram_gib), *_SERVER_OPTIONS)
    return run_server(command, version.environment(), log)


def take_turn(version: Version, method: Method, group: Group, log: Path) -> Generator[Figure, None, None]:
    """Yields each figure as it is measured. Raises StrataError at the first that cannot be.

    The version's process ends when the iterator does, or when it is closed.
    """
    if group.is_drafts:
        return _measure_drafts(version, method, group, log)
    return _measure_server(version, method, group, log)


def _measure_server(version: Version, method: Method, group: Group, log: Path) -> Generator[Figure, None, None]:
    rows = {row.measure: row for row in group.rows}
    with start_server(version, method, group.vram_gib, log) as server:
        if READY in rows:
            yield Figure(rows[READY], [server.ready_s])
        workloads = [name for name in SERVER_WORKLOADS if name in rows]
        if not workloads:
            return
        with connect(server.url) as client:
            plan = Plan(client, runs=method.runs, clients=_CLIENTS)
            for name in workloads:
                try:
                    headline = next(WORKLOADS[name](plan))
                except Skipped as reason:
                    raise StrataError(f"{name} cannot run: {reason}.") from None
                except PROTOCOL_ERRORS as error:
                    raise StrataError(f"{name} failed with {error!r}. See {log}.") from None
                yield Figure(rows[name], headline.values)


def _measure_drafts(version: Version, method: Method, group: Group, log: Path) -> Generator[Figure, None, None]:
    """Runs the version's own benchmark, since a simulated acceptance needs a drafter inside the engine's process."""
    awaited = {row.acceptance_percent: row for row in group.rows}
    command = version.command(
        "strata.benchmarks.drafts",
        method.model,
        *method.engine_options(group.vram_gib),
        *("--runs", str(method.draft_runs)),
        *("--acceptance", *(str(percent / 100) for percent in awaited)),
    )
    with (
        log.open("wb", buffering=0) as file,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=file, env=version.environment()) as process,
    ):
        assert process.stdout
        try:
            for line in process.stdout:
                file.write(line)
                if found := _DRAFTS_LINE.match(line):
                    yield Figure(awaited.pop(int(found["percent"])), [float(found["speed"])])
            process.wait()
        finally:
            stop(process)
    if awaited or process.returncode != 0:
        raise StrataError(f"The benchmark of drafts failed. {log} ends: {last_line(log.read_text(errors='replace'))}")
