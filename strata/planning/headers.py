"""The parts from which a published model's header is described without its file."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from strata.files.gguf_header import Entry, Tensor
from strata.files.shards import ModelFiles
from strata.kernels.formats import FORMATS


def mix(**counts: int) -> list[str]:
    """Returns a list with the given count of each format's name, in which each format is spread evenly."""
    by_position = sorted((index / count, name) for name, count in counts.items() for index in range(count))
    return [name for _, name in by_position]


def weight_entry(name: str, format_name: str, *shape: int) -> Entry:
    """Returns the header entry of the tensor `name`.weight."""
    return f"{name}.weight", shape, FORMATS[format_name]


def header_without_file(
    name: str, architecture: str, vocabulary: int, keys: Mapping[str, object], entries: Iterable[Entry]
) -> ModelFiles:
    """Returns a header that is complete enough to trace and plan the model."""
    metadata = {key: value.tolist() if isinstance(value, np.ndarray) else value for key, value in keys.items()}
    metadata["general.architecture"] = architecture
    metadata["tokenizer.ggml.tokens"] = [""] * vocabulary
    tensors = {
        tensor_name: Tensor(name=tensor_name, shape=shape, format=format, path=Path(name), offset=0)
        for tensor_name, shape, format in entries
    }
    return ModelFiles(path=Path(name), metadata=metadata, tensors=tensors)
