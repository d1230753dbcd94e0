"""Where the oracles' values are, how near the engine must come to them, and requests that many tests make."""

from pathlib import Path

import pytest

from support import tiny_models

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests/data"
DEEPSEEK = DATA / "deepseek41/deepseek41-00001-of-00003.gguf"
HELLO = [{"role": "user", "content": "Hello"}]
SEEDED = {"seed": 3, "temperature": 1.5, "ignore_eos": True, "presence_penalty": 0.3}

# Relative L2 over all positions, and at the worst one.
SIXTEEN_BIT, EIGHT_BIT = (0.01, 0.02), (0.04, 0.08)
each_architecture = pytest.mark.parametrize("architecture", tiny_models.MODELS)


def oracle_of(further):
    oracles = (path for path in further.parent.glob("*.npz") if further.name.startswith(path.stem))
    return max(oracles, key=lambda path: len(path.name))
