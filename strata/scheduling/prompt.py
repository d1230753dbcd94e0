"""A prompt as the scheduler and the prefix cache see it: token ids, and a hash for each full KV page of them."""

import bisect
import hashlib
from collections.abc import Sequence
from typing import Self

import attrs
import numpy as np
from numpy.typing import NDArray

from strata.kernels import abi

TokenIds = NDArray[np.int32]
_HASH_BYTES = 16


@attrs.frozen(eq=False)
class Prompt:
    """An immutable series of tokens.

    A page's hash covers its own tokens and the hash of the page before it. So two prompts have the same hash for page n
    exactly if they agree up to the end of that page, and then that page's KV serves both.
    """

    ids: TokenIds
    page_hashes: tuple[bytes, ...]

    @classmethod
    def of(cls, ids: Sequence[int] | TokenIds) -> Self:
        return cls(np.zeros(0, np.int32), ()).extended(ids)

    def __len__(self) -> int:
        return len(self.ids)

    def extended(self, tokens: Sequence[int] | TokenIds) -> Self:
        """Returns this prompt with more tokens at its end."""
        ids = np.concatenate([self.ids, np.asarray(tokens, np.int32)])
        ids.flags.writeable = False
        hashes = list(self.page_hashes)
        for page in range(len(hashes), len(ids) // abi.PAGE_TOKENS):
            earlier = hashes[-1] if hashes else b""
            own = ids[page * abi.PAGE_TOKENS : (page + 1) * abi.PAGE_TOKENS]
            hashes.append(hashlib.blake2b(earlier + own.tobytes(), digest_size=_HASH_BYTES).digest())
        return type(self)(ids, tuple(hashes))

    def prefix(self, length: int) -> Self:
        """Returns the first tokens of this prompt."""
        return type(self)(self.ids[:length], self.page_hashes[: length // abi.PAGE_TOKENS])

    def shared_length(self, other: "Prompt") -> int:
        """Returns how many tokens the two prompts have in common at their start."""
        pages = range(min(len(self.page_hashes), len(other.page_hashes)))
        shared_pages = bisect.bisect_left(pages, True, key=lambda n: self.page_hashes[n] != other.page_hashes[n])
        start = shared_pages * abi.PAGE_TOKENS
        end = min(start + abi.PAGE_TOKENS, len(self), len(other))
        differs = self.ids[start:end] != other.ids[start:end]
        return start + int(differs.argmax()) if differs.any() else end
