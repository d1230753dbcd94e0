import functools
import os
import re
from pathlib import Path

import attrs
import hypothesis
import pytest

from strata.files.shards import open_model
from strata.kernels.devices import cuda as driver
from strata.kernels.devices import nvrtc as compiler
from strata.runtime.backend import Backend
from strata.scheduling import batch as scheduling
from support import tiny_models
from support.devices import CARDS, use

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--as-card", type=int, choices=CARDS, help="run the GPU tests from that card's PTX, within its limits"
    )
    parser.addoption(
        "--fixtures-from", type=Path, help="a folder of further models, NAME*.gguf, each with its NAME.npz"
    )
    parser.addoption("--soak", type=int, default=300, help="requests of the soak test")
    parser.addoption("--granite", action="store_true", help="also test the real default model, a 2.7 GB download")
    parser.addoption("--long", action="store_true", help="with --granite, also a prompt of 8,000 tokens on the CPU")


def pytest_generate_tests(metafunc):
    if "further" in metafunc.fixturenames:
        folder = metafunc.config.getoption("--fixtures-from")
        paths = [p for p in sorted(folder.glob("*.gguf")) if not re.search(r"mtp|[2-9]-of-", p.name)] if folder else []
        known = [path for path in paths if open_model(path).metadata["general.architecture"] in tiny_models.MODELS]
        metafunc.parametrize("further", known, ids=[path.stem for path in known])


@pytest.fixture(params=["cpu", "emulator", "gpu"])
def device(request, monkeypatch):
    return use(request.param, monkeypatch)


@pytest.fixture(params=["emulator", "gpu"])
def cuda(request, monkeypatch):
    return use(request.param, monkeypatch)


@pytest.fixture
def emulated(monkeypatch):
    return use("emulator", monkeypatch)


@pytest.fixture
def last_logits(monkeypatch):
    """Makes passes of any prompt, and returns a function that gives the logits of the latest window."""
    backends, real = [], Backend.__init__
    monkeypatch.setattr(Backend, "__init__", lambda backend, *rest: (backends.append(backend), real(backend, *rest))[1])
    monkeypatch.setattr(scheduling, "_MOST_BY_WINDOWS", 1)
    return lambda: backends[-1].logits(1)[0]


@pytest.fixture(scope="session", autouse=True)
def own_settings():
    """The developer's own variables and cache stay out of the tests."""
    for name in [name for name in os.environ if name.startswith("STRATA_")]:
        del os.environ[name]
    import_paths = [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]  # child processes import `support` too
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, import_paths))
    os.environ["STRATA_CACHE"] = str(Path(__file__).parents[1] / "build/cache")
    os.environ["STRATA_EXPERT_PROFILE_SAVE"] = "off"
    os.environ["STRATA_PREFILL"] = "0"  # their kernels take long to build, and test_prompts.py turns them on
    scheduling._MOST_BY_WINDOWS = 64  # the oracles have 80 tokens


@pytest.fixture(scope="session", autouse=True)
def as_card(request, own_settings):
    if card := CARDS.get(request.config.getoption("--as-card")):

        class Device(driver.Device):
            def __init__(self):
                super().__init__()
                self.card = attrs.evolve(card, free_bytes=self.card.free_bytes)

        driver.Device, compiler.compile_cubin = Device, functools.partial(compiler.compile_cubin, as_ptx=True)
        os.environ["STRATA_CACHE"] += "/ptx"


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {name: tiny_models.write(folder / f"{name}.gguf", name)[0] for name in tiny_models.MODELS}
