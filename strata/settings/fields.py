"""Each setting, declared once. Its flag, its variable, its key in a config and its keyword come from here."""

import difflib
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs

from strata.errors import SetupError
from strata.text.template import EFFORTS

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
DEFAULT_CONTEXT = DEFAULT_PASS_ROWS = 32768
_ONE_LINE = re.compile(r"[^\0-\x1f\ud800-\udc7f\udd00-\udfff]+")  # the other surrogates stand for a file name's bytes


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def nearest(name: str, names: Iterable[str], likeness: float = 0.5) -> str:
    """A sentence to add to a message, or nothing."""
    by_lower = {other.lower(): other for other in names}
    found = difflib.get_close_matches(name.lower()[:100], by_lower, 1, likeness)
    return f" Did you mean {by_lower[found[0]]}?" if found else ""


def check(field: "attrs.Attribute[Any]", value: object, label: str) -> None:
    """`label` is what the user called it."""
    kind, wanted, valid = (field.metadata[key] for key in ("parse", "wanted", "valid"))
    kinds = (int, float) if kind is float else kind
    is_of_kind = isinstance(value, bool) == (kind is bool) and isinstance(value, kinds)
    if value is not field.default and not (is_of_kind and valid(value)):
        hint = nearest(value, field.metadata["choices"]) if isinstance(value, str) else ""
        raise SetupError(f"{label} must be {wanted}, not {repr(value)[:80]}.{hint}")


def _setting(
    default: object, parse: type, wanted: str, valid: Callable[[Any], bool], help: str, choices: Sequence[str] = ()
) -> Any:
    return attrs.field(
        default=default,
        validator=lambda _, field, value: check(field, value, flag(field.name)),
        metadata={"parse": parse, "wanted": wanted, "valid": valid, "help": help, "choices": choices},
    )


def _integer(default: int | None, least: int, most: int, help: str) -> Any:
    return _setting(default, int, f"a whole number from {least} to {most}", lambda n: least <= n <= most, help)


def _gib(help: str) -> Any:
    return _setting(None, float, "a number of GiB above 0", lambda n: 0 < n < math.inf, f"{help}, in GiB")


def _switch(default: bool, help: str) -> Any:
    return _setting(default, bool, "1 or 0", lambda _: True, f"{help}: 1 or 0")


def _text(default: str | None, wanted: str, help: str) -> Any:
    return _setting(default, str, wanted, lambda text: bool(_ONE_LINE.fullmatch(text)), help)


def _path(default: str, help: str) -> Any:
    return _text(default, "a path, auto or off", help)


def _choice(*choices: str, help: str) -> Any:
    return _setting(
        choices[0], str, " or ".join(choices), choices.__contains__, f"{help}: {', '.join(choices)}", choices
    )


