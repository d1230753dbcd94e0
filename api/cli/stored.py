"""`strata list` and `strata rm`: show and remove the downloaded models. Neither needs the network."""

import argparse
from collections.abc import Sequence

from strata.api.cli.configure import configure
from strata.errors import SetupError
from strata.files import store
from strata.files.hub_name import HubName, models_folder, parse_hub_name
from strata.files.store import StoredFile, StoredModel, total_bytes

_GB = 1e9  # downloads are counted in decimal units, as the hub shows them


def main(arguments: argparse.Namespace, _hooks: object) -> None:
    configure(arguments)  # It may name another cache.
    if arguments.command == "list":
        _list(store.stored_models())
    else:
        _remove(arguments.words)


def _size(files: frozenset[StoredFile]) -> str:
    return f"{total_bytes(files) / _GB:.1f} GB"


def _files_of(models: Sequence[StoredModel]) -> frozenset[StoredFile]:
    return frozenset(file for model in models for file in model.own_files)


def _list(models: Sequence[StoredModel]) -> None:
    if not models:
        print(f"There is no model in {models_folder()}. `strata pull MODEL` downloads one.")
        return
    width = max(len(str(model.name)) for model in models)
    for model in models:
        others = [other for other in models if other is not model]
        size = _size(model.own_files | model.linked_files)
        print(f"{model.name!s:<{width}}  {size:>9}  {'; '.join(_remarks(model, others))}".rstrip())
    print(f"\nTogether they take {_size(_files_of(models))} in {models_folder()}.")


def _remarks(model: StoredModel, others: Sequence[StoredModel]) -> list[str]:
    remarks = [f"also called {name}" for name in list(model.folders)[1:]]
    if model.has_draft_layer:
        remarks.append("with a draft layer" if model.has_model else "a draft layer")
    if model.has_partial_files or not (model.has_model or model.has_draft_layer):
        remarks.append("incomplete")
    if shared := model.own_files & _files_of(others):
        remarks.append(f"{_size(shared)} shared")
    if model.linked_files:
        remarks.append(f"{_size(model.linked_files)} in Hugging Face's cache")
    return remarks


def _remove(words: Sequence[str]) -> None:
    """Removes nothing unless every word names a stored model."""
    left = store.stored_models()
    named = [store.find(_hub_name(word), left) for word in words]
    for model in named:
        if model not in left:  # It was named twice.
            continue
        store.remove(model)
        left.remove(model)
        shared = model.own_files & _files_of(left)
        line = f"Removed {model.name}, which frees {_size(model.own_files - shared)}."
        if shared:
            line += f" Other models use another {_size(shared)} of its files."
        if model.linked_files:
            line += f" {_size(model.linked_files)} stay in Hugging Face's cache."
        print(line)


def _hub_name(word: str) -> HubName:
    name = parse_hub_name(word)
    if name is None:
        raise SetupError(f"{word} is no name of a downloaded model, and Strata removes nothing else. See strata list.")
    return name
