"""The vision tower, and pictures in the model, against transformers.

The oracle's logits move by 5% or more if any axis of M-RoPE, the indexer's key blocks, the n-grams at a picture's rows,
the position table's corners or the second frame's kernel is wrong.
"""

import numpy as np
import pytest

from strata.errors import SetupError
from strata.kernels.ops.attention import Attention
from strata.planning.summary import describe_choices
from strata.scheduling.pictures import ShownPicture, picture_table
from strata.text.messages import ChatRequest
from strata.text.picture_parts import PictureReader
from strata.text.pictures import PAD_TOKEN
from strata.text.preparer import Preparer
from support import tiny_models, vision
from support.devices import plan
from support.direct import errors, open_direct
from support.engines import always_drafting, open_engine
from support.vision import each_seeing_architecture, oracle, oracle_messages

# These are relative L2 errors, over all rows and at the worst.
ROWS_IN_16_BITS = (0.01, 0.02)
ROWS_IN_8_BITS = (0.03, 0.05)
LOGITS_BY_KV = {"fp16": (0.015, 0.03), "int8": (0.04, 0.08)}


@pytest.fixture
def model(tmp_path, architecture):
    return vision.write_seeing_model(tmp_path, architecture)


def assert_close(values, expected, tolerance):
    assert values.shape == expected.shape
    overall, worst = errors(values.astype(np.float32), expected)
    assert overall < tolerance[0]
    assert worst < tolerance[1]


def pixels_of(file):
    reader = PictureReader(300)
    return reader.pixels(reader.picture(file, 1))


def prepared_prompt(model, architecture):
    return Preparer(model, 256, 300).chat(ChatRequest(messages=oracle_messages(architecture)))


@pytest.mark.parametrize("number", range(3))
def test_pixels_agree_with_transformers(number):
    expected = oracle("qwen4exp")
    pixels = pixels_of(vision.stored(vision.FILES[number]))
    down, across = expected[f"grid_{number}"][-2:] // 2
    patches = pixels.reshape(down, 2, 16, across, 2, 16, 3).transpose(0, 3, 1, 4, 6, 2, 5)
    first_frames = expected[f"pixels_{number}"].reshape(-1, 3, 2, 16, 16)[:, :, 0]
    np.testing.assert_allclose(patches.reshape(first_frames.shape) / 127.5 - 1, first_frames, atol=1e-6)


@each_seeing_architecture
def test_tokens_and_positions_agree_with_transformers(model, architecture):
    expected = oracle(architecture)
    prepared = prepared_prompt(model, architecture)
    assert prepared.tokens.tolist() == expected["tokens"].tolist()
    table = picture_table([ShownPicture(picture) for picture in prepared.pictures])
    times = expected["positions"][0]
    assert table.count == 2
    for span in table.span[:2]:
        assert [span.time, span.time, span.time_after] == times[[span.first, span.end - 1, span.end]].tolist()


@each_seeing_architecture
@pytest.mark.slow_on_emulator
@pytest.mark.parametrize("kv", ["fp16", pytest.param("int8", marks=pytest.mark.exhaustive)])
def test_rows_and_logits_agree_with_transformers(model, architecture, device, kv):
    expected = oracle(architecture)
    prepared = prepared_prompt(model, architecture)
    with open_direct(model, device=device, kv=kv, expert_cache=8) as direct:
        rows = {file: direct.runner.picture_rows(pixels_of(file)) for file in map(vision.stored, vision.FILES)}
        for number, own_rows in enumerate(rows.values()):
            assert_close(own_rows, expected[f"rows_{number}"], ROWS_IN_16_BITS)
        pictures = tuple(ShownPicture(picture, rows[picture.file]) for picture in prepared.pictures)
        ((logits, greedy),) = direct.run([prepared.tokens], len(expected["greedy"]), pictures=pictures)
    assert_close(logits[: len(prepared.tokens)], expected["logits"], LOGITS_BY_KV[kv])
    assert_close(logits[len(prepared.tokens) - 1 :], expected["greedy_logits"], LOGITS_BY_KV[kv])
    assert greedy == expected["greedy"].tolist()


