"""The tags with which models mark reasoning and tool calls. A call has one of three forms:

Qwen's XML   <tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>
Hermes       <tool_call>{"name": NAME, "arguments": {...}}</tool_call>
Granite      <|tool_call|>[{"name": NAME, "arguments": {...}}, ...]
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


DSML = with_wide_bars("|DSML|")  # One token, which stands in each tag of DeepSeek's calls.
