"""Opens a model's GGUF files: finds its shards, and joins their metadata and tensors.

A large model is split into shards named NAME-00001-of-0000N.gguf. The first holds the metadata, and each holds some of
the tensors. A model in one file is treated as a single shard.
"""

import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import Any, TypeVar

import attrs

from strata.errors import SetupError
from strata.files import engram, links
from strata.files.gguf_header import Header, Tensor, mapped, read_header
from strata.files.gguf_parser import DamagedFileError
from strata.files.roles import Outline, Role, is_named_as_tower, read_outline, role_of, table_among

T = TypeVar("T")
_SHARD_NAME = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)


@attrs.frozen
class ModelFiles:
    """The joined headers of a model's shards. It is plain data, holds no file open, and can be pickled."""

    path: Path  # of the first shard, as the user named it
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]

    @property
    def name(self) -> str:
        """The model's name: that of its file, without the shard's number and the suffix."""
        return model_name(self.path)

    def unusable(self, why: str) -> SetupError:
        """Returns the error for a model whose keys or tensors are not what its architecture needs."""
        return SetupError(f"{self.path}: {why}. Download the model again, or convert it with a current llama.cpp.")

    def value(self, key: str, kind: type[T], default: T | None = None) -> T:
        """Returns a key's value. Raises SetupError if it is of another type, or is missing and has no default."""
        value = self.metadata.get(key, default)
        if value is None:
            raise self.unusable(f"its key {key} is missing")
        if kind is float and isinstance(value, int):
            value = float(value)
        if not isinstance(value, kind):
            raise self.unusable(f"its key {key} is not of type {kind.__name__}")
        return value

    def items(self, key: str, kind: type[T], default: list[T] | None = None) -> list[T]:
        """Returns a key's array, checked as in `value`. A GGUF array is of one type, so its first item shows that."""
        values = self.value(key, list, default)
        if values and not isinstance(values[0], kind):
            raise self.unusable(f"its key {key} is not an array of type {kind.__name__}")
        return values


def model_name(path: Path) -> str:
    """Returns a GGUF file's name without its shard's number and its suffix."""
    shard = _SHARD_NAME.fullmatch(path.name)
    return shard["stem"] if shard else path.stem


def shard_names(name: str) -> list[str]:
    """Returns the names of all shards of the model that the file `name` belongs to, in their order."""
    shard = _SHARD_NAME.fullmatch(name)
    count = int(shard["count"]) if shard else 0
    if not shard or count == 0:
        return [name]
    return [f"{shard['stem']}-{number:05}-of-{count:05}{shard['suffix']}" for number in range(1, count + 1)]


def shard_paths(path: Path) -> list[Path]:
    """Returns the paths that the shards of `path`'s model should have, whether or not they exist."""
    return [path.with_name(name) for name in shard_names(path.name)]


def is_named_as_shard(name: str) -> bool:
    return bool(_SHARD_NAME.fullmatch(name))


def first_shards(names: Iterable[str]) -> list[str]:
    """Picks the GGUF files from `names`, and returns the name of each one's first shard, once."""
    return sorted({shard_names(name)[0] for name in names if name.lower().endswith(".gguf")})


def files_in(folder: Path, role: Role) -> list[Path]:
    """Returns the first shard of everything in a folder that has the given role."""
    return [file for file in _first_shards_in(folder) if _role_of(file) is role]


def _first_shards_in(folder: Path) -> list[Path]:
    """A dangling link counts, so that opening it says what is wrong. A folder or a FIFO does not."""
    entries = (entry for entry in folder.glob("[!.]*.[Gg][Gg][Uu][Ff]*") if entry.is_file() or not entry.exists())
    return [folder / name for name in first_shards(entry.name.removesuffix(links.SUFFIX) for entry in entries)]


def _role_of(first_shard: Path) -> Role:
    return role_of(shard_names(first_shard.name), lambda name: _outline_of(first_shard.with_name(name)))


def _outline_of(path: Path) -> Outline:
    with mapped(path) as (_, data):
        return read_outline(path, data)


def outline_of_model(path: Path) -> Outline:
    """Returns the outline of the first shard of the model that `open_model` would open. Raises SetupError."""
    return _outline_of(shard_paths(_only_model_in(path) if path.is_dir() else path)[0])


def holds_whole_model(folder: Path) -> bool:
    """Tells whether a folder has a model for which `is_whole` holds."""
    return any(is_whole(model) for model in files_in(folder, Role.MODEL))


def holds_whole_draft_layer(folder: Path) -> bool:
    """Tells whether one of a folder's `draft_files` is whole."""
    return any(is_whole(file) for file in draft_files(folder))


def is_whole(model: Path) -> bool:
    """Tells whether all of a model's shards are there, without any damage that a new download would mend."""
    for shard in shard_paths(model):
        if not links.followed(shard).is_file():
            return False
        try:
            read_header(shard)
        except DamagedFileError:
            return False
        except SetupError:
            continue  # such as an unknown weight type, which opening the model reports
    return True


