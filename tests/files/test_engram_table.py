"""DeepSeek's files as they are published, in a folder and on the mock hub."""

import shutil
from pathlib import Path

import attrs
import pytest

from strata import SetupError
from strata.api.cli.main import main
from strata.benchmarks.gguf_layout import lay_out
from strata.files.engram import OLD_LAYOUT_KEY, PUBLISHED_TABLE, TABLE_TENSOR
from strata.files.hub_name import ISTA_DEEPSEEK, ISTA_DEEPSEEK_CODER, UNSLOTH_DEEPSEEK
from strata.files.shards import open_model
from strata.kernels.formats import FORMATS
from support.mock_hub import FILE_BYTES, HEADER_READ_BYTES, gguf_files

F32 = FORMATS["F32"]
TABLE = (TABLE_TENSOR, (FILE_BYTES // 4,), F32)
UNKNOWN_FORMAT = attrs.evolve(F32, id=26)  # GGUF's I32


def contents(name, shards, **metadata):
    """Returns a model's files by name. Their bytes differ from those of a model with another name only in the first."""
    layouts = lay_out(Path(name), {"general.architecture": "deepseek41", "general.name": name, **metadata}, shards)
    return {layout.path.as_posix(): layout.header.ljust(layout.size_bytes, b"\1") for layout in layouts}


def quant(name, table=TABLE):
    """Returns a quant's three shards, of which the first has only metadata."""
    return contents(name, [[], [("blk.0.attn_norm.weight", (8,), F32)], [table]])


def as_ista_publishes(name):
    *shards, (_, table) = quant(name).items()
    return dict(shards) | {PUBLISHED_TABLE: table}


def old_layout(name):
    return contents(
        name, [[("blk.0.a", (8,), F32), ("engram_token_map", (8,), UNKNOWN_FORMAT)]], **{OLD_LAYOUT_KEY: "x"}
    )


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)


@pytest.fixture
def strata(capsys):
    def run(*arguments, status=0):
        assert main(arguments) == status
        printed = capsys.readouterr()
        return (printed.err if status else printed.out).strip()

    return run


@pytest.mark.parametrize("subfolder", ["", "IQ2_XXS/"])
def test_the_table_is_found_by_its_header_beside_the_shards_or_one_folder_up(tmp_path, monkeypatch, subfolder):
    write(tmp_path, as_ista_publishes(f"{subfolder}m.gguf"))
    (tmp_path / PUBLISHED_TABLE).rename(tmp_path / "renamed.gguf")
    *_, table_of_four_shards = contents("other.gguf", [[], [], [], [TABLE]]).values()
    drafter = gguf_files("dspark.gguf", metadata={"general.architecture": "dflash"})
    write(tmp_path, {"a.gguf": table_of_four_shards, "mmproj-b.gguf": b"no GGUF", **drafter})
    monkeypatch.chdir(tmp_path / subfolder)
    assert open_model(Path()).tensors[TABLE_TENSOR].path.samefile(tmp_path / "renamed.gguf")


def test_a_missing_table_is_named_as_it_is_published(tmp_path):
    write(tmp_path, as_ista_publishes("a/m.gguf") | quant("a/other.gguf"))
    (tmp_path / PUBLISHED_TABLE).unlink()
    with pytest.raises(SetupError, match=f"shard 3 of 3.*{PUBLISHED_TABLE}"):
        open_model(tmp_path / "a/m-00001-of-00003.gguf")


def test_a_table_that_is_cut_short_is_refused(tmp_path):
    files = as_ista_publishes("m.gguf")
    write(tmp_path, files | {PUBLISHED_TABLE: files[PUBLISHED_TABLE][:-1]})
    with pytest.raises(SetupError, match=f"{PUBLISHED_TABLE} is cut short"):
        open_model(tmp_path)


def test_the_old_layout_is_told_how_to_upgrade(tmp_path):
    write(tmp_path, old_layout("m.gguf"))
    with pytest.raises(SetupError, match=r"before 27 October 2026.*python convert_ds41_upstream\.py"):
        open_model(tmp_path)


def test_a_pull_brings_the_table_once_for_all_quants(hub, strata):
    tower = gguf_files("mmproj-BF16.gguf", metadata={"general.architecture": "clip"})
    hub.other_repos = {
        ISTA_DEEPSEEK: as_ista_publishes("D-IQ2_XXS.gguf") | as_ista_publishes("D-IQ2_XS.gguf") | tower,
        ISTA_DEEPSEEK_CODER: as_ista_publishes("IQ2_XXS/D-Coder-IQ2_XXS.gguf"),
    }
    first = open_model(Path(strata("pull", "deepseek-IQ2_XS")))
    table = first.tensors[TABLE_TENSOR].path
    assert first.name == "D-IQ2_XS"
    assert table.read_bytes() == hub.other_repos[ISTA_DEEPSEEK][PUBLISHED_TABLE]

    hub.sent_bytes = 0
    coder = Path(strata("pull", "DeepSeek-coder"))
    assert hub.sent_bytes < 2 * HEADER_READ_BYTES
    assert open_model(coder).tensors[TABLE_TENSOR].path.samefile(table)
    listing = strata("list")
    assert listing.count("shared") == 2
    assert "incomplete" not in listing

    hub.requests = 0
    strata("rm", "deepseek-IQ2_XS")
    assert not table.exists()
    assert Path(strata("pull", "deepseek-coder")) == coder
    assert hub.requests == 0

    open_model(coder).tensors[TABLE_TENSOR].path.unlink()
    assert "incomplete" in strata("list")
    assert TABLE_TENSOR in open_model(Path(strata("pull", "deepseek-coder"))).tensors


def test_a_table_in_hugging_faces_cache_is_used_where_it_is(hub, strata, tmp_path):
    hub.files = as_ista_publishes("m.gguf")
    snapshot = tmp_path / f"hf/hub/models--own--model/snapshots/{'a' * 40}"
    snapshot.mkdir(parents=True)
    write(snapshot, {PUBLISHED_TABLE: hub.files[PUBLISHED_TABLE]})
    folder = Path(strata("pull", "own/model"))
    assert hub.sent_bytes < 2 * HEADER_READ_BYTES
    assert TABLE_TENSOR in open_model(folder).tensors
    shutil.rmtree(snapshot)
    assert TABLE_TENSOR in open_model(Path(strata("pull", "own/model"))).tensors


def test_unsloths_shards_need_no_search(hub, strata):
    drafter = gguf_files("dspark-D-Q8_0.gguf", metadata={"general.architecture": "dflash"})
    hub.other_repos = {
        UNSLOTH_DEEPSEEK: quant("UD-IQ1_M/D-UD-IQ1_M.gguf") | quant("UD-IQ1_S/D-UD-IQ1_S.gguf") | drafter
    }
    assert open_model(Path(strata("pull", "deepseek-UD-IQ1_M"))).name == "D-UD-IQ1_M"


REFUSED = {
    "convert_ds41_upstream.py": old_layout("m.gguf"),
    "lacks the shard m-00003-of-00003.gguf": dict(list(quant("m.gguf").items())[:2]),
    "weight type 26, which Strata does not know": quant("m.gguf", table=(*TABLE[:2], UNKNOWN_FORMAT)),
}


@pytest.mark.parametrize("says, files", REFUSED.items(), ids=["old layout", "no table", "unknown type"])
def test_what_cannot_run_is_refused_before_its_download(hub, strata, tmp_path, says, files):
    hub.files = files
    assert says in strata("pull", "own/model", status=1)
    assert not list(tmp_path.glob("cache/**/*.gguf*"))
