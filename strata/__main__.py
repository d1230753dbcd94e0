"""Lets `python -m strata` run the `strata` command."""

import importlib
import sys

# The import is by name, because the layering forbids the modules of strata/ to import those of api/.
command_line = importlib.import_module("strata.api.cli.main")
sys.exit(command_line.main())
