"""Finds the ROCm that the user has installed, and loads its two libraries: HIP's runtime and its compiler, hiprtc."""

import ctypes
import functools
import importlib.util
import os
from collections.abc import Iterator
from pathlib import Path

import attrs

from strata.kernels.devices.base import DeviceError
from strata.kernels.system import rocm_layout

_ROOT_VARIABLES = ("ROCM_PATH", "HIP_PATH")
_PIP_PACKAGE = "_rocm_sdk_core"  # what AMD's `rocm` wheels install


@attrs.frozen
class Rocm:
    """The loaded libraries of one installation. They stay loaded until the process ends."""

    runtime: ctypes.CDLL
    compiler: ctypes.CDLL
    compiler_identity: str  # changes with each release, which hiprtc's own version number does not


def _folders() -> Iterator[Path]:
    """Yields the folders that may hold the libraries, the user's own choices first."""
    roots = [os.environ[name] for name in _ROOT_VARIABLES if os.environ.get(name)]
    if package := importlib.util.find_spec(_PIP_PACKAGE):
        roots.extend(package.submodule_search_locations or ())
    for root in roots:
        yield Path(root, rocm_layout().subfolder)
    yield from rocm_layout().usual_folders


def _newest(folder: Path, pattern: str) -> Path | None:
    """Returns the file with the highest version in its name, if any matches."""
    try:
        return max((path for path in folder.glob(pattern) if path.is_file()), default=None)
    except OSError:
        return None


@functools.cache
def _load(runtime: Path, compiler: Path) -> Rocm:
    companions = [_newest(compiler.parent, pattern) for pattern in rocm_layout().companions]
    try:
        for companion in filter(None, companions):
            ctypes.CDLL(str(companion))
        status = compiler.stat()
        identity = f"{compiler.resolve()} {status.st_size} {status.st_mtime_ns}"
        return Rocm(ctypes.CDLL(str(runtime)), ctypes.CDLL(str(compiler)), identity)
    except OSError as error:
        raise DeviceError(f"ROCm's libraries do not load ({error}): {rocm_layout().advice}") from None


def load_rocm() -> Rocm:
    """Raises DeviceError, which says what to install, if a library is missing."""
    layout = rocm_layout()
    folders = list(_folders())
    runtimes = {folder: path for folder in folders if (path := _newest(folder, layout.runtime))}
    if not runtimes:
        raise DeviceError(f"ROCm is not installed (for a Radeon, {layout.advice})")
    for folder in folders:
        if compiler := _newest(folder, layout.compiler):
            # On Windows the runtime may come with the driver, and only the compiler with the SDK.
            return _load(runtimes.get(folder) or next(iter(runtimes.values())), compiler)
    raise DeviceError(f"HIP is installed without its compiler, hiprtc (for a Radeon, {layout.advice})")
