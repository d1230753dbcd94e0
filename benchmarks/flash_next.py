"""A generated Qwen3.8-Flash-Next: the published GSQ-RCO IQ3_XXS file's tensors, how to draw each, and a tokenizer."""

import itertools
import math
import re
import string

import attrs
import numpy as np

from strata.kernels.formats import Format
from strata.planning import flash_next
from strata.planning.flash_next import VOCABULARY, Quant, Tensors
from strata.planning.published import IQ3_XXS
from strata.text.tokenizer import BYTE_SPELLINGS

MERGES = 247587
# The published MTP file that shares the model's embedding and head.
_DRAFT_TYPES = {"dense": ["Q8_0"], "up": ["Q8_0"], "router": ["BF16"]}
# By the end of a name, and the first that matches. The gains keep each branch's output well under the embedding, so
# that tokens stay distinct at depth.
_GAINS = {
    "^output|_down|gate_inp": 4, "inject|(gate|up)_(shexp|exps)": 2, "down_exps": 0.5, "ssm_out|down_shexp": 0.25,
    "ple_conv1d": 0.2,
}  # fmt: skip
_SPREADS = {
    "norm(_[a-z]+)?": (0.9, 1.1), "ssm_a": (-2.0, -0.05), "ssm_dt.bias": (-3.0, 0.0), "ssm_conv1d": (-0.5, 0.5),
    "token_embd": (0, 1.0),
}  # fmt: skip
_SPECIAL = {
    248044: "<|endoftext|>",
    248045: "<|im_start|>",
    248046: "<|im_end|>",
    248056: "<|image_pad|>",
    248058: "<tool_call>",
    248059: "</tool_call>",
    248066: "<tool_response>",
    248067: "</tool_response>",
    248068: "<think>",
    248069: "</think>",
}
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


@attrs.frozen
class Random:
    """A tensor to draw: F32 uniformly from `spread`, or any other type with the RMS `spread[1]`."""

    name: str
    shape: tuple[int, ...]
    format: Format
    spread: tuple[float, float]


def _random(name: str, shape: tuple[int, ...], format: Format) -> Random:
    def is_named(end: str) -> bool:
        return bool(re.search(f"({end})$", name.removesuffix(".weight")))

    gain = next((gain for end, gain in _GAINS.items() if is_named(end)), 1)
    spreads = (spread for end, spread in _SPREADS.items() if is_named(end))
    return Random(name, shape, format, next(spreads, (0, gain / math.sqrt(shape[0]))))


def model(layers: int, experts: int, table_rows: int) -> list[Random]:
    return [_random(*entry) for entry in Tensors(Quant(IQ3_XXS.formats, experts)).model(layers, table_rows)]


def draft_layer(layers: int, experts: int) -> list[Random]:
    return [_random(*entry) for entry in Tensors(Quant(_DRAFT_TYPES, experts)).draft_layer(layers)]


def _tokenizer() -> dict[str, object]:
    """A working byte-level BPE with the real counts, and the real ids of the chat tokens."""
    letters = string.ascii_lowercase
    every = (
        first + "".join(rest)
        for n in (1, 2, 3)
        for rest in itertools.product(letters, repeat=n)
        for first in "Ġ" + letters
    )
    words = list(itertools.islice(every, MERGES))
    tokens = [*BYTE_SPELLINGS.values(), *words]
    tokens += [f"_{i}" for i in range(len(tokens), min(_SPECIAL))]
    kinds = [1] * len(tokens) + [5] * (VOCABULARY - len(tokens))
    tokens += [f"[PAD{i}]" for i in range(len(tokens), VOCABULARY)]
    for id, text in _SPECIAL.items():
        tokens[id], kinds[id] = text, 3 if "|" in text else 4
    return {
        "model": "gpt2",
        "pre": "qwen35",
        "tokens": tokens,
        "token_type": np.array(kinds, np.int32),
        "merges": [f"{word[:-1]} {word[-1]}" for word in words],
        "eos_token_id": 248046,
        "bos_token_id": 248044,
        "padding_token_id": 248044,
        "add_bos_token": False,
    }


def metadata(layers: int, experts: int, head_sizes: list[int], draft: bool = False) -> dict[str, object]:
    return {
        "general.architecture": "qwen4exp",
        "general.type": "model",
        "general.name": "random weights",
        "general.file_type": 23,
        "general.quantization_version": 2,
        "tokenizer.chat_template": CHATML,
        **flash_next.metadata(layers, experts, head_sizes, draft=draft),
        **{f"tokenizer.ggml.{key}": value for key, value in _tokenizer().items()},
    }
