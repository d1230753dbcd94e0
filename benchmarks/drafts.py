"""Times decoding with drafts at a simulated acceptance, beside plain decoding, by docs/performance.md's method.

A generated draft layer predicts nothing. So it runs and is timed, but each of its proposals is replaced by the known
seeded continuation, spoilt with a given probability. At --acceptance 0 this measures the cost of drafts that never pay.
"""

import argparse
import random
import statistics
from collections.abc import Sequence
from typing import Any

import trio

from strata.api.embedded.start import Hooks, start_engine
from strata.benchmarks.bench.method import DRAFT_RUNS, MAX_CONTEXT, REPLY_TOKENS, SAMPLING, SHORT_PROMPT, WARM_UP_TOKENS
from strata.events import Reply
from strata.scheduling.drafting import Drafter
from strata.settings.configuration import Configuration
from strata.settings.sources import read_keywords


async def _replies(
    model: str, prompts: list[list[int]], drafter: Drafter | None = None, **settings: Any
) -> list[Reply]:
    """The first is the warm-up."""
    keywords = {"expert_profile": "off", "expert_profile_save": "off", **settings}
    configuration = Configuration.load(read_keywords(model, keywords))
    async with start_engine(configuration, Hooks(drafter=drafter)) as engine:  # pinned, as the server is
        lengths = [WARM_UP_TOKENS] + [REPLY_TOKENS] * (len(prompts) - 1)
        return [
            await engine.complete(prompt, max_tokens=n, seed=1, **SAMPLING)
            for prompt, n in zip(prompts, lengths, strict=True)
        ]


def _speed(replies: list[Reply]) -> float:
    return statistics.median(1000 * (reply.finish.reply_tokens - 1) / reply.finish.reply_ms for reply in replies[1:])


async def compare(model: str, acceptances: list[float], runs: int, **settings: Any) -> None:
    prompts = [[first, *random.choices(range(256), k=SHORT_PROMPT - 1)] for first in range(1 + runs)]
    plain = await _replies(model, prompts, spec=0, **settings)
    known = [prompt + [token.id for token in reply.tokens] for prompt, reply in zip(prompts, plain, strict=True)]
    print(f"plain: {_speed(plain):.1f} tok/s")
    for acceptance in acceptances:

        def simulated(tokens: Sequence[int], count: int, acceptance: float = acceptance) -> list[int]:
            following = known[tokens[0]][len(tokens) : len(tokens) + count]
            return [token if random.random() < acceptance else token ^ 1 for token in following]

        drafted = await _replies(model, prompts, spec=4, spec_min_p=0, drafter=simulated, **settings)
        if [reply.tokens for reply in drafted] != [reply.tokens for reply in plain]:
            raise SystemExit("drafts changed a reply")
        accepted, drafts = (sum(getattr(r.finish, name) for r in drafted[1:]) for name in ("drafts_accepted", "drafts"))
        windows = runs * (REPLY_TOKENS - 1) - accepted
        print(
            f"simulated acceptance {acceptance:.0%}: {_speed(drafted):.1f} tok/s, "
            f"{_speed(drafted) / _speed(plain):.2f}x; "
            f"{accepted} of {drafts} drafts kept, in {windows} windows of "
            f"{sum(reply.finish.reply_ms for reply in drafted[1:]) / windows:.2f} ms"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="with an MTP file beside it")
    parser.add_argument("--acceptance", type=float, nargs="+", default=[0.75, 0])
    parser.add_argument("--runs", type=int, default=DRAFT_RUNS, help="chance moves the speed of one reply by about 6%%")
    parser.add_argument("--vram", type=float)
    parser.add_argument("--max-context", type=int, default=MAX_CONTEXT)
    a = parser.parse_args()
    trio.run(lambda: compare(a.model, a.acceptance, a.runs, vram=a.vram, max_context=a.max_context))


if __name__ == "__main__":
    main()
