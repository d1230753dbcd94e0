"""A machine with several emulated cards, which share its page-locked RAM and nothing else."""

import ctypes
import functools

import attrs
import numpy as np

from strata.kernels.devices.base import ListedCard
from support.emulator import CARD, EmulatedDevice


class CardOfMachine(EmulatedDevice):
    """Refuses any launch or copy that points into another device's VRAM, since there is no peer access."""

    def __init__(self, machine, card, **options):
        super().__init__(seed=machine.seed + len(machine.devices), card=card, **options)
        self.is_open = True
        self.vram_ranges = []
        self._machine = machine
        if earlier := machine.open_devices:
            self._locked = earlier[0]._locked
        machine.devices.append(self)

    def close(self):
        if self.is_open and self is self._machine.open_devices[0]:
            assert len(self._machine.open_devices) == 1, "the device that has locked the RAM must be closed last"
        self.is_open = False
        super().close()

    def allocate(self, size_bytes):
        address = super().allocate(size_bytes)
        self.vram_ranges.append(range(address, address + size_bytes))
        return address

    def _check_reach(self, addresses):
        addresses = np.asarray(addresses, np.uint64)
        others = [device for device in self._machine.open_devices if device is not self]
        for vram in (vram for device in others for vram in device.vram_ranges):
            assert not np.any((addresses >= vram.start) & (addresses < vram.stop)), "it points into another card"

    def _check_arguments(self, arguments):
        self._check_reach(np.frombuffer(bytes(arguments), np.uint64, ctypes.sizeof(arguments) // 8))

    def record_graph(self, launches, **options):
        for bound in launches:
            self._check_arguments(bound.arguments)
        return super().record_graph(launches, **options)

    def launch_kernel(self, launch, grid, arguments, clock=None):
        self._check_arguments(arguments)
        super().launch_kernel(launch, grid, arguments, clock)

    def queue_copies(self, copies):
        copies = list(copies)
        self._check_reach([copy[:2] for copy in copies])
        return super().queue_copies(copies)

    def copy_between_kernels(self, copy):
        self._check_reach(copy[:2])
        super().copy_between_kernels(copy)


class Machine:
    """`devices` has every device that was opened, in order. `kinds` may give a card, by its number, another class."""

    def __init__(self, cards=(CARD, CARD), seed=0, kinds=None, **options):
        self.cards = [attrs.evolve(card, number=number) for number, card in enumerate(cards)]
        self.seed = seed
        self.devices = []
        self._kinds = kinds or {}
        self._options = options

    @property
    def open_devices(self):
        return [device for device in self.devices if device.is_open]

    def __call__(self, number=0):
        """Opens a card. So a machine can stand wherever a test gives a function that opens a device."""
        return self._kinds.get(number, CardOfMachine)(self, self.cards[number], **self._options)

    def list_cards(self):
        return [ListedCard(card, f"{card.number:x}" * 32, functools.partial(self, card.number)) for card in self.cards]
