"""Decides which value of each setting is in force, and which edits of the config wait for a restart.

A value comes from the first of these that has one:

1. a flag, or a keyword of `open_engine`,
2. an environment variable,
3. the config file,
4. the stored calibration,
5. the setting's default.
"""

import functools
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import attrs

from strata.errors import SetupError
from strata.settings.config_file import read_config
from strata.settings.fields import FIELDS, Service, Settings, spelled
from strata.settings.sampling_options import SAMPLING_PREFIX
from strata.settings.sources import Given, Layer, read_variables
from strata.text.sampling import Defaults

log = logging.getLogger(__name__)
_DEFAULT_SOURCE = "default"
_DEFAULTS = {name: Given(field.default, _DEFAULT_SOURCE) for name, field in FIELDS.items()}
_UNSET = Given(None, _DEFAULT_SOURCE)

# The settings that can change while the engine runs. So can the sampling options, and `spec` within a limit.
_LIVE_SETTINGS = (
    "pcie_frac",
    "prefill_cpu_share",
    "prefill_cpu_share_max",
    "model_name",
    "aliases",
    "reasoning_effort",
    "reasoning_budget_tokens",
)


@attrs.frozen(kw_only=True, slots=False, repr=False)  # a repr would show the API key
class Configuration:
    """All sources of settings at one moment. It is immutable: the engine replaces its own after each edit."""

    _flags: Layer
    _variables: Layer
    _file: Layer
    _started: Mapping[str, Given]  # the values at the start, which stay in force unless a setting is live
    path: Path | None  # of the config file
    calibrated: Mapping[str, Any] = attrs.field(factory=dict)
    error: str | None = None  # why the file's latest contents are not in force

    @classmethod
    def load(cls, flags: Layer, path: Path | None = None) -> Self:
        """Adds the environment and the config file to `flags`, and logs what has no effect. Raises SetupError."""
        variables = read_variables(os.environ)
        file = read_config(path) if path else Layer()
        started = _DEFAULTS | file.values | variables.values | flags.values
        loaded = cls(flags=flags, variables=variables, file=file, started=started, path=path)
        for remark in loaded._remarks():
            log.warning("%s", remark)
        return loaded

    def edited(self, file: Layer | SetupError) -> Self:
        """Returns the configuration after an edit of the file. If reading it gave an error, the old values stay."""
        if isinstance(file, SetupError):
            return attrs.evolve(self, error=str(file))
        return attrs.evolve(self, file=file, error=None)

    @property
    def notes(self) -> list[str]:
        """A line for each flag, variable and key that is unknown or has no effect."""
        return list(dict.fromkeys([*self._flags.notes, *self._variables.notes, *self._file.notes]))

    @property
    def pinned(self) -> dict[str, Given]:
        """The values that the user has set, which a calibration leaves alone."""
        return self._file.values | self._variables.values | self._flags.values

    @functools.cached_property
    def pending(self) -> dict[str, Given]:
        """The values that wait for a restart."""
        return {name: given for name, given in self._wanted.items() if self._needs_restart(name, given.value)}

    @functools.cached_property
    def values(self) -> dict[str, Given]:
        """The value in force of every setting, and of each sampling option that the user gives."""
        return self._wanted | {name: self._started[name] for name in self.pending}

    @functools.cached_property
    def settings(self) -> Settings:
        """The engine's settings that are in force."""
        return Settings(**{name: self.values[name].value for name in attrs.fields_dict(Settings)})

    @functools.cached_property
    def service(self) -> Service:
        """The commands' settings that are in force."""
        return Service(**{name: self.values[name].value for name in attrs.fields_dict(Service)})

    @functools.cached_property
    def defaults(self) -> Defaults:
        """What a request gets for the options that it leaves out."""
        service = self.service
        sampling = {
            name.removeprefix(SAMPLING_PREFIX): given.value
            for name, given in self.values.items()
            if name.startswith(SAMPLING_PREFIX)
        }
        return Defaults(
            name=service.model_name,
            sampling=sampling,
            reasoning_effort=None if service.reasoning_effort == "auto" else service.reasoning_effort,
            reasoning_budget=service.reasoning_budget_tokens or None,
        )

    def report(self) -> dict[str, Any]:
        """Returns the part of /props that is about settings. The API key is hidden."""
        return {
            "settings": {name: _redacted(name, given)._asdict() for name, given in self.values.items()},
            "restart_pending": {name: _redacted(name, given)._asdict() for name, given in self.pending.items()},
            "config_error": self.error,
            "unused": self.notes,
        }

    def summary(self) -> str:
        """Returns one line with the values that do not come from a default."""
        return ", ".join(
            describe(name, given) for name, given in self.values.items() if given.source != _DEFAULT_SOURCE
        )

    def changes_from(self, old: "Configuration") -> list[str]:
        """Returns the lines for the log that say what an edit did."""
        lines = []
        if old.error and not self.error:
            lines.append("the config is valid again")
        for name in old.values | self.values:
            given = self.values.get(name, _UNSET)
            if given.value != old.values.get(name, _UNSET).value:
                lines.append(f"now {describe(name, given)}")
        lines += [f"{name} needs no restart any more" for name in old.pending if name not in self.pending]
        old_remarks = old._remarks()
        return lines + [remark for remark in self._remarks() if remark not in old_remarks]

    @functools.cached_property
    def _wanted(self) -> dict[str, Given]:
        """The values that a new start would have."""
        calibrated = {name: Given(value, "calibration") for name, value in self.calibrated.items()}
        return _DEFAULTS | calibrated | self.pinned

    def _needs_restart(self, name: str, value: Any) -> bool:
        if name in _LIVE_SETTINGS or name.startswith(SAMPLING_PREFIX):
            return False
        started_value = self._started[name].value
        if name == "spec":
            # The graphs for the drafts were made at the start, so only fewer can be used. Both 0 and 1 mean none.
            return bool(value > max(started_value, 1))
        return bool(value != started_value)

    def _remarks(self) -> list[str]:
        """Returns a line for each thing that the user wrote and that is not in force."""
        lines = self.notes
        lines += [f"restart pending for {describe(name, given)}" for name, given in self.pending.items()]
        for name, from_file in self._file.values.items():
            winner = self.pinned[name]
            if winner.value != from_file.value:
                lines.append(f"{describe(name, from_file)} has no effect: {winner.source} beats it")
        if self.error:
            lines.append(f"the edit changes nothing: {self.error}")
        return lines


def describe(name: str, given: Given) -> str:
    """Returns a text such as "kv = fp16 (flag --kv)". The API key is hidden."""
    return f"{name} = {spelled(name, _redacted(name, given).value)} ({given.source})"


def _redacted(name: str, given: Given) -> Given:
    if name == "api_key" and given.value is not None:
        return given._replace(value="(hidden)")
    return given
