"""Where ROCm's libraries lie on Windows."""

import os
from pathlib import Path

from strata.kernels.system.base import RocmLayout


def rocm_layout() -> RocmLayout:
    searched = map(Path, os.environ.get("PATH", "").split(os.pathsep))
    return RocmLayout(
        subfolder="bin",
        usual_folders=tuple(folder for folder in searched if folder.is_absolute()),
        runtime="amdhip64*.dll",
        compiler="hiprtc[0-9]*.dll",
        companions=("amd_comgr*.dll", "hiprtc-builtins*.dll"),
        advice="install AMD's HIP SDK, or set HIP_PATH",
    )
