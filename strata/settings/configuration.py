"""What is in force, where each value came from, and what waits for a restart."""

import functools
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from strata.errors import SetupError
from strata.settings.fields import FIELDS, Service, Settings
from strata.settings.sources import Given, Layer, read_config, read_variables
from strata.text.sampling import Defaults

log = logging.getLogger(__name__)
_TUNABLE = "pcie_frac", "prefill_cpu_share", "prefill_cpu_share_max", "spec"  # by the actors' message Tune
_LIVE = *_TUNABLE, "model_name", "aliases", "reasoning_effort", "reasoning_budget_tokens"
_DEFAULTS = {name: Given(field.default, "default") for name, field in FIELDS.items()}


def _shown(name: str, given: Given) -> Given:
    return given._replace(value="(hidden)") if name == "api_key" and given.value is not None else given


@attrs.frozen(slots=False, repr=False)
class Configuration:
    """A flag beats a variable, that the file, that the calibration, and that the default."""

    _flags: Layer
    _variables: Layer
    _file: Layer
    path: Path | None  # of the file
    _started: Mapping[str, Given]
    calibrated: Mapping[str, Any] = attrs.Factory(dict)
    error: str | None = None  # why the file as it is now is not in force

    @classmethod
    def load(cls, flags: Layer, path: Path | None = None) -> "Configuration":
        """Logs all that has no effect."""
        variables, file = read_variables(os.environ), read_config(path) if path else Layer()
        loaded = cls(flags, variables, file, path, _DEFAULTS | file.values | variables.values | flags.values)
        for remark in loaded._remarks():
            log.warning("%s", remark)
        return loaded

    def edited(self, file: Layer | SetupError) -> "Configuration":
        if isinstance(file, SetupError):
            return attrs.evolve(self, error=str(file))
        return attrs.evolve(self, file=file, error=None)

    @property
    def notes(self) -> list[str]:
        return list(dict.fromkeys([*self._flags.notes, *self._variables.notes, *self._file.notes]))

    @property
    def pinned(self) -> dict[str, Given]:
        """What the user has set."""
        return self._file.values | self._variables.values | self._flags.values

    @functools.cached_property
    def pending(self) -> dict[str, Given]:
        def is_live(name: str, value: Any) -> bool:
            if name == "spec":  # its graphs were made at the start
                return bool(value <= max(self._started[name].value, 1))
            return name in _LIVE or name.startswith("sampling.") or value == self._started[name].value

        return {name: given for name, given in self._wanted.items() if not is_live(name, given.value)}

    @functools.cached_property
    def _wanted(self) -> dict[str, Given]:
        calibrated = {name: Given(value, "calibration") for name, value in self.calibrated.items()}
        return _DEFAULTS | calibrated | self.pinned

    @functools.cached_property
    def values(self) -> dict[str, Given]:
        return self._wanted | {name: self._started[name] for name in self.pending}

    @functools.cached_property
    def settings(self) -> Settings:
        return Settings(**{name: self.values[name].value for name in attrs.fields_dict(Settings)})

    @functools.cached_property
    def service(self) -> Service:
        return Service(**{name: self.values[name].value for name in attrs.fields_dict(Service)})

    @functools.cached_property
    def defaults(self) -> Defaults:
        service = self.service
        sampling = {name.removeprefix("sampling."): given.value for name, given in self.values.items() if "." in name}
        effort = None if service.reasoning_effort == "auto" else service.reasoning_effort
        return Defaults(service.model_name, sampling, effort, service.reasoning_budget_tokens or None)

    def report(self) -> dict[str, Any]:
        """For /props."""
        return {
            "settings": {name: _shown(name, given)._asdict() for name, given in self.values.items()},
            "restart_pending": {name: _shown(name, given)._asdict() for name, given in self.pending.items()},
            "config_error": self.error,
            "unused": self.notes,
        }

    def summary(self) -> str:
        """Of what is not a default."""
        return ", ".join(describe(name, given) for name, given in self.values.items() if given.source != "default")

    def _remarks(self) -> list[str]:
        """On all that the user wrote and that is not in force."""
        lines = [*self.notes, *(f"restart pending for {describe(*item)}" for item in self.pending.items())]
        for name, own in self._file.values.items():
            if (winner := self.pinned[name]).value != own.value:
                lines.append(f"{describe(name, own)} has no effect: {winner.source} beats it")
        return lines + [f"the edit changes nothing: {self.error}"] * bool(self.error)

    def changes_from(self, old: "Configuration") -> list[str]:
        """Lines for the log."""
        lines, unset = ["the config is valid again"] * bool(old.error and not self.error), Given(None, "default")
        for name in old.values | self.values:
            if old.values.get(name, unset).value != (now := self.values.get(name, unset)).value:
                lines.append(f"now {describe(name, now)}")
        lines += [f"{name} needs no restart any more" for name in old.pending if name not in self.pending]
        return lines + [line for line in self._remarks() if line not in old._remarks()]


def spelled(name: str, value: Any) -> str:
    """As a user would write it, on one line."""
    if value is None:
        return "none" if name in attrs.fields_dict(Service) else "auto"
    text = str(int(value) if isinstance(value, bool) else value)
    return text if text.isprintable() else repr(text)


def describe(name: str, given: Given) -> str:
    return f"{name} = {spelled(name, _shown(name, given).value)} ({given.source})"