def draft_preference(name: PurePath | str) -> tuple[bool, bool, str]:
    """Returns the key that sorts the files of one draft layer, with the best first.

    Q8_0 has half the bytes of BF16, and loses the least of the quants. A "shared" file lacks the embedding and
    the head, which would go unused.
    """
    file_name = PurePath(name).name.upper()
    return "Q8_0" not in file_name, "SHARED" not in file_name, str(name)


def draft_files(folder: Path) -> list[Path]:
    """Returns the files in a folder, or in its subfolder MTP, that hold only a draft layer. The best is first."""
    return sorted([*files_in(folder, Role.DRAFT_LAYER), *_in_draft_folder(folder)], key=draft_preference)


def draft_files_near(folder: Path) -> list[Path]:
    """Returns a folder's `draft_files`, and then those in a folder MTP beside it, where Unsloth's repos have them."""
    beside = _in_draft_folder(_above(folder))
    return [*draft_files(folder), *sorted(beside, key=draft_preference)]


def _in_draft_folder(folder: Path) -> list[Path]:
    return [file for subfolder in folder.glob("[Mm][Tt][Pp]") for file in files_in(subfolder, Role.DRAFT_LAYER)]


def tower_files(folder: Path) -> list[Path]:
    """Returns the vision towers in a folder. Names are looked at first, since a model's header is slow to read."""
    return [file for file in _first_shards_in(folder) if is_named_as_tower(file.name) and _role_of(file) is Role.OTHER]


def holds_whole_tower(folder: Path) -> bool:
    """Tells whether one of a folder's `tower_files` is whole."""
    return any(is_whole(file) for file in tower_files(folder))


def open_model(path: Path) -> ModelFiles:
    """Reads and checks a model's headers. `path` is a GGUF file, any of its shards, or their folder.

    Raises SetupError unless all shards are there, are whole, and belong together.
    """
    if path.is_dir():
        path = _only_model_in(path)
    paths = _existing_shards(path)
    headers = [read_header(shard) for shard in paths]
    for index, header in enumerate(headers):
        _check_shard_number(paths[index], header, index, len(paths))

    metadata = headers[0].metadata
    tensors = {tensor.name: tensor for header in headers for tensor in header.tensors}
    expected = metadata.get("split.tensors.count", len(tensors))
    if len(tensors) != expected:
        raise SetupError(
            f"{paths[0]}: its shards hold {len(tensors)} tensors and should hold {expected}. "
            "Download all shards from the same revision."
        )
    return ModelFiles(path=paths[0], metadata=metadata, tensors=tensors)


def _existing_shards(path: Path) -> list[Path]:
    """Returns the files of a model's shards. A shared table may stand for the last. Raises SetupError for any other."""
    paths = shard_paths(path)
    count = len(paths)
    for number, shard in enumerate(paths, start=1):
        if count == 1 or links.followed(shard).exists():
            continue
        advice = "Download it into that folder."
        if number == count and _outline_of(paths[0]).architecture == engram.ARCHITECTURE:
            if table := _table_near(path.parent, count):
                return [*paths[:-1], table]
            advice += f" ISTA publishes it as {engram.PUBLISHED_TABLE}, which may also lie one folder up."
        raise SetupError(f"{shard} is missing: it is shard {number} of {count}. {advice}")
    return paths


def _table_near(folder: Path, shard_count: int) -> Path | None:
    """Returns the table for a model of so many shards, from its folder or else from the one above."""
    files = [file for place in (folder, _above(folder)) for file in sorted(place.glob("*.[Gg][Gg][Uu][Ff]"))]
    names = [str(file) for file in files if file.is_file() and not is_named_as_shard(file.name)]
    table = table_among(names, shard_count, lambda name: _outline_of(Path(name)))
    return Path(table) if table else None


def _above(folder: Path) -> Path:
    return Path(os.path.abspath(folder)).parent  # noqa: PTH100 (Path's own keeps "..")


def _only_model_in(folder: Path) -> Path:
    models = files_in(folder, Role.MODEL)
    if not models:
        raise SetupError(f"{folder} holds no GGUF model. Name one .gguf file.")
    if len(models) > 1:
        names = ", ".join(model.name for model in models)
        raise SetupError(f"{folder} holds several models ({names}). Name one .gguf file.")
    return models[0]


def _check_shard_number(path: Path, header: Header, index: int, count: int) -> None:
    """Checks that a shard's header agrees with its name, which makes it number `index` of `count`, from 0."""
    stated_index = header.metadata.get("split.no", 0)
    stated_count = header.metadata.get("split.count") or 1  # llama.cpp's tool writes 0 into a merged file
    if (stated_index, stated_count) == (index, count):
        return
    stated_number = stated_index + 1 if isinstance(stated_index, int) else stated_index
    raise SetupError(
        f"{path} is shard {stated_number} of {stated_count} of a split model, but is not named so. Keep the shards "
        "apart, under their original names (NAME-00001-of-0000N.gguf): they cannot be joined with cat."
    )
