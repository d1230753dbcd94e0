"""The published GGUF files of DeepSeek-V4.1-Flash that Strata can read, each with its weight formats.

The experts' formats add up to their published bytes. For ISTA's IQ2_XS and for Unsloth's files from UD-IQ1_M up, the
bytes of each format are published too. Unsloth's dense matrices mix Q5_K, Q6_K and Q8_0, and are taken to be of one.
"""

import attrs

from strata.files.engram import ARCHITECTURE
from strata.files.shards import ModelFiles
from strata.planning import deepseek_flash
from strata.planning.deepseek_flash import IQ2_XXS, Quant
from strata.planning.headers import header_without_file, mix
from strata.planning.published import Published

_ISTA_TABLE_BYTES = 110_595_290_816
_NGRAM_HEAD_SIZES = [16_000_000] * deepseek_flash.NGRAM_HEADS  # rounded, since a plan depends only on the table's shape


@attrs.frozen(kw_only=True)
class DeepSeekFile(Published):
    """A published file of DeepSeek-V4.1-Flash."""

    model = "DeepSeek-V4.1-Flash"
    context = deepseek_flash.CONTEXT

    quant: Quant

    def header(self) -> ModelFiles:
        keys = deepseek_flash.metadata(deepseek_flash.LAYERS, self.quant.experts, _NGRAM_HEAD_SIZES)
        entries = deepseek_flash.tensors(self.quant)
        return header_without_file(self.name, ARCHITECTURE, deepseek_flash.VOCABULARY, keys, entries)


def _ista(name: str, quant: Quant, *, bytes_without_table: int, remark: str = "") -> DeepSeekFile:
    size_bytes = bytes_without_table + _ISTA_TABLE_BYTES
    return DeepSeekFile(name=f"deepseek-{name}", quant=quant, size_bytes=size_bytes, remark=remark)


def _unsloth(name: str, *, size_bytes: int, dense: str, table: str, up: list[str], down: list[str]) -> DeepSeekFile:
    quant = Quant(up=up, down=down, dense=dense, router="F32", table=table)
    return DeepSeekFile(name=f"deepseek-{name}", quant=quant, size_bytes=size_bytes)


DEEPSEEK_FILES = (
    _ista(
        "IQ2_XS",
        Quant(up=mix(IQ2_XXS=30, IQ2_XS=10), down=mix(IQ2_XXS=16, IQ2_S=16, IQ2_XS=7, IQ3_XXS=1)),
        bytes_without_table=155_225_898_368,
    ),
    _ista("IQ2_XXS", IQ2_XXS, bytes_without_table=138_238_967_104),
    _ista(
        "IQ1_M",
        Quant(up=mix(IQ1_S=33, IQ1_M=7), down=mix(IQ1_M=25, IQ2_XXS=15)),
        bytes_without_table=120_721_194_336,
    ),
    _ista(
        "Coder",
        attrs.evolve(IQ2_XXS, experts=deepseek_flash.EXPERTS // 2),
        bytes_without_table=72_120_000_000,
        remark="half the experts, for code",
    ),
    _unsloth(
        "UD-Q2_K_XL",
        size_bytes=334_793_544_836,
        dense="Q8_0",
        table="Q5_K",
        up=mix(IQ2_XXS=14, IQ3_XXS=14, IQ2_S=10, IQ2_XS=2),
        down=mix(IQ3_XXS=22, IQ3_S=10, MXFP4=7, IQ2_XXS=1),
    ),
    _unsloth(
        "UD-IQ2_XXS",
        size_bytes=300_475_464_795,
        dense="Q8_0",
        table="Q5_K",
        up=mix(IQ2_XXS=16, IQ2_S=11, IQ1_S=10, IQ2_XS=3),
        down=mix(IQ2_S=23, IQ3_XXS=15, IQ2_XXS=1, Q2_K=1),
    ),
    _unsloth(
        "UD-IQ1_M",
        size_bytes=250_404_346_724,
        dense="Q6_K",
        table="IQ4_NL",
        up=mix(IQ1_S=22, IQ2_XXS=18),
        down=mix(IQ2_XXS=15, IQ2_XS=14, IQ2_S=10, IQ1_S=1),
    ),
    _unsloth(
        "UD-IQ1_S",
        size_bytes=232_979_608_420,
        dense="Q6_K",
        table="IQ4_NL",
        up=["IQ1_S"],
        down=mix(IQ2_XXS=27, IQ1_S=11, IQ2_XS=2),
    ),
)
