"""DeepSeek-V4.1-Flash at its real shapes, from a header alone: its plans, and the compilation of its kernels."""

import attrs
import numpy as np
import pytest

from strata import SetupError, architectures
from strata.kernels.devices.nvrtc import compile_cubin
from strata.kernels.sizes import GIB
from strata.planning import deepseek_flash
from strata.planning.fitting import Fitter
from strata.planning.graphs import plan_graphs
from strata.planning.headers import header_without_file
from strata.planning.passes import PassPlanner
from strata.program.prefill import record_prefill
from strata.program.program import Limits
from strata.runtime.prefill import PackedArguments
from strata.settings.fields import Settings
from support.devices import CARDS
from support.emulator import AMD_CARDS

LIMITS = Limits(rows=16, slots=4, context=deepseek_flash.CONTEXT, kv="int8", prefetch_blocks=4)
UNSLOTH = deepseek_flash.Quant(up=["MXFP4"], down=["MXFP4"], dense="Q8_0", router="F32", table="Q6_K")


def header(quant=deepseek_flash.IQ2_XXS, layers=deepseek_flash.LEAST_LAYERS, **changed_keys):
    keys = deepseek_flash.metadata(layers, quant.experts, [16_000_000] * deepseek_flash.NGRAM_HEADS)
    keys |= {f"deepseek41.{key}": value for key, value in changed_keys.items()}
    entries = deepseek_flash.tensors(quant, layers)
    return header_without_file("d.gguf", deepseek_flash.ARCHITECTURE, deepseek_flash.VOCABULARY, keys, entries)


def trace(files):
    return architectures.trace(architectures.read_weights(files), LIMITS)


def kernels_for(program, card):
    """Raises ShapeError if a launch does not fit the card."""
    of_windows = [launch.kernel for graph in plan_graphs(program, card).values() for launch, _ in graph]
    steps = record_prefill(program, card).device_steps()
    return [*of_windows, *(one.launch.kernel for step in steps for one in step.launches(card))]


@pytest.mark.parametrize(
    "vram, ram, context, least_pass_rows",
    [(24, 128, 1 << 20, 32_000), (16, 48, 1 << 20, 20_000), (11, 64, 1 << 16, 16_000)],
)
def test_the_context_fits_beside_a_long_pass(vram, ram, context, least_pass_rows):
    card = attrs.evolve(CARDS[89], free_bytes=24 * GIB)
    fit = Fitter(header(layers=deepseek_flash.LAYERS), Settings(vram=vram), (card,), ram * GIB).fit(context, None)
    program = fit.program
    assert program.frame_bytes == 64 * 3200
    nothing_cached = np.zeros(program.shape.all_experts, np.uint32)
    (prefill,) = fit.prefills
    arena_bytes = fit.plan.stages[0].arena_bytes
    plan = PassPlanner(program, prefill, program.limits.pass_rows).plan(context, nothing_cached, arena_bytes)
    assert plan.rows >= least_pass_rows
    assert plan.staging.stop <= arena_bytes
    tails = [layer.tail for layer in prefill.layers if layer.tail]
    assert [(tail.output_rows, tail.stored_rows) for tail in tails[:2]] == [(2413, None), (2286, 2413)]
    assert len(tails) == 20


@pytest.mark.parametrize("context", [135_168, 1 << 20])
@pytest.mark.parametrize("architecture", [89, 90])
def test_a_pass_keeps_what_rows_carry_behind_its_working_buffers(architecture, context):
    """At these contexts, the layer that needs the most room for a short chunk is not the one for a long chunk."""
    program = architectures.trace(architectures.read_weights(header()), attrs.evolve(LIMITS, context=context))
    prefill = record_prefill(program, CARDS[architecture])
    arguments = PackedArguments(prefill, working_memory=0, on_device={})
    for rows in (256, 4096, 8192):
        offsets, end = prefill.lay_out(rows)
        offsets[prefill.carried] = end
        arguments.make_room(rows, carried_at=end)
        for overlay in prefill.overlays:
            for buffer, row_bytes in overlay.items():
                assert offsets[buffer] + buffer.size_bytes + rows * row_bytes <= offsets[prefill.carried]
        for step in prefill.device_steps():
            packed_anew = step.pack(lambda buffer, offsets=offsets: offsets.get(buffer, 0))
            assert bytes(arguments.of[step]) == bytes(packed_anew)


@pytest.mark.slow
@pytest.mark.parametrize("quant", [deepseek_flash.IQ2_XXS, UNSLOTH], ids=["ISTA", "Unsloth"])
def test_every_launch_fits_every_card(quant):
    program = trace(header(quant))
    for card in [*CARDS.values(), *(attrs.evolve(card, multiprocessors=48) for card in AMD_CARDS.values())]:
        assert kernels_for(program, card)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [75, 90])
def test_every_kernel_compiles(architecture):
    """The last kernel of each name has the most rows, and the most work of any layer."""
    kernels = kernels_for(trace(header()), CARDS[architecture])
    by_kind = {(kernel.name, kernel.arguments, dict(kernel.constants).get("IS_GROUPED")): kernel for kernel in kernels}
    assert {"latent_attend", "index_score", "index_score_span", "finish_mixer", "engram_gate_stream"} <= {
        name for name, *_ in by_kind
    }
    for kernel in by_kind.values():
        if kernel.file not in ("window.cu", "sample.cu"):  # These are the same for every model.
            assert compile_cubin(kernel, architecture).startswith(b"\x7fELF")


@pytest.mark.parametrize(
    "key, value, says",
    [
        ("expert_gating_func", 2, "sqrt-softplus"),
        ("hash_layer_count", 3, "hash_layer_count"),
        ("hyper_connection.count", 2, "4 streams"),
        ("attention.compress_ratios", [0, 0, 2, 1, 2, 1], "ratio of its KV source"),
        ("attention.compress_ratios", [0, 0, 4, 1, 1, 1], "ratio of its KV source"),
        ("attention.kv_source_layers", [2, 9], "layers of the model"),
        ("attention.indexer.candidate_source_layer", 2, "candidates"),
        ("engram.token_map", [0, 1], "token_map"),
        ("swiglu_clamp_exp", [10.0], "for each layer"),
    ],
)
def test_a_file_that_would_be_computed_wrongly_is_refused(key, value, says):
    with pytest.raises(SetupError, match=says):
        trace(header(**{key: value}))
