"""The published files of Qwen3.8-Flash-Next, and how a start would place each, from their weight types alone.

The counts of the experts' types are from published dumps of the headers. So are those of ISTA's IQ3_XXS dense matrices.
In ISTA's other files those are fitted to the file's size, and in Unsloth's they are taken to be Q8_0.
"""

from pathlib import Path

import attrs
import numpy as np

from strata import architectures
from strata.errors import SetupError
from strata.files.gguf_header import Tensor
from strata.files.shards import ModelFiles
from strata.kernels.abi import C
from strata.kernels.launch.base import Card
from strata.kernels.steps import Kind
from strata.planning import flash_next
from strata.planning import memory as memory_plan
from strata.planning.blueprint import CAPACITIES, _plan_gpu
from strata.planning.flash_next import Quant, mix
from strata.program.program import Limits
from strata.settings.fields import DEFAULT_CONTEXT, Settings


def _ista(embedding: str, head: str, ple_key: str = "BF16", **types: list[str]) -> Quant:
    fixed = {"embedding": embedding, "head": head, "ple_key": ple_key, "small": "BF16", "router": "BF16"}
    return Quant({role: [kind] for role, kind in fixed.items()} | {"table": ["IQ4_NL"]} | types)


def _unsloth(up: list[str], down: list[str], table: str = "IQ4_NL") -> Quant:
    return Quant({"dense": ["Q8_0"], "router": ["F32"], "table": [table], "up": up, "down": down})


_UP_TYPES = {"a": "IQ2_XXS", "b": "IQ2_XS", "c": "IQ2_S", "d": "IQ3_XXS", "e": "IQ3_S"}
_IQ4_NL_DOWN = (0, 2, 4, 28, 29, 30, 31, 32, 34, 35, 37, 38, 39, 42, 43, 44, 46, 47)
IQ3_XXS = _ista(
    "IQ3_S",
    "Q5_K",
    up=[_UP_TYPES[letter] for letter in "bababbaaebbacabcacebeceeebcaeceaeeeddecbcdceddcd"],
    down=["IQ4_NL" if layer in _IQ4_NL_DOWN else "Q2_0" for layer in range(flash_next.LAYERS)],
    qkv=mix(Q6_K=14, IQ4_XS=11, Q4_K=8, Q5_K=3),
    z=mix(IQ4_XS=11, IQ3_S=10, Q4_K=7, Q6_K=5, Q5_K=3),
    ssm_out=mix(Q6_K=19, IQ4_XS=6, Q4_K=4, Q5_K=4, IQ3_S=3),
    q=mix(IQ4_XS=4, Q6_K=4, Q4_K=3, IQ3_S=1),
    kv=mix(Q6_K=15, IQ4_XS=4, Q4_K=3, Q5_K=1, IQ3_S=1),
    o=mix(Q6_K=10, Q5_K=1, Q4_K=1),
    shared=mix(IQ3_S=40, IQ4_XS=31, Q4_K=19, Q6_K=4, Q5_K=2),
    shared_down=mix(IQ4_NL=40, Q2_0=8),
)
_Q2_0 = _ista(
    "Q3_K", "Q5_K", "Q2_0", up=["Q2_0"], down=["Q2_0"], dense=mix(Q3_K=5, IQ4_XS=7), shared_down=["IQ4_NL"]
)  # fmt: skip
_IQ2_XS = _ista(
    "IQ4_XS", "IQ4_XS", up=mix(IQ2_S=34, IQ2_XXS=11, IQ1_M=3), down=["Q2_0"],
    dense=mix(IQ4_XS=7, IQ3_S=3, Q6_K=1), shared_down=mix(IQ4_NL=36, Q8_0=7, Q2_0=5),
)  # fmt: skip
_IQ3_S = _ista(
    "IQ4_XS", "Q6_K", up=mix(IQ2_S=20, IQ3_XXS=17, IQ3_S=10, IQ4_XS=1), down=mix(IQ4_NL=39, Q2_0=9),
    dense=mix(Q6_K=5, Q4_K=3), shared_down=["IQ4_NL"],
)  # fmt: skip


