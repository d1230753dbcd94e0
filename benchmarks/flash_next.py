"""Describes a generated Qwen3.8-Flash-Next: its tensors, the size of their random values, and its metadata.

The tensors are those of the published GSQ-RCO IQ3_XXS file. `generate.py` draws the values and writes them.
"""

from gguf import LlamaFileType

from strata.benchmarks.qwen_tokenizer import CHATML, tokenizer_metadata
from strata.benchmarks.random_tensors import RandomTensor, with_spreads
from strata.planning import flash_next
from strata.planning.flash_next import Quant, Tensors
from strata.planning.published import IQ3_XXS

# The formats of the published MTP file that shares the model's embedding and head.
_DRAFT_FORMATS = {"dense": ["Q8_0"], "up": ["Q8_0"], "router": ["BF16"]}

# The gains keep each branch's output well under the embedding, so that tokens stay distinct at depth.
_GAINS = {
    "^output|_down|gate_inp": 4,
    "inject|(gate|up)_(shexp|exps)": 2,
    "down_exps": 0.5,
    "ssm_out|down_shexp": 0.25,
    "ple_conv1d": 0.2,
}


def model_tensors(layers: int, experts: int, table_rows: int) -> list[RandomTensor]:
    """Returns the tensors of a model in the order of its file. The last one is the n-gram table."""
    return with_spreads(Tensors(Quant(IQ3_XXS.formats, experts)).model(layers, table_rows), _GAINS)


def draft_tensors(layers: int, experts: int) -> list[RandomTensor]:
    """Returns the tensors of the draft layer that follows a model of that many layers."""
    return with_spreads(Tensors(Quant(_DRAFT_FORMATS, experts)).draft_layer(layers), _GAINS)


def metadata(layers: int, experts: int, head_sizes: list[int], *, draft: bool = False) -> dict[str, object]:
    """Returns the metadata of a model's file, or of its draft layer's. `head_sizes` are rows of the n-gram table."""
    return {
        "general.architecture": "qwen4exp",
        "general.type": "model",
        "general.name": "random weights",
        "general.file_type": int(LlamaFileType.MOSTLY_IQ3_XXS),
        "general.quantization_version": 2,
        "tokenizer.chat_template": CHATML,
        **flash_next.metadata(layers, experts, head_sizes, draft=draft),
        **tokenizer_metadata(),
    }
