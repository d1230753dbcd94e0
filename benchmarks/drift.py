"""Makes a generated model write runs of like tokens, on a topic that changes now and then.

With independent random weights, a row's experts say nothing about the next row's. In real text neighbouring rows share
many experts, so a window of drafts needs fewer of them, and the expert cache has to follow the topic.

So every token gets two traits: a topic, and a kind of run. Each trait has some columns of the head and the embedding,
and all tokens with the same value of the trait have the same weights there, which are that value's signature. Tokens
with a signature in common get similar logits from the routers. And since a signature in the embedding matches the
same signature in the head, a token is followed by one with the traits that its embedding names. For most tokens those
are their own traits. The others end a run, or change the topic.

Only what the model writes has this order. A prompt of random tokens has none.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import attrs
import numpy as np
from numpy.typing import NDArray

from strata.benchmarks.random_tensors import RandomTensor
from strata.benchmarks.random_weights import make_block_pool
from strata.files.gguf_header import Tensor
from strata.files.shards import open_model

_METADATA_KEY = "strata.generated.drift"  # It is true in the header of a model with drift, and absent from others.

_HEAD = "output.weight"
_EMBEDDING = "token_embd.weight"
# The benchmark of drafts spoils a draft by flipping its lowest bit, and real wrong drafts are alike too.
_ALIKE_IDS = 2


@attrs.frozen
class _Trait:
    """A property that successive tokens of a reply tend to share."""

    values: int
    width_share: float  # the part of a row that its signature takes
    mean_run_tokens: float


# These give the experts that 4 and 8 successive rows of real text are reported to use. See docs/bench.md.
_TRAITS = (
    _Trait(values=16, width_share=0.3, mean_run_tokens=128),  # the topic
    _Trait(values=64, width_share=0.5, mean_run_tokens=10),  # the kind of run
)


def has_drift(model: Path) -> bool:
    """Returns whether the path names a generated model with drift. Raises SetupError if its files are damaged."""
    return model.exists() and open_model(model).value(_METADATA_KEY, bool, default=False)


def adapt_header(
    tensors: Sequence[RandomTensor], metadata: Mapping[str, object]
) -> tuple[list[RandomTensor], dict[str, object]]:
    """Marks a model as one with drift, and gives its embedding the head's format, so both can hold the same blocks.

    That hardly matters to speed, since a token reads only one row of the embedding.
    """
    (head,) = (tensor for tensor in tensors if tensor.name == _HEAD)
    adapted = [attrs.evolve(tensor, format=head.format) if tensor.name == _EMBEDDING else tensor for tensor in tensors]
    return adapted, {**metadata, _METADATA_KEY: True}


def _own_values(vocabulary: int) -> list[NDArray[np.int64]]:
    """Returns each trait's value for each token. Every combination of values has about as many tokens."""
    rest = np.arange(vocabulary) // _ALIKE_IDS
    by_trait = []
    for trait in _TRAITS:
        rest, values = np.divmod(rest, trait.values)
        by_trait.append(values)
    return by_trait


def _next_values(rng: np.random.Generator, trait: _Trait, own: NDArray[np.int64]) -> NDArray[np.int64]:
    """Returns, for each token, the trait's value in the token that is to follow it."""
    ends_run = rng.random(len(own)) < 1 / trait.mean_run_tokens
    return np.where(ends_run, rng.integers(trait.values, size=len(own)), own)


def _write_signatures(tensor: RandomTensor, place: Tensor, values: Sequence[NDArray[np.int64]], seed: int) -> None:
    """`values` has each trait's value for each row. One seed gives the same signatures, scaled to the tensor's RMS."""
    format = tensor.format
    width, vocabulary = tensor.shape
    row_blocks = width // format.block_weights
    unused = make_block_pool(np.random.default_rng(seed), format, rms=tensor.spread.high).blocks
    rows = np.memmap(place.path, np.uint8, "r+", place.offset, (vocabulary, row_blocks, format.block_bytes))
    first_block = 0
    for trait, value_by_row in zip(_TRAITS, values, strict=True):
        blocks = round(trait.width_share * row_blocks)
        signatures, unused = np.split(unused, [trait.values * blocks])
        rows[:, first_block : first_block + blocks] = signatures.reshape(trait.values, blocks, -1)[value_by_row]
        first_block += blocks


def write_drift(rng: np.random.Generator, tensors: Sequence[RandomTensor], places: Sequence[Tensor]) -> None:
    """Overwrites a part of each row of the head and of the embedding, which must have one format."""
    by_name = {tensor.name: (tensor, place) for tensor, place in zip(tensors, places, strict=True)}
    head, head_place = by_name[_HEAD]
    embedding, embedding_place = by_name[_EMBEDDING]
    _, vocabulary = head.shape
    own = _own_values(vocabulary)
    following = [_next_values(rng, trait, values) for trait, values in zip(_TRAITS, own, strict=True)]
    signatures_seed = int(rng.integers(1 << 32))
    _write_signatures(head, head_place, own, signatures_seed)
    _write_signatures(embedding, embedding_place, following, signatures_seed)
