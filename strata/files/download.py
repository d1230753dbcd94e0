"""Downloads files from a repo into a folder, so that a name there only ever holds a whole and verified file.

Bytes go to NAME.VERSION.part, which outlives the process and is resumed by the next run. The files get their names
together, once each has matched the hub's checksum, so shards of two revisions are never mixed.
"""

import logging
import os
import shutil
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

import attrs
from huggingface_hub.utils import tqdm

from strata.files.copies import reuse_copy
from strata.files.links import followed, remove_with_link
from strata.files.repo import RemoteFile, Repo
from strata.kernels.sizes import MIB
from strata.kernels.system import remove_file, replace_file

log = logging.getLogger(__name__)
_progress_bar: Any = tqdm  # it has no type annotations
_READ_BYTES = MIB
_GB = 1e9  # downloads are counted in decimal units, as the hub shows them
_ATTEMPTS = 2  # the second starts from nothing, in case the fault was in the part that an earlier run had left


@attrs.frozen
class _Download:
    """One file that is to be fetched, and its two places on the drive."""

    file: RemoteFile
    commit: str | None
    partial: Path
    target: Path

    @property
    def missing_bytes(self) -> int:
        present_bytes = self.partial.stat().st_size if self.partial.exists() else 0
        return max(self.file.size_bytes - present_bytes, 0)


def publish(partial: Path, target: Path) -> None:
    """Gives a finished file its name, so that even after a power cut the name never holds half of one."""
    with partial.open("r+b") as file:  # Windows flushes only a file that is open for writing
        os.fsync(file.fileno())
    replace_file(partial, target)


def download(repo: Repo, files: Mapping[str, RemoteFile], folder: Path) -> dict[str, Path]:
    """Makes `folder` hold each of `files`, under the last part of its key, and returns their paths by those keys.

    A file that is there already is kept if it is intact, and one that is elsewhere on this machine is linked. The
    caller holds the folder's lock. Raises OSError or one of HUB_ERRORS, and then leaves what has come for the next run.
    """
    folder.mkdir(parents=True, exist_ok=True)
    targets = {name: folder / PurePosixPath(name).name for name in files}
    lacking = {targets[name]: file for name, file in files.items() if not repo.is_copy(file, followed(targets[name]))}

    # Files of another revision, and damaged ones, go first, since their room may be needed.
    for target in lacking:
        remove_with_link(target)
    downloads = [_plan(repo, file, target) for target, file in lacking.items() if not reuse_copy(repo, file, target)]
    for stale in set(folder.glob("*.part")) - {planned.partial for planned in downloads}:
        stale.unlink()
    _check_room(folder, sum(planned.missing_bytes for planned in downloads))

    for planned in downloads:
        _complete(repo, planned)
    for planned in downloads:
        publish(planned.partial, planned.target)
    return targets


def _plan(repo: Repo, file: RemoteFile, target: Path) -> _Download:
    revision = repo.revision_of(file)
    partial = target.with_name(f"{target.name}.{revision.version}.part")
    return _Download(file=file, commit=revision.commit, partial=partial, target=target)


def _check_room(folder: Path, needed_bytes: int) -> None:
    free_bytes = shutil.disk_usage(folder).free
    if needed_bytes > free_bytes:
        raise OSError(f"it needs another {needed_bytes / _GB:.1f} GB, and {free_bytes / _GB:.1f} GB are free.")


def _complete(repo: Repo, planned: _Download) -> None:
    """Makes a partial file whole and right. Raises OSError, and leaves no partial file, if it keeps coming wrong."""
    name = planned.target.name
    log.info("downloading %s from %s (%.2f GB)", name, repo.name, planned.file.size_bytes / _GB)
    for _ in range(_ATTEMPTS):
        if _append_rest(repo, planned) == planned.file.checksum:
            return
        log.warning("%s does not match the hub's checksum, and is discarded", name)
        remove_file(planned.partial)
    raise OSError(f"{name} came {_ATTEMPTS} times with bytes that do not match the hub's checksum.")


def _append_rest(repo: Repo, planned: _Download) -> str:
    """Appends the bytes that a partial file lacks, and returns the checksum of all that it then holds."""
    file = planned.file
    with planned.partial.open("a+b") as partial:
        _drop_trailing_zeros(partial)
        digest = repo.digest_of(partial, file)
        start = partial.tell()
        # With disable=None, the bar is drawn only on a terminal.
        with _progress_bar(total=file.size_bytes, initial=start, unit="B", unit_scale=True, disable=None) as progress:
            for piece in repo.read(file, start, file.size_bytes, planned.commit):
                partial.write(piece)
                digest.update(piece)
                progress.update(len(piece))
        partial.flush()
        os.fsync(partial.fileno())  # now and not in `publish`, so that the shards get their names at nearly one moment
    return digest.hexdigest()


def _drop_trailing_zeros(partial: BinaryIO) -> None:
    """Cuts off the zeros that a power cut leaves where a file's length reached the drive before its bytes did.

    The checksum would catch them, but only at the price of the whole download. Genuine zeros are just fetched again.
    """
    end = partial.seek(0, os.SEEK_END)
    while end > 0:
        start = partial.seek(max(end - _READ_BYTES, 0))
        kept = partial.read(end - start).rstrip(b"\0")
        end = start + len(kept)
        if kept:
            break
    partial.truncate(end)
