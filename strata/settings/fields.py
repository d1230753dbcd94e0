"""Declares each setting, once. Its flag, variable, config key, keyword and help all come from that declaration."""

import re
from typing import Any

import attrs

from strata.settings.rules import Rule, choice, gibibytes, integer, number, optional_path, setting, switch, text
from strata.text.messages import EFFORTS, LEAST_PICTURE_TOKENS

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
SHORTEST_DEFAULT_CONTEXT = 32768  # or the model's own, if that is shorter
LONGEST_DEFAULT_CONTEXT = 262144
DEFAULT_PASS_ROWS = 32768
DEFAULT_PICTURE_TOKENS_ON_GPU = 1024
DEFAULT_PICTURE_TOKENS_ON_CPU = 300
MOST_PICTURE_TOKENS = 4096  # The tower's attention grows with the square of this.
DEFAULT_CALIBRATION_ROUNDS = 16
MOST_CARDS = 8

# These bounds are far beyond any machine. They catch a slip, such as bytes given for MiB.
_MAX_TOKENS = 1 << 24
_MAX_RAM_MIB = 1 << 24
_MAX_VRAM_MIB = 1 << 20
_MAX_DISK_MIB = 1 << 28
_MAX_EXPERTS = 1 << 30
_MAX_IDLE_S = 1 << 24

_CARD = r" *([0-9]{1,4}|(GPU|MIG)-[0-9a-fA-F-]+) *"
_LAYER = r" *[0-9]{1,4} *"


