"""Reads settings from a JSON file, which can be a run config of the C++ Strata as it is.

The file can give a setting in three places. A later one in this list wins:

1. as a variable in the object "env",
2. as a key of its own,
3. as a flag in the list "args".

The object "sampling" holds the defaults for requests, and "cwd" is the folder where relative paths start.
"""

import json
import os
import re
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import attrs

from strata.errors import SetupError
from strata.files.hub_name import parse_hub_name
from strata.kernels.sizes import MIB
from strata.settings import upstream
from strata.settings.fields import BY_CARD, FIELDS, LISTS
from strata.settings.rules import suggestion
from strata.settings.sampling_options import SAMPLING_PREFIX, checked_value
from strata.settings.sources import (
    BARE_FLAG_VALUES,
    FLAGS,
    VARIABLE_PREFIXES,
    VARIABLES,
    Given,
    Layer,
    Spellings,
    quoted,
    read_variables,
    suggest_variable,
    unknown_flag,
)
from strata.text.sampling import Sampling

T = TypeVar("T")
_SOURCE = "config"
_MAX_BYTES = MIB  # a larger file is probably a model that was given to --config by mistake
_TYPO_LIKENESS = 0.75  # a key that is less like every known key may be one of a later C++ Strata
_SECTIONS = ("args", "env", "cwd", "sampling", "vision")
_PATH_SETTINGS = (
    "model",
    "cache",
    "mtp",
    "mmproj",
    "expert_profile",
    "expert_profile_save",
    "conversation_dir",
    "chat_template_file",
    "log",
)
_PER_REQUEST_OPTIONS = ("logit_bias", "logprobs")
_DRIVE = re.compile(r"([A-Za-z]):[\\/]")

KEYS: Spellings = {**{name: name for name in FIELDS}, **upstream.spellings("[a-z_]+")}
_VISION_KEYS = upstream.spellings(r"vision\..*")  # those of the object "vision", with that prefix

# Maps each key of the object "sampling" to its option.
SAMPLING_KEYS = {
    **{name: name for name in attrs.fields_dict(Sampling) if name not in _PER_REQUEST_OPTIONS},
    **{
        theirs.removeprefix(SAMPLING_PREFIX): ours.removeprefix(SAMPLING_PREFIX)
        for theirs, ours in upstream.RENAMED.items()
        if theirs.startswith(SAMPLING_PREFIX)
    },
}


