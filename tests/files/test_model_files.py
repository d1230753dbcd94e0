"""Finding a model's files, and what a user is told when they or a budget cannot work."""

import re
import struct
import time

import pytest

from strata.api.cli.main import main
from strata.api.embedded.start import NO_HOOKS, Hooks
from strata.benchmarks import flash_next
from strata.benchmarks.generate import Recipe, generate_flash_next
from strata.benchmarks.gguf_layout import lay_out
from strata.files.gguf_header import read_header
from strata.files.shards import open_model
from support import tiny_models
from support.emulator import EmulatedDevice
from support.serving import strata


@pytest.fixture
def shards(tmp_path):
    return tiny_models.write(tmp_path / "m.gguf", "qwen4exp", shards=3)


@pytest.fixture
def refusal(capsys):
    """Runs `strata check`, which must fail with one line, and returns that line."""

    def refusal(model, *options, hooks=NO_HOOKS):
        assert main(["check", "-m", str(model), *options], hooks) == 1
        out, error = capsys.readouterr()
        assert not out
        assert error.count("\n") == 1
        return error

    return refusal


def test_shards_are_found_from_any_of_them_or_their_folder(shards):
    (shards[0].parent / "mmproj-F16.gguf").touch()
    (shards[0].parent / "mtp-m-Q8_0.gguf").touch()
    for path in [*shards, shards[0].parent]:
        files = open_model(path)
        assert files.path == shards[0]
        assert files.name == "m"
        assert files.tensors.keys() == tiny_models.qwen_tensors().keys()


def test_the_real_header_is_read_in_under_a_second(tmp_path):
    (layout,) = lay_out(tmp_path / "m.gguf", flash_next.metadata(48, 512, [7] * 16), [[]])
    layout.path.write_bytes(layout.header)
    began = time.process_time()
    assert len(read_header(layout.path).metadata["tokenizer.ggml.tokens"]) == 248320
    assert time.process_time() - began < 1


def test_a_missing_shard(shards, refusal):
    shards[1].unlink()
    assert f"{shards[1]} is missing" in refusal(shards[2])


def test_shards_joined_with_cat(shards, tmp_path, refusal):
    (tmp_path / "all.gguf").write_bytes(b"".join(shard.read_bytes() for shard in shards))
    assert "cannot be joined with cat" in refusal(tmp_path / "all.gguf")
    assert "several models" in refusal(tmp_path)


@pytest.mark.parametrize("keep", [-1, 5000, 1000, 30, 6])
def test_a_file_cut_short(shards, refusal, keep):
    shards[0].write_bytes(shards[0].read_bytes()[:keep])
    message = refusal(shards[2])
    assert f"{shards[0]} is cut short" in message
    assert f"{shards[0].stat().st_size:,} bytes" in message


@pytest.mark.parametrize(
    "content, says",
    [
        (b"\n<!DOCTYPE html><html>Sign in</html>", "an HTML page"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (b"", "empty"),
        (b"GGUF" + struct.pack("<IQQ", 9, 0, 0), "version 9"),
        (b"GGUF" + struct.pack("<IQQ", 3, 1 << 60, 0), "claims a count"),
        (b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1 << 63), "claims a text"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, 0), "general.architecture is missing"),
    ],
    ids=range(7),
)
def test_a_file_that_is_no_model(tmp_path, refusal, content, says):
    (tmp_path / "m.gguf").write_bytes(content)
    message = refusal(tmp_path / "m.gguf")
    assert says in message
    assert str(tmp_path / "m.gguf") in message


@pytest.mark.parametrize(
    "kind, says", [(156, "weight type 156, which Strata does not know"), (8, "as type 8 (Q8_0) it needs")]
)
def test_a_foreign_weight_type(tmp_path, refusal, kind, says):
    (path,) = tiny_models.write(tmp_path / "m.gguf", "granitemoe")
    entry = b"token_embd.weight" + struct.pack("<IQQ", 2, 96, tiny_models.VOCABULARY)
    path.write_bytes(path.read_bytes().replace(entry + struct.pack("<I", 1), entry + struct.pack("<I", kind)))
    message = refusal(path)
    assert says in message
    assert "token_embd.weight" in message


