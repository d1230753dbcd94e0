"""Which of a decode step's buffers are its results, and how far the GPU's are from the CPU library's.

A result is known by the name of its field in steps.h, and is only what the CPU's step has changed there. So a new step
is compared without further ado if it uses these names. What a step keeps for itself may differ between the two sides.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from strata.kernels import abi
from strata.self_test.reference import Words

Floats = NDArray[np.float32]

_TINY = 1e-30  # stands in for a divisor of 0
_DECAY_WORDS = 4  # as in steps.h's DeltaNet


class Outcome(NamedTuple):
    """A buffer before a step, and after it on each side."""

    before: Words
    on_cpu: Words
    on_gpu: Words


def as_floats(words: Words) -> Floats:
    return words.view(np.float32)


@np.errstate(all="ignore")
def relative_errors(values: Floats, expected: Floats, scale: Floats) -> Floats:
    """Returns for each row the L2 norm of the difference over that of `scale`. That is infinite for a NaN in `values`.

    A row that is not finite in `expected` has no error, since that comes from a damaged file and not from the card.
    """
    difference = values - expected
    ratios = np.sqrt(np.vecdot(difference, difference) / np.maximum(np.vecdot(scale, scale), _TINY))
    return np.where(np.isfinite(expected).all(axis=-1), np.where(np.isnan(ratios), np.inf, ratios), 0)


def relative_error(values: Floats, expected: Floats, scale: Floats) -> float:
    """Does the same for whole arrays."""
    return float(relative_errors(values.ravel(), expected.ravel(), scale.ravel()))


def _written(outcome: Outcome) -> tuple[Floats, Floats, Floats]:
    is_written = outcome.on_cpu != outcome.before
    before, on_cpu, on_gpu = (as_floats(words[is_written]) for words in outcome)
    return before, on_cpu, on_gpu


def of_floats(outcome: Outcome) -> float:
    _, on_cpu, on_gpu = _written(outcome)
    return relative_error(on_gpu, on_cpu, scale=on_cpu)


@np.errstate(all="ignore")
def of_residual(outcome: Outcome) -> float:
    """A step may add little to a large residual, so the error is also measured against what it has added."""
    before, on_cpu, on_gpu = _written(outcome)
    return max(relative_error(on_gpu, on_cpu, scale) for scale in (on_cpu, on_cpu - before))


def _of_halves(outcome: Outcome) -> float:
    is_written = outcome.on_cpu != outcome.before
    _, on_cpu, on_gpu = (words[is_written].view(np.float16).astype(np.float32) for words in outcome)
    return relative_error(on_gpu, on_cpu, scale=on_cpu)


def of_some_floats(outcome: Outcome) -> float:
    """Is for a result of which the GPU needs to write only a part, as with the logits of the draft vocabulary."""
    is_written = outcome.on_gpu != outcome.before
    return of_floats(Outcome(*(words[is_written] for words in outcome))) if is_written.any() else np.inf


@np.errstate(all="ignore")
def of_updates(outcome: Outcome, key_size: int, value_size: int) -> float:
    """DeltaNet's pending update is the product of a key and a delta, and the sides share its scale out differently."""
    update_words = key_size + value_size + _DECAY_WORDS
    count = len(outcome.before) // update_words
    before, on_cpu, on_gpu = (words[: count * update_words].reshape(count, update_words) for words in outcome)
    is_written = (on_cpu != before).any(axis=1)

    def with_unit_keys(updates: Words) -> list[Floats]:
        key, delta, decay = np.split(as_floats(updates[is_written]), [key_size, key_size + value_size], axis=1)
        length = np.linalg.norm(key, axis=1, keepdims=True) + _TINY
        return [key / length, delta * length, decay[:, 0]]

    pairs = zip(with_unit_keys(on_gpu), with_unit_keys(on_cpu), strict=True)
    return max(relative_error(values, expected, scale=expected) for values, expected in pairs)


def _of_integers(outcome: Outcome) -> float:
    is_written = outcome.on_cpu != outcome.before
    return 0 if np.array_equal(outcome.on_gpu[is_written], outcome.on_cpu[is_written]) else np.inf


def _of_picks(outcome: Outcome) -> float:
    """The CPU library makes every pick its own job, so the routes differ."""
    on_cpu, on_gpu = (words.view(abi.Pick) for words in (outcome.on_cpu, outcome.on_gpu))
    if not np.array_equal(on_gpu["expert"], on_cpu["expert"]):
        return np.inf
    return relative_error(on_gpu["weight"], on_cpu["weight"], scale=on_cpu["weight"])


def _of_choices(outcome: Outcome) -> float:
    """The error of a log-probability is already relative to the probability."""
    on_cpu, on_gpu = (words.view(abi.Choice) for words in (outcome.on_cpu, outcome.on_gpu))
    if not np.array_equal(on_gpu["token"], on_cpu["token"]):
        return np.inf
    return relative_error(on_gpu["logprob"], on_cpu["logprob"], scale=np.ones(1, np.float32))


ERROR_OF_FIELD: dict[str, Callable[[Outcome], float]] = {
    **dict.fromkeys(("x", "out", "gates", "shared", "state", "pending", "ring", "index_ring"), of_floats),
    **dict.fromkeys(("window", "next", "placement", "history", "page_table", "host_picks"), _of_integers),
    **dict.fromkeys(("next_pre", "low_query", "pooled"), of_floats),
    **dict.fromkeys(("recent_keys", "compressed", "compressed_keys", "index_queries"), _of_halves),
    **dict.fromkeys(("chosen", "candidates", "copy"), _of_integers),
    "residual": of_residual,
    "picks": _of_picks,
    "host_choices": _of_choices,
}
