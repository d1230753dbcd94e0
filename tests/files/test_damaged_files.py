"""Seeded properties: whatever a file holds, it is read right or refused by a SetupError, quickly."""

import contextlib
import functools
import math
import struct
import time
import tracemalloc

import gguf
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from strata import SetupError
from strata.files.gguf_header import read_header
from strata.files.shards import open_model
from strata.kernels.formats import FORMATS
from support import tiny_models
from support.devices import plan

Kind = gguf.GGUFValueType
seeded = functools.partial(settings, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
architectures = st.sampled_from(list(tiny_models.MODELS))
EDGES = [0, 1, 2, 3, 7, 8, 33, 255, 4096, 1 << 16, 1 << 24, (1 << 31) - 1, (1 << 32) - 1]
words = st.sampled_from([*EDGES, 1 << 40, 1 << 63, (1 << 64) - 1])
values = st.one_of(
    st.sampled_from(EDGES),
    st.sampled_from([np.int32(-1), np.uint64(1 << 63), True, 0.0, -1.0, math.nan, math.inf, "", "{{", [], ["a b"]]),
    st.lists(st.sampled_from([-1, 0, 1, 2, 5, 1 << 30]), max_size=7).map(lambda items: np.array(items, np.int32)),
)


def plans_or_refuses(path, device):
    with contextlib.suppress(SetupError):
        assert plan(path, device).program.layers


@seeded(max_examples=40)
@given(
    metadata=st.dictionaries(
        st.text(min_size=1, max_size=9),
        st.one_of(st.integers(0, 2**32 - 1), st.booleans(), st.text(min_size=1), st.lists(st.text(), min_size=1)),
    ),
    shapes=st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=4), max_size=4),
    kind=st.sampled_from(["F32", "Q8_0", "Q4_K", "IQ2_S"]),
)
def test_a_header_is_read_as_the_gguf_package_wrote_it(tmp_path, metadata, shapes, kind):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "any")
    kind = gguf.GGMLQuantizationType[kind]
    weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    for key, value in metadata.items():
        kinds = {int: gguf.GGUFValueType.UINT32}
        writer.add_key_value(key, value, kinds.get(type(value), gguf.GGUFValueType.get_type(value)))
    for n, (blocks, *rest) in enumerate(shapes):
        writer.add_tensor(str(n), np.full((*rest[::-1], blocks * block_bytes), n + 1, np.uint8), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    header = read_header(tmp_path / "m.gguf")
    data = (tmp_path / "m.gguf").read_bytes()
    assert header.metadata == {"general.architecture": "any", **metadata}
    assert [tensor.shape for tensor in header.tensors] == [(blocks * weights, *rest) for blocks, *rest in shapes]
    for n, tensor in enumerate(header.tensors):
        assert data[tensor.offset :][: tensor.size_bytes] == bytes([n + 1]) * tensor.size_bytes


@seeded(max_examples=300)
@given(architecture=architectures, data=st.data())
def test_changed_or_missing_bytes(models, tmp_path, architecture, data):
    content = bytearray(models[architecture].read_bytes())
    path = tmp_path / "m.gguf"
    places = st.integers(4, read_header(models[architecture]).tensors[0].offset - 8)
    patches = st.binary(min_size=1, max_size=1) | words.map(lambda word: struct.pack("<Q", word))
    for at, patch in data.draw(st.lists(st.tuples(places, patches), min_size=1, max_size=3)):
        content[at : at + len(patch)] = patch
    # Most files keep their length, since a cut would hide what the changed bytes do.
    end = data.draw(st.sampled_from([None, None, None, -1]) | st.just(None) | places)
    path.write_bytes(content[:end])
    with contextlib.suppress(SetupError):
        assert all(tensor.offset + tensor.size_bytes <= path.stat().st_size for tensor in read_header(path).tensors)
    plans_or_refuses(path, "cpu")


@seeded(max_examples=200)
@given(architecture=architectures, data=st.data())
def test_any_value_under_any_key_and_any_tensor_changed(models, tmp_path, architecture, data):
    metadata = tiny_models.described(architecture)
    tensors = {t.name: (t.name, t.shape, t.format) for t in open_model(models[architecture]).tensors.values()}
    unset = ["nextn_predict_layers", "attention.recurrent_layers", "rope.dimension_count", "attention.key_length"]
    keys = [*metadata, *(f"{architecture}.{key}" for key in unset), "general.alignment", "general.sampling.top_k"]
    keys += ["split.no", "split.count", "split.tensors.count"]
    metadata |= data.draw(st.dictionaries(st.sampled_from(keys), values | st.none(), max_size=2))
    for name in data.draw(st.lists(st.sampled_from(list(tensors)), max_size=1)):
        shape = tensors.pop(name)[1]
        shape = data.draw(st.sampled_from([None, shape, shape[:1], shape[::-1], (*shape, 2), (shape[0], 1)]))
        if shape:
            formats = [format for format in FORMATS.values() if shape[0] % format.block_weights == 0]
            tensors[name] = (name, shape, data.draw(st.sampled_from(formats)))
    tiny_models.write_sparse(
        tmp_path / "m.gguf",
        {key: value for key, value in metadata.items() if value is not None},
        list(tensors.values()),
    )
    plans_or_refuses(tmp_path / "m.gguf", data.draw(st.sampled_from(["cpu", "emulator"])))


def counts(*, tensors=0, keys=0):
    return struct.pack("<QQ", tensors, keys)


def one_key(kind):
    """Returns the start of a header with one key of that type. The key's name is empty, and its value is to follow."""
    return counts(keys=1) + struct.pack("<QI", 0, kind)


def array(kind, count):
    return struct.pack("<IQ", kind, count)


def one_tensor(*, axes):
    """Returns the start of a header with one tensor. Its name is empty, and its shape is to follow."""
    return counts(tensors=1) + struct.pack("<QI", 0, axes)


ABSURD_CLAIMS = {
    "tensors": counts(tensors=1 << 40),
    "keys": counts(keys=1 << 40),
    "text": one_key(Kind.STRING) + struct.pack("<Q", 1 << 30),
    "numbers": one_key(Kind.ARRAY) + array(Kind.FLOAT64, 1 << 27),
    "texts": one_key(Kind.ARRAY) + array(Kind.STRING, 1 << 27),
    "arrays of arrays": one_key(Kind.ARRAY) + array(Kind.ARRAY, 1 << 21) * 2,
    "depth": one_key(Kind.ARRAY) + array(Kind.ARRAY, 1) * 5000,
    "axes": one_tensor(axes=1 << 28),
    "shape": one_tensor(axes=4) + struct.pack("<4QIQ", *[1 << 63] * 4, 0, 0),
}


@pytest.mark.parametrize("claim", ABSURD_CLAIMS.values(), ids=ABSURD_CLAIMS)
def test_absurd_sizes_are_refused_at_once_even_if_the_file_could_hold_them(tmp_path, claim):
    with (tmp_path / "m.gguf").open("wb") as file:
        file.write(b"GGUF" + struct.pack("<I", 3) + claim)
        file.truncate(1 << 32)
    began = time.process_time()
    tracemalloc.start()
    try:
        with pytest.raises(SetupError, match=r"is damaged|is cut short"):
            read_header(tmp_path / "m.gguf")
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
        assert time.process_time() - began < 0.1
    finally:
        tracemalloc.stop()
