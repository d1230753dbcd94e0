"""Where ROCm's libraries lie on Linux."""

import os
import sys
from pathlib import Path

from strata.kernels.system.base import RocmLayout

# AMD's own packages use the first. The others are Debian's, Fedora's and Arch's.
_SYSTEM_FOLDERS = ("/opt/rocm/lib", "/usr/lib/x86_64-linux-gnu", "/usr/lib64", "/usr/lib")


def rocm_layout() -> RocmLayout:
    searched = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    return RocmLayout(
        subfolder="lib",
        usual_folders=tuple(map(Path, (*searched, f"{sys.prefix}/lib", *_SYSTEM_FOLDERS))),
        runtime="libamdhip64.so*",
        compiler="libhiprtc.so*",
        companions=(),
        advice="install AMD's package rocm-hip-runtime, or set ROCM_PATH",
    )
