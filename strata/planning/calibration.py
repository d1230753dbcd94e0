"""What `strata calibrate` tries, which gains count as real, and where they are kept."""

import hashlib
import json
import logging
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import numpy as np

from strata.errors import SetupError
from strata.experts.profile import learned_path
from strata.kernels.system.whole_file import write_whole
from strata.machine import ram as machine
from strata.machine.folders import cache_folder
from strata.planning.blueprint import Blueprint
from strata.settings.configuration import Configuration
from strata.settings.fields import FIELDS, Settings, check

log = logging.getLogger(__name__)
_VERSION = 1
FALSE_ALARMS = 0.05  # the share of calibrations in which pure noise may pass for a gain, over all arms together
LEAST_GAIN = 0.02
DEFAULT_ROUNDS, MOST_ROUNDS = 16, 200


class Work(NamedTuple):
    """A request to time: its reply, or with a reply of one token its prompt."""

    prompt_tokens: int
    reply_tokens: int


class Arm(NamedTuple):
    """The running settings, with one changed."""

    name: str
    value: Any
    work: Work


_DECODING = Work(32, 128)
_TRIED: dict[str, tuple[Work, tuple[Any, ...]]] = {
    "pcie_frac": (_DECODING, (None, 0.2, 0.5, 0.8)),
    "spec": (_DECODING, (4, 3, 2)),
    "prefill_cpu_share": (Work(1024, 1), (None, 0.0, 0.25, 0.5)),
    "prefill_cpu_share_max": (Work(4096, 1), (8192, 2048)),
}


class Verdict(NamedTuple):
    gain: float  # of the speed, as a share
    p: float  # the chance that noise alone gives some arm as clear a gain
    wins: bool


def _why_not(name: str, blueprint: Blueprint, configuration: Configuration) -> str | None:
    work = _TRIED[name][0]
    if given := configuration.pinned.get(name):
        return f"it is set by {given.source}"
    if name in configuration.pending:
        return "it waits for a restart"
    if name != "spec" and not blueprint.device:
        return "no GPU is used"
    if work != _DECODING and not blueprint.prompt:
        return "prompts are read through windows"
    return "the context is too short" if sum(work) > blueprint.program.limits.context else None


def plan(blueprint: Blueprint, configuration: Configuration) -> tuple[list[Arm], dict[str, str]]:
    """The arms, and why each other setting is left alone."""
    skipped = {name: why for name in _TRIED if (why := _why_not(name, blueprint, configuration))}
    arms = [
        Arm(name, value, work)
        for name, (work, values) in _TRIED.items()
        for value in values
        if name not in skipped and value != configuration.values[name].value
    ]
    return arms, skipped


def t_tail(t: float, freedom: int) -> float:
    """The chance that Student's t exceeds `t`. With t = sqrt(freedom) tan(a), its density is cos(a)^(freedom - 1)."""
    angles = np.linspace(math.atan(t / math.sqrt(freedom)), math.pi / 2, 4000)
    whole = math.sqrt(math.pi) * math.exp(math.lgamma(freedom / 2) - math.lgamma((freedom + 1) / 2))
    return float(np.trapezoid(np.cos(angles) ** (freedom - 1), angles)) / whole


def judge(arms: Sequence[Arm], ratios: Sequence[Sequence[float]]) -> list[Verdict]:
    """`ratios` has, for each arm, its speed over the running settings' in each of two or more rounds.

    A one-sided paired t-test on their logarithms, with Bonferroni's correction. Each setting has one winner at most.
    """
    verdicts, best = [], dict[str, float]()
    for arm, logs in zip(arms, map(np.log, ratios), strict=True):
        error = max(logs.std(ddof=1) / math.sqrt(len(logs)), 1e-12)
        gain, p = math.expm1(logs.mean()), min(len(arms) * t_tail(logs.mean() / error, len(logs) - 1), 1.0)
        verdicts.append(Verdict(gain, p, p < FALSE_ALARMS and gain >= LEAST_GAIN))
        best[arm.name] = max(best.get(arm.name, 0), gain * verdicts[-1].wins)
    return [one._replace(wins=one.wins and one.gain == best[arm.name]) for arm, one in zip(arms, verdicts, strict=True)]


def stored_path(blueprint: Blueprint, settings: Settings) -> Path:
    """For this model, on this card and CPU, within the user's caps."""
    cpu = re.findall(r"model name\s*: (.*)", machine.read(Path("/proc/cpuinfo")))[:1]
    card = blueprint.device.card.name if blueprint.device else None
    caps = [float(cap or 0) for cap in (settings.vram, settings.ram, settings.expert_cache)]
    key = hashlib.sha256(repr((card, cpu, len(blueprint.pool.cpus), caps)).encode()).hexdigest()[:12]
    return cache_folder() / "calibrations" / f"{learned_path(blueprint.files).stem}-{key}.json"


def store(path: Path, values: Mapping[str, Any]) -> None:
    """Raises OSError, and then leaves the old file."""
    write_whole(path, json.dumps({"version": _VERSION, "settings": values}, indent=2).encode())


def _stored(path: Path) -> dict[str, Any]:
    try:
        match json.loads(path.read_bytes()):
            case {"version": version, "settings": dict(values)} if version == _VERSION and values.keys() <= {*_TRIED}:
                for name, value in values.items():
                    check(FIELDS[name], value, name)
                return values
        raise SetupError(f"it is no calibration of version {_VERSION}")
    except (FileNotFoundError, NotADirectoryError):
        pass
    except (OSError, ValueError, SetupError) as error:
        log.warning("%s is left out: %s. Run strata calibrate again.", path, str(error).rstrip("."))
    return {}


def calibrated(blueprint: Blueprint, configuration: Configuration) -> tuple[Blueprint, Configuration]:
    """Both with the stored calibration, which is found only once the card and the model are known."""
    configuration = attrs.evolve(configuration, calibrated=_stored(stored_path(blueprint, configuration.settings)))
    tuned = attrs.evolve(blueprint.settings, **{name: configuration.values[name].value for name in _TRIED})
    return attrs.evolve(blueprint, settings=tuned), configuration
