"""The policy of `strata calibrate`: which settings it tries, which gains count as real, and where they are kept.

An arm is the server's running settings with one value changed. The server times every arm against its own settings
in each of several rounds (api/http/calibrator.py), and the functions here decide what follows from those timings.
"""

import hashlib
import json
import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import numpy as np

from strata.errors import SetupError
from strata.experts.profile import learned_path
from strata.kernels.system import cpu_name
from strata.kernels.system.whole_file import write_whole
from strata.machine.folders import cache_folder
from strata.planning.blueprint import Blueprint
from strata.settings.configuration import Configuration
from strata.settings.fields import FIELDS, Settings
from strata.settings.rules import check

log = logging.getLogger(__name__)

MOST_ROUNDS = 200
FALSE_ALARMS = 0.05  # the share of calibrations in which pure noise may pass for a gain, over all arms together
LEAST_GAIN = 0.02  # a smaller gain is not worth leaving the default for

_FILE_VERSION = 1
_KEY_DIGITS = 12
_INTEGRATION_POINTS = 4000
_LEAST_STANDARD_ERROR = 1e-12  # keeps identical timings from dividing by zero


class Work(NamedTuple):
    """A request to time. Its decoding is timed, or its prefill if the reply is a single token."""

    prompt_tokens: int
    reply_tokens: int


class Arm(NamedTuple):
    """The running settings with the setting `name` changed to `value`, and the request that shows the effect."""

    name: str
    value: Any
    work: Work


class Verdict(NamedTuple):
    """What the timings say about one arm."""

    gain: float  # in speed, so 0.1 is 10% faster
    p: float  # the chance that noise alone gives some arm as clear a gain
    wins: bool  # its value is to be kept


class Trial(NamedTuple):
    """How one setting is calibrated. The value None leaves the choice to the engine."""

    work: Work
    values: tuple[Any, ...]


_DECODING = Work(prompt_tokens=32, reply_tokens=128)
_TRIED = {
    "pcie_frac": Trial(_DECODING, values=(None, 0.2, 0.5, 0.8)),
    "spec": Trial(_DECODING, values=(8, 4, 3, 2)),
    "prefill_cpu_share": Trial(Work(prompt_tokens=1024, reply_tokens=1), values=(None, 0.0, 0.25, 0.5)),
    "prefill_cpu_share_max": Trial(Work(prompt_tokens=4096, reply_tokens=1), values=(8192, 2048)),
}


def plan(blueprint: Blueprint, configuration: Configuration) -> tuple[list[Arm], dict[str, str]]:
    """Returns the arms to time, and for each setting that is left alone the reason."""
    arms: list[Arm] = []
    skipped = {}
    for name, trial in _TRIED.items():
        if reason := _reason_to_skip(name, trial.work, blueprint, configuration):
            skipped[name] = reason
            continue
        running_value = configuration.values[name].value
        arms += [Arm(name, value, trial.work) for value in trial.values if value != running_value]
    return arms, skipped


def _reason_to_skip(name: str, work: Work, blueprint: Blueprint, configuration: Configuration) -> str | None:
    if given := configuration.pinned.get(name):
        return f"it is set by {given.source}"
    if name in configuration.pending:
        return "it waits for a restart"
    if name != "spec" and not blueprint.has_gpu:
        return "no GPU is used"
    if work != _DECODING and not blueprint.has_passes:
        return "prompts are read through windows"
    if work.prompt_tokens + work.reply_tokens > blueprint.program.limits.context:
        return "the context is too short"
    return None


def judge(arms: Sequence[Arm], ratios: Sequence[Sequence[float]]) -> list[Verdict]:
    """Returns a verdict for each arm. Of the arms that change the same setting, only the best can win.

    `ratios` has, for each arm, its speed over that of the running settings in each of two or more rounds.
    """
    verdicts = [_test_gain(arm_ratios, len(arms)) for arm_ratios in ratios]
    best_gains: dict[str, float] = {}
    for arm, verdict in zip(arms, verdicts, strict=True):
        if verdict.wins:
            best_gains[arm.name] = max(verdict.gain, best_gains.get(arm.name, 0))
    return [
        verdict._replace(wins=verdict.wins and verdict.gain == best_gains[arm.name])
        for arm, verdict in zip(arms, verdicts, strict=True)
    ]


