"""The HIP device, against a stand-in for ROCm's libraries that runs the kernels on the emulator."""

import logging
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import strata
from strata.api.embedded.start import Hooks
from strata.kernels import abi
from strata.kernels.devices import rocm as installed_rocm
from strata.kernels.devices.base import DeviceError, Kernel, ListedCard
from strata.kernels.system import rocm_layout
from strata.planning.card import find_hardware
from strata.runtime.loading import _LEAST_RESERVE_BYTES
from strata.settings.fields import Settings
from support import rocm, tiny_models
from support.direct import errors, open_direct
from support.emulator import CARD, EmulatedDevice, build
from support.engines import open_engine
from support.expected import DATA, DEEPSEEK, SIXTEEN_BIT
from support.rocm import radeon

pytestmark = pytest.mark.slow

INTEGRATED = radeon("gfx1103", "Radeon 780M", is_integrated=True, gib=32)
SMALL = {"max_context": 256, "parallel": 1, "mtp": "off"}
PROMPT = list(range(3, 9))


@pytest.fixture
def stand_in(monkeypatch):
    """Also checks that the test has released all that it has made."""
    stand_in = rocm.install_stand_in(monkeypatch)
    handles = stand_in.live_handles
    yield stand_in
    assert stand_in.live_handles == handles


def no_nvidia():
    raise DeviceError("no NVIDIA driver is installed")


def hardware(hooks=None, **settings):
    hooks = hooks or Hooks(open_gpu=no_nvidia, list_cards=no_nvidia)
    return find_hardware(Settings(**settings), hooks.gpus)


# Finding a card


def test_auto_passes_over_an_integrated_radeon_and_takes_the_largest_card(stand_in):
    stand_in.plug_in(INTEGRATED, radeon("gfx1102", "RX 7600"), radeon("gfx1201:xnack-", "R9700", gib=30))
    found = hardware()
    assert [(card.number, card.name, card.target) for card in found.cards] == [(2, "R9700", "gfx1201")]
    assert [card.name for card in found.unused] == ["RX 7600"]


@pytest.mark.parametrize(
    "cards, reason",
    [
        ([], r"HIP finds no card \(hipErrorNoDevice\)"),
        ([INTEGRATED], r"Radeon 780M \(gfx1103\) is integrated"),
        ([radeon("gfx90a:sramecc+", "MI210", wave_size=64)], r"MI210 \(gfx90a\) has waves of 64"),
        ([radeon("gfx1030", "RX 6800")], "RX 6800 is gfx1030, and only gfx1100, "),
    ],
)
def test_other_cards_are_refused_by_name(stand_in, cards, reason):
    stand_in.plug_in(*cards)
    with pytest.raises(strata.SetupError, match=f"--device is hip, but there is no usable GPU: {reason}"):
        hardware(device="hip")
    assert hardware().cards == ()


def test_an_old_runtime_is_refused(stand_in):
    stand_in.plug_in(radeon("gfx1100"))
    stand_in.version = 6_02_41134
    with pytest.raises(strata.SetupError, match=r"HIP is 6\.2, and 6\.3 is the oldest that works"):
        hardware(device="hip")


@pytest.mark.parametrize(
    "files, reason",
    [
        ([], "ROCm is not installed"),
        (["libamdhip64.so.7"], "without its compiler, hiprtc"),
        (["libamdhip64.so.7", "libhiprtc.so.7"], "do not load"),
    ],
)
def test_a_missing_library_is_named_with_what_to_install(tmp_path, monkeypatch, files, reason):
    build.skip_on_windows()
    for name in files:
        (tmp_path / name).touch()
    monkeypatch.setattr(installed_rocm, "_folders", lambda: [tmp_path])
    with pytest.raises(strata.SetupError, match=f"{reason}.*{rocm_layout().advice}"):
        hardware(device="hip")


def test_vendors_are_never_mixed(stand_in):
    stand_in.plug_in(INTEGRATED, radeon("gfx1100", "RX 7900 XT"))
    hooks = Hooks(open_gpu=EmulatedDevice, list_cards=lambda: [ListedCard(CARD, "a" * 32, EmulatedDevice)])
    assert hardware(hooks).description == CARD.name
    assert hardware(hooks, device="hip").description == "RX 7900 XT"
    for device in ("auto", "hip"):
        with pytest.raises(strata.SetupError, match="Cards of two vendors cannot share a model"):
            hardware(hooks, device=device, gpu="0,1")


PRINT_FREE_GIB = """
from strata.api.embedded.start import Hooks
from strata.planning.card import find_hardware
from strata.runtime.loading import _LEAST_RESERVE_BYTES
from strata.settings.fields import Settings
from support import rocm
import pytest

rocm.install_stand_in(pytest.MonkeyPatch()).plug_in(rocm.radeon("gfx1100", gib=20, luid=(0, 0x35, 1)))
print(find_hardware(Settings(device="hip"), Hooks().gpus).cards[0].free_bytes >> 30)
"""


