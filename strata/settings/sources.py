"""Reads settings from flags, keywords, variables and a config. Each value is checked, and keeps where it came from."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import attrs

from strata.errors import RequestError, SetupError
from strata.settings import upstream
from strata.settings.fields import FIELDS, LISTS, Settings, check, flag, nearest, parse
from strata.text.sampling import Sampling

_MOST_BYTES = 1 << 20
_TYPO = 0.75  # a key that is less like every known one may be one of a later C++ Strata
_PATHS = "model", "cache", "mtp", "expert_profile", "expert_profile_save"
_PER_REQUEST = {"logit_bias", "logprobs"}


def _theirs(pattern: str) -> dict[str, str | None]:
    names = dict.fromkeys(upstream.UNUSED) | upstream.RENAMED
    return {theirs: name for theirs, name in names.items() if re.fullmatch(pattern, theirs)}


# Each maps a spelling to its setting, or to None if it is not needed.
FLAGS = {flag(name): name for name in FIELDS} | {"-m": "model"} | _theirs("--.*")
_VARIABLES = {f"STRATA_{name.upper()}": name for name in (*attrs.fields_dict(Settings), "api_key", "cache")}
VARIABLES = _VARIABLES | {"CUDA_VISIBLE_DEVICES": "gpu"} | _theirs("STRA.*")
KEYS = {name: name for name in FIELDS} | _theirs("[a-z_]+")
SAMPLING = {f"sampling.{name}": f"sampling.{name}" for name in attrs.fields_dict(Sampling) if name not in _PER_REQUEST}
# What a flag means with no value after it.
ALONE = {flag(name): "1" for name, field in FIELDS.items() if field.metadata["parse"] is bool} | {"--mtp": "auto"}


class Given(NamedTuple):
    value: Any
    source: str


@attrs.define
class Layer:
    """What one source says, and a line for each thing in it that has no effect."""

    values: dict[str, Given] = attrs.field(factory=dict, repr=False)  # may hold the API key
    notes: list[str] = attrs.Factory(list)

    def take(self, spelling: str, known: Mapping[str, str | None], text: str, source: str) -> None:
        if name := known[spelling]:
            value = parse(FIELDS[name], upstream.RESPELLED.get((name, text), text))
            check(FIELDS[name], value, spelling)
            if name in LISTS and value and (earlier := self.values.get(name)) and earlier.value:
                value = f"{earlier.value},{value}"
            self.values[name] = Given(value, f"{source} {spelling}")
        else:
            self.notes.append(f"{spelling} is not needed here: {upstream.UNUSED[spelling]}")


def _shown(name: str) -> str:
    """Cut before a value that may be joined to it, which could be a secret."""
    return repr(re.split(r"[=\s]", name.strip())[0][:60])


def unknown_flag(word: str, command: str = "serve", own: Iterable[str] = FLAGS) -> SetupError:
    hint = nearest(_shown(word)[1:-1], own, 0.7) or f" See strata {command} --help."
    return SetupError(f"{_shown(word)} is no flag of strata {command}.{hint}")


def read_flags(texts: Iterable[tuple[str, str]]) -> Layer:
    layer = Layer()
    for spelling, text in texts:
        layer.take(spelling, FLAGS, text, "flag")
    return layer


def read_keywords(model: str, keywords: Mapping[str, Any]) -> Layer:
    """Those of `open_engine`. None counts as not given."""
    layer, fields = Layer({"model": Given(model, "keyword")}), attrs.fields_dict(Settings)
    for name, value in keywords.items():
        if name not in fields:
            raise SetupError(f"{name} is no setting.{nearest(name, fields) or ' See docs/settings.md.'}")
        if value is not None:
            value = str(value) if isinstance(value, os.PathLike) or name == "prefill" else value
            check(fields[name], value, flag(name))
            layer.values[name] = Given(value, "keyword")
    return layer


def read_variables(variables: Mapping[str, str], source: str = "variable") -> Layer:
    """An empty one counts as unset, except where that would open a server or show a hidden card."""
    layer = Layer()
    for name, text in variables.items():
        if VARIABLES.get(name) in ("api_key", "gpu"):
            layer.take(name, VARIABLES, text, source)
        elif name in VARIABLES and text.strip():
            layer.take(name, VARIABLES, text.strip(), source)
        elif name not in VARIABLES and name.startswith(("STRATA_", "STRAYDOG_")):
            layer.notes.append(
                f"{_shown(name)} is no variable of Strata, and is unused.{nearest(name, VARIABLES, 0.8)}"
            )
    return layer


def _text_of(value: object, name: str) -> str:
    if isinstance(value, list) and name in (*LISTS, "gpu"):
        return ",".join(_text_of(item, f"each of {name}") for item in value)
    if isinstance(value, list | dict) or value is None:
        raise SetupError(f"{name} must be a number or a text.")
    return value if isinstance(value, str) else json.dumps(value)


def _block(config: dict[str, Any], key: str, kind: type[Any], wanted: str) -> Any:
    if not isinstance(block := config.pop(key, kind()), kind):
        raise SetupError(f"{key} must be {wanted}.")
    return block


def _unknown_key(layer: Layer, key: str, known: Iterable[str], prefix: str = "") -> None:
    if hint := nearest(key, (name.removeprefix(prefix) for name in known), _TYPO):
        raise SetupError(f"{_shown(prefix + key)} is no key.{hint}")
    layer.notes.append(f"{_shown(prefix + key)} is no key of Strata, and is unused")


def _take_args(layer: Layer, args: list[Any]) -> None:
    words, last = [_text_of(word, "each of args") for word in args], "its start"
    while words:
        if not words[0].startswith("-"):
            raise SetupError(f"args has a value without a flag, after {last}.")
        last, *joined = re.split(r"=|\s+", words.pop(0).strip(), maxsplit=1)
        if last not in FLAGS:
            raise unknown_flag(last)
        if last in upstream.SWITCHES:
            text = ""
        elif joined or (words and not re.match("--|-m$", words[0])):
            text = (joined or words).pop(0)
        elif last in ALONE:
            text = ALONE[last]
        else:
            raise SetupError(f"{last} needs a value.")
        layer.take(last, FLAGS, text, "config")


def _take_sampling(layer: Layer, block: dict[str, Any]) -> None:
    known = SAMPLING | _theirs(r"sampling\..*")
    for key, value in block.items():
        if not (name := known.get(f"sampling.{key}")):
            _unknown_key(layer, key, known, "sampling.")
        elif value is not None:
            try:
                Sampling().with_options({name.removeprefix("sampling."): value})
            except RequestError as error:
                raise SetupError(f"sampling.{error}") from None
            layer.values[name] = Given(value, f"config sampling.{key}")


def _rooted(name: str, text: str, folder: Path) -> str:
    """A model that is no path there may be a repo."""
    path = folder / os.path.expanduser(text)  # noqa: PTH111 (Path's own raises for an unknown user)
    may_be_repo = name == "model" and re.fullmatch(r"\w[\w.-]*/[\w.:-]+", text) and not text.lower().endswith(".gguf")
    return text if text in ("auto", "off") or (may_be_repo and not os.path.exists(path)) else str(path)  # noqa: PTH110


def _layer_of(config: dict[str, Any], folder: Path) -> Layer:
    """Within the file too, a flag in `args` beats a key, and that a variable in `env`."""
    config = {key: value for key, value in config.items() if value is not None and value not in ("", [])}
    env = _block(config, "env", dict, "an object of names and values")
    texts = {name: _text_of(value, _shown(name)) for name, value in env.items() if value is not None}
    layer = read_variables(texts, "config")
    for name in env:
        if name not in VARIABLES and not name.startswith(("STRATA_", "STRAYDOG_")):
            why = "a config sets only Strata's own variables and CUDA_VISIBLE_DEVICES"
            layer.notes.append(f"{_shown(name)} in env is unused: {why}.{nearest(name, VARIABLES, 0.8)}")
    args, cwd = _block(config, "args", list, "a list of flags and values"), _block(config, "cwd", str, "a path")
    if not cwd.isprintable():
        raise SetupError("cwd must be a path. In JSON, write each backslash twice.")
    _take_sampling(layer, _block(config, "sampling", dict, "an object of options"))
    for key, value in config.items():
        if key in KEYS:
            layer.take(key, KEYS, _text_of(value, key) if KEYS[key] else "", "config")
        elif f"sampling.{key}" in SAMPLING:
            raise SetupError(f'{key} belongs in "sampling".')
        else:
            _unknown_key(layer, key, [*KEYS, "args", "env", "cwd", "sampling"])
    _take_args(layer, args)
    folder /= _rooted("cwd", cwd, folder)
    for name in _PATHS:
        if (given := layer.values.get(name)) and given.value:
            layer.values[name] = given._replace(value=_rooted(name, given.value, folder))
    return layer


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON would let a second `env` silently replace the first."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise SetupError(f"{_shown(key)} is there twice. Keep one.")
        found[key] = value
    return found


def read_config(path: Path) -> Layer:
    """The C++ Strata's run config. `path` is absolute."""
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise SetupError(f"a config is at most {_MOST_BYTES >> 20} MiB of JSON. A model is named with -m.")
        if not isinstance(config := json.loads(data.decode("utf-8-sig"), object_pairs_hook=_without_repeats), dict):
            raise SetupError('a config is a JSON object, such as {"args": ["--native", "model.gguf"]}.')
        return _layer_of(config, path.parent)
    except OSError as error:
        raise SetupError(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is not valid JSON: {error}.") from None
    except SetupError as error:
        raise SetupError(f"{path}: {error}") from None