def read_config(path: Path) -> Layer:
    """Reads the file at the absolute `path`. Raises SetupError with one line that starts with the path."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        return _layer_of(_decode(data), path.parent)
    except OSError as error:
        raise SetupError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise SetupError(f"{path} is not UTF-8 text, from byte {error.start} on. Save it as UTF-8.") from None
    except json.JSONDecodeError as error:
        # The text is not quoted, since it may hold the API key.
        raise SetupError(
            f"{path} is not valid JSON: {error}. JSON has no comments or other text around its object, "
            "no comma before a closing bracket, and each backslash is written twice."
        ) from None
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is not valid JSON: {error}.") from None
    except SetupError as error:
        raise SetupError(f"{path}: {error}") from None


def _decode(data: bytes) -> dict[str, Any]:
    if len(data) > _MAX_BYTES:
        raise SetupError(f"a config is at most {_MAX_BYTES // MIB} MiB of JSON. A model is named with -m.")
    if not data.strip():
        raise SetupError("the file is empty. A config without settings is {}.")
    config = json.loads(data, object_pairs_hook=_without_repeats)
    if not isinstance(config, dict):
        raise SetupError('a config is a JSON object, such as {"args": ["--native", "model.gguf"]}.')
    return config


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Builds a JSON object, and refuses a repeated key, which would silently replace the first."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise SetupError(f"{quoted(key)} is there twice. Keep one.")
        found[key] = value
    return found


def _layer_of(config: dict[str, Any], folder: Path) -> Layer:
    """Interprets a config that lies in `folder`."""
    config = {key: value for key, value in config.items() if value not in (None, "", [])}
    layer = _read_env(_section(config, "env", dict, wanted="an object of names and values"))
    args = _section(config, "args", list, wanted="a list of flags and values")
    cwd = _section(config, "cwd", str, wanted="a path")
    if not cwd.isprintable():
        raise SetupError("cwd must be a path. In JSON, write each backslash twice.")

    _take_sampling(layer, _section(config, "sampling", dict, wanted="an object of options"))
    _take_vision(layer, config.get("vision", {}))
    for key, value in config.items():
        if key not in _SECTIONS:
            _take_key(layer, key, value)
    _take_args(layer, args)
    _note_windows_path(layer, "cwd", cwd)
    _resolve_paths(layer, _joined(folder, cwd))
    return layer


def _section(config: dict[str, Any], key: str, kind: type[T], *, wanted: str) -> T:
    """Returns one of the _SECTIONS, which is empty if the config lacks it."""
    section = config.get(key, kind())
    if not isinstance(section, kind):
        raise SetupError(f"{key} must be {wanted}.")
    return section


def _text_of(value: object, name: str) -> str:
    """Returns a JSON value as the text that would follow a flag, so that all sources are parsed alike."""
    if isinstance(value, list) and name in (*LISTS, *BY_CARD):
        return ",".join(_text_of(item, f"each of {name}") for item in value)
    if isinstance(value, list | dict) or value is None:
        raise SetupError(f"{name} must be a number or a text.")
    return value if isinstance(value, str) else json.dumps(value)


def _read_env(env: dict[str, Any]) -> Layer:
    texts = {name: _text_of(value, quoted(name)) for name, value in env.items() if value is not None}
    layer = read_variables(texts, _SOURCE)
    for name in env:
        if name not in VARIABLES and not name.startswith(VARIABLE_PREFIXES):
            reason = "a config sets only Strata's own variables and CUDA_VISIBLE_DEVICES"
            layer.notes.append(f"{quoted(name)} in env is unused: {reason}.{suggest_variable(name)}")
    return layer


def _take_key(layer: Layer, key: str, value: object) -> None:
    if key in KEYS:
        has_effect = KEYS[key] is not None  # a key that has none may hold anything
        layer.take(key, KEYS, _text_of(value, key) if has_effect else "", _SOURCE)
    elif key in SAMPLING_KEYS.values():
        raise SetupError(f'{key} belongs in "sampling".')
    else:
        _note_unknown_key(layer, key, [*KEYS, *_SECTIONS])


def _note_unknown_key(layer: Layer, key: str, known: Iterable[str], *, prefix: str = "") -> None:
    """Notes that a key is unused, or raises SetupError if it looks like a typo of a `known` key."""
    if hint := suggestion(key, known, likeness=_TYPO_LIKENESS):
        raise SetupError(f"{quoted(prefix + key)} is no key.{hint}")
    layer.notes.append(f"{quoted(prefix + key)} is no key of Strata, and is unused")


def _take_sampling(layer: Layer, options: dict[str, Any]) -> None:
    for key, value in options.items():
        if key not in SAMPLING_KEYS:
            _note_unknown_key(layer, key, SAMPLING_KEYS, prefix=SAMPLING_PREFIX)
            continue
        if value is None:
            continue
        option = SAMPLING_KEYS[key]
        label = SAMPLING_PREFIX + key
        layer.values[SAMPLING_PREFIX + option] = Given(checked_value(option, value, label), f"{_SOURCE} {label}")


def _take_vision(layer: Layer, block: object) -> None:
    """Reads the C++ Strata's object "vision". In its place, false stands for --mmproj off and true for auto."""
    if isinstance(block, bool):
        block = {"mmproj": "auto" if block else "off"}
    if not isinstance(block, dict):
        raise SetupError("vision must be an object of options.")
    for name, value in block.items():
        key = f"vision.{name}"
        if key not in _VISION_KEYS:
            _note_unknown_key(layer, key, ())
        elif value not in (None, ""):
            layer.take(key, _VISION_KEYS, _text_of(value, key) if _VISION_KEYS[key] else "", _SOURCE)


def _take_args(layer: Layer, args: list[Any]) -> None:
    """Reads the list of flags. A value is the next item, or is joined to its flag by `=` or a space."""
    words = deque(_text_of(word, "each of args") for word in args)
    position = "its start"
    while words:
        if not words[0].startswith("-"):
            raise SetupError(f"args has a value without a flag, after {position}.")
        spelling, *joined = re.split(r"=|\s+", words.popleft().strip(), maxsplit=1)
        if spelling not in FLAGS:
            raise unknown_flag(spelling)

        if spelling in upstream.SWITCHES:
            text = ""
        elif joined:
            text = joined[0]
        elif words and not _is_flag(words[0]):
            text = words.popleft()
        elif spelling in BARE_FLAG_VALUES:
            text = BARE_FLAG_VALUES[spelling]
        else:
            raise SetupError(f"{spelling} needs a value.")
        layer.take(spelling, FLAGS, text, _SOURCE)
        position = spelling


def _is_flag(word: str) -> bool:
    """Tells a flag from a value, which may start with a single dash as -1 does."""
    return word.startswith("--") or word in FLAGS


def _resolve_paths(layer: Layer, folder: Path) -> None:
    """Makes the layer's relative paths start at `folder`, so that they do not depend on where Strata is started."""
    for name in _PATH_SETTINGS:
        given = layer.values.get(name)
        if given is None or given.value in (None, "auto", "off"):
            continue
        _note_windows_path(layer, name, given.value)
        path = _joined(folder, given.value)
        is_there = os.path.exists(path)  # noqa: PTH110 (Path's own raises for a name that is too long)
        if name in ("model", "mtp") and not is_there and parse_hub_name(given.value):
            continue
        layer.values[name] = given._replace(value=str(path))


def _note_windows_path(layer: Layer, name: str, path: str) -> None:
    """Notes a path with a drive letter where that means nothing, as in a config that was brought over to WSL2."""
    if (drive := _DRIVE.match(path)) and not Path(path).drive:
        mounted = f"/mnt/{drive[1].lower()}/" + path[drive.end() :].replace("\\", "/")
        layer.notes.append(f"{name} is a path for Windows. Under WSL2, write it as {mounted}")


def _joined(folder: Path, path: str) -> Path:
    return folder / os.path.expanduser(path)  # noqa: PTH111 (Path's own raises for an unknown user)
