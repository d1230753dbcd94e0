"""Turns what a user calls a model into a local path, downloading and converting it once if need be."""

import fcntl
import hashlib
import json
import logging
import os
import re
import shutil
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import httpx
import huggingface_hub
from rich.console import Console
from rich.progress import DownloadColumn, Progress, TransferSpeedColumn

from strata.errors import SetupError
from strata.files import convert
from strata.files.shards import models_among, shard_names
from strata.machine.folders import cache_folder

log = logging.getLogger(__name__)
_REPO = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::(\w[\w.-]*))?")
_SOURCES = "sources"  # the folder for a checkpoint until it is converted


def locate(model: str) -> Path:
    """`model` is a path, or a Hugging Face `repo[:quant]`. A model that was fetched before needs no network."""
    path = Path(model).expanduser()
    if path.exists():
        return path
    named = _REPO.fullmatch(model)
    if not named or model.lower().endswith(".gguf"):
        raise SetupError(f"{model} does not exist. Name a GGUF file, its folder, or a Hugging Face repo[:quant].")
    repo, quant = named[1], (named[2] or "").upper()
    folder = cache_folder() / "models" / repo / (quant or "default")
    try:
        if not _is_whole(folder):  # else nothing is written, so the cache may be full or read-only
            folder.mkdir(parents=True, exist_ok=True)
            with (folder / ".lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not _is_whole(folder):
                    _fetch(repo, quant, folder)
    except (OSError, httpx.HTTPError) as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise SetupError(
            f"{model} is no local path, and fetching it from Hugging Face into {folder} failed: {cause} "
            "Check the name, the network and the free space, then run again: the download resumes."
        ) from None
    shutil.rmtree(folder / _SOURCES, ignore_errors=True)
    return folder


def _is_whole(folder: Path) -> bool:
    models = models_among(file.name for file in folder.glob("*"))
    return bool(models) and all((folder / name).exists() for name in shard_names(models[0]))


def _fetch(repo: str, quant: str, folder: Path) -> None:
    try:
        files = huggingface_hub.list_repo_files(repo)
    except Exception as error:  # the hub's errors derive from whichever HTTP library it uses
        raise OSError(str(error)) from error
    if models := models_among(files):
        _download(repo, shard_names(_choose(repo, quant, models)), folder)
        return
    config, sources = "config.json", folder / _SOURCES
    if (
        config not in files
        or quant not in ("", "Q8_0")
        or not convert.can_convert(json.loads(_sources(repo, [config], sources)[config].read_bytes()))
    ):
        raise SetupError(f"{repo} holds no {quant or 'usable'} GGUF file. Name a repo that has the model as GGUF.")
    wanted = [name for name in files if name in convert.SOURCE_FILES or re.fullmatch(r"model.*\.safetensors", name)]
    paths = _sources(repo, wanted, sources)
    log.info("converting %s to Q8_0, once", repo)
    convert.convert(paths, folder / f"{PurePosixPath(repo).name}-Q8_0.gguf")


def _choose(repo: str, quant: str, models: list[str]) -> str:
    """The one model whose file name ends in the quant, or else has it as a word."""
    names = {model: re.sub(r"(-00001-OF-\d+)?\.GGUF$", "", model.upper()) for model in models}
    for pattern in (rf"(^|[-./]){re.escape(quant)}$", rf"(^|[-./]){re.escape(quant)}($|[-./])"):
        matches = [model for model, name in names.items() if not quant or re.search(pattern, name)]
        if len(matches) == 1:
            return matches[0]
    raise SetupError(f"{repo} holds {', '.join(models)}. Pick one by the end of its name, as {repo}:QUANT.")


def _sources(repo: str, names: list[str], folder: Path) -> dict[str, Path]:
    """Those that Hugging Face's own cache holds, or an earlier run fetched, are used where they are."""
    cached = {name: huggingface_hub.try_to_load_from_cache(repo, name) for name in names}
    paths = {name: Path(path) if isinstance(path, str) else folder / name for name, path in cached.items()}
    if missing := [name for name, path in paths.items() if not path.exists()]:
        _download(repo, missing, folder)
    return paths


class _Download(NamedTuple):
    url: str
    size_bytes: int  # 0 if the server does not say
    partial: Path
    target: Path

    @property
    def present_bytes(self) -> int:
        return self.partial.stat().st_size if self.partial.exists() else 0


def _download(repo: str, names: list[str], folder: Path) -> None:
    """huggingface_hub drops a partial file when the process ends, which is too costly at tens of gigabytes.

    The same name can hold other bytes in a later revision. So a partial file is tied to the ETag, and none gets its
    name before all are whole.
    """
    folder.mkdir(parents=True, exist_ok=True)
    headers = {"Accept-Encoding": "identity"}
    if token := huggingface_hub.get_token():
        headers["Authorization"] = f"Bearer {token}"
    with httpx.Client(headers=headers, follow_redirects=True, timeout=60) as client:
        downloads = [_ask(client, huggingface_hub.hf_hub_url(repo, n), folder / PurePosixPath(n).name) for n in names]
        for stale in set(folder.glob("*.part")) - {one.partial for one in downloads}:
            stale.unlink()
        needed, free = sum(one.size_bytes - one.present_bytes for one in downloads), shutil.disk_usage(folder).free
        if needed > free:
            raise OSError(f"it needs another {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free.")
        for one in downloads:
            if not one.size_bytes or one.present_bytes != one.size_bytes:
                log.info("downloading %s from %s (%.2f GB)", one.target.name, repo, one.size_bytes / 1e9)
                _complete(client, one)
    for one in downloads:
        convert.publish(one.partial, one.target)


def _ask(client: httpx.Client, url: str, target: Path) -> _Download:
    headers = client.head(url).raise_for_status().headers
    size_bytes = int(headers.get("Content-Length", 0))
    version = hashlib.sha256(f"{headers.get('ETag')} {size_bytes}".encode()).hexdigest()[:16]
    return _Download(url, size_bytes, target.with_name(f"{target.name}.{version}.part"), target)


def _complete(client: httpx.Client, one: _Download) -> None:
    columns = (*Progress.get_default_columns(), DownloadColumn(), TransferSpeedColumn())
    with (
        one.partial.open("ab") as file,
        Progress(*columns, console=Console(stderr=True)) as progress,
        client.stream("GET", one.url, headers={"Range": f"bytes={file.tell()}-"}) as response,
    ):
        if response.raise_for_status().status_code != httpx.codes.PARTIAL_CONTENT:
            file.truncate(file.seek(0))
        task = progress.add_task(one.target.name, total=one.size_bytes or None, completed=file.tell())
        for chunk in response.iter_bytes():
            progress.advance(task, file.write(chunk))
        if one.size_bytes and file.tell() != one.size_bytes:
            raise OSError(f"{one.target.name} ended at {file.tell():,} of {one.size_bytes:,} bytes.")
        file.flush()
        os.fsync(file.fileno())  # now, so that the shards get their names at nearly one moment
