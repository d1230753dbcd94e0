"""Runs the `strata` command with two emulated cards: `python -m support.emulator serve ...`."""

import sys

from strata.api.cli.main import main
from strata.api.embedded.start import Hooks
from support.emulator.machine import Machine

machine = Machine()
sys.exit(main(hooks=Hooks(open_gpu=machine, list_cards=machine.list_cards)))
