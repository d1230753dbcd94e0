"""The lines that `strata check` and each start give: what runs where, and every choice, on or off, with its reason."""

from strata.kernels.sizes import MIB, ceil_div
from strata.planning.blueprint import Blueprint
from strata.settings.fields import Settings
from strata.settings.rules import flag


def _prefix_cache(blueprint: Blueprint) -> str:
    limits = blueprint.plan.prefix_cache
    if limits.frames > limits.state_frames:
        mib = ceil_div(limits.frames * blueprint.program.frame_bytes, MIB)
        return f"{mib:,} MiB of RAM, for up to {limits.conversations} with {limits.checkpoints} checkpoints each"
    for name in ("prompt_cache", "conversation_cache_slots", "conversation_cache_mib"):
        if getattr(blueprint.settings, name) == 0:
            return f"off ({flag(name)} 0)"
    return "off (too little RAM)"


def _dependent_launch(blueprint: Blueprint) -> str:
    overlapping = [f"GPU {stage.card.number}" for stage in blueprint.stages if blueprint.overlaps_kernels(stage)]
    if overlapping:
        return "on" if len(overlapping) == len(blueprint.stages) else f"on for {' and '.join(overlapping)}"
    return "off (it needs sm_90)" if blueprint.settings.dependent_launch else "off (--dependent-launch 0)"


def _lossy_routing(settings: Settings) -> str:
    names = ("route_tail_skip", "route_resident")
    in_use = [f"{flag(name)} {getattr(settings, name)}" for name in names if getattr(settings, name)]
    return ", ".join(in_use) or "off"


def describe_choices(blueprint: Blueprint) -> list[str]:
    settings = blueprint.settings
    reasons = blueprint.reasons
    shape = blueprint.program.shape
    limits = blueprint.program.limits
    lines = [
        f"{blueprint.files.name}: {shape.layers} layers of {shape.experts} experts, context {limits.context:,}, "
        f"{limits.kv} KV, {limits.slots} at once; on {reasons.hardware}",
        *(f"cards: {remark}" for remark in reasons.cards),
        f"drafts: {reasons.drafts}",
        f"prompts: {reasons.prefill}",
        f"pictures: {reasons.pictures}",
        f"conversation store: {_prefix_cache(blueprint)}",
    ]
    if not blueprint.has_gpu:
        return lines
    sharing = "by layer" if settings.expert_cache_per_layer else "shared by size"
    share = "follows the measured speeds" if settings.pcie_frac is None else f"{settings.pcie_frac:g} (--pcie-frac)"
    return [
        *lines,
        f"expert cache: {blueprint.plan.expert_cache.slots:,} slots, {sharing}, filled from {reasons.profile}",
        f"PCIe share: {share}",
        "swaps: overlapped, for as long as each saves more time than it costs",
        f"dependent launch: {_dependent_launch(blueprint)}",
        f"lossy routing: {_lossy_routing(settings)}",
    ]
