"""The options of the C++ Strata and of Straydog, so that their users' commands and configs work here as they are.

Each of their options is a setting here, perhaps under another name, or is accepted with the reason why it has no
effect. The commonest flags of llama-server are among them. docs/upstream.md lists them all.
"""

import re

from strata.settings.fields import MOST_PICTURE_TOKENS

# Their flags, variables and keys that are settings here under another name.
RENAMED = {
    "--native": "model",
    "--gpus": "gpu",
    "-gpu": "gpu",
    "--ctx-size": "max_context",
    "--batch": "parallel",
    "--idle-unload": "idle_unload_s",
    "--slot-save-path": "conversation_dir",
    "slot_save_path": "conversation_dir",
    "-c": "max_context",
    "-t": "pool_workers",
    "--threads": "pool_workers",
    "-np": "parallel",
    "-hf": "model",
    "--alias": "model_name",
    "--log-file": "log",
    "--temp": "sampling.temperature",
    "--n-predict": "sampling.max_tokens",
    "STRAYDOG_KV": "kv",
    "STRAYDOG_LAYER_PREFILL_ROWS": "prefill",
    "vision.mmproj": "mmproj",
    "vision.max_tokens": "image_max_tokens",
    "sampling.repetition_penalty": "sampling.repeat_penalty",
}

# Their values that are spelled otherwise here, by their flag or the name of the setting, and their spelling.
RESPELLED = {
    ("kv", "f16"): "fp16",
    ("kv", "q8_0"): "int8",  # Both have one scale for 32 values.
    ("pool_workers", "0"): "auto",
    ("pool_workers", "-1"): "auto",
    ("pool_affinity", "measure"): "auto",
    ("-c", "0"): "auto",
    ("--ctx-size", "0"): "auto",
    ("vision.max_tokens", "0"): str(MOST_PICTURE_TOKENS),
}

# The options that have no effect, with the reasons. Each key lists the options that share one, with spaces between.
# What these ask for happens anyway, or serves a part that this engine does without.
_NOT_NEEDED = {
    "--serve --engine exe": "the server and the engine are one program",
    "--pack": "the GGUF runs as it is, with no pack",
    "tokenizer": "the tokenizer is read from the GGUF",
    "--ple-gguf": "the n-gram table is found among the model's shards",
    "--vision": "pictures are seen whenever there is a vision tower",
    "vision.exe vision.model vision.gpu vision.threads vision.cuda_device": "the engine itself runs the vision tower",
    "vision.elastic vision.elastic_mib vision.elastic_idle_s": "the vision tower takes VRAM only for a picture",
    "vision.min_tokens": "a small picture is always enlarged to the model's own least size",
    "lib_dirs": "the engine needs only NVIDIA's driver, or finds ROCm by itself",
    "--kv-grow": "KV always takes its VRAM from the expert cache as it grows",
    "--batch-mtp": "parallel requests draft too",
    "--jinja": "the chat template is always Jinja",
    "STRATA_NO_LARGEPAGES": "no reserved huge pages are used",
    "STRATA_VERIFY_PROFILE": "--decode-timing includes the GPU's stages",
}
# These ask for something that this engine cannot do.
_NOT_SUPPORTED = {
    "--split-device": "to put two stages on one card, name it twice in --gpu",
    "STRATA_PF_GEMM STRATA_HIPBLASLT_TUNING STRATA_HIPBLASLT_VERBOSE": "the engine has its own products on AMD cards",
    "--no-kv-grow": "KV always takes its VRAM from the expert cache as it grows",
    "--no-prefill-borrow --prefill-head-alias": "a prefill pass borrows from the expert cache, and fits itself to it",
}
# These choose among ways of which this engine has one, or tune what it decides by itself.
_NOT_ADJUSTABLE = {
    "fit_max_tokens": "max_tokens is always cut to what the context has left",
    "engine_silence_s": "the engine notices a stall by itself",
    "STRATA_KV_GROW": "KV always takes its VRAM from the expert cache as it grows",
    "--split-mode": "several cards always split the model by layer",
    "--short-read": "short prompts are always read through windows",
    "--suffix-draft": "prompt lookup drafts whenever that pays",
    "--pcie-mode": "a kernel always does the fetching",
    "--adapt-async": "swaps run in the background, unless --adapt-overlap is 0",
    "--adapt-every --adapt-decay --adapt-min-gain": "swaps are paced by their measured cost",
    "STRATA_PF_FUSED STRATA_PF_SWITCH_MIN_T": "prefill passes have one set of kernels",
    "STRATA_DF_QB_Q4 STRATA_QSA_SPLIT_ATTN": "windows have one attention kernel",
    "STRATA_KV_PREFETCH": "KV that is in RAM is fetched as it is needed",
    "STRAYDOG_LAYER_PREFILL": "a prefill pass always goes layer by layer, and --prefill caps its rows",
    "STRAYDOG_LOCK_DURING_PREFILL": "experts are locked from the start if RAM holds them",
}
_VERDICTS = {
    "is not needed here": _NOT_NEEDED,
    "is not supported": _NOT_SUPPORTED,
    "has no effect here": _NOT_ADJUSTABLE,
}

# What the log says after the name of each such option.
UNUSED = {
    name: f"{verdict}: {reason}"
    for verdict, reasons in _VERDICTS.items()
    for names, reason in reasons.items()
    for name in names.split()
}

# The unused flags that take no value.
SWITCHES = (
    "--serve",
    "--vision",
    "--kv-grow",
    "--no-kv-grow",
    "--no-prefill-borrow",
    "--prefill-head-alias",
    "--batch-mtp",
    "--jinja",
)


def spellings(pattern: str) -> dict[str, str | None]:
    """Maps each of their options that matches `pattern` to its setting here, or to None if it has no effect."""
    options = dict.fromkeys(UNUSED) | RENAMED
    return {theirs: ours for theirs, ours in options.items() if re.fullmatch(pattern, theirs)}
