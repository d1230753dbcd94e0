"""Kernels compile for every card, and the emulator's intrinsics are the hardware's."""

import contextlib
import ctypes
from concurrent.futures import ThreadPoolExecutor

import attrs
import numpy as np
import pytest

from strata import architectures
from strata.benchmarks import qwen_tower
from strata.files.shards import open_model
from strata.kernels.devices.base import BoundLaunch, Kernel, Launch
from strata.kernels.devices.nvrtc import compile_cubin
from strata.kernels.formats import FORMATS
from strata.kernels.ops.draft import DraftInput, DraftWindow
from strata.kernels.ops.norm import Norm
from strata.kernels.ops.product import multiplies_in_int8
from strata.kernels.ops.project import Project
from strata.kernels.threads import never_cancelled
from strata.planning import published
from strata.program.prefill import record_prefill
from strata.program.program import Limits
from strata.text.pictures import PLACEHOLDER_TOKENS
from support.devices import CARDS, has_gpu, open_real_gpu
from support.emulator import EmulatedDevice, build
from support.tiny_models import write_sparse


@pytest.fixture(scope="module")
def program():
    """Four layers of Flash-Next at its real shapes, traced from a header alone."""
    files = published.header("none", published.IQ3_XXS, layers=4)
    limits = Limits(rows=16, slots=4, context=262144, kv="int8")
    return architectures.trace(architectures.read_weights(files), limits)


@pytest.fixture(scope="module")
def steps(program):
    """The program's decode steps, and one of each kind that it lacks."""
    return [
        *program.window_steps(0),
        DraftWindow(pages=4096),
        DraftInput(width=2560, streams=4),
        Norm(width=1024),
    ]


def compile_all(kernels, architecture):
    with ThreadPoolExecutor(2) as threads:
        for cubin in threads.map(lambda kernel: compile_cubin(kernel, architecture), kernels):
            assert cubin.startswith(b"\x7fELF")


@pytest.mark.parametrize("architecture", CARDS)
@pytest.mark.slow
def test_every_kernel_compiles_and_fits(program, steps, architecture):
    card = CARDS[architecture]
    kernels = {launch.kernel.name: launch.kernel for step in steps for launch in step.launches(16, card)}
    for step in record_prefill(program, card).device_steps():
        kernels |= {one.launch.kernel.name: one.launch.kernel for one in step.launches(card)}
    assert len(kernels) == (44 if multiplies_in_int8(card) else 43)
    compile_all(kernels.values(), architecture)


@pytest.mark.parametrize("architecture", CARDS)
@pytest.mark.slow
def test_the_vision_towers_kernels_compile_and_fit(tmp_path, architecture):
    entries = [tensor.entry for tensor in qwen_tower.tensors(row_width=2560, blocks=1)]
    path = write_sparse(tmp_path / "mmproj.gguf", qwen_tower.metadata(row_width=2560, blocks=1), entries)
    files = published.header("none", published.IQ3_XXS, layers=4)
    tokens = [*files.metadata["tokenizer.ggml.tokens"][: -len(PLACEHOLDER_TOKENS)], *PLACEHOLDER_TOKENS]
    weights = architectures.read_weights(
        attrs.evolve(files, metadata=files.metadata | {"tokenizer.ggml.tokens": tokens})
    )
    weights.add_tower(open_model(path))
    tower = architectures.trace(weights, Limits(rows=16, slots=4, context=4096, kv="int8", picture_tokens=1024)).tower
    steps = [step for stage in tower.stages for step in stage.steps]
    kernels = {one.launch.kernel for step in steps for one in step.launches(CARDS[architecture])}
    assert len({kernel.name for kernel in kernels}) == 7
    compile_all(kernels, architecture)


@pytest.mark.slow
def test_every_weight_type_compiles_for_the_oldest_card(steps):
    project = next(step for step in steps if isinstance(step, Project))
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
