"""`strata models`."""

import itertools
import math

from strata.kernels.sizes import GIB
from strata.machine import ram as machine
from strata.planning import catalog
from strata.planning.blueprint import _ANY_CARD
from strata.planning.card import open_device
from strata.planning.catalog import Fit, Placed
from strata.settings.fields import DEFAULT_CONTEXT, Settings

_COLUMNS = "  {:<12}{:>9}{:>9}{:>8}{:>9}{:>8}{:>8}  {}"
_NOTES = """\
Cached is the share of the experts that VRAM can hold. The drive holds the n-gram table and what RAM cannot.
The longest context is the model's, halved until it fits. KL is the published divergence from Q8_0; lower is better.
These are estimates, made from each file's published weight types and without a draft layer. A size with ~ is one too.
`strata check -m MODEL` downloads a file and gives its exact plan."""


def _line(fit: Fit) -> str:
    file, placed = fit.file, fit.placed
    size = f"{'' if file.size_bytes else '~'}{fit.size_bytes / 1e9:.1f}"
    longest = f"{fit.longest_context:,}" if fit.longest_context else "-"
    if not isinstance(placed, Placed):
        return _COLUMNS.format(file.name, size, longest, *"----", "does not load")
    vram, ram, drive = (f"{placed.bytes_in(place) / GIB:.1f}" for place in ("VRAM", "RAM", "drive"))
    remarks = file.remark, "short of RAM" * (not placed.fits_ram), "slow prompts" * placed.reads_prompts_slowly
    cached, remark = f"{placed.cached_share:.0%}", "; ".join(filter(None, remarks))
    return _COLUMNS.format(file.name, size, longest, vram, cached, ram, drive, remark).rstrip()


def show(settings: Settings) -> None:
    ram_bytes = int(min(machine.available_ram_bytes(), (settings.ram or math.inf) * GIB))
    with open_device(settings, waits=False) as (device, hardware):
        card = device.card if device else None
    if settings.vram is not None:
        card, hardware = card or _ANY_CARD, f"{hardware if card else 'a GPU'} within --vram {settings.vram:g}"
    fits = [catalog.fit(file, settings, card, ram_bytes) for file in catalog.PUBLISHED]

    print(f"Qwen3.8-Flash-Next on {hardware}, with {ram_bytes / GIB:.1f} GiB of RAM")
    print(f"context {settings.max_context or DEFAULT_CONTEXT:,}, {settings.kv} KV, {settings.parallel} at once\n")
    print(_COLUMNS.format("", "download", "longest", "VRAM", "experts", "RAM", "drive", "").rstrip())
    print(_COLUMNS.format("", "GB", "context", "GiB", "cached", "GiB", "GiB", "").rstrip())
    for repo, own in itertools.groupby(fits, lambda fit: fit.file.repo):
        print(repo, *map(_line, own), sep="\n")
    print(f"\n{_NOTES}\n")
    print(catalog.recommend(fits))
