"""A model's GGUF files: finds the shards, and joins their metadata and tensors."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import Any, TypeVar

import attrs

from strata.errors import SetupError
from strata.files.gguf_header import Tensor, read_header

T = TypeVar("T")
_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
_DRAFT = r"^mtp[-_.]|[-_.]mtp\.gguf"
_COMPANION = re.compile(rf"(^|[-_.])(mmproj|imatrix)[-_.]|{_DRAFT}", re.IGNORECASE)


@attrs.frozen
class ModelFiles:
    path: Path  # of the first shard
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]

    @property
    def name(self) -> str:
        shard = _SHARD.fullmatch(self.path.name)
        return shard[1] if shard else self.path.stem

    def unusable(self, why: str) -> SetupError:
        return SetupError(f"{self.path}: {why}. Download the model again, or convert it with a current llama.cpp.")

    def value(self, key: str, kind: type[T], default: T | None = None) -> T:
        value = self.metadata.get(key, default)
        if kind is float and isinstance(value, int):
            value = float(value)
        if not isinstance(value, kind):
            raise self.unusable(f"its key {key} is {'missing' if value is None else f'not of type {kind.__name__}'}")
        return value

    def items(self, key: str, kind: type[T], default: list[T] | None = None) -> list[T]:
        """An array. GGUF arrays are of one type, so the first item speaks for all."""
        values = self.value(key, list, default)
        if values and not isinstance(values[0], kind):
            raise self.unusable(f"its key {key} is not an array of type {kind.__name__}")
        return values


def shard_names(name: str) -> list[str]:
    """The names of all shards of the model that this file belongs to."""
    shard = _SHARD.fullmatch(name)
    if not shard or not int(shard[3]):
        return [name]
    return [f"{shard[1]}-{n:05}-of-{shard[3]}{shard[4]}" for n in range(1, int(shard[3]) + 1)]


def models_among(names: Iterable[str]) -> list[str]:
    """The first shard of each model. Vision towers and draft layers are no models."""
    files = (name for name in names if name.lower().endswith(".gguf") and not _COMPANION.search(PurePath(name).name))
    return sorted({shard_names(name)[0] for name in files})


def draft_files(folder: Path) -> list[Path]:
    """The files in a folder, or in its MTP folder, that are named as draft layers."""
    files = [*folder.glob("*.gguf"), *folder.glob("[Mm][Tt][Pp]/*.gguf")]
    return sorted(file for file in files if re.search(_DRAFT, file.name, re.IGNORECASE))


def open_model(path: Path) -> ModelFiles:
    """`path` is a GGUF file, any of its shards, or their folder. Reads only the headers."""
    if path.is_dir():
        models = models_among(file.name for file in path.iterdir() if not file.name.startswith("."))
        if len(models) != 1:
            found = f"several models ({', '.join(models)})" if models else "no GGUF model"
            raise SetupError(f"{path} holds {found}. Name one .gguf file.")
        path /= models[0]
    paths = [path.with_name(name) for name in shard_names(path.name)]
    for n, shard in enumerate(paths):
        if len(paths) > 1 and not shard.exists():
            raise SetupError(f"{shard} is missing: it is shard {n + 1} of {len(paths)}. Download it into that folder.")
    headers = [read_header(shard) for shard in paths]
    for n, (shard, header) in enumerate(zip(paths, headers, strict=True)):
        number, count = header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1
        if (number, count) != (n, len(paths)):
            raise SetupError(
                f"{shard} is shard {number + 1 if isinstance(number, int) else number} of {count} of a split model, "
                "but is not named so. Keep the shards apart, under their original names (NAME-00001-of-0000N.gguf): "
                "they cannot be joined with cat."
            )
    tensors = {tensor.name: tensor for header in headers for tensor in header.tensors}
    expected = headers[0].metadata.get("split.tensors.count", len(tensors))
    if len(tensors) != expected:
        raise SetupError(
            f"{paths[0]}: its shards hold {len(tensors)} tensors and should hold {expected}. "
            "Download all shards from the same revision."
        )
    return ModelFiles(paths[0], headers[0].metadata, tensors)
