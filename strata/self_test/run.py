"""Runs the self-test, and remembers that a model has passed it on these cards, driver and version."""

import contextlib
import hashlib
import importlib.metadata
import logging
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import attrs

from strata.errors import SetupError
from strata.experts.profile import learned_path
from strata.kernels.devices.base import Device, DeviceError, Kernel
from strata.kernels.devices.compiling import sources_digest
from strata.kernels.devices.pool import Pool
from strata.kernels.system.whole_file import write_whole
from strata.kernels.threads import CancellationCheck
from strata.machine.folders import cache_folder
from strata.planning.blueprint import Blueprint
from strata.runtime.loading import Loaded, ModelMemory
from strata.self_test.decode import DecodeCheck
from strata.self_test.doorbell import check_doorbell_and_fetches, give_up_graphs_if_wrong
from strata.self_test.mismatch import MismatchError
from strata.self_test.prefill import PrefillCheck, StageOutput
from strata.self_test.reference import Reference
from strata.self_test.rig import Rig

log = logging.getLogger(__name__)

_TRIES = 2
_KEY_DIGITS = 16


@attrs.frozen
class Passed:
    """What a self-test has shown of one card."""

    decode_errors: dict[Kernel, float]
    prefill_errors: dict[Kernel, float]
    fetches: int
    seconds: float

    def __str__(self) -> str:
        kernels = len(self.decode_errors) + len(self.prefill_errors)
        tried = f"the doorbell and {self.fetches} fetches work" if self.fetches else "the doorbell works"
        return f"passed in {self.seconds:.1f} s: {kernels} kernels agree with the CPU, and {tried}"


def self_test(blueprint: Blueprint, loaded: Loaded, pool: Pool, check_cancelled: CancellationCheck) -> Iterator[Passed]:
    """Tests one stage after another, and raises MismatchError in place of the result of one that is wrong.

    It must come before any expert is cached or any sequence begins.
    """
    rows = None
    for stage in blueprint.stages:
        rigs = (Rig(blueprint, stage, loaded, pool, seed, check_cancelled) for seed in range(_TRIES))
        passed, rows = _test_stage(rigs, rows)
        yield passed


def _test_stage(rigs: Iterator[Rig], rows: StageOutput | None) -> tuple[Passed, StageOutput | None]:
    """A near tie can make a sound kernel differ from the CPU, so a mismatch counts only if other tokens repeat it."""
    mismatches: list[MismatchError] = []
    for rig in rigs:
        try:
            return _try_once(rig, rows)
        except MismatchError as mismatch:
            mismatches.append(mismatch)
        except DeviceError:
            if not mismatches:  # Otherwise a kernel has failed, and every call repeats its error.
                raise
    raise mismatches[0]


def _try_once(rig: Rig, rows: StageOutput | None) -> tuple[Passed, StageOutput | None]:
    """Takes the rows of the pass that tested the stage before, and returns them as this stage leaves them."""
    began_at = time.perf_counter()
    prefill_errors = {}
    with contextlib.closing(Reference(rig)) as reference:
        decode = DecodeCheck(rig, reference)
        decode.run()
        if rig.stage.prefill:
            prefill = PrefillCheck(rig, reference)
            rows = prefill.run(rows)
            prefill_errors = prefill.errors
    if rig.stage.card.is_experimental and rig.backend.uses_graphs:
        give_up_graphs_if_wrong(rig)
    fetches = check_doorbell_and_fetches(rig)
    rig.restore_constants()
    return Passed(decode.errors, prefill_errors, fetches, time.perf_counter() - began_at), rows


def record_path(blueprint: Blueprint, devices: Sequence[Device]) -> Path:
    """Returns the file whose existence says that these kernels have passed on these cards, driver and version."""
    cards = [
        (stage.card.name, sorted(kernel.source() for kernel in {launch.kernel for launch in stage.launches}))
        for stage in blueprint.stages
    ]
    version = importlib.metadata.version("strata-moe")
    conditions = repr((cards, devices[0].driver_version(), version, sources_digest()))
    key = hashlib.sha256(conditions.encode()).hexdigest()[:_KEY_DIGITS]
    return cache_folder() / "self-tests" / f"{learned_path(blueprint.files).stem}-{key}"


def remember(path: Path, results: Sequence[Passed]) -> None:
    try:
        write_whole(path, "".join(f"{passed}\n" for passed in results).encode())
    except OSError as error:
        log.warning("the self-test's result cannot be kept in %s, so the next start repeats it: %s", path.parent, error)


def load_and_prove(
    memory: ModelMemory, blueprint: Blueprint, devices: Sequence[Device], pool: Pool, check_cancelled: CancellationCheck
) -> Loaded:
    """Loads a model, and runs the self-test if that is due. Raises what `load` does, and SetupError on a mismatch."""
    wanted = any(device.card.is_experimental for device in devices) or blueprint.settings.self_test
    if not devices or wanted is False:
        return memory.load(pool, check_cancelled)
    with ThreadPoolExecutor(1) as background:  # Asking for the driver's version is to delay no start.
        finding_path = background.submit(record_path, blueprint, devices)
        loaded = memory.load(pool, check_cancelled)
    path = finding_path.result()
    if not wanted and path.exists():
        return loaded
    results: list[Passed] = []
    try:
        for stage, passed in zip(blueprint.stages, self_test(blueprint, loaded, pool, check_cancelled), strict=True):
            log.info("self-test%s %s", stage.on_card, passed)
            results.append(passed)
    except MismatchError as error:
        loaded.weights.check_unchanged()
        raise SetupError(
            f"{blueprint.stages[len(results)].card_name} failed the self-test: {error}. Its answers would be wrong. "
            "Update the driver, undo any overclocking, or pass --device cpu. For a bug report, give the same flags to "
            "strata check --self-test."
        ) from None
    remember(path, results)
    return loaded
