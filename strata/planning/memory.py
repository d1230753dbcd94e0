"""Decides what goes into VRAM, RAM or stays on the drive. `strata check` prints this plan, and a start follows it."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import attrs

from strata.errors import SetupError
from strata.experts.slots import CacheLayout, SlotClass
from strata.kernels import abi
from strata.kernels.devices.base import STACK_BYTES, Card
from strata.kernels.sizes import GIB, MIB, ceil_div, round_up
from strata.kernels.steps import Buffer, Kind
from strata.program.program import Program
from strata.scheduling.prefix_cache import PrefixCacheLimits
from strata.settings.fields import Settings

VRAM_KINDS = (Kind.WEIGHTS, Kind.CONSTANT, Kind.SCRATCH)  # the buffers that lie in VRAM beside the arena
SPARE_RAM_BYTES = 2 * GIB  # for Python, the tokenizer and the rest of the machine

_ALIGNMENT = 256
_OVERREAD_BYTES = 32  # Kernels stage whole 16-byte words around a row.

# What the driver takes of the VRAM, as measured.
_CONTEXT_BYTES = 272 * MIB
_CODE_BYTES = 80 * MIB  # kernels, graphs, and the rounding of allocations
_LOCKED_BYTES_PER_TABLE_BYTE = 512  # Its page tables have 8 bytes for each locked page.

# By default the prefix cache gets this share of the RAM that the experts leave, within these bounds.
_PREFIX_CACHE_SHARE = 0.4
_LEAST_PREFIX_CACHE_BYTES = 2 * GIB
_MOST_PREFIX_CACHE_BYTES = 8 * GIB
_PREFIX_CACHE_SHARE_OF_LITTLE_RAM = 1 / 16  # of all the RAM, if the experts do not fit anyway


@attrs.frozen
class StagePlan:
    """The sizes of what one stage has on its card, or in RAM without one, as far as its program does not fix them.

    The arena is one allocation. The sequences' state and KV take it from its start on as they grow, a prefill pass
    borrows what follows their largest size, and expert slots lie over all of it.
    """

    driver_bytes: int  # VRAM that no buffer accounts for
    arena_bytes: int
    expert_cache: CacheLayout


class RamPlan(NamedTuple):
    """What RAM holds beside GPUs. It does not depend on them."""

    expert_bytes: int | None  # how much of the experts, or None for them all
    prefix_cache: PrefixCacheLimits


@attrs.frozen
class MemoryPlan:
    """The plans of all stages, and that of the RAM. The properties are of the stages together."""

    stages: tuple[StagePlan, ...]
    expert_ram_bytes: int | None  # how much of the experts RAM is to hold, or None if it holds them all
    prefix_cache: PrefixCacheLimits

    @property
    def has_little_ram(self) -> bool:
        return self.expert_ram_bytes is not None

    @property
    def driver_bytes(self) -> int:
        return sum(stage.driver_bytes for stage in self.stages)

    @property
    def arena_bytes(self) -> int:
        return sum(stage.arena_bytes for stage in self.stages)

    @property
    def expert_cache(self) -> CacheLayout:
        classes = tuple(slot_class for stage in self.stages for slot_class in stage.expert_cache.classes)
        return CacheLayout(classes, self.stages[-1].expert_cache.shared_range)


class MemoryUse(NamedTuple):
    """One line of the table that `strata check` prints."""

    where: str
    what: str
    size_bytes: int
    stage: int | None = None  # whose VRAM it is


def lay_out(buffers: Iterable[Buffer]) -> tuple[dict[Buffer, int], int]:
    """Returns each buffer's offset in one allocation, and the size of that allocation."""
    offsets = {}
    end = 0
    for buffer in buffers:
        offsets[buffer] = end
        end += round_up(buffer.size_bytes + _OVERREAD_BYTES, _ALIGNMENT)
    return offsets, end


def bytes_of(program: Program, *kinds: Kind) -> int:
    """Returns what a program's buffers of these kinds take together."""
    _, size_bytes = lay_out(buffer for buffer in program.buffers if buffer.kind in kinds)
    return size_bytes


def tower_bytes(program: Program) -> int:
    """Returns what the vision tower borrows of a GPU's arena: its working buffers, and room for a stage's weights."""
    if not program.tower:
        return 0
    _, working_bytes = lay_out(program.tower.working)
    return working_bytes + max(lay_out(stage.weights)[1] for stage in program.tower.stages)