@attrs.frozen(kw_only=True)
class Settings:
    """None leaves the choice to the engine."""

    device: str = _choice("auto", "cuda", "cpu", help="where the model runs")
    vram: float | None = _gib("cap on the process's whole VRAM use")
    ram: float | None = _gib("cap on RAM beside a GPU, file cache included")
    vram_reserve_mib: int = _integer(700, 0, 1 << 20, "VRAM to leave free on the card")
    expert_cache: int | None = _integer(None, 0, 1 << 30, "cap on the expert cache, in experts of the largest size")
    max_context: int | None = _integer(
        None, 2, 1 << 24, f"tokens of context, shared by all running requests (the model's, up to {DEFAULT_CONTEXT})"
    )
    parallel: int = _integer(4, 1, 16, "requests that run at once")
    kv: str = _choice("int8", "fp16", "k8v4", "q4_0", help="format of the KV pages")
    kv_resident: int = _integer(0, 0, 1 << 24, "tokens of KV that VRAM holds, with the rest in RAM; 0 is all")
    pcie_frac: float | None = _setting(
        None, float, "a number from 0 to 1", lambda n: 0 <= n <= 1, "share of the missed experts that the GPU fetches"
    )
    pool_workers: int | None = _integer(None, 1, 1024, "CPU threads")
    pool_affinity: str = _choice("auto", "all", "p-cores", "none", help="which cores the CPU threads are pinned to")
    expert_cache_per_layer: bool = _switch(False, "give each layer a fixed share of the expert cache")
    expert_profile: str = _path("auto", "ranking that fills the cache; auto is what earlier runs learned, off is none")
    expert_profile_save: str = _path("auto", "where what is learned is kept; auto is the cache folder, off is nowhere")
    route_tail_skip: int = _integer(0, 0, 31, "lossy: skip an uncached expert that is ranked this or lower, from 0")
    route_resident: float = _setting(
        0.0,
        float,
        "a margin from 0 to 100",
        lambda n: 0 <= n <= 100,
        "lossy: swap late picks for cached experts within this many logits",
    )
    prefill: str = _setting(
        "auto",
        str,
        "auto, auto:N or N",
        lambda text: bool(re.fullmatch(r"auto|(auto:)?[0-9]{1,8}", text)),
        f"most rows of a prompt pass; auto is {DEFAULT_PASS_ROWS}, and 0 reads prompts through windows",
    )
    prefill_cpu_share: float | None = _setting(
        None,
        float,
        "a number from 0 to 1, or auto",
        lambda n: 0 <= n <= 1,
        "share of a prompt's missing experts that the CPU takes",
    )
    prefill_cpu_share_max: int = _integer(8192, 0, 1 << 24, "the CPU takes no share of a chunk with more rows")
    prompt_cache: int = _integer(6, 0, 1024, "checkpoints of each stored conversation; 0 stores none")
    conversation_cache_mib: int | None = _integer(None, 0, 1 << 24, "RAM for stored conversations")
    conversation_cache_slots: int = _integer(32, 0, 1024, "stored conversations")
    spec: int = _integer(4, 0, 8, "most rows of a sequence in a window: its last token, and drafts")
    spec_min_p: float = _setting(
        0.5, float, "a number from 0 to 1", lambda n: 0 <= n <= 1, "the draft layer stops at a less likely draft"
    )
    mtp: str = _path("auto", "the draft layer's GGUF; auto looks beside the model, off does not")
    dependent_launch: bool = _switch(True, "overlap neighbouring kernels, on sm_90 and later")
    decode_timing: bool = _switch(False, "log where the GPU's time goes")

    @property
    def drafts(self) -> int:
        return max(self.spec - 1, 0)

    @property
    def pass_rows(self) -> int:
        return DEFAULT_PASS_ROWS if self.prefill == "auto" else int(self.prefill.removeprefix("auto:"))


@attrs.frozen(kw_only=True)
class Service:
    """What the commands take beside the engine's settings."""

    model: str = _text(
        DEFAULT_MODEL,
        "a path or a repo",
        "a GGUF file, any of its shards, their folder, or a Hugging Face repo[:quant]",
    )
    gpu: str | None = _setting(None, str, "a number or a UUID", str.isprintable, "the card, as CUDA_VISIBLE_DEVICES")
    cache: str | None = _text(None, "a path", "the folder for downloads, kernels and what is learned")
    reasoning_effort: str = _choice("auto", "none", *EFFORTS, help="for requests that say nothing of reasoning")
    reasoning_budget_tokens: int = _integer(0, 0, 1 << 24, "for requests that name no budget; 0 is no limit")
    host: str = _text("127.0.0.1", "a name or an address", "address to listen on")
    port: int = _integer(8080, 0, 65535, "0 picks a free one")
    api_key: str | None = _setting(None, str, "a text", lambda _: True, "the key that clients must send")
    allow_host: str | None = _text(None, "names", "names that clients reach this server by; * is any")
    allow_origin: str | None = _text(None, "origins", "web origins whose pages may call this server; * is any")
    model_name: str | None = _text(None, "a name", "what the API calls the model, in place of its file's name")
    aliases: str | None = _text(None, "names", "further names in /v1/models")


FIELDS = attrs.fields_dict(Service) | attrs.fields_dict(Settings)
LISTS = "allow_host", "allow_origin", "aliases"


def items(text: str | None) -> list[str]:
    """Of one of the LISTS."""
    return [item.strip() for item in (text or "").split(",") if item.strip()]


def parse(field: "attrs.Attribute[Any]", text: str) -> Any:
    """A text of the wrong type is passed on, for `check` to refuse."""
    if text == "auto" and field.default is None and field.name != "api_key":
        return None
    if field.metadata["parse"] is bool:
        return {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}.get(text.lower(), text)
    try:
        return field.metadata["parse"](text)
    except ValueError:
        return text
