"""Finds a file of the hub on this machine, under whatever name, so that it need not be downloaded again.

Every quant of ISTA's has the same 29 GB shard, for example, and all of them use one draft layer.
"""

import logging
import os
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub.constants

from strata.files.hub_name import models_folder
from strata.files.links import write_link
from strata.files.repo import RemoteFile, Repo

log = logging.getLogger(__name__)


def _of_size(folder: Path, pattern: str, size_bytes: int) -> Iterator[Path]:
    """Yields the matching files of this size, and of several names for one file only the first."""
    seen = set()
    for path in sorted(folder.glob(pattern)):
        try:
            status = path.stat()
        except OSError:
            continue
        if status.st_size == size_bytes and (status.st_dev, status.st_ino) not in seen:
            seen.add((status.st_dev, status.st_ino))
            yield path


def reuse_copy(repo: Repo, file: RemoteFile, target: Path) -> bool:
    """Makes an intact copy of `file` stand for `target`, and returns whether there was one. Raises OSError.

    A copy in Strata's cache gets a hard link, so that either model can be removed. A copy in Hugging Face's cache gets
    a link file, and stays that cache's to keep or to drop.
    """
    for path in _of_size(models_folder(), f"*/*/*/**/*{target.suffix}", file.size_bytes):
        if repo.is_copy(file, path):
            try:
                os.link(path, target)
            except OSError as error:
                log.warning("%s is the same as %s, but cannot be shared: %s", target.name, path, error.strerror)
                break
            log.info("%s is shared with %s", target.name, path.parent)
            return True

    hub_cache = Path(huggingface_hub.constants.HF_HUB_CACHE)
    for path in _of_size(hub_cache, f"models--*/snapshots/**/*{target.suffix}", file.size_bytes):
        if repo.is_copy(file, path):
            write_link(target, path)
            log.info("%s is used where it is, in %s", target.name, path.parent)
            return True
    return False
