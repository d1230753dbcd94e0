"""Describes the tokenizer and the chat template of the generated models. Both published models have one vocabulary."""

import itertools
import string
from collections.abc import Iterator

import numpy as np
from gguf import TokenType

from strata.planning.flash_next import VOCABULARY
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
    248053: "<|vision_start|>",
    248054: "<|vision_end|>",
    248056: "<|image_pad|>",
    248058: "<tool_call>",
    248059: "</tool_call>",
    248066: "<tool_response>",
    248067: "</tool_response>",
    248068: "<think>",
    248069: "</think>",
}


def _short_words() -> Iterator[str]:
    """Yields the words of two to four characters, shortest first, so that each extends an earlier one by a letter."""
    letters = string.ascii_lowercase
    space = BYTE_SPELLINGS[ord(" ")]
    for tail_length in (1, 2, 3):
        for tail in itertools.product(letters, repeat=tail_length):
            for first in space + letters:
                yield first + "".join(tail)


def tokenizer_metadata() -> dict[str, object]:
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
