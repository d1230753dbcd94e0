"""`strata models`: its sizes are the published ones, and its plans are those of a start."""

import attrs
import pytest

from strata import SetupError
from strata.api.cli.catalog import show
from strata.benchmarks.flash_next import metadata
from strata.files.hub_name import LISTED
from strata.kernels.formats import FORMATS
from strata.kernels.sizes import GIB
from strata.machine import ram
from strata.planning import catalog, flash_next, memory, published
from strata.planning.card import Gpus
from strata.planning.fitting import Fitter
from strata.planning.graphs import plan_graphs
from strata.planning.published_deepseek import DEEPSEEK_FILES
from strata.settings.fields import Settings
from support.devices import CARDS, RADEONS, plan
from support.emulator import EmulatedDevice
from support.tiny_models import write_sparse

FILES = {file.name: file for file in published.PUBLISHED}
HEADER_BYTES = 11_024_256 + 192  # of ISTA's two shards


@pytest.fixture(autouse=True)
def plenty_of_ram(monkeypatch):
    monkeypatch.setattr(ram, "available_ram_bytes", lambda model_files=None: 256 * GIB)


def size_bytes(name, part=""):
    tensors = published.header(name, FILES[name].quant).tensors.values()
    return sum(tensor.size_bytes for tensor in tensors if part in tensor.name)


def test_the_types_add_up_to_the_published_sizes():
    experts = {"Q2_0": 33_973_862_400, "IQ2_XS": 35_454_976_000, "IQ3_XXS": 42_912_972_800, "IQ3_S": 50_292_326_400}
    for name, expected in (experts | {"IQ1_M": experts["IQ3_S"] // 2}).items():
        assert size_bytes(name, "_exps") == expected
        assert abs(size_bytes(name) + HEADER_BYTES - FILES[name].size_bytes) < (1 if name == "IQ3_XXS" else 2e6)
    assert round(size_bytes("UD-Q4_K_XL") / 1e9, 1) == 111.3


@pytest.mark.parametrize(
    "given",
    [
        {"vram": 7, "ram": 40, "kv": "k8v4", "max_context": 65536, "kv_resident": 8192},
        pytest.param({"vram": 4.9, "max_context": 8192}, marks=pytest.mark.slow),
        {"device": "cpu"},
    ],
)
def test_the_plan_is_that_of_a_start(tmp_path, given):
    entries = list(flash_next.Tensors(published.IQ3_XXS).model())
    path = write_sparse(tmp_path / "m.gguf", metadata(48, 512, [7] * 16), entries)
    draft = [(tensor.name, tensor.shape, tensor.format) for tensor in published.draft_header().tensors.values()]
    write_sparse(tmp_path / "mtp-m.gguf", metadata(48, 512, [7] * 16, draft=True), draft)
    start = plan(path, **{"device": "emulator", "mtp": "auto", **given})
    fit = catalog.fit(FILES["IQ3_XXS"], start.settings, tuple(stage.card for stage in start.stages), start.ram_bytes)
    assert fit.placement.uses == memory.describe(start.program, start.plan, start.ram_bytes)
    assert fit.placement.has_draft_layer == (given.get("vram") != 4.9)


@pytest.mark.parametrize(
    "given, says",
    [
        ({"vram": 24, "ram": 64}, "GSQ-RCO-GGUF:IQ3_S"),
        ({"vram": 12, "ram": 47}, "GSQ-RCO-GGUF:IQ3_XXS"),
        ({"vram": 12, "ram": 30}, "Coder-GGUF:IQ1_M"),
        ({"ram": 16}, "GSQ-RCO-GGUF:Q2_0"),
        ({"vram": 4}, "before any expert, but --vram is 4"),
    ],
)
def test_the_recommendation_follows_the_machine(capsys, given, says):
    show(Settings(device="cpu", **given), Gpus(EmulatedDevice), [*published.RANKED, FILES["Q8_0"]])
    assert says in capsys.readouterr().out.splitlines()[-1]


def test_the_draft_layer_has_the_published_size():
    """Unsloth's full Q8_0 file also has an embedding and a head in Q8_0."""
    copies_bytes = 2 * FORMATS["Q8_0"].bytes_for(flash_next.WIDTH * flash_next.VOCABULARY)
    draft_bytes = sum(tensor.size_bytes for tensor in published.draft_header().tensors.values())
    assert abs(draft_bytes + copies_bytes + HEADER_BYTES - 4_137_429_120) < 1e6


def test_every_listed_name_is_a_published_file():
    assert LISTED.keys() == {file.name.upper() for file in (*published.PUBLISHED, *DEEPSEEK_FILES)}


def test_ram_plans_for_a_larger_machine_than_this(monkeypatch, capsys):
    monkeypatch.setattr(ram, "available_ram_bytes", lambda: 8 * GIB)
    show(Settings(device="cpu", vram=24, ram=62), Gpus(EmulatedDevice), [FILES["IQ3_S"]])
    printed = capsys.readouterr().out
    assert "with 62.0 GiB of RAM" in printed
    assert "short of RAM" not in printed


def test_a_smaller_kv_format_gives_a_longer_context(capsys):
    for kv, longest in {"fp16": "65,536", "q4_0": "262,144"}.items():
        show(Settings(device="cpu", vram=7, kv=kv), Gpus(EmulatedDevice), [FILES["Q2_0"]])
        assert f"69.2 {longest:>9}" in capsys.readouterr().out


def test_a_context_beyond_the_models_is_refused():
    with pytest.raises(SetupError, match="has a context of 1,048,576 tokens"):
        show(Settings(device="cpu", max_context=2_000_000), Gpus(EmulatedDevice))


@pytest.mark.parametrize("file", DEEPSEEK_FILES, ids=lambda file: file.name)
def test_deepseeks_types_add_up_to_the_published_sizes(file):
    tensor_bytes = sum(tensor.size_bytes for tensor in file.header().tensors.values())
    assert abs(tensor_bytes - file.size_bytes) < (1e9 if "UD" in file.name else 1e7)


def test_a_million_tokens_leave_only_deepseek(capsys):
    coder = next(file for file in DEEPSEEK_FILES if file.name == "deepseek-Coder")
    show(Settings(device="cpu", vram=24, ram=96, max_context=1_000_000), Gpus(EmulatedDevice), [FILES["Q2_0"], coder])
    printed = capsys.readouterr().out
    (line,) = (line for line in printed.splitlines() if coder.name in line)
    assert line.split()[1:3] == ["182.7", "1,048,576"]
    assert line.endswith(coder.remark)
    assert "Q2_0" not in printed


@pytest.mark.slow
@pytest.mark.parametrize("card", [CARDS[75], CARDS[86], RADEONS["gfx1100"]], ids=lambda card: card.target)
def test_every_launch_of_every_listed_file_fits_a_small_card(card):
    card = attrs.evolve(card, free_bytes=22 * GIB)
    for file in [*published.PUBLISHED, *DEEPSEEK_FILES]:
        fit = Fitter(file.header(), Settings(), (card,), 512 * GIB).fit(32768, file.draft_header())
        launches = [launch for graph in plan_graphs(fit.program, card).values() for launch, _ in graph]
        launches += [one.launch for step in fit.prefills[0].device_steps() for one in step.launches(card)]
        assert max(launch.shared_bytes for launch in launches) <= card.shared_bytes, file.name
