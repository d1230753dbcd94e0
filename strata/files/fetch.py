"""Chooses the files of a model in a repo on the hub, and downloads or converts them."""

import functools
import itertools
import json
import logging
import re
import time
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub

from strata.errors import SetupError
from strata.files.convert import SOURCE_FILES, can_convert, convert
from strata.files.download import download, is_copy_of
from strata.files.gguf_parser import CutShortError
from strata.files.hub_name import SOURCES, HubName
from strata.files.repo import HUB_ERRORS, RemoteFile, Repo
from strata.files.retries import POLL_S, first_line
from strata.files.roles import Outline, Role, read_outline, role_by_name, role_of
from strata.files.shards import (
    files_in,
    first_shards,
    holds_whole_model,
    is_whole,
    model_name,
    shard_names,
    shard_paths,
)
from strata.kernels.system.file_lock import locked

log = logging.getLogger(__name__)
_SAFETENSORS_NAME = re.compile(r"model.*\.safetensors")
_FETCH_ERRORS: tuple[type[Exception], ...] = (OSError, *HUB_ERRORS)
_CONVERTED_QUANT = "Q8_0"

# A look at a remote header reads this much first, which settles most files, and then doubles what it has.
_FIRST_HEADER_READ_BYTES = 1 << 16


def fill_cache(name: HubName, check_cancelled: Callable[[], None]) -> None:
    """Makes the cache hold the whole model. Raises SetupError, or whatever `check_cancelled` raises."""
    try:
        _fill_cache(name, check_cancelled)
    except _FETCH_ERRORS as error:
        raise SetupError(
            f"{name} is no local path, and fetching it from Hugging Face into {name.folder} failed: "
            f"{first_line(error)}. Check the name, the network and the free space, then run again: "
            "the download resumes."
        ) from None


def _fill_cache(name: HubName, check_cancelled: Callable[[], None]) -> None:
    """Fetches or repairs a model. Processes that want the same model take turns."""
    folder = name.folder
    folder.mkdir(parents=True, exist_ok=True)
    has_waited = False

    def wait() -> None:
        nonlocal has_waited
        if not has_waited:
            log.info("waiting for another process that is fetching into %s", folder)
        has_waited = True
        check_cancelled()
        time.sleep(POLL_S)

    with locked(folder / ".lock", wait):
        if holds_whole_model(folder):
            return
        broken_shards = {shard for model in files_in(folder, Role.MODEL) for shard in shard_paths(model)}
        model = _fetch_model(Repo(name.repo, check_cancelled), name.quant, folder)
        for renamed in broken_shards - set(shard_paths(model)):
            renamed.unlink(missing_ok=True)
        if not is_whole(model):
            raise SetupError(
                f"{name.repo} itself holds a damaged file: {model} matches the hub's checksums, but is no whole GGUF. "
                "Name another quant or repo."
            )


def _fetch_model(repo: Repo, quant: str, folder: Path) -> Path:
    """Puts the repo's model into `folder`, and returns the path of its first shard."""
    chosen = _choose_gguf(repo, quant)
    if chosen is None:
        return _convert_checkpoint(repo, quant, folder)
    shards = [_shard_in(repo, shard) for shard in shard_names(chosen)]
    return download(repo, shards, folder)[chosen]


def _shard_in(repo: Repo, name: str) -> RemoteFile:
    if name not in repo.files:
        raise SetupError(f"{repo.name} lacks the shard {name}. Name another quant or repo.")
    return repo.files[name]


def _choose_gguf(repo: Repo, quant: str) -> str | None:
    """Returns the first shard of the one model that `quant` names, or None if the repo has no model as GGUF.

    A name that ends in the quant is preferred to a name that has it in the middle. Each look at a header costs a
    request, so names narrow the choice first.
    """
    candidates = first_shards(repo.files)
    known_roles: dict[str, Role] = {}

    def is_model(name: str) -> bool:
        if name not in known_roles:
            known_roles[name] = role_of(shard_names(name), functools.partial(_remote_outline, repo))
        return known_roles[name] is Role.MODEL

    for matches in _matches_of(quant, candidates):
        models = list(itertools.islice(filter(is_model, matches), 2))  # a second is enough to make the choice unclear
        if len(models) == 1:
            return models[0]
    if not any(map(is_model, candidates)):
        return None
    choices = [name for name in candidates if known_roles.get(name, role_by_name(name)) is Role.MODEL]
    raise SetupError(f"{repo.name} holds {', '.join(choices)}. Pick one by the end of its name, as {repo.name}:QUANT.")


def _matches_of(quant: str, candidates: list[str]) -> list[list[str]]:
    """Returns the candidates whose names end in the quant, and then those that have it as a word anywhere."""
    if not quant:
        return [candidates]
    stems = {name: str(PurePosixPath(name).parent / model_name(Path(name))) for name in candidates}
    at_end = re.compile(rf"(^|[-./]){re.escape(quant)}$", re.IGNORECASE)
    as_word = re.compile(rf"(^|[-./]){re.escape(quant)}($|[-./])", re.IGNORECASE)
    return [[name for name in candidates if pattern.search(stems[name])] for pattern in (at_end, as_word)]


def _remote_outline(repo: Repo, name: str) -> Outline:
    """Reads as much of the start of a file on the hub as its outline needs."""
    file = _shard_in(repo, name)
    start = b""
    while True:
        end = min(max(2 * len(start), _FIRST_HEADER_READ_BYTES), file.size_bytes)
        start += b"".join(repo.read(file, len(start), end))
        try:
            return read_outline(PurePosixPath(name), start)
        except CutShortError:
            if end == file.size_bytes:
                raise


def _convert_checkpoint(repo: Repo, quant: str, folder: Path) -> Path:
    """Makes a GGUF file in `folder` from the repo's safetensors, and returns its path."""
    refusal = SetupError(f"{repo.name} holds no {quant or 'usable'} GGUF file. Name a repo that has the model as GGUF.")
    weights = [name for name in repo.files if _SAFETENSORS_NAME.fullmatch(name)]
    if quant not in ("", _CONVERTED_QUANT) or not weights or not repo.files.keys() >= set(SOURCE_FILES):
        raise refusal
    if not can_convert(_remote_config(repo)):
        raise refusal

    sources = _source_paths(repo, [*SOURCE_FILES, *weights], folder)
    target = folder / f"{PurePosixPath(repo.name).name}-{_CONVERTED_QUANT}.gguf"
    log.info("converting %s to %s, once", repo.name, _CONVERTED_QUANT)
    convert(sources, target, repo.check_cancelled)
    return target


def _remote_config(repo: Repo) -> dict[str, Any]:
    """Reads the repo's config.json, to decide on the download. It is empty if the file is no JSON object."""
    file = repo.files["config.json"]
    try:
        config = json.loads(b"".join(repo.read(file, 0, file.size_bytes)))
    except ValueError:
        return {}
    return config if isinstance(config, dict) else {}


def _source_paths(repo: Repo, names: list[str], folder: Path) -> dict[str, Path]:
    """Returns a verified copy of each named file: the copy in Hugging Face's own cache, or else a download."""
    paths = {}
    for name in names:
        cached = huggingface_hub.try_to_load_from_cache(repo.name, name)
        if isinstance(cached, str) and is_copy_of(repo, repo.files[name], Path(cached)):
            paths[name] = Path(cached)
    missing = [repo.files[name] for name in names if name not in paths]
    return paths | download(repo, missing, folder / SOURCES)
