"""Turns what a user calls a model into a local path, downloading and converting it once if need be.

A model from Hugging Face lives in the cache, under models/OWNER/REPO/QUANT. That folder is judged by the headers and
lengths of its files alone, so an ordinary start hashes nothing, writes nothing and needs no network. Checksums are
compared when a file is fetched (download.py), and when a damaged model is repaired.
"""

import shutil
from collections.abc import Callable
from pathlib import Path

from strata.errors import SetupError
from strata.files.hub_name import SOURCES, parse_hub_name
from strata.files.shards import holds_whole_model


def locate(model: str, check_cancelled: Callable[[], None] = lambda: None) -> Path:
    """Returns the file or folder to open for `model`, which is a path or a Hugging Face `repo[:quant]`.

    It blocks while it fetches the model, or the files of it that are missing or damaged, and calls `check_cancelled`
    often meanwhile. Whatever that raises passes through, and the next call resumes. Failures raise SetupError.
    """
    path = Path(model).expanduser()
    if path.exists():
        return path
    name = parse_hub_name(model)
    if name is None:
        raise SetupError(f"{model} does not exist. Name a GGUF file, its folder, or a Hugging Face repo[:quant].")

    if not holds_whole_model(name.folder):
        from strata.files import fetch  # here, because Hugging Face's client is slow to import, and few starts need it

        fetch.fill_cache(name, check_cancelled)
    shutil.rmtree(name.folder / SOURCES, ignore_errors=True)
    return name.folder