def test_windows_budget_lowers_the_free_vram(tmp_path):
    """The stand-in for WDDM grants this card 10 GiB, of which 1 is in use."""
    rocm.skip_without_rocm()
    source = Path(__file__).parents[1] / "support/fake_driver.c"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", tmp_path / "libdxcore.so"], check=True)
    environment = {**os.environ, "LD_LIBRARY_PATH": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", PRINT_FREE_GIB], env=environment, text=True) == "9\n"


# Running models. RDNA3 and RDNA4 differ only in the prefill kernels, whose own tests take `tile_device`.


def test_logits_agree_with_transformers(stand_in, models):
    stand_in.plug_in(radeon("gfx1100"))
    oracle = np.load(DATA / "qwen4exp.npz")
    with open_direct(models["qwen4exp"], device="hip", kv="fp16", expert_cache=12) as model:
        ((logits, greedy),) = model.run([oracle["tokens"]], len(oracle["greedy"]))
    assert all(np.less(errors(logits, oracle["logits"]), SIXTEEN_BIT))
    assert greedy == oracle["greedy"].tolist()


@pytest.fixture(scope="module")
def quantised(tmp_path_factory):
    return tiny_models.write(tmp_path_factory.mktemp("q8") / "m.gguf", "qwen4exp", kind="Q8_0")[0]


def test_deepseek_agrees_with_llama_cpp_on_two_cards(stand_in):
    stand_in.plug_in(radeon("gfx1201"), radeon("gfx1201"))
    oracle = np.load(DATA / "deepseek41/deepseek41.npz")
    with open_direct(DEEPSEEK, device="hip", gpu="0,1", spec=0, expert_cache=20) as model:
        ((logits, _),) = model.run([oracle["tokens"][:48]])
    assert all(np.less(errors(logits, oracle["logits"][:48]), SIXTEEN_BIT))


def test_placement_graphs_and_a_second_card_change_no_bit(stand_in, quantised):
    stand_in.plug_in(INTEGRATED, radeon("gfx1100"), radeon("gfx1100"))
    answers = set()
    for settings, routes in [
        ({"expert_cache": 0, "pcie_frac": 0.0}, {abi.BY_CPU}),
        ({"expert_cache": 0, "pcie_frac": 1.0}, {abi.BY_FETCH}),
        ({"expert_cache": 0, "pcie_frac": 1.0, "graphs": False}, {abi.BY_FETCH}),
        ({"expert_cache": 0, "pcie_frac": 1.0, "gpu": "2,1"}, {abi.BY_FETCH}),
        ({}, {abi.BY_HIT}),
    ]:
        stand_in.graph_launches = 0
        with open_direct(quantised, device="hip", **settings) as model:
            ((logits, tokens),) = model.run([PROMPT], 3, temperature=1, seed=5)
            answers.add((logits.tobytes(), tuple(tokens)))
            assert {int(route) for trace in model.traces for route in trace["route"].flat} - {abi.BY_PREFETCH} == routes
        assert bool(stand_in.graph_launches) == settings.get("graphs", True)
    assert len(answers) == 1


def test_experts_are_locked_as_far_as_the_runtime_gives_ram(stand_in, quantised):
    stand_in.plug_in(radeon("gfx1100"))
    settings = {"device": "hip", "expert_cache": 0, "pcie_frac": 1.0}
    with open_direct(quantised, **settings) as model:
        ((expected, _),) = model.run([PROMPT])
        stand_in.lockable_bytes = stand_in.locked_bytes + _LEAST_RESERVE_BYTES - 1
    with open_direct(quantised, **settings) as model:
        ((logits, _),) = model.run([PROMPT])
        routes = {int(route) for trace in model.traces for route in trace["route"].flat}
    assert {abi.BY_FETCH, abi.BY_CPU} <= routes
    assert logits.tobytes() == expected.tobytes()


# The self-test


async def greedy_reply(model, **settings):
    async with open_engine(model, "hip", self_test=False, **SMALL, **settings) as engine:
        reply = await engine.complete(PROMPT, max_tokens=4, temperature=0, ignore_eos=True)
    return [token.id for token in reply.tokens]


async def test_the_self_test_runs_unasked_and_passes(stand_in, quantised, caplog):
    stand_in.plug_in(radeon("gfx1100"))
    with caplog.at_level(logging.INFO):
        assert len(await greedy_reply(quantised)) == 4
    assert "self-test passed" in caplog.text
    assert "one by one" not in caplog.text


async def test_graphs_that_go_wrong_are_given_up(stand_in, quantised, caplog):
    stand_in.plug_in(radeon("gfx1100"))
    expected = await greedy_reply(quantised)
    stand_in.spoils_graphs = True
    assert await greedy_reply(quantised) == expected
    assert "kernels are launched one by one" in caplog.text


async def test_a_wrong_tile_ends_the_start(stand_in, quantised, monkeypatch):
    """Here the products take RDNA4's layout of the sums on an RDNA3 card."""
    source = Kernel.source
    wrong_line = '#include "tile.cuh"\n#undef LINE\n#define LINE (LANE % LINES)\n#include "product.cu"'
    monkeypatch.setattr(Kernel, "source", lambda kernel: source(kernel).replace('#include "product.cu"', wrong_line))
    stand_in.plug_in(radeon("gfx1100"))
    with pytest.raises(strata.SetupError, match=r"failed the self-test: .*product"):
        await greedy_reply(quantised)
