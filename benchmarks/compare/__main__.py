"""The entry point of `python -m strata.benchmarks.compare`."""

import sys

from strata.benchmarks.compare.main import main

sys.exit(main(sys.argv[1:]))
