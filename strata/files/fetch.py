"""Fills a folder of the cache from the hub: with a model, which is converted if need be, a draft layer or a tower.

These functions block, and call `check_cancelled` often. Whatever that raises passes through, and the next call resumes.
Failures raise SetupError. Processes that want the same folder take turns.
"""

import contextlib
import json
import logging
import re
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from strata.errors import SetupError
from strata.files import engram
from strata.files.convert import SOURCE_FILES, can_convert, convert
from strata.files.download import download
from strata.files.gguf_header import unknown_type_error
from strata.files.hub_name import DRAFT_FOLDER, SOURCES, HubName
from strata.files.links import followed, remove_with_link
from strata.files.repo import HUB_ERRORS, Repo
from strata.files.retries import POLL_S, first_line
from strata.files.roles import Outline, Role
from strata.files.selection import RepoContents
from strata.files.shards import (
    files_in,
    holds_whole_draft_layer,
    holds_whole_model,
    holds_whole_tower,
    is_whole,
    shard_paths,
    tower_files,
)
from strata.files.store import LOCK
from strata.kernels.system.file_lock import locked

log = logging.getLogger(__name__)
_SAFETENSORS_NAME = re.compile(r"model.*\.safetensors")
_FETCH_ERRORS: tuple[type[Exception], ...] = (OSError, *HUB_ERRORS)
_CONVERTED_QUANT = "Q8_0"


def fetch_model(
    name: HubName, folder: Path, architectures: Collection[str] | None, check_cancelled: Callable[[], None]
) -> None:
    """Fetches or repairs a model. One that has none of the `architectures` is refused before its download."""
    with _filling(folder, f"{name} is no local path, and fetching it from Hugging Face", check_cancelled):
        if holds_whole_model(folder):
            return
        contents = RepoContents(Repo(name.repo, check_cancelled))
        chosen = contents.model(name.quant)
        if chosen is None:
            _convert_checkpoint(contents.repo, name.quant, folder)
            return
        if architectures is not None:
            _check_architecture(contents, chosen, architectures)
            _check_deepseek(contents, chosen)
        _download_whole(contents, chosen, folder, files_in(folder, Role.MODEL))


def fetch_draft_layer(
    model: Outline, sources: Sequence[HubName], folder: Path, check_cancelled: Callable[[], None]
) -> bool:
    """Fetches or repairs a draft layer for `model` from the first source that has one. Returns whether any had."""
    action = f"Fetching a draft layer from {' or '.join(map(str, sources))} on Hugging Face"
    with _filling(folder, action, check_cancelled):
        if holds_whole_draft_layer(folder):
            return True
        for source in sources:
            contents = RepoContents(Repo(source.repo, check_cancelled))
            if chosen := contents.draft_layer(model, source.quant):
                target = folder / DRAFT_FOLDER
                _download_whole(contents, chosen, target, files_in(target, Role.DRAFT_LAYER))
                return True
        return False


def fetch_tower(repo: str, folder: Path, check_cancelled: Callable[[], None]) -> bool:
    """Fetches or repairs the vision tower of a model's repo. Returns whether that has one."""
    with _filling(folder, f"Fetching a vision tower from {repo} on Hugging Face", check_cancelled):
        if holds_whole_tower(folder):
            return True
        contents = RepoContents(Repo(repo, check_cancelled))
        if chosen := contents.tower():
            _download_whole(contents, chosen, folder, tower_files(folder))
        return chosen is not None


@contextlib.contextmanager
def _filling(folder: Path, action: str, check_cancelled: Callable[[], None]) -> Iterator[None]:
    """Holds a folder's lock, and turns the block's failures into a SetupError that begins with `action`."""
    has_waited = False

    def wait() -> None:
        nonlocal has_waited
        if not has_waited:
            log.info("waiting for another process that is fetching into %s", folder)
        has_waited = True
        check_cancelled()
        time.sleep(POLL_S)

    try:
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder / LOCK, wait):
            yield
    except _FETCH_ERRORS as error:
        raise SetupError(
            f"{action} into {folder} failed: {first_line(error)}. "
            "Check the name, the network and the free space, then run again: the download resumes."
        ) from None


def _check_architecture(contents: RepoContents, chosen: str, architectures: Collection[str]) -> None:
    architecture = contents.outline_of(chosen).architecture
    if architecture not in architectures:
        raise SetupError(
            f"{chosen} in {contents.repo.name} has the architecture {architecture!r:.60}, which Strata does not know, "
            f"so it was not downloaded. Use a model of one of these: {', '.join(architectures)}."
        )


def _check_deepseek(contents: RepoContents, chosen: str) -> None:
    """Refuses the published files of DeepSeek's that Strata cannot read, which would be hundreds of GB in vain."""
    outline = contents.outline_of(chosen)
    if outline.architecture != engram.ARCHITECTURE:
        return
    if outline.has_old_layout:
        raise engram.old_layout_error(f"{chosen} in {contents.repo.name}")
    for shard in contents.shards_of(chosen).values():
        if record := contents.outline_of(shard.path).unknown_tensor:
            raise unknown_type_error(f"{shard.path} in {contents.repo.name}", record)


def _download_whole(contents: RepoContents, chosen: str, folder: Path, broken: Sequence[Path]) -> None:
    """Downloads all shards of a file, in the place of the damaged files of its kind."""
    broken_shards = {shard for file in broken for shard in shard_paths(file)}
    path = download(contents.repo, contents.shards_of(chosen), folder)[chosen]
    for renamed in broken_shards - set(shard_paths(path)):
        remove_with_link(renamed)
    if not is_whole(path):
        raise SetupError(
            f"{contents.repo.name} itself holds a damaged file: {path} matches the hub's checksums, but is no whole "
            "GGUF. Name another quant or repo."
        )


def _convert_checkpoint(repo: Repo, quant: str, folder: Path) -> None:
    """Makes a GGUF file in `folder` from the repo's safetensors."""
    refusal = SetupError(f"{repo.name} holds no {quant or 'usable'} GGUF file. Name a repo that has the model as GGUF.")
    weights = [name for name in repo.files if _SAFETENSORS_NAME.fullmatch(name)]
    if quant not in ("", _CONVERTED_QUANT) or not weights or not repo.files.keys() >= set(SOURCE_FILES):
        raise refusal
    if not can_convert(_remote_config(repo)):
        raise refusal

    sources = download(repo, {name: repo.files[name] for name in (*SOURCE_FILES, *weights)}, folder / SOURCES)
    target = folder / f"{PurePosixPath(repo.name).name}-{_CONVERTED_QUANT}.gguf"
    log.info("converting %s to %s, once", repo.name, _CONVERTED_QUANT)
    convert({name: followed(path) for name, path in sources.items()}, target, repo.check_cancelled)


def _remote_config(repo: Repo) -> dict[str, Any]:
    """Reads the repo's config.json, to decide on the download. It is empty if the file is no JSON object."""
    file = repo.files["config.json"]
    try:
        config = json.loads(b"".join(repo.read(file, 0, file.size_bytes)))
    except ValueError:
        return {}
    return config if isinstance(config, dict) else {}
