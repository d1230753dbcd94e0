"""The lines that `strata check` and each start give: what runs where, and every choice, on or off, with its reason."""

from strata.kernels.sizes import MIB, ceil_div
from strata.planning.blueprint import Blueprint
from strata.settings.rules import flag


def _store(blueprint: Blueprint) -> str:
    store, settings = blueprint.plan.store, blueprint.settings
    names = "prompt_cache", "conversation_cache_slots", "conversation_cache_mib"
    if store.blocks <= store.state_blocks:
        return f"off ({next((f'{flag(name)} 0' for name in names if getattr(settings, name) == 0), 'too little RAM')})"
    mib = ceil_div(store.blocks * blueprint.program.block_bytes, MIB)
    return f"{mib:,} MiB of RAM, for up to {store.conversations} with {store.checkpoints} checkpoints each"


def describe_choices(blueprint: Blueprint) -> list[str]:
    settings, shape, limits = blueprint.settings, blueprint.program.shape, blueprint.program.limits
    lines = [
        f"{blueprint.files.name}: {shape.layers} layers of {shape.experts} experts, context {limits.context:,}, "
        f"{limits.kv} KV, {limits.slots} at once; on {blueprint.hardware}",
        f"drafts: {blueprint.drafts}",
        f"prompts: {blueprint.prompts}",
        f"conversation store: {_store(blueprint)}",
    ]
    if not blueprint.device:
        return lines
    lossy = {flag(name): getattr(settings, name) for name in ("route_tail_skip", "route_resident")}
    sharing = "by layer" if settings.expert_cache_per_layer else "shared by size"
    share = "follows the measured speeds" if settings.pcie_frac is None else f"{settings.pcie_frac:g} (--pcie-frac)"
    no_overlap = "off (it needs sm_90)" if settings.dependent_launch else "off (--dependent-launch 0)"
    return [
        *lines,
        f"expert cache: {blueprint.plan.slots:,} slots, {sharing}, filled from {blueprint.profile_source}",
        f"PCIe share: {share}",
        "swaps: overlapped, for as long as each saves more time than it costs",
        f"dependent launch: {'on' if blueprint.overlaps_kernels else no_overlap}",
        f"lossy routing: {', '.join(f'{name} {value}' for name, value in lossy.items() if value) or 'off'}",
    ]
