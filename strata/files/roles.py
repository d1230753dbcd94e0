"""Tells a model from the other GGUF files that are published beside it, by their headers.

Names are no guide: `X-mtp.gguf` is a draft layer from one publisher, and a whole model with its draft layer from
another. The same rules serve for a local folder (shards.py) and for a repo on the hub (selection.py).
"""

import contextlib
import enum
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import PurePath

import attrs

from strata.errors import SetupError
from strata.files import engram
from strata.files.gguf_parser import FileBytes, HeaderParser, TensorRecord
from strata.kernels.formats import FORMATS_BY_ID

_COMPANION_TYPES = ("mmproj", "imatrix", "adapter")  # values of general.type
# llama.cpp gives the first to every vision and audio tower, also to those without a type. The second is a drafter.
_COMPANION_ARCHITECTURES = ("clip", "dflash")
_MAX_DRAFT_TENSORS = 256  # several times the 34 of Flash-Next's draft layer

_DRAFT_NAME = re.compile(r"^mtp[-_.]|[-_.]mtp\.gguf", re.IGNORECASE)
_COMPANION_NAME = re.compile(r"(^|[-_.])(mmproj|imatrix)[-_.]", re.IGNORECASE)


class Role(enum.Enum):
    """What a GGUF file is for, together with its further shards."""

    MODEL = enum.auto()  # with or without a draft layer inside
    DRAFT_LAYER = enum.auto()  # an MTP layer without the model that it drafts for
    OTHER = enum.auto()  # a vision tower, an importance matrix, a LoRA adapter or a bare vocabulary


@attrs.frozen
class Outline:
    """What one file's header shows of its role, and of the kind of model that it belongs to."""

    is_companion: bool = False  # it calls itself a tower, a separate drafter, an importance matrix or an adapter
    has_trunk: bool = False  # it has tensors of a model's own layers
    declares_draft_layer: bool = False
    architecture: object = None
    width: object = None  # the length of an embedding
    has_old_layout: bool = False  # see engram.py
    completes_shards: object = None  # if it is a last shard that has only an n-gram table, the count of the shards
    unknown_tensor: TensorRecord | None = None  # one of an unknown weight type, if the tensors had to be parsed

    def suits(self, model: "Outline") -> bool:
        """Tells whether a draft layer with this outline may be one for `model`."""
        return (self.architecture, self.width) == (model.architecture, model.width)


def read_outline(path: PurePath, data: FileBytes) -> Outline:
    """Parses as little of a header as settles the file's role. Raises what HeaderParser raises.

    Weight types and the file's length are not checked, so a model that cannot be used is still found, and is then
    refused for the true reason.
    """
    parser = HeaderParser(path, data, skips_string_arrays=True)
    outline = Outline()
    metadata = {}
    for key, value in parser.metadata():
        metadata[key] = value
        if key == "general.type" and value in _COMPANION_TYPES:
            return Outline(is_companion=True)
        if key == "general.architecture" and value in _COMPANION_ARCHITECTURES:
            return Outline(is_companion=True)
        may_have_old_layout = outline.architecture == engram.ARCHITECTURE
        is_settled = outline.width and parser.tensor_count > _MAX_DRAFT_TENSORS and not may_have_old_layout
        if key.startswith("tokenizer.") and is_settled:
            return attrs.evolve(outline, has_trunk=True)  # this spares the vocabulary, which is nearly all of a header
        if key == "general.architecture":
            outline = attrs.evolve(outline, architecture=value)
        elif key == f"{outline.architecture}.embedding_length":
            outline = attrs.evolve(outline, width=value)
        elif key.endswith(".nextn_predict_layers"):
            outline = attrs.evolve(outline, declares_draft_layer=bool(value))

    records = list(parser.tensor_records())
    number = metadata.get("split.no")
    is_last_shard = isinstance(number, int) and number + 1 == metadata.get("split.count")
    is_table = [record.name for record in records] == [engram.TABLE_TENSOR]
    return attrs.evolve(
        outline,
        # A draft layer is numbered after the trunk's layers, so only a model has a layer 0.
        has_trunk=any(record.name.startswith("blk.0.") for record in records),
        has_old_layout=engram.OLD_LAYOUT_KEY in metadata,
        completes_shards=metadata["split.count"] if is_last_shard and is_table else None,
        unknown_tensor=next((record for record in records if record.type_id not in FORMATS_BY_ID), None),
    )


def role_of(shards: Sequence[str], outline_of: Callable[[str], Outline]) -> Role:
    """Returns the role of the files named `shards`, asking for no more of their outlines than it needs.

    `outline_of` raises SetupError for a file that is missing or has no readable header. The name then decides.
    """
    try:
        first = outline_of(shards[0])
        if first.is_companion:
            return Role.OTHER
        if first.has_trunk or any(outline_of(shard).has_trunk for shard in shards[1:]):
            return Role.MODEL
    except SetupError:
        return role_by_name(shards[0])
    return Role.DRAFT_LAYER if first.declares_draft_layer else Role.OTHER


def table_among(names: Iterable[str], shard_count: int, outline_of: Callable[[str], Outline]) -> str | None:
    """Returns the first of these files that can be the last of so many shards, as a shared table is (engram.py)."""
    for name in names:
        with contextlib.suppress(SetupError):
            if outline_of(name).completes_shards == shard_count:
                return name
    return None


def is_named_as_tower(name: str) -> bool:
    """Tells a vision tower from the other files of its role, by the word that its converter puts in its name."""
    return "mmproj" in PurePath(name).name.lower()


def role_by_name(name: str) -> Role:
    """Returns the role that a file of this name usually has."""
    file_name = PurePath(name).name
    if _DRAFT_NAME.search(file_name):
        return Role.DRAFT_LAYER
    if _COMPANION_NAME.search(file_name):
        return Role.OTHER
    return Role.MODEL
