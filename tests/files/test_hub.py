"""Choosing, downloading and converting a model from a mock hub on loopback, and what a rerun makes of the cache."""

import hashlib
import json
import os
import shutil
import subprocess

import gguf
import numpy as np
import pytest
import trio

from strata import SetupError, open_engine
from strata.files.hub import locate
from strata.files.shards import open_model
from strata.kernels.system.file_lock import locked
from support import tiny_models
from support.direct import errors, open_direct
from support.expected import DATA
from support.file_limit import files_end_at
from support.mock_hub import FILE_BYTES, HEADER_READ_BYTES, cdn_etag, gguf_files
from support.processes import INTERRUPTIBLE, press_ctrl_c


def fetched(model="own/model"):
    """Locates a model, and returns the contents of all that its folder holds but the lock."""
    return [path.read_bytes() for path in sorted(locate(model).glob("[!.]*"))]


def leave_partial(hub, tmp_path, name, content):
    """Stores a partial download, under the name that every version of Strata gives it."""
    data = hub.files[name]
    version = hashlib.sha256(f"{cdn_etag(data)} {len(data)}".encode()).hexdigest()[:16]
    partial = tmp_path / f"cache/models/own/model/default/{name}.{version}.part"
    partial.parent.mkdir(parents=True)
    partial.write_bytes(content)


def interrupt_download(hub, at_byte, model="own/model"):
    hub.fails_from_byte = at_byte
    with pytest.raises(SetupError, match="the download resumes"):
        locate(model)
    hub.fails_from_byte = None
    hub.sent_bytes = 0


def test_a_download_resumes_in_a_later_run(hub):
    shards = gguf_files("Q2/m-Q2.gguf", shards=2)
    hub.files = shards | gguf_files("m-UD-Q2_K.gguf")
    interrupt_download(hub, at_byte=600_000, model="own/model:q2")
    assert fetched("own/model:q2") == list(shards.values())
    assert hub.sent_bytes <= 2 * FILE_BYTES - 600_000 + HEADER_READ_BYTES


def test_a_fetched_model_needs_no_network_no_write_and_no_hashing(hub):
    hub.files = gguf_files(shards=2)
    folder = locate("own/model")
    (folder / ".lock").unlink()
    for shard in folder.iterdir():
        shard.write_bytes(shard.read_bytes()[:-1] + b"\0")  # only hashing the whole file would notice
    hub.requests = 0
    assert locate("own/model") == folder
    assert sorted(path.name for path in folder.iterdir()) == list(hub.files)
    assert hub.requests == 0


def test_dropped_connections_are_resumed_for_as_long_as_bytes_come(hub):
    hub.files = gguf_files()
    hub.drops_after_bytes = FILE_BYTES // 30
    assert fetched() == list(hub.files.values())
    assert hub.sent_bytes <= FILE_BYTES + HEADER_READ_BYTES


@pytest.mark.parametrize("kind", ["list", "head", "get"])
@pytest.mark.parametrize(
    "status, headers, asked_s",
    [(429, {"RateLimit": '"api";r=0;t=70'}, 70), (429, {"Retry-After": 70}, 70), (429, {}, 1), (503, {}, 1)],
)
def test_a_busy_hub_is_asked_again_when_it_says(hub, waits, kind, status, headers, asked_s):
    hub.files = gguf_files()
    hub.refusals[kind] = [(status, headers)] * 2
    assert fetched() == list(hub.files.values())
    assert 2 * asked_s <= sum(waits) <= 2 * asked_s + 2


def test_a_hub_that_cannot_be_reached_is_not_waited_for(hub, waits):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(SetupError, match="Check the name, the network"):
        locate("own/model")
    assert sum(waits) < 30  # some versions of huggingface_hub insist for that long


@pytest.mark.parametrize("status, is_retried", [(403, False), (404, False), (502, True)])
def test_a_lasting_refusal_ends_in_one_message(hub, waits, status, is_retried):
    hub.files = gguf_files()
    hub.refusals["get"] = [(status, {})] * 1000
    with pytest.raises(SetupError, match=str(status)) as raised:
        locate("own/model")
    assert "\n" not in str(raised.value)
    assert bool(waits) == is_retried
    assert sum(waits) < 600


def test_a_server_that_ignores_ranges_still_gives_the_right_file(hub, tmp_path):
    hub.files = gguf_files()
    hub.ignores_ranges = True
    leave_partial(hub, tmp_path, "m.gguf", hub.files["m.gguf"][:300_000])
    assert fetched() == list(hub.files.values())