@each_seeing_architecture
@pytest.mark.slow_on_emulator
@pytest.mark.parametrize("drafts", [0, 3])
async def test_the_reply_through_windows(model, architecture, device, drafts):
    options = dict(prefill=0, spec=1 + drafts, spec_min_p=0, new_depth_tuner=always_drafting(drafts))
    async with open_engine(model, device, max_context=256, kv="fp16", expert_cache=8, **options) as engine:
        reply = await engine.chat(oracle_messages(architecture), temperature=0, max_tokens=24)
    assert [token.id for token in reply.tokens] == oracle(architecture)["greedy"].tolist()
    assert (reply.finish.drafts > 0) == (drafts > 0) or architecture == "qwen35moe"  # That has no draft layer.


@each_seeing_architecture
@pytest.mark.slow_on_emulator
@pytest.mark.parametrize("drafts", [0, 3])
async def test_passes_that_end_inside_a_picture(model, architecture, cuda, drafts, last_logits):
    expected = oracle(architecture)
    options = dict(prefill=47, spec=1 + drafts, spec_min_p=0, new_depth_tuner=always_drafting(drafts), prompt_cache=0)
    async with open_engine(model, cuda, max_context=256, kv="fp16", expert_cache=8, **options) as engine:
        first = await engine.chat(oracle_messages(architecture), temperature=0, max_tokens=1)
        first_end = int(first.finish.prompt_passes[0].split()[0])
        assert [engine.detokenize([token]) for token in expected["tokens"][first_end - 1 :][:2]] == [PAD_TOKEN] * 2
        assert_close(last_logits()[None], expected["logits"][-1:], LOGITS_BY_KV["fp16"])
        reply = await engine.chat(oracle_messages(architecture), temperature=0, max_tokens=24)
        if not drafts:
            assert_close(last_logits()[None], expected["greedy_logits"][-1:], LOGITS_BY_KV["fp16"])
    assert [token.id for token in reply.tokens] == expected["greedy"].tolist()


@pytest.mark.slow
async def test_a_model_with_a_tower_passes_the_self_test(tmp_path, cuda, caplog, monkeypatch):
    monkeypatch.setattr("strata.self_test.run.cache_folder", lambda: tmp_path)
    model = vision.write_seeing_model(tmp_path, "qwen4exp")
    caplog.set_level("INFO")
    async with open_engine(model, cuda, max_context=256, kv="fp16", expert_cache=8, spec=0, prefill=47, self_test=True):
        assert "self-test" in caplog.text


def test_the_draft_layer_turns_by_the_models_axes(tmp_path):
    program = plan(vision.write_seeing_model(tmp_path, "qwen4exp"), max_context=256).program
    attentions = [step for step in program.window_steps(3) if isinstance(step, Attention)]
    assert sum(step.drafts for step in attentions) == 4
    assert {(step.pictures, step.height_pairs, step.width_pairs) for step in attentions} == {
        (program.pictures.at(), 11, 10)
    }


def rows_of_first_picture(model, device, instruction_set=None):
    with open_direct(model, instruction_set, device=device, kv="fp16", expert_cache=8) as direct:
        return direct.runner.picture_rows(pixels_of(vision.stored(vision.FILES[0])))


@pytest.mark.slow_on_emulator
def test_a_quantised_tower_whose_rows_are_no_multiple_of_32(tmp_path, device):
    model = vision.write_seeing_model(tmp_path, "qwen4exp")
    vision.rewrite_tower(vision.tower_of(model), kind="Q8_0")
    assert_close(rows_of_first_picture(model, device), oracle("qwen4exp")["rows_0"], ROWS_IN_8_BITS)


