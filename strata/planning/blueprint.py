"""Decides everything about a start before anything large is allocated. A bad file or budget fails here."""

import functools
from pathlib import Path

import attrs

from strata import architectures
from strata.errors import SetupError
from strata.experts.profile import Ranking, learned_path, read_profile
from strata.files.shards import ModelFiles, open_model
from strata.kernels.devices.base import Card, Launch
from strata.kernels.launch.base import PrefillStep, RowLaunch, ShapeError
from strata.kernels.sizes import GIB, MIB, ceil_div
from strata.machine import ram
from strata.machine.topology import PoolCpus, pool_cpus
from strata.planning.card import Hardware
from strata.planning.draft_layer import choose_draft_layer
from strata.planning.fitting import Fit, Fitter
from strata.planning.graphs import Graphs, plan_graphs
from strata.planning.memory import MemoryPlan, StagePlan, describe_layers, vram_bytes
from strata.planning.tower import choose_tower
from strata.program.ops.rope import read_yarn
from strata.program.prefill import PrefillNgrams, PrefillProgram
from strata.program.program import Program, Shape
from strata.settings.fields import SHORTEST_DEFAULT_CONTEXT, Settings
from strata.text.sampling import Sampling, model_sampling
from strata.text.template import ChatFormat
from strata.text.template_file import with_template_from
from strata.text.tokenizer import Tokenizer


@attrs.frozen
class Reasons:
    """What was chosen and why, in the words that a start logs."""

    hardware: str
    drafts: str
    prefill: str
    profile: str
    pictures: str
    cards: tuple[str, ...]  # which layers are where, and whether more or fewer cards would be faster


@attrs.frozen(kw_only=True)
class Stage:
    """What one card does. A model that is not split has one stage, with all its layers."""

    card: Card
    program: Program
    plan: StagePlan
    graphs: Graphs
    prefill: PrefillProgram | None  # None if prompts are read through windows
    prefill_launches: dict[PrefillStep, list[RowLaunch]]  # also those of the vision tower, which the first stage has

    @property
    def number(self) -> int:
        return self.program.stage

    @property
    def card_name(self) -> str:
        """Returns how a message names the card: with its number, if there are several."""
        return self.card.label if self.program.limits.split else self.card.name

    @property
    def on_card(self) -> str:
        """Returns the words that say in a report which card it is of, if there are several."""
        return f" on GPU {self.card.number}" if self.program.limits.split else ""

    @property
    def launches(self) -> list[Launch]:
        """Returns every launch whose kernel has to be loaded."""
        of_windows = [launch for graph in self.graphs.values() for launch, _ in graph]
        of_passes = [one.launch for launches in self.prefill_launches.values() for one in launches]
        return of_windows + of_passes


@attrs.frozen
class Blueprint:
    """The plan of one model on one machine. It is plain data, which holds nothing open and never changes."""

    settings: Settings
    files: ModelFiles
    draft_files: ModelFiles | None
    tower_files: ModelFiles | None
    tokenizer: Tokenizer
    chat: ChatFormat
    sampling: Sampling  # the model's own defaults
    program: Program
    plan: MemoryPlan
    ram_bytes: int  # that the plan may use
    pool: PoolCpus
    profile: Ranking | None  # to fill the expert cache by
    reasons: Reasons
    stages: tuple[Stage, ...]  # none without a GPU

    @property
    def has_gpu(self) -> bool:
        return bool(self.stages)

    @property
    def has_passes(self) -> bool:
        """Returns whether long prompts are read through prefill passes."""
        return self.program.limits.pass_rows > 0

    @property
    def ngrams_of_passes(self) -> PrefillNgrams | None:
        """Returns what the host does for the n-gram layer of a pass, if there is such a layer."""
        return next(filter(None, (stage.prefill.ngrams for stage in self.stages if stage.prefill)), None)

    def overlaps_kernels(self, stage: Stage) -> bool:
        """Returns whether a window's kernels start early, by programmatic dependent launch."""
        return stage.card.has_dependent_launch and self.settings.dependent_launch


def _choose_profile(files: ModelFiles, shape: Shape, wanted: str) -> tuple[Ranking | None, str]:
    """Returns the expert profile and its source. One that was named must work, and a learned one need not."""
    if wanted == "off":
        return None, "no profile (--expert-profile off)"
    if wanted != "auto":
        path = Path(wanted).expanduser()
        return read_profile(path, shape), str(path)
    path = learned_path(files)
    try:
        return read_profile(path, shape), str(path)
    except SetupError:
        return None, f"no profile ({path} is damaged)" if path.exists() else "no profile (nothing is learned yet)"


def _ram_bytes(files: ModelFiles, settings: Settings, held_bytes: int = 0) -> int:
    """Returns the RAM to plan with. The engine has `held_bytes` of it already."""
    file_sizes = {tensor.file.path: tensor.file.size_bytes for tensor in files.tensors.values() if tensor.file}
    ram_bytes = ram.available_ram_bytes(file_sizes) + held_bytes
    return min(ram_bytes, int(settings.ram * GIB)) if settings.ram else ram_bytes


def _committed_bytes(fit: Fit, *, has_gpu: bool) -> int:
    """Returns what a start allocates beside the mapped files. WDDM keeps room in RAM or the page file for all VRAM."""
    back_end_bytes = vram_bytes(fit.program, fit.plan) if has_gpu else fit.plan.arena_bytes
    return back_end_bytes + fit.plan.prefix_cache.frames * fit.program.frame_bytes


