"""Times decoding with drafts at a simulated acceptance, beside plain decoding, by docs/performance.md's method.

A generated draft layer predicts nothing. So it runs and is timed, but each of its proposals is replaced by the known
seeded continuation, spoilt with a given probability. At --acceptance 0 this measures the cost of drafts that never pay.
"""

import argparse
import functools
import random
import statistics
from collections.abc import Sequence
from typing import Any

import attrs
import trio

from strata.api.embedded.start import Hooks, start_engine
from strata.benchmarks.bench.method import DRAFT_RUNS, MAX_CONTEXT, REPLY_TOKENS, SAMPLING, SHORT_PROMPT, WARM_UP_TOKENS
from strata.events import Reply
from strata.scheduling.drafting import Drafter
from strata.settings.configuration import Configuration
from strata.settings.sources import read_keywords

_BYTE_TOKENS = 256  # Prompts are drawn from these first ids, which every vocabulary has.


@attrs.frozen
class _SimulatedDrafter:
    """Proposes the tokens that are known to come next, and spoils each with a chance of `1 - acceptance`."""

    sequences: list[list[int]]  # Each is a prompt and its reply, and starts with its own index in this list.
    acceptance: float

    def propose(self, tokens: Sequence[int], count: int) -> list[int]:
        following = self.sequences[tokens[0]][len(tokens) : len(tokens) + count]
        # Flipping the lowest bit gives a wrong token that is still in the vocabulary.
        return [token if random.random() < self.acceptance else token ^ 1 for token in following]


def _make_prompts(count: int) -> list[list[int]]:
    """Returns random prompts. The first token of each is its index, by which the drafter recognises it."""
    return [[index, *random.choices(range(_BYTE_TOKENS), k=SHORT_PROMPT - 1)] for index in range(count)]


async def _complete_all(
    model: str, prompts: list[list[int]], drafter: Drafter | None = None, **settings: Any
) -> list[Reply]:
    """Starts an engine, and returns its seeded reply to each prompt. The first reply is the warm-up."""
    keywords = {"expert_profile": "off", "expert_profile_save": "off", **settings}
    configuration = Configuration.load(read_keywords(model, keywords))
    replies: list[Reply] = []
    # The engine runs on this thread and pins it, as it does in the server.
    async with start_engine(configuration, Hooks(drafter=drafter)) as engine:
        for prompt in prompts:
            max_tokens = REPLY_TOKENS if replies else WARM_UP_TOKENS
            replies.append(await engine.complete(prompt, max_tokens=max_tokens, seed=1, **SAMPLING))
    return replies


def _median_speed(replies: list[Reply]) -> float:
    """Returns tokens a second. A reply's first token belongs to its prompt, and is not counted."""
    return statistics.median(1000 * reply.finish.decoded_tokens / reply.finish.reply_ms for reply in replies)


def _describe(acceptance: float, replies: list[Reply], plain_speed: float) -> str:
    speed = _median_speed(replies)
    drafts = sum(reply.finish.drafts for reply in replies)
    accepted = sum(reply.finish.drafts_accepted for reply in replies)
    windows = len(replies) * (REPLY_TOKENS - 1) - accepted  # A window yields one token, and its accepted drafts.
    window_ms = sum(reply.finish.reply_ms for reply in replies) / windows
    return (
        f"simulated acceptance {acceptance:.0%}: {speed:.1f} tok/s, {speed / plain_speed:.2f}x; "
        f"{accepted} of {drafts} drafts kept, in {windows} windows of {window_ms:.2f} ms"
    )


async def compare(model: str, acceptances: list[float], runs: int, **settings: Any) -> None:
    """Prints the speed of plain decoding, and then that at each acceptance. Exits if drafts change a reply."""
    prompts = _make_prompts(1 + runs)
    plain = await _complete_all(model, prompts, spec=0, **settings)
    plain_speed = _median_speed(plain[1:])
    print(f"plain: {plain_speed:.1f} tok/s")

    sequences = [prompt + [token.id for token in reply.tokens] for prompt, reply in zip(prompts, plain, strict=True)]
    for acceptance in acceptances:
        drafter = _SimulatedDrafter(sequences, acceptance)
        drafted = await _complete_all(model, prompts, drafter.propose, spec_min_p=0, **settings)
        if [reply.tokens for reply in drafted] != [reply.tokens for reply in plain]:
            raise SystemExit("drafts changed a reply")
        print(_describe(acceptance, drafted[1:], plain_speed))


def main() -> None:
    """Runs the comparison that the command line asks for."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="with an MTP layer inside or beside it")
    parser.add_argument("--acceptance", type=float, nargs="+", default=[0.75, 0])
    parser.add_argument("--runs", type=int, default=DRAFT_RUNS, help="chance moves the speed of one reply by about 6%%")
    parser.add_argument("--vram", type=float)
    parser.add_argument("--max-context", type=int, default=MAX_CONTEXT)
    options = parser.parse_args()
    settings = {"vram": options.vram, "max_context": options.max_context}
    trio.run(functools.partial(compare, options.model, options.acceptance, options.runs, **settings))


if __name__ == "__main__":
    main()
