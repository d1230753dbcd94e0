"""Opens the GPUs, and shares them with other processes: waits for one that is leaving, and notices one that comes."""

import contextlib
import logging
import math
import os
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import attrs

from strata.errors import SetupError
from strata.kernels.devices.base import (
    Card,
    CardInUseError,
    CardLister,
    Device,
    DeviceError,
    DeviceOpener,
    ListedCard,
    Vram,
)
from strata.kernels.sizes import GIB, MIB, ceil_div
from strata.kernels.threads import CancellationCheck, never_cancelled
from strata.settings.fields import Settings

log = logging.getLogger(__name__)

START_WAIT_S = 5.0  # The driver takes a moment to free what an ended process had.
_HIDING_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_POLL_S = 0.1
_DESKTOPS_SHARE = 0.25  # If more of the VRAM than this is in use, that is probably not just the desktop.
_WATCH_INTERVAL_S = 5.0
_PLAN_ERROR_BYTES = 64 * MIB  # The memory plan may be off by this much.


@attrs.frozen
class Hardware:
    """What a model is to run on, as plain data."""

    cards: tuple[Card, ...]  # one for each stage, or none if the CPU runs alone
    description: str  # the cards' names, or why the CPU runs alone
    unused: tuple[Card, ...] = ()  # the machine's other cards, if the user has chosen none


# Stands in for a card when --vram is planned for on a machine without it.
ANY_CARD = Card(
    name="a card",
    architecture=89,
    multiprocessors=128,
    threads_per_multiprocessor=1536,
    shared_bytes=99 << 10,
    free_bytes=1 << 50,
)


def _check_caps(settings: Settings, cards: int) -> None:
    caps = len(settings.vram_caps_gib)
    if caps > 1 and caps != cards:
        raise SetupError(f"--vram is {settings.spelled_vram}, so --gpu must name {caps} cards. One cap applies to all.")


def imagined_hardware(settings: Settings) -> Hardware:
    """Returns as many cards as --gpu names or --vram has caps, each with more VRAM than any cap."""
    count = max(len(settings.gpus), len(settings.vram_caps_gib))
    _check_caps(settings, count)
    cards = tuple(attrs.evolve(ANY_CARD, number=number) for number in range(count))
    return Hardware(cards, "a GPU" if count == 1 else f"{count} GPUs")


class Gpus(NamedTuple):
    """The ways to a machine's cards. The first two lead to NVIDIA's, unless this is itself the value of `amd`."""

    open_default: DeviceOpener
    list_cards: CardLister = tuple
    amd: "Gpus | None" = None

    def for_device(self, device: str) -> list["Gpus"]:
        """Returns the ways to each vendor's cards that this value of --device allows, in order of preference."""
        amd = [self.amd] if self.amd else []
        return {"auto": [self, *amd], "cuda": [self], "hip": amd, "cpu": []}[device]


class OpenHardware(NamedTuple):
    hardware: Hardware
    devices: tuple[Device, ...]  # one for each card


def _named_card(name: str, listed: Sequence[ListedCard]) -> ListedCard:
    """Finds a card by its number, or by the start of its UUID. Raises SetupError unless there is exactly one."""
    if name.isdecimal():
        found = [one for one in listed if one.card.number == int(name)]
    else:
        _prefix, *digits = name.lower().split("-")
        found = [one for one in listed if one.uuid.startswith("".join(digits))]
    if len(found) == 1:
        return found[0]
    cards = ", ".join(one.card.label for one in sorted(listed, key=lambda one: one.card.number))
    hiding = [variable for variable in _HIDING_VARIABLES if variable in os.environ]
    hint = f" {hiding[0]} may hide others." if hiding else ""
    raise SetupError(
        f"--gpu names {name}, which is not one of the cards: {cards or 'there are none'}.{hint} "
        "Cards of two vendors cannot share a model, and --device chooses the vendor."
    )


def _chosen_cards(settings: Settings, gpus: Gpus) -> tuple[list[tuple[int, DeviceOpener]], tuple[Card, ...]]:
    """Returns the number and the opener of each stage's card, and the cards that only the default leaves unused."""
    if settings.gpu == "":
        raise DeviceError("--gpu is empty")
    if settings.gpus:
        listed = gpus.list_cards()
        named = [_named_card(name, listed) for name in settings.gpus]
        if len({one.card.vendor for one in named}) > 1:
            raise SetupError(f"--gpu {settings.gpu} names cards of two vendors, which cannot share a model.")
        return [(one.card.number, one.open) for one in named], ()
    try:
        listed = gpus.list_cards()
    except DeviceError:  # Opening the default card gives the reason, if that fails too.
        listed = []
    if not listed:
        return [(0, gpus.open_default)], ()
    default, *others = listed
    unused = tuple(one.card for one in others if one.is_supported and one.card.vendor is default.card.vendor)
    return [(default.card.number, gpus.open_default)], unused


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