@pytest.mark.slow_on_emulator
def test_a_residual_beyond_16_bits(tmp_path, device):
    """LayerNorm subtracts the mean, so adding the same to every channel changes nothing."""
    model = vision.write_seeing_model(tmp_path, "qwen4exp")
    bias = "v.blk.1.ffn_down.bias"
    vision.rewrite_tower(vision.tower_of(model), change=lambda tensors: tensors | {bias: tensors[bias] + 66000})
    assert_close(rows_of_first_picture(model, device), oracle("qwen4exp")["rows_0"], ROWS_IN_8_BITS)


def test_the_portable_library(tmp_path):
    rows = rows_of_first_picture(vision.write_seeing_model(tmp_path, "qwen4exp"), "cpu", "portable")
    assert_close(rows, oracle("qwen4exp")["rows_0"], ROWS_IN_16_BITS)


@pytest.mark.slow_on_emulator
def test_a_tower_changes_no_bit_of_a_text(tmp_path, device):
    model = vision.write_seeing_model(tmp_path, "qwen4exp")
    results = []
    for mmproj in ("auto", "off"):
        with open_direct(model, device=device, kv="fp16", expert_cache=8, mmproj=mmproj) as direct:
            ((logits, _),) = direct.run([list(range(40, 60))])
            results.append(logits.tobytes())
    assert results[0] == results[1]


# Choosing the tower


def choice_of(model, device="cpu", **settings):
    (line,) = [line for line in describe_choices(plan(model, device, **settings)) if line.startswith("pictures: ")]
    return line


def test_the_tower_beside_the_model_is_taken(tmp_path):
    model = vision.write_seeing_model(tmp_path)
    assert choice_of(model) == "pictures: up to 300 tokens each, through mmproj-qwen35moe.gguf"
    assert "up to 1,024 tokens" in choice_of(model, "emulator")
    assert "up to 64 tokens" in choice_of(model, image_max_tokens=64)
    assert choice_of(model, mmproj="off") == "pictures: off (--mmproj off)"
    vision.write_seeing_model(tmp_path, "qwen4exp")  # Its tower has the same width.
    assert "mmproj-qwen35moe" in choice_of(model)
    assert "mmproj-qwen4exp" in choice_of(tmp_path / "qwen4exp.gguf")


def test_a_tower_above_the_folder_of_a_quant_is_taken(tmp_path):
    model = vision.write_seeing_model(tmp_path)
    for folder, is_taken in (("Q8_0", True), ("other", False)):
        (tmp_path / folder).mkdir()
        model = model.rename(tmp_path / folder / "m-Q8_0.gguf")
        assert ("through mmproj" in choice_of(model)) == is_taken


@pytest.mark.parametrize(
    "damage, why",
    [
        (dict(metadata={"clip.projector_type": "gemma3"}), "projector_type"),
        (dict(metadata={"clip.vision.projection_dim": 96}), "rows have 96 values"),
        (dict(metadata={"clip.vision.patch_size": 14}), "patch_size"),
        (dict(change=lambda tensors: tensors | {"v.deepstack.1.norm.bias": np.ones(8, np.float32)}), "v.deepstack"),
    ],
)
def test_a_wrong_tower_is_refused_if_named_and_else_left_out(tmp_path, damage, why):
    model = vision.write_seeing_model(tmp_path)
    vision.rewrite_tower(vision.tower_of(model), **damage)
    with pytest.raises(SetupError, match=why):
        plan(model, mmproj=str(vision.tower_of(model)))
    assert "off (mmproj-qwen35moe.gguf is left out" in choice_of(model)
    assert why in choice_of(model)


def test_a_model_that_takes_no_pictures_refuses_a_tower(tmp_path):
    tower = vision.tower_of(vision.write_seeing_model(tmp_path))
    (granite,) = tiny_models.write(tmp_path / "granite.gguf", "granitemoe")
    with pytest.raises(SetupError, match="take no pictures"):
        plan(granite, mmproj=str(tower))
