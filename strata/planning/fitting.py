"""Fits a model to a machine: traces its program for some context and draft layer, and plans that program's memory.

The default context is found here, by trying.
"""

import bisect
import contextlib
import operator

import attrs

from strata import architectures
from strata.errors import SetupError
from strata.files.shards import ModelFiles
from strata.kernels import abi
from strata.kernels.devices.base import Card
from strata.kernels.sizes import MIB, ceil_div
from strata.planning import memory
from strata.planning.graphs import CAPACITIES
from strata.planning.memory import MemoryPlan
from strata.planning.passes import SPLIT_PASS_ROWS, PassPlanner
from strata.planning.split import SplitPlanner
from strata.program.prefill import PrefillProgram, record_prefill
from strata.program.program import Limits, Program
from strata.settings.fields import (
    DEFAULT_PICTURE_TOKENS_ON_CPU,
    DEFAULT_PICTURE_TOKENS_ON_GPU,
    LONGEST_DEFAULT_CONTEXT,
    Settings,
)

_CONTEXT_STEP = 16384  # The default context is a multiple of this, or the model's own.
_NEGLIGIBLE_RAM_BYTES = 64 * MIB
_MOST_CACHED_FOR_PREFETCH = 0.8  # With a larger share of the experts in VRAM, guessing costs more than it saves.


@attrs.frozen
class Fit:
    """A program, and the memory that it gets."""

    program: Program
    plan: MemoryPlan
    prefills: tuple[PrefillProgram, ...]  # of each stage, or none if prompts are read through windows
    prefill_summary: str  # how prompts are read, and why
    full_pass_bytes: tuple[int, ...]  # what the longest pass borrows of each stage


