"""`strata check`: plans a start without loading the model, and shows where each byte would go."""

from strata.api.cli.self_test import report_self_test
from strata.kernels.sizes import GIB
from strata.planning import memory
from strata.planning.blueprint import Blueprint, make_blueprint
from strata.planning.calibration import calibrated
from strata.planning.card import Gpus, find_hardware, imagined_hardware
from strata.planning.model_files import gather
from strata.planning.summary import describe_choices
from strata.settings.configuration import Configuration, describe


def check(configuration: Configuration, gpus: Gpus) -> None:
    """Prints the plan, or raises the SetupError that a start would. A model from the hub is downloaded first."""
    if configuration.settings.self_test:
        report_self_test(configuration, gpus)
        return
    settings = configuration.settings
    path = gather(configuration.service.model, settings)
    blueprint = make_blueprint(path, settings, find_hardware(settings, gpus))
    preview = None
    if settings.vram is not None and not blueprint.has_gpu:
        preview = make_blueprint(path, settings, imagined_hardware(settings))
    blueprint, configuration = calibrated(blueprint, configuration)
    print(*describe_choices(blueprint), sep="\n")
    print("\nSettings")
    for name, given in configuration.values.items():
        print(f"  {describe(name, given)}")

    _print_memory(blueprint)
    if preview:
        print(f"\nOn {preview.reasons.hardware}, --vram {settings.spelled_vram} would be used like this:")
        _print_memory(preview)
    print("\nIt will load.")


def _print_memory(blueprint: Blueprint) -> None:
    """Prints the total for each place, such as a card's VRAM, and under it what takes how much of that place."""
    by_place: dict[str, list[tuple[str, int]]] = {}
    for use in memory.describe(blueprint.program, blueprint.plan, blueprint.ram_bytes):
        place = use.where
        if use.stage is not None and len(blueprint.stages) > 1:
            stage = blueprint.stages[use.stage]
            place += f" of GPU {stage.card.number}, with {memory.describe_layers(stage.program)}"
        by_place.setdefault(place, []).append((use.what, use.size_bytes))
    for place, parts in by_place.items():
        total_bytes = sum(size_bytes for _, size_bytes in parts)
        print(f"\n{place:<50}{total_bytes / GIB:8.2f} GiB")
        for purpose, size_bytes in parts:
            print(f"  {purpose:<48}{size_bytes / GIB:8.2f}")
