"""Reads settings from flags, keywords and environment variables. config_file.py reads them from a file.

Each source gives a Layer, whose values are checked and remember where they came from. configuration.py stacks the
layers.
"""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import attrs

from strata.errors import SetupError
from strata.settings import sampling_options, upstream
from strata.settings.fields import BY_CARD, FIELDS, LISTS, Settings
from strata.settings.rules import check, flag, parse, rule_of, suggestion

# Maps each spelling that a source knows to the name of its setting, or to None if it is accepted but has no effect.
Spellings = Mapping[str, str | None]

VARIABLE_PREFIXES = ("STRATA_", "STRAYDOG_")
_SETTINGS_WITH_VARIABLES = (*attrs.fields_dict(Settings), "api_key", "cache")

FLAGS: Spellings = {
    **{flag(name): name for name in FIELDS},
    **{flag(option): sampling_options.SAMPLING_PREFIX + option for option in sampling_options.HELP},
    "-m": "model",
    **upstream.spellings("-.*"),
}
VARIABLES: Spellings = {
    **{f"STRATA_{name.upper()}": name for name in _SETTINGS_WITH_VARIABLES},
    "CUDA_VISIBLE_DEVICES": "cuda_visible_devices",
    **upstream.spellings("(STRATA|STRAYDOG)_.*"),
}

# What a flag means when no value follows it.
BARE_FLAG_VALUES = {flag(name): "1" for name, field in FIELDS.items() if rule_of(field).kind is bool} | {
    "--mtp": "auto"
}

# How like a known name a word must be for a suggestion. Their common prefixes make all flags and variables alike.
_FLAG_LIKENESS = 0.7
_VARIABLE_LIKENESS = 0.8
_MAX_SHOWN_CHARACTERS = 60


class Given(NamedTuple):
    """A setting's value and where it came from, such as "flag --kv" or "default"."""

    value: Any
    source: str


@attrs.define
class Layer:
    """What one source says. The function that reads the source fills it, and nothing changes it afterwards."""

    values: dict[str, Given] = attrs.field(factory=dict, repr=False)  # by the setting's name; may hold the API key
    notes: list[str] = attrs.field(factory=list)  # a line for each thing in the source that has no effect

    def take(self, spelling: str, known: Spellings, text: str, source: str) -> None:
        """Records the value that `text` gives to one of the `known` spellings. Raises SetupError if it is invalid."""
        name = known[spelling]
        if name is None:
            self.notes.append(f"{spelling} {upstream.UNUSED[spelling]}")
            return
        if name.startswith(sampling_options.SAMPLING_PREFIX):
            option = name.removeprefix(sampling_options.SAMPLING_PREFIX)
            self.values[name] = Given(sampling_options.checked_value(option, text, spelling), f"{source} {spelling}")
            return
        respelled = upstream.RESPELLED.get((name, text.lower())) or upstream.RESPELLED.get((spelling, text))
        value = parse(FIELDS[name], respelled or text)
        check(FIELDS[name], value, spelling)
        earlier = self.values.get(name)
        if name in LISTS and value and earlier and earlier.value:
            value = f"{earlier.value},{value}"
        self.values[name] = Given(value, f"{source} {spelling}")


def read_flags(flags: Iterable[tuple[str, str]]) -> Layer:
    """Reads pairs of a flag, as it was spelled, and the text after it."""
    layer = Layer()
    for spelling, text in flags:
        layer.take(spelling, FLAGS, text, "flag")
    return layer


def read_keywords(model: str, keywords: Mapping[str, Any]) -> Layer:
    """Reads the arguments of `open_engine`. A keyword whose value is None counts as not given."""
    layer = Layer({"model": Given(model, "keyword")})
    fields = attrs.fields_dict(Settings)
    for name, value in keywords.items():
        if name not in fields:
            hint = suggestion(name, fields) or " See docs/settings.md."
            raise SetupError(f"{name} is no setting.{hint}")
        if value is None:
            continue
        if name in BY_CARD and isinstance(value, list | tuple):
            value = parse(fields[name], ",".join(map(str, value)))
        if isinstance(value, os.PathLike) or name in ("prefill", "gpu", "layer_split"):  # texts that are often numbers
            value = str(value)
        check(fields[name], value, flag(name))
        layer.values[name] = Given(value, "keyword")
    return layer


def read_variables(variables: Mapping[str, str], source: str = "variable") -> Layer:
    """Reads Strata's variables, and passes over those of other programs. An empty variable counts as unset."""
    layer = Layer()
    for name, text in variables.items():
        if name not in VARIABLES:
            if name.startswith(VARIABLE_PREFIXES):
                layer.notes.append(f"{quoted(name)} is no variable of Strata, and is unused.{suggest_variable(name)}")
        elif VARIABLES[name] in ("api_key", "cuda_visible_devices"):
            # Taking these for unset would open the server to all, or use a card that was hidden.
            layer.take(name, VARIABLES, text, source)
        elif text.strip():
            layer.take(name, VARIABLES, text.strip(), source)
    return layer


def suggest_variable(name: str) -> str:
    """Returns a sentence that names the variable which `name` is probably a typo of, or ""."""
    return suggestion(name, VARIABLES, likeness=_VARIABLE_LIKENESS)


def unknown_flag(word: str, command: str = "serve", known: Iterable[str] = FLAGS) -> SetupError:
    """Returns the error for a word that looks like a flag, but is none of the command's `known` flags."""
    hint = suggestion(_without_value(word), known, likeness=_FLAG_LIKENESS) or f" See strata {command} --help."
    return SetupError(f"{quoted(word)} is no flag of strata {command}.{hint}")


def quoted(name: str) -> str:
    """Returns an unknown name as a message may show it: short, printable, and without a value joined to it."""
    return repr(_without_value(name))


def _without_value(name: str) -> str:
    """Cuts a word such as `--apikey=SECRET` before its value, which must not reach a log."""
    return re.split(r"[=\s]", name.strip())[0][:_MAX_SHOWN_CHARACTERS]