def _await_vram(device: Device, wanted_bytes: float, deadline: float, check_cancelled: CancellationCheck) -> int:
    """Waits while much of the VRAM is in use, and returns the free bytes."""
    free_bytes, total_bytes = _usable_vram(device)
    enough_bytes = min((1 - _DESKTOPS_SHARE) * total_bytes, wanted_bytes)
    if free_bytes < enough_bytes and time.monotonic() < deadline:
        log.info(
            "%.1f GiB of VRAM are in use; waiting up to %g s for them", (total_bytes - free_bytes) / GIB, START_WAIT_S
        )
    while free_bytes < enough_bytes and time.monotonic() < deadline:
        check_cancelled()
        time.sleep(_POLL_S)
        free_bytes = _usable_vram(device).free_bytes
    return free_bytes


def _card_of_stage(
    stage: int,
    numbers: Sequence[int],
    device: Device,
    settings: Settings,
    deadline: float,
    check_cancelled: CancellationCheck,
) -> Card:
    """Returns a stage's card with the VRAM that is free for it. Stages on one card divide that as their caps say."""
    caps_gib = {other: settings.vram_cap_gib(other) for other, number in enumerate(numbers) if number == numbers[stage]}
    wanted_bytes = sum((cap or math.inf) * GIB + settings.vram_reserve_mib * MIB for cap in caps_gib.values())
    free_bytes = _await_vram(device, wanted_bytes, deadline, check_cancelled)
    share = (caps_gib[stage] or 1) / sum(cap or 1 for cap in caps_gib.values())
    return attrs.evolve(device.card, number=numbers[stage], free_bytes=int(share * free_bytes))


def _open_cards(
    owned: contextlib.ExitStack, settings: Settings, gpus: Gpus, deadline: float, check_cancelled: CancellationCheck
) -> OpenHardware:
    """Opens one vendor's cards, which `owned` then closes. Raises DeviceError if that vendor has none to use."""
    chosen, unused = _chosen_cards(settings, gpus)
    numbers = [number for number, _ in chosen]
    devices = []
    for number, open_gpu in chosen:
        try:
            device = _open_when_free(open_gpu, deadline, check_cancelled)
        except DeviceError as error:
            if len(chosen) > 1:
                raise SetupError(f"GPU {number} cannot be used: {error}. Leave it out of --gpu.") from None
            raise
        devices.append(owned.enter_context(contextlib.closing(device)))
    _check_caps(settings, len(devices))
    cards = tuple(
        _card_of_stage(stage, numbers, device, settings, deadline, check_cancelled)
        for stage, device in enumerate(devices)
    )
    description = cards[0].name if len(cards) == 1 else " and ".join(card.label for card in cards)
    return OpenHardware(Hardware(cards, description, unused), tuple(devices))


@contextlib.contextmanager
def open_hardware(
    settings: Settings, gpus: Gpus, wait_s: float = 0, check_cancelled: CancellationCheck = never_cancelled
) -> Iterator[OpenHardware]:
    """Opens the GPUs unless the settings ask for the CPU or there is none, and waits up to `wait_s` if one is in use.

    Leaving closes the devices, the first one last.
    """
    deadline = time.monotonic() + wait_s
    reasons = []
    for vendors_gpus in gpus.for_device(settings.device):
        with contextlib.ExitStack() as owned:
            try:
                opened = _open_cards(owned, settings, vendors_gpus, deadline, check_cancelled)
            except DeviceError as error:
                reasons.append(str(error))
                continue
            yield opened
            return

    why_not = f"no usable GPU: {'; '.join(dict.fromkeys(reasons))}"
    if settings.device == "cpu":
        why_not = "--device cpu"
    elif settings.device != "auto":
        raise SetupError(f"--device is {settings.device}, but there is {why_not}. Pass --device cpu.")
    yield OpenHardware(Hardware((), f"the CPU ({why_not})"), ())


def find_hardware(settings: Settings, gpus: Gpus) -> Hardware:
    """Returns what a start would run on now, and keeps nothing open."""
    with open_hardware(settings, gpus) as opened:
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