@attrs.frozen(kw_only=True)
class Settings:
    """The engine's settings, which are also the keywords of `open_engine`. None leaves a choice to the engine."""

    # The device and the memory
    device: str = choice("auto", "cuda", "hip", "cpu", help="where the model runs")
    gpu: str | None = text(
        None,
        pattern=re.compile(f"({_CARD}(,{_CARD}){{0,{MOST_CARDS - 1}}})?"),  # The empty text names no card.
        wanted=f"up to {MOST_CARDS} numbers or UUIDs of one vendor's cards, as in 0,1",
        help="the cards, as nvidia-smi numbers them; with several, each gets some of the layers",
    )
    layer_split: str = text(
        "auto",
        pattern=re.compile(f"auto|{_LAYER}(,{_LAYER})*"),
        wanted="auto, or the first layer of each card after the first",
        help="the first layer of each card after the first",
    )
    vram: float | str | None = gibibytes(help="cap on the whole VRAM use of each card", most_items=MOST_CARDS)
    ram: float | None = gibibytes(help="cap on RAM beside a GPU, file cache included")
    vram_reserve_mib: int = integer(700, most=_MAX_VRAM_MIB, help="VRAM to leave free on the card")
    expert_cache: int | None = integer(
        None, most=_MAX_EXPERTS, help="cap on the expert cache, in experts of the largest size"
    )

    # Unloading
    lazy_load: bool = switch(default=False, help="load the model at the first request, and not at the start")
    idle_unload_s: float = number(0, most=_MAX_IDLE_S, help="unload the model after so many idle seconds; 0 is never")

    # The context
    max_context: int | None = integer(
        None,
        least=2,
        most=_MAX_TOKENS,
        help="tokens of context, shared by all running requests "
        "(default: the longest, up to 262,144, that leaves room for prefill passes and the draft layer)",
    )
    parallel: int = integer(4, least=1, most=16, help="requests that run at once")
    kv: str = choice("int8", "fp16", "k8v4", "q4_0", help="format of the KV pages", never_suggested=("k8v4", "q4_0"))
    kv_resident: int = integer(0, most=_MAX_TOKENS, help="tokens of KV that VRAM holds, with the rest in RAM; 0 is all")

    # The experts
    pcie_frac: float | None = number(None, most=1, help="share of the missed experts that the GPU fetches")
    pool_workers: int | None = integer(None, least=1, most=1024, help="CPU threads")
    pool_affinity: str = choice("auto", "all", "p-cores", "none", help="which cores the CPU threads are pinned to")
    expert_cache_per_layer: bool = switch(default=False, help="give each layer a fixed share of the expert cache")
    expert_profile: str = optional_path(
        help="ranking that fills the cache; auto is what earlier runs learned, off is none"
    )
    expert_profile_save: str = optional_path(
        help="where what is learned is kept; auto is the cache folder, off is nowhere"
    )
    adapt_swaps: int = integer(
        32, most=_MAX_EXPERTS, help="most swaps into the expert cache in four decode windows; 0 keeps its experts"
    )
    adapt_overlap: bool = switch(default=True, help="let decode windows run while swaps are copied")
    route_tail_skip: int = integer(
        0, most=31, help="lossy: skip an uncached expert that is ranked this or lower, from 0"
    )
    route_resident: float = number(
        0.0,
        most=100,
        wanted="a margin from 0 to 100",
        help="lossy: swap late picks for cached experts within this many logits",
    )

    # Prefill and the prefix cache
    prefill: str = text(
        "auto",
        pattern=re.compile(r"auto|(auto:)?[0-9]{1,8}"),
        wanted="auto, auto:N or N",
        help=f"most rows of a prefill pass; auto is {DEFAULT_PASS_ROWS}, and 0 reads prompts through decode windows",
    )
    prefill_cpu_share: float | None = number(
        None,
        most=1,
        wanted="a number from 0 to 1, or auto",
        help="share of a prompt's missing experts that the CPU takes",
    )
    prefill_cpu_share_max: int = integer(
        8192, most=_MAX_TOKENS, help="the CPU takes no share of a chunk with more rows"
    )
    prompt_cache: int = integer(6, most=1024, help="checkpoints of each stored conversation; 0 stores none")
    conversation_cache_mib: int | None = integer(None, most=_MAX_RAM_MIB, help="RAM for stored conversations")
    conversation_cache_slots: int = integer(32, most=1024, help="stored conversations")
    conversation_dir: str = text(
        "off", wanted="a path, auto or off", help="keep conversations on disk, in this folder; auto is the cache folder"
    )
    conversation_dir_mib: int = integer(16384, least=1, most=_MAX_DISK_MIB, help="cap on that folder's size")

    # Chats
    chat_template_file: str | None = text(None, wanted="a path", help="a Jinja template in place of the model's own")

    # Pictures
    mmproj: str = optional_path(help="the vision tower's GGUF; auto looks beside the model, off does not")
    image_max_tokens: int | None = integer(
        None,
        least=LEAST_PICTURE_TOKENS,
        most=MOST_PICTURE_TOKENS,
        help="a larger picture is scaled down to this many tokens "
        f"(default: {DEFAULT_PICTURE_TOKENS_ON_GPU:,} on a GPU, and {DEFAULT_PICTURE_TOKENS_ON_CPU} without)",
    )

    # Decoding
    spec: int = integer(8, most=8, help="most rows of a sequence in a window: its last token, and drafts")
    spec_min_p: float = number(0.5, most=1, help="the draft layer stops at a less likely draft")
    mtp: str = optional_path(help="the draft layer's GGUF, folder or repo; auto takes the model's own, off none")
    graphs: bool = switch(default=True, help="launch a decode window as one graph, and not kernel by kernel")
    dependent_launch: bool = switch(default=True, help="overlap neighbouring kernels, on sm_90 and later")
    self_test: bool | None = setting(
        None,
        Rule(
            kind=bool,
            is_valid=lambda _: True,
            wanted="1, 0 or auto",
            help="compare the GPU's kernels with the CPU's: 1, 0, or auto for only at a first start",
        ),
    )
    decode_timing: bool = switch(default=False, help="log where the GPU's time goes")

    @property
    def gpus(self) -> list[str]:
        """The cards that --gpu names, by their numbers or UUIDs."""
        return items(self.gpu)

    @property
    def first_layers(self) -> tuple[int, ...]:
        """The layers that --layer-split names. There are none if the plan is to choose."""
        return () if self.layer_split == "auto" else tuple(map(int, items(self.layer_split)))

    @property
    def vram_caps_gib(self) -> tuple[float, ...]:
        """The caps of --vram: none, one for all cards, or one for each."""
        return tuple(map(float, items(str(self.vram or ""))))

    @property
    def spelled_vram(self) -> str:
        return ",".join(f"{cap:g}" for cap in self.vram_caps_gib)

    def vram_cap_gib(self, card: int) -> float | None:
        """Returns the cap on the card that has this place in --gpu."""
        caps = self.vram_caps_gib
        if len(caps) > 1:
            return caps[card]
        return caps[0] if caps else None

    @property
    def drafts(self) -> int:
        """The most draft tokens that one sequence has in a decode window."""
        return max(self.spec - 1, 0)

    @property
    def wants_draft_layer(self) -> bool:
        """Whether drafts are to come from a draft (MTP) layer, if the model has one."""
        return self.drafts > 0 and self.mtp != "off"

    @property
    def pass_rows(self) -> int:
        """The most rows of a prefill pass, or 0 if prefill passes are off."""
        if self.prefill == "auto":
            return DEFAULT_PASS_ROWS
        return int(self.prefill.removeprefix("auto:"))


