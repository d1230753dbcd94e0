"""The process of `compile_for_real`. It reads a pickled request, and writes the pickled machine code."""

import pickle
import sys

from strata.kernels.devices.hiprtc import code_objects
from strata.kernels.devices.rocm import load_rocm
from strata.kernels.threads import never_cancelled

kernels, target, cache = pickle.load(sys.stdin.buffer)
pickle.dump(code_objects(load_rocm(), kernels, target, cache, never_cancelled), sys.stdout.buffer)
