"""The tiny DeepSeek, spread over a sparse file so that its offsets are as large as the real one's."""

import gguf
import numpy as np
import pytest

from strata.benchmarks.gguf_layout import lay_out
from strata.files.engram import TABLE_TENSOR
from strata.files.shards import open_model
from strata.kernels.formats import FORMATS
from support.direct import errors, open_direct
from support.engines import open_engine
from support.expected import DEEPSEEK, SIXTEEN_BIT
from support.processes import linux_only

pytestmark = linux_only("elsewhere the file might really take 69 GB")

ORACLE = np.load(DEEPSEEK.with_name("deepseek41.npz"))
TOKENS = ORACLE["tokens"][:48]
SETTINGS = {"max_context": 256, "spec": 0, "expert_cache": 20}


def bytes_of(tensor):
    return np.fromfile(tensor.path, np.uint8, tensor.size_bytes, offset=tensor.offset)


def writable(value):
    """Returns a key's value in the form that `lay_out` takes."""
    if not isinstance(value, list) or isinstance(value[0], str):
        return value
    if isinstance(value[0], float):
        return np.array(value, np.float32)
    return np.array(value, np.uint64)


@pytest.fixture(scope="module")
def spread_out(tmp_path_factory):
    """Has the first head's rows of the table across its byte 2^32, the others across 2^36, and all weights after it."""
    files = open_model(DEEPSEEK)
    *weights, table = files.tensors.values()
    width, _ = table.shape
    rows = gguf.dequantize(bytes_of(table), gguf.GGMLQuantizationType.IQ4_NL).reshape(-1, width)
    row_bytes = rows[0].nbytes
    old_starts = files.metadata["deepseek41.ple.head_offsets"]
    starts = [2**32 // row_bytes - 100, *(2**36 // row_bytes - 500 + start for start in old_starts[1:])]
    heads = np.split(rows, old_starts[1:])

    metadata = {key: value for key, value in files.metadata.items() if not key.startswith("split.")}
    metadata["deepseek41.ple.head_offsets"] = starts
    entries = [(TABLE_TENSOR, (width, starts[-1] + len(heads[-1])), FORMATS["F32"])]
    entries += [(tensor.name, tensor.shape, tensor.format) for tensor in weights]
    path = tmp_path_factory.mktemp("offsets") / "m.gguf"
    (layout,) = lay_out(path, {key: writable(value) for key, value in metadata.items()}, [entries])
    new_table, *new_weights = layout.tensors
    assert new_weights[0].offset > 2**36
    with path.open("wb") as file:
        file.write(layout.header)
        for start, head in zip(starts, heads, strict=True):
            file.seek(new_table.offset + start * row_bytes)
            file.write(head.tobytes())
        for old, new in zip(weights, new_weights, strict=True):
            file.seek(new.offset)
            file.write(bytes_of(old).tobytes())
    yield path
    path.unlink()


@pytest.mark.slow_on_emulator
def test_windows(spread_out, device):
    with open_direct(spread_out, device=device, **SETTINGS) as model:
        ((logits, _),) = model.run([TOKENS])
    overall, worst = errors(logits, ORACLE["logits"][: len(TOKENS)])
    assert overall < SIXTEEN_BIT[0]
    assert worst < SIXTEEN_BIT[1]


@pytest.mark.slow_on_emulator
async def test_a_pass(spread_out, cuda, last_logits):
    async with open_engine(spread_out, device=cuda, prompt_cache=0, **SETTINGS) as engine:
        reply = await engine.complete(TOKENS.tolist(), max_tokens=1)
        error, _ = errors(last_logits()[None], ORACLE["logits"][[len(TOKENS) - 1]])
    assert reply.finish.prompt_passes
    assert error < SIXTEEN_BIT[1]
