"""Gets the files that a model and its settings call for onto this machine: the model, a draft layer and a tower."""

import logging
from collections.abc import Callable
from pathlib import Path

from strata import architectures
from strata.architectures.qwen_tower import SEEING_ARCHITECTURES
from strata.errors import SetupError
from strata.files import hub
from strata.files.hub_name import UNSLOTH
from strata.files.shards import outline_of_model
from strata.kernels.threads import never_cancelled
from strata.planning import flash_next
from strata.settings.fields import Settings

log = logging.getLogger(__name__)


def gather(
    model: str, settings: Settings, check_cancelled: Callable[[], None] = never_cancelled, *, is_pull: bool = False
) -> Path:
    """Returns the file or folder to open for `model`. It blocks while it fetches, as the functions of hub.py do.

    A start can do without a draft layer or vision tower that nobody named, so it only warns if that cannot be fetched.
    With `is_pull` that raises SetupError, like every other failure.
    """
    path = hub.locate(model, check_cancelled, architectures.NAMES)
    _gather_draft_layer(model, path, settings, check_cancelled, is_pull)
    if settings.mmproj == "auto":
        _gather_tower(model, path, check_cancelled, is_pull)
    return path


def _gather_tower(model: str, path: Path, check_cancelled: Callable[[], None], is_pull: bool) -> None:
    name = hub.hub_name_of(model)
    if name is None or outline_of_model(path).architecture not in SEEING_ARCHITECTURES:
        return
    try:
        hub.add_tower(path, name.repo, check_cancelled, tries_again=is_pull)
    except SetupError as error:
        if is_pull:
            raise
        log.warning("going on without a vision tower, which `strata pull %s` will fetch. %s", name, error)


def _gather_draft_layer(
    model: str, path: Path, settings: Settings, check_cancelled: Callable[[], None], is_pull: bool
) -> None:
    if not settings.wants_draft_layer:
        return
    if settings.mtp != "auto":
        if named := hub.hub_name_of(settings.mtp):
            hub.fetch_named_draft_layer(named, outline_of_model(path), check_cancelled)
        return

    name = hub.hub_name_of(model)
    if name is None:
        return
    outline = outline_of_model(path)
    if outline.declares_draft_layer or outline.architecture not in architectures.WITH_DRAFT_LAYERS:
        return
    repos = [name.repo]
    if (outline.architecture, outline.width) == (flash_next.ARCHITECTURE, flash_next.WIDTH):
        repos.append(UNSLOTH)  # ISTA, among others, publishes no draft layer.
    try:
        hub.add_draft_layer(path, outline, repos, check_cancelled, seeks_again=is_pull)
    except SetupError as error:
        if is_pull:
            raise
        log.warning("going on without a draft layer, which `strata pull %s` will fetch. %s", name, error)
