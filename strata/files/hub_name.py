"""The names that users give to models on Hugging Face, and the folder in the cache that each name stands for."""

import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

from strata.errors import SetupError
from strata.machine.folders import cache_folder

ISTA = "ISTA-DASLab/Qwen3.8-Flash-Next-GSQ-RCO-GGUF"
ISTA_CODER = "ISTA-DASLab/Qwen3.8-Flash-Next-GSQ-RCO-Coder-GGUF"
UNSLOTH = "unsloth/Qwen3.8-Flash-Next-GGUF"
ISTA_DEEPSEEK = "ISTA-DASLab/DeepSeek-V4.1-Flash-1017-GSQ-RCO-GGUF"
ISTA_DEEPSEEK_CODER = "ISTA-DASLab/DeepSeek-V4.1-Flash-1017-GSQ-RCO-Coder-GGUF"
UNSLOTH_DEEPSEEK = "unsloth/DeepSeek-V4.1-Flash-1017-GGUF"

NO_QUANT_FOLDER = "default"
DRAFT_FOLDER = "MTP"  # the subfolder of a model that holds its draft layer, as in Unsloth's repos
SOURCES = "sources"  # the subfolder of a model that holds its checkpoint until that is converted

_WORD = r"\w[\w.-]*"  # It cannot be "..", and so is safe as a folder's name.
_HUB_NAME = re.compile(rf"(?P<repo>{_WORD}/{_WORD})(?::(?P<quant>{_WORD}))?")
_HUB_ADDRESS = re.compile(r"(https?://)?(www\.)?(huggingface|hf)\.co(?P<rest>/\S*)", re.IGNORECASE)
_PAGE_IN_REPO = re.compile(r"(?P<repo>[^/]+/[^/]+)/(tree|blob|resolve)/(?P<revision>[^/]+)(/(?P<path>.*))?")
_FILE_ENDING = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE)
_OLLAMAS_DEFAULT_TAG = "LATEST"


class HubName(NamedTuple):
    """A model on Hugging Face, which is written `owner/repo` or `owner/repo:QUANT`."""

    repo: str
    quant: str  # in capitals, and empty if none was named

    def __str__(self) -> str:
        return f"{self.repo}:{self.quant}" if self.quant else self.repo

    @property
    def folder(self) -> Path:
        """The place in the cache that a download under this name goes to."""
        return models_folder() / self.repo / (self.quant or NO_QUANT_FOLDER)

    @property
    def draft_quant(self) -> str:
        """The quant that this name asks for when it is given to --mtp."""
        return re.sub(rf"^{DRAFT_FOLDER}($|-)", "", self.quant)

    def of_draft_layer(self) -> "HubName":
        """Returns the name under which a draft layer is stored when this name is given to --mtp."""
        return HubName(self.repo, f"{DRAFT_FOLDER}-{self.draft_quant}" if self.draft_quant else DRAFT_FOLDER)

    def ends(self, stem: str) -> bool:
        """Tells whether a file's name, without its shard's number and its suffix, ends in this quant."""
        return re.search(rf"(^|[-./]){re.escape(self.quant)}$", stem, re.IGNORECASE) is not None


def _listed(prefix: str, repo: str, *quants: str) -> dict[str, HubName]:
    return {prefix + quant: HubName(repo, quant) for quant in quants}


# What each name that `strata models` lists stands for. The names are in capitals here.
LISTED = {
    **_listed("", ISTA, "IQ3_S", "IQ3_XXS", "IQ2_XS", "Q2_0"),
    **_listed("", ISTA_CODER, "IQ1_M"),
    **_listed("", UNSLOTH, "Q8_0", "UD-Q6_K_XL", "UD-Q5_K_XL", "UD-Q4_K_XL", "UD-IQ4_XS", "UD-Q3_K_XL"),
    **_listed("", UNSLOTH, "UD-IQ3_XXS", "UD-Q2_K_XL", "UD-IQ2_XS", "UD-Q2_0", "UD-IQ1_M"),
    **_listed("DEEPSEEK-", ISTA_DEEPSEEK, "IQ2_XS", "IQ2_XXS", "IQ1_M"),
    "DEEPSEEK-CODER": HubName(ISTA_DEEPSEEK_CODER, "IQ2_XXS"),
    **_listed("DEEPSEEK-", UNSLOTH_DEEPSEEK, "UD-Q2_K_XL", "UD-IQ2_XXS", "UD-IQ1_M", "UD-IQ1_S"),
}


def models_folder() -> Path:
    """Returns the folder of all downloaded models. It may not exist yet."""
    return cache_folder() / "models"


def parse_hub_name(model: str) -> HubName | None:
    """Returns None if `model` cannot be the name of a model on Hugging Face. docs/models.md lists the spellings.

    Raises SetupError for the address of a revision that Strata would not fetch.
    """
    model = model.strip()
    if model.upper() in LISTED:
        return LISTED[model.upper()]
    if address := _HUB_ADDRESS.fullmatch(model):
        model = _name_in_address(address["rest"])

    named = _HUB_NAME.fullmatch(model)
    if not named or (not named["quant"] and _FILE_ENDING.search(model)):  # The latter is a relative path.
        return None
    quant = _FILE_ENDING.sub("", named["quant"] or "").upper()
    return HubName(repo=named["repo"], quant="" if quant == _OLLAMAS_DEFAULT_TAG else quant)


def _name_in_address(rest: str) -> str:
    """Turns what follows the host in an address into `repo[:quant]`. A file or a folder takes the quant's place."""
    parts = urlsplit("/" + rest.lstrip("/"))
    repo = unquote(parts.path).strip("/")
    path = parse_qs(parts.query).get("show_file_info", [""])[0]  # A repo's page shows a quant in this way.
    if page := _PAGE_IN_REPO.fullmatch(repo):
        if page["revision"] != "main":
            raise SetupError(
                f"The address names the revision {page['revision'][:40]!r}, and Strata fetches only the branch main. "
                "Use an address on that branch, or download the file yourself and name its path."
            )
        repo = page["repo"]
        path = path or page["path"] or ""
    return f"{repo}:{path.rpartition('/')[2]}" if path else repo