@attrs.frozen
class Fitter:
    """One model, its settings, and the cards that it is to run on, if any."""

    files: ModelFiles
    settings: Settings
    cards: tuple[Card, ...]
    ram_bytes: int
    tower: ModelFiles | None = None

    def fit(self, context: int, draft: ModelFiles | None) -> Fit:
        """Raises SetupError if the files cannot be used, or the memory is too small."""
        limits = self._limits(context)
        if len(self.cards) > 1:
            limits = attrs.evolve(limits, split=self.split_planner(context, draft).choose(self.cards))
        if limits.prefetch_blocks:
            with contextlib.suppress(SetupError):  # The model may still fit without the prefetcher's buffers.
                fit = self._fit_within(limits, draft)
                if _fetches_often(fit):
                    return fit
        return self._fit_within(attrs.evolve(limits, prefetch_blocks=0), draft)

    def split_planner(self, context: int, draft: ModelFiles | None) -> SplitPlanner:
        """Returns what judges the splits of this model, over these cards or others."""
        program = self._trace(self._limits(context), draft)
        least_pass_bytes = 0
        if rows := self.settings.pass_rows:
            least_pass_bytes = PassPlanner(program, record_prefill(program, self.cards[0]), rows).least_bytes
        return SplitPlanner(program, self.settings, self.ram_bytes, least_pass_bytes)

    def _trace(self, limits: Limits, draft: ModelFiles | None) -> Program:
        weights = architectures.read_weights(self.files)
        if draft:
            weights.add_draft(draft)
        if self.tower:
            weights.add_tower(self.tower)
        return architectures.trace(weights, limits)

    def _fit_within(self, limits: Limits, draft: ModelFiles | None) -> Fit:
        program = self._trace(limits, draft)
        if self.cards:
            return self._fit_to_gpus(program)
        plan = memory.plan_cpu(program, self.settings, self.ram_bytes, str(self.files.path))
        return Fit(program, plan, prefills=(), prefill_summary="through windows", full_pass_bytes=(0,))

    def _limits(self, context: int) -> Limits:
        settings = self.settings
        limits = Limits(
            rows=abi.MAX_ROWS,
            slots=settings.parallel,
            context=context,
            kv=settings.kv,
            drafts=settings.drafts,
            draft_min_p=settings.spec_min_p,
            picture_tokens=self._picture_tokens(),
        )
        if not self.cards:
            return limits
        return attrs.evolve(
            limits,
            rows=CAPACITIES[-1],
            kv_resident=settings.kv_resident,
            cache_per_layer=settings.expert_cache_per_layer,
            route_tail_skip=settings.route_tail_skip,
            route_resident=settings.route_resident,
            prefetch_blocks=min(map(_prefetch_blocks, self.cards)),
        )

    def _picture_tokens(self) -> int:
        if not self.tower:
            return 0
        default = DEFAULT_PICTURE_TOKENS_ON_GPU if self.cards else DEFAULT_PICTURE_TOKENS_ON_CPU
        return self.settings.image_max_tokens or default

    def _fit_to_gpus(self, program: Program) -> Fit:
        settings = self.settings
        name = str(self.files.path)
        why_no_passes = "--prefill 0"
        if rows := settings.pass_rows:
            prefills = tuple(map(record_prefill, program.stages, self.cards))
            planners = [PassPlanner(*both, rows) for both in zip(program.stages, prefills, strict=True)]
            full_pass_bytes = tuple(planner.most_bytes for planner in planners)
            # The rows of --prefill are those that one card takes at a time.
            limits = attrs.evolve(program.limits, pass_rows=max(rows, SPLIT_PASS_ROWS) if len(prefills) > 1 else rows)
            shared = [buffer for prefill in prefills for buffer in prefill.shared]
            with_passes = attrs.evolve(program, buffers=[*program.buffers, *shared], limits=limits)
            plan = memory.plan_gpus(with_passes, settings, self.cards, self.ram_bytes, name, full_pass_bytes)
            needs = zip(planners, _borrowable_bytes(program, plan), strict=True)
            unmet_bytes = [planner.least_bytes for planner, room_bytes in needs if room_bytes < planner.least_bytes]
            if not unmet_bytes:
                return Fit(with_passes, plan, prefills, f"in passes of up to {rows:,} rows", full_pass_bytes)
            why_no_passes = f"a pass needs {ceil_div(unmet_bytes[0], MIB)} MiB beside the longest context"
        no_bytes = (0,) * len(self.cards)
        plan = memory.plan_gpus(program, settings, self.cards, self.ram_bytes, name, pass_bytes=no_bytes)
        summary = f"through windows, which is slow ({why_no_passes})"
        return Fit(program, plan, prefills=(), prefill_summary=summary, full_pass_bytes=no_bytes)

    def with_longest_context(self, shortest: Fit, trained_context: int, draft: ModelFiles | None) -> Fit:
        """Returns the fit with the longest context that costs nothing beside `shortest`, until that context is used.

        KV takes memory only as it grows, but the arena must be able to hold all of it beside a pass and the drafts.
        """
        longest = min(trained_context, LONGEST_DEFAULT_CONTEXT)
        contexts = [*range(shortest.program.limits.context + _CONTEXT_STEP, longest, _CONTEXT_STEP), longest]
        good = [shortest]

        def is_too_long(context: int) -> bool:
            try:
                fit = self.fit(context, draft)
            except SetupError:
                return True
            if not self._leaves_room(fit, shortest):
                return True
            good.append(fit)
            return False

        if longest > shortest.program.limits.context and is_too_long(longest):
            bisect.bisect_left(contexts[:-1], True, key=is_too_long)
        return max(good, key=lambda fit: fit.program.limits.context)

    def _leaves_room(self, fit: Fit, shortest: Fit) -> bool:
        program = fit.program
        if not self.cards:  # The prefix cache is to have room for a whole context too.
            return memory.spare_ram_without_gpu(program, self.ram_bytes) >= program.sequences_bytes
        if self.settings.pass_rows and not fit.prefills:
            return False
        wanted_bytes = list(fit.full_pass_bytes)
        if program.shape.draft_experts:
            draft_class = shortest.plan.expert_cache.classes[-1]
            wanted_bytes[-1] = max(wanted_bytes[-1], draft_class.slot_bytes * len(draft_class.offsets))
        has_vram = all(map(operator.le, wanted_bytes, _borrowable_bytes(program, fit.plan)))
        return has_vram and not _takes_the_experts_ram(fit.plan, shortest.plan)


def _borrowable_bytes(program: Program, plan: MemoryPlan) -> list[int]:
    """Returns what each stage's arena has beside the longest context."""
    return [own.arena_bytes - stage.sequences_bytes for stage, own in zip(program.stages, plan.stages, strict=True)]


def _prefetch_blocks(card: Card) -> int:
    """Returns how many of a card's multiprocessors are to prefetch experts."""
    if card.multiprocessors >= 64:
        return 4
    return 2 if card.multiprocessors >= 16 else 0


def _fetches_often(fit: Fit) -> bool:
    """With little RAM, no expert is page-locked, and so none can be fetched."""
    cached_share = fit.plan.expert_cache.slots / fit.program.shape.all_experts
    return cached_share <= _MOST_CACHED_FOR_PREFETCH and not fit.plan.has_little_ram


def _takes_the_experts_ram(plan: MemoryPlan, shortest: MemoryPlan) -> bool:
    """With --kv-resident, the later KV pages take page-locked RAM from the start."""
    if plan.expert_ram_bytes is None:
        return False
    if shortest.expert_ram_bytes is None:
        return True
    return plan.expert_ram_bytes < shortest.expert_ram_bytes - _NEGLIGIBLE_RAM_BYTES
