"""What a request may ask of the sampler and of the reply, and the model's own defaults."""

import math
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import attrs

from strata.errors import RequestError
from strata.files.shards import ModelFiles
from strata.kernels import abi

_MAX_STOPS = 64
_MAX_STOP_LENGTH = 1024
_MAX_REQUEST_BIASES = abi.MAX_BIASES - 16  # The rest are kept for `ignore_eos`, which bans each end token.
_MAX_BIAS = 1e9
_BANNING_BIAS = -1e30  # This is finite, so that the sampler's arithmetic cannot make a NaN of it.
_GREEDY_TEMPERATURE = 1e-6  # Up to this temperature the likeliest token is taken.
_WHOLE_CONTEXT = 2**30  # As a count of tokens this exceeds any context, and fits the device's 32-bit field.
_SEED_BITS = 64
_RANDOM_SEED = -1
_MAX_QUOTED_LENGTH = 80


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _is_whole_number(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def _option(default: object, wanted: str, is_valid: Callable[[Any], bool], converter: Any = None) -> Any:
    """Declares a field of `Sampling`. A value that is not valid raises a RequestError that says what is `wanted`."""

    def validate(_: object, field: "attrs.Attribute[Any]", value: object) -> None:
        if value is not default and not is_valid(value):
            raise RequestError(f"{field.name} must be {wanted}, not {repr(value)[:_MAX_QUOTED_LENGTH]}.")

    return attrs.field(default=default, validator=validate, converter=converter)


def _real_option(*, default: float, least: float, most: float) -> Any:
    wanted = f"a number from {least:g} to {most:g}"
    return _option(default, wanted, lambda value: _is_number(value) and least <= value <= most)


def _whole_option(*, default: int | None, least: float = -math.inf, most: float = math.inf) -> Any:
    wanted = "a whole number"
    if math.isfinite(least):
        wanted += f" from {least}"
    if math.isfinite(most):
        wanted += f" to {most}"
    return _option(default, wanted, lambda value: _is_whole_number(value) and least <= value <= most)


def _as_stops(stops: object) -> object:
    return (stops,) if isinstance(stops, str) else stops


def _are_stops(stops: object) -> bool:
    return (
        isinstance(stops, Sequence)
        and len(stops) <= _MAX_STOPS
        and all(isinstance(stop, str) and len(stop) <= _MAX_STOP_LENGTH for stop in stops)
    )


def _are_biases(biases: object) -> bool:
    return (
        isinstance(biases, Mapping)
        and len(biases) <= _MAX_REQUEST_BIASES
        and all(_is_whole_number(token) and _is_number(bias) and bias <= _MAX_BIAS for token, bias in biases.items())
    )


def bias_of(value: Any) -> Any:
    """Returns the bias that a request's value stands for. As in llama-server, false bans a token."""
    return _BANNING_BIAS if value is False else value


def biases_of_pairs(pairs: Sequence[object], encode: Callable[[str], Iterable[int]]) -> dict[int, float]:
    """Reads llama-server's list of `[token, bias]`. A text stands for each of its tokens, and biases add up."""
    refusal = RequestError(
        f"As a list, logit_bias must hold up to {_MAX_REQUEST_BIASES} pairs of a token id or a short text, and a "
        "number or false."
    )
    if len(pairs) > _MAX_REQUEST_BIASES:
        raise refusal
    biases: dict[int, float] = {}
    for pair in pairs:
        if not isinstance(pair, list) or len(pair) != 2:
            raise refusal
        target, value = pair
        bias = bias_of(value)
        is_text = isinstance(target, str) and len(target) <= _MAX_STOP_LENGTH
        if not (is_text or _is_whole_number(target)) or not (_is_number(bias) and bias <= _MAX_BIAS):
            raise refusal
        for token in set(encode(target)) if is_text else [target]:
            biases[token] = biases.get(token, 0) + max(bias, _BANNING_BIAS)
    return biases


@attrs.frozen(kw_only=True)
class Sampling:
    """The checked sampling options of one request.

    The defaults are llama-server's. They apply where the request, the server and the model's file all say nothing.
    """

    max_tokens: int | None = _whole_option(default=None, least=0)
    temperature: float = _real_option(default=0.8, least=0, most=1000)
    top_k: int = _whole_option(default=40, least=-1)  # 0 and -1 turn it off.
    top_p: float = _real_option(default=0.95, least=0, most=1)
    min_p: float = _real_option(default=0.0, least=0, most=1)
    presence_penalty: float = _real_option(default=0.0, least=-100, most=100)
    frequency_penalty: float = _real_option(default=0.0, least=-100, most=100)
    repeat_penalty: float = _real_option(default=1.0, least=0.01, most=100)
    repeat_last_n: int = _whole_option(default=64, least=-1)  # -1 is the whole context.
    logit_bias: Mapping[int, float] | None = _option(
        default=None, wanted=f"a map of up to {_MAX_REQUEST_BIASES} token ids to numbers", is_valid=_are_biases
    )
    seed: int | None = _whole_option(default=None)  # None and -1 draw a new seed.
    # This many alternatives come with each token's own log probability.
    logprobs: int | None = _whole_option(default=None, least=0, most=abi.MAX_LOGPROBS)
    stop: Sequence[str] = _option(
        default=(),
        wanted=f"up to {_MAX_STOPS} texts of up to {_MAX_STOP_LENGTH} characters",
        is_valid=_are_stops,
        converter=_as_stops,
    )
    ignore_eos: bool = _option(default=False, wanted="true or false", is_valid=lambda flag: isinstance(flag, bool))

    def with_options(self, options: Mapping[str, Any]) -> "Sampling":
        """Returns a copy with these options. An option that is None keeps the value that it has here."""
        if unknown := options.keys() - attrs.fields_dict(Sampling):
            raise RequestError(f"{min(unknown)} is no sampling option. Use {', '.join(attrs.fields_dict(Sampling))}.")
        return attrs.evolve(self, **{name: value for name, value in options.items() if value is not None})

    def for_choice(self, number: int) -> "Sampling":
        """Returns the options for one of a prompt's several replies, whose seeds count up from this one."""
        if self.seed is None or self.seed == _RANDOM_SEED:
            return self
        return attrs.evolve(self, seed=(self.seed + number) % 2**_SEED_BITS) if number else self

    def for_device(self, prompt_tokens: int, vocabulary: int, end_tokens: Iterable[int]) -> abi.Sampling:
        """Returns the options as the `Sampling` struct of window.h. Draws the seed if the request has none."""
        biases = dict(self.logit_bias or {})
        if self.ignore_eos:
            biases |= dict.fromkeys(end_tokens, _BANNING_BIAS)
        seed = secrets.randbits(_SEED_BITS) if self.seed is None or self.seed == _RANDOM_SEED else self.seed
        return abi.Sampling(
            seed=seed % 2**_SEED_BITS,
            temperature=self.temperature if self.temperature > _GREEDY_TEMPERATURE else 0,
            top_k=self.top_k if 0 < self.top_k < vocabulary else 0,
            top_p=self.top_p,
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repeat_penalty=self.repeat_penalty,
            repeat_last_n=self.repeat_last_n if 0 <= self.repeat_last_n < _WHOLE_CONTEXT else _WHOLE_CONTEXT,
            reply_start=prompt_tokens,
            logprobs=min(self.logprobs or 0, vocabulary),
            biases=len(biases),
            bias_token=tuple(biases),
            bias=tuple(max(bias, _BANNING_BIAS) for bias in biases.values()),
        )


@attrs.frozen
class Defaults:
    """What a server's settings put in place of the model's own, for requests that do not say."""

    name: str | None = None
    sampling: Mapping[str, Any] = attrs.Factory(dict)
    reasoning_effort: str | None = None
    reasoning_budget: int | None = None


# Each option's key under general.sampling in a GGUF.
_MODEL_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repeat_penalty": "penalty_repeat",
    "repeat_last_n": "penalty_last_n",
}

# The makers' advice for architectures whose files do not hold it.
_ADVICE_BY_ARCHITECTURE = {"deepseek41": {"temperature": 1.0, "top_p": 0.95, "top_k": 0}}


def model_sampling(files: ModelFiles) -> Sampling:
    """Returns the default sampling with whatever the model's file advises."""
    advice = _ADVICE_BY_ARCHITECTURE.get(files.value("general.architecture", str, ""), {})
    try:
        return (
            Sampling()
            .with_options(advice)
            .with_options({name: files.metadata.get(f"general.sampling.{key}") for name, key in _MODEL_KEYS.items()})
        )
    except RequestError as error:
        raise files.unusable(f"in its general.sampling keys, {str(error).rstrip('.')}") from None
