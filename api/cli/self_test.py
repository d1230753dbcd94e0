"""`strata check --self-test`: loads the model, tests the card, and prints a report that is fit for a bug report.

The report is meant to be published, so it has no path, no file's name and no key.
"""

import contextlib
import importlib.metadata
import platform
from collections.abc import Sequence

import attrs

from strata.errors import SetupError
from strata.kernels import system
from strata.kernels.devices.base import Device, DeviceError
from strata.kernels.devices.pool import Pool, instruction_sets
from strata.kernels.sizes import GIB, KIB
from strata.kernels.steps import Kind
from strata.kernels.threads import never_cancelled
from strata.planning.blueprint import Blueprint, make_blueprint
from strata.planning.card import START_WAIT_S, Gpus, open_hardware
from strata.planning.memory import bytes_of
from strata.planning.model_files import gather
from strata.runtime.cache_memory import FrameMemory
from strata.runtime.loading import ModelMemory
from strata.self_test import speeds
from strata.self_test.mismatch import MismatchError
from strata.self_test.rig import Rig
from strata.self_test.run import Passed, record_path, remember, self_test
from strata.settings.configuration import Configuration


def report_self_test(configuration: Configuration, gpus: Gpus) -> None:
    """Prints each line as soon as it is known. Raises SetupError if the model does not load, or the card fails."""
    path = gather(configuration.service.model, configuration.settings)
    # No conversation is stored, so no RAM need be locked for any.
    settings = attrs.evolve(configuration.settings, prompt_cache=0)
    with open_hardware(settings, gpus, START_WAIT_S) as (hardware, devices):
        _print("Strata", f"{importlib.metadata.version('strata-moe')}, on Python {platform.python_version()}")
        _print("System", platform.platform())
        _print("CPU", f"{system.cpu_name() or platform.machine()}, with {instruction_sets()[0]}")
        if not devices:
            _print("Self-test", f"not run, since the model would run on {hardware.description}")
            return
        for card, device in zip(hardware.cards, devices, strict=True):
            _print_card(device, card.label if len(devices) > 1 else card.name)
        blueprint = make_blueprint(path, settings, hardware)
        _print_model(blueprint)
        try:
            _load_and_test(blueprint, devices)
        except (DeviceError, OSError) as error:
            cause = error.strerror if isinstance(error, OSError) else error  # An OSError's own text may name a file.
            _print("Self-test", f"FAILED: {cause}")
            raise SetupError("The self-test could not be completed.") from None


def _print(subject: str, text: str) -> None:
    print(f"{subject:<11}{text}", flush=True)


def _print_card(device: Device, name: str) -> None:
    card = device.card
    free_bytes, total_bytes = device.vram()
    _print(
        "Card",
        f"{name}, {card.target}, {card.multiprocessors} multiprocessors with {card.shared_bytes // KIB} "
        f"KiB each, {free_bytes / GIB:.1f} of {total_bytes / GIB:.1f} GiB free",
    )
    _print("Driver", f"{device.driver_version()}, {'with' if card.has_watchdog else 'without'} a watchdog")
    if budget := device.budget():
        _print("Budgets", f"{budget.vram_bytes / GIB:.1f} GiB of VRAM, {budget.lockable_bytes / GIB:.1f} GiB to lock")


def _print_model(blueprint: Blueprint) -> None:
    program = blueprint.program
    formats = sorted({tensor.format.name for tensor in program.tensors.values()})
    _print(
        "Model",
        f"{blueprint.files.value('general.architecture', str)}, {program.shape.layers} layers of "
        f"{program.shape.experts} experts, in {' '.join(formats)}",
    )
    _print(
        "Plan",
        f"context {program.limits.context:,}, {program.limits.kv} KV, {blueprint.plan.expert_cache.slots:,} expert "
        f"slots, {'a' if program.draft_chain else 'no'} draft layer, {blueprint.ram_bytes / GIB:.1f} GiB of RAM",
    )
    for remark in blueprint.reasons.cards:
        _print("Cards", remark)


def _load_and_test(blueprint: Blueprint, devices: Sequence[Device]) -> None:
    program = blueprint.program
    with (
        contextlib.closing(FrameMemory(program, blueprint.plan.prefix_cache.frames)) as frames,
        contextlib.closing(ModelMemory(blueprint, devices, frames)) as memory,
        contextlib.closing(Pool(instruction_sets()[0], blueprint.pool.cpus, pinned=blueprint.pool.pinned)) as pool,
    ):
        loaded = memory.load(pool, never_cancelled)
        rigs = [Rig(blueprint, stage, loaded, pool, 0, never_cancelled) for stage in blueprint.stages]
        expert_gib = bytes_of(program, Kind.EXPERTS) / GIB
        _print("Locked", f"{loaded.weights.is_locked.mean():.0%} of the experts' {expert_gib:.1f} GiB")
        for rig in rigs:
            _print("PCIe", f"{speeds.pcie_bytes_per_s(rig) / 1e9:.1f} GB/s{rig.stage.on_card}")
        pool_speed = speeds.pool_bytes_per_s(rigs[0])
        _print("CPU pool", f"{pool_speed / 1e9:.1f} GB/s, with {len(blueprint.pool.cpus)} threads")
        results: list[Passed] = []
        try:
            for stage, passed in zip(
                blueprint.stages, self_test(blueprint, loaded, pool, never_cancelled), strict=True
            ):
                _print("Self-test", f"{passed}{stage.on_card}")
                results.append(passed)
        except MismatchError as error:
            stage = blueprint.stages[len(results)]
            _print("Self-test", f"FAILED{stage.on_card}: {error}")
            record_path(blueprint, devices).unlink(missing_ok=True)  # The next start is to fail too.
            raise SetupError(f"{stage.card_name} failed the self-test.") from None
        remember(record_path(blueprint, devices), results)