@pytest.mark.parametrize(
    "metadata, says",
    [
        ({"general.architecture": "llama"}, "architecture 'llama'"),
        ({"granitemoe.expert_count": 13}, "blk.0.ffn_gate_inp has the shape"),
        ({"granitemoe.block_count": 3}, "blk.2.attn_q is missing"),
        ({"granitemoe.attention.head_count": 0}, "head_count to be from 1"),
        ({"granitemoe.embedding_length": "wide"}, "not of type int"),
        ({"granitemoe.rope.freq_base": float("nan")}, "rope.freq_base to be finite"),
        ({"granitemoe.rope.freq_base": 0.0}, "rope.freq_base above 1"),
        ({"granitemoe.nextn_predict_layers": 2}, "nextn_predict_layers to be from 0 to 1"),
        ({"granitemoe.rope.scaling.type": "longrope"}, "rope.scaling.type to 'longrope'"),
        ({"tokenizer.ggml.pre": "new"}, "splitting rule 'new'"),
        ({"tokenizer.chat_template": "{% if %}"}, "template does not compile"),
    ],
    ids=range(11),
)
def test_a_model_that_does_not_add_up(tmp_path, refusal, metadata, says):
    (path,) = tiny_models.write(tmp_path / "m.gguf", "granitemoe", metadata=metadata)
    message = refusal(path)
    assert says in message
    assert str(path) in message


@pytest.mark.parametrize(
    "options, says",
    [
        (["--vram", "0.2"], "GiB of VRAM before any expert, but --vram is 0.2. Raise --vram"),
        (["--vram", "lots"], "--vram must be a number of GiB above 0, or one for each card, as in 24,12, not 'lots'"),
        (["--max-context", "2000"], "has a context of 1,024 tokens"),
        (["--pcie-frac", "1.5"], "from 0 to 1"),
    ],
)
def test_a_budget_that_cannot_work(models, refusal, options, says):
    assert says in refusal(models["qwen4exp"], *options)


def test_an_mtp_layer_that_cannot_be_used_is_left_out(tmp_path, capsys, refusal):
    def with_mtp(tensors):
        return tensors | {name.replace("blk.1.", "blk.2."): values for name, values in tensors.items()}

    keys = {"qwen3moe.block_count": 3, "qwen3moe.nextn_predict_layers": 1}
    (path,) = tiny_models.write(tmp_path / "m.gguf", "qwen3moe", change=with_mtp, metadata=keys)
    assert "does not draft from the MTP layer of qwen3moe" in refusal(path, "--mtp", str(path))
    assert main(["check", "-m", str(path)]) == 0
    assert re.search(r"2 layers of 12 experts.*\n.*by prompt lookup only", capsys.readouterr().out)


def test_a_card_that_is_nearly_full(models, refusal):
    assert "the emulator has 0.00 GiB to spare" in refusal(
        models["qwen4exp"], "--vram-reserve-mib", "9000", hooks=Hooks(open_gpu=EmulatedDevice)
    )


@pytest.mark.parametrize("command", [["serve", "--port", "0"], ["run", "Hello"]], ids=["serve", "run"])
def test_the_commands_exit_with_the_one_message(tmp_path, command):
    result = strata(*command, "-m", tmp_path / "none.gguf")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "none.gguf does not exist" in result.stderr


def test_run_answers_a_prompt_or_each_line(models):
    options = ["-m", models["granitemoe"], "--max-tokens", 9, "--seed", 1, "--device", "cpu"]
    one = strata("run", *options, "Hello")
    chat = strata("run", *options, stdin="Hello\r\n\nAnd?\n")
    assert chat.stdout.startswith(one.stdout)
    assert one.stdout.strip()
    assert chat.stderr.count(" tokens") == 2


@pytest.mark.slow
def test_the_generated_model_runs_from_its_shards(tmp_path):
    layouts = generate_flash_next(tmp_path / "g.gguf", Recipe(layers=4, experts=12, shards=3), table_rows=1000)
    assert [tensor.name for tensor in layouts[-1].tensors] == ["per_layer_token_embd.weight"]
    result = strata("run", "-m", tmp_path, "--max-tokens", 4, "--device", "cpu", "hello")
    for layout in layouts:
        layout.path.unlink()
    assert result.returncode == 0
    assert "[4 tokens" in result.stderr
