"""Everything that is decided before anything large is allocated. A bad file or budget fails here."""

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import attrs

from strata import architectures
from strata.errors import SetupError
from strata.experts.profile import Ranking, learned_path, read_profile
from strata.files.shards import ModelFiles, draft_files, open_model
from strata.kernels.abi import C
from strata.kernels.devices import cuda as driver
from strata.kernels.launch.base import Card, Launch, ShapeError
from strata.kernels.launch.decode import launches
from strata.kernels.launch.prefill import RowLaunch, prompt_launches
from strata.kernels.sizes import GIB, MIB, ceil_div
from strata.kernels.steps import Step
from strata.machine import ram as machine
from strata.machine.topology import PoolCpus, pool_cpus
from strata.planning import memory as memory_plan
from strata.planning.card import open_device
from strata.planning.memory import MemoryPlan
from strata.planning.passes import PassPlanner
from strata.program.prefill import PromptProgram, derive_prompt_program
from strata.program.program import Limits, Program, Shape
from strata.program.weights import Weights
from strata.settings import upstream
from strata.settings.fields import DEFAULT_CONTEXT, Settings
from strata.text.sampling import Sampling, model_sampling
from strata.text.template import ChatFormat
from strata.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)
CAPACITIES = (1, 2, 4, 16)  # the row counts that have a graph
GraphKey = tuple[int, int]  # the capacity, and the part of a window: 0 for the model, else a draft's depth, or FINISH
FINISH = C.MAX_DRAFTS + 1

# Stands in for the card when --vram is checked on a machine without one.
_ANY_CARD = Card("a card", 89, 128, 1536, 99 << 10, 1 << 50)


@attrs.frozen
class Blueprint:
    settings: Settings
    files: ModelFiles
    tokenizer: Tokenizer
    chat: ChatFormat
    sampling: Sampling
    program: Program
    plan: MemoryPlan
    device: driver.Device | None
    graphs: dict[GraphKey, list[tuple[Launch, Step]]]
    prompt: PromptProgram | None  # if prompts are read by passes
    prompt_launches: dict[Step, list[RowLaunch]]
    prompts: str  # how they are read, and why
    pool: PoolCpus
    profile: Ranking | None  # to fill the cache by
    profile_source: str
    ram_bytes: int
    hardware: str  # what the model runs on, and why
    drafts: str  # where they come from, and why
    budget_preview: list[tuple[str, str, int]]  # with --vram but no GPU: how a card would be used

    @property
    def launches(self) -> list[Launch]:
        of_windows = [launch for graph in self.graphs.values() for launch, _ in graph]
        return of_windows + [one.launch for launches in self.prompt_launches.values() for one in launches]

    @property
    def overlaps_kernels(self) -> bool:
        """By programmatic dependent launch."""
        return self.device is not None and self.device.card.architecture >= 90 and self.settings.dependent_launch


class _Planned(NamedTuple):
    program: Program
    plan: MemoryPlan
    prompt: PromptProgram | None
    prompts: str


def _plan_gpu(program: Program, settings: Settings, card: Card, ram_bytes: int, name: str) -> _Planned:
    why = "--prefill 0"
    if settings.pass_rows:
        prompt = derive_prompt_program(program)
        planner, limits = (
            PassPlanner(program, prompt, settings.pass_rows),
            attrs.evolve(program.limits, pass_rows=settings.pass_rows),
        )
        whole = attrs.evolve(program, buffers=[*program.buffers, *prompt.shared], limits=limits)
        plan = memory_plan.plan_gpu(whole, settings, card, ram_bytes, name, planner.most_bytes)
        if plan.arena_bytes - program.sequences_bytes >= planner.least_bytes:
            return _Planned(whole, plan, prompt, f"in passes of up to {settings.pass_rows:,} rows")
        why = f"a pass needs {ceil_div(planner.least_bytes, MIB)} MiB beside the longest context"
    plan = memory_plan.plan_gpu(program, settings, card, ram_bytes, name, 0)
    return _Planned(program, plan, None, f"through windows, which is slow ({why})")


def _with_draft_layer(
    plan_for: Callable[[Path | None], _Planned], weights: Weights, settings: Settings
) -> tuple[_Planned, Path | None, str]:
    """A draft layer that was asked for must work. One that was only found is otherwise left out, with the reason."""
    if settings.spec < 2:
        return plan_for(None), None, f"off (--spec {settings.spec})"
    files, asked = weights.files, Path(settings.mtp).expanduser()
    candidates, why, is_auto = [], "--mtp off", settings.mtp == "auto"
    if settings.mtp not in ("auto", "off") and upstream.is_draft_folder(asked) and not draft_files(asked):
        log.warning("%s %s", asked, upstream.DRAFT_FOLDER)
        is_auto = True
    if is_auto:
        own = [files.path] * weights.count("nextn_predict_layers", 0, least=0)
        candidates, why = own or draft_files(files.path.parent), "no MTP file beside the model"
    elif settings.mtp != "off":
        candidates = (draft_files(asked)[:1] if asked.is_dir() else []) or [asked]
    for draft in candidates:
        try:
            return plan_for(draft), draft, f"up to {settings.spec - 1}, from {draft.name} or by prompt lookup"
        except SetupError as error:
            if not is_auto:
                raise
            why = f"{draft.name} is left out: {error}"
    return plan_for(None), None, f"up to {settings.spec - 1}, by prompt lookup only ({why})"