@pytest.mark.parametrize(
    "good_bytes, tail, needed_bytes",
    [
        (600_000, b"", 400_000),
        (FILE_BYTES, b"", 0),
        (600_000, bytes(100_000), 400_000),
        (600_000, bytes(400_000), 400_000),
        (600_000, b"x" * 100_000, 300_000 + FILE_BYTES),
        (600_000, b"x" * 400_000, FILE_BYTES),
        (FILE_BYTES, b"x", FILE_BYTES),
    ],
    ids=["good", "complete", "zeroed", "zeroed to the end", "wrong", "wrong to the end", "too long"],
)
def test_only_the_good_part_of_a_partial_file_is_kept(hub, tmp_path, good_bytes, tail, needed_bytes):
    hub.files = gguf_files()
    leave_partial(hub, tmp_path, "m.gguf", hub.files["m.gguf"][:good_bytes] + tail)
    assert fetched() == list(hub.files.values())
    assert hub.sent_bytes <= needed_bytes + HEADER_READ_BYTES


def test_bytes_that_do_not_match_the_hubs_checksum_are_never_kept(hub, tmp_path):
    hub.files = gguf_files()
    hub.served_instead = gguf_files(seed=1)
    with pytest.raises(SetupError, match="checksum"):
        locate("own/model")
    assert not list(tmp_path.rglob("m.gguf*"))


def test_a_partial_file_of_another_revision_is_dropped(hub):
    hub.files = gguf_files(shards=2)
    interrupt_download(hub, at_byte=600_000)
    hub.files = gguf_files(shards=2, seed=1)
    assert fetched() == list(hub.files.values())
    assert hub.sent_bytes <= 2 * FILE_BYTES + HEADER_READ_BYTES


def test_a_download_resumes_after_a_full_disk(hub, monkeypatch):
    hub.files = gguf_files()
    nearly_full = shutil.disk_usage(".")._replace(free=FILE_BYTES - 1)
    with monkeypatch.context() as patch, pytest.raises(SetupError, match=r"needs another 0\.0 GB"):
        patch.setattr(shutil, "disk_usage", lambda _: nearly_full)
        locate("own/model")
    assert hub.sent_bytes <= HEADER_READ_BYTES

    with pytest.raises(SetupError, match="free space"), files_end_at(600_001):
        locate("own/model")
    hub.sent_bytes = 0
    assert fetched() == list(hub.files.values())
    assert hub.sent_bytes <= FILE_BYTES - 600_001 + HEADER_READ_BYTES


@pytest.mark.parametrize("kept_bytes", [FILE_BYTES - 1, 30, 0, None])
@pytest.mark.parametrize("shard", [0, 1])
def test_a_cached_shard_that_is_cut_short_or_gone_is_fetched_again_alone(hub, shard, kept_bytes):
    hub.files = gguf_files("m-mtp.gguf", shards=2)
    path = locate("own/model") / list(hub.files)[shard]
    if kept_bytes is None:
        path.unlink()
    else:
        os.truncate(path, kept_bytes)
    hub.sent_bytes = 0
    assert fetched() == list(hub.files.values())
    assert hub.sent_bytes <= FILE_BYTES + HEADER_READ_BYTES


@pytest.mark.parametrize("new_name", ["m.gguf", "renamed.gguf"])
def test_a_repair_leaves_no_shard_of_an_older_revision(hub, new_name):
    hub.files = gguf_files(shards=2)
    os.truncate(locate("own/model") / "m-00002-of-00002.gguf", 5000)
    hub.files = gguf_files(new_name, shards=2, seed=1)
    assert fetched() == list(hub.files.values())


def test_a_file_that_is_cut_short_on_the_hub_is_blamed_on_the_hub(hub):
    hub.files = {"m.gguf": gguf_files()["m.gguf"][:-1]}
    with pytest.raises(SetupError, match="own/model itself holds a damaged file"):
        locate("own/model")


def test_an_unclear_quant_lists_the_choices(hub):
    hub.files = gguf_files("m-Q4_0.gguf") | gguf_files("m-Q8_0.gguf")
    for name in ("own/model", "own/model:Q5_0"):
        with pytest.raises(SetupError, match=r"m-Q4_0.gguf, m-Q8_0.gguf"):
            locate(name)


@pytest.mark.parametrize("model", ["own/model", "own/model:IQ3_S"])
@pytest.mark.parametrize("name", ["Tiny-IQ3_S-mtp.gguf", "mtp-Tiny.IQ3_S.gguf", "Tiny-imatrix-IQ3_S.gguf"])
def test_the_model_in_a_repo_is_told_by_its_header(hub, model, name):
    long_header = {"tokenizer.ggml.tokens": ["token"] * 20_000}
    whole = gguf_files(name, metadata={"any.nextn_predict_layers": 1, **long_header})
    draft = gguf_files("head-IQ3_S.gguf", layer=48, metadata={"any.nextn_predict_layers": 1, **long_header})
    tower = gguf_files("eyes-IQ3_S.gguf", metadata={"general.architecture": "clip"})
    hub.files = draft | tower | whole
    assert fetched(model) == list(whole.values())
    assert hub.sent_bytes < 2 * FILE_BYTES
    hub.requests = 0
    assert open_model(locate(model)).path.name == name
    assert hub.requests == 0


