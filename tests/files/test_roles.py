"""Models, draft layers and the other GGUF files in a folder are told apart by their headers, whatever their names."""

import os

import pytest

from strata import SetupError
from strata.files.gguf_parser import HeaderParser
from strata.files.shards import draft_files, open_model, tower_files
from strata.kernels.formats import FORMATS
from support import tiny_models

COMPANIONS = {
    "eyes.gguf": ({"general.architecture": "clip"}, "v.blk.0.attn_q.weight"),
    "ears.gguf": ({"general.type": "mmproj"}, "a.blk.0.attn_q.weight"),
    "importance.gguf": ({"general.type": "imatrix"}, "blk.0.attn_q.weight.in_sum2"),
    "mtp-lora.gguf": ({"general.architecture": "qwen4exp", "general.type": "adapter"}, "blk.0.attn_q.weight.lora_a"),
}


def write_model_with_draft_layer(path, shards=1):
    """The draft layer's tensors come first, so that with enough shards the first shard looks like a draft layer."""

    def with_draft_layer(tensors):
        return tiny_models.draft_tensors() | tensors

    return tiny_models.write(path, "qwen4exp", change=with_draft_layer, metadata=tiny_models.DRAFT, shards=shards)


@pytest.mark.parametrize("name", ["Tiny-IQ3_S-mtp.gguf", "mtp-Tiny.gguf", "Tiny-imatrix-Q8_0.gguf", "no-mmproj.gguf"])
def test_a_model_is_found_under_any_name(tmp_path, name):
    (model,) = write_model_with_draft_layer(tmp_path / name)
    assert open_model(tmp_path).path == model
    assert draft_files(tmp_path) == []


def test_a_model_whose_first_shard_holds_no_trunk_is_a_model(tmp_path):
    shards = write_model_with_draft_layer(tmp_path / "mtp-m.gguf", shards=150)
    assert b"blk.0." not in shards[0].read_bytes()
    assert open_model(tmp_path).path == shards[0]
    assert draft_files(tmp_path) == []


def test_a_draft_layer_and_companions_are_told_under_any_name(tmp_path):
    (model,) = tiny_models.write(tmp_path / "m.gguf", "qwen4exp")
    (tmp_path / "MTP").mkdir()
    drafts = [tiny_models.write_draft(tmp_path / name) for name in ("MTP/Q8_0.gguf", "head.gguf")]
    for name, (metadata, tensor) in COMPANIONS.items():
        tiny_models.write_sparse(tmp_path / name, metadata, [(tensor, (32,), FORMATS["F32"])])
    (tmp_path / "folder.gguf").mkdir()
    (tmp_path / "._m.gguf").write_bytes(b"what macOS leaves on a foreign drive")
    assert open_model(tmp_path).path == model
    assert draft_files(tmp_path) == drafts


def test_a_split_draft_layer_is_listed_once(tmp_path):
    def only_the_draft_layer(_):
        return tiny_models.draft_tensors()

    path = tmp_path / "mtp-m.gguf"
    shards = tiny_models.write(path, "qwen4exp", change=only_the_draft_layer, metadata=tiny_models.DRAFT, shards=2)
    assert draft_files(tmp_path) == shards[:1]


def test_a_model_that_is_cut_short_is_still_the_folders_model(tmp_path):
    (model,) = write_model_with_draft_layer(tmp_path / "m-mtp.gguf")
    os.truncate(model, model.stat().st_size // 2)
    with pytest.raises(SetupError, match=r"m-mtp\.gguf is cut short"):
        open_model(tmp_path)


def test_names_decide_where_no_header_can_be_read(tmp_path):
    for name in ("m.gguf", "mmproj-F16.gguf", "mtp-m.gguf"):
        (tmp_path / name).touch()
    assert draft_files(tmp_path) == [tmp_path / "mtp-m.gguf"]
    with pytest.raises(SetupError, match=r"[/\\]m\.gguf is not a GGUF file"):
        open_model(tmp_path)


def test_finding_a_model_and_its_companions_decodes_its_vocabulary_once(tmp_path, monkeypatch):
    """A real vocabulary takes a fifth of a second, which every start would wait for each time."""
    (model,) = tiny_models.write(tmp_path / "m.gguf", "qwen4exp")
    vocabularies = []
    read_metadata = HeaderParser.metadata

    def read_and_note(parser):
        for key, value in read_metadata(parser):
            if key == "tokenizer.ggml.tokens":
                vocabularies.append(value)
            yield key, value

    monkeypatch.setattr(HeaderParser, "metadata", read_and_note)
    assert tower_files(tmp_path) == []
    assert vocabularies == []
    assert draft_files(tmp_path) == []
    assert open_model(tmp_path).path == model
    assert sum(map(bool, vocabularies)) == 1
