"""The options and fixtures that all tests share."""

import os
import re
from pathlib import Path

import hypothesis
import pytest

from strata.files.shards import open_model
from strata.runtime.backend import Backend
from strata.scheduling import batch
from strata.scheduling.drafting import Drafting
from support import tiny_models
from support.devices import AS_CARD, CARDS, available
from support.emulator import AMD_CARDS

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--as-card", type=int, choices=CARDS, help="run the GPU tests from that card's PTX, within its limits"
    )
    parser.addoption(
        "--fixtures-from", type=Path, help="a folder of further models, NAME*.gguf, each with its NAME.npz"
    )
    parser.addoption("--slow", action="store_true", help="also run the tests that take long without a GPU")
    parser.addoption("--exhaustive", action="store_true", help="with --slow, also what CI has no time for")
    parser.addoption("--soak", type=int, default=300, help="requests of the soak test")
    parser.addoption("--granite", action="store_true", help="also test the real default model, a 2.7 GB download")
    parser.addoption("--long", action="store_true", help="with --granite, also a prompt of 8,000 tokens on the CPU")


def pytest_collection_modifyitems(config, items):
    """Skips the slow and the exhaustive tests without their options. On a GPU they are quick."""
    for item in items:
        parameters = item.name.partition("[")[2]
        is_quick = "gpu" in parameters
        is_slow = item.get_closest_marker("slow") and not is_quick
        is_slow_here = item.get_closest_marker("slow_on_emulator") and "emulator" in parameters
        if (is_slow or is_slow_here) and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip("it needs --slow"))
        is_exhaustive = item.get_closest_marker("exhaustive") and not is_quick and "cpu" not in parameters
        if is_exhaustive and not config.getoption("--exhaustive"):
            item.add_marker(pytest.mark.skip("it needs --exhaustive"))


@pytest.fixture
def is_exhaustive(request):
    return request.config.getoption("--exhaustive")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Lets a stand-in skip its test from inside an engine, as the emulator does on Windows."""
    try:
        return (yield)
    except BaseExceptionGroup as group:
        skip = group.subgroup(pytest.skip.Exception)
        if skip is None:
            raise
        while isinstance(skip, BaseExceptionGroup):
            skip = skip.exceptions[0]
        raise skip from None


def pytest_generate_tests(metafunc):
    """Gives a test that takes `further` each model of --fixtures-from."""
    if "further" not in metafunc.fixturenames:
        return
    folder = metafunc.config.getoption("--fixtures-from")
    files = sorted(folder.glob("*.gguf")) if folder else []
    first_shards = [path for path in files if not re.search(r"mtp|[2-9]-of-", path.name)]
    known = [path for path in first_shards if open_model(path).metadata["general.architecture"] in tiny_models.MODELS]
    metafunc.parametrize("further", known, ids=[path.stem for path in known])


@pytest.fixture(params=["cpu", "emulator", "gpu"])
def device(request):
    return available(request.param)


@pytest.fixture(params=["emulator", "gpu"])
def cuda(request):
    """Is each device that runs the CUDA kernels."""
    return available(request.param)


@pytest.fixture(params=["emulator", "gpu", *(pytest.param(target, marks=pytest.mark.slow) for target in AMD_CARDS)])
def tile_device(request):
    """Is each of those, and each AMD card as well. It is for kernels that use tile.cuh, whose layout differs there."""
    return available(request.param)


@pytest.fixture
def last_logits(monkeypatch):
    """Returns a function that gives the latest window's logits, which no user can see.

    Every prompt is read by a pass meanwhile, since the oracles' prompts are too short to get one.
    """
    backends = []
    construct = Backend.__init__

    def construct_and_keep(backend, *arguments):
        construct(backend, *arguments)
        backends.append(backend)

    monkeypatch.setattr(Backend, "__init__", construct_and_keep)
    monkeypatch.setattr(batch, "_MOST_WINDOWED_TOKENS", 1)
    return lambda: backends[-1].logits(1)[0]


@pytest.fixture
def draft_in_every_window(monkeypatch):
    """Makes the last logits the draft layer's. No tuner can do that, since a reply's last token gets no draft."""
    add_drafts = Drafting.add_drafts

    def always_make_a_draft(drafting, runs):
        return [run._replace(drafts=1) for run in add_drafts(drafting, runs)]

    monkeypatch.setattr(Drafting, "add_drafts", always_make_a_draft)


@pytest.fixture(autouse=True)
def one_layer_in_a_turn(monkeypatch):
    """On a quick machine, a tiny model's whole pass would be one turn, and nothing could come between its layers."""
    monkeypatch.setattr("strata.actors.passes._TURN_S", 0)


@pytest.fixture(scope="session", autouse=True)
def own_settings(request):
    """Keeps the developer's own variables and cache out of the tests, and one test's expert profile out of the next."""
    for name in [name for name in os.environ if name.startswith("STRATA_")]:
        del os.environ[name]
    import_paths = [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]  # Child processes import `support` too.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, import_paths))
    os.environ["STRATA_CACHE"] = str(Path(__file__).parents[1] / "build/cache")
    os.environ["STRATA_EXPERT_PROFILE_SAVE"] = "off"
    os.environ["STRATA_SELF_TEST"] = "0"  # Its own tests turn it on.
    if architecture := request.config.getoption("--as-card"):
        os.environ[AS_CARD] = str(architecture)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Has the path of a tiny model for each architecture."""
    folder = tmp_path_factory.mktemp("models")
    return {name: tiny_models.write(folder / f"{name}.gguf", name)[0] for name in tiny_models.MODELS}
