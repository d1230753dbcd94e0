"""The numbers of docs/performance.md's method, which every benchmark of a whole engine shares."""

from typing import Any

SHORT_PROMPT = 32  # The tokens of a prompt whose reply is timed: too few for attention to cost anything.
WARM_UP_TOKENS = 400  # One reply of this length lets the expert cache settle before anything is timed.
REPLY_TOKENS = 192  # About a second of decoding on a GPU.
MAX_CONTEXT = 36864  # Room for a prompt of 32K tokens and its reply, and no more, since KV competes with the experts.
DRAFT_RUNS = 12  # Chance moves the speed of one reply with simulated drafts by about 6%, so its median needs many.
# Greedy decoding could loop, and a loop always hits the expert cache.
SAMPLING: dict[str, Any] = {"ignore_eos": True, "temperature": 1, "top_k": 20, "top_p": 1, "min_p": 0}
