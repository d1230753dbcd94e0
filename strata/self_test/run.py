"""Runs the self-test, and remembers that a model has passed it on this card, driver and version."""

import contextlib
import hashlib
import importlib.metadata
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import attrs

from strata.errors import SetupError
from strata.experts.profile import learned_path
from strata.kernels.devices.base import Device, DeviceError, Kernel
from strata.kernels.devices.nvrtc import sources_digest
from strata.kernels.devices.pool import Pool
from strata.kernels.system.whole_file import write_whole
from strata.kernels.threads import CancellationCheck
from strata.machine.folders import cache_folder
from strata.planning.blueprint import Blueprint
from strata.runtime.loading import Loaded, ModelMemory
from strata.self_test.decode import DecodeCheck
from strata.self_test.doorbell import check_doorbell_and_fetches
from strata.self_test.mismatch import MismatchError
from strata.self_test.prefill import PrefillCheck
from strata.self_test.reference import Reference
from strata.self_test.rig import Rig

log = logging.getLogger(__name__)

_TRIES = 2
_KEY_DIGITS = 16


@attrs.frozen
class Passed:
    """What a self-test has shown."""

    decode_errors: dict[Kernel, float]
    prefill_errors: dict[Kernel, float]
    fetches: int
    seconds: float

    def __str__(self) -> str:
        kernels = len(self.decode_errors) + len(self.prefill_errors)
        tried = f"the doorbell and {self.fetches} fetches work" if self.fetches else "the doorbell works"
        return f"passed in {self.seconds:.1f} s: {kernels} kernels agree with the CPU, and {tried}"


def self_test(blueprint: Blueprint, loaded: Loaded, pool: Pool, check_cancelled: CancellationCheck) -> Passed:
    """Raises MismatchError if the card is wrong. It must come before any expert is cached or any sequence begins.

    A near tie can make a sound kernel differ from the CPU. So a mismatch counts only if other tokens give one too.
    """
    mismatches: list[MismatchError] = []
    for seed in range(_TRIES):
        try:
            return _try_once(Rig(blueprint, loaded, pool, seed, check_cancelled))
        except MismatchError as mismatch:
            mismatches.append(mismatch)
        except DeviceError:
            if not mismatches:  # Otherwise a kernel has failed, and every call repeats its error.
                raise
    raise mismatches[0]


def _try_once(rig: Rig) -> Passed:
    began_at = time.perf_counter()
    prefill_errors = {}
    with contextlib.closing(Reference(rig)) as reference:
        decode = DecodeCheck(rig, reference)
        decode.run()
        if rig.blueprint.prefill:
            prefill = PrefillCheck(rig, reference)
            prefill.run()
            prefill_errors = prefill.errors
    fetches = check_doorbell_and_fetches(rig)
    rig.restore_constants()
    return Passed(decode.errors, prefill_errors, fetches, time.perf_counter() - began_at)


def record_path(blueprint: Blueprint, device: Device) -> Path:
    """Returns the file whose existence says that these kernels have passed on this card, driver and version."""
    kernels = sorted(kernel.source() for kernel in {launch.kernel for launch in blueprint.launches})
    version = importlib.metadata.version("strata-moe")
    conditions = repr((device.card.name, device.driver_version(), version, sources_digest(), kernels))
    key = hashlib.sha256(conditions.encode()).hexdigest()[:_KEY_DIGITS]
    return cache_folder() / "self-tests" / f"{learned_path(blueprint.files).stem}-{key}"


def remember(path: Path, passed: Passed) -> None:
    try:
        write_whole(path, f"{passed}\n".encode())
    except OSError as error:
        log.warning("the self-test's result cannot be kept in %s, so the next start repeats it: %s", path.parent, error)


def load_and_prove(
    memory: ModelMemory, blueprint: Blueprint, device: Device | None, pool: Pool, check_cancelled: CancellationCheck
) -> Loaded:
    """Loads a model, and runs the self-test if that is due. Raises what `load` does, and SetupError on a mismatch."""
    wanted = blueprint.settings.self_test
    if device is None or wanted is False:
        return memory.load(pool, check_cancelled)
    with ThreadPoolExecutor(1) as background:  # Asking for the driver's version is to delay no start.
        finding_path = background.submit(record_path, blueprint, device)
        loaded = memory.load(pool, check_cancelled)
    path = finding_path.result()
    if not wanted and path.exists():
        return loaded
    try:
        passed = self_test(blueprint, loaded, pool, check_cancelled)
    except MismatchError as error:
        loaded.weights.check_unchanged()
        raise SetupError(
            f"{device.card.name} failed the self-test: {error}. Its answers would be wrong. Update the driver, undo "
            "any overclocking, or pass --device cpu. For a bug report, give the same flags to strata check --self-test."
        ) from None
    log.info("self-test %s", passed)
    remember(path, passed)
    return loaded
