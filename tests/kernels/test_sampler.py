"""The device sampler, on given logits, against the rules written out in NumPy."""

import numpy as np
import pytest

from strata.kernels import abi
from strata.kernels.ops.head import Sample
from strata.kernels.sizes import ceil_div
from strata.text.sampling import Sampling
from support.single_steps import Arrays

ROWS = 16
VOCABULARY = 5003
PAGES = 32
PROMPT_TOKENS = 4
END_TOKEN = 4000
NEUTRAL = Sampling(temperature=1, top_k=0, top_p=1, seed=7)
LOGITS = np.random.default_rng(0).standard_normal(VOCABULARY, np.float32)
LOGITS[[4000, 7, 5002, 300, 301, 2600]] = 12, 11.6, 11.2, 10.8, 10.4, 10


def sample(where, logits=LOGITS, history=(), first_position=100, **options):
    """Returns the choices of ROWS rows. They lie at the positions from `first_position` on, or all after `history`."""
    arrays = Arrays(ROWS)
    tokens = np.zeros(PAGES * abi.PAGE_TOKENS, np.int32)
    tokens[: len(history)] = history
    for row in range(ROWS):
        arrays.window.row[row].position = len(history) - 1 if history else first_position + row
    choices = arrays.add(bytes((abi.Choice * ROWS)()))
    sampling = arrays.add(bytes(NEUTRAL.with_options(options).for_device(PROMPT_TOKENS, VOCABULARY, [END_TOKEN])))
    step = Sample(
        logits=arrays.add(np.tile(logits, (ROWS, 1))),
        adjusted=arrays.blank(ROWS, VOCABULARY),
        chunks=arrays.add(np.full((ROWS, ceil_div(VOCABULARY, abi.CHUNK_TOKENS)), np.nan, np.dtype(abi.Chunk))),
        history=arrays.add(tokens),
        host_choices=choices,
        host_sampling=sampling,
        sampling=sampling,
        vocabulary=VOCABULARY,
        pages=PAGES,
    )
    arrays.run(where, step)
    return (abi.Choice * ROWS).from_buffer(arrays[choices])


def draws(where, windows=1, **options):
    """Returns the tokens drawn at consecutive positions."""
    first_positions = range(0, windows * ROWS, ROWS)
    return [choice.token for first in first_positions for choice in sample(where, first_position=first, **options)]


def distribution(temperature=1, top_k=0, top_p=1, min_p=0):
    """Returns each token's chance. The filters look at the logits before the temperature does."""
    order = np.argsort(-LOGITS)[: top_k or None]
    weights = np.exp(LOGITS[order] - LOGITS.max()).astype(np.float64)
    mass_before = (np.cumsum(weights) - weights) / weights.sum()
    kept = order[(mass_before < top_p) & (weights >= min_p)]
    chances = np.zeros(VOCABULARY)
    chances[kept] = np.exp((LOGITS[kept] - LOGITS.max()) / temperature)
    return chances / chances.sum()


FILTERS = [
    {},
    {"temperature": 0.4},
    {"top_k": 3},
    {"top_p": 0.7},
    {"min_p": 0.25},
    {"top_k": 30, "top_p": 0.6, "temperature": 3},
]


@pytest.mark.parametrize("options", FILTERS, ids=str)
def test_draws_follow_the_distribution(options):
    tokens = draws("cpu", windows=120, **options)
    counts = np.bincount(tokens, minlength=VOCABULARY)
    expected = len(tokens) * distribution(**options)
    assert not counts[expected == 0].any()
    likely = expected > 20
    assert (np.abs(counts - expected)[likely] < 4 * np.sqrt(expected[likely])).all()


@pytest.mark.parametrize("options", [*FILTERS, {"top_k": 2000, "top_p": 0.999, "temperature": 50}], ids=str)
def test_the_gpu_draws_what_the_cpu_draws(cuda, options):
    assert draws(cuda, **options) == draws("cpu", **options)


def test_the_seed_decides():
    assert draws("cpu", seed=1) == draws("cpu", seed=1) != draws("cpu", seed=2)
    assert draws("cpu", seed=-1, temperature=5) != draws("cpu", seed=-1, temperature=5)


@pytest.mark.parametrize(
    "options, history, token",
    [
        ({}, [1], 4000),
        ({"ignore_eos": True}, [1], 7),
        ({"logit_bias": {4000: -1, 2600: 1.7}}, [1], 2600),
        ({"presence_penalty": 0.5}, [4000, 1, 1, 1, 1], 4000),  # the prompt does not count
        ({"presence_penalty": 0.5}, [1, 1, 1, 1, 4000], 7),
        ({"frequency_penalty": 0.3}, [1, 1, 1, 1, 4000], 4000),
        ({"frequency_penalty": 0.3}, [1, 1, 1, 1, 4000, 4000], 7),
        ({"repeat_penalty": 1.2, "repeat_last_n": 3}, [4000, 7, 1], 5002),
        ({"repeat_penalty": 1.2, "repeat_last_n": 3}, [4000, 7, 1, 1], 4000),
        ({"temperature": 2, "top_p": 0}, [1], 4000),
    ],
    ids=str,
)
def test_bias_and_penalties(device, options, history, token):
    assert sample(device, history=history, **{"temperature": 0, **options})[0].token == token


def test_logprobs_are_the_models_own(device):
    choice = sample(device, logprobs=8, temperature=0.3, logit_bias={9: 100})[0]
    expected = LOGITS - np.logaddexp.reduce(LOGITS.astype(np.float64))
    best = np.argsort(-LOGITS)[:8]
    assert (choice.token, choice.top_token[:8]) == (9, best.tolist())
    np.testing.assert_allclose([choice.logprob, *choice.top_logprob[:8]], expected[[9, *best]], atol=1e-4)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_logits_that_are_not_finite_give_a_nan_for_the_log_probability(device, bad):
    logits = LOGITS.copy()
    logits[1234] = bad
    assert all(choice.token == 0 and np.isnan(choice.logprob) for choice in sample(device, logits))
