"""A short conversation of token ids, for the tests of the conversation folder."""

import os

import numpy as np

from support import tiny_models
from support.engines import open_engine

TURN = tiny_models.TOKENS.index("<|im_start|>")
HEADER = [TURN, 5, 6]  # This opens the assistant's turn.
SEEDED = {"seed": 1, "temperature": 1, "ignore_eos": True, "logprobs": 5}
SMALL = {"max_context": 512, "spec": 0, "pool_workers": 1}


def turn(seed, length):
    """Returns that many tokens, which open a turn and then are random."""
    return [TURN, *np.random.default_rng(seed).integers(256, size=length - 1).tolist()]


OPENING = turn(1, 130) + HEADER


def with_folder(model, folder, device="cpu", **settings):
    """Opens an engine whose conversations go to `folder`."""
    return open_engine(model, device, conversation_dir=os.fspath(folder), **SMALL | settings)


async def ask(engine, prompt, max_tokens=3):
    return await engine.complete(prompt, max_tokens=max_tokens, **SEEDED)


async def follow_up_to(engine, prompt, seed=2):
    """Has the prompt answered, and returns the next turn's prompt."""
    reply = await ask(engine, prompt)
    return [*prompt, *(token.id for token in reply.tokens), *turn(seed, 20), *HEADER]


def files_in(folder, kind):
    """Returns the files of one kind: blocks, checkpoints or slots."""
    return sorted((folder / "strata-v1" / kind).glob("[!.]*"))


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
