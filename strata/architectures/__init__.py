"""One module for each GGUF architecture. Its `forward` spells out the model in the operations of blocks.py."""

from strata.architectures import granitemoe, qwen4exp
from strata.errors import SetupError
from strata.model_files import ModelFiles
from strata.program import Limits, Program
from strata.weights import Weights

_FORWARD = {"granitemoe": granitemoe.forward, "qwen4exp": qwen4exp.forward}


def read_weights(files: ModelFiles) -> Weights:
    """Raises SetupError if the architecture is unknown."""
    weights = Weights(files)
    if weights.architecture not in _FORWARD:
        raise SetupError(
            f"{files.path} has the architecture {weights.architecture!r}, which Strata does not know. "
            f"Use a model of one of these: {', '.join(_FORWARD)}."
        )
    if weights.count("nextn_predict_layers", 0, least=0) and not any(
        name.startswith("blk.0.") for name in files.tensors
    ):
        raise SetupError(f"{files.path} holds only a draft (MTP) layer. Name the model's own GGUF.")
    return weights


def trace(weights: Weights, limits: Limits) -> Program:
    return _FORWARD[weights.architecture](weights, limits)
