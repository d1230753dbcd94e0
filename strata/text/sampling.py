"""What a request may ask of the sampler and of the reply, and the model's own defaults."""

import ctypes
import math
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import attrs

from strata.errors import RequestError
from strata.files.shards import ModelFiles
from strata.kernels.abi import C

_MAX_STOPS, _MAX_STOP_LENGTH = 64, 1024
_BANNED = -1e30


def _is_number(value: object, kinds: type | tuple[type, ...] = (int, float)) -> bool:
    return isinstance(value, kinds) and not isinstance(value, bool)


def _option(default: object, wanted: str, valid: Callable[[Any], bool], converter: Any = None) -> Any:
    def validate(_: object, field: "attrs.Attribute[Any]", value: object) -> None:
        if value is not default and not valid(value):
            raise RequestError(f"{field.name} must be {wanted}, not {repr(value)[:80]}.")

    return attrs.field(default=default, validator=validate, converter=converter)


def _real(default: float, least: float, most: float) -> Any:
    return _option(default, f"a number from {least:g} to {most:g}", lambda x: _is_number(x) and least <= x <= most)


def _whole(default: int | None, least: float = -math.inf, most: float = math.inf) -> Any:
    wanted = "a whole number" + f" from {least}" * math.isfinite(least) + f" to {most}" * math.isfinite(most)
    return _option(default, wanted, lambda n: _is_number(n, int) and least <= n <= most)


def _are_stops(stops: object) -> bool:
    return (
        isinstance(stops, Sequence)
        and len(stops) <= _MAX_STOPS
        and all(isinstance(s, str) and len(s) <= _MAX_STOP_LENGTH for s in stops)
    )


def _are_biases(biases: object) -> bool:
    return (
        isinstance(biases, Mapping)
        and len(biases) <= C.MAX_BIASES - 16  # ignore_eos needs a few
        and all(_is_number(token, int) and _is_number(bias) and bias <= 1e9 for token, bias in biases.items())
    )


@attrs.frozen(kw_only=True)
class Sampling:
    """The defaults here, llama-server's, apply where neither the request nor the model file says otherwise."""

    max_tokens: int | None = _whole(None, 0)
    temperature: float = _real(0.8, 0, 1000)
    top_k: int = _whole(40, -1)  # 0 and -1 turn it off
    top_p: float = _real(0.95, 0, 1)
    min_p: float = _real(0.0, 0, 1)
    presence_penalty: float = _real(0.0, -100, 100)
    frequency_penalty: float = _real(0.0, -100, 100)
    repeat_penalty: float = _real(1.0, 0.01, 100)
    repeat_last_n: int = _whole(64, -1)  # -1 is the whole context
    logit_bias: Mapping[int, float] | None = _option(
        None, f"a map of up to {C.MAX_BIASES - 16} token ids to numbers", _are_biases
    )
    seed: int | None = _whole(None)  # -1 too draws a new one
    logprobs: int | None = _whole(None, 0, C.MAX_LOGPROBS)  # how many alternatives come with each token's own
    stop: Sequence[str] = _option(
        (),
        f"up to {_MAX_STOPS} texts of up to {_MAX_STOP_LENGTH} characters",
        _are_stops,
        lambda s: (s,) if isinstance(s, str) else s,
    )
    ignore_eos: bool = _option(False, "true or false", lambda flag: isinstance(flag, bool))

    def with_options(self, options: Mapping[str, Any]) -> "Sampling":
        """An option that is None keeps its default."""
        if unknown := options.keys() - attrs.fields_dict(Sampling):
            raise RequestError(f"{min(unknown)} is no sampling option. Use {', '.join(attrs.fields_dict(Sampling))}.")
        return attrs.evolve(self, **{name: value for name, value in options.items() if value is not None})

    def for_device(self, prompt_tokens: int, vocabulary: int, end_tokens: Iterable[int]) -> ctypes.Structure:
        """window.h's Sampling."""
        biases = dict(self.logit_bias or {}) | dict.fromkeys(end_tokens if self.ignore_eos else (), _BANNED)
        packed: ctypes.Structure = C.Sampling(
            seed=secrets.randbits(64) if self.seed is None or self.seed == -1 else self.seed % 2**64,
            temperature=self.temperature if self.temperature > 1e-6 else 0,
            top_k=self.top_k if 0 < self.top_k < vocabulary else 0,
            top_p=self.top_p,
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repeat_penalty=self.repeat_penalty,
            repeat_last_n=self.repeat_last_n if 0 <= self.repeat_last_n < 2**30 else 2**30,
            reply_start=prompt_tokens,
            logprobs=min(self.logprobs or 0, vocabulary),
            biases=len(biases),
            bias_token=tuple(biases),
            bias=tuple(max(bias, _BANNED) for bias in biases.values()),
        )
        return packed


@attrs.frozen
class Defaults:
    """What a server's settings put in place of the model's own, for requests that do not say."""

    name: str | None = None
    sampling: Mapping[str, Any] = attrs.Factory(dict)
    reasoning_effort: str | None = None
    reasoning_budget: int | None = None


_MODEL_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repeat_penalty": "penalty_repeat",
    "repeat_last_n": "penalty_last_n",
}


def model_sampling(files: ModelFiles) -> Sampling:
    try:
        return Sampling().with_options(
            {name: files.metadata.get(f"general.sampling.{key}") for name, key in _MODEL_KEYS.items()}
        )
    except RequestError as error:
        raise files.unusable(f"in its general.sampling keys, {str(error).rstrip('.')}") from None
