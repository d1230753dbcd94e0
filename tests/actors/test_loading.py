"""Starting on a machine that is short of something, stopping half-way, and files that change while they are in use."""

import contextlib
import itertools
import mmap
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import trio

import strata
from strata.kernels.devices import nvrtc
from strata.kernels.devices.base import CardInUseError, DeviceError, Kernel
from strata.kernels.sizes import MIB
from strata.kernels.steps import Kind
from strata.planning.card import Gpus, open_hardware
from strata.runtime.host_weights import HostWeights
from strata.settings.fields import Settings
from support import tiny_models
from support.devices import plan
from support.emulator import EmulatedDevice, build
from support.engines import open_engine
from support.expected import SEEDED
from support.processes import INTERRUPTIBLE, linux_only, press_ctrl_c

LONG = list(range(150))  # This is long enough for a pass and a checkpoint.


class NthCall:
    """Makes the nth call of some functions fail, whichever of them that is."""

    def __init__(self, error):
        self.error = error
        self.n = 0
        self.calls = 0

    def wrap(self, function):
        def call(*arguments, **named):
            self.calls += 1
            if self.calls == self.n:
                raise self.error
            return function(*arguments, **named)

        return call


FAULTS = {  # the error, and the methods of the device and the functions of the system that raise it
    "allocation": (CardInUseError("CUDA_ERROR_OUT_OF_MEMORY"), ["allocate", "load_kernels", "record_graph"], []),
    "mapping": (OSError(12, "Cannot allocate memory"), [], [(mmap, "mmap")]),
    "read": (OSError(5, "Input/output error"), [], [(os, "posix_fadvise")]),
    "copy": (DeviceError("CUDA_ERROR_UNKNOWN"), ["queue_copies", "copy_between_kernels", "has_copied"], []),
}


@pytest.mark.parametrize("kind", FAULTS)
@pytest.mark.slow
async def test_the_nth_call_fails(models, monkeypatch, kind):
    """Each try is a start, a pass, a checkpoint and a resumed prompt, with most experts missing."""
    error, methods, functions = FAULTS[kind]
    nth = NthCall(error)
    failing = type("Failing", (EmulatedDevice,), {name: nth.wrap(getattr(EmulatedDevice, name)) for name in methods})
    for module, name in functions:
        monkeypatch.setattr(module, name, nth.wrap(getattr(module, name)))
    settings = {"kv": "fp16", "max_context": 256, "prefill_cpu_share": 0, "spec": 0, "expert_cache": 10}

    async def serve(replies):
        async with open_engine(
            models["granitemoe"], failing, pool_workers=1, pool_affinity="none", **settings
        ) as engine:
            with trio.fail_after(120):
                for _ in range(2):
                    replies.append((await engine.complete(LONG, max_tokens=1, **SEEDED)).tokens)

    expected = []
    await serve(expected)
    outcomes = set()
    for nth.n in itertools.count(1):
        nth.calls = 0
        replies = []
        try:
            await serve(replies)
            outcomes.add("served")
        except (strata.SetupError, strata.EngineError) as failure:
            assert nth.calls >= nth.n
            assert any(words in str(failure) for words in ("CUDA_ERROR", "memory", "output error"))
            outcomes.add("refused")
        assert replies == expected[: len(replies)]
        if nth.calls < nth.n:
            break
    assert nth.n > 3
    assert ("refused" in outcomes) == (kind != "allocation"), "only a lack of VRAM is retried"


async def reply_of(model, device, **settings):
    """Returns a seeded reply, the blueprint, and the expert table."""
    async with open_engine(model, device, max_context=256, spec=0, **settings) as engine:
        reply = await engine.complete([5, 6, 7], max_tokens=6, **SEEDED)
        return reply.tokens, engine.blueprint, (await engine.statistics()).router.table


