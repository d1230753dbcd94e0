"""`strata models`: prints a table of the published files of the large models, with how each would fit this machine."""

import argparse
import itertools
from collections.abc import Sequence

from strata.api.cli.configure import configure
from strata.api.embedded.start import NO_HOOKS, Hooks
from strata.errors import SetupError
from strata.kernels.sizes import GIB
from strata.machine import ram
from strata.planning import catalog
from strata.planning.card import Gpus, Hardware, find_hardware, imagined_hardware
from strata.planning.catalog import Fit, Placement
from strata.planning.published import PUBLISHED, RANKED, Published
from strata.planning.published_deepseek import DEEPSEEK_FILES
from strata.settings.fields import Settings

_GB = 1e9  # downloads are counted in decimal units, as the hub shows them
_FILES = (*PUBLISHED, *DEEPSEEK_FILES)
_NOTES = """\
Cached is the share of the experts that all VRAM can hold. The drive holds the n-gram table and what RAM cannot.
The longest context is the model's, halved until it fits. KL is the published divergence from Q8_0; lower is better.
These are estimates, made from each file's published weight types. A size with ~ is one too.
Flash-Next's figures include the draft layer, unless it is turned off. Its files share that, so it is downloaded once.
`strata check -m MODEL` downloads a file and gives its exact plan."""


def main(arguments: argparse.Namespace, hooks: Hooks | None) -> None:
    show(configure(arguments).settings, (hooks or NO_HOOKS).gpus)


def show(settings: Settings, gpus: Gpus, files: Sequence[Published] = _FILES) -> None:
    """Prints the table and a recommendation. It needs no network. With --vram and --ram, it plans for any machine."""
    ram_bytes = int(settings.ram * GIB) if settings.ram else ram.available_ram_bytes()
    hardware = _hardware_for(settings, gpus)
    within = "" if settings.vram is None else f" within --vram {settings.spelled_vram}"
    fits = [catalog.fit(file, settings, hardware.cards, ram_bytes) for file in _long_enough(files, settings)]

    context = f"context {settings.max_context:,}" if settings.max_context else "the default context"
    print(f"Models on {hardware.description}{within}, with {ram_bytes / GIB:.1f} GiB of RAM")
    print(f"{context}, {settings.kv} KV, {settings.parallel} at once\n")
    print(_line(size="download", longest="longest", vram="VRAM", cached="experts", ram="RAM", drive="drive"))
    print(_line(size="GB", longest="context", vram="GiB", cached="cached", ram="GiB", drive="GiB"))
    for (model, repo), fits_of_repo in itertools.groupby(fits, lambda fit: (fit.file.model, fit.file.repo)):
        print(f"{model} from {repo}")
        for fit in fits_of_repo:
            print(_line_for(fit))
    print(f"\n{_NOTES}")
    if any(fit.file in RANKED for fit in fits):
        print(f"\n{catalog.recommend(fits)}")


def _hardware_for(settings: Settings, gpus: Gpus) -> Hardware:
    """Returns this machine's hardware, or imagined cards for caps of --vram that it has no cards for."""
    if len(settings.vram_caps_gib) > 1 and not settings.gpus:
        return imagined_hardware(settings)
    hardware = find_hardware(settings, gpus)
    return imagined_hardware(settings) if settings.vram is not None and not hardware.cards else hardware


def _long_enough(files: Sequence[Published], settings: Settings) -> list[Published]:
    """Returns the files whose models have the context that the settings ask for. Raises SetupError if none has."""
    wanted = settings.max_context or 0
    longest = max(files, key=lambda file: file.context)
    if wanted > longest.context:
        raise SetupError(
            f"{longest.model} has a context of {longest.context:,} tokens, but --max-context is {wanted:,}. Lower it."
        )
    return [file for file in files if file.context >= wanted]


def _line_for(fit: Fit) -> str:
    size = f"{fit.size_bytes / _GB:.1f}"
    if fit.file.size_bytes is None:
        size = f"~{size}"
    longest = f"{fit.longest_context:,}" if fit.longest_context else "-"
    placement = fit.placement
    if not isinstance(placement, Placement):
        return _line(name=fit.file.name, size=size, longest=longest, remark="does not load")

    remarks = [fit.file.remark] if fit.file.remark else []
    if not placement.fits_ram:
        remarks.append("short of RAM")
    if fit.wants_draft_layer and not placement.has_draft_layer:
        remarks.append("no room for the draft layer")
    if placement.lacks_room_for_prefill:
        remarks.append("slow prompts")
    return _line(
        name=fit.file.name,
        size=size,
        longest=longest,
        vram="+".join(f"{size_bytes / GIB:.1f}" for size_bytes in placement.vram_bytes_by_card or [0]),
        cached=f"{placement.cached_share:.0%}",
        ram=f"{placement.bytes_in('RAM') / GIB:.1f}",
        drive=f"{placement.bytes_in('drive') / GIB:.1f}",
        remark="; ".join(remarks),
    )


def _line(
    *,
    name: str = "",
    size: str,
    longest: str,
    vram: str = "-",
    cached: str = "-",
    ram: str = "-",
    drive: str = "-",
    remark: str = "",
) -> str:
    """Aligns the cells of one line of the table."""
    return f"  {name:<19}{size:>9}{longest:>10} {vram:>9}{cached:>9}{ram:>8}{drive:>8}  {remark}".rstrip()