def stage_vram_bytes(stage: Program, plan: StagePlan) -> int:
    return plan.driver_bytes + bytes_of(stage, *VRAM_KINDS) + plan.arena_bytes


def vram_bytes(program: Program, plan: MemoryPlan) -> int:
    """Returns the VRAM of all stages together."""
    return sum(map(stage_vram_bytes, program.stages, plan.stages))


def _context_bytes(card: Card) -> int:
    """Returns the size of the driver's context, which has a stack for every thread that the card can hold."""
    return _CONTEXT_BYTES + card.multiprocessors * card.threads_per_multiprocessor * STACK_BYTES


def _lay_out_expert_cache(program: Program, room: range) -> CacheLayout:
    """Fills a range of a stage's arena with slots, so that each layer has room for the same share of its experts.

    The classes are mixed evenly, so that lending any part of the arena costs each the same.
    """
    shape = program.shape
    own_layers = {number: program.layers[number] for number in program.own_layers}
    one_expert_of_each_layer = sum(layer.slot_bytes for layer in own_layers.values())
    slot_bytes = {layer.slot_class: layer.slot_bytes for layer in own_layers.values()}
    layers = {
        slot_class: tuple(number for number, layer in own_layers.items() if layer.slot_class == slot_class)
        for slot_class in slot_bytes
    }
    turns = []  # For each slot, how far through its class it comes, and that class.
    for slot_class, members in layers.items():
        count = min(len(members) * shape.experts, len(members) * len(room) // one_expert_of_each_layer)
        turns += [((index + 0.5) / count, slot_class) for index in range(count)]
    offsets: dict[int, list[int]] = {slot_class: [] for slot_class in slot_bytes}
    end = room.start
    for _, slot_class in sorted(turns):
        offsets[slot_class].append(end)
        end += slot_bytes[slot_class]
    classes = tuple(SlotClass(slot_bytes[key], layers[key], tuple(offsets[key]), program.stage) for key in slot_bytes)
    if not program.draft_chain:
        return CacheLayout(classes)

    # The draft layer gets the same share of its experts, at the end of the arena, where no sequence reaches.
    draft_slot_bytes = program.layers[-1].slot_bytes
    all_experts_bytes = one_expert_of_each_layer * shape.experts + draft_slot_bytes * shape.draft_experts
    fair_count = shape.draft_experts * len(room) // all_experts_bytes
    count = min(fair_count, (room.stop - program.sequences_bytes) // draft_slot_bytes)
    draft_range = range(room.stop - count * draft_slot_bytes, room.stop)
    draft_class = SlotClass(draft_slot_bytes, (shape.layers,), tuple(draft_range[::draft_slot_bytes]), program.stage)
    return CacheLayout((*classes, draft_class), draft_range if draft_range.start < end else range(0))


def _plan_prefix_cache(program: Program, settings: Settings, ram_bytes: int, spare_bytes: int) -> PrefixCacheLimits:
    """`spare_bytes` is what the model leaves of the RAM, and is negative if the model does not fit."""
    if settings.conversation_cache_mib is not None:
        budget = settings.conversation_cache_mib * MIB
        if budget > ram_bytes:
            raise SetupError(f"--conversation-cache-mib exceeds the {ram_bytes // MIB} MiB of free RAM. Lower it.")
    elif spare_bytes < 0:
        budget = int(_PREFIX_CACHE_SHARE_OF_LITTLE_RAM * ram_bytes)
    else:
        share = max(int(_PREFIX_CACHE_SHARE * spare_bytes), _LEAST_PREFIX_CACHE_BYTES)
        budget = min(share, _MOST_PREFIX_CACHE_BYTES, spare_bytes)
    if not program.page_bytes or not settings.prompt_cache:
        return PrefixCacheLimits()

    state_frames = ceil_div(program.slot_bytes, program.page_bytes)
    conversations = settings.conversation_cache_slots
    # Each checkpoint, and the one being made, has its state and an unfinished page to itself.
    frames_of_a_conversation = program.limits.pages + (settings.prompt_cache + 1) * (state_frames + 1)
    frames = min(budget // program.frame_bytes, conversations * frames_of_a_conversation)
    return PrefixCacheLimits(frames, state_frames, settings.prompt_cache, conversations)


def _expert_ram_bytes(program: Program, room_bytes: int) -> int | None:
    if bytes_of(program, Kind.EXPERTS) <= room_bytes:
        return None
    # A prefill pass reads up to a layer's experts before any is dropped.
    largest_expert_bytes = max(layer.slot_bytes for layer in program.layers[: program.shape.layers])
    return max(room_bytes - program.shape.experts * largest_expert_bytes, 0)


def plan_ram(program: Program, settings: Settings, ram_bytes: int) -> RamPlan:
    """Divides the RAM between the experts and the prefix cache, for a model that runs on GPUs."""
    ram_room = ram_bytes - SPARE_RAM_BYTES - bytes_of(program, Kind.SHARED)
    prefix_cache = _plan_prefix_cache(program, settings, ram_bytes, ram_room - bytes_of(program, Kind.EXPERTS))
    return RamPlan(_expert_ram_bytes(program, ram_room - prefix_cache.frames * program.frame_bytes), prefix_cache)


def driver_bytes(program: Program, card: Card, ram: RamPlan) -> int:
    """Returns the VRAM that the driver takes on a card. Each card maps all the RAM that is locked for the model."""
    locked_bytes = ram.prefix_cache.frames * program.frame_bytes
    if ram.expert_bytes is None:
        locked_bytes += bytes_of(program, Kind.EXPERTS)
    return _context_bytes(card) + _CODE_BYTES + locked_bytes // _LOCKED_BYTES_PER_TABLE_BYTE


def _spare_vram_bytes(settings: Settings, card: Card) -> int:
    return card.free_bytes + _context_bytes(card) - settings.vram_reserve_mib * MIB


def vram_budget(settings: Settings, stage: int, card: Card) -> int:
    """Returns the VRAM that a stage may use on this card."""
    cap_gib = settings.vram_cap_gib(stage)
    on_card = _spare_vram_bytes(settings, card)
    return on_card if cap_gib is None else min(on_card, int(cap_gib * GIB))


def _too_little_vram(stage: Program, settings: Settings, card: Card, needed_bytes: int, name: str) -> SetupError:
    on_card = _spare_vram_bytes(settings, card)
    if vram_budget(settings, stage.stage, card) == on_card:
        cause = f"{card.name} has {max(on_card, 0) / GIB:.2f} GiB to spare"
        remedy = "Close what else uses the card, pass --device cpu"
    else:
        cause = f"--vram is {settings.vram_cap_gib(stage.stage):g}"
        remedy = "Raise --vram"
    where = f" on GPU {card.number}, for {describe_layers(stage)}," if stage.limits.split else ""
    needed_gib = ceil_div(100 * needed_bytes, GIB) / 100  # This is rounded up, so that passing it is enough.
    return SetupError(
        f"{name} needs {needed_gib} GiB of VRAM{where} before any expert, but {cause}. {remedy}, or lower "
        f"--max-context and --parallel, which take {stage.sequences_bytes / GIB:.2f} GiB of it."
    )


def describe_layers(stage: Program) -> str:
    layers = stage.own_layers
    return f"layers {layers[0]} to {layers[-1]}" if len(layers) > 1 else f"layer {layers[0]}"


def plan_gpus(
    program: Program, settings: Settings, cards: Sequence[Card], ram_bytes: int, name: str, pass_bytes: Sequence[int]
) -> MemoryPlan:
    """Gives each stage's expert cache the VRAM that the rest leaves. Raises SetupError if the rest does not fit.

    Only if every expert of a stage fits do its sequences and its `pass_bytes` for a prefill pass get room of their own.
    """
    ram = plan_ram(program, settings, ram_bytes)
    plans = []
    for stage, card, own_pass_bytes in zip(program.stages, cards, pass_bytes, strict=True):
        own_driver_bytes = driver_bytes(program, card, ram)
        fixed_bytes = own_driver_bytes + bytes_of(stage, *VRAM_KINDS)
        needed_bytes = fixed_bytes + stage.sequences_bytes + tower_bytes(stage)
        budget = vram_budget(settings, stage.stage, card)
        if needed_bytes > budget:
            raise _too_little_vram(stage, settings, card, needed_bytes, name)

        wanted_bytes = _wanted_cache_bytes(stage, settings)
        most_arena_bytes = (budget - fixed_bytes) // abi.SLOT_UNIT * abi.SLOT_UNIT
        borrowed_bytes = max(own_pass_bytes, tower_bytes(stage))  # The two never run at once.
        arena_bytes = min(stage.sequences_bytes + borrowed_bytes + wanted_bytes, most_arena_bytes)
        expert_cache = _lay_out_expert_cache(stage, range(max(arena_bytes - wanted_bytes, 0), arena_bytes))
        plans.append(StagePlan(own_driver_bytes, arena_bytes, expert_cache))
    return MemoryPlan(tuple(plans), ram.expert_bytes, ram.prefix_cache)


def _wanted_cache_bytes(stage: Program, settings: Settings) -> int:
    """Returns the size of all of a stage's experts, or its layers' share of --expert-cache."""
    all_bytes = stage.expert_bytes(stage.cached_layers)
    if settings.expert_cache is None:
        return all_bytes
    layers = stage.shape.layers
    slots = settings.expert_cache * len(stage.own_layers) // layers
    return min(all_bytes, slots * max(layer.slot_bytes for layer in stage.layers[:layers]))


def _working_ram_bytes(program: Program) -> int:
    return program.sequences_bytes + bytes_of(program, Kind.SCRATCH, Kind.SHARED)


def spare_ram_without_gpu(program: Program, ram_bytes: int) -> int:
    """Returns the RAM that a model leaves when it runs on the CPU with its context full. That may be negative."""
    return ram_bytes - SPARE_RAM_BYTES - _working_ram_bytes(program) - bytes_of(program, Kind.WEIGHTS, Kind.EXPERTS)


def plan_cpu(program: Program, settings: Settings, ram_bytes: int, name: str) -> MemoryPlan:
    """The weights are read where the file is mapped, so only the rest must fit. Raises SetupError if it does not."""
    needed_bytes = _working_ram_bytes(program)
    if needed_bytes > ram_bytes:
        raise SetupError(
            f"{name} needs {needed_bytes / GIB:.2f} GiB of RAM beside its weights, but {ram_bytes / GIB:.2f} GiB are "
            "available. Lower --max-context or --parallel."
        )
    return MemoryPlan(
        stages=(StagePlan(driver_bytes=0, arena_bytes=program.sequences_bytes, expert_cache=CacheLayout()),),
        expert_ram_bytes=None,
        prefix_cache=_plan_prefix_cache(program, settings, ram_bytes, spare_ram_without_gpu(program, ram_bytes)),
    )


def _describe_stage(stage: Program, plan: StagePlan) -> list[MemoryUse]:
    sizes = {kind.value: bytes_of(stage, kind) for kind in VRAM_KINDS}
    sizes |= {f"{kind.value}, at most": len(part) for kind, part in stage.sequence_ranges.items()}
    if not plan.expert_cache.classes:
        return [MemoryUse("RAM", what, size_bytes) for what, size_bytes in sizes.items()]
    experts = sum(len(stage.shape.numbers(layer)) for layer in stage.cached_layers)
    slots = f"up to {plan.expert_cache.slots:,} of {experts:,} experts"
    sizes[f"expert cache ({slots})"] = plan.arena_bytes - stage.sequences_bytes
    sizes["driver, kernels and graphs (estimated)"] = plan.driver_bytes
    return [MemoryUse("VRAM", what, size_bytes, stage.stage) for what, size_bytes in sizes.items()]


def describe(program: Program, plan: MemoryPlan, ram_bytes: int) -> list[MemoryUse]:
    """Returns a line for everything that takes any memory."""
    uses = [use for stage_uses in map(_describe_stage, program.stages, plan.stages) for use in stage_uses]
    expert_cache_bytes = plan.arena_bytes - program.sequences_bytes

    far_bytes = program.far_pages.size_bytes
    uses.append(MemoryUse("RAM", Kind.SHARED.value, bytes_of(program, Kind.SHARED) - far_bytes))
    uses.append(MemoryUse("RAM", Kind.KV.value, far_bytes))
    uses.append(MemoryUse("RAM", "stored conversations, at most", plan.prefix_cache.frames * program.frame_bytes))

    expert_bytes = bytes_of(program, Kind.EXPERTS)
    if plan.expert_ram_bytes is None:
        room_bytes = ram_bytes - SPARE_RAM_BYTES - sum(use.size_bytes for use in uses if use.where == "RAM")
        in_ram = min(expert_bytes, max(room_bytes, 0))
        on_drive = expert_bytes - in_ram
    else:
        in_ram = plan.expert_ram_bytes
        on_drive = max(expert_bytes - in_ram - expert_cache_bytes, 0)
    uses.append(MemoryUse("RAM", "experts", in_ram))
    uses.append(MemoryUse("RAM", f"{Kind.TOWER.value}, where there is room", bytes_of(program, Kind.TOWER)))
    uses.append(MemoryUse("drive", "experts that RAM cannot hold", on_drive))
    uses.append(MemoryUse("drive", Kind.FILE.value, bytes_of(program, Kind.FILE)))
    return [use for use in uses if use.size_bytes]
