"""Makes up a working byte-level BPE for a generated model, with a published tokenizer's counts and special tokens."""

import itertools
import string
from collections.abc import Iterator, Mapping

import numpy as np
from gguf import TokenType

from strata.text.tokenizer import BYTE_SPELLINGS


def _short_words() -> Iterator[str]:
    """Yields the words of two to four characters, shortest first, so that each extends an earlier one by a letter."""
    letters = string.ascii_lowercase
    space = BYTE_SPELLINGS[ord(" ")]
    for tail_length in (1, 2, 3):
        for tail in itertools.product(letters, repeat=tail_length):
            for first in space + letters:
                yield first + "".join(tail)


def bpe_metadata(
    splitting_rule: str, size: int, merges: int, control: Mapping[int, str], user_defined: Mapping[int, str]
) -> dict[str, object]:
    """Returns the keys of a vocabulary of `size` tokens, in which the special tokens have the given ids.

    The normal tokens fill the first gap between those, and the tokens in later gaps are unused.
    """
    special = {**control, **user_defined}
    first_normal = next(token for token in itertools.count() if token not in special)
    end_of_normal = min(token for token in special if token > first_normal)
    words = list(itertools.islice(_short_words(), merges))
    normal = [*BYTE_SPELLINGS.values(), *words]
    normal += [f"_{token}" for token in range(first_normal + len(normal), end_of_normal)]

    tokens = [special.get(token, f"[PAD{token}]") for token in range(size)]
    tokens[first_normal:end_of_normal] = normal
    types = np.full(size, TokenType.UNUSED, np.int32)
    types[first_normal:end_of_normal] = TokenType.NORMAL
    types[list(control)] = TokenType.CONTROL
    types[list(user_defined)] = TokenType.USER_DEFINED
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": splitting_rule,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": types,
        "tokenizer.ggml.merges": [f"{word[:-1]} {word[-1]}" for word in words],
    }
