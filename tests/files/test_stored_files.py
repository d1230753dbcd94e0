"""A full disk or a kill in the middle of a write leaves the old state usable, and no pile of partial files."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from strata.experts.profile import read_profile, write_profile
from strata.kernels.devices.nvrtc import cubins
from strata.kernels.ops.norm import Norm
from strata.kernels.system.whole_file import write_whole
from strata.kernels.threads import never_cancelled
from strata.program.program import Shape
from support.devices import CARDS
from support.file_limit import files_end_at

KERNEL = Norm(width=1024).launches(1, CARDS[86])[0].kernel
# This process ends in the middle of its write, with no more cleaning up than a kill allows.
KILLED_WRITER = """
import os, pathlib, sys
from strata.kernels.system.whole_file import write_whole
from support.file_limit import files_end_at

def end_at_first_error(frame, event, argument):
    if event == "exception" and frame.f_code is write_whole.__code__ and argument[0] is OSError:
        os._exit(9)
    return end_at_first_error

with files_end_at(1000):
    sys.settrace(end_at_first_error)
    write_whole(pathlib.Path(sys.argv[1]), bytes(5000))
"""


def test_kills_leave_the_old_file_and_one_partial_file_until_the_next_write(tmp_path):
    write_whole(tmp_path / "a", b"old")
    for name in "ab":
        assert subprocess.run([sys.executable, "-c", KILLED_WRITER, tmp_path / name]).returncode == 9
    assert sorted(path.read_bytes() for path in tmp_path.iterdir()) == [bytes(1000), b"old"]
    write_whole(tmp_path / "c", b"new")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"a": b"old", "c": b"new"}


def test_writers_at_once_mix_nothing_up(tmp_path):
    contents = {str(n): bytes([n]) * 50_000 for n in range(64)}
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda name: write_whole(tmp_path / name, contents[name]), contents))
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == contents


def test_a_profile_outlives_a_full_disk(tmp_path):
    shape = Shape(layers=4, width=32, streams=1, vocabulary=8, experts=50, used=2)
    path = tmp_path / "profile.bin"
    write_profile(path, shape, np.arange(200), 10)
    with pytest.raises(OSError), files_end_at(100):
        write_profile(path, shape, np.arange(200)[::-1], 10)
    assert read_profile(path, shape).tolist() == list(range(200))
    assert list(tmp_path.iterdir()) == [path]


def test_the_kernel_cache_is_used_and_survives_damage_and_other_versions(tmp_path):
    first = cubins([KERNEL], 86, tmp_path, never_cancelled)
    (stored,) = tmp_path.iterdir()
    inode = stored.stat().st_ino
    whole = stored.read_bytes()
    assert cubins([KERNEL], 86, tmp_path, never_cancelled) == first
    assert stored.stat().st_ino == inode
    for content in (whole[:-100], b"", whole.replace(b"strata cubin 1", b"strata cubin 2")):
        stored.write_bytes(content)
        assert cubins([KERNEL], 86, tmp_path, never_cancelled) == first
        assert stored.read_bytes() == whole != content


def test_a_kernel_cache_that_cannot_be_written_costs_a_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    with files_end_at(1000):
        compiled = [
            cubins([KERNEL], 86, folder, never_cancelled)[KERNEL]
            for folder in (tmp_path / "full", tmp_path / "file/kernels")
        ]
    assert all(cubin.startswith(b"\x7fELF") for cubin in compiled)
    assert not list((tmp_path / "full").iterdir())
    assert caplog.text.count("kernels cannot be kept") == 2
