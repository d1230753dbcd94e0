"""Works out how each published file would fit this machine, and recommends one of Flash-Next's.

The plans are made by the code that plans a start, from the headers that published.py describes. As at a start, the
draft layer is left out where it does not fit.
"""

from collections.abc import Sequence

import attrs

from strata.errors import SetupError
from strata.files.shards import ModelFiles
from strata.kernels.devices.base import Card
from strata.kernels.steps import Kind
from strata.planning import fitting, flash_next, memory
from strata.planning.fitting import Fitter
from strata.planning.published import RANKED, FlashNextFile, Published
from strata.settings.fields import SHORTEST_DEFAULT_CONTEXT, Settings

_SHORTEST_CONTEXT = 4096  # a file that does not fit even with this is of no use


@attrs.frozen(kw_only=True)
class Placement:
    """Where a file's bytes would go, at one length of the context."""

    uses: list[memory.MemoryUse]
    cached_share: float  # the share of the experts that the VRAM of all cards can hold
    fits_ram: bool
    has_draft_layer: bool
    lacks_room_for_prefill: bool  # prompts would go through decode windows, which is slow

    def bytes_in(self, place: str) -> int:
        """Returns the total for "VRAM", "RAM" or "drive"."""
        return sum(use.size_bytes for use in self.uses if use.where == place)

    @property
    def vram_bytes_by_card(self) -> list[int]:
        stages = sorted({use.stage for use in self.uses if use.stage is not None})
        return [sum(use.size_bytes for use in self.uses if use.stage == stage) for stage in stages]


@attrs.frozen(kw_only=True)
class Fit:
    """How one published file suits this machine."""

    file: Published
    size_bytes: int  # with the draft layer; an estimate, if the file has no published size
    wants_draft_layer: bool  # the model has one, and the settings do not turn it off
    longest_context: int | None  # the model's own, halved until it fits; None if no length does
    placement: Placement | SetupError  # at the context that the settings ask for; the error is that of a start


def fit(file: Published, settings: Settings, cards: tuple[Card, ...], ram_bytes: int) -> Fit:
    """Plans a file for the cards, or without any for the CPU. The settings' context must not exceed the model's."""
    context = settings.max_context or SHORTEST_DEFAULT_CONTEXT
    fitter = Fitter(file.header(), settings, cards, ram_bytes)
    draft = file.draft_header() if settings.wants_draft_layer else None
    try:
        placement: Placement | SetupError = _plan(fitter, context, file.context, draft)
    except SetupError as error:
        placement = error
    size_bytes = file.size_bytes or _tensor_bytes(fitter.files)
    if draft:
        size_bytes += _tensor_bytes(draft)
    used_draft = draft if isinstance(placement, Placement) and placement.has_draft_layer else None
    longest_context = _longest_context(fitter, file.context, used_draft)
    return Fit(
        file=file,
        size_bytes=size_bytes,
        wants_draft_layer=draft is not None,
        longest_context=longest_context,
        placement=placement,
    )


def _tensor_bytes(files: ModelFiles) -> int:
    return sum(tensor.size_bytes for tensor in files.tensors.values())


def _plan(fitter: Fitter, context: int, trained_context: int, draft: ModelFiles | None) -> Placement:
    try:
        planned = fitter.fit(context, draft)
    except SetupError:
        if draft is None:
            raise
        return _plan(fitter, context, trained_context, draft=None)
    if not fitter.settings.max_context:
        planned = fitter.with_longest_context(planned, trained_context, draft)
    return _placement(fitter, planned)


def _longest_context(fitter: Fitter, trained_context: int, draft: ModelFiles | None) -> int | None:
    context = trained_context
    while context >= _SHORTEST_CONTEXT:
        try:
            fitter.fit(context, draft)
        except SetupError:
            context //= 2
        else:
            return context
    return None


def _placement(fitter: Fitter, planned: fitting.Fit) -> Placement:
    program = planned.program
    plan = planned.plan
    uses = memory.describe(program, plan, fitter.ram_bytes)
    # The n-gram table stays on the drive by design. Anything else there is what RAM could not hold.
    overflows_ram = any(use.where == "drive" and use.what != Kind.FILE.value for use in uses)
    return Placement(
        uses=uses,
        cached_share=plan.expert_cache.slots / program.shape.all_experts,
        fits_ram=not plan.has_little_ram and not overflows_ram,
        has_draft_layer=program.shape.draft_experts > 0,
        lacks_room_for_prefill=bool(fitter.cards) and fitter.settings.pass_rows > 0 and not planned.prefills,
    )


def recommend(fits: Sequence[Fit]) -> str:
    """Returns the advice that ends `strata models`. It chooses among RANKED, of which `fits` must have some."""
    ranked = [fit for fit in fits if fit.file in RANKED]
    loading = [(fit.file, fit.placement) for fit in ranked if isinstance(fit.placement, Placement)]
    with_prefill = [(file, placement) for file, placement in loading if not placement.lacks_room_for_prefill]
    usable = with_prefill or loading

    in_ram = [file for file, placement in usable if placement.fits_ram]
    if in_ram:
        return _advice(in_ram[0], "the largest of ISTA's files whose experts fit in RAM")
    complete = [file for file, _ in usable if _has_every_expert(file)]
    if complete:
        return _advice(complete[-1], "the smallest with every expert. RAM cannot hold them all, so it will be slower")
    refusals = [fit.placement for fit in ranked if _has_every_expert(fit.file)]
    return f"None is recommended. {refusals[-1]}"


def _has_every_expert(file: Published) -> bool:
    return isinstance(file, FlashNextFile) and file.quant.experts == flash_next.EXPERTS


def _advice(file: Published, reason: str) -> str:
    return f"Recommended: {file.name}, {reason}.\n  strata serve -m {file.repo}:{file.name}"
