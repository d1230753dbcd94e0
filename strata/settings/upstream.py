"""The options of the C++ Strata and of Straydog, so that their users' commands and configs work here as they are.

Each of their options is a setting here, perhaps under another name, or is accepted with the reason why it is not
needed. docs/upstream.md lists them all.
"""

import re
from pathlib import Path

# Their flags, variables and keys that are settings here under another name.
RENAMED = {
    "--native": "model",
    "--ctx-size": "max_context",
    "--batch": "parallel",
    "--idle-unload": "idle_unload_s",
    "--slot-save-path": "conversation_dir",
    "slot_save_path": "conversation_dir",
    "STRAYDOG_KV": "kv",
    "STRAYDOG_LAYER_PREFILL_ROWS": "prefill",
    "sampling.repetition_penalty": "sampling.repeat_penalty",
}

# Their values that are spelled otherwise here, by the name of the setting and their spelling.
RESPELLED = {("kv", "f16"): "fp16", ("pool_workers", "0"): "auto", ("pool_affinity", "measure"): "auto"}

# Why an option is not needed. Each key lists the options that share a reason, with spaces between them.
_REASONS = {
    "--serve --engine exe": "the server and the engine are one program",
    "--pack": "the GGUF runs as it is, with no pack",
    "tokenizer": "the tokenizer is read from the GGUF",
    "--ple-gguf": "the n-gram table is found among the model's shards",
    "--vision vision": "there is no image input",
    "layer_split": "only one GPU is used",
    "lib_dirs": "the only library needed is the NVIDIA driver's",
    "log": "the log goes to standard error",
    "fit_max_tokens": "max_tokens is always cut to what the context has left",
    "engine_silence_s": "the engine notices a stall by itself",
    "--kv-grow --no-kv-grow STRATA_KV_GROW": "KV always takes its VRAM from the expert cache as it grows",
    "--no-prefill-borrow --prefill-head-alias": "a prefill pass borrows from the expert cache, and fits itself to it",
    "--short-read": "short prompts are always read through windows",
    "--suffix-draft": "prompt lookup drafts whenever that pays",
    "--batch-mtp": "parallel requests draft too",
    "--pcie-mode": "a kernel always does the fetching",
    "--adapt-async STRATA_ADAPT_OVERLAP": "swaps always overlap windows, and become rare if they slow them",
    "--adapt-every --adapt-swaps --adapt-decay --adapt-min-gain": "swaps are paced by their measured cost",
    "STRATA_PF_FUSED STRATA_PF_SWITCH_MIN_T": "prefill passes have one set of kernels",
    "STRATA_DF_QB_Q4 STRATA_QSA_SPLIT_ATTN": "windows have one attention kernel",
    "STRATA_PF_GEMM STRATA_HIPBLASLT_TUNING STRATA_HIPBLASLT_VERBOSE": "it is for AMD cards, which are not supported",
    "STRATA_KV_PREFETCH": "KV that is in RAM is fetched as it is needed",
    "STRATA_NO_LARGEPAGES": "no reserved huge pages are used",
    "STRATA_VERIFY_PROFILE": "--decode-timing includes the GPU's stages",
    "STRAYDOG_LAYER_PREFILL": "a prefill pass always goes layer by layer, and --prefill caps its rows",
    "STRAYDOG_LOCK_DURING_PREFILL": "experts are locked from the start if RAM holds them",
}
UNUSED = {name: reason for names, reason in _REASONS.items() for name in names.split()}

# The unused flags that take no value.
SWITCHES = (
    "--serve",
    "--vision",
    "--kv-grow",
    "--no-kv-grow",
    "--no-prefill-borrow",
    "--prefill-head-alias",
    "--batch-mtp",
)

# The warning that follows the path of a folder for which `is_draft_folder` holds.
DRAFT_FOLDER = (
    "is a draft layer in the C++ Strata's own format, which is not read here. Fetch "
    "mtp-Qwen3.8-Flash-Next-Q8_0.gguf (4.1 GB) from unsloth/Qwen3.8-Flash-Next-GGUF on Hugging Face, and put it in "
    "that folder or beside the model."
)


def spellings(pattern: str) -> dict[str, str | None]:
    """Maps each of their options that matches `pattern` to its setting here, or to None if it is not needed."""
    options = dict.fromkeys(UNUSED) | RENAMED
    return {theirs: ours for theirs, ours in options.items() if re.fullmatch(pattern, theirs)}


def is_draft_folder(path: Path) -> bool:
    """Tells whether `path` is a folder with a draft layer in the C++ Strata's own format."""
    return any(any(path.glob(name)) for name in ("dense.txt", "dense.bin", "experts.bin"))
