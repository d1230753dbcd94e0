"""The comparison of versions, and the desktop set-up."""

import json
import os
import subprocess
import sys

import pytest

from strata.benchmarks import desktop, pcie_load
from strata.benchmarks.compare.main import main
from strata.benchmarks.compare.results import Comparison
from strata.benchmarks.compare.rows import DEFAULT_ROWS, group_rows, parse_rows
from strata.benchmarks.compare.turns import turn_order
from strata.benchmarks.compare.versions import parse_version
from strata.errors import StrataError
from support import tiny_models
from support.devices import CARDS, has_gpu

COMPARE = [sys.executable, "-m", "strata.benchmarks.compare"]
OLD = f"old=STRATA_KV=fp16 {sys.executable}"
NEW = f"new={sys.executable}"
STARTUP_SCRIPT = """
import runpy, sys
del sys.argv[0]
print("through the script", file=sys.stderr)
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
"""


def run(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300, **options)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compared")
    tiny_models.write_draft(folder / "mtp-tiny.gguf")
    return tiny_models.write(folder / "tiny.gguf", "qwen4exp")[0]


@pytest.mark.slow
def test_two_versions_take_turns_on_the_desktop(model, tmp_path):
    (tmp_path / "start.py").write_text(STARTUP_SCRIPT)
    result = run(
        *(*COMPARE, model, OLD, NEW, "--desktop", "--startup", f"old={tmp_path}/start.py", "--out", tmp_path),
        *("--device", "cpu", "--max-context", 900, "--rounds", 1, "--runs", 2, "--draft-runs", 1),
        *("--rows", "prompt-4k,ready,decode,drafts-75"),
        env=os.environ | {"STRATA_POOL_WORKERS": "1"},
    )

    # The prompt that does not fit fails its turns, and takes no other row with it.
    assert result.returncode == 1
    assert "new: prompt-4k cannot run: it needs a context of 4,097 tokens" in result.stderr
    saved = json.loads((tmp_path / "compare.json").read_text())
    rows = {row["name"]: row["versions"] for row in saved["rows"]}
    assert rows["prompt-4k@24"]["new"] == {"median": None, "ratio": None, "turns": []}
    for name, runs in {"ready@24": 1, "decode@24": 2, "drafts-75@24": 1}.items():
        old, new = rows[name]["old"], rows[name]["new"]
        assert [len(turn) for turn in old["turns"] + new["turns"]] == [runs, runs]
        assert new["ratio"] == new["median"] / old["median"]
        assert f"{new['ratio']:.3f} |" in result.stdout

    # Each version has a first start, one server for all rows, and one benchmark of drafts.
    logs = [path.read_text() for path in sorted(tmp_path.glob("*.log"))]
    assert ["through the script" in log for log in logs] == [True, False] * 3
    assert "kv = fp16" in logs[2]
    assert "kv = fp16" not in logs[3]
    assert "dependent_launch = 0" in logs[3]
    assert "avx512" not in logs[3]


@pytest.mark.slow
def test_a_model_with_drift_has_rows_of_its_own(tmp_path):
    (path,) = tiny_models.write(tmp_path / "m.gguf", "qwen4exp", metadata={"strata.generated.drift": True})
    options = ("--device", "cpu", "--max-context", 256, "--rounds", 1, "--rows", "ready@12", "--out", tmp_path)
    result = run(*COMPARE, path, OLD, NEW, *options, env=os.environ | {"STRATA_POOL_WORKERS": "1"})
    assert result.returncode == 0
    (row,) = json.loads((tmp_path / "compare.json").read_text())["rows"]
    assert row["name"] == "ready@12+drift"
    assert row["versions"]["new"]["ratio"] > 0


def test_the_desktop_caps_the_shared_memory_of_a_large_card_only():
    class StandIn:
        def __init__(self, architecture):
            self.card = CARDS[architecture]

    desktop.limit_shared_memory(StandIn)
    assert StandIn(90).card.shared_bytes == 99 << 10
    assert StandIn(75).card == CARDS[75]


def test_rows_share_as_few_starts_as_they_can():
    groups = group_rows(parse_rows(f"{DEFAULT_ROWS},decode@24"))
    assert [[row.name for row in group.rows] for group in groups] == [
        ["ready@24", "decode@24", "together@24", "prompt-600@24", "prompt-4k@24", "prompt-32k@24"],
        ["drafts-75@24", "drafts-98@24"],
        ["decode@12"],
        ["decode@all"],
    ]


