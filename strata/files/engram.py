"""What is particular to the published files of DeepSeek-V4.1, whose Engram table is a file of 110 GB or more.

ISTA's quants share one table. It is the last shard of each, but is published only once, under a name of its own. So it
is recognised by its header: it says which shard it is, and has the table as its only tensor.
"""

from pathlib import PurePath

from strata.errors import SetupError
from strata.files.hub_name import ISTA_DEEPSEEK

ARCHITECTURE = "deepseek41"
TABLE_TENSOR = "per_layer_token_embd.weight"
OLD_LAYOUT_KEY = "deepseek41.engram.file"  # ISTA's first files named their table by this key.
PUBLISHED_TABLE = "DeepSeek-V4.1-Flash-Engram-IQ4_NL.gguf"


def old_layout_error(path: PurePath | str) -> SetupError:
    """Returns the error for a file with OLD_LAYOUT_KEY, whose tensors, keys and chat template all differ."""
    return SetupError(
        f"{path} has the layout that ISTA published before 27 October 2026, which Strata does not read. "
        "To upgrade a download without fetching it again, run `hf download "
        f"{ISTA_DEEPSEEK} convert_ds41_upstream.py --local-dir .` and `python convert_ds41_upstream.py .` "
        "in its folder, and then name a new shard. Or take the current files from that repo."
    )
