"""Turns what a user calls a model or a draft layer into a local path, downloading and converting it once if need be.

A model from Hugging Face lives in a folder of the cache (store.py). That folder is judged by the headers and lengths of
its files alone, so an ordinary start hashes nothing, writes nothing and needs no network. Checksums are compared when
a file is fetched (download.py), and when a damaged model is repaired.

These functions block while they fetch, and call `check_cancelled` often meanwhile. Whatever that raises passes through,
and the next call resumes. Failures raise SetupError. fetch.py is imported only when it is needed, because Hugging
Face's client is slow to import.
"""

import contextlib
import os
import shutil
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from strata.errors import SetupError
from strata.files.hub_name import SOURCES, HubName, parse_hub_name
from strata.files.roles import Outline
from strata.files.shards import holds_whole_draft_layer, holds_whole_model, holds_whole_tower
from strata.files.store import folder_of
from strata.kernels.threads import never_cancelled

# These empty files in a model's folder spare each start the network.
_NO_DRAFT_LAYER = ".no-draft-layer"  # The hub has none for this model.
_FAILED_DRAFT_LAYER = ".draft-layer-failed"
_NO_TOWER = ".no-tower"
_FAILED_TOWER = ".tower-failed"
_RETRY_AFTER_S = 24 * 3600  # On a machine without a network, each try can delay a start by half a minute.


def hub_name_of(text: str) -> HubName | None:
    """Returns the model on Hugging Face that a setting names, or None. A path that exists comes first."""
    if os.path.exists(os.path.expanduser(text)):  # noqa: PTH110, PTH111 (Path's own raise for odd names)
        return None
    return parse_hub_name(text)


def locate(
    model: str, check_cancelled: Callable[[], None] = never_cancelled, architectures: Collection[str] | None = None
) -> Path:
    """Returns the file or folder to open for `model`, which is a path or a name on Hugging Face.

    If `architectures` are given, a model of any other is not downloaded.
    """
    name = hub_name_of(model)
    if name is None:
        path = os.path.expanduser(model)  # noqa: PTH111
        if not os.path.exists(path):  # noqa: PTH110
            raise SetupError(f"{model} does not exist. Name a GGUF file, its folder, or a Hugging Face repo[:quant].")
        return Path(path)

    folder = folder_of(name)
    if not holds_whole_model(folder):
        from strata.files import fetch

        fetch.fetch_model(name, folder, architectures, check_cancelled)
    shutil.rmtree(folder / SOURCES, ignore_errors=True)
    return folder


def draft_layer_folder(name: HubName) -> Path:
    """Returns the folder for the draft layer that is named by a repo of its own, as in `--mtp owner/repo`."""
    return folder_of(name.of_draft_layer())


def fetch_named_draft_layer(name: HubName, model: Outline, check_cancelled: Callable[[], None]) -> None:
    """Makes `draft_layer_folder(name)` hold that repo's draft layer for `model`."""
    folder = draft_layer_folder(name)
    if holds_whole_draft_layer(folder):
        return
    from strata.files import fetch

    source = HubName(name.repo, name.draft_quant)
    if not fetch.fetch_draft_layer(model, [source], folder, check_cancelled):
        raise SetupError(f"{source} holds no draft (MTP) layer for this model. Name another --mtp, or --mtp off.")


def add_draft_layer(
    folder: Path, model: Outline, repos: Sequence[str], check_cancelled: Callable[[], None], *, seeks_again: bool
) -> None:
    """Gives the model in a folder of the cache a draft layer, from the first of `repos` that has one for it.

    Unless `seeks_again`, a search that found none is not repeated, and one that failed is repeated only after a day.
    """
    was_sought = (folder / _NO_DRAFT_LAYER).exists() or _is_recent(folder / _FAILED_DRAFT_LAYER)
    if holds_whole_draft_layer(folder) or (was_sought and not seeks_again):
        return
    from strata.files import fetch

    try:
        if not fetch.fetch_draft_layer(model, [HubName(repo, "") for repo in repos], folder, check_cancelled):
            _leave_note(folder / _NO_DRAFT_LAYER)
    except SetupError:
        _leave_note(folder / _FAILED_DRAFT_LAYER)
        raise


def add_tower(folder: Path, repo: str, check_cancelled: Callable[[], None], *, tries_again: bool) -> None:
    """Gives the model in a folder of the cache the vision tower of its repo, if that had one when it was first asked.

    Unless `tries_again`, a download that failed is repeated only after a day.
    """
    has_just_failed = _is_recent(folder / _FAILED_TOWER)
    if holds_whole_tower(folder) or (folder / _NO_TOWER).exists() or (has_just_failed and not tries_again):
        return
    from strata.files import fetch

    try:
        if not fetch.fetch_tower(repo, folder, check_cancelled):
            _leave_note(folder / _NO_TOWER)
    except SetupError:
        _leave_note(folder / _FAILED_TOWER)
        raise


def _is_recent(note: Path) -> bool:
    return note.exists() and time.time() - note.stat().st_mtime < _RETRY_AFTER_S


def _leave_note(note: Path) -> None:
    with contextlib.suppress(OSError):  # The cache may be read-only.
        note.touch()
