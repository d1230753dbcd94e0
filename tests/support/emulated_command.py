"""The `strata` command with the emulator as its GPU, and with the scripted replies of support/scripted.py."""

import functools
import sys

from strata.api.cli import main as cli
from strata.api.embedded.start import Hooks
from support.emulator import EmulatedDevice
from support.scripted import follow_script

PROGRAM = [sys.executable, "-m", "support.emulated_command"]


def main(folder, *arguments):
    return cli.main(arguments, Hooks(open_gpu=EmulatedDevice, constrain=functools.partial(follow_script, folder)))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
