"""Remembers the tokens of recent texts, so that a conversation's next prompt costs only what is new in it."""

import array
import sys
from collections import OrderedDict

from strata.text.tokenizer import Tokenizer

_PIECE_LENGTH = 2048  # In characters. A follow-up is tokenized again from the start of its last known piece.
_ENTRY_OVERHEAD_BYTES = 200  # This is about what the dictionary's entry and the text's header take.
_MAX_BYTES_PER_CHARACTER = 4


class CachingEncoder:
    """Encodes texts piece by piece, and keeps the pieces that were used most recently. The `Preparer` owns it."""

    def __init__(self, tokenizer: Tokenizer, capacity_bytes: int, *, piece_length: int = _PIECE_LENGTH) -> None:
        self._tokenizer = tokenizer
        self._free_bytes = capacity_bytes
        self._piece_length = piece_length
        self._tokens_by_piece: OrderedDict[str, array.array[int]] = OrderedDict()

    def encode(self, text: str) -> "array.array[int]":
        """Returns the same tokens as `Tokenizer.encode` does."""
        tokens = array.array("i")
        known = self._tokens_by_piece
        for piece in self._tokenizer.pieces(text, self._piece_length):
            if piece not in known:
                known[piece] = array.array("i", self._tokenizer.encode(piece))
                self._free_bytes -= _entry_bytes(piece, known[piece])
            known.move_to_end(piece)
            tokens += known[piece]
        while self._free_bytes < 0:
            oldest_piece, its_tokens = known.popitem(last=False)
            self._free_bytes += _entry_bytes(oldest_piece, its_tokens)
        return tokens


def _entry_bytes(piece: str, tokens: "array.array[int]") -> int:
    text_bytes = len(piece) if piece.isascii() else len(piece) * _MAX_BYTES_PER_CHARACTER
    return text_bytes + sys.getsizeof(tokens) + _ENTRY_OVERHEAD_BYTES
