"""A prompt as the scheduler and the prefix cache see it: token ids, and a hash for each full KV page of them."""

import bisect
import hashlib
from collections.abc import Sequence
from typing import Self

import attrs
import numpy as np
from numpy.typing import NDArray

from strata.kernels import abi
from strata.scheduling.pictures import row_keys
from strata.text.pictures import Picture

TokenIds = NDArray[np.int32]
_HASH_BYTES = 16


@attrs.frozen(eq=False)
class Prompt:
    """An immutable series of tokens.

    A page's hash covers its own tokens and the hash of the page before it. So two prompts have the same hash for page n
    exactly if they agree up to the end of that page, and then that page's KV serves both.

    Prompts are compared by their keys. A token is its own key, but all pictures' rows have one token, and so get keys
    from their picture's content.
    """

    ids: TokenIds
    keys: TokenIds
    page_hashes: tuple[bytes, ...]

    @classmethod
    def of(cls, ids: Sequence[int] | TokenIds, pictures: Sequence[Picture] = ()) -> Self:
        keys = np.array(ids, np.int32)
        for picture in pictures:
            keys[picture.first : picture.end] = row_keys(picture)
        return cls._hashed(np.array(ids, np.int32) if pictures else keys, keys, ())

    @classmethod
    def _hashed(cls, ids: TokenIds, keys: TokenIds, first_hashes: tuple[bytes, ...]) -> Self:
        ids.flags.writeable = False
        keys.flags.writeable = False
        hashes = list(first_hashes)
        for page in range(len(hashes), len(keys) // abi.PAGE_TOKENS):
            earlier = hashes[-1] if hashes else b""
            own = keys[page * abi.PAGE_TOKENS : (page + 1) * abi.PAGE_TOKENS]
            hashes.append(hashlib.blake2b(earlier + own.tobytes(), digest_size=_HASH_BYTES).digest())
        return cls(ids, keys, tuple(hashes))

    def __len__(self) -> int:
        return len(self.ids)

    def extended(self, tokens: Sequence[int] | TokenIds) -> Self:
        """Returns this prompt with more tokens at its end."""
        more = np.asarray(tokens, np.int32)
        return self._hashed(np.concatenate([self.ids, more]), np.concatenate([self.keys, more]), self.page_hashes)

    def prefix(self, length: int) -> Self:
        """Returns the first tokens of this prompt."""
        return type(self)(self.ids[:length], self.keys[:length], self.page_hashes[: length // abi.PAGE_TOKENS])

    def shared_length(self, other: "Prompt") -> int:
        """Returns how many tokens the two prompts have in common at their start."""
        pages = range(min(len(self.page_hashes), len(other.page_hashes)))
        shared_pages = bisect.bisect_left(pages, True, key=lambda n: self.page_hashes[n] != other.page_hashes[n])
        start = shared_pages * abi.PAGE_TOKENS
        end = min(start + abi.PAGE_TOKENS, len(self), len(other))
        differs = self.keys[start:end] != other.keys[start:end]
        return start + int(differs.argmax()) if differs.any() else end
