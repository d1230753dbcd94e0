"""Runs `strata serve` as a child process for as long as a benchmark measures it."""

import contextlib
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import attrs

from strata.errors import StrataError

# The address must be followed by white space, or a line that is half written could give half a port.
_READY_LINE = re.compile(r"ready in .* at (http://[\d.:]+)\s")
_POLL_S = 0.02  # The time to ready is only as exact as this.
_EXIT_S = 10  # A healthy server unlocks tens of gigabytes of RAM well within this.


@attrs.frozen
class RunningServer:
    """A server that answers requests, and the seconds from the start of its process until it did."""

    url: str
    ready_s: float


def exit_on_sigterm() -> None:
    """Makes SIGTERM unwind the stack, as Ctrl-C does, so that no child process is left behind."""
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))


def last_line(text: str) -> str:
    """Returns the last line of a program's output, which is where it says why it failed."""
    return text.strip().rpartition("\n")[2]


def stop(process: subprocess.Popen[bytes]) -> None:
    """Asks a process to end, and kills it if it has not ended soon after."""
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_EXIT_S)
    process.kill()


def _wait_until_ready(process: subprocess.Popen[bytes], log: Path) -> str:
    """Returns the URL that the server logs once its model is loaded."""
    while True:
        has_ended = process.poll() is not None
        output = log.read_text("utf-8", errors="replace")
        if has_ended:
            raise StrataError(f"The server did not start. {log} ends: {last_line(output)}")
        if ready := _READY_LINE.search(output):
            return ready[1]
        time.sleep(_POLL_S)


@contextlib.contextmanager
def run_server(command: Sequence[str], environment: Mapping[str, str], log: Path) -> Iterator[RunningServer]:
    """Runs a `strata serve` command on a free loopback port, with its output in `log`. Leaving stops the server."""
    command = [*command, "--host", "127.0.0.1", "--port", "0"]
    started_at = time.perf_counter()
    with log.open("wb") as file, subprocess.Popen(command, stdout=file, stderr=file, env=environment) as process:
        try:
            url = _wait_until_ready(process, log)
            yield RunningServer(url, ready_s=time.perf_counter() - started_at)
        finally:
            stop(process)
