"""Loads the C libraries that setup.py builds. They are plain shared libraries, and no Python extensions."""

import ctypes
import importlib.util


def load_library(name: str) -> ctypes.CDLL:
    """Returns the library that setup.py calls `strata.kernels._NAME`."""
    spec = importlib.util.find_spec(f"strata.kernels._{name}")
    if spec is None:
        raise ImportError("Strata's CPU library is not built. Install the package with pip.")
    return ctypes.CDLL(spec.origin)
