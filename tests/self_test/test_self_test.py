"""The self-test passes a sound card, names a kernel that is spoilt, and runs only at a first start."""

import contextlib
import functools
import re

import attrs
import numpy as np
import pytest

import strata
from strata.api.cli.main import main
from strata.api.embedded.start import Hooks
from strata.benchmarks.direct import open_direct
from strata.kernels import abi
from strata.kernels.devices.base import DeviceError, Kernel
from strata.kernels.ops.product import multiplies_in_int8
from strata.kernels.threads import never_cancelled
from strata.planning.blueprint import make_blueprint
from strata.planning.card import open_hardware
from strata.program.ops import draft
from strata.self_test import run
from strata.self_test.mismatch import MismatchError
from strata.settings.fields import Settings
from support import tiny_models
from support.devices import gpus_of
from support.emulator import EmulatedDevice, build
from support.engines import open_engine
from support.expected import DEEPSEEK, SEEDED

SMALL = {"max_context": 256, "spec": 0, "prefill": "0"}  # Other tests have had these kernels built.


@pytest.fixture(autouse=True)
def as_a_user_has_it(monkeypatch, tmp_path):
    """Turns the self-test on, with no result remembered. The compiled kernels stay where they are."""
    monkeypatch.delenv("STRATA_SELF_TEST")
    monkeypatch.setattr(run, "cache_folder", lambda: tmp_path / "cache")


@contextlib.contextmanager
def loaded_model(path, device, **settings):
    """Yields the only stage, the device, and a function that runs the self-test."""
    settings = Settings(**{"device": "cuda", "max_context": 256, **settings})
    with open_hardware(settings, gpus_of(device)) as opened:
        blueprint = make_blueprint(path, settings, opened.hardware)
        with open_direct(blueprint, opened.devices) as model:
            results = functools.partial(run.self_test, blueprint, model.loaded, model.pool, never_cancelled)
            yield blueprint.stages[0], opened.devices[0], lambda: next(results())


def write_model(folder, architecture):
    if architecture == "deepseek41":
        return DEEPSEEK
    if architecture in ("qwen4exp", "qwen35moe"):
        return tiny_models.write_with_draft_layer(folder, architecture)
    return tiny_models.write(folder / "m.gguf", architecture)[0]


@pytest.mark.parametrize(
    "architecture", [*tiny_models.MODELS, pytest.param("deepseek41", marks=pytest.mark.exhaustive)]
)
@pytest.mark.slow
def test_every_kernel_is_compared_and_passes(tmp_path, architecture, cuda):
    """A new step fails here if it has no result under a name that results.py knows."""
    with loaded_model(write_model(tmp_path, architecture), cuda) as (stage, _, self_test):
        passed = self_test()
    assert {*passed.decode_errors, *passed.prefill_errors} == {launch.kernel for launch in stage.launches}
    assert passed.fetches > 0


@pytest.mark.parametrize(
    "settings",
    [
        {"max_context": 8, "parallel": 1, "expert_cache": 0, "prefill": "4"},
        {"kv": "q4_0", "kv_resident": 64, "route_resident": 1.0, "route_tail_skip": 1, "decode_timing": True},
    ],
    ids=["the least of everything", "every lossy option"],
)
@pytest.mark.slow
def test_it_passes_with_other_settings(tmp_path, cuda, settings):
    (path,) = tiny_models.write(tmp_path / "m.gguf", "granitemoe", kind="Q8_0")
    with loaded_model(path, cuda, **settings) as (_, _, self_test):
        assert self_test().prefill_errors


@pytest.mark.slow
def test_it_passes_with_a_draft_layer_like_the_real_one(tmp_path, cuda, monkeypatch):
    """That has a format of its own, and scores only a part of the vocabulary."""
    monkeypatch.setattr(draft, "_COMMON_TOKENS", 96)
    path = write_model(tmp_path, "qwen4exp")
    draft_tensors = {"change": lambda _: tiny_models.draft_tensors(), "metadata": tiny_models.DRAFT}
    tiny_models.write(tmp_path / "mtp-m.gguf", "qwen4exp", kind="Q8_0", **draft_tensors)
    with loaded_model(path, cuda) as (stage, _, self_test):
        passed = self_test()
    unproven = {launch.kernel for launch in stage.launches} - {*passed.decode_errors, *passed.prefill_errors}
    expected = {"product", "quantise_rows"} if multiplies_in_int8(stage.card) else {"product"}
    assert {kernel.name for kernel in unproven} == expected, "only those for the draft layer's keys and values"