def safetensors(tensors):
    index = {}
    data = b""
    for name, values in tensors.items():
        raw = gguf.quantize(values, gguf.GGMLQuantizationType.BF16).tobytes()
        index[name] = {"dtype": "BF16", "shape": values.shape, "data_offsets": [len(data), len(data) + len(raw)]}
        data += raw
    header = json.dumps(index).encode()
    return len(header).to_bytes(8, "little") + header + data


def checkpoint_tensors():
    """Returns the tiny Granite's tensors under the names, and in the order of rows, that transformers gives them."""
    tensors = {name.removesuffix(".weight"): values for name, values in tiny_models.granite_tensors().items()}

    def rotary_halves(projection):
        return projection.reshape(-1, 12, 2, 96).swapaxes(1, 2).reshape(-1, 96)

    modules = {"embed_tokens": tensors["token_embd"], "norm": tensors["output_norm"]}
    for layer in range(2):
        of_layer = {name.removeprefix(f"blk.{layer}."): values for name, values in tensors.items()}
        gate_and_up = np.concatenate([of_layer["ffn_gate_exps"], of_layer["ffn_up_exps"]], axis=1)
        layer_modules = {
            "input_layernorm": of_layer["attn_norm"],
            "self_attn.q_proj": rotary_halves(of_layer["attn_q"]),
            "self_attn.k_proj": rotary_halves(of_layer["attn_k"]),
            "self_attn.v_proj": of_layer["attn_v"],
            "self_attn.o_proj": of_layer["attn_output"],
            "post_attention_layernorm": of_layer["ffn_norm"],
            "block_sparse_moe.router.layer": of_layer["ffn_gate_inp"],
            "block_sparse_moe.input_linear": gate_and_up,
            "block_sparse_moe.output_linear": of_layer["ffn_down_exps"],
        }
        modules |= {f"layers.{layer}.{name}": values for name, values in layer_modules.items()}
    return {f"model.{name}.weight": values for name, values in modules.items()}


@pytest.fixture
def granite(hub):
    """The mock hub, holding the tiny Granite as IBM publishes the real one."""
    config = {
        "model_type": "granitemoe",
        "num_hidden_layers": 2,
        "hidden_size": 96,
        "intermediate_size": 96,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_local_experts": 12,
        "num_experts_per_tok": 3,
        "rope_theta": 5000.0,
        "rms_norm_eps": 1e-6,
        "attention_multiplier": 0.25,
        "embedding_multiplier": 6.0,
        "residual_multiplier": 0.5,
        "logits_scaling": 0.5,
        "tie_word_embeddings": True,
        "bos_token_id": 0,
        "eos_token_id": 0,
        "vocab_size": tiny_models.VOCABULARY,
        "max_position_embeddings": 512,
    }
    bpe = {"vocab": {token: id for id, token in enumerate(tiny_models.TOKENS)}, "merges": tiny_models.MERGES}
    hub.files = {
        "config.json": json.dumps(config).encode(),
        "tokenizer.json": json.dumps({"model": bpe, "added_tokens": [], "pre_tokenizer": {}}).encode(),
        "tokenizer_config.json": b"{}",
        "model.safetensors": safetensors(checkpoint_tensors()),
    }
    return hub


def test_conversion_leaves_a_whole_q8_0_file_or_none(granite, tmp_path, monkeypatch):
    def interrupted(writer):
        assert not list(tmp_path.rglob("*.gguf")), "nothing has the final name while it is being written"
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(gguf.GGUFWriter, "write_tensors_to_file", interrupted)
        locate("own/granite")
    assert not [*tmp_path.rglob("*.gguf"), *tmp_path.rglob("*.part")]

    with pytest.raises(SetupError, match="free space"), files_end_at(100_000):
        locate("own/granite")
    assert not [*tmp_path.rglob("*.gguf"), *tmp_path.rglob("*.part")]

    (path,) = locate("own/granite").glob("[!.]*")
    assert granite.sent_bytes < 2 * len(granite.files["model.safetensors"]), "the checkpoint is fetched once"
    assert {tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors} == {"Q8_0", "F32"}
    oracle = np.load(DATA / "granitemoe.npz")
    with open_direct(path, device="cpu") as model:
        assert errors(model.run([oracle["tokens"]])[0][0], oracle["logits"])[0] < 0.04


def test_the_download_of_a_checkpoint_resumes(granite):
    weights_bytes = len(granite.files["model.safetensors"])
    interrupt_download(granite, at_byte=weights_bytes - 100, model="own/granite")
    locate("own/granite")
    assert granite.sent_bytes < weights_bytes // 10