@attrs.frozen
class Published:
    repo: str
    name: str
    quant: Quant
    size_bytes: int | None = None  # of all shards, where that is known
    remark: str = ""


_ISTA, _UNSLOTH = "ISTA-DASLab/Qwen3.8-Flash-Next-GSQ-RCO-GGUF", "unsloth/Qwen3.8-Flash-Next-GGUF"
_TABLE_BYTES = 28_800_138_432  # of ISTA's second shard
# The KL divergences are those that the C++ Strata publishes, against Q8_0.
_RANKED = (
    Published(_ISTA, "IQ3_S", _IQ3_S, 54_817_524_224 + _TABLE_BYTES, "KL 0.144"),
    Published(_ISTA, "IQ3_XXS", IQ3_XXS, 47_039_860_096 + _TABLE_BYTES, "KL 0.202"),
    Published(_ISTA, "IQ2_XS", _IQ2_XS, 39_225_954_592 + _TABLE_BYTES),
    Published(_ISTA, "Q2_0", _Q2_0, 37_623_740_192 + _TABLE_BYTES, "KL 0.315"),
    Published(
        _ISTA.replace("-GGUF", "-Coder-GGUF"), "IQ1_M", Quant(_IQ3_S.types, 256), 29_608_446_496 + _TABLE_BYTES,
        "half the experts, for code",
    ),
)  # fmt: skip
PUBLISHED = (
    *_RANKED,
    Published(_UNSLOTH, "Q8_0", _unsloth(["Q8_0"], ["Q8_0"], "Q8_0")),
    Published(_UNSLOTH, "UD-Q6_K_XL", _unsloth(mix(Q6_K=47, Q8_0=1), ["Q8_0"], "Q8_0")),
    Published(_UNSLOTH, "UD-Q5_K_XL", _unsloth(mix(Q5_K=47, Q6_K=1), ["Q8_0"], "Q8_0")),
    Published(_UNSLOTH, "UD-Q4_K_XL", _unsloth(mix(Q4_K=47, Q5_K=1), mix(Q5_1=43, Q8_0=5))),
    Published(_UNSLOTH, "UD-IQ4_XS", _unsloth(mix(IQ3_XXS=28, IQ4_XS=17, IQ2_S=3), mix(Q5_0=33, IQ4_NL=13, Q2_0=2))),
    Published(_UNSLOTH, "UD-Q3_K_XL", _unsloth(mix(IQ3_XXS=38, IQ4_XS=6, IQ2_S=4), mix(IQ4_NL=26, Q5_0=20, Q2_0=2))),
    Published(_UNSLOTH, "UD-IQ3_XXS", _unsloth(mix(IQ2_S=26, IQ3_XXS=21, IQ4_XS=1), mix(IQ4_NL=45, Q2_0=3))),
    Published(_UNSLOTH, "UD-Q2_K_XL", _unsloth(mix(IQ2_S=26, IQ3_XXS=17, IQ2_XXS=5), mix(IQ4_NL=31, Q2_0=16, Q5_0=1))),
    Published(_UNSLOTH, "UD-IQ2_XS", _unsloth(mix(IQ2_S=40, IQ2_XXS=8), mix(IQ4_NL=24, Q2_0=23, Q5_0=1))),
    Published(_UNSLOTH, "UD-Q2_0", _unsloth(mix(IQ2_S=30, IQ2_XXS=18), mix(Q2_0=39, IQ4_NL=9))),
    Published(_UNSLOTH, "UD-IQ1_M", _unsloth(mix(IQ2_XXS=23, IQ2_S=18, IQ2_XS=7), mix(Q2_0=46, IQ4_NL=2))),
)


