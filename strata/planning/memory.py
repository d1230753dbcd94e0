"""Decides what goes into VRAM, RAM or stays on the drive. `strata check` prints this plan, and a start follows it."""

from collections.abc import Iterable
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
class MemoryPlan:
    """The sizes of everything that the program itself does not fix.

    The arena is one allocation. The sequences' state and KV take it from its start on as they grow, a prefill pass
    borrows what follows their largest size, and expert slots lie over all of it.
    """

    driver_bytes: int  # VRAM that no buffer accounts for
    arena_bytes: int
    expert_cache: CacheLayout
    expert_ram_bytes: int | None  # how much of the experts RAM is to hold, or None if it holds them all
    prefix_cache: PrefixCacheLimits

    @property
    def has_little_ram(self) -> bool:
        return self.expert_ram_bytes is not None


class MemoryUse(NamedTuple):
    """One line of the table that `strata check` prints."""

    where: str
    what: str
    size_bytes: int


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


def vram_bytes(program: Program, plan: MemoryPlan) -> int:
    return plan.driver_bytes + bytes_of(program, *VRAM_KINDS) + plan.arena_bytes


def _context_bytes(card: Card) -> int:
    """Returns the size of the driver's context, which has a stack for every thread that the card can hold."""
    return _CONTEXT_BYTES + card.multiprocessors * card.threads_per_multiprocessor * STACK_BYTES


def _lay_out_expert_cache(program: Program, room: range) -> CacheLayout:
    """Fills a range of the arena with slots, so that each layer has room for the same share of its experts.

    The classes are mixed evenly, so that lending any part of the arena costs each the same.
    """
    shape = program.shape
    own_layers = program.layers[: shape.layers]
    one_expert_of_each_layer = sum(layer.slot_bytes for layer in own_layers)
    slot_bytes = {layer.slot_class: layer.slot_bytes for layer in own_layers}
    layers = {
        slot_class: tuple(number for number, layer in enumerate(own_layers) if layer.slot_class == slot_class)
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
    classes = tuple(SlotClass(slot_bytes[key], layers[key], tuple(offsets[key])) for key in slot_bytes)
    if not shape.draft_experts:
        return CacheLayout(classes)

    # The draft layer gets the same share of its experts, at the end of the arena, where no sequence reaches.
    draft_slot_bytes = program.layers[-1].slot_bytes
    all_experts_bytes = one_expert_of_each_layer * shape.experts + draft_slot_bytes * shape.draft_experts
    fair_count = shape.draft_experts * len(room) // all_experts_bytes
    count = min(fair_count, (room.stop - program.sequences_bytes) // draft_slot_bytes)
    draft_range = range(room.stop - count * draft_slot_bytes, room.stop)
    draft_class = SlotClass(draft_slot_bytes, (shape.layers,), tuple(draft_range[::draft_slot_bytes]))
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


def _vram_budget(program: Program, settings: Settings, card: Card, needed_bytes: int, name: str) -> int:
    """Returns the VRAM that may be used. Raises SetupError if that is less than is needed."""
    on_card = card.free_bytes + _context_bytes(card) - settings.vram_reserve_mib * MIB
    budget = on_card if settings.vram is None else min(on_card, int(settings.vram * GIB))
    if needed_bytes <= budget:
        return budget
    if budget == on_card:
        cause = f"{card.name} has {max(on_card, 0) / GIB:.2f} GiB to spare"
        remedy = "Close what else uses the card, pass --device cpu"
    else:
        cause = f"--vram is {settings.vram:g}"
        remedy = "Raise --vram"
    needed_gib = ceil_div(100 * needed_bytes, GIB) / 100  # This is rounded up, so that passing it is enough.
    raise SetupError(
        f"{name} needs {needed_gib} GiB of VRAM before any expert, but {cause}. {remedy}, or lower --max-context and "
        f"--parallel, which take {program.sequences_bytes / GIB:.2f} GiB of it."
    )


def plan_gpu(
    program: Program, settings: Settings, card: Card, ram_bytes: int, name: str, pass_bytes: int
) -> MemoryPlan:
    """Gives the expert cache the VRAM that the rest leaves. Raises SetupError if the rest does not fit.

    Only if every expert fits do the sequences and the `pass_bytes` of a prefill pass get room of their own.
    """
    expert_bytes = bytes_of(program, Kind.EXPERTS)
    ram_room = ram_bytes - SPARE_RAM_BYTES - bytes_of(program, Kind.SHARED)
    prefix_cache = _plan_prefix_cache(program, settings, ram_bytes, ram_room - expert_bytes)
    prefix_cache_bytes = prefix_cache.frames * program.frame_bytes
    expert_ram_bytes = _expert_ram_bytes(program, ram_room - prefix_cache_bytes)

    locked_bytes = prefix_cache_bytes + (expert_bytes if expert_ram_bytes is None else 0)
    driver_bytes = _context_bytes(card) + _CODE_BYTES + locked_bytes // _LOCKED_BYTES_PER_TABLE_BYTE
    fixed_bytes = driver_bytes + bytes_of(program, *VRAM_KINDS)
    needed_bytes = fixed_bytes + program.sequences_bytes + tower_bytes(program)
    budget = _vram_budget(program, settings, card, needed_bytes, name)

    shape = program.shape
    slot_bytes = [layer.slot_bytes for layer in program.layers]
    wanted_bytes = sum(size * len(shape.numbers(layer)) for layer, size in enumerate(slot_bytes))
    if settings.expert_cache is not None:
        wanted_bytes = min(wanted_bytes, settings.expert_cache * max(slot_bytes[: shape.layers]))
    most_arena_bytes = (budget - fixed_bytes) // abi.SLOT_UNIT * abi.SLOT_UNIT
    borrowed_bytes = max(pass_bytes, tower_bytes(program))  # The two never run at once.
    arena_bytes = min(program.sequences_bytes + borrowed_bytes + wanted_bytes, most_arena_bytes)
    expert_cache = _lay_out_expert_cache(program, range(max(arena_bytes - wanted_bytes, 0), arena_bytes))
    return MemoryPlan(driver_bytes, arena_bytes, expert_cache, expert_ram_bytes, prefix_cache)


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
        driver_bytes=0,
        arena_bytes=program.sequences_bytes,
        expert_cache=CacheLayout(),
        expert_ram_bytes=None,
        prefix_cache=_plan_prefix_cache(program, settings, ram_bytes, spare_ram_without_gpu(program, ram_bytes)),
    )


def describe(program: Program, plan: MemoryPlan, ram_bytes: int) -> list[MemoryUse]:
    """Returns a line for everything that takes any memory."""
    has_gpu = bool(plan.expert_cache.classes)
    beside_kernels = "VRAM" if has_gpu else "RAM"
    uses = [MemoryUse(beside_kernels, kind.value, bytes_of(program, kind)) for kind in VRAM_KINDS]
    for kind, part in program.sequence_ranges.items():
        uses.append(MemoryUse(beside_kernels, f"{kind.value}, at most", len(part)))
    expert_cache_bytes = plan.arena_bytes - program.sequences_bytes
    if has_gpu:
        slots = f"up to {plan.expert_cache.slots:,} of {program.shape.all_experts:,} experts"
        uses.append(MemoryUse("VRAM", f"expert cache ({slots})", expert_cache_bytes))
        uses.append(MemoryUse("VRAM", "driver, kernels and graphs (estimated)", plan.driver_bytes))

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
