"""The generated models: their tensors against published files, and what the engine makes of them."""

import math
from collections import Counter

import attrs
import gguf
import numpy as np
import pytest

from strata.benchmarks import deepseek_flash, generate, qwen36
from strata.benchmarks.drift import has_drift
from strata.benchmarks.gguf_layout import lay_out
from strata.benchmarks.random_weights import make_block_pool
from strata.kernels.formats import FORMATS
from strata.kernels.sizes import GIB
from strata.planning.blueprint import make_blueprint
from strata.planning.card import Hardware
from strata.planning.memory import vram_bytes
from strata.settings.fields import Settings
from support import tiny_models
from support.devices import CARDS
from support.direct import open_direct

# The size of unsloth/Qwen3.6-35B-A3B-MTP-GGUF's UD-Q4_K_M file, and the offset of its first tensor.
PUBLISHED_BYTES = 22_663_387_424
PUBLISHED_HEADER_BYTES = 10_991_392


@pytest.fixture
def folder(tmp_path):
    """A folder that is emptied after the test, since a generated model takes a gigabyte."""
    yield tmp_path
    for path in tmp_path.glob("*.gguf"):
        path.unlink()


def test_qwen36_has_the_tensors_of_the_published_file():
    tensors = qwen36.tensors(qwen36.LAYERS, qwen36.EXPERTS, draft=True)
    assert len(tensors) == 753
    tensor_bytes = sum(tensor.format.bytes_for(math.prod(tensor.shape)) for tensor in tensors)
    assert tensor_bytes == PUBLISHED_BYTES - PUBLISHED_HEADER_BYTES


def test_deepseek_has_the_tensors_of_the_published_file():
    *backbone, table = deepseek_flash.tensors(layers=40, experts=384, table_rows=768_022_850)
    sizes = {tensor.name: tensor.format.bytes_for(math.prod(tensor.shape)) for tensor in [*backbone, table]}
    assert len(sizes) == 1043
    assert sizes.pop(table.name) == 110_595_290_400
    assert sum(sizes.values()) == pytest.approx(138_233_186_400, abs=100_000)  # its four shards, with their headers


def test_deepseek_has_the_signed_key_that_llama_cpp_requires(tmp_path):
    key = "deepseek41.attention.indexer.candidate_source_layer"
    metadata = deepseek_flash.metadata(layers=40, experts=8, head_sizes=[7] * 48)
    (layout,) = lay_out(tmp_path / "m.gguf", {key: metadata[key]}, [[]])
    layout.path.write_bytes(layout.header)
    field = gguf.GGUFReader(layout.path).fields[key]
    assert (field.types, field.contents()) == ([gguf.GGUFValueType.INT32], 20)


@pytest.mark.parametrize("name", ["IQ1_S", "IQ1_M"])
def test_random_blocks_have_the_size_that_was_asked_for(name):
    format = FORMATS[name]
    rng = np.random.default_rng(0)
    blocks = make_block_pool(rng, format, rms=0.01).draw(rng, 640 * format.block_bytes)
    weights = gguf.dequantize(blocks.reshape(640, -1), gguf.GGMLQuantizationType[name])
    assert weights.std() == pytest.approx(0.01, rel=0.05)


def test_qwen36_runs_from_its_shards_with_skewed_routing(folder):
    generate.main([f"{folder}/m.gguf", "--model", "qwen3.6", "--layers", "4", "--experts", "32", "--shards", "2"])
    with open_direct(folder, spec=0) as model:
        ((logits, _),) = model.run([list(range(1000, 1032))])
        experts = np.concatenate(model.traces)["expert"]

    assert np.allclose(logits.std(axis=1), 2, rtol=0.2)
    assert len(set(logits.argmax(axis=1))) == len(logits)
    for layer in range(4):
        counts = sorted(Counter(experts[:, layer].ravel()).values())
        assert len(counts) > 16
        assert sum(counts[-16:]) > 0.75 * sum(counts)


def test_an_option_of_the_other_model_is_refused(folder, capsys):
    with pytest.raises(SystemExit):
        generate.main([f"{folder}/m.gguf", "--model", "qwen3.6", "--ple-rows", "1000"])
    assert "qwen3.6 has no n-gram table" in capsys.readouterr().err


@pytest.mark.parametrize("architecture", [75, 86])
def test_qwen36_is_planned_with_passes_and_drafts_in_8_gib(folder, architecture, monkeypatch):
    monkeypatch.setattr("strata.machine.ram.available_ram_bytes", lambda *_: 32 * GIB)
    tensors = qwen36.tensors(qwen36.LAYERS, qwen36.EXPERTS, draft=True)
    metadata = qwen36.metadata(qwen36.LAYERS, qwen36.EXPERTS, draft=True)
    path = tiny_models.write_sparse(folder / "m.gguf", metadata, [tensor.entry for tensor in tensors])
    card = attrs.evolve(CARDS[architecture], free_bytes=10 * GIB)

    blueprint = make_blueprint(path, Settings(vram=8), Hardware((card,), card.name))

    assert vram_bytes(blueprint.program, blueprint.plan) <= 8 * GIB
    assert blueprint.has_passes
    assert blueprint.program.draft_chain
    assert blueprint.program.limits.prefetch_blocks
    slots = sum(len(slot_class.offsets) for slot_class in blueprint.plan.expert_cache.classes)
    assert slots > qwen36.LAYERS * qwen36.EXPERTS // 4


def experts_in_successive_rows(experts, rows):
    """Returns the mean number of distinct experts in one layer, from an array of them by row, layer and rank."""
    groups = np.lib.stride_tricks.sliding_window_view(experts, rows, axis=0)
    return np.mean([len(np.unique(in_layer)) for in_group in groups for in_layer in in_group])


@pytest.mark.slow
def test_with_drift_a_reply_s_rows_share_experts_and_random_tokens_do_not(folder):
    generate.main([f"{folder}/m.gguf", "--layers", "4", "--experts", "64", "--ple-rows", "1000", "--drift"])
    assert has_drift(folder)
    random_tokens = np.random.default_rng(0).integers(240_000, size=48).tolist()
    with open_direct(folder, spec=0) as model:
        ((_, reply),) = model.run([random_tokens], new_tokens=48, temperature=1, top_k=20, seed=1, ignore_eos=True)
        experts = np.concatenate(model.traces)["expert"]

    assert len(set(reply)) > 36, "the reply loops"
    in_prompt, in_reply = np.split(experts, [len(random_tokens)])
    assert experts_in_successive_rows(in_reply, 4) < 0.9 * experts_in_successive_rows(in_prompt, 4)


@pytest.mark.slow
def test_deepseek_runs_from_its_shards(folder):
    generate.main([f"{folder}/m.gguf", "--model", "deepseek", "--layers", "6", "--experts", "8", "--shards", "3"])
    with open_direct(folder, spec=0) as model:
        ((logits, _),) = model.run([list(range(1000, 1008))])
        assert model.blueprint.chat.dialect.turn_start_tokens(model.blueprint.tokenizer) == [128_799, 128_803, 128_804]
    assert np.abs(np.corrcoef(logits) - np.eye(len(logits))).max() < 0.2, "the tokens do not stay distinct"
