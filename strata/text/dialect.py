"""The chat dialects: everything about a model's chat format that its template does not tell.

To support another format, add a `Dialect` to `DIALECTS`. If its calls have a new syntax, add a `CallSyntax` for it.
"""

from collections.abc import Mapping

import attrs

from strata.text.call_syntax import CallSyntax, DsmlCalls, GraniteCalls, HermesCalls, XmlCalls
from strata.text.markup import DEEPSEEK_TURN_STARTS, DSML, FUNCTION, GRANITE_CALL, THINK, THINK_END
from strata.text.tokenizer import Tokenizer

# Qwen's model cards advise this. A GGUF holds only their advice for when the model reasons.
_QWEN_SAMPLING_WITHOUT_REASONING = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "presence_penalty": 1.5}


@attrs.frozen(kw_only=True)
class Dialect:
    """One chat format's markers, tool calls and default sampling. A model's `ChatFormat` holds its dialect."""

    signature: str  # A template that holds this text speaks the dialect.
    calls: CallSyntax
    # Fine-tunes pair any syntax of calls with either ChatML's or Granite's turns, and the vocabulary tells which.
    turn_starts: tuple[str, ...] = ("<|im_start|>", "<|start_of_role|>")
    reasoning_start: str = THINK
    reasoning_end: str = THINK_END
    pads_reasoning: bool = True  # Its templates trim past reasoning, and put newlines around it.
    effort_numbers: range = range(0)  # The numbers that its templates take as a reasoning effort.
    tool_result_role: str = "tool"  # This is used only with a template that knows nothing of calls.
    sampling_without_reasoning: Mapping[str, float] = attrs.Factory(dict)

    @property
    def reasoning_closer(self) -> str:
        """The text with which Strata closes the reasoning on the model's behalf."""
        return f"\n{self.reasoning_end}" if self.pads_reasoning else self.reasoning_end

    @property
    def gap_before_answer(self) -> str:
        """The text between the end of the reasoning and the answer."""
        return "\n\n" if self.pads_reasoning else ""

    def turn_start_tokens(self, tokenizer: Tokenizer) -> list[int]:
        """Returns the tokens that open a turn. The prefix cache keeps its checkpoints at them."""
        encodings = [tokenizer.encode(marker) for marker in self.turn_starts]
        return [tokens[0] for tokens in encodings if len(tokens) == 1]


DEEPSEEK = Dialect(
    signature=DSML,
    calls=DsmlCalls(),
    turn_starts=DEEPSEEK_TURN_STARTS,
    pads_reasoning=False,
    effort_numbers=range(1, 101),
)
QWEN_XML = Dialect(signature=FUNCTION, calls=XmlCalls())
GRANITE = Dialect(signature=GRANITE_CALL, calls=GraniteCalls(), tool_result_role="tool_response")
HERMES = Dialect(signature="", calls=HermesCalls())
DIALECTS = (DEEPSEEK, QWEN_XML, GRANITE, HERMES)  # The first that fits is taken, and the last fits every template.


def dialect_of(template_source: str, architecture: str) -> Dialect:
    """Returns a model's dialect. Its sampling goes by the architecture, since other makers borrow Qwen's format."""
    dialect = next(dialect for dialect in DIALECTS if dialect.signature in template_source)
    if architecture.startswith("qwen"):
        return attrs.evolve(dialect, sampling_without_reasoning=_QWEN_SAMPLING_WITHOUT_REASONING)
    return dialect
