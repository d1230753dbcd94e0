"""The sampling options that a server can set for all requests: their flags, and the reading of their values.

In a Layer, the name of such an option starts with SAMPLING_PREFIX. text/sampling.py declares the options themselves.
"""

import contextlib
from typing import Any

from strata.errors import RequestError, SetupError

SAMPLING_PREFIX = "sampling."

# The options that have a flag, each with its help.
HELP = {
    "max_tokens": "the most tokens in each reply",
    "temperature": "0 is greedy",
    "top_k": "keep so many of the likeliest tokens; 0 is all",
    "top_p": "keep the likeliest tokens up to this sum of probabilities",
    "min_p": "keep the tokens with at least this share of the likeliest one's probability",
    "presence_penalty": "for each token that the reply has",
    "frequency_penalty": "for each time that the reply has a token",
    "repeat_penalty": "for each token among the last ones; 1 is none",
    "repeat_last_n": "how many tokens --repeat-penalty looks at; -1 is all",
    "seed": "makes the replies repeatable",
}
_NO_TOKEN_LIMIT = -1  # as llama-server writes it


def checked_value(option: str, value: object, label: str) -> Any:
    """Returns what a flag's text or a config's value gives the option. Raises SetupError, which calls it `label`."""
    from strata.text.sampling import Sampling  # here, because it needs numpy, which --help would wait for

    if option != "stop":
        value = _as_number(value)
    if option == "max_tokens" and value == _NO_TOKEN_LIMIT:
        return None
    try:
        Sampling().with_options({option: value})
    except RequestError as error:
        raise SetupError(label + str(error).removeprefix(option)) from None
    return value


def _as_number(value: object) -> object:
    """Reads "0.6" as 0.6 and 20.0 as 20, as for every other setting. Any other value is returned as it is."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            value = int(value) if value.removeprefix("-").isdecimal() else float(value)
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value
