"""One module for each GGUF architecture. Its `forward` lists the model's operations (program/ops)."""

import attrs

from strata.architectures import deepseek41, granitemoe, qwen3moe, qwen4exp, qwen35moe, qwen_tower
from strata.architectures.unapplied import refuse_unapplied
from strata.errors import SetupError
from strata.files.shards import ModelFiles
from strata.program.program import Limits, Program
from strata.program.weights import Weights

_MAX_DRAFT_LAYERS = 8
_FORWARD = {
    "deepseek41": deepseek41.forward,
    "granitemoe": granitemoe.forward,
    "qwen3moe": qwen3moe.forward,
    "qwen35moe": qwen35moe.forward,
    "qwen4exp": qwen4exp.forward,
}
NAMES = tuple(_FORWARD)
WITH_DRAFT_LAYERS = ("qwen35moe", "qwen4exp")  # those whose `forward` drafts from an MTP layer


def read_weights(files: ModelFiles) -> Weights:
    """Returns the weights for one trace. Raises SetupError if the file is no model of a known kind."""
    weights = Weights(files)
    if weights.architecture not in _FORWARD:
        raise SetupError(
            f"{files.path} has the architecture {weights.architecture!r}, which Strata does not know. "
            f"Use a model of one of these: {', '.join(_FORWARD)}."
        )
    draft_layers = weights.count("nextn_predict_layers", default=0, least=0, most=_MAX_DRAFT_LAYERS)
    if draft_layers and not any(name.startswith("blk.0.") for name in files.tensors):
        raise SetupError(f"{files.path} holds only a draft (MTP) layer. Name the model's own GGUF.")
    return weights


def trace(weights: Weights, limits: Limits) -> Program:
    """Returns the model's program. Raises SetupError if its file asks for anything that the program does not do."""
    tower = qwen_tower.trace(weights, weights.tower, limits.picture_tokens) if weights.tower else None
    program = _FORWARD[weights.architecture](weights, limits)
    if weights.draft and len(program.layers) == program.shape.layers:
        raise SetupError(f"Strata does not draft from the MTP layer of {weights.architecture}, only by prompt lookup.")
    refuse_unapplied(weights)
    if not program.split_stages:
        return attrs.evolve(program, tower=tower)
    first, *later = program.split_stages
    return attrs.evolve(program, tower=tower, split_stages=(attrs.evolve(first, tower=tower), *later))
