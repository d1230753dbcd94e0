"""Two tiny models that see, with what transformers 5.27.1 makes of three pictures and of a prompt with two of them.

data/vision.zip has the seeded models as llama.cpp's converter wrote them, and for each an .npz with:

- `pixels_N`, `grid_N` and `rows_N` for picture N of FILES: its patches, its size in patches, and the tower's result;
- `messages`, whose image parts name their files, and that prompt's `tokens`, M-RoPE `positions` and `logits`;
- the 24 `greedy` tokens of the reply, and the `greedy_logits` that pick each.

Routers, indexers and the head are clear of ties for this prompt and reply only.
"""

import base64
import functools
import io
import json
import zipfile

import gguf
import numpy as np
import pytest
from PIL import Image

from strata.benchmarks.gguf_layout import lay_out
from strata.files.gguf_header import read_floats
from strata.files.shards import open_model
from strata.kernels.formats import FORMATS
from support.expected import DATA

FILES = ("wide.png", "turned.jpg", "clear.png")  # The second lies on its side by EXIF, and the third has alpha.
each_seeing_architecture = pytest.mark.parametrize("architecture", ["qwen4exp", "qwen35moe"])


@functools.cache
def stored(name):
    """Returns the bytes of a file of the archive."""
    with zipfile.ZipFile(DATA / "vision.zip") as archive:
        return archive.read(name)


def write_seeing_model(folder, architecture="qwen35moe"):
    """Writes a model with its tower beside it, and for Flash-Next its draft layer too. Returns the model's path."""
    prefixes = ("", "mmproj-", "mtp-") if architecture == "qwen4exp" else ("", "mmproj-")
    for prefix in prefixes:
        (folder / f"{prefix}{architecture}.gguf").write_bytes(stored(f"{prefix}{architecture}.gguf"))
    return folder / f"{architecture}.gguf"


def tower_of(model):
    return model.with_name(f"mmproj-{model.name}")


def rewrite_tower(path, *, kind="F16", change=dict, metadata=()):
    """Writes a tower anew. `change` takes its flat tensors by name, and returns those to write."""
    files = open_model(path)
    tensors = change({name: read_floats(tensor) for name, tensor in files.tensors.items()})

    def entry(name):
        shape = files.tensors[name].shape if name in files.tensors else tensors[name].shape
        if len(shape) != 2 or "position" in name:
            return name, shape, FORMATS["F32"]
        return name, shape, FORMATS[kind if shape[0] % FORMATS[kind].block_weights == 0 else "F16"]

    keys = {key: np.float32(value) if isinstance(value, list) else value for key, value in files.metadata.items()}
    (layout,) = lay_out(path, keys | dict(metadata), [[entry(name) for name in tensors]])
    with path.open("wb") as file:
        file.write(layout.header)
        for tensor in layout.tensors:
            file.seek(tensor.offset)
            rows = tensors[tensor.name].reshape(-1, tensor.shape[0])
            file.write(gguf.quantize(rows, gguf.GGMLQuantizationType(tensor.format.id)).tobytes())


@functools.cache
def oracle(architecture):
    return dict(np.load(io.BytesIO(stored(f"{architecture}.npz"))))


def oracle_messages(architecture):
    """Returns the oracle's conversation, with each picture as the bytes of its file."""
    (message,) = json.loads(str(oracle(architecture)["messages"]))
    parts = [part | {"image": stored(part["image"])} if "image" in part else part for part in message["content"]]
    return [message | {"content": parts}]


def saved(image, format="PNG", **options):
    """Returns the bytes of a Pillow image's file."""
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def noise(seed, width=256, height=256):
    """Returns a PNG of random pixels. At the default size, it has 64 tokens."""
    return saved(Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)))


def data_url(file):
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def showing(*parts, role="user"):
    """Returns a message of the embedded API. Each part is a text, or else a picture."""
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return {"role": role, "content": content}
