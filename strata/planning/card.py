"""Opens the GPU, and shares it with other processes: waits for one that is leaving, and notices one that comes."""

import contextlib
import logging
import time
from collections.abc import Iterator
from typing import NamedTuple

import attrs

from strata.errors import SetupError
from strata.kernels.devices.base import Card, CardInUseError, Device, DeviceError, DeviceOpener, Vram
from strata.kernels.sizes import GIB, MIB, ceil_div
from strata.kernels.threads import CancellationCheck, never_cancelled
from strata.settings.fields import Settings

log = logging.getLogger(__name__)

START_WAIT_S = 5.0  # The driver takes a moment to free what an ended process had.
_POLL_S = 0.1
_DESKTOPS_SHARE = 0.25  # If more of the VRAM than this is in use, that is probably not just the desktop.
_WATCH_INTERVAL_S = 5.0
_PLAN_ERROR_BYTES = 64 * MIB  # The memory plan may be off by this much.


@attrs.frozen
class Hardware:
    """What a model is to run on, as plain data."""

    card: Card | None
    description: str  # the card's name, or why the CPU runs alone


# Stands in for the card when --vram is planned for on a machine without one.
ANY_GPU = Hardware(
    Card(
        name="a card",
        architecture=89,
        multiprocessors=128,
        threads_per_multiprocessor=1536,
        shared_bytes=99 << 10,
        free_bytes=1 << 50,
    ),
    description="a GPU",
)


class OpenHardware(NamedTuple):
    hardware: Hardware
    device: Device | None


def _open_when_free(open_gpu: DeviceOpener, deadline: float, check_cancelled: CancellationCheck) -> Device:
    while True:
        try:
            return open_gpu()
        except CardInUseError as error:
            if time.monotonic() >= deadline:
                raise SetupError(f"The GPU is in use ({error}). Close what has it, or pass --device cpu.") from None
        check_cancelled()
        time.sleep(_POLL_S)


def _usable_vram(device: Device) -> Vram:
    """Counts as free only what Windows' budget allows, which is negative if this process is over that."""
    vram = device.vram()
    budget = device.budget()
    return vram._replace(free_bytes=min(vram.free_bytes, budget.vram_bytes)) if budget else vram


def _await_vram(device: Device, settings: Settings, deadline: float, check_cancelled: CancellationCheck) -> int:
    """Waits while much of the VRAM is in use, and returns the free bytes."""
    free_bytes, total_bytes = _usable_vram(device)
    enough_bytes = (1 - _DESKTOPS_SHARE) * total_bytes
    if settings.vram:
        enough_bytes = min(enough_bytes, settings.vram * GIB + settings.vram_reserve_mib * MIB)
    if free_bytes < enough_bytes and time.monotonic() < deadline:
        log.info(
            "%.1f GiB of VRAM are in use; waiting up to %g s for them", (total_bytes - free_bytes) / GIB, START_WAIT_S
        )
    while free_bytes < enough_bytes and time.monotonic() < deadline:
        check_cancelled()
        time.sleep(_POLL_S)
        free_bytes = _usable_vram(device).free_bytes
    return free_bytes


@contextlib.contextmanager
def open_hardware(
    settings: Settings, open_gpu: DeviceOpener, wait_s: float = 0, check_cancelled: CancellationCheck = never_cancelled
) -> Iterator[OpenHardware]:
    """Opens the GPU unless the settings ask for the CPU or there is none, and waits up to `wait_s` if it is in use.

    Leaving closes the device.
    """
    deadline = time.monotonic() + wait_s
    device = None
    why_not = "--device cpu"
    if settings.device != "cpu":
        try:
            device = _open_when_free(open_gpu, deadline, check_cancelled)
        except DeviceError as error:
            if settings.device == "cuda":
                raise SetupError(f"--device is cuda, but there is no usable GPU: {error}. Pass --device cpu.") from None
            why_not = f"no usable GPU: {error}"
    if device is None:
        yield OpenHardware(Hardware(None, f"the CPU ({why_not})"), None)
        return
    with contextlib.closing(device):
        card = attrs.evolve(device.card, free_bytes=_await_vram(device, settings, deadline, check_cancelled))
        yield OpenHardware(Hardware(card, card.name), device)


def find_hardware(settings: Settings, open_gpu: DeviceOpener) -> Hardware:
    """Returns what a start would run on now, and keeps nothing open."""
    with open_hardware(settings, open_gpu) as opened:
        return opened.hardware


class ReserveWatch:
    """Notices when another program has taken the VRAM that was left free for it. The router owns it."""

    def __init__(self, device: Device, reserve_mib: int) -> None:
        self._device = device
        self._reserve_mib = reserve_mib
        self._is_low = False
        self._is_spilling = False
        self._due_at = 0.0

    def check(self, now: float) -> str | None:
        """Returns a warning, once each time that the free VRAM has fallen under the reserve, or VRAM has spilt."""
        if now < self._due_at:
            return None
        self._due_at = now + _WATCH_INTERVAL_S
        try:
            free_bytes = _usable_vram(self._device).free_bytes
        except DeviceError:
            return None  # The verifier reports a failed GPU.
        was_low = self._is_low
        was_spilling = self._is_spilling
        self._is_low = free_bytes + _PLAN_ERROR_BYTES < self._reserve_mib * MIB
        self._is_spilling = free_bytes < 0
        if self._is_spilling and not was_spilling:
            return (
                f"Windows now grants {ceil_div(-free_bytes, MIB)} MiB less VRAM than the engine has, and moves the "
                "rest into RAM, which is slow. Close what else uses the card, or raise --vram-reserve-mib."
            )
        if was_low or not self._is_low:
            return None
        return (
            f"only {free_bytes // MIB} MiB of VRAM are free, of a reserve of {self._reserve_mib}. If another program "
            "needs more, raise --vram-reserve-mib."
        )
