"""`strata check`: plans a start without loading the model, and shows where each byte would go."""

from collections.abc import Sequence

from strata.api.cli.self_test import report_self_test
from strata.kernels.devices.base import DeviceOpener
from strata.kernels.sizes import GIB
from strata.planning import memory
from strata.planning.blueprint import make_blueprint
from strata.planning.calibration import calibrated
from strata.planning.card import ANY_GPU, find_hardware
from strata.planning.model_files import gather
from strata.planning.summary import describe_choices
from strata.settings.configuration import Configuration, describe


def check(configuration: Configuration, open_gpu: DeviceOpener) -> None:
    """Prints the plan, or raises the SetupError that a start would. A model from the hub is downloaded first."""
    if configuration.settings.self_test:
        report_self_test(configuration, open_gpu)
        return
    settings = configuration.settings
    path = gather(configuration.service.model, settings)
    blueprint = make_blueprint(path, settings, find_hardware(settings, open_gpu))
    preview = make_blueprint(path, settings, ANY_GPU) if settings.vram is not None and not blueprint.card else None
    blueprint, configuration = calibrated(blueprint, configuration)
    print(*describe_choices(blueprint), sep="\n")
    print("\nSettings")
    for name, given in configuration.values.items():
        print(f"  {describe(name, given)}")

    _print_memory(memory.describe(blueprint.program, blueprint.plan, blueprint.ram_bytes))
    if preview:
        print(f"\nOn a GPU, --vram {settings.vram:g} would be used like this:")
        _print_memory(memory.describe(preview.program, preview.plan, preview.ram_bytes))
    print("\nIt will load.")


def _print_memory(uses: Sequence[memory.MemoryUse]) -> None:
    """Prints the total for each place, such as VRAM, and under it what takes how much of that place."""
    by_place: dict[str, list[tuple[str, int]]] = {}
    for place, purpose, size_bytes in uses:
        by_place.setdefault(place, []).append((purpose, size_bytes))
    for place, parts in by_place.items():
        total_bytes = sum(size_bytes for _, size_bytes in parts)
        print(f"\n{place:<50}{total_bytes / GIB:8.2f} GiB")
        for purpose, size_bytes in parts:
            print(f"  {purpose:<48}{size_bytes / GIB:8.2f}")