def _profile(files: ModelFiles, shape: Shape, wanted: str) -> tuple[Ranking | None, str]:
    if wanted == "off":
        return None, "no profile (--expert-profile off)"
    path = learned_path(files) if wanted == "auto" else Path(wanted).expanduser()
    try:
        return read_profile(path, shape), str(path)
    except SetupError:
        if wanted != "auto":
            raise
        return None, f"no profile ({path} is damaged)" if path.exists() else "no profile (nothing is learned yet)"


def capacity_for(rows: int) -> int:
    return next(capacity for capacity in CAPACITIES if capacity >= rows)


def _graphs(program: Program, card: Card) -> dict[GraphKey, list[tuple[Launch, Step]]]:
    """The draft chain has a row for each sequence."""
    parts = {(rows, 0): program.steps for rows in CAPACITIES} | {(1, FINISH): [program.finish]}
    for rows in {capacity_for(1 + n) for n in range(program.limits.slots)}:
        parts |= {(rows, depth): steps for depth, steps in enumerate(program.draft_chain, 1)}
    return {
        key: [(launch, step) for step in steps for launch in launches(step, key[0], card)]
        for key, steps in parts.items()
    }


@contextlib.contextmanager
def draw_up(model: Path, settings: Settings, starts: bool = False) -> Iterator[Blueprint]:
    """`starts` waits a little for a card that is in use. Leaving frees the GPU."""
    files = open_model(model)
    weights = architectures.read_weights(files)
    trained = weights.count("context_length", least=2)
    context, name = settings.max_context or min(trained, DEFAULT_CONTEXT), str(files.path)
    if context > trained:
        raise SetupError(f"{name} has a context of {trained:,} tokens, but --max-context is {context:,}. Lower it.")
    file_sizes = {tensor.file.path: tensor.file.size_bytes for tensor in files.tensors.values() if tensor.file}
    ram_bytes = int(min(machine.available_ram_bytes(file_sizes), (settings.ram or math.inf) * GIB))

    limits = Limits(C.MAX_ROWS, settings.parallel, context, settings.kv, settings.drafts, settings.spec_min_p)
    gpu_limits = attrs.evolve(
        limits,
        rows=CAPACITIES[-1],
        kv_resident=settings.kv_resident,
        cache_per_layer=settings.expert_cache_per_layer,
        route_tail_skip=settings.route_tail_skip,
        route_resident=settings.route_resident,
    )

    def plan_for(card: Card | None, draft: Path | None) -> _Planned:
        weights = architectures.read_weights(files)
        if draft:
            weights.add_draft(open_model(draft))
        program = architectures.trace(weights, gpu_limits if card else limits)
        if card:
            return _plan_gpu(program, settings, card, ram_bytes, name)
        return _Planned(program, memory_plan.plan_cpu(program, settings, ram_bytes, name), None, "through windows")

    with open_device(settings, starts) as (device, hardware):
        (program, plan, prompt, prompts), draft, drafts = _with_draft_layer(
            functools.partial(plan_for, device.card if device else None), weights, settings
        )
        previewed = not device and settings.vram is not None
        preview = memory_plan.describe(*plan_for(_ANY_CARD, draft)[:2], ram_bytes) if previewed else []
        try:
            graphs = _graphs(program, device.card) if device else {}
            steps = prompt.device_steps() if prompt else []
            by_step = {step: prompt_launches(step, program.shape.experts, device.card) for step in steps if device}
        except ShapeError as error:
            raise SetupError(f"{name} does not suit {hardware}: {error}. Pass --device cpu.") from None
        profile, profile_source = _profile(files, program.shape, settings.expert_profile)
        tokenizer = Tokenizer(files)
        yield Blueprint(
            settings=settings,
            files=files,
            tokenizer=tokenizer,
            chat=ChatFormat(files, tokenizer),
            sampling=model_sampling(files),
            program=program,
            plan=plan,
            device=device,
            graphs=graphs,
            prompt=prompt,
            prompt_launches=by_step,
            prompts=prompts,
            pool=pool_cpus(settings.pool_workers, settings.pool_affinity, beside_gpu=device is not None),
            profile=profile,
            profile_source=profile_source,
            ram_bytes=ram_bytes,
            hardware=hardware,
            drafts=drafts,
            budget_preview=preview,
        )
