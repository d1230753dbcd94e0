"""What `strata models` knows of a published GGUF file, and the files of Qwen3.8-Flash-Next with their formats.

The counts of the experts' formats are from published dumps of the headers, and so are those of the dense matrices in
ISTA's IQ3_XXS. In ISTA's other files the dense formats are fitted to the file's size. In Unsloth's they are taken to
be Q8_0.
"""

import abc
from collections.abc import Iterable
from typing import ClassVar

import attrs

from strata.files.gguf_header import Entry
from strata.files.hub_name import LISTED
from strata.files.shards import ModelFiles
from strata.planning import flash_next
from strata.planning.flash_next import Quant
from strata.planning.headers import header_without_file, mix

_ISTA_TABLE_BYTES = 28_800_138_432  # the second shard of each of ISTA's files, which holds the n-gram table
_NGRAM_HEAD_SIZES = [20_000_000] * flash_next.NGRAM_HEADS  # rounded, since a plan depends only on the table's shape


@attrs.frozen(kw_only=True)
class Published(abc.ABC):
    """One file on Hugging Face, which a user may call by its `name`. Each model has a subclass."""

    model: ClassVar[str]
    context: ClassVar[int]

    name: str
    size_bytes: int | None = None  # of all shards together, or None if no size is published
    remark: str = ""

    @property
    def repo(self) -> str:
        return LISTED[self.name.upper()].repo

    @abc.abstractmethod
    def header(self) -> ModelFiles:
        """Returns a header that is complete enough to trace and plan the model. No file stands behind it."""

    def draft_header(self) -> ModelFiles | None:
        """Returns such a header for the draft layer that is fetched with the file, if there is one."""
        return None


@attrs.frozen(kw_only=True)
class FlashNextFile(Published):
    """A published file of Qwen3.8-Flash-Next."""

    model = "Qwen3.8-Flash-Next"
    context = flash_next.CONTEXT

    quant: Quant

    def header(self) -> ModelFiles:
        return header(self.name, self.quant)

    def draft_header(self) -> ModelFiles:
        return draft_header()


def header(name: str, quant: Quant, layers: int = flash_next.LAYERS) -> ModelFiles:
    """Returns the header of a Flash-Next in this quant. No file stands behind it."""
    keys = flash_next.metadata(layers, quant.experts, _NGRAM_HEAD_SIZES)
    return _header(name, keys, flash_next.Tensors(quant).model(layers))


def draft_header() -> ModelFiles:
    """Returns such a header for Unsloth's shared Q8_0 draft layer, which is fetched with each of the files."""
    quant = Quant({"dense": ["Q8_0"], "router": ["F32"], "up": ["Q8_0"]})
    keys = flash_next.metadata(flash_next.LAYERS, quant.experts, _NGRAM_HEAD_SIZES, draft=True)
    return _header("MTP", keys, flash_next.Tensors(quant).draft_layer(flash_next.LAYERS))


def _header(name: str, keys: dict[str, object], entries: Iterable[Entry]) -> ModelFiles:
    return header_without_file(name, flash_next.ARCHITECTURE, flash_next.VOCABULARY, keys, entries)


def _ista_quant(**formats: list[str]) -> Quant:
    """Completes the formats of one of ISTA's files with those that the files have in common."""
    return Quant({"ple_key": ["BF16"], "small": ["BF16"], "router": ["BF16"], "table": ["IQ4_NL"]} | formats)


def _unsloth(name: str, *, up: list[str], down: list[str], table: str = "IQ4_NL") -> FlashNextFile:
    quant = Quant({"dense": ["Q8_0"], "router": ["F32"], "table": [table], "up": up, "down": down})
    return FlashNextFile(name=name, quant=quant)


# In IQ3_XXS the experts' formats are known layer by layer.
_IQ3_XXS_UP_BY_LAYER = [
    "IQ2_XS", "IQ2_XXS", "IQ2_XS", "IQ2_XXS", "IQ2_XS", "IQ2_XS", "IQ2_XXS", "IQ2_XXS",
    "IQ3_S", "IQ2_XS", "IQ2_XS", "IQ2_XXS", "IQ2_S", "IQ2_XXS", "IQ2_XS", "IQ2_S",
    "IQ2_XXS", "IQ2_S", "IQ3_S", "IQ2_XS", "IQ3_S", "IQ2_S", "IQ3_S", "IQ3_S",
    "IQ3_S", "IQ2_XS", "IQ2_S", "IQ2_XXS", "IQ3_S", "IQ2_S", "IQ3_S", "IQ2_XXS",
    "IQ3_S", "IQ3_S", "IQ3_S", "IQ3_XXS", "IQ3_XXS", "IQ3_S", "IQ2_S", "IQ2_XS",
    "IQ2_S", "IQ3_XXS", "IQ2_S", "IQ3_S", "IQ3_XXS", "IQ3_XXS", "IQ2_S", "IQ3_XXS",
]  # fmt: skip
_IQ3_XXS_LAYERS_WITH_IQ4_NL_DOWN = (0, 2, 4, 28, 29, 30, 31, 32, 34, 35, 37, 38, 39, 42, 43, 44, 46, 47)

