"""Lists NVIDIA's cards under the numbers that nvidia-smi gives them.

CUDA's own ordinals put the fastest card first, and count only those that CUDA_VISIBLE_DEVICES shows. nvidia-smi takes
its numbers from the management library, NVML, which counts all cards by their place on the PCI bus.
"""

import functools
import os
from collections.abc import Sequence

import attrs

from strata.kernels.devices.base import ListedCard
from strata.kernels.devices.cuda import CudaDevice, visible_cards


def list_cuda_cards() -> list[ListedCard]:
    """Is a CardLister."""
    cards = visible_cards()
    numbers = _numbers_of([card.bus_id for card in cards])
    return [
        ListedCard(
            card=attrs.evolve(visible.card, number=numbers[ordinal]),
            uuid=visible.uuid,
            open=functools.partial(CudaDevice, ordinal),
            is_supported=visible.is_supported,
        )
        for ordinal, visible in enumerate(cards)
    ]


def _numbers_of(bus_ids: Sequence[str]) -> list[int]:
    by_bus = [sorted(bus_ids).index(bus_id) for bus_id in bus_ids]
    if len(bus_ids) == 1 and "CUDA_VISIBLE_DEVICES" not in os.environ:
        return by_bus
    from cuda.bindings import nvml  # This takes 40 ms, which a machine with one card is spared.

    try:
        nvml.init_v2()
        try:
            return [nvml.device_get_index(nvml.device_get_handle_by_pci_bus_id_v2(bus_id)) for bus_id in bus_ids]
        finally:
            nvml.shutdown()
    except (nvml.NvmlError, RuntimeError):  # A container may have the driver without its management library.
        return by_bus
