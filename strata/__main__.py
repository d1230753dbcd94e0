import importlib
import sys

sys.exit(importlib.import_module("strata.api.cli.main").main())