def _plan_stage(fit: Fit, number: int, card: Card, files: ModelFiles) -> Stage:
    """Finds the launches of a stage's decode windows, of its prefill passes and of the vision tower."""
    program = fit.program.stages[number]
    prefill = fit.prefills[number] if fit.prefills else None
    steps_of_passes = prefill.device_steps() if prefill else []
    if program.tower:
        steps_of_passes += [step for stage in program.tower.stages for step in stage.steps]
    try:
        return Stage(
            card=card,
            program=program,
            plan=fit.plan.stages[number],
            graphs=plan_graphs(program, card),
            prefill=prefill,
            prefill_launches={step: step.launches(card) for step in steps_of_passes},
        )
    except ShapeError as error:
        raise SetupError(f"{files.path} does not suit {card.name}: {error}. Pass --device cpu.") from None


def _plan_stages(fit: Fit, hardware: Hardware, files: ModelFiles) -> tuple[Stage, ...]:
    return tuple(_plan_stage(fit, number, card, files) for number, card in enumerate(hardware.cards))


def _remarks_on_cards(fitter: Fitter, fit: Fit, draft: ModelFiles | None, hardware: Hardware) -> tuple[str, ...]:
    limits = fit.program.limits
    cards = hardware.cards
    remarks: list[str | None] = []
    if limits.split:
        stages = zip(fit.program.stages, cards, strict=True)
        remarks.append(", ".join(f"{describe_layers(stage)} on GPU {card.number}" for stage, card in stages))
        remarks.append(fitter.split_planner(limits.context, draft).verdict(cards, limits.split))
    elif cards and fitter.settings.first_layers:
        remarks.append("--layer-split has no effect, since one card is used")
    if hardware.unused:
        remarks.append(fitter.split_planner(limits.context, draft).advice(cards[0], hardware.unused))
    return tuple(filter(None, remarks))


def make_blueprint(model: Path, settings: Settings, hardware: Hardware) -> Blueprint:
    """Reads a model's headers and plans its start. Raises SetupError if it cannot start."""
    files = open_model(model)
    if settings.chat_template_file:
        files = with_template_from(settings.chat_template_file, files)
    weights = architectures.read_weights(files)
    trained_context = weights.count("context_length", least=2)
    if yarn := read_yarn(weights):  # Qwen's configs turn YaRN on and leave the context's length as it was.
        trained_context = max(trained_context, yarn.context)
    context = settings.max_context or min(trained_context, SHORTEST_DEFAULT_CONTEXT)
    if context > trained_context:
        raise SetupError(
            f"{files.path} has a context of {trained_context:,} tokens, but --max-context is {context:,}. Lower it."
        )
    ram_bytes = _ram_bytes(files, settings)

    has_gpu = bool(hardware.cards)
    fitter_with = functools.partial(Fitter, files, settings, hardware.cards, ram_bytes)
    tower = choose_tower(files.path, settings, lambda found: fitter_with(found).fit(context, None))
    fitter = fitter_with(tower.files)
    drafts = choose_draft_layer(weights, settings, functools.partial(fitter.fit, context))
    fit = drafts.fit
    if not settings.max_context:
        fit = fitter.with_longest_context(fit, trained_context, drafts.files)
    program = fit.program
    stages = _plan_stages(fit, hardware, files)
    ram.warn_if_commit_is_short(_committed_bytes(fit, has_gpu=has_gpu))

    profile, profile_source = _choose_profile(files, program.shape, settings.expert_profile)
    tokenizer = Tokenizer(files)
    return Blueprint(
        settings=settings,
        files=files,
        draft_files=drafts.files,
        tower_files=tower.files,
        tokenizer=tokenizer,
        chat=ChatFormat(files, tokenizer),
        sampling=model_sampling(files),
        program=program,
        plan=fit.plan,
        ram_bytes=ram_bytes,
        pool=pool_cpus(settings.pool_workers, settings.pool_affinity, beside_gpu=has_gpu),
        profile=profile,
        reasons=Reasons(
            hardware=hardware.description,
            drafts=drafts.summary,
            prefill=fit.prefill_summary,
            profile=profile_source,
            pictures=tower.summary,
            cards=_remarks_on_cards(fitter, fit, drafts.files, hardware),
        ),
        stages=stages,
    )


def replan(first: Blueprint, settings: Settings, hardware: Hardware, held_ram_bytes: int) -> Blueprint:
    """Plans the same model for the memory that is free now. Raises SetupError if it does not fit.

    The context, the draft layer and the prefix cache stay as they are, so that clients' limits and the stored
    conversations, which take `held_ram_bytes`, stay valid. The expert cache, the passes and the split take up the
    difference.
    """
    files = first.files
    prefix_cache = first.plan.prefix_cache
    prefix_cache_mib = ceil_div(prefix_cache.frames * first.program.frame_bytes, MIB)
    ram_bytes = max(_ram_bytes(files, settings, held_ram_bytes), prefix_cache_mib * MIB)
    with_same_cache = attrs.evolve(settings, conversation_cache_mib=prefix_cache_mib)
    fitter = Fitter(files, with_same_cache, hardware.cards, ram_bytes, first.tower_files)
    fit = fitter.fit(first.program.limits.context, first.draft_files)
    remarks = _remarks_on_cards(fitter, fit, first.draft_files, hardware)
    profile, profile_source = _choose_profile(files, fit.program.shape, settings.expert_profile)
    return attrs.evolve(
        first,
        program=fit.program,
        plan=attrs.evolve(fit.plan, prefix_cache=prefix_cache),
        ram_bytes=ram_bytes,
        profile=profile,
        reasons=attrs.evolve(first.reasons, prefill=fit.prefill_summary, profile=profile_source, cards=remarks),
        stages=_plan_stages(fit, hardware, files),
    )
