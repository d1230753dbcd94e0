"""Finds the draft (MTP) layer that a model is to use: the one that was named, the model's own, or one beside it."""

import logging
from collections.abc import Callable
from pathlib import Path

import attrs

from strata.errors import SetupError
from strata.files.shards import draft_files
from strata.planning.fitting import Fit
from strata.program.weights import Weights
from strata.settings import upstream
from strata.settings.fields import Settings

log = logging.getLogger(__name__)


@attrs.frozen
class DraftChoice:
    """The file with the draft layer, if there is one to use, and the model as it fits with that."""

    file: Path | None
    fit: Fit
    summary: str  # where drafts come from, and why


def _named_file(settings: Settings) -> Path | None:
    """Returns the file that --mtp names, by itself or by its folder, or None if one is to be sought."""
    if settings.mtp == "auto":
        return None
    named = Path(settings.mtp).expanduser()
    if named.is_dir() and (inside := draft_files(named)):
        return inside[0]
    if upstream.is_draft_folder(named):
        log.warning("%s %s", named, upstream.DRAFT_FOLDER)
        return None
    return named


def choose_draft_layer(weights: Weights, settings: Settings, fit_with: Callable[[Path | None], Fit]) -> DraftChoice:
    """A draft layer that was named must work, or SetupError is raised. One that was only found may be left out."""

    def with_layer(file: Path) -> DraftChoice:
        return DraftChoice(file, fit_with(file), f"up to {settings.drafts}, from {file.name} or by prompt lookup")

    def without_layer(why: str) -> DraftChoice:
        return DraftChoice(None, fit_with(None), f"up to {settings.drafts}, by prompt lookup only ({why})")

    if not settings.drafts:
        return DraftChoice(None, fit_with(None), f"off (--spec {settings.spec})")
    if settings.mtp == "off":
        return without_layer("--mtp off")
    if named := _named_file(settings):
        return with_layer(named)

    model = weights.files.path
    has_own_layer = weights.count("nextn_predict_layers", 0, least=0) > 0
    why_not = "no MTP file beside the model"
    candidates = draft_files(model.parent)
    if has_own_layer:  # A file may declare a layer whose tensors were left out, so those beside it still count.
        candidates = [model, *candidates]
    for file in candidates:
        try:
            return with_layer(file)
        except SetupError as error:
            why_not = f"{file.name} is left out: {error}"
    return without_layer(why_not)
