"""Describes the tokenizer and the chat template of the generated Qwen models, which have one vocabulary."""

from strata.benchmarks.vocabulary import bpe_metadata
from strata.planning.flash_next import VOCABULARY

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

# The published tokenizer's count of merges, and its ids of the tokens that a chat needs.
_MERGES = 247587
_END_OF_TEXT = 248044
_END_OF_TURN = 248046
_CONTROL_TOKENS = {
    _END_OF_TEXT: "<|endoftext|>",
    248045: "<|im_start|>",
    _END_OF_TURN: "<|im_end|>",
    248053: "<|vision_start|>",
    248054: "<|vision_end|>",
    248056: "<|image_pad|>",
}
_USER_DEFINED_TOKENS = {
    248058: "<tool_call>",
    248059: "</tool_call>",
    248066: "<tool_response>",
    248067: "</tool_response>",
    248068: "<think>",
    248069: "</think>",
}


def tokenizer_metadata() -> dict[str, object]:
    """Returns a working byte-level BPE with the real counts, and the real ids of the chat tokens."""
    return {
        **bpe_metadata("qwen35", VOCABULARY, _MERGES, _CONTROL_TOKENS, _USER_DEFINED_TOKENS),
        "tokenizer.ggml.eos_token_id": _END_OF_TURN,
        "tokenizer.ggml.bos_token_id": _END_OF_TEXT,
        "tokenizer.ggml.padding_token_id": _END_OF_TEXT,
        "tokenizer.ggml.add_bos_token": False,
    }