def _test_gain(ratios: Sequence[float], arm_count: int) -> Verdict:
    """Makes a one-sided paired t-test on the ratios' logarithms, with Bonferroni's correction for the arms."""
    logs = np.log(ratios)
    standard_error = max(logs.std(ddof=1) / math.sqrt(len(logs)), _LEAST_STANDARD_ERROR)
    p = min(arm_count * t_tail(logs.mean() / standard_error, freedom=len(logs) - 1), 1.0)
    gain = math.expm1(logs.mean())
    return Verdict(gain=gain, p=p, wins=p < FALSE_ALARMS and gain >= LEAST_GAIN)


def t_tail(t: float, freedom: int) -> float:
    """Returns the chance that Student's t, with that many degrees of freedom, exceeds `t`.

    Substituting t = sqrt(freedom) tan(a) makes the range finite and the density proportional to cos(a)^(freedom - 1).
    """
    angles = np.linspace(math.atan(t / math.sqrt(freedom)), math.pi / 2, _INTEGRATION_POINTS)
    tail_area = float(np.trapezoid(np.cos(angles) ** (freedom - 1), angles))
    whole_area = math.sqrt(math.pi) * math.exp(math.lgamma(freedom / 2) - math.lgamma((freedom + 1) / 2))
    return tail_area / whole_area


def stored_path(blueprint: Blueprint, settings: Settings) -> Path:
    """Returns the file for the calibration of this model on these cards and CPU, within the user's caps on memory."""
    card = " + ".join(stage.card.name for stage in blueprint.stages) or None
    cpu = cpu_name()
    caps = [float(cap or 0) for cap in (*(settings.vram_caps_gib or [0]), settings.ram, settings.expert_cache)]
    # The names of stored files contain the hash of this text, so its form must not change.
    conditions = repr((card, [] if cpu is None else [cpu], len(blueprint.pool.cpus), caps))
    key = hashlib.sha256(conditions.encode()).hexdigest()[:_KEY_DIGITS]
    return cache_folder() / "calibrations" / f"{learned_path(blueprint.files).stem}-{key}.json"


def store(path: Path, values: Mapping[str, Any]) -> None:
    """Saves the values of the calibrated settings. Raises OSError, and then leaves the old file."""
    write_whole(path, json.dumps({"version": _FILE_VERSION, "settings": values}, indent=2).encode())


def calibrated(blueprint: Blueprint, configuration: Configuration) -> tuple[Blueprint, Configuration]:
    """Applies the stored calibration to both. It comes this late because it is found by the card and the model."""
    stored = _load(stored_path(blueprint, configuration.settings))
    configuration = attrs.evolve(configuration, calibrated=stored)
    tuned = attrs.evolve(blueprint.settings, **{name: configuration.values[name].value for name in _TRIED})
    return attrs.evolve(blueprint, settings=tuned), configuration


def _load(path: Path) -> dict[str, Any]:
    """Returns the stored values. A damaged file gives none and a warning, since the defaults work too."""
    try:
        return _checked_values(json.loads(path.read_bytes()))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, SetupError) as error:
        log.warning("%s is left out: %s. Run strata calibrate again.", path, str(error).rstrip("."))
        return {}


def _checked_values(stored: object) -> dict[str, Any]:
    match stored:
        case {"version": version, "settings": dict(values)} if version == _FILE_VERSION and values.keys() <= {*_TRIED}:
            for name, value in values.items():
                check(FIELDS[name], value, name)
            return values
    raise SetupError(f"it is no calibration of version {_FILE_VERSION}")
