"""Prints the real default model's tokens for a few requests, so that CI can compare two installations of Strata.

It prints nothing if Hugging Face cannot be reached.
"""

import sys

import trio

import strata
from strata.files import hub
from strata.kernels.devices.pool import instruction_sets
from strata.settings.fields import DEFAULT_MODEL

REQUESTS = [
    ("Why is the sky blue?", {"temperature": 0}),
    ("Schreibe zwei Zeilen über Köln, und eine über 東京.", {"temperature": 0.8, "seed": 1}),
]


async def print_tokens(model):
    print(instruction_sets())
    async with strata.open_engine(model, device="cpu", expert_profile_save="off") as engine:
        for question, sampling in REQUESTS:
            reply = await engine.chat([{"role": "user", "content": question}], max_tokens=48, **sampling)
            assert len(reply.tokens) > 10
            print([token.id for token in reply.tokens], ascii(reply.text))
            print(
                sum(token.logprob for token in reply.tokens)
            )  # This shows a difference that has changed no token yet.


def main():
    try:
        model = hub.locate(DEFAULT_MODEL)
    except strata.SetupError as error:
        if "fetching it from Hugging Face" not in str(error):
            raise
        print(error, file=sys.stderr)
        return
    trio.run(print_tokens, model)


if __name__ == "__main__":
    main()
