"""Downloads and conversion, against a mock hub on loopback."""

import http.server
import json
import shutil
import threading

import gguf
import huggingface_hub
import numpy as np
import pytest

from strata import SetupError
from strata.files import hub
from support import tiny_models
from support.direct import errors, open_direct
from support.expected import DATA
from support.file_limit import files_end_at


class Hub(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_HEAD(self):
        data, start = self.server.files[self.path[1:]], int(self.headers.get("Range", "=0-").split("=")[1][:-1])
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", len(data) - start)
        self.send_header("ETag", str(hash(data)))
        self.end_headers()
        return data[start:]

    def do_GET(self):
        data = self.do_HEAD()[: self.server.cut_at]
        self.server.sent += len(data)
        self.wfile.write(data)


@pytest.fixture
def server(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.sent, server.cut_at = {}, 0, None
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("STRATA_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(huggingface_hub, "get_token", lambda: None)
        monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda repo: list(server.files))
        monkeypatch.setattr(
            huggingface_hub, "hf_hub_url", lambda repo, name: f"http://127.0.0.1:{server.server_port}/{name}"
        )
        yield server
        server.shutdown()


def test_a_download_resumes_and_is_then_used_offline(server):
    server.files = {f"Q2/m-Q2-0000{n}-of-00002.gguf": bytes([n]) * 300_000 for n in (1, 2)} | {
        "m-UD-Q2_K.gguf": b"other"
    }
    server.cut_at = 200_000
    with pytest.raises(SetupError, match="the download resumes"):
        hub.locate("own/model:q2")
    server.cut_at = None
    folder = hub.locate("own/model:q2")
    assert [path.read_bytes() for path in sorted(folder.glob("m*"))] == list(server.files.values())[:2]
    assert server.sent == 600_000
    server.files = {}
    assert hub.locate("own/model:Q2") == folder


def test_a_partial_file_of_another_revision_is_dropped(server):
    server.files, server.cut_at = {"m.gguf": b"a" * 300_000}, 200_000
    with pytest.raises(SetupError):
        hub.locate("own/model")
    server.files, server.cut_at = {"m.gguf": b"b" * 300_000}, None
    assert [path.read_bytes() for path in hub.locate("own/model").glob("m*")] == [b"b" * 300_000]


def test_shards_of_two_revisions_are_never_mixed_or_left_over(server):
    server.files, server.cut_at = {"m-00001-of-00002.gguf": b"a" * 100, "m-00002-of-00002.gguf": b"a" * 900}, 500
    with pytest.raises(SetupError):
        hub.locate("own/model")
    server.files, server.cut_at = dict.fromkeys(server.files, b"b" * 900), None
    assert {byte for path in hub.locate("own/model").glob("m*") for byte in path.read_bytes()} == set(b"b")


def test_a_download_resumes_after_a_full_disk(server, tmp_path, monkeypatch):
    server.files = {"m.gguf": np.random.default_rng(0).bytes(300_000)}
    with monkeypatch.context() as patch, pytest.raises(SetupError, match=r"needs another 0\.0 GB"):
        patch.setattr(shutil, "disk_usage", lambda _, real=shutil.disk_usage: real(".")._replace(free=299_999))
        hub.locate("own/model")
    assert not server.sent
    with pytest.raises(SetupError, match="free space"), files_end_at(100_001):
        hub.locate("own/model")
    server.sent = 0
    assert [path.read_bytes() for path in hub.locate("own/model").glob("m*")] == list(server.files.values())
    assert server.sent == 199_999


def test_a_fetched_model_needs_no_write(server):
    server.files = {"m.gguf": b"a"}
    folder = hub.locate("own/model")
    (folder / ".lock").unlink()
    assert hub.locate("own/model") == folder and [path.name for path in folder.iterdir()] == ["m.gguf"]


def test_an_unclear_quant_lists_the_choices(server):
    server.files = {"m-Q4_0.gguf": b"", "m-Q8_0.gguf": b""}
    for name in ("own/model", "own/model:Q5_0"):
        with pytest.raises(SetupError, match=r"m-Q4_0.gguf, m-Q8_0.gguf"):
            hub.locate(name)


def checkpoint():
    """The tiny Granite, as IBM publishes the real one."""
    own = {name.removesuffix(".weight"): values for name, values in tiny_models.granite_tensors().items()}
    tensors = {"embed_tokens": own["token_embd"], "norm": own["output_norm"]}
    for i in range(2):
        b = f"blk.{i}."
        layer = {
            f"self_attn.{x}_proj": own[f"{b}attn_{x}"].reshape(-1, 12, 2, 96).swapaxes(1, 2).reshape(-1, 96)
            for x in "qk"
        }
        layer |= {"self_attn.v_proj": own[b + "attn_v"], "self_attn.o_proj": own[b + "attn_output"]}
        layer |= {"input_layernorm": own[b + "attn_norm"], "post_attention_layernorm": own[b + "ffn_norm"]}
        layer["block_sparse_moe.router.layer"], layer["block_sparse_moe.output_linear"] = (
            own[b + "ffn_gate_inp"],
            own[b + "ffn_down_exps"],
        )
        layer["block_sparse_moe.input_linear"] = np.concatenate(
            [own[b + "ffn_gate_exps"], own[b + "ffn_up_exps"]], axis=1
        )
        tensors |= {f"layers.{i}.{name}": values for name, values in layer.items()}
    index, data = {}, b""
    for name, values in tensors.items():
        raw = gguf.quantize(values, gguf.GGMLQuantizationType.BF16).tobytes()
        index[f"model.{name}.weight"] = {
            "dtype": "BF16",
            "shape": values.shape,
            "data_offsets": [len(data), len(data + raw)],
        }
        data += raw
    config = {
        "model_type": "granitemoe", "num_hidden_layers": 2, "hidden_size": 96, "intermediate_size": 96,
        "num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 12, "num_experts_per_tok": 3,
        "rope_theta": 5000.0, "rms_norm_eps": 1e-6, "attention_multiplier": 0.25, "embedding_multiplier": 6.0,
        "residual_multiplier": 0.5, "logits_scaling": 0.5, "tie_word_embeddings": True, "bos_token_id": 0,
        "eos_token_id": 0, "vocab_size": tiny_models.VOCABULARY, "max_position_embeddings": 512,
    }  # fmt: skip
    model = {"vocab": {token: id for id, token in enumerate(tiny_models.TOKENS)}, "merges": tiny_models.MERGES}
    header = json.dumps(index).encode()
    return {
        "config.json": json.dumps(config).encode(),
        "tokenizer.json": json.dumps({"model": model, "added_tokens": [], "pre_tokenizer": {}}).encode(),
        "tokenizer_config.json": b"{}",
        "model.safetensors": len(header).to_bytes(8, "little") + header + data,
    }


def test_conversion_leaves_a_whole_q8_0_file_or_none(server, tmp_path, monkeypatch):
    server.files, write = checkpoint(), gguf.GGUFWriter.write_tensors_to_file

    def interrupted(writer):
        assert not list(tmp_path.rglob("*.gguf")), "nothing has the final name while it is being written"
        raise KeyboardInterrupt

    monkeypatch.setattr(gguf.GGUFWriter, "write_tensors_to_file", interrupted)
    with pytest.raises(KeyboardInterrupt):
        hub.locate("own/granite")
    assert not [*tmp_path.rglob("*.gguf"), *tmp_path.rglob("*.part")]
    monkeypatch.setattr(gguf.GGUFWriter, "write_tensors_to_file", write)
    with pytest.raises(SetupError, match="free space"), files_end_at(100_000):
        hub.locate("own/granite")
    assert not [*tmp_path.rglob("*.gguf"), *tmp_path.rglob("*.part")]
    assert server.sent == sum(map(len, server.files.values())), "the checkpoint is fetched once"
    (path,) = hub.locate("own/granite").glob("[!.]*")
    assert {tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors} == {"Q8_0", "F32"}
    oracle = np.load(DATA / "granitemoe.npz")
    with open_direct(path, device="cpu") as model:
        assert errors(model.run([oracle["tokens"]])[0][0], oracle["logits"])[0] < 0.04
