"""DeepSeek's chat format for tests. They write its tokens with | and _, which `marked` turns into the real letters."""

import json
import re

from strata.files.gguf_header import read_header
from support.expected import DEEPSEEK

# The published template's markup and switches, in fewer words.
TEMPLATE = read_header(DEEPSEEK).metadata["tokenizer.chat_template"]


def marked(text):
    """Returns the text with each of DeepSeek's tokens in its real spelling."""
    letters = {ord("|"): "\N{FULLWIDTH VERTICAL LINE}", ord("_"): "\N{LOWER ONE EIGHTH BLOCK}"}
    return re.sub(r"\|(\w+)\|", lambda token: token[0].translate(letters), text)


def invoke(name, /, **values):
    """Returns one call, as the model writes it."""
    lines = []
    for key, value in values.items():
        is_string = isinstance(value, str)
        opening = marked(f'<|DSML| parameter name="{key}" string="{json.dumps(is_string)}">')
        lines.append(opening + (value if is_string else json.dumps(value)) + marked("</|DSML| parameter>"))
    return marked(f'<|DSML| invoke name="{name}">\n') + "\n".join(lines) + marked("\n</|DSML| invoke>")


def block(*calls):
    """Returns the block that holds these calls."""
    return "\n".join([marked("<|DSML| calls>"), *calls, marked("</|DSML| calls>")])
