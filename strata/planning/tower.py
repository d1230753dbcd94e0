"""Finds the vision tower that a model is to use: the one that was named, or one beside it."""

import difflib
from collections.abc import Callable
from pathlib import Path

import attrs

from strata.errors import SetupError
from strata.files.shards import ModelFiles, open_model, tower_files
from strata.planning.fitting import Fit
from strata.settings.fields import Settings


@attrs.frozen
class TowerChoice:
    """The tower's file, if there is one to use."""

    files: ModelFiles | None
    summary: str  # whether the model sees pictures, and why


def _candidates(model: Path) -> list[Path]:
    """Returns the towers beside a model, first those whose names are most like its own.

    Publishers put a model's shards in a folder that is named for its quant, and the tower one level up.
    """
    folders = [model.parent]
    if model.parent.name and model.parent.name.lower() in model.name.lower():
        folders.append(model.parent.parent)

    def likeness(file: Path) -> float:
        return difflib.SequenceMatcher(None, model.name.lower(), file.name.lower()).ratio()

    return [file for folder in folders for file in sorted(tower_files(folder), key=likeness, reverse=True)]


def choose_tower(model: Path, settings: Settings, fit_with: Callable[[ModelFiles], Fit]) -> TowerChoice:
    """A tower that was named must work, or SetupError is raised. One that was only found may be left out."""

    def with_tower(file: Path) -> TowerChoice:
        files = open_model(file)
        most_tokens = fit_with(files).program.limits.picture_tokens
        return TowerChoice(files, f"up to {most_tokens:,} tokens each, through {file.name}")

    if settings.mmproj == "off":
        return TowerChoice(None, "off (--mmproj off)")
    if settings.mmproj != "auto":
        return with_tower(Path(settings.mmproj).expanduser())
    why_not = "no mmproj file beside the model"
    for file in _candidates(model):
        try:
            return with_tower(file)
        except SetupError as error:
            why_not = f"{file.name} is left out: {error}"
    return TowerChoice(None, f"off ({why_not})")
