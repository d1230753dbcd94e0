"""Finds the draft (MTP) layer that a model is to use: the one that was named, the model's own, or one beside it."""

import logging
from collections.abc import Callable
from pathlib import Path

import attrs

from strata.errors import SetupError
from strata.files import hub
from strata.files.shards import ModelFiles, draft_files, draft_files_near, open_model
from strata.files.upstream_draft import is_upstream_folder, open_upstream_draft
from strata.planning.fitting import Fit
from strata.program.weights import Weights
from strata.settings.fields import Settings

log = logging.getLogger(__name__)


@attrs.frozen
class DraftChoice:
    """The draft layer, if there is one to use, and the model as it fits with that."""

    files: ModelFiles | None
    fit: Fit
    summary: str  # where drafts come from, and why


def _named_path(mtp: str) -> Path:
    """Returns the file that --mtp names, by itself, by its folder or by its repo, or else the C++ Strata's folder."""
    repo = hub.hub_name_of(mtp)
    named = hub.draft_layer_folder(repo) if repo else Path(mtp).expanduser()
    if not named.is_dir():
        return named
    found = draft_files(named) if is_upstream_folder(named) else draft_files_near(named)
    if not found and not is_upstream_folder(named):
        raise SetupError(f"{named} holds no draft (MTP) layer. Name its GGUF file, or --mtp off.")
    return found[0] if found else named


def choose_draft_layer(
    weights: Weights, settings: Settings, fit_with: Callable[[ModelFiles | None], Fit]
) -> DraftChoice:
    """A GGUF that was named must work, or SetupError is raised. One that was only found may be left out.

    So may the C++ Strata's folder, since all of its configs name one, whatever the card.
    """

    def with_layer(files: ModelFiles) -> DraftChoice:
        source = f"up to {settings.drafts}, from {files.path.name} or by prompt lookup"
        return DraftChoice(files, fit_with(files), source)

    def without_layer(why: str) -> DraftChoice:
        return DraftChoice(None, fit_with(None), f"up to {settings.drafts}, by prompt lookup only ({why})")

    if not settings.drafts:
        return DraftChoice(None, fit_with(None), f"off (--spec {settings.spec})")
    if settings.mtp == "off":
        return without_layer("--mtp off")

    model = weights.files
    if settings.mtp != "auto":
        named = _named_path(settings.mtp)
        if not is_upstream_folder(named):
            return with_layer(open_model(named))
        try:
            return with_layer(open_upstream_draft(named, model))
        except SetupError as error:
            log.warning("the C++ Strata's draft layer in %s is left out: %s", named, error)

    has_own_layer = weights.count("nextn_predict_layers", 0, least=0) > 0
    why_not = "no MTP file beside the model"
    candidates = draft_files_near(model.path.parent)
    if has_own_layer:  # A file may declare a layer whose tensors were left out, so those beside it still count.
        candidates = [model.path, *candidates]
    for path in candidates:
        try:
            return with_layer(model if path == model.path else open_model(path))
        except SetupError as error:
            why_not = f"{path.name} is left out: {error}"
    return without_layer(why_not)