def test_every_second_round_is_reversed():
    assert "".join(turn_order("ABC", 3)) == "ABCCBAABC"


def test_a_ratio_is_of_the_medians_over_all_turns():
    decode, ready = parse_rows("decode,ready")
    comparison = Comparison(about={}, versions=["a", "b"], rows=[decode, ready])
    for version, values in [("a", [100, 900]), ("b", [300, 310]), ("b", [290]), ("a", [200])]:
        comparison.add_turn(decode, version, values)
    comparison.add_turn(ready, "b", [4])
    lines = [[cell.strip() for cell in line.strip("|").split("|")] for line in comparison.to_markdown().splitlines()]
    assert lines[0] == ["row", "unit", "a", "b", "b / a"]
    assert lines[2:] == [["decode@24", "tok/s", "200.0", "300.0", "1.500"], ["ready@24", "s", "-", "4.00", "-"]]


def test_a_version_comes_from_its_own_path_and_never_from_the_current_folder(tmp_path, monkeypatch):
    for place in ("installed here", "checkout"):
        (tmp_path / place / "strata").mkdir(parents=True)
        (tmp_path / place / "strata/__init__.py").touch()
        (tmp_path / place / "strata/__main__.py").touch()
    monkeypatch.chdir(tmp_path / "checkout")
    version = parse_version(f"old=PYTHONPATH='{tmp_path}/installed here' {sys.executable}")
    assert version.locate() == f"{tmp_path}/installed here/strata"


@pytest.mark.parametrize("command", ["/no/such/python", f"{sys.executable} -S"])
def test_a_version_that_does_not_run_says_why(command):
    with pytest.raises(StrataError, match=r"Version old does not run: .*(No such file|No module named)"):
        parse_version(f"old=PYTHONPATH= {command}").locate()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([OLD], "two or more versions"),
        ([OLD, OLD], "a name of its own"),
        ([OLD, "/usr/bin/python"], "must start with a short name"),
        ([OLD, "new=A=1"], "names no Python interpreter"),
        ([OLD, NEW, "--rows", "decode@0"], "'decode@0' is no row"),
        ([OLD, NEW, "--startup", "older=start.py"], "none of the versions"),
    ],
)
def test_bad_arguments_are_refused(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(["model.gguf", *arguments])
    assert message in capsys.readouterr().err


class CountingDevice:
    """Notes each copy, and closes the parent's end of a pipe after some batches."""

    def __init__(self, batches=None, parent_fd=None):
        self.copies = []
        self.batches_left = batches
        self.parent_fd = parent_fd

    def allocate_shared(self, size_bytes):
        self.size_bytes = size_bytes
        return 1 << 40, 1 << 41

    def allocate(self, size_bytes):
        return 1 << 42

    def queue_copies(self, copies):
        self.copies += copies

    def finish_copies(self):
        if self.batches_left is not None:
            self.batches_left -= 1
            if self.batches_left == 0:
                os.close(self.parent_fd)


def test_the_pcie_load_ends_with_its_parent():
    child_fd, parent_fd = os.pipe()
    device = CountingDevice(batches=3, parent_fd=parent_fd)
    pcie_load.keep_copying(device, deadline_s=3600, parent_fd=child_fd)
    os.close(child_fd)
    offsets = range(0, device.size_bytes, 4 << 20)
    assert device.copies == 3 * [((1 << 42) + offset, (1 << 40) + offset, 4 << 20) for offset in offsets]


def test_the_pcie_load_ends_at_its_deadline(capsys):
    child_fd, parent_fd = os.pipe()
    pcie_load.keep_copying(CountingDevice(), deadline_s=0.01, parent_fd=child_fd)
    os.close(child_fd)
    os.close(parent_fd)
    assert "GB/s while alone" in capsys.readouterr().out


def test_the_pcie_load_copies_or_says_why_not():
    if not has_gpu():
        with pytest.raises(StrataError, match="did not start: the GPU cannot be used"), pcie_load.run_pcie_load(60):
            pass
        return
    with pcie_load.run_pcie_load(60) as load:
        load.require_running()
    with pytest.raises(StrataError, match="has stopped"):
        load.require_running()
