"""The parts of a command line that `strata bench` and the comparison of versions share."""

import argparse
import re
import time
from pathlib import Path

from strata.errors import StrataError
from strata.machine.folders import cache_folder


def positive_count(text: str) -> int:
    """Reads the value of an option that counts something."""
    if not re.fullmatch("[0-9]{1,7}", text) or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is no whole number from 1 to 9999999")
    return int(text)


def make_output_folder(chosen: Path | None, benchmark: str) -> Path:
    """Makes the folder that --out names, or else a folder in the cache that is named after the time."""
    folder = chosen or cache_folder() / benchmark / time.strftime("%Y-%m-%d-%H%M%S")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StrataError(f"{folder} cannot be made: {error.strerror}. Pick another --out.") from None
    return folder