@pytest.mark.slow
def test_any_kernel_that_does_nothing_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "_TRIES", 1)
    missed = []
    with loaded_model(write_model(tmp_path, "qwen4exp"), "emulator") as (_, device, self_test):
        launch_kernel = device.launch_kernel
        passed = self_test()
        names = {kernel.name for kernel in passed.decode_errors | passed.prefill_errors}
        # Without one of these three, the next kernel follows stale indices, which crashes the emulator.
        names -= {"prompt_choose", "prompt_order", "set_places"}
        for name in sorted(name for name in names if not name.startswith("pack")):  # F16 weights take no packed rows.

            def launch_others(launch, *arguments, name=name):
                if launch.kernel.name != name:
                    launch_kernel(launch, *arguments)

            device.launch_kernel = launch_others
            try:
                self_test()
                missed.append(name)
            except MismatchError as error:
                if name not in re.split(r"\W+", str(error).partition("(")[0]):
                    missed.append(f"{name}: {error}")
    assert missed == []


def spoil(monkeypatch, name, right, wrong):
    """Changes some text of a kernel's source, as a faulty compiler might."""
    source = Kernel.source

    def spoilt_source(kernel):
        text = (abi.SOURCES / "cuda" / kernel.file).read_text()
        if kernel.name != name:
            return source(kernel)
        assert right in text
        return source(kernel).replace(f'#include "{kernel.file}"', text.replace(right, wrong))

    monkeypatch.setattr(Kernel, "source", spoilt_source)
    monkeypatch.setattr(build, "entry", functools.cache(build.entry.__wrapped__))  # It must forget the sound kernel.


async def test_a_spoilt_kernel_ends_the_start_and_is_named(models, cuda, monkeypatch):
    spoil(monkeypatch, "embed", "times(values, a.scale)", "times(values, 1.05f * a.scale)")
    with pytest.raises(strata.SetupError, match=r"failed the self-test: the kernel embed \(F16, .*\) is 5% off"):
        async with open_engine(models["granitemoe"], cuda, **SMALL):
            pass
    async with open_engine(models["granitemoe"], cuda, self_test=False, **SMALL):
        pass


def test_a_kernel_that_faults_is_named(models):
    class Faulting(EmulatedDevice):
        has_faulted = False

        def launch_kernel(self, launch, *arguments):
            self.has_faulted |= launch.kernel.name == "rms_norm"
            super().launch_kernel(launch, *arguments)

        def is_idle(self):
            if self.has_faulted:
                raise DeviceError("CUDA_ERROR_ILLEGAL_INSTRUCTION")
            return super().is_idle()

    with (
        loaded_model(models["granitemoe"], Faulting, **SMALL) as (_, _, self_test),
        pytest.raises(MismatchError, match=r"the kernel rms_norm .* failed with CUDA_ERROR_ILLEGAL_INSTRUCTION"),
    ):
        self_test()


def test_a_fetch_from_the_wrong_address_is_caught(models):
    """Under WDDM, the GPU knows page-locked RAM by an address of its own."""

    class Shifted(EmulatedDevice):
        def lock(self, host_address, size_bytes, *, read_only):
            return super().lock(host_address, size_bytes, read_only=read_only) + 16 * read_only

    with (
        loaded_model(models["granitemoe"], Shifted, **SMALL) as (_, _, self_test),
        pytest.raises(MismatchError, match="when it fetches from page-locked RAM"),
    ):
        self_test()