@attrs.frozen(kw_only=True)
class Service:
    """The settings that the commands take beside the engine's: which model to load, and how to serve it."""

    model: str = text(
        DEFAULT_MODEL,
        wanted="a path or a repo",
        help="a GGUF file, any of its shards, their folder, or a Hugging Face repo[:quant] or address",
    )
    # The empty text is allowed, and hides every card.
    cuda_visible_devices: str | None = setting(
        None,
        Rule(kind=str, is_valid=str.isprintable, wanted="numbers or UUIDs", help="sets the variable of that name"),
    )
    cache: str | None = text(None, wanted="a path", help="the folder for downloads, kernels and what is learned")
    reasoning_effort: str = choice("auto", "none", *EFFORTS, help="for requests that say nothing of reasoning")
    reasoning_budget_tokens: int = integer(0, most=_MAX_TOKENS, help="for requests that name no budget; 0 is no limit")
    host: str = text("127.0.0.1", wanted="a name or an address", help="address to listen on")
    port: int = integer(8080, most=65535, help="0 picks a free one")
    # The server checks the key, because a rule's message would quote it.
    api_key: str | None = setting(
        None, Rule(kind=str, is_valid=lambda _: True, wanted="a text", help="the key that clients must send")
    )
    allow_host: str | None = text(None, wanted="names", help="names that clients reach this server by; * is any")
    allow_origin: str | None = text(
        None, wanted="origins", help="web origins whose pages may call this server; * is any"
    )
    model_name: str | None = text(
        None, wanted="a name", help="what the API calls the model, in place of its file's name"
    )
    log: str | None = text(None, wanted="a path", help="a file that the log is appended to as well")
    aliases: str | None = text(None, wanted="names", help="further names in /v1/models")


FIELDS = attrs.fields_dict(Service) | attrs.fields_dict(Settings)

# The settings that hold a list, as one text with commas. Repeating their flag adds to the list.
LISTS = ("allow_host", "allow_origin", "aliases")


# The other settings that hold a value for each card. A config or a keyword may give those as a list.
BY_CARD = ("gpu", "layer_split", "vram")


def items(value: str | None) -> list[str]:
    """Splits a text with commas into its items."""
    return [item.strip() for item in (value or "").split(",") if item.strip()]


def spelled(name: str, value: Any) -> str:
    """Returns a setting's value as a user would write it, on one line."""
    if value is None:
        return "none" if name in attrs.fields_dict(Service) else "auto"
    if isinstance(value, bool):
        return "1" if value else "0"
    text = str(value)
    return text if text.isprintable() else repr(text)
