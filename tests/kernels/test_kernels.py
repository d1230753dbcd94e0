"""Kernels compile for every card, and the emulator's intrinsics are the hardware's."""

import contextlib
import ctypes
from concurrent.futures import ThreadPoolExecutor

import attrs
import numpy as np
import pytest

from strata.kernels.devices.base import BoundLaunch, Kernel, Launch
from strata.kernels.devices.nvrtc import compile_cubin
from strata.kernels.formats import FORMATS
from strata.kernels.ops.product import multiplies_in_int8
from strata.kernels.ops.project import Project
from strata.kernels.threads import never_cancelled
from strata.planning.graphs import CAPACITIES
from support import real_shapes
from support.devices import CARDS, RADEONS, has_gpu, open_real_gpu, opener_of
from support.emulator import AMD_CARDS, EmulatedDevice, build

WORDS_BEFORE_TILES = 16  # of probe.cu's Trial


@pytest.mark.parametrize("card", [CARDS[75], *RADEONS.values()], ids=lambda card: card.target)
def test_windows_of_every_size_fit_64_kib(card):
    """With prefetching, the route kernel also stages a batch of the next layer's router."""
    for capacity in CAPACITIES:
        launches = real_shapes.decode_launches(real_shapes.flash_next(), card, capacity)
        assert max(launch.shared_bytes for launch in launches) <= 64 << 10


def compile_all(kernels, architecture):
    with ThreadPoolExecutor(2) as threads:
        for cubin in threads.map(lambda kernel: compile_cubin(kernel, architecture), kernels):
            assert cubin.startswith(b"\x7fELF")


@pytest.mark.parametrize("architecture", [75, 86, pytest.param(89, marks=pytest.mark.exhaustive), 90, 120])
@pytest.mark.slow
def test_every_kernel_compiles_and_fits(architecture):
    card = CARDS[architecture]
    program = real_shapes.flash_next()
    launches = [*real_shapes.decode_launches(program, card, 16), *real_shapes.prefill_launches(program, card)]
    kernels = {launch.kernel.name: launch.kernel for launch in launches}
    assert len(kernels) == (45 if multiplies_in_int8(card) else 44)
    compile_all(kernels.values(), architecture)


@pytest.mark.parametrize("architecture", CARDS)
@pytest.mark.slow
def test_the_vision_towers_kernels_compile_and_fit(tmp_path, architecture):
    kernels = {launch.kernel for launch in real_shapes.tower_launches(CARDS[architecture], tmp_path)}
    assert len({kernel.name for kernel in kernels}) == 7
    compile_all(kernels, architecture)


@pytest.mark.slow
def test_every_weight_type_compiles_for_the_oldest_card():
    project = next(step for step in real_shapes.decode_steps(real_shapes.flash_next()) if isinstance(step, Project))
    matrices = [attrs.evolve(project.matrix[0], format=format) for format in FORMATS.values()]
    typed = [attrs.evolve(project, matrix=(matrix,), matrices=1) for matrix in matrices]
    compile_all([step.launches(1, CARDS[75])[0].kernel for step in typed], 75)


def run_probe(open_device, words):
    """Returns what probe.cu, which calls every intrinsic, makes of the words."""
    threads = len(words)
    kernel = Kernel(str(build.HERE / "probe.cu"), "probe", "Probe", (("THREADS", threads), ("REGISTERS", 64)))
    launch = Launch(kernel, grid=(1, 1, 1), threads=threads, shared_bytes=1024)
    with contextlib.closing(open_device()) as device:
        address = device.allocate(words.nbytes)
        device.queue_copies([(address, words.ctypes.data, words.nbytes)])
        device.finish_copies()
        device.load_kernels([launch], build.BUILT, never_cancelled)
        device.launch_graph(device.record_graph([BoundLaunch(launch, ctypes.c_uint64(address))], overlap=False))
        while not device.is_idle():
            pass
        return device.read(address, words.nbytes)


def test_gpu_intrinsics_are_as_emulated():
    if not has_gpu():
        pytest.skip("no GPU")
    words = np.random.default_rng(0).integers(1 << 32, size=(64, 20), dtype=np.uint32)
    assert run_probe(open_real_gpu, words) == run_probe(EmulatedDevice, words) != words.tobytes()


@pytest.mark.parametrize("target", AMD_CARDS)
@pytest.mark.slow
def test_amds_intrinsics_give_what_nvidias_do(target):
    words = np.random.default_rng(0).integers(1 << 32, size=(64, 20), dtype=np.uint32)
    on_amd, on_nvidia = (
        np.frombuffer(run_probe(opener_of(device), words), np.uint32).reshape(words.shape)[:, :WORDS_BEFORE_TILES]
        for device in (target, "emulator")
    )
    assert on_amd.tolist() == on_nvidia.tolist() != words[:, :WORDS_BEFORE_TILES].tolist()
