"""Locks, renames and mappings keep the same promises on every system."""

import contextlib
import ctypes
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from strata.kernels import system
from strata.kernels.system.file_lock import locked
from strata.kernels.system.whole_file import write_whole
from strata.machine.folders import cache_folder
from support.processes import IS_WINDOWS, linux_only

HOLDER = """
import pathlib, sys
from strata.kernels import system
from strata.kernels.system.file_lock import locked

folder = pathlib.Path(sys.argv[1])
with locked(folder / "lock", wait=sys.exit), system.folder_locked(folder):
    print("held", flush=True)
    sys.stdin.read()
"""


def test_locks_keep_another_process_out_until_their_holder_is_killed(tmp_path):
    writer = threading.Thread(target=write_whole, args=[tmp_path / "a", b"new"])
    with subprocess.Popen(
        [sys.executable, "-c", HOLDER, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        assert holder.stdout.readline().strip() == b"held"
        writer.start()
        writer.join(0.2)
        assert not (tmp_path / "a").exists()
        with locked(tmp_path / "lock", wait=holder.kill):
            assert holder.wait(timeout=10) != 0
    writer.join(10)
    assert (tmp_path / "a").read_bytes() == b"new"


def test_a_file_that_a_reader_has_open_for_a_moment_is_replaced_and_removed(tmp_path):
    path = tmp_path / "a"
    write_whole(path, b"old")
    threading.Timer(0.1, path.open("rb").close).start()
    write_whole(path, b"new")
    assert path.read_bytes() == b"new"
    threading.Timer(0.1, path.open("rb").close).start()
    system.remove_file(path)
    assert not list(tmp_path.iterdir())


@linux_only("test_windows.py looks at the access list")
def test_a_private_folder_is_its_owners_alone_even_if_it_was_there(tmp_path):
    (tmp_path / "old").mkdir(0o755)
    for folder in (tmp_path / "old", tmp_path / "parent/new"):
        system.make_private_folder(folder)
        assert folder.stat().st_mode & 0o777 == 0o700


def test_the_cache_is_where_the_system_keeps_caches(tmp_path, monkeypatch):
    monkeypatch.delenv("STRATA_CACHE")
    monkeypatch.setenv("LOCALAPPDATA" if IS_WINDOWS else "XDG_CACHE_HOME", str(tmp_path))
    assert cache_folder() == tmp_path / "strata"


@contextlib.contextmanager
def mappable(path):
    with contextlib.closing(system.MappableFile(path.open("rb"))) as file:
        yield file


@pytest.mark.parametrize(
    "span", [range(1), range(4097, 70_000), range(65_536, 65_537), range(131_000, 200_001)], ids=str
)
def test_any_span_can_be_mapped_and_read_whatever_was_said_to_the_cache(tmp_path, span):
    content = np.random.default_rng(0).bytes(200_001)
    (tmp_path / "a").write_bytes(content)
    with mappable(tmp_path / "a") as file:
        address = file.map(span)
        assert address % system.PAGE_BYTES == span.start % system.PAGE_BYTES
        file.read_ahead(span)
        system.expect_random_faults(range(address, address + len(span)))
        assert ctypes.string_at(address, len(span)) == content[span.start : span.stop]
        system.forget_pages(range(address, address + len(span)))
        file.drop_from_cache(span)
        assert ctypes.string_at(address, len(span)) == content[span.start : span.stop]
        assert not file.has_faulted
    (tmp_path / "a").unlink()  # Windows would refuse if a view or a handle were left.


def test_threads_read_their_own_spans_up_to_the_end_of_the_file(tmp_path):
    content = np.random.default_rng(0).bytes(40_000_000)
    (tmp_path / "a").write_bytes(content)
    spans = [range(7), range(7, 20_000_001), range(20_000_001, 39_000_000), range(39_000_000, 40_000_100)]
    with mappable(tmp_path / "a") as file, contextlib.closing(system.AnonymousMemory(40_000_100)) as copy:
        with ThreadPoolExecutor(len(spans)) as threads:
            list(threads.map(lambda span: file.read_into(copy.address + span.start, span), spans))
        assert ctypes.string_at(copy.address, 40_000_100) == content + bytes(100)


def test_bytes_past_4_gib_are_mapped_and_read(tmp_path):
    span = range((1 << 32) + 70_000, (1 << 32) + 70_004)
    with (tmp_path / "sparse").open("wb") as sparse:
        sparse.seek(span.start)
        sparse.write(b"last")
    copy = ctypes.create_string_buffer(len(span))
    with mappable(tmp_path / "sparse") as file:
        file.read_into(ctypes.addressof(copy), span)
        assert copy.raw == ctypes.string_at(file.map(span), len(span)) == b"last"
    (tmp_path / "sparse").unlink()  # Some file systems store the zeros.
