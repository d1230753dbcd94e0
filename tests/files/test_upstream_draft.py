"""The C++ Strata's folder with a draft layer gives the drafts of a GGUF that holds the same values."""

import os

import gguf
import numpy as np
import pytest

from strata.benchmarks.gguf_layout import lay_out
from strata.kernels.formats import FORMATS
from strata.scheduling.runs import Run
from support import tiny_models
from support.devices import plan
from support.direct import open_direct

WIDTH = 128  # Q2_0 has blocks of 64 weights, which the usual tiny model's rows are not made of.
EXPERT_FF = 64
# The checkpoint's name for each part of a name in GGUF.
SPELLINGS = {
    "nextn.hc_head_": "hyper_connection_mixer.",
    "hc_attn_": "attn_hyper_connection.",
    "hc_ffn_": "mlp_hyper_connection.",
    "nextn.enorm": "pre_fc_norm_embedding",
    "nextn.hnorm": "pre_fc_norm_hidden",
    "attn_output": "self_attn.o_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_inp": "mlp.gate",
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"indexer.{part}_norm": f"self_attn.indexer.{part}_layernorm" for part in "qk"},
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
}
MIXER_PARTS = {
    "norm": "hc_norm",
    "down": "input_mix_weight_down",
    "up": "input_mix_weight_up",
    "inject": "block_inject_weight",
}


def format_of(name, values):
    """Returns the format that the C++ Strata gives a tensor."""
    if values.ndim == 1:
        return FORMATS["F32"]
    if "_exps" in name:
        return FORMATS["Q2_0"]
    return FORMATS["BF16" if "hc_" in name or "gate_inp" in name else "Q8_0"]


