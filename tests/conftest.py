import functools
import os
from pathlib import Path

import emulator
import pytest
import tiny_models

from strata.kernels import driver

DATA = Path(__file__).parent / "data"


def pytest_addoption(parser):
    parser.addoption(
        "--fixtures-from", type=Path, help="a folder of further models, NAME*.gguf, each with its NAME.npz"
    )
    parser.addoption("--granite", action="store_true", help="also test the real default model, a 2.7 GB download")


@functools.cache
def has_gpu():
    try:
        driver.Device().close()
    except driver.CudaError:
        return False
    return True


def use(kind, monkeypatch):
    """Returns the value of the `device` setting."""
    if kind == "gpu" and not has_gpu():
        pytest.skip("no GPU")
    if kind == "emulator":
        monkeypatch.setattr(driver, "Device", emulator.Device)
    return "cpu" if kind == "cpu" else "cuda"


@pytest.fixture(params=["cpu", "emulator", "gpu"])
def device(request, monkeypatch):
    return use(request.param, monkeypatch)


@pytest.fixture(params=["emulator", "gpu"])
def cuda(request, monkeypatch):
    return use(request.param, monkeypatch)


@pytest.fixture
def emulated(monkeypatch):
    return use("emulator", monkeypatch)


@pytest.fixture(scope="session", autouse=True)
def own_settings():
    """The developer's own variables and cache stay out of the tests."""
    for name in [name for name in os.environ if name.startswith("STRATA_")]:
        del os.environ[name]
    os.environ["STRATA_CACHE"] = str(Path(__file__).parents[1] / "build/cache")
    os.environ["STRATA_EXPERT_PROFILE_SAVE"] = "off"


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {name: tiny_models.write(folder / f"{name}.gguf", name)[0] for name in tiny_models.MODELS}
