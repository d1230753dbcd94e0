"""Sharing the card with other processes: waiting for one that is leaving, and noticing one that comes."""

import contextlib
import logging
import time
from collections.abc import Iterator

import attrs

from strata.errors import SetupError
from strata.kernels.devices import cuda as driver
from strata.kernels.sizes import GIB, MIB
from strata.settings.fields import Settings

log = logging.getLogger(__name__)
_WAIT_S, _POLL_S = 5.0, 0.1  # the driver takes a moment to free what an ended process had
_WATCH_S = 5.0
_USUAL_SHARE = 0.25  # of the VRAM, that a desktop may have
_ESTIMATE_BYTES = 64 * MIB  # by which the plan may be off


def _first_device(deadline: float) -> driver.Device:
    while True:
        try:
            return driver.Device()
        except driver.CardInUseError as error:
            if time.monotonic() >= deadline:
                raise SetupError(f"The GPU is in use ({error}). Close what has it, or pass --device cpu.") from None
        time.sleep(_POLL_S)


def _await_memory(device: driver.Device, settings: Settings, deadline: float) -> None:
    free, total = device.memory_bytes()
    enough = min((1 - _USUAL_SHARE) * total, (settings.vram or total) * GIB + settings.vram_reserve_mib * MIB)
    if free < enough and time.monotonic() < deadline:
        log.info("%.1f GiB of VRAM are in use; waiting up to %g s for them", (total - free) / GIB, _WAIT_S)
    while free < enough and time.monotonic() < deadline:
        time.sleep(_POLL_S)
        free = device.memory_bytes()[0]
    device.card = attrs.evolve(device.card, free_bytes=free)


@contextlib.contextmanager
def open_device(settings: Settings, waits: bool) -> Iterator[tuple[driver.Device | None, str]]:
    """The GPU and its name, or None and the reason."""
    deadline = time.monotonic() + _WAIT_S * waits
    try:
        device, why = (None, "--device cpu") if settings.device == "cpu" else (_first_device(deadline), "")
    except driver.CudaError as error:
        if settings.device == "cuda":
            raise SetupError(f"--device is cuda, but there is no usable GPU: {error}. Pass --device cpu.") from None
        device, why = None, f"no usable GPU: {error}"
    if device is None:
        yield None, f"the CPU ({why})"
    else:
        with contextlib.closing(device):
            _await_memory(device, settings, deadline)
            yield device, device.card.name


class ReserveWatch:
    def __init__(self, device: driver.Device, settings: Settings) -> None:
        self._device, self._reserve_mib, self._is_low = device, settings.vram_reserve_mib, False
        self._due_at = 0.0

    def check(self) -> str | None:
        """A warning, each time that the free VRAM has fallen under the reserve."""
        if time.monotonic() < self._due_at:
            return None
        self._due_at = time.monotonic() + _WATCH_S
        try:
            free = self._device.memory_bytes()[0]
        except driver.CudaError:  # the verifier reports it
            return None
        was_low, self._is_low = self._is_low, free + _ESTIMATE_BYTES < self._reserve_mib * MIB
        if was_low or not self._is_low:
            return None
        return (
            f"only {free // MIB} MiB of VRAM are free, of a reserve of {self._reserve_mib}. If another program needs "
            "more, raise --vram-reserve-mib."
        )