def encoded(values, format):
    """Returns a tensor's bytes, with a row on the last axis. Q2_0 gets random blocks, as gguf cannot quantise it."""
    if format.name != "Q2_0":
        return gguf.quantize(values, gguf.GGMLQuantizationType(format.id)).view(np.uint8)
    random = np.random.default_rng(int(abs(values).sum()))
    blocks = (*values.shape[:-1], values.shape[-1] // 64)
    scales = random.uniform(0.05, 0.2, (*blocks, 1)).astype(np.float16).view(np.uint8)
    return np.concatenate([scales, random.integers(0, 256, (*blocks, 16), np.uint8)], -1).reshape(*blocks[:-1], -1)


def write_gguf(path, tensors):
    entries = [(name, values.shape[::-1], format_of(name, values)) for name, values in tensors.items()]
    (layout,) = lay_out(path, tiny_models.described("qwen4exp") | tiny_models.DRAFT, [entries])
    with path.open("wb") as file:
        file.write(layout.header)
        for tensor in layout.tensors:
            file.seek(tensor.offset)
            file.write(encoded(tensors[tensor.name], tensor.format).tobytes())


def write_folder(folder, tensors):
    parts = {name.removeprefix("blk.3.").removesuffix(".weight"): values for name, values in tensors.items()}
    gate, up, down = (encoded(parts.pop(f"ffn_{part}_exps"), FORMATS["Q2_0"]) for part in ("gate", "up", "down"))
    with (folder / "experts.bin").open("wb") as file:
        for expert in range(tiny_models.EXPERTS):
            rows = [row for pair in zip(gate[expert], up[expert], strict=True) for row in pair] + list(down[expert])
            blocks = np.concatenate(rows).reshape(-1, 18)
            file.write(blocks[:, 2:].tobytes() + blocks[:, :2].tobytes())

    projection = parts.pop("nextn.eh_proj")
    indexer = np.vstack([parts.pop("indexer.q_proj"), parts.pop("indexer.k_proj")])
    dense = {
        "fc_embedding": (projection[:, :WIDTH], FORMATS["Q8_0"]),
        "fc_hidden": (projection[:, WIDTH:], FORMATS["Q8_0"]),
        "self_attn.indexer.index_qk_proj": (indexer, FORMATS["Q8_0"]),
    }
    for name, values in parts.items():
        start = next(start for start in SPELLINGS if name.startswith(start))
        dense[SPELLINGS[start] + MIXER_PARTS.get(name.removeprefix(start), "")] = values, format_of(name, values)
    assert len(dense) == 29
    data = b""
    lines = []
    for name, (values, format) in sorted(dense.items()):
        rows, columns = np.atleast_2d(values).shape
        data += bytes(-len(data) % 256)
        tensor_bytes = encoded(np.ascontiguousarray(values), format).tobytes()
        lines.append(f"{name}.weight {format.name.lower()} {rows} {columns} {len(data)} {len(tensor_bytes)}")
        data += tensor_bytes
    (folder / "dense.bin").write_bytes(data)
    (folder / "dense.txt").write_text("\n".join(lines) + "\n", newline="\r\n")  # as on Windows


@pytest.fixture
def model(tmp_path, monkeypatch):
    """A model with its draft layer in both forms: as the folder `rt`, and as the file `same`."""
    monkeypatch.setenv("STRATA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tiny_models, "WIDTH", WIDTH)
    monkeypatch.setattr(tiny_models, "RESIDUAL_WIDTH", tiny_models.STREAMS * WIDTH)
    monkeypatch.setitem(tiny_models.QWEN, "embedding_length", WIDTH)
    monkeypatch.setitem(tiny_models.QWEN, "expert_feed_forward_length", EXPERT_FF)
    (tmp_path / "rt").mkdir()
    write_folder(tmp_path / "rt", tiny_models.draft_tensors())
    write_gguf(tmp_path / "same", tiny_models.draft_tensors())
    return tiny_models.write(tmp_path / "m.gguf", "qwen4exp")[0]


def draft_logits(model, mtp):
    """Returns the logits of a draft after enough tokens for the indexer to choose among them."""
    with open_direct(model, kv="fp16", mtp=str(mtp)) as direct:
        assert direct.blueprint.program.draft_chain
        sampling = direct.blueprint.sampling.with_options({"temperature": 0}).for_device(1, tiny_models.VOCABULARY, ())
        for position in range(0, 64, 16):
            last = {"drafts": 1} if position == 48 else {"next_token": position + 16}
            tokens = tuple(range(position, position + 16))
            run = Run(
                slot=0,
                position=position,
                tokens=tokens,
                pages=(2, 0, 3),
                end=192,
                replay=min(position, 16),
                sampling=sampling,
                **last,
            )
            logits = direct.window([run], outputs=1)
        return logits[0].copy()


def test_the_folder_drafts_as_a_gguf_of_the_same_values_does(model, tmp_path):
    expected = draft_logits(model, tmp_path / "same")
    assert np.isfinite(expected).all()
    assert np.array_equal(draft_logits(model, tmp_path / "rt"), expected)


def test_the_folder_is_converted_once_and_again_after_a_change_or_damage(model, tmp_path, caplog):
    def conversions():
        assert "from rt" in plan(model, device="cpu", mtp=str(tmp_path / "rt")).reasons.drafts
        return caplog.text.count("rearranging")

    caplog.set_level("INFO", "strata")
    assert [conversions(), conversions()] == [1, 1]
    os.utime(tmp_path / "rt/experts.bin", (0, 0))
    assert conversions() == 2
    (converted,) = (tmp_path / "cache/drafts").iterdir()
    os.truncate(converted, 10_000)
    assert conversions() == 3


@pytest.mark.parametrize("name", ["dense.txt", "dense.bin", "experts.bin"])
@pytest.mark.parametrize("kept_bytes", [None, 0, 500])
def test_a_damaged_folder_costs_a_warning_and_its_drafts(model, tmp_path, caplog, name, kept_bytes):
    if kept_bytes is None:
        (tmp_path / "rt" / name).unlink()
    else:
        os.truncate(tmp_path / "rt" / name, kept_bytes)
    assert "by prompt lookup only" in plan(model, device="cpu", mtp=str(tmp_path / "rt")).reasons.drafts
    assert "rt is left out" in caplog.text
