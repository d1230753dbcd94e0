"""`strata pull`, `list` and `rm` against a mock hub, and the draft layer that comes with a model."""

import os
import shutil
import time
from pathlib import Path

import pytest

from strata.api.cli import stored
from strata.api.cli.main import main
from strata.files.hub_name import ISTA, UNSLOTH
from strata.files.shards import draft_files, open_model, tower_files
from strata.kernels.system.file_lock import locked
from strata.planning import flash_next
from support import tiny_models
from support.mock_hub import FILE_BYTES, HEADER_READ_BYTES, gguf_files, hub_in_place

FLASH_NEXT = {"general.architecture": "qwen4exp", "qwen4exp.embedding_length": flash_next.WIDTH}
SHARED_DRAFT = "MTP/mtp-Next-shared-Q8_0.gguf"
LOOKS_BYTES = 4 * HEADER_READ_BYTES


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: None)
    monkeypatch.setattr(stored, "_GB", FILE_BYTES)  # so that each file counts as 1.0 GB
    with hub_in_place(tmp_path) as hub:
        yield hub


@pytest.fixture
def strata(capsys):
    """Runs the command, and returns what it printed."""

    def run(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        printed = capsys.readouterr()
        return printed.out if status == 0 else printed.err

    return run


def draft_layer(name, seed):
    return gguf_files(name, seed=seed, layer=48, metadata=FLASH_NEXT | {"qwen4exp.nextn_predict_layers": 1})


@pytest.fixture
def published(hub):
    """The hub with two quants of ISTA's, whose second shards are the same, and with Unsloth's draft layers."""
    ista = {}
    for seed, quant in enumerate(["IQ3_S", "Q2_0"]):
        shards = gguf_files(f"{quant}/Next-{quant}.gguf", shards=2, seed=seed, metadata=FLASH_NEXT)
        _, table = gguf_files(shards=2, seed=9).values()
        ista |= shards | {list(shards)[1]: table}
    unsloth = gguf_files("Next-UD-Q2_0.gguf", seed=2, metadata=FLASH_NEXT)
    for seed, name in enumerate(["MTP/mtp-Next-BF16.gguf", "MTP/mtp-Next-Q8_0.gguf", SHARED_DRAFT], start=3):
        unsloth |= draft_layer(name, seed)
    hub.other_repos = {ISTA: ista, UNSLOTH: unsloth | draft_layer("MTP/mtp-Next-shared-Q4_K_M.gguf", seed=6)}
    return hub


def pulled(strata, *arguments):
    return Path(strata("pull", *arguments).strip())


def put_in_hugging_faces_cache(tmp_path, repo, files):
    snapshot = tmp_path / f"hf/hub/models--{repo.replace('/', '--')}/snapshots/{'a' * 40}"
    for name, data in files.items():
        (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
        (snapshot / name).write_bytes(data)
    return snapshot


def test_a_pull_of_istas_file_brings_unsloths_shared_draft_layer(published, strata):
    folder = pulled(strata, "IQ3_S")
    assert open_model(folder).name == "Next-IQ3_S"
    assert [file.read_bytes() for file in draft_files(folder)] == [published.other_repos[UNSLOTH][SHARED_DRAFT]]
    published.requests = 0
    assert pulled(strata, f"hf.co/{ISTA.lower()}:iq3_s") == folder
    assert pulled(strata, f"https://huggingface.co/{ISTA}/blob/main/IQ3_S/Next-IQ3_S-00001-of-00002.gguf") == folder
    assert published.requests == 0


def test_a_pull_brings_the_vision_tower_in_16_bits_and_repairs_it(published, strata):
    ista = published.other_repos[ISTA]
    for seed, kind in enumerate(["Q8_0", "BF16", "F32"], start=20):
        ista |= gguf_files(f"mmproj-Next-{kind}.gguf", seed=seed, metadata={"general.architecture": "clip"})
    assert not tower_files(pulled(strata, "IQ3_S", "--mmproj", "off"))
    (tower,) = tower_files(pulled(strata, "IQ3_S"))
    assert tower.read_bytes() == ista["mmproj-Next-BF16.gguf"]
    published.requests = 0
    pulled(strata, "IQ3_S")
    assert published.requests == 0
    os.truncate(tower, FILE_BYTES // 2)
    assert tower_files(pulled(strata, "IQ3_S")) == [tower]
    assert tower.read_bytes() == ista["mmproj-Next-BF16.gguf"]
    strata("rm", "IQ3_S")
    assert not tower.exists()


def test_quants_share_their_files_until_the_last_is_removed(published, strata, tmp_path):
    pulled(strata, "IQ3_S")
    published.sent_bytes = 0
    second = pulled(strata, "Q2_0")
    assert published.sent_bytes <= FILE_BYTES + LOOKS_BYTES
    assert strata("list").splitlines() == [
        f"{ISTA}:IQ3_S     3.0 GB  with a draft layer; 2.0 GB shared",
        f"{ISTA}:Q2_0      3.0 GB  with a draft layer; 2.0 GB shared",
        "",
        f"Together they take 4.0 GB in {tmp_path / 'cache/models'}.",
    ]

    assert "frees 1.0 GB. Other models use another 2.0 GB" in strata("rm", "IQ3_S")
    published.requests = 0
    assert pulled(strata, "Q2_0") == second
    assert published.requests == 0
    (second / "mmproj-F16.gguf").write_bytes(bytes(FILE_BYTES))
    assert "frees 4.0 GB.\n" in strata("rm", f"{ISTA}:q2_0")
    assert not list((tmp_path / "cache/models").iterdir())
    assert "There is no model" in strata("list")


def test_a_model_under_two_names_is_stored_listed_and_removed_as_one(hub, strata):
    hub.files = gguf_files("m-Q4_0.gguf")
    pulled(strata, "own/model:Q4_0")
    pulled(strata, "own/model")
    assert hub.sent_bytes <= FILE_BYTES + LOOKS_BYTES
    assert strata("list").splitlines()[0] == "own/model:Q4_0     1.0 GB  also called own/model"
    assert "frees 1.0 GB" in strata("rm", "own/model", "own/model:Q4_0")
    assert "There is no model" in strata("list")


def test_a_drive_without_hard_links_gets_a_second_copy(published, strata, monkeypatch, caplog):
    def refuse(*_):
        raise PermissionError(1, "Operation not permitted")

    pulled(strata, "IQ3_S")
    monkeypatch.setattr(os, "link", refuse)
    pulled(strata, "Q2_0")
    assert "cannot be shared: Operation not permitted" in caplog.text
    assert "Together they take 6.0 GB" in strata("list")


@pytest.fixture
def tiny(hub, tmp_path):
    """The hub with a model that runs, in two shards, and with its draft layer."""
    shards = tiny_models.write(tmp_path / "m.gguf", "qwen4exp", shards=2)
    hub.files = {shard.name: shard.read_bytes() for shard in shards}
    hub.files["MTP/head-Q8_0.gguf"] = tiny_models.write_draft(tmp_path / "draft").read_bytes()
    for shard in shards:
        shard.unlink()
    return hub


def test_a_start_drafts_from_files_in_hugging_faces_cache_and_rm_leaves_them(tiny, strata, tmp_path, caplog):
    snapshot = put_in_hugging_faces_cache(tmp_path, "own/model", tiny.files)
    strata("run", "-m", "own/model", "Hi", "--device", "cpu", "--max-tokens", 4)
    assert "from head-Q8_0.gguf" in caplog.text
    assert sum(path.stat().st_size for path in (tmp_path / "cache/models").rglob("*.gguf*")) < 1000
    assert "in Hugging Face's cache" in strata("list")
    assert "stay in Hugging Face's cache" in strata("rm", "own/model")
    assert all((snapshot / name).read_bytes() == data for name, data in tiny.files.items())


def test_a_file_that_hugging_faces_cache_has_wrong_or_has_dropped_is_downloaded(hub, strata, tmp_path):
    hub.files = gguf_files(shards=2)
    first, second = hub.files
    snapshot = put_in_hugging_faces_cache(tmp_path, "own/model", hub.files | {second: hub.files[second][:-1] + b"\0"})
    folder = pulled(strata, "own/model")
    assert sorted(path.name for path in folder.glob("[!.]*")) == [first + ".link", second]
    shutil.rmtree(snapshot)
    assert "incomplete" in strata("list")
    pulled(strata, "own/model")
    assert {path.name: path.read_bytes() for path in folder.glob("[!.]*")} == hub.files


def test_mtp_takes_a_repo_for_a_local_model(tiny, strata, tmp_path):
    (model,) = tiny_models.write(tmp_path / "local.gguf", "qwen4exp")
    check = ["check", "-m", model, "--device", "cpu", "--mtp"]
    assert "from head-Q8_0.gguf" in strata(*check, "own/model")
    assert strata("list").splitlines()[0].split(maxsplit=3)[::3] == ["own/model:MTP", "a draft layer"]
    tiny.requests = 0
    assert "from head-Q8_0.gguf" in strata(*check, "own/model:MTP")
    assert tiny.requests == 0
    assert "own/model:Q4_0 holds no draft (MTP) layer" in strata(*check, "own/model:Q4_0", status=1)
    strata("rm", "own/model:MTP")


def test_the_draft_layer_beside_a_quants_folder_is_found_and_the_best_is_taken(strata, tmp_path, monkeypatch):
    for folder in ("MTP", "Q2_0"):
        (tmp_path / folder).mkdir()
    tiny_models.write(tmp_path / "Q2_0/m.gguf", "qwen4exp")
    for quant in ("BF16", "Q8_0", "shared-BF16", "shared-Q8_0"):
        tiny_models.write_draft(tmp_path / f"MTP/mtp-m-{quant}.gguf")
    monkeypatch.chdir(tmp_path / "Q2_0")
    for mtp in ("auto", "."):
        assert "from mtp-m-shared-Q8_0.gguf" in strata("check", "-m", "m.gguf", "--device", "cpu", "--mtp", mtp)


def test_a_folder_of_the_first_release_opens_without_a_network_and_gets_its_draft_layer(tiny, strata, tmp_path, caplog):
    folder = tmp_path / "cache/models/own/model/default"
    folder.mkdir(parents=True)
    for name in list(tiny.files)[:2]:
        (folder / name).write_bytes(tiny.files[name])
    check = ["check", "-m", "own/model", "--device", "cpu"]
    tiny.refusals["list"] = [(403, {})]
    assert "by prompt lookup only" in strata(*check)
    assert "which `strata pull own/model` will fetch" in caplog.text
    tiny.requests = 0
    strata(*check)
    assert tiny.requests == 0

    tiny.refusals["list"] = [(403, {})]
    assert "403" in strata("pull", "own/model", status=1)
    os.utime(folder / ".draft-layer-failed", (0, 0))
    assert "from head-Q8_0.gguf" in strata(*check)


@pytest.mark.parametrize(
    "metadata, options",
    [
        (FLASH_NEXT, ["--mtp", "off"]),
        (FLASH_NEXT | {"qwen4exp.nextn_predict_layers": 1}, []),
        (FLASH_NEXT | {"qwen4exp.embedding_length": 96}, []),
    ],
    ids=["turned off", "the model has its own", "another model"],
)
def test_no_draft_layer_is_fetched_in_vain(published, strata, metadata, options):
    published.files = gguf_files(metadata=metadata) | draft_layer("mtp-Next.gguf", seed=1)
    assert not draft_files(pulled(strata, "own/model", *options))
    assert published.sent_bytes <= FILE_BYTES + LOOKS_BYTES


def test_a_search_that_found_no_draft_layer_is_not_repeated_at_a_start(tiny, strata):
    del tiny.files["MTP/head-Q8_0.gguf"]
    pulled(strata, "own/model")
    tiny.requests = 0
    strata("check", "-m", "own/model", "--device", "cpu")
    assert tiny.requests == 0


def test_another_architecture_is_refused_before_its_download(hub, strata):
    hub.files = gguf_files(shards=2, metadata={"general.architecture": "llama"})
    assert "has the architecture 'llama'" in strata("pull", "own/model", status=1)
    assert hub.sent_bytes <= HEADER_READ_BYTES
    assert "There is no model" in strata("list")


def test_an_interrupted_pull_is_listed_and_can_be_removed(hub, strata):
    hub.files = gguf_files()
    hub.fails_from_byte = 600_000
    strata("pull", "own/model", status=1)
    assert strata("list").splitlines()[0] == "own/model     0.6 GB  incomplete"
    assert "frees 0.6 GB" in strata("rm", "own/model")


def test_rm_removes_nothing_that_it_should_not(hub, strata, tmp_path):
    hub.files = gguf_files("m-Q4_0.gguf")
    folder = pulled(strata, "own/model:Q4_0")
    assert "Name one of own/model:Q4_0" in strata("rm", "own/model", status=1)
    assert "own/other is not in" in strata("rm", "own/model:Q4_0", "own/other", status=1)
    assert "removes nothing else" in strata("rm", folder / "m-Q4_0.gguf", status=1)
    with locked(folder / ".lock", wait=pytest.fail):
        assert "Another process is fetching" in strata("rm", "own/model:Q4_0", status=1)
    assert (folder / "m-Q4_0.gguf").read_bytes() == hub.files["m-Q4_0.gguf"]


def test_a_pull_needs_a_name(strata):
    assert "Name the model to pull" in strata("pull", status=1)