def header(name: str, quant: Quant, layers: int = flash_next.LAYERS) -> ModelFiles:
    """Enough to trace and plan the model."""
    keys = flash_next.metadata(layers, quant.experts, [20_000_000] * 16)
    metadata = {key: value.tolist() if isinstance(value, np.ndarray) else value for key, value in keys.items()}
    metadata |= {"general.architecture": "qwen4exp", "tokenizer.ggml.tokens": [""] * flash_next.VOCABULARY}
    tensors = {entry[0]: Tensor(*entry, Path(name), 0) for entry in flash_next.Tensors(quant).model(layers)}
    return ModelFiles(Path(name), metadata, tensors)


@attrs.frozen
class Placed:
    """A file's plan at the context that the settings ask for."""

    rows: list[tuple[str, str, int]]  # as memory_plan.describe gives them
    cached_share: float  # of the experts, that VRAM can hold
    fits_ram: bool
    reads_prompts_slowly: bool  # for want of VRAM

    def bytes_in(self, place: str) -> int:
        return sum(size for where, _, size in self.rows if where == place)


@attrs.frozen
class Fit:
    file: Published
    size_bytes: int
    longest_context: int  # of the model's own, half of that, and so on; 0 if none fits
    placed: Placed | SetupError


def _plan(
    files: ModelFiles, settings: Settings, context: int, card: Card | None, ram_bytes: int
) -> Placed | SetupError:
    limits = Limits(C.MAX_ROWS, settings.parallel, context, settings.kv, max(settings.spec - 1, 0))
    if card:
        limits = attrs.evolve(
            limits,
            rows=CAPACITIES[-1],
            kv_resident=settings.kv_resident,
            cache_per_layer=settings.expert_cache_per_layer,
        )
    program = architectures.trace(architectures.read_weights(files), limits)
    try:
        if card:
            program, plan, *_ = _plan_gpu(program, settings, card, ram_bytes, files.name)
        else:
            plan = memory_plan.plan_cpu(program, settings, ram_bytes, files.name)
    except SetupError as error:
        return error
    rows = memory_plan.describe(program, plan, ram_bytes)
    on_drive = any(where == "drive" and what != Kind.FILE.value for where, what, _ in rows)
    slowly = bool(card and settings.pass_rows and not program.limits.pass_rows)
    return Placed(rows, plan.slots / program.shape.all_experts, plan.cached_bytes is None and not on_drive, slowly)


def fit(file: Published, settings: Settings, card: Card | None, ram_bytes: int) -> Fit:
    """Without a draft layer, which these files do not hold."""
    files, context = header(file.name, file.quant), settings.max_context or DEFAULT_CONTEXT
    if context > flash_next.CONTEXT:
        raise SetupError(
            f"Flash-Next has a context of {flash_next.CONTEXT:,} tokens, but --max-context is {context:,}. Lower it."
        )
    contexts = (flash_next.CONTEXT >> n for n in range(7))
    longest = next((n for n in contexts if isinstance(_plan(files, settings, n, card, ram_bytes), Placed)), 0)
    size_bytes = file.size_bytes or sum(tensor.size_bytes for tensor in files.tensors.values())
    return Fit(file, size_bytes, longest, _plan(files, settings, context, card, ram_bytes))


def recommend(fits: list[Fit]) -> str:
    """Chooses among ISTA's files, whose accuracy is published."""
    ranked = [(one.file, one.placed) for one in fits if one.file in _RANKED]
    loading = [(file, placed) for file, placed in ranked if isinstance(placed, Placed)]
    usable = [(file, placed) for file, placed in loading if not placed.reads_prompts_slowly] or loading
    if in_ram := [file for file, placed in usable if placed.fits_ram]:
        file, why = in_ram[0], "the largest of ISTA's files whose experts fit in RAM"
    elif whole := [file for file, _ in usable if file.quant.experts == IQ3_XXS.experts]:
        file, why = whole[-1], "the smallest with every expert. RAM cannot hold them all, so it will be slower"
    else:
        return f"None is recommended. {next(placed for file, placed in ranked if file.quant is _Q2_0)}"
    return f"Recommended: {file.name}, {why}.\n  strata serve -m {file.repo}:{file.name}"