@pytest.mark.slow
def test_a_doorbell_that_is_not_heard_is_caught(models, monkeypatch):
    class Silent(EmulatedDevice):
        def launch_graph(self, graph):
            pass

    # The pool waits for the bell for 20 s, so there is no second try here.
    with loaded_model(models["granitemoe"], Silent, **SMALL) as (_, _, self_test):
        monkeypatch.setattr(run, "_TRIES", 1)
        with pytest.raises(MismatchError, match="does not reach the CPU pool"):
            self_test()


async def test_only_the_first_start_on_a_card_and_driver_is_tested(models, monkeypatch):
    tested = []
    monkeypatch.setattr(run, "self_test", lambda *_: tested.append(True) or [run.Passed({}, {}, 0, 0)])

    async def is_tested(device=EmulatedDevice, model="granitemoe", **settings):
        tested.clear()
        async with open_engine(models[model], device, **SMALL, **settings):
            return bool(tested)

    class NewDriver(EmulatedDevice):
        def driver_version(self):
            return "a later one"

    def new_card():
        device = EmulatedDevice()
        device.card = attrs.evolve(device.card, name="another card")
        return device

    assert await is_tested()
    assert not await is_tested()
    assert not await is_tested(expert_cache=3)
    assert await is_tested(self_test=True)
    assert await is_tested(NewDriver)
    assert await is_tested(new_card)
    assert await is_tested(model="qwen3moe")
    monkeypatch.setattr(run.importlib.metadata, "version", lambda _: "a later one")
    assert await is_tested()


@pytest.mark.slow_on_emulator
async def test_the_self_test_changes_no_reply(tmp_path, cuda):
    path = tiny_models.write_with_draft_layer(tmp_path, "qwen4exp")
    replies = []
    for self_test in (False, True):
        async with open_engine(path, cuda, max_context=256, self_test=self_test) as engine:
            replies.append([(await engine.complete([7] * count, max_tokens=8, **SEEDED)).tokens for count in (3, 150)])
    assert replies[0] == replies[1]


def report(capsys, model, open_gpu):
    flags = ["--self-test", "-m", str(model), "--api-key", "sk-secret", "--max-context=256", "--spec=0", "--prefill=0"]
    status = main(["check", *flags], Hooks(open_gpu=open_gpu))
    printed = capsys.readouterr()
    for private in (str(model.parent), model.name, "sk-secret"):
        assert private not in printed.out + printed.err
    return status, {line[:10].strip(): line[11:] for line in printed.out.splitlines()}


def test_the_report_has_the_machine_and_nothing_private(models, capsys):
    status, lines = report(capsys, models["granitemoe"], functools.partial(EmulatedDevice, vram_budget_bytes=7 << 30))
    assert status == 0
    assert lines["Card"].startswith("the emulator, sm_75")
    assert lines["Driver"].startswith("emulated")
    assert lines["Budgets"].startswith("7.0 GiB of VRAM")
    assert lines["System"]
    assert float(lines["PCIe"].split()[0]) > 0
    assert float(lines["CPU pool"].split()[0]) > 0
    assert lines["Self-test"].startswith("passed")


def test_the_report_of_a_failure_names_the_kernel(models, capsys, monkeypatch):
    spoil(monkeypatch, "embed", "times(values, a.scale)", "times(values, 1.05f * a.scale)")
    status, lines = report(capsys, models["granitemoe"], EmulatedDevice)
    assert status == 1
    assert lines["Self-test"].startswith("FAILED: the kernel embed")
    assert "PCIe" in lines


def test_the_report_says_why_there_is_no_card_to_test(models, capsys):
    def open_none():
        raise DeviceError("no NVIDIA driver is installed")

    status, lines = report(capsys, models["granitemoe"], open_none)
    assert status == 0
    assert "no NVIDIA driver is installed" in lines["Self-test"]


@pytest.mark.slow
def test_a_damaged_file_is_not_blamed_on_the_card(tmp_path):
    def poison(tensors):
        tensors["blk.0.attn_output.weight"][3] = np.nan
        return tensors

    (path,) = tiny_models.write(tmp_path / "m.gguf", "granitemoe", change=poison)
    with loaded_model(path, "emulator", spec=0) as (_, _, self_test):
        assert self_test().decode_errors
