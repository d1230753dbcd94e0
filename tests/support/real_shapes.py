"""The launches of the published models at their real shapes, traced from headers alone."""

import functools

import attrs

from strata import architectures
from strata.benchmarks import qwen_tower
from strata.files.shards import open_model
from strata.kernels.ops.draft import DraftInput, DraftWindow
from strata.kernels.ops.norm import Norm
from strata.planning import deepseek_flash, published
from strata.planning.headers import header_without_file
from strata.program.prefill import record_prefill
from strata.program.program import Limits
from strata.text.pictures import PLACEHOLDER_TOKENS
from support.tiny_models import write_sparse


@functools.cache
def flash_next():
    """Returns the program of four layers."""
    files = published.header("none", published.IQ3_XXS, layers=4)
    limits = Limits(rows=16, slots=4, context=262144, kv="int8", prefetch_blocks=2)
    return architectures.trace(architectures.read_weights(files), limits)


@functools.cache
def deepseek():
    """Returns the program of the fewest layers that have every kind."""
    layers = deepseek_flash.LEAST_LAYERS
    head_sizes = [deepseek_flash.TABLE_ROWS // deepseek_flash.NGRAM_HEADS] * deepseek_flash.NGRAM_HEADS
    keys = deepseek_flash.metadata(layers, deepseek_flash.EXPERTS, head_sizes)
    entries = deepseek_flash.tensors(deepseek_flash.IQ2_XXS, layers)
    files = header_without_file("none", deepseek_flash.ARCHITECTURE, deepseek_flash.VOCABULARY, keys, entries)
    limits = Limits(rows=16, slots=4, context=1 << 20, kv="int8")
    return architectures.trace(architectures.read_weights(files), limits)


def decode_steps(program):
    """Returns a program's decode steps, and one of each kind that both programs lack."""
    return [
        *program.window_steps(0),
        DraftWindow(pages=4096),
        DraftInput(width=2560, streams=4),
        Norm(width=1024),
    ]


def decode_launches(program, card, capacity):
    return [launch for step in decode_steps(program) for launch in step.launches(capacity, card)]


def prefill_launches(program, card):
    return [one.launch for step in record_prefill(program, card).device_steps() for one in step.launches(card)]


def tower_launches(card, folder):
    """Writes a sparse file into the folder."""
    entries = [tensor.entry for tensor in qwen_tower.tensors(row_width=2560, blocks=1)]
    path = write_sparse(folder / "mmproj.gguf", qwen_tower.metadata(row_width=2560, blocks=1), entries)
    files = published.header("none", published.IQ3_XXS, layers=4)
    tokens = [*files.metadata["tokenizer.ggml.tokens"][: -len(PLACEHOLDER_TOKENS)], *PLACEHOLDER_TOKENS]
    weights = architectures.read_weights(
        attrs.evolve(files, metadata=files.metadata | {"tokenizer.ggml.tokens": tokens})
    )
    weights.add_tower(open_model(path))
    tower = architectures.trace(weights, Limits(rows=16, slots=4, context=4096, kv="int8", picture_tokens=1024)).tower
    return [one.launch for stage in tower.stages for step in stage.steps for one in step.launches(card)]
