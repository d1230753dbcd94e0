"""Where each byte goes. `strata check` prints this plan, and the start follows it."""

from collections.abc import Iterable

import attrs

from strata.errors import SetupError
from strata.kernels.abi import C
from strata.kernels.launch.base import STACK_BYTES, Card
from strata.kernels.sizes import GIB, MIB, ceil_div, round_up
from strata.kernels.steps import Buffer, Kind
from strata.program.program import Program
from strata.scheduling.prefix_store import StoreLimits
from strata.settings.fields import Settings

VRAM_KINDS = (Kind.WEIGHTS, Kind.CONSTANT, Kind.SCRATCH)
_ALIGNMENT, _OVERREAD = 256, 32  # kernels stage whole 16-byte words around a row
_CODE_BYTES = 80 * MIB  # kernels, graphs, and the rounding of allocations
_SPARE_RAM_BYTES = 2 * GIB  # for Python, the tokenizer and the rest of the machine


@attrs.frozen
class SlotClass:
    """The slots of the arena that hold experts of one size."""

    slot_bytes: int
    layers: tuple[int, ...]
    offsets: tuple[int, ...]


@attrs.frozen
class MemoryPlan:
    driver_bytes: int  # VRAM that no buffer accounts for
    arena_bytes: int  # the sequences' state and KV from its start on, and the slots of the classes up to its end
    classes: tuple[SlotClass, ...]
    cached_bytes: int | None  # of experts in the file cache, if RAM cannot hold them all
    store: StoreLimits = attrs.Factory(StoreLimits)
    shared_stretch: range = range(0)  # of the arena, where the last class, the draft layer's, lies over the others

    @property
    def slots(self) -> int:
        return sum(len(c.offsets) for c in self.classes)


def lay_out(buffers: Iterable[Buffer]) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset in one allocation, and the size of that."""
    offsets, end = {}, 0
    for buffer in buffers:
        offsets[buffer] = end
        end += round_up(buffer.size_bytes + _OVERREAD, _ALIGNMENT)
    return offsets, end


def bytes_of(program: Program, *kinds: Kind) -> int:
    return lay_out(buffer for buffer in program.buffers if buffer.kind in kinds)[1]


def vram_bytes(program: Program, plan: MemoryPlan) -> int:
    return plan.driver_bytes + bytes_of(program, *VRAM_KINDS) + plan.arena_bytes


def _context_bytes(card: Card) -> int:
    """The driver's context: a fixed part, and a stack for every thread that the card can hold."""
    return 272 * MIB + card.multiprocessors * card.threads_per_multiprocessor * STACK_BYTES


