"""Everything that is decided before anything large is allocated. A bad file or budget fails here."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import attrs

from strata import architectures, machine, memory_plan
from strata.chat import ChatFormat
from strata.errors import SetupError
from strata.kernels import driver
from strata.kernels.abi import C
from strata.kernels.launches import Card, Launch, ShapeError, launches
from strata.kernels.steps import Step
from strata.memory_plan import MemoryPlan
from strata.model_files import ModelFiles, open_model
from strata.program import Limits, Program
from strata.sampling import Sampling, model_sampling
from strata.settings import DEFAULT_CONTEXT, Settings
from strata.tokenizer import Tokenizer

CAPACITIES = (1, 4, 16)  # the row counts that have a graph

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
    graphs: dict[int, list[tuple[Launch, Step]]]
    cpus: list[int]
    ram_bytes: int
    hardware: str  # what the model runs on, and why
    budget_preview: list[tuple[str, str, int]]  # with --vram but no GPU: how a card would be used

    @property
    def overlaps_kernels(self) -> bool:
        """By programmatic dependent launch."""
        return self.device is not None and self.device.card.architecture >= 90 and self.settings.dependent_launch

    def summary(self) -> str:
        shape, limits = self.program.shape, self.program.limits
        return (
            f"{self.files.name}: {shape.layers} layers of {shape.experts} experts, context {limits.context:,}, "
            f"{limits.kv} KV, {limits.slots} at once; on {self.hardware}"
        )


@contextlib.contextmanager
def _open_device(wanted: str) -> Iterator[tuple[driver.Device | None, str]]:
    """The GPU and its name, or None and the reason."""
    try:
        device, why = (None, "--device cpu") if wanted == "cpu" else (driver.Device(), "")
    except driver.CudaError as error:
        if wanted == "cuda":
            raise SetupError(f"--device is cuda, but there is no usable GPU: {error}. Pass --device cpu.") from None
        device, why = None, f"no usable GPU: {error}"
    if device is None:
        yield None, f"the CPU ({why})"
    else:
        with contextlib.closing(device):
            yield device, device.card.name


@contextlib.contextmanager
def draw_up(model: Path, settings: Settings) -> Iterator[Blueprint]:
    """Leaving frees the GPU."""
    files = open_model(model)
    weights = architectures.read_weights(files)
    trained = weights.count("context_length", least=2)
    context, name = settings.max_context or min(trained, DEFAULT_CONTEXT), str(files.path)
    if context > trained:
        raise SetupError(f"{name} has a context of {trained:,} tokens, but --max-context is {context:,}. Lower it.")
    ram_bytes = machine.available_ram_bytes()

    def trace(rows: int) -> Program:
        return architectures.trace(
            architectures.read_weights(files), Limits(rows, settings.parallel, context, settings.kv)
        )

    with _open_device(settings.device) as (device, hardware):
        graphs, preview = {}, []
        if device:
            program = trace(CAPACITIES[-1])
            plan = memory_plan.plan_gpu(program, settings, device.card, ram_bytes, name)
            try:
                for rows in CAPACITIES:
                    graphs[rows] = [(one, step) for step in program.steps for one in launches(step, rows, device.card)]
            except ShapeError as error:
                raise SetupError(f"{name} does not suit {hardware}: {error}. Pass --device cpu.") from None
        else:
            if settings.vram is not None:
                program = trace(CAPACITIES[-1])
                plan = memory_plan.plan_gpu(program, settings, _ANY_CARD, ram_bytes, name)
                preview = memory_plan.describe(program, plan, ram_bytes)
            program = trace(C.MAX_ROWS)
            plan = memory_plan.plan_cpu(program, ram_bytes, name)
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
            cpus=machine.pool_cpus(settings.pool_workers, beside_gpu=device is not None),
            ram_bytes=ram_bytes,
            hardware=hardware,
            budget_preview=preview,
        )
