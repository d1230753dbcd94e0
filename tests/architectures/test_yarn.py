"""Qwen files that ask for YaRN, against transformers."""

import numpy as np
import pytest

from strata.errors import SetupError
from support import tiny_models
from support.direct import errors, open_direct
from support.engines import open_engine
from support.expected import DATA, SIXTEEN_BIT


def write(folder, architecture, **scaling):
    keys = tiny_models.YARN | {f"rope.scaling.{key}": value for key, value in scaling.items()}
    metadata = {f"{architecture}.{key}": value for key, value in keys.items()}
    return tiny_models.write(folder / "m.gguf", architecture, metadata=metadata)[0]


@pytest.mark.slow_on_emulator
@pytest.mark.parametrize("architecture", ["qwen3moe", "qwen4exp"])
def test_windows_agree_with_transformers(tmp_path, architecture, device):
    oracle = np.load(DATA / f"{architecture}-yarn.npz")
    with open_direct(write(tmp_path, architecture), device=device, kv="fp16", expert_cache=12) as model:
        ((logits, greedy),) = model.run([oracle["tokens"]], len(oracle["greedy"]))
    overall, worst = errors(logits, oracle["logits"])
    assert overall < SIXTEEN_BIT[0]
    assert worst < SIXTEEN_BIT[1]
    assert greedy == oracle["greedy"].tolist()


@pytest.mark.slow_on_emulator
async def test_a_pass_agrees_with_transformers(tmp_path, cuda, last_logits):
    oracle = np.load(DATA / "qwen4exp-yarn.npz")
    settings = {"device": cuda, "kv": "fp16", "max_context": 256, "prefill": "auto", "spec": 0, "prompt_cache": 0}
    async with open_engine(write(tmp_path, "qwen4exp"), **settings) as engine:
        reply = await engine.complete(oracle["tokens"].tolist(), max_tokens=1)
        error, _ = errors(last_logits()[None], oracle["logits"][-1:])
    assert reply.finish.prompt_passes
    assert error < SIXTEEN_BIT[0]


def test_the_context_reaches_as_far_as_yarn_stretches_it(tmp_path):
    path = write(tmp_path, "qwen3moe")  # Its context_length is 1,024, and YaRN makes 2,048 of 128.
    with open_direct(path, max_context=2048) as model:
        assert model.blueprint.program.limits.context == 2048
    with pytest.raises(SetupError, match="a context of 2,048 tokens"), open_direct(path, max_context=2049):
        pass


@pytest.mark.parametrize(
    "key, value", [("factor", 0.5), ("yarn_beta_slow", 0.0), ("yarn_attn_factor", 1.2), ("yarn_log_multiplier", 0.1)]
)
def test_a_yarn_that_is_absurd_or_of_another_kind_is_refused(tmp_path, key, value):
    with pytest.raises(SetupError, match=key), open_direct(write(tmp_path, "qwen3moe", **{key: value})):
        pass
