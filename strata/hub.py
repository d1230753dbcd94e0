"""Turns what a user calls a model into a local path, downloading and converting it once if need be."""

import fcntl
import hashlib
import json
import logging
import re
import shutil
from pathlib import Path, PurePosixPath

import httpx
import huggingface_hub
from rich.console import Console
from rich.progress import DownloadColumn, Progress, TransferSpeedColumn

from strata import convert
from strata.errors import SetupError
from strata.model_files import models_among, shard_names
from strata.settings import cache_folder

log = logging.getLogger(__name__)
_REPO = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::(\w[\w.-]*))?")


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
    return folder


def _is_whole(folder: Path) -> bool:
    models = models_among(file.name for file in folder.iterdir())
    return bool(models) and all((folder / name).exists() for name in shard_names(models[0]))


def _fetch(repo: str, quant: str, folder: Path) -> None:
    try:
        files = huggingface_hub.list_repo_files(repo)
    except Exception as error:  # the hub's errors derive from whichever HTTP library it uses
        raise OSError(str(error)) from error
    if models := models_among(files):
        for name in shard_names(_choose(repo, quant, models)):
            _download(repo, name, folder)
        return
    sources = folder / "sources"
    if (
        "config.json" not in files
        or quant not in ("", "Q8_0")
        or not convert.can_convert(json.loads(_source(repo, "config.json", sources).read_bytes()))
    ):
        raise SetupError(f"{repo} holds no {quant or 'usable'} GGUF file. Name a repo that has the model as GGUF.")
    wanted = [name for name in files if name in convert.SOURCE_FILES or re.fullmatch(r"model.*\.safetensors", name)]
    paths = {name: _source(repo, name, sources) for name in wanted}
    log.info("converting %s to Q8_0, once", repo)
    convert.convert(paths, folder / f"{PurePosixPath(repo).name}-Q8_0.gguf")
    shutil.rmtree(sources, ignore_errors=True)


def _choose(repo: str, quant: str, models: list[str]) -> str:
    """The one model whose file name ends in the quant, or else has it as a word."""
    names = {model: re.sub(r"(-00001-OF-\d+)?\.GGUF$", "", model.upper()) for model in models}
    for pattern in (rf"(^|[-./]){re.escape(quant)}$", rf"(^|[-./]){re.escape(quant)}($|[-./])"):
        matches = [model for model, name in names.items() if not quant or re.search(pattern, name)]
        if len(matches) == 1:
            return matches[0]
    raise SetupError(f"{repo} holds {', '.join(models)}. Pick one by the end of its name, as {repo}:QUANT.")


def _source(repo: str, name: str, folder: Path) -> Path:
    cached = huggingface_hub.try_to_load_from_cache(repo, name)
    return Path(cached) if isinstance(cached, str) else _download(repo, name, folder)


def _download(repo: str, name: str, folder: Path) -> Path:
    """huggingface_hub drops a partial file when the process ends, which is too costly at tens of gigabytes."""
    target = folder / PurePosixPath(name).name
    if target.exists():
        return target
    folder.mkdir(exist_ok=True)
    url = huggingface_hub.hf_hub_url(repo, name)
    headers = {"Accept-Encoding": "identity"}
    if token := huggingface_hub.get_token():
        headers["Authorization"] = f"Bearer {token}"
    with httpx.Client(headers=headers, follow_redirects=True, timeout=60) as client:
        head = client.head(url).raise_for_status()
        size = int(head.headers.get("Content-Length", 0))
        # The same name can hold other bytes in a later revision, so a partial file is tied to the ETag.
        version = hashlib.sha256(head.headers.get("ETag", "").encode()).hexdigest()[:16]
        partial = folder / f"{target.name}.{version}.part"
        for stale in set(folder.glob(f"{target.name}.*.part")) - {partial}:
            stale.unlink()
        columns = (*Progress.get_default_columns(), DownloadColumn(), TransferSpeedColumn())
        with partial.open("ab") as file, Progress(*columns, console=Console(stderr=True)) as progress:
            if size - file.tell() > shutil.disk_usage(folder).free:
                raise OSError(f"{name} needs {(size - file.tell()) / 1e9:.1f} GB more than is on the drive.")
            if not size or file.tell() < size:
                log.info("downloading %s from %s (%.2f GB)", name, repo, size / 1e9)
                with client.stream("GET", url, headers={"Range": f"bytes={file.tell()}-"}) as response:
                    if response.raise_for_status().status_code != httpx.codes.PARTIAL_CONTENT:
                        file.truncate(file.seek(0))
                    task = progress.add_task(target.name, total=size or None, completed=file.tell())
                    for chunk in response.iter_bytes():
                        progress.advance(task, file.write(chunk))
            if size and file.tell() != size:
                raise OSError(f"{name} ended at {file.tell():,} of {size:,} bytes.")
    convert.publish(partial, target)
    return target