def test_a_converted_file_that_is_cut_short_is_made_again(granite):
    whole = fetched("own/granite")
    os.truncate(locate("own/granite") / "granite-Q8_0.gguf", 100_000)
    assert fetched("own/granite") == whole


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_checkpoint_with_wrong_bytes_is_not_converted(granite, name):
    granite.served_instead = {name: granite.files[name][:-3] + b"99}"}
    with pytest.raises(SetupError, match=f"{name} .* checksum"):
        locate("own/granite")


@pytest.mark.parametrize("name", ["tokenizer.json", "model.safetensors"])
def test_a_checkpoint_that_lacks_a_file_is_refused_before_any_download(granite, name):
    del granite.files[name]
    with pytest.raises(SetupError, match="holds no usable GGUF file"):
        locate("own/granite")
    assert granite.sent_bytes == 0


@pytest.mark.parametrize("is_intact", [True, False])
def test_a_checkpoint_in_hugging_faces_own_cache_is_used_if_it_is_intact(granite, tmp_path, is_intact):
    weights = granite.files["model.safetensors"]
    cached = tmp_path / "hf/hub/models--own--granite/snapshots/main/model.safetensors"
    cached.parent.mkdir(parents=True)
    cached.write_bytes(weights if is_intact else weights[:-64] + bytes(64))
    locate("own/granite")
    assert (granite.sent_bytes < len(weights)) == is_intact
    assert cached.stat().st_size == len(weights)


class Cancelled(BaseException):
    """What a cancelled caller's `check_cancelled` raises."""


def test_a_cancelled_fetch_stops_waiting_for_a_retry(hub, waits):
    def once_waiting():
        if waits:
            raise Cancelled

    hub.files = gguf_files()
    hub.refusals["get"] = [(429, {"Retry-After": 300})]
    with pytest.raises(Cancelled):
        locate("own/model", check_cancelled=once_waiting)
    assert sum(waits) < 1


def test_a_cancelled_fetch_stops_waiting_for_another_process(hub):
    def cancelled():
        raise Cancelled

    def fetch_again_meanwhile():
        requests = hub.requests
        with pytest.raises(Cancelled):
            locate("own/model", check_cancelled=cancelled)
        assert hub.requests == requests
        raise Cancelled

    hub.files = gguf_files()
    with pytest.raises(Cancelled):
        locate("own/model", check_cancelled=fetch_again_meanwhile)


async def test_a_cancelled_open_engine_leaves_no_download_running(hub, tmp_path):
    async def open_and_wait():
        async with open_engine("own/model"):
            await trio.sleep_forever()

    hub.files = gguf_files()
    hub.stalls = True
    async with trio.open_nursery() as nursery:
        nursery.start_soon(open_and_wait)
        assert await trio.to_thread.run_sync(hub.has_stalled.wait, 60)
        nursery.cancel_scope.cancel()
    hub.stalls = False
    hub.requests = 0
    hub.closing.set()  # the stalled response breaks off, which a download that still ran would resume

    def wait_for_the_download_to_end():
        with locked(tmp_path / "cache/models/own/model/default/.lock", wait=lambda: None):
            pass

    await trio.to_thread.run_sync(wait_for_the_download_to_end)
    assert hub.requests == 0
    assert not list(tmp_path.rglob("*.gguf"))


def test_a_cancelled_fetch_stops_in_the_download_and_in_the_conversion(granite, tmp_path):
    def while_downloading():
        if list(tmp_path.rglob("model.safetensors.*.part")):
            raise Cancelled

    def while_converting():
        if list(tmp_path.rglob("model.safetensors")):
            raise Cancelled

    with pytest.raises(Cancelled):
        locate("own/granite", check_cancelled=while_downloading)
    assert not list(tmp_path.rglob("model.safetensors"))
    with pytest.raises(Cancelled):
        locate("own/granite", check_cancelled=while_converting)
    assert not list(tmp_path.rglob("*.gguf"))


@pytest.mark.parametrize("command, status", [(["run", "Hi"], 130), (["check"], 130), (["serve", "--port", "0"], 0)])
def test_ctrl_c_ends_a_stalled_download(hub, tmp_path, command, status):
    hub.files = gguf_files()
    hub.stalls = True
    arguments = [*hub.strata, *command, "-m", "own/model"]
    with subprocess.Popen(
        arguments, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, **INTERRUPTIBLE
    ) as process:
        try:
            assert hub.has_stalled.wait(timeout=60)
            press_ctrl_c(process)
            _, log = process.communicate(timeout=20)
        finally:
            process.kill()
    assert process.returncode == status
    assert "Traceback" not in log
    assert not list(tmp_path.rglob("*.gguf"))
