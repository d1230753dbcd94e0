"""The cards that tests stand in for, and the choice between the CPU, the emulator and a real GPU.

A test names its device as "cpu", "emulator", "gpu" or "hip", or gives a function that opens one. An AMD card's target
names the emulator as that card.
"""

import functools
import os
from pathlib import Path

import attrs
import pytest

from strata.api.embedded.start import Hooks
from strata.kernels.devices.base import Card, DeviceError, ListedCard, Vendor
from strata.kernels.devices.cuda import CudaDevice
from strata.planning.blueprint import make_blueprint
from strata.planning.card import Gpus, find_hardware
from strata.settings.fields import Settings
from support.emulator import AMD_CARDS, CARD, EmulatedDevice, build
from support.emulator.machine import Machine

AS_CARD = "TESTS_AS_CARD"  # the variable that carries pytest's --as-card


def card(name, architecture, multiprocessors, threads_each, shared_kib):
    return Card(
        name=name,
        architecture=architecture,
        multiprocessors=multiprocessors,
        threads_per_multiprocessor=threads_each,
        shared_bytes=shared_kib << 10,
        free_bytes=0,
        has_dependent_launch=architecture >= 90,
    )


CARDS = {
    75: card("RTX 2080 Ti", 75, multiprocessors=68, threads_each=1024, shared_kib=64),
    86: card("RTX 3090", 86, multiprocessors=82, threads_each=1536, shared_kib=99),
    89: card("RTX 4090", 89, multiprocessors=128, threads_each=1536, shared_kib=99),
    90: card("H100", 90, multiprocessors=132, threads_each=2048, shared_kib=227),
    120: card("RTX 5090", 120, multiprocessors=170, threads_each=1536, shared_kib=99),
}
RADEONS = {
    "gfx1100": attrs.evolve(CARDS[75], name="RX 7900 XTX", vendor=Vendor.AMD, architecture=1100, multiprocessors=96),
    "gfx1201": attrs.evolve(CARDS[75], name="R9700", vendor=Vendor.AMD, architecture=1201, multiprocessors=64),
}


@functools.cache
def has_gpu():
    try:
        CudaDevice().close()
    except DeviceError:
        return False
    return True


def open_real_gpu():
    """With --as-card, the GPU runs that card's PTX, within that card's limits."""
    if AS_CARD not in os.environ:
        return CudaDevice()
    device = CudaDevice(compiles_to_ptx=True)
    device.card = attrs.evolve(CARDS[int(os.environ[AS_CARD])], free_bytes=device.card.free_bytes)
    return device


def available(device):
    """Returns the device, or skips the test if this machine lacks it."""
    if device == "emulator" or device in AMD_CARDS:
        build.skip_on_windows()
    if device == "gpu" and not has_gpu():
        pytest.skip("no GPU")
    return device


def opener_of(device):
    if callable(device):
        return device
    if device in AMD_CARDS:
        return functools.partial(EmulatedDevice, card=AMD_CARDS[device])
    return EmulatedDevice if device == "emulator" else open_real_gpu


def gpus_of(device):
    """Returns the ways to a device's cards. Unless it is a Machine, it has one card, which is number 0."""
    if device == "hip":
        return Hooks().gpus
    opener = opener_of(device)
    if isinstance(device, Machine):
        return Gpus(opener, device.list_cards)
    if device == "emulator":
        return Gpus(opener, Machine([CARD]).list_cards)
    return Gpus(opener, lambda: [ListedCard(CARD, uuid="0" * 32, open=opener)])


def setting_for(device):
    """Returns the value of --device."""
    return device if device in ("cpu", "hip") else "cuda"


def plan(model, device="cpu", **settings):
    """Returns the blueprint of a start."""
    settings = Settings(device=setting_for(device), **settings)
    return make_blueprint(Path(model), settings, find_hardware(settings, gpus_of(device)))
