"""The downloaded models in the cache: which there are, what they take on the drive, and their removal.

Each has a folder, models/OWNER/REPO/QUANT, with all of its files. A file that several models need is a hard link in
each of their folders. So there is no index to keep right, and a file's bytes go when its last model does.
"""

import contextlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import attrs

from strata.errors import SetupError
from strata.files import links
from strata.files.hub_name import NO_QUANT_FOLDER, HubName, models_folder
from strata.files.roles import Role
from strata.files.shards import draft_files, files_in, holds_whole_model, is_whole, model_name, shard_paths
from strata.kernels.system import remove_file
from strata.kernels.system.file_lock import locked

LOCK = ".lock"  # in a model's folder. Whoever changes the folder holds it.


class StoredFile(NamedTuple):
    """A file's bytes on the drive. All hard links to one file are equal."""

    device: int
    inode: int
    size_bytes: int


@attrs.frozen(kw_only=True)
class StoredModel:
    """One model in the cache, or one draft layer that was fetched by itself."""

    folders: dict[HubName, Path]  # It has several if it was fetched under several names.
    own_files: frozenset[StoredFile]  # partial downloads included
    linked_files: frozenset[StoredFile]  # those that lie in Hugging Face's cache
    has_model: bool  # a whole one
    has_draft_layer: bool
    has_partial_files: bool

    @property
    def name(self) -> HubName:
        return next(iter(self.folders))


def total_bytes(files: Iterable[StoredFile]) -> int:
    return sum(file.size_bytes for file in files)


def _stored_folders() -> dict[HubName, Path]:
    folders = {}
    for folder in sorted(models_folder().glob("*/*/*")):
        if folder.is_dir():
            owner, repo, quant = folder.parts[-3:]
            folders[HubName(f"{owner}/{repo}", "" if quant == NO_QUANT_FOLDER else quant)] = folder
    return folders


def folder_of(name: HubName) -> Path:
    """Returns the folder that has the named model under any spelling, or else the folder that it is to get."""
    if any(name.folder.glob("*.gguf")):
        return name.folder
    in_repo = {other: folder for other, folder in _stored_folders().items() if other.repo.lower() == name.repo.lower()}
    for other, folder in in_repo.items():
        if other.quant == name.quant and _files_under(folder):
            return folder
    if name.quant:
        by_model = {
            model_name(model): folder
            for folder in in_repo.values()
            for model in files_in(folder, Role.MODEL)
            if name.ends(model_name(model))
        }
        if len(by_model) == 1:
            return next(iter(by_model.values()))
    return name.folder


def _files_under(folder: Path) -> list[Path]:
    """Returns the files in a folder and its subfolders, but for Strata's notes, whose names begin with a dot."""
    return [path for path in folder.rglob("[!.]*") if not path.is_dir()]


def _identify(paths: Iterable[Path]) -> frozenset[StoredFile]:
    """Passes over a file that has gone."""
    found = set()
    for path in paths:
        with contextlib.suppress(OSError, ValueError):
            status = path.lstat()
            found.add(StoredFile(status.st_dev, status.st_ino, status.st_size))
    return frozenset(found)


def _describe(folders: dict[HubName, Path]) -> StoredModel:
    paths = [path for folder in folders.values() for path in _files_under(folder)]
    linked = [links.followed(path.with_suffix("")) for path in paths if path.suffix == links.SUFFIX]
    return StoredModel(
        folders=folders,
        own_files=_identify(path for path in paths if path.suffix != links.SUFFIX),
        linked_files=_identify(Path(os.path.realpath(path)) for path in linked),
        has_model=any(map(holds_whole_model, folders.values())),
        has_draft_layer=any(is_whole(file) for folder in folders.values() for file in draft_files(folder)),
        has_partial_files=any(path.suffix == ".part" for path in paths),
    )


def stored_models() -> list[StoredModel]:
    """Returns what the cache holds, in the order of the names. Folders with the very same model count as one."""
    by_model: dict[object, dict[HubName, Path]] = {}
    for name, folder in _stored_folders().items():
        if _files_under(folder):
            shards = [links.followed(shard) for model in files_in(folder, Role.MODEL) for shard in shard_paths(model)]
            model = (name.repo.lower(), _identify(shards) or folder)
            by_model.setdefault(model, {})[name] = folder
    return [_describe(folders) for folders in by_model.values()]


def find(name: HubName, models: Sequence[StoredModel]) -> StoredModel:
    """Returns the one of `models` that a start with this name would use. Raises SetupError if there is none."""
    folder = folder_of(name)
    for model in models:
        if folder in model.folders.values():
            return model
    in_repo = [str(model.name) for model in models if model.name.repo.lower() == name.repo.lower()]
    hint = f"Name one of {', '.join(in_repo)}." if in_repo else "See strata list."
    raise SetupError(f"{name} is not in {models_folder()}. {hint}")


def remove(model: StoredModel) -> None:
    """Removes a model's folders. Files in Hugging Face's cache stay. Raises SetupError."""

    def refuse() -> None:
        raise SetupError(f"Another process is fetching {model.name}. Stop it, or let it end.")

    try:
        with contextlib.ExitStack() as locks:
            for folder in model.folders.values():
                locks.enter_context(locked(folder / LOCK, wait=refuse))
            for folder in model.folders.values():
                _empty(folder)
        for folder in model.folders.values():
            _remove_emptied(folder)
    except OSError as error:
        raise SetupError(
            f"{error.filename} cannot be removed: {error.strerror}. Stop any server that uses it, and try again."
        ) from None


def _is_link(path: Path) -> bool:
    """Unlike `is_symlink`, this also recognises a junction on Windows."""
    return path.resolve() != path.parent.resolve() / path.name


def _empty(folder: Path) -> None:
    """Removes all but the lock. What a user has linked into the cache is not Strata's, so no link is followed."""
    if _is_link(folder):
        return
    for path in folder.iterdir():
        if path.is_dir() and not _is_link(path):
            _empty(path)
            path.rmdir()
        elif path.name != LOCK:
            remove_file(path)


def _remove_emptied(folder: Path) -> None:
    """This is done without the lock, because Windows removes no file that is open."""
    if _is_link(folder):
        folder.unlink()
        return
    with contextlib.suppress(OSError):  # Each step fails if another model, or a new download, is there.
        remove_file(folder / LOCK)
        folder.rmdir()
        folder.parent.rmdir()
        folder.parent.parent.rmdir()
