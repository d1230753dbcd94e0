"""Describes a generated Qwen3.8-Flash-Next: its tensors, the size of their random values, and a tokenizer.

The tensors are those of the published GSQ-RCO IQ3_XXS file. `generate.py` draws the values and writes them.
"""

import itertools
import math
import re
import string
from collections.abc import Iterator

import attrs
import numpy as np
from gguf import LlamaFileType, TokenType

from strata.files.gguf_header import Entry
from strata.kernels.formats import Format
from strata.planning import flash_next
from strata.planning.flash_next import VOCABULARY, Quant, Tensors
from strata.planning.published import IQ3_XXS
from strata.text.tokenizer import BYTE_SPELLINGS

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

# The published tokenizer's count of merges, and its ids of the tokens that a chat needs.
_MERGES = 247587
_END_OF_TEXT = 248044
_END_OF_TURN = 248046
_SPECIAL_TOKENS = {
    _END_OF_TEXT: "<|endoftext|>",
    248045: "<|im_start|>",
    _END_OF_TURN: "<|im_end|>",
    248056: "<|image_pad|>",
    248058: "<tool_call>",
    248059: "</tool_call>",
    248066: "<tool_response>",
    248067: "</tool_response>",
    248068: "<think>",
    248069: "</think>",
}

# The formats of the published MTP file that shares the model's embedding and head.
_DRAFT_FORMATS = {"dense": ["Q8_0"], "up": ["Q8_0"], "router": ["BF16"]}


@attrs.frozen
class Spread:
    """The size of a tensor's values. F32 is drawn uniformly between the two, and other formats with `high` as RMS."""

    low: float
    high: float


# In both tables, a key is a pattern for the end of a tensor's name, and the first key that matches counts.
_FIXED_SPREADS = {
    "norm(_[a-z]+)?": Spread(0.9, 1.1),
    "ssm_a": Spread(-2.0, -0.05),
    "ssm_dt.bias": Spread(-3.0, 0.0),
    "ssm_conv1d": Spread(-0.5, 0.5),
    "token_embd": Spread(0, 1.0),
}
# Any other matrix multiplies the RMS of its input by its gain, which is 1 unless it is listed. The gains keep each
# branch's output well under the embedding, so that tokens stay distinct at depth.
_GAINS = {
    "^output|_down|gate_inp": 4,
    "inject|(gate|up)_(shexp|exps)": 2,
    "down_exps": 0.5,
    "ssm_out|down_shexp": 0.25,
    "ple_conv1d": 0.2,
}


@attrs.frozen
class RandomTensor:
    """A tensor whose values are yet to be drawn."""

    name: str
    shape: tuple[int, ...]  # the contiguous axis first
    format: Format
    spread: Spread

    @property
    def entry(self) -> Entry:
        """The fields that a GGUF header lists."""
        return self.name, self.shape, self.format


def _name_ends_with(name: str, pattern: str) -> bool:
    return bool(re.search(f"({pattern})$", name.removesuffix(".weight")))


def _choose_spread(name: str, columns: int) -> Spread:
    for pattern, spread in _FIXED_SPREADS.items():
        if _name_ends_with(name, pattern):
            return spread
    gain = next((gain for pattern, gain in _GAINS.items() if _name_ends_with(name, pattern)), 1)
    return Spread(0, gain / math.sqrt(columns))


def _with_spreads(entries: Iterator[Entry]) -> list[RandomTensor]:
    return [RandomTensor(name, shape, format, _choose_spread(name, shape[0])) for name, shape, format in entries]


def model_tensors(layers: int, experts: int, table_rows: int) -> list[RandomTensor]:
    """Returns the tensors of a model in the order of its file. The last one is the n-gram table."""
    return _with_spreads(Tensors(Quant(IQ3_XXS.formats, experts)).model(layers, table_rows))


def draft_tensors(layers: int, experts: int) -> list[RandomTensor]:
    """Returns the tensors of the draft layer that follows a model of that many layers."""
    return _with_spreads(Tensors(Quant(_DRAFT_FORMATS, experts)).draft_layer(layers))


def _short_words() -> Iterator[str]:
    """Yields the words of two to four characters, shortest first, so that each extends an earlier one by a letter."""
    letters = string.ascii_lowercase
    space = BYTE_SPELLINGS[ord(" ")]
    for tail_length in (1, 2, 3):
        for tail in itertools.product(letters, repeat=tail_length):
            for first in space + letters:
                yield first + "".join(tail)


def _tokenizer_metadata() -> dict[str, object]:
    """Returns a working byte-level BPE with the real counts, and the real ids of the chat tokens."""
    words = list(itertools.islice(_short_words(), _MERGES))
    tokens = [*BYTE_SPELLINGS.values(), *words]
    tokens += [f"_{token_id}" for token_id in range(len(tokens), min(_SPECIAL_TOKENS))]
    types = np.full(VOCABULARY, TokenType.UNUSED, np.int32)
    types[: len(tokens)] = TokenType.NORMAL
    tokens += [f"[PAD{token_id}]" for token_id in range(len(tokens), VOCABULARY)]
    for token_id, text in _SPECIAL_TOKENS.items():
        tokens[token_id] = text
        types[token_id] = TokenType.CONTROL if text.startswith("<|") else TokenType.USER_DEFINED
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen35",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": types,
        "tokenizer.ggml.merges": [f"{word[:-1]} {word[-1]}" for word in words],
        "tokenizer.ggml.eos_token_id": _END_OF_TURN,
        "tokenizer.ggml.bos_token_id": _END_OF_TEXT,
        "tokenizer.ggml.padding_token_id": _END_OF_TEXT,
        "tokenizer.ggml.add_bos_token": False,
    }


def metadata(layers: int, experts: int, head_sizes: list[int], *, draft: bool = False) -> dict[str, object]:
    """Returns the metadata of a model's file, or of its draft layer's. `head_sizes` are rows of the n-gram table."""
    return {
        "general.architecture": "qwen4exp",
        "general.type": "model",
        "general.name": "random weights",
        "general.file_type": int(LlamaFileType.MOSTLY_IQ3_XXS),
        "general.quantization_version": 2,
        "tokenizer.chat_template": CHATML,
        **flash_next.metadata(layers, experts, head_sizes, draft=draft),
        **_tokenizer_metadata(),
    }
