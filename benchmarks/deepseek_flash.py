"""Describes a generated DeepSeek-V4.1-Flash: its tensors, the size of their random values, and its metadata.

The tensors are those of ISTA's IQ2_XXS file. `generate.py` draws the values and writes them.
"""

import attrs
import numpy as np
from gguf import LlamaFileType

from strata.benchmarks.random_tensors import RandomTensor, with_spreads
from strata.benchmarks.vocabulary import bpe_metadata
from strata.files.engram import ARCHITECTURE
from strata.planning import deepseek_flash
from strata.text.markup import DEEPSEEK_TURN_STARTS, DSML, THINK, THINK_END, with_wide_bars

# The published tokenizer's count of merges, and its ids of the tokens that a chat needs.
_MERGES = 127_741
_START = with_wide_bars("<|begin\N{LOWER ONE EIGHTH BLOCK}of\N{LOWER ONE EIGHTH BLOCK}sentence|>")
_END = _START.replace("begin", "end")
_CONTROL_TOKENS = {
    0: _START,
    1: _END,
    2: with_wide_bars("<|\N{LOWER ONE EIGHTH BLOCK}pad\N{LOWER ONE EIGHTH BLOCK}|>"),
    **dict(zip((128_799, 128_803, 128_804), DEEPSEEK_TURN_STARTS, strict=True)),
}
_USER_DEFINED_TOKENS = {128_821: THINK, 128_822: THINK_END, 128_825: DSML}
# The model's turns, without reasoning or tools. Its comment selects the dialect.
_TEMPLATE = with_wide_bars(
    "{# |DSML| #}{{ bos_token }}{% for m in messages %}{{ '<|' + m.role.title() + '|>' }}"
    "{{ '</think>' + m.content + eos_token if m.role == 'assistant' else m.content }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|Assistant|></think>' }}{% endif %}"
)

# The gains keep each branch's output well under the embedding, so that tokens stay distinct at depth.
_GAINS = {"^output": 4, "down_exps|attn_output_b|engram_kv": 0.5, "down_shexp": 0.25, r"\.bias": 0.01}


def tensors(layers: int, experts: int, table_rows: int) -> list[RandomTensor]:
    """Returns the tensors of a model in the order of its file. The last one is the Engram table."""
    quant = attrs.evolve(deepseek_flash.IQ2_XXS, experts=experts)
    return with_spreads(deepseek_flash.tensors(quant, layers, table_rows), _GAINS)


def metadata(layers: int, experts: int, head_sizes: list[int]) -> dict[str, object]:
    """Returns the metadata of a model's file. `head_sizes` are rows of the Engram table."""
    architecture = deepseek_flash.metadata(layers, experts, head_sizes)
    # llama.cpp refuses the file unless this key is signed, while the other integers are unsigned.
    signed_key = f"{ARCHITECTURE}.attention.indexer.candidate_source_layer"
    architecture[signed_key] = np.asarray(architecture[signed_key], np.int32)
    return {
        "general.architecture": ARCHITECTURE,
        "general.type": "model",
        "general.name": "random weights",
        "general.file_type": int(LlamaFileType.MOSTLY_IQ2_XXS),
        "general.quantization_version": 2,
        **architecture,
        **bpe_metadata("joyai-llm", deepseek_flash.VOCABULARY, _MERGES, _CONTROL_TOKENS, _USER_DEFINED_TOKENS),
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": 1,
        "tokenizer.ggml.padding_token_id": 2,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": _TEMPLATE,
    }
