"""Runs the `strata` command with the emulator for its GPU: `python -m support.emulator serve ...`."""

import sys

from strata.api.cli.main import main
from strata.api.embedded.start import Hooks
from support.emulator import EmulatedDevice

sys.exit(main(hooks=Hooks(open_gpu=EmulatedDevice)))