def _slot_classes(program: Program, start: int, end: int) -> tuple[tuple[SlotClass, ...], range]:
    """Gives each layer the same share of its experts. The classes are mixed evenly, so that any stretch of the arena
    can be given up at the same loss to each. Also returns the stretch where the draft layer's lies over the others."""
    shape, own, room = program.shape, program.layers[: program.shape.layers], end - start
    one_in_each = sum(layer.slot_bytes for layer in own)
    sizes = {layer.slot_class: layer.slot_bytes for layer in own}
    layers = {c: tuple(i for i, layer in enumerate(own) if layer.slot_class == c) for c in sizes}
    counts = {c: min(len(layers[c]) * shape.experts, len(layers[c]) * room // one_in_each) for c in sizes}
    offsets, at = {c: list[int]() for c in sizes}, start
    for _, c in sorted(((n + 0.5) / count, c) for c, count in counts.items() for n in range(count)):
        offsets[c].append(at)
        at += sizes[c]
    classes = tuple(SlotClass(sizes[c], layers[c], tuple(offsets[c])) for c in sizes)
    if not shape.draft_experts:
        return classes, range(0)
    size, count = program.layers[-1].slot_bytes, shape.draft_experts
    count = min(count * room // (one_in_each * shape.experts + size * count), (end - program.sequences_bytes) // size)
    stretch = range(end - count * size, end)
    return (
        *classes,
        SlotClass(size, (shape.layers,), tuple(stretch[::size])),
    ), stretch if stretch.start < at else range(0)


def _store(program: Program, settings: Settings, ram_bytes: int, spare_bytes: int) -> StoreLimits:
    """By default it takes no RAM that the experts need, unless they do not fit anyway."""
    if settings.conversation_cache_mib is not None:
        budget = settings.conversation_cache_mib * MIB
        if budget > ram_bytes:
            raise SetupError(f"--conversation-cache-mib exceeds the {ram_bytes // MIB} MiB of free RAM. Lower it.")
    elif spare_bytes < 0:
        budget = ram_bytes // 16
    else:
        budget = min(spare_bytes, max(2 * GIB, 2 * spare_bytes // 5), 8 * GIB)
    if not (program.page_bytes and settings.prompt_cache):
        return StoreLimits()
    state_blocks, conversations = ceil_div(program.slot_bytes, program.page_bytes), settings.conversation_cache_slots
    most = conversations * (program.limits.pages + (settings.prompt_cache + 1) * (state_blocks + 1))
    return StoreLimits(min(budget // program.block_bytes, most), state_blocks, settings.prompt_cache, conversations)


def _cached_bytes(program: Program, room: int) -> int | None:
    """A prompt pass reads up to a layer's experts before any is dropped."""
    layer_bytes = program.shape.experts * max(layer.slot_bytes for layer in program.layers[: program.shape.layers])
    return None if bytes_of(program, Kind.EXPERTS) <= room else max(room - layer_bytes, 0)


def plan_gpu(
    program: Program, settings: Settings, card: Card, ram_bytes: int, name: str, pass_bytes: int
) -> MemoryPlan:
    """Gives the experts what the rest leaves, and prompt passes room of their own only if some is left then.

    Raises SetupError if the rest does not fit.
    """
    room, expert_bytes = ram_bytes - _SPARE_RAM_BYTES - bytes_of(program, Kind.SHARED), bytes_of(program, Kind.EXPERTS)
    store = _store(program, settings, ram_bytes, room - expert_bytes)
    cached_bytes = _cached_bytes(program, room - store.blocks * program.block_bytes)
    locked_bytes = (cached_bytes is None) * expert_bytes + store.blocks * program.block_bytes
    driver_bytes = _context_bytes(card) + _CODE_BYTES + locked_bytes // 512  # 8 bytes for each page
    fixed_bytes, sequences_bytes = driver_bytes + bytes_of(program, *VRAM_KINDS), program.sequences_bytes
    needed = fixed_bytes + sequences_bytes
    on_card = card.free_bytes + _context_bytes(card) - settings.vram_reserve_mib * MIB
    budget = on_card if settings.vram is None else min(on_card, int(settings.vram * GIB))
    if needed > budget:
        cause, remedy = (
            (
                f"{card.name} has {max(on_card, 0) / GIB:.2f} GiB to spare",
                "Close what else uses the card, pass --device cpu",
            )
            if budget == on_card
            else (f"--vram is {settings.vram:g}", "Raise --vram")
        )
        raise SetupError(
            f"{name} needs {round_up(100 * needed, GIB) // GIB / 100} GiB of VRAM before any expert, but {cause}. "
            f"{remedy}, or lower --max-context and --parallel, which take {sequences_bytes / GIB:.2f} GiB of it."
        )

    shape, sizes = program.shape, [layer.slot_bytes for layer in program.layers]
    wanted = sum(size * len(shape.numbers(layer)) for layer, size in enumerate(sizes))
    if settings.expert_cache is not None:
        wanted = min(wanted, settings.expert_cache * max(sizes[: shape.layers]))
    end = min(sequences_bytes + pass_bytes + wanted, (budget - fixed_bytes) // C.SLOT_UNIT * C.SLOT_UNIT)
    classes, shared_stretch = _slot_classes(program, max(end - wanted, 0), end)
    return MemoryPlan(driver_bytes, end, classes, cached_bytes, store, shared_stretch)


def plan_cpu(program: Program, settings: Settings, ram_bytes: int, name: str) -> MemoryPlan:
    """Weights are read where the file is mapped, so only the rest must fit."""
    needed = program.sequences_bytes + bytes_of(program, Kind.SCRATCH, Kind.SHARED)
    if needed > ram_bytes:
        raise SetupError(
            f"{name} needs {needed / GIB:.2f} GiB of RAM beside its weights, but {ram_bytes / GIB:.2f} GiB are "
            "available. Lower --max-context or --parallel."
        )
    spare_bytes = ram_bytes - _SPARE_RAM_BYTES - needed - bytes_of(program, Kind.WEIGHTS, Kind.EXPERTS)
    return MemoryPlan(0, program.sequences_bytes, (), None, _store(program, settings, ram_bytes, spare_bytes))


def describe(program: Program, plan: MemoryPlan, ram_bytes: int) -> list[tuple[str, str, int]]:
    """Rows of (where, what, bytes)."""
    where, stretches = "VRAM" if plan.classes else "RAM", program.stretches
    rows = [(where, kind.value, bytes_of(program, kind)) for kind in VRAM_KINDS]
    rows += [(where, f"{kind.value}, at most", len(stretch)) for kind, stretch in stretches.by_kind().items()]
    cache_bytes, far_bytes = plan.arena_bytes - program.sequences_bytes, program.far_pages.size_bytes
    experts, expert_bytes = program.shape.all_experts, bytes_of(program, Kind.EXPERTS)
    if plan.classes:
        rows.append(("VRAM", f"expert cache (up to {plan.slots:,} of {experts:,} experts)", cache_bytes))
        rows.append(("VRAM", "driver, kernels and graphs (estimated)", plan.driver_bytes))
    rows += [("RAM", Kind.SHARED.value, bytes_of(program, Kind.SHARED) - far_bytes), ("RAM", Kind.KV.value, far_bytes)]
    rows.append(("RAM", "stored conversations, at most", plan.store.blocks * program.block_bytes))
    in_ram = max(
        0, min(expert_bytes, ram_bytes - _SPARE_RAM_BYTES - sum(size for where, _, size in rows if where == "RAM"))
    )
    on_drive = expert_bytes - in_ram
    if plan.cached_bytes is not None:
        in_ram, on_drive = plan.cached_bytes, max(expert_bytes - plan.cached_bytes - cache_bytes, 0)
    rows += [("RAM", "experts", in_ram), ("drive", "experts that RAM cannot hold", on_drive)]
    return [row for row in (*rows, ("drive", Kind.FILE.value, bytes_of(program, Kind.FILE))) if row[2]]
