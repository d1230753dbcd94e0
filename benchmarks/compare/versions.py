"""An installed version of Strata, and how to run one of its modules."""

import argparse
import os
import re
import shlex
import subprocess
from collections.abc import Mapping, Sequence

import attrs

from strata.benchmarks.bench.server import last_line
from strata.errors import StrataError

_NAME = re.compile(r"\w[\w.-]{0,39}", re.ASCII)  # A name becomes part of the names of the log files.
_ASSIGNMENT = re.compile(r"([A-Za-z_][A-Za-z0-9_]*)=(.*)", re.DOTALL)
_FIXED_VARIABLES = {
    # In a checkout, `python -m` would import the `strata` of the current folder, whichever version was meant.
    "PYTHONSAFEPATH": "1",
    # Figures are read from a child's output while it runs.
    "PYTHONUNBUFFERED": "1",
}


@attrs.frozen
class Version:
    """A Python interpreter that has Strata installed, under the name that heads its column."""

    name: str
    python: Sequence[str]  # The command that starts the interpreter.
    variables: Mapping[str, str]  # They are added to this process's environment.
    launcher: Sequence[str] = ("-m",)  # The interpreter's arguments that come before the name of a module.

    def command(self, module: str, *arguments: str) -> list[str]:
        """Returns the command line that runs one of the version's modules."""
        return [*self.python, *self.launcher, module, *arguments]

    def environment(self) -> dict[str, str]:
        """Returns the environment of the version's processes. The servers are private, so they get no API key."""
        environment = {**os.environ, **self.variables, **_FIXED_VARIABLES}
        environment.pop("STRATA_API_KEY", None)
        return environment

    def locate(self) -> str:
        """Returns the folder that the version imports `strata` from. Raises StrataError if the version cannot run."""
        folder = self._output_of([*self.python, "-c", "import strata; print(strata.__path__[0])"])
        self._output_of(self.command("strata", "--version"))
        return last_line(folder)

    def _output_of(self, command: list[str]) -> str:
        try:
            result = subprocess.run(command, env=self.environment(), capture_output=True, text=True, errors="replace")
        except OSError as error:
            raise StrataError(f"Version {self.name} does not run: {command[0]}: {error.strerror}.") from None
        if result.returncode != 0:
            reason = last_line(result.stderr)
            raise StrataError(f"Version {self.name} does not run: `{shlex.join(command)}` ends with: {reason}")
        return result.stdout


def split_name(text: str) -> tuple[str, str]:
    """Splits an argument of the form NAME=VALUE, where the name is a version's."""
    name, _, value = text.partition("=")
    if not _NAME.fullmatch(name) or not value:
        raise argparse.ArgumentTypeError(f"{text!r} must start with a short name and an equals sign, as in old=...")
    return name, value


def parse_version(text: str) -> Version:
    """Reads `NAME=[VARIABLE=VALUE ...] PYTHON [ARGUMENT ...]`, whose words are quoted as for a shell."""
    name, command = split_name(text)
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"the command of {name} cannot be split into words: {error}") from None
    variables = {}
    while words and (assignment := _ASSIGNMENT.fullmatch(words[0])):
        variables[assignment[1]] = assignment[2]
        del words[0]
    if not words:
        raise argparse.ArgumentTypeError(f"{name} names no Python interpreter")
    return Version(name, python=words, variables=variables)
