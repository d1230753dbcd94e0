"""A second process that keeps copying from locked RAM to the GPU, so that an engine gets only a part of PCIe.

Beside it, a PCIe 5 slot leaves an engine about 20 GB/s, which is what a desktop's PCIe 4 gives. The process ends when
its standard input does, so it cannot outlive its parent, and at a deadline in case the parent hangs.
"""

import argparse
import contextlib
import select
import subprocess
import sys
import time
from collections.abc import Iterator

import attrs

from strata.benchmarks.bench.server import last_line, stop
from strata.errors import StrataError
from strata.kernels.devices.base import Device, DeviceError
from strata.kernels.devices.cuda import CudaDevice
from strata.kernels.sizes import MIB

COPY_BYTES = 4 * MIB
_QUEUED_COPIES = 16  # Over a millisecond of copying, so that the gap while Python queues more is negligible.
_PROBE_S = 0.25  # How long the copies are timed for, before anything competes with them.
_STARTED = "4 MiB copies"  # The first line of a process that is copying starts with this.


@attrs.frozen
class PcieLoad:
    """The copying process, as its parent sees it."""

    _process: subprocess.Popen[bytes]
    description: str

    def require_running(self) -> None:
        """Raises StrataError if the copying has stopped, since a figure would then be too good."""
        if self._process.poll() is not None:
            raise StrataError("The load on PCIe has stopped, so the figure does not count.")


@contextlib.contextmanager
def run_pcie_load(deadline_s: float) -> Iterator[PcieLoad]:
    """Yields once the copying has begun. Leaving stops it."""
    command = [sys.executable, "-P", "-m", __name__, str(deadline_s)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        assert process.stdout
        try:
            output = ""
            while not last_line(output).startswith(_STARTED):
                line = process.stdout.readline()
                if not line:
                    raise StrataError(f"The load on PCIe did not start: {last_line(output)}")
                output += line.decode(errors="replace")
            yield PcieLoad(process, description=last_line(output))
        finally:
            stop(process)


def keep_copying(device: Device, deadline_s: float, parent_fd: int) -> None:
    """Copies to the device without pause, until the deadline or until `parent_fd` is at its end."""
    size_bytes = _QUEUED_COPIES * COPY_BYTES
    source, _ = device.allocate_shared(size_bytes)
    target = device.allocate(size_bytes)
    copies = [(target + offset, source + offset, COPY_BYTES) for offset in range(0, size_bytes, COPY_BYTES)]

    def copy_for(seconds: float) -> float:
        """Returns the bytes copied per second."""
        started_at = time.monotonic()
        copied_bytes = 0
        while time.monotonic() - started_at < seconds and not _is_readable(parent_fd):
            device.queue_copies(copies)
            device.finish_copies()
            copied_bytes += size_bytes
        return copied_bytes / (time.monotonic() - started_at)

    print(f"{_STARTED}, at {copy_for(_PROBE_S) / 1e9:.1f} GB/s while alone", flush=True)
    copy_for(deadline_s)


def _is_readable(fd: int) -> bool:
    readable, _, _ = select.select([fd], [], [], 0)
    return bool(readable)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seconds", type=float, help="the deadline")
    deadline_s = parser.parse_args().seconds
    try:
        with contextlib.closing(CudaDevice()) as device:
            keep_copying(device, deadline_s, parent_fd=sys.stdin.fileno())
    except DeviceError as error:
        sys.exit(f"the GPU cannot be used: {error}")


if __name__ == "__main__":
    main()