IQ3_XXS = _ista_quant(
    embedding=["IQ3_S"],
    head=["Q5_K"],
    up=_IQ3_XXS_UP_BY_LAYER,
    down=["IQ4_NL" if layer in _IQ3_XXS_LAYERS_WITH_IQ4_NL_DOWN else "Q2_0" for layer in range(flash_next.LAYERS)],
    qkv=mix(Q6_K=14, IQ4_XS=11, Q4_K=8, Q5_K=3),
    z=mix(IQ4_XS=11, IQ3_S=10, Q4_K=7, Q6_K=5, Q5_K=3),
    ssm_out=mix(Q6_K=19, IQ4_XS=6, Q4_K=4, Q5_K=4, IQ3_S=3),
    q=mix(IQ4_XS=4, Q6_K=4, Q4_K=3, IQ3_S=1),
    kv=mix(Q6_K=15, IQ4_XS=4, Q4_K=3, Q5_K=1, IQ3_S=1),
    o=mix(Q6_K=10, Q5_K=1, Q4_K=1),
    shared=mix(IQ3_S=40, IQ4_XS=31, Q4_K=19, Q6_K=4, Q5_K=2),
    shared_down=mix(IQ4_NL=40, Q2_0=8),
)
_IQ3_S = _ista_quant(
    embedding=["IQ4_XS"],
    head=["Q6_K"],
    up=mix(IQ2_S=20, IQ3_XXS=17, IQ3_S=10, IQ4_XS=1),
    down=mix(IQ4_NL=39, Q2_0=9),
    dense=mix(Q6_K=5, Q4_K=3),
    shared_down=["IQ4_NL"],
)
_IQ2_XS = _ista_quant(
    embedding=["IQ4_XS"],
    head=["IQ4_XS"],
    up=mix(IQ2_S=34, IQ2_XXS=11, IQ1_M=3),
    down=["Q2_0"],
    dense=mix(IQ4_XS=7, IQ3_S=3, Q6_K=1),
    shared_down=mix(IQ4_NL=36, Q8_0=7, Q2_0=5),
)
_Q2_0 = _ista_quant(
    embedding=["Q3_K"],
    head=["Q5_K"],
    ple_key=["Q2_0"],
    up=["Q2_0"],
    down=["Q2_0"],
    dense=mix(Q3_K=5, IQ4_XS=7),
    shared_down=["IQ4_NL"],
)


def _ista(name: str, quant: Quant, *, first_shard_bytes: int, remark: str = "") -> FlashNextFile:
    return FlashNextFile(name=name, quant=quant, size_bytes=first_shard_bytes + _ISTA_TABLE_BYTES, remark=remark)


# ISTA's files, with the largest first. The KL divergences from Q8_0 are those that the C++ Strata publishes.
RANKED = (
    _ista("IQ3_S", _IQ3_S, first_shard_bytes=54_817_524_224, remark="KL 0.144"),
    _ista("IQ3_XXS", IQ3_XXS, first_shard_bytes=47_039_860_096, remark="KL 0.202"),
    _ista("IQ2_XS", _IQ2_XS, first_shard_bytes=39_225_954_592),
    _ista("Q2_0", _Q2_0, first_shard_bytes=37_623_740_192, remark="KL 0.315"),
    _ista(
        "IQ1_M",
        attrs.evolve(_IQ3_S, experts=flash_next.EXPERTS // 2),
        first_shard_bytes=29_608_446_496,
        remark="half the experts, for code",
    ),
)
PUBLISHED = (
    *RANKED,
    _unsloth("Q8_0", up=["Q8_0"], down=["Q8_0"], table="Q8_0"),
    _unsloth("UD-Q6_K_XL", up=mix(Q6_K=47, Q8_0=1), down=["Q8_0"], table="Q8_0"),
    _unsloth("UD-Q5_K_XL", up=mix(Q5_K=47, Q6_K=1), down=["Q8_0"], table="Q8_0"),
    _unsloth("UD-Q4_K_XL", up=mix(Q4_K=47, Q5_K=1), down=mix(Q5_1=43, Q8_0=5)),
    _unsloth("UD-IQ4_XS", up=mix(IQ3_XXS=28, IQ4_XS=17, IQ2_S=3), down=mix(Q5_0=33, IQ4_NL=13, Q2_0=2)),
    _unsloth("UD-Q3_K_XL", up=mix(IQ3_XXS=38, IQ4_XS=6, IQ2_S=4), down=mix(IQ4_NL=26, Q5_0=20, Q2_0=2)),
    _unsloth("UD-IQ3_XXS", up=mix(IQ2_S=26, IQ3_XXS=21, IQ4_XS=1), down=mix(IQ4_NL=45, Q2_0=3)),
    _unsloth("UD-Q2_K_XL", up=mix(IQ2_S=26, IQ3_XXS=17, IQ2_XXS=5), down=mix(IQ4_NL=31, Q2_0=16, Q5_0=1)),
    _unsloth("UD-IQ2_XS", up=mix(IQ2_S=40, IQ2_XXS=8), down=mix(IQ4_NL=24, Q2_0=23, Q5_0=1)),
    _unsloth("UD-Q2_0", up=mix(IQ2_S=30, IQ2_XXS=18), down=mix(Q2_0=39, IQ4_NL=9)),
    _unsloth("UD-IQ1_M", up=mix(IQ2_XXS=23, IQ2_S=18, IQ2_XS=7), down=mix(Q2_0=46, IQ4_NL=2)),
)