async def test_vram_that_is_not_there_after_all_shrinks_the_cache(models, caplog):
    requested = []

    class Overstated(EmulatedDevice):
        def allocate(self, size_bytes):
            requested.append(size_bytes)
            if size_bytes > 0.9 * requested[0]:
                raise CardInUseError("CUDA_ERROR_OUT_OF_MEMORY")
            return super().allocate(size_bytes)

    expected, whole, _ = await reply_of(models["qwen4exp"], "emulator", prefill="0")
    tokens, smaller, _ = await reply_of(models["qwen4exp"], Overstated, prefill="0")
    assert tokens == expected
    assert 0 < smaller.plan.expert_cache.slots < whole.plan.expert_cache.slots
    assert "smaller expert cache" in caplog.text


def test_a_card_that_is_still_held_is_waited_for_briefly():
    opened = itertools.count()
    looks = itertools.count()

    class BeingFreed(EmulatedDevice):
        def __init__(self):
            if next(opened) < 2:
                raise CardInUseError("CUDA_ERROR_DEVICE_UNAVAILABLE")
            super().__init__()

        def vram(self):
            return super().vram()._replace(free_bytes=MIB) if next(looks) < 5 else super().vram()

    with pytest.raises(strata.SetupError, match="The GPU is in use"), open_hardware(Settings(), Gpus(BeingFreed)):
        pass
    with open_hardware(Settings(), Gpus(BeingFreed), wait_s=0.15) as (hardware, _):
        assert hardware.cards[0].free_bytes == MIB
    with open_hardware(Settings(), Gpus(BeingFreed), wait_s=5) as (hardware, (device,)):
        assert hardware.cards == (device.card,)


@linux_only("Windows maps no pages ahead")
def test_a_tensor_s_pages_can_be_mapped_before_they_are_read(models):
    program = plan(models["qwen4exp"], device="emulator", max_context=256, spec=0).program
    tensor = next(buffer for buffer in program.tensors if buffer.kind is Kind.EXPERTS)

    def mapped_kib(address):
        """Each tensor of experts has a mapping of its own."""
        page = address - address % mmap.PAGESIZE
        entry = re.search(rf"^{page:x}-.*?^Rss: +(\d+)", Path("/proc/self/smaps").read_text(), re.MULTILINE | re.DOTALL)
        return int(entry[1])

    with contextlib.closing(HostWeights(program)) as weights:
        address = weights.host_addresses()[tensor]
        assert mapped_kib(address) == 0
        weights.map_now(tensor)
        assert mapped_kib(address) >= tensor.size_bytes / 1024


@pytest.mark.parametrize("slow_method", ["queue_copies", "lock", "record_graph"])
async def test_loading_can_be_cancelled(models, slow_method):
    calls = []
    closed = []

    def slowly(device, *arguments, **named):
        calls.append(slow_method)
        time.sleep(0.2)
        return getattr(EmulatedDevice, slow_method)(device, *arguments, **named)

    slow = type("Slow", (EmulatedDevice,), {slow_method: slowly, "close": lambda device: closed.append(device)})

    async def load():
        async with open_engine(models["qwen4exp"], slow, max_context=256, spec=0):
            pytest.fail("it was loaded to the end")

    async with trio.open_nursery() as nursery:
        nursery.start_soon(load)
        while not calls:
            await trio.sleep(0.01)
        nursery.cancel_scope.cancel()
    assert len(calls) == 1
    assert closed


SLOWLY_COMPILING = """
import sys, time
from strata.api.cli.main import main
from strata.api.embedded.start import Hooks
from support.emulator import EmulatedDevice

class Compiling(EmulatedDevice):
    def load_kernels(self, launches, cache, check_cancelled):
        print("compiling", flush=True)
        while True:
            check_cancelled()
            time.sleep(0.05)

sys.exit(main(hooks=Hooks(open_gpu=Compiling)))
"""


