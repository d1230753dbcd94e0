"""The tags with which models mark reasoning and tool calls. A call has one of four forms:

Qwen's XML   <tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>
Hermes       <tool_call>{"name": NAME, "arguments": {...}}</tool_call>
Granite      <|tool_call|>[{"name": NAME, "arguments": {...}}, ...]
DSML         <M calls><M invoke name="NAME"><M parameter name="KEY" string="true">VALUE</M parameter>...</M invoke>...
             </M calls>, in which M is the token DSML. With string="false", the value is JSON.
"""

THINK = "<think>"
THINK_END = "</think>"

CALL = "<tool_call>"
CALL_END = "</tool_call>"
GRANITE_CALL = "<|tool_call|>"
CALL_TAGS = (CALL, GRANITE_CALL)

FUNCTION = "<function="
FUNCTION_END = "</function>"
PARAMETER = "<parameter="
PARAMETER_END = "</parameter>"


def with_wide_bars(text: str) -> str:
    """Returns a text with each | replaced by the full-width bar of DeepSeek's tokens, which looks nearly the same."""
    return text.replace("|", "\N{FULLWIDTH VERTICAL LINE}")


DSML = with_wide_bars("|DSML|")
DEEPSEEK_TURN_STARTS = tuple(with_wide_bars(f"<|{role}|>") for role in ("System", "User", "Assistant"))

# The parsers get this in the place of the token DSML, and so can tell that token from the same characters in others.
# It is a lone surrogate, which no decoded text holds.
MARKER = "\udc00"
DSML_OPEN = f"<{MARKER}"
DSML_CLOSE = f"</{MARKER}"


def spelled_out(text: str) -> str:
    """Returns a part of a parser's text as a client is to get it."""
    return text.replace(MARKER, DSML)