@pytest.mark.parametrize("words, status", [(["serve", "--port=0"], 0), (["run", "Hi"], 130)], ids=["serve", "run"])
def test_ctrl_c_ends_a_command_that_is_compiling(models, words, status):
    command = [sys.executable, "-c", SLOWLY_COMPILING, *words, "-m", models["granitemoe"]]
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, **INTERRUPTIBLE
    ) as process:
        try:
            assert process.stdout.readline() == "compiling\n"
            press_ctrl_c(process)
            assert process.wait(timeout=15) == status
        finally:
            process.kill()


def test_compiling_can_be_cancelled_and_keeps_what_it_has_made(tmp_path):
    constants = (("REGISTERS", 64), ("THREADS", 64))
    probe = str(build.HERE / "probe.cu")
    kernels = [Kernel(probe, "probe", "Probe", (*constants, ("VARIANT", number))) for number in range(500)]

    def cancel_once_one_is_kept():
        if any(not path.name.startswith(".") for path in tmp_path.iterdir()):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        nvrtc.cubins(kernels, 86, tmp_path, cancel_once_one_is_kept)
    assert 0 < len(list(tmp_path.iterdir())) < 100


# The model's file changes


@linux_only("Windows lets nobody change a model in use")
async def test_a_file_that_is_repointed_or_deleted_changes_no_reply(models, tmp_path, device):
    original = shutil.copy(models["qwen4exp"], tmp_path / "original.gguf")
    link = tmp_path / "link.gguf"
    link.symlink_to(original)
    async with open_engine(link, device, max_context=256, spec=0, expert_cache=10) as engine:
        expected = await engine.complete("the inner", max_tokens=6, **SEEDED)
        link.unlink()
        link.symlink_to(models["granitemoe"])
        shutil.copy(models["granitemoe"], tmp_path / "next.gguf").replace(original)
        assert (await engine.complete("the inner", max_tokens=6, **SEEDED)).tokens == expected.tokens
        original.unlink()
        assert (await engine.complete("the inner", max_tokens=6, **SEEDED)).tokens == expected.tokens


CHANGING_THE_FILE = """
import os, sys, trio, strata
from support.engines import open_engine

async def main(path, device, change):
    async with open_engine(path, device, max_context=256, spec=0, expert_cache=10) as engine:
        await engine.complete([1, 2], max_tokens=2)
        if change == "truncated":
            os.truncate(path, 4096)
        else:
            with open(path, "r+b") as file:
                file.seek(os.path.getsize(path) // 2)
                file.write(bytes(4096))
        async with engine.stream_completion([3, 4], max_tokens=4) as events:
            async for event in events:
                print("a token came")

try:
    trio.run(main, *sys.argv[1:])
except strata.EngineError as error:
    print(error)
"""


@pytest.mark.parametrize("change", ["overwritten or touched", "truncated"])
@pytest.mark.parametrize("architecture", ["granitemoe", "qwen4exp"])
@linux_only("Windows lets nobody change a model in use")
def test_a_file_that_is_overwritten_or_truncated_stops_the_engine(tmp_path, device, architecture, change):
    """It runs in a process of its own, which a SIGBUS would end."""
    (path,) = tiny_models.write(tmp_path / "m.gguf", architecture)
    command = [sys.executable, "-c", CHANGING_THE_FILE, path, device, change]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.startswith(f"{path} was {change} while it was in use")


OTHER_BUS_ERROR = """
import mmap, sys
from strata.kernels.system import MappableFile

MappableFile(open(sys.argv[1], "rb")).map(range(10))
with open(sys.argv[1], "r+b") as file:
    own = mmap.mmap(file.fileno(), 0)
    file.truncate(0)
    own[0]
"""


@linux_only("Windows has no SIGBUS")
def test_a_bus_error_of_the_host_program_is_still_its_own(tmp_path):
    (tmp_path / "file").write_bytes(bytes(100))
    command = [sys.executable, "-X", "faulthandler", "-c", OTHER_BUS_ERROR, tmp_path / "file"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode < 0
    assert "Fatal Python error: Bus error" in result.stderr
